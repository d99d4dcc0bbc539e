"""Programs lowered for CUDA, and their scratch memory. None of this needs a GPU."""

import ctypes.util
import itertools
import math
import re
import tempfile
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jsparse
from jsparse._native import backends as native
from jsparse._native import libraries, scratch

from support import backends, base, emulator, toolkit
from support.kernels import DTYPES
from support.matrices import Sample, normal


def cuda_library():
    library = libraries.DEFAULTS["cuda"]
    if isinstance(library, libraries.LibraryError):
        toolkit.missing("the CUDA library")
    return library


def array(dtype, *shape):
    return jax.core.ShapedArray(shape, jnp.dtype(dtype))


def scratch_and_bound(op, dtype, block, rows, cols, entries, width, last, batch=()):
    """For a product whose batch moves only `by_row` and, for spmm, the values."""
    index = [array("int32", rows + 1), array("int32", entries)]
    by_row, by_col = (
        array(dtype, *stack, *((width, features) if last else (features, width)))
        for stack, features in ((batch, rows * block[0]), ((), cols * block[1]))
    )
    values = array(dtype, *batch, entries, *block)
    if op == "spmm":
        operands, result = [*index, index[1], values, by_col], by_row
        attributes = {"x_features_last": last, "y_features_last": last, "transpose": False}
    else:
        operands, result = [*index, by_row, by_col], values
        attributes = {"a_features_last": last, "b_features_last": last}
    needed = cuda_library().scratch.aval(op, operands, [result], {**attributes, "allow_tf32": True})
    return needed.size, scratch.upper_bound([*operands, result]).size


