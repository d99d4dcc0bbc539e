"""Compiles programs for an H100 with XLA's own GPU compiler, which needs no card and no driver."""

import functools
import importlib.util
import os
import re
import unittest
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import NamedSharding

from jsparse._native.rehearsal import Rehearser

from support import base, meshes, targets

# NVIDIA's published figures, as XLA's GpuTargetConfigProto.
_TARGET = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
"""
# Instructions that only name or describe buffers.
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}

# By op and the shapes of its results, scratch first: the most kernels that such a call launches.
_rehearsed_launches = {}


class TestCase(base.TestCase):
    """Skipped without JAX's CUDA plugin, except under `make test-h100`, which installs it."""

    def setUp(self):
        super().setUp()
        if not importlib.util.find_spec("jax_cuda13_plugin"):
            if os.environ.get("JSPARSE_REQUIRE_CUDA_PLUGIN"):
                self.fail("JAX's CUDA plugin is missing")
            raise unittest.SkipTest("needs XLA's GPU compiler: run `make test-h100`")
        self.enterContext(base.all_optimizations())


@functools.cache
def cards(count):
    layout = f"1x1x{count}"
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_TARGET, topology=layout
    ).devices


def mesh(kind):
    """Four cards along the axis "x", which is explicit ("e") or automatic ("a")."""
    return jax.sharding.Mesh(np.array(cards(4)), ("x",), axis_types=(meshes.KINDS[kind],))


def put(tree, devices, *spec):
    """Stand-ins for the leaves of `tree`, sharded so on a mesh."""
    return _abstract(tree, NamedSharding(devices, jax.P(*spec)))


def _abstract(tree, sharding):
    def leaf(array):
        aval = jax.typeof(array)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)

    return jax.tree.map(leaf, tree)


def compile_on(devices, function, *arguments, **options):
    """On a mesh, for arguments that come from `put`."""
    jitted = function if hasattr(function, "lower") else jax.jit(function, **options)
    rehearse = Rehearser.rehearse

    def record(self, op, operands, results, attributes):
        if needs := rehearse(self, op, operands, results, attributes):
            key = op, (max(needs.scratch_bytes, 1),), *(aval.shape for aval in results)
            _rehearsed_launches[key] = max(needs.launches, _rehearsed_launches.get(key, 0))
        return needs

    with mock.patch.object(Rehearser, "rehearse", record), jax.set_mesh(devices):
        return Program(jitted.lower(*arguments).compile({"xla_gpu_autotune_level": "0"}))


def compile(function, *arguments, **options):
    """On one card. Only the shapes and dtypes of the arguments count."""
    card = jax.sharding.make_single_device_sharding(cards(1)[0])
    return compile_on(None, function, *_abstract(arguments, card), **options)


class Instruction(NamedTuple):
    result: str
    op: str
    rest: str

    @property
    def kernel(self):
        """The name of our op that it calls, if it does."""
        found = re.search(r'custom_call_target="jsparse_(\w+?)(_v1)?"', self.rest)
        return found and targets.op_named(found[1])

    def callees(self, *attributes):
        lists = re.findall(rf"\b(?:{'|'.join(attributes)})=(\{{.*?\}}|\S+)", self.rest)
        return re.findall(r"%([\w.-]+)", " ".join(lists))


class Cost(NamedTuple):
    """Of one run. A sort counts as one launch, and a loop of unknown length as one iteration."""

    ours: int = 0  # launches
    xla: int = 0
    iterations: int = 0

    @property
    def launches(self):
        return self.ours + self.xla

    def __add__(self, other):
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))

    def __mul__(self, count):
        return Cost(*(count * own for own in self))


class Program(meshes.Program):
    """What the optimised and scheduled program does."""

    @functools.cached_property
    def _computations(self):
        found = re.findall(
            r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", self.compiled.as_text(), re.M | re.S
        )
        return {
            "ENTRY" if entry else name: list(map(Instruction._make, meshes.instructions(body)))
            for entry, name, body in found
        }

    @property
    def _instructions(self):
        return [own for body in self._computations.values() for own in body]

    @property
    def calls(self):
        """Our ops, once for each place that calls them."""
        return sorted(own.kernel for own in self._instructions if own.kernel)

    @property
    def sliced_calls(self):
        """Those that XLA has fused with slices of their operands or results."""
        fusions = (own for own in self._instructions if own.op == "fusion")
        bodies = (self._computations[name] for own in fusions for name in own.callees("calls"))
        return [own.kernel for body in bodies for own in body if own.kernel]

    @property
    def temporary_bytes(self):
        return self.compiled.memory_analysis().temp_size_in_bytes

    @property
    def argument_and_result_bytes(self):
        memory = self.compiled.memory_analysis()
        return memory.argument_size_in_bytes + memory.output_size_in_bytes

    def writers(self, shape):
        """What writes an array of this shape: our ops by name, and XLA's by their kind."""
        passes_on = _FREE | {"while", "conditional", "call"}
        return [
            own.kernel or own.op
            for own in self._instructions
            if own.op not in passes_on and shape in meshes.shapes(own.result)
        ]

    @property
    def cost(self):
        return self._cost_of("ENTRY")

    def _cost_of(self, computation):
        return sum(map(self._cost_of_one, self._computations[computation]), Cost())

    def _cost_of_one(self, own):
        if own.kernel:
            return Cost(ours=_rehearsed_launches[own.kernel, *meshes.shapes(own.result)])
        if own.op == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', own.rest)
            parts = map(self._cost_of, own.callees("body", "condition"))
            return sum(parts, Cost(iterations=1)) * (int(trips[1]) if trips else 1)
        if own.op in ("conditional", "call"):
            names = own.callees("branch_computations", r"\w+_computation", "to_apply")
            return max(map(self._cost_of, names), key=lambda cost: cost.launches)
        return Cost(xla=own.op not in _FREE and not own.op.endswith("-done"))