class LoweringTest(base.TestCase):
    @parameterized.product(block=((1, 1), (8, 8)), dynamic=(False, True))
    def test_gradient_is_our_custom_calls(self, block, dynamic):
        cuda_library()
        A = Sample(block, dynamic=dynamic).sparse()
        step = jax.grad(lambda values, x: jnp.tanh(x @ A.with_values(values)).sum(), (0, 1))
        traced = jax.jit(step).trace(A.values, normal(3, A.shape[0]))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        calls = re.findall(r"custom_call @jsparse_([a-z]+).* -> \(tensor<\d+xui8>,", text)
        self.assertEqual(sorted(calls), ["sddmm", "spmm", "spmm"])
        self.assertNotRegex(text, "dot_general|scatter|while")

    def test_export_for_cpu_and_cuda(self):
        cuda_library()
        sample = Sample((8, 8))
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 32"), np.float32)
        allowed = [jax.export.DisabledSafetyCheck.custom_call("jsparse_spmm_v1")]
        product = jax.jit(lambda x: x @ sample.sparse())
        exported = jax.export.export(product, platforms=("cpu", "cuda"), disabled_checks=allowed)(x)
        self.assertEqual(exported.mlir_module().count("custom_call @jsparse_spmm"), 2)
        self.assert_close(exported.call(normal(7, 32)), normal(7, 32) @ sample.dense())

    def test_without_the_library_there_is_one_warning_with_the_fix(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for path in libraries.find("baseline").parent.glob("libjsparse_*.so"):
            if "cuda" not in path.name:
                (folder / path.name).symlink_to(path)
        program = """
            import jax, jsparse, numpy as np
            A = jsparse.CSR.from_dense(np.eye(3, dtype="f"))
            for width in (1, 2):
                traced = jax.jit(lambda x: A @ x).trace(np.ones((3, width), "f"))
                print("custom_call" in traced.lower(lowering_platforms=("cuda",)).as_text())
        """
        result = base.run_python(
            *("-W", "always", "-c", textwrap.dedent(program)),
            JSPARSE_LIBRARY_DIR=str(folder),
            JAX_PLATFORMS="cpu",
        )
        self.assertEqual(result.stdout.split(), ["False", "False"], result.stderr)
        self.assertEqual(result.stderr.count("JSPARSE_CUDA=ON pip install ."), 1)

    def test_a_card_that_is_too_old_gets_the_portable_lowering(self):
        library = cuda_library()
        card = SimpleNamespace(device_kind="Tesla T4", compute_capability="7.5")
        choose = native._default_library.__wrapped__  # without its cache
        with mock.patch.object(jax, "local_devices", return_value=[card]):
            with self.assertWarnsRegex(RuntimeWarning, "compute capability 8.0.*Tesla T4"):
                self.assertIsNone(choose("cuda"))
            card.compute_capability = "12.0"
            self.assertIs(choose("cuda"), library)

    def test_runtime_error_reaches_python(self):
        cuda_library()
        if ctypes.util.find_library("cuda"):
            self.skipTest("there is a driver, so the launch would not fail")
        driverless = emulator.on_the_cpu_client("driverless", libraries.find("cuda"))
        with (
            backends.on_cpu(native.use_library(driverless)),
            self.assertRaisesRegex(Exception, "jsparse.spmm: CUDA: .*driver.*JSPARSE_CUDA=OFF"),
        ):
            (Sample().sparse() @ normal(5, 3)).block_until_ready()


class ScratchTest(base.TestCase):
    @parameterized.parameters("spmm", "sddmm")
    def test_stays_within_the_bound_for_symbolic_shapes(self, op):
        sizes = (1, 300, 2_000_000)
        for case in itertools.product(
            DTYPES[:3],
            ((1, 1), (5, 3), (8, 8), (128, 128)),
            sizes,
            sizes,
            (1, 5000, 3_000_000),
            (1, 2, 9, 1001),
            (False, True),
            ((), (7,)),
        ):
            _, block, rows, _, entries, width, _, batch = case
            largest = max(rows * width, entries * block[1]) * block[0] * math.prod(batch)
            if largest < 1 << 36:  # else it fits on no card
                self.assertLessEqual(*scratch_and_bound(op, *case), case)

    @parameterized.product(op=("spmm", "sddmm"), block=(1, 32))
    def test_is_small_when_no_operand_is_staged(self, op, block):
        rows, entries, width = 1_600_000 // block, 23_000_000 // block**2, 128
        needed, _ = scratch_and_bound(
            op, "float32", (block,) * 2, rows, rows, entries, width, False
        )
        self.assertLess(needed, 4 * 1_600_000 * width / 10)

    @parameterized.parameters((100, 4096, 2), (100, 32768, 5), (1, 4096, 8))
    def test_sum_is_split_as_far_as_its_traffic_pays(self, blocks, width, parts):
        needed, _ = scratch_and_bound("sddmm", "bfloat16", (128, 128), 32, 32, blocks, width, False)
        self.assertEqual(needed // (4 * blocks * 128 * 128), parts)

    def test_error_in_a_rehearsal_is_raised(self):
        with self.assertRaisesRegex(ValueError, "jsparse.spmm: too large for one CUDA grid"):
            scratch_and_bound("spmm", "float32", (8, 8), 1 << 30, 1, 1, 1000, True)

    @backends.on_each(backends.CUDA)
    def test_sampling_with_a_transposed_operand_copies_nothing(self):
        pattern = Sample(grid=(900, 900)).pattern
        q = normal(900, 64)
        sample = jax.jit(lambda q, k: jsparse.sddmm(q, k.T, pattern).values)
        memory = sample.lower(q, q).compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, q.nbytes / 10)

    @backends.on_each(backends.CUDA, block=[1, 8])
    def test_symbolic_width(self, block):
        sample = Sample((block, block))
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"batch, {4 * block}"), np.float32)
        targets = [f"{prefix}_spmm_v1" for prefix in ("jsparse", "emulator")]
        exported = jax.export.export(
            jax.jit(lambda x: x @ sample.sparse()),
            platforms=["cpu" if self.backend is backends.BACKENDS["emulator"] else "cuda"],
            disabled_checks=list(map(jax.export.DisabledSafetyCheck.custom_call, targets)),
        )(x)
        x = normal(7, 4 * block)
        self.assert_close(exported.call(x), x @ sample.dense())
