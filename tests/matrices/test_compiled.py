"""What the compiled programs hold: their calls, their copies and their scratch memory."""

import math
import re
import sys
import unittest
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jsparse
from jsparse import BSR, CSR, Pattern

from support import base
from support.matrices import Sample, normal


def abstract(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def abstract_matrix(nodes, entries, heads=()):
    """A dynamic CSR, of which nothing is allocated."""
    edges = jax.ShapeDtypeStruct((entries,), np.int32)
    A = jax.eval_shape(lambda i, v: CSR.from_coo(i, i, v, (nodes, nodes)), edges, abstract(entries))
    return A.pattern, abstract(*heads, entries)


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def calls(program):
    return sorted(
        re.findall(
            r'custom_call_target="jsparse_(?:planned_|transposed_)?([a-z]+)', program.as_text()
        )
    )


def scratch_bytes(program):
    return program.memory_analysis().temp_size_in_bytes


def peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


class CpuTestCase(base.TestCase):
    """The figures here are the CPU's: a CUDA program also has scratch, and may copy an operand."""

    def setUp(self):
        super().setUp()
        self.enterContext(jax.default_device(jax.devices("cpu")[0]))


class CallTest(CpuTestCase):
    def assert_one_call_and_no_copy(self, program, op="spmm"):
        self.assertEqual(calls(program), [op])
        self.assertEqual(scratch_bytes(program), 0)
        self.assertNotRegex(program.as_text(), r" (while|fusion|transpose|gather|broadcast)\(")

    @parameterized.product(block=((1, 1), (8, 8)), dynamic=(False, True))
    def test_transposes_and_right_products_copy_nothing(self, block, dynamic):
        A = Sample(block, (4, 4), dynamic=dynamic).sparse()
        x = abstract(*A.shape)
        for product in (lambda A, x: A.T @ x, lambda A, x: x @ A, lambda A, x: x @ A.T):
            self.assert_one_call_and_no_copy(compiled(product, A, x))

    @parameterized.parameters((None, 0), (0, None), (0, 0))
    def test_vmap_is_one_call_that_shares_the_pattern(self, values_axis, x_axis):
        pattern, values = abstract_matrix(100, 700, heads=(4,) * (values_axis == 0))
        x = abstract(*(4,) * (x_axis == 0), 100, 16)
        product = jax.vmap(lambda p, v, x: CSR(v, p) @ x, (None, values_axis, x_axis))
        program = compiled(product, pattern, values, x)
        self.assert_one_call_and_no_copy(program)
        self.assertNotIn("s32[4,", program.as_text())

    def test_vmap_of_sddmm_is_one_call(self):
        sample = jax.vmap(lambda p, a, b: jsparse.sddmm(a, b, p).values, (None, 0, 0))
        program = compiled(
            sample, abstract_matrix(100, 700)[0], abstract(4, 100, 8), abstract(4, 8, 100)
        )
        self.assert_one_call_and_no_copy(program, "sddmm")

    @parameterized.parameters((0, ["sddmm"]), (1, ["spmm"]), ((0, 1), ["sddmm", "spmm"]))
    def test_only_the_gradients_asked_for_are_computed(self, argnums, expected):
        gradient = jax.grad(lambda A, x: (A @ x).sum(), argnums)
        self.assertEqual(calls(compiled(gradient, Sample().sparse(), normal(5, 3))), expected)


@pytest.mark.sweep(stride=3)
class MemoryTest(CpuTestCase):
    def gradient(self, backend, nodes, entries, width, heads=()):
        def loss(values, x, pattern):
            def head(values):
                return jnp.tanh(CSR(values, pattern) @ x).sum()

            return jax.vmap(head)(values).sum() if heads else head(values)

        pattern, values = abstract_matrix(nodes, entries, heads)
        with jsparse.backend(backend):
            return compiled(jax.grad(loss, (0, 1)), values, abstract(nodes, width), pattern)

    @parameterized.product(backend=("native", "portable"), heads=((), (4,)))
    def test_gradient_of_values_builds_no_dense_matrix(self, backend, heads):
        program = self.gradient(backend, 100_000, 1000, 8, heads)
        dense_operand = 4 * math.prod(heads) * 100_000 * 8
        self.assertLess(scratch_bytes(program), 5 * dense_operand)

    @parameterized.parameters("native", "portable")
    def test_scratch_does_not_grow_as_entries_times_width(self, backend):
        program = self.gradient(backend, 100_000, 2_000_000, 64)
        # An array of [entries, width] would be 512 MB.
        self.assertLess(scratch_bytes(program), 4 * (4 * 100_000 * 64 + 6 * 2_000_000))

    @parameterized.parameters("native", "portable")
    def test_a_batch_builds_no_stack_of_gradients(self, backend):
        A = BSR(np.ones((256, 16, 16), np.float32), Pattern.from_mask(np.ones((16, 16)), (16, 16)))
        with jsparse.backend(backend):
            program = compiled(
                jax.grad(lambda A, x: jnp.tanh(A @ x).sum()), A, abstract(100, 256, 2)
            )
        self.assertLess(scratch_bytes(program), 100 * A.values.nbytes / 10)

    @unittest.skipUnless(sys.platform == "linux", "reads the peak of memory from /proc")
    @pytest.mark.slow
    def test_kernels_own_scratch_does_not_grow_as_entries_times_width(self):
        """XLA's analysis cannot see what a kernel allocates, so this watches the process."""
        nodes, entries, width = 10_000, 1_000_000, 256
        edges = np.random.default_rng(0).integers(nodes, size=(2, entries))
        A = CSR.from_coo(*edges, np.ones(entries), (nodes, nodes)).dynamic()
        x = jnp.ones((nodes, width))
        gradient = jax.grad(lambda v, x, p: (x.T @ CSR(v, p) @ (CSR(v, p) @ x)).sum(), (0, 1))
        program = compiled(gradient, A.values, x, A.pattern)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = peak_resident_bytes()
        jax.block_until_ready(program(A.values, x, A.pattern))
        # An array of [entries, width] would be 1024 MB.
        self.assertLess(peak_resident_bytes() - before, 12 * (x.nbytes + A.values.nbytes))


class LoweringTest(CpuTestCase):
    def step(self, A, x):
        return jax.value_and_grad(lambda A, x: jnp.tanh(A @ x).sum(), (0, 1))(A, x)

    @parameterized.parameters("tpu", "rocm")
    def test_platform_without_kernels_gets_portable_code(self, platform):
        traced = jax.jit(self.step).trace(Sample((2, 3)).sparse(), normal(15, 3))
        self.assertIn("@jsparse_", traced.lower(lowering_platforms=("cpu",)).as_text())
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        self.assertNotIn("custom_call", text)
        self.assertIn("stablehlo.dot_general", text)

    @parameterized.parameters("native", "portable")
    def test_export_with_a_symbolic_width(self, backend):
        sample = Sample((2, 3))
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), np.float32)
        allowed = jsparse.disabled_export_checks()
        with jsparse.backend(backend):
            product = jax.jit(lambda x: x @ sample.sparse())
            exported = jax.export.export(product, platforms=["cpu"], disabled_checks=allowed)(x)
        self.assert_close(exported.call(normal(7, 8)), normal(7, 8) @ sample.dense())

    def test_policy_saves_products_from_being_recomputed(self):
        def layer(A, x):
            return jnp.sin(A @ x).sum() + jnp.sin(jsparse.sddmm(A @ x, x.T, A.pattern).values).sum()

        def products(function):
            step = jax.jit(jax.value_and_grad(function, (0, 1)))
            text = step.lower(Sample().sparse(), normal(5, 3)).as_text()
            return text.count("call @jsparse_planned_s")

        saved = jax.checkpoint(layer, policy=jsparse.products_saveable)
        self.assertEqual(products(saved), products(layer))
        self.assertEqual(products(jax.checkpoint(layer)), products(layer) + 3)

    def test_backend_retraces_a_jitted_function(self):
        function, arguments = jax.jit(self.step), (Sample().sparse(), normal(5, 3))

        def is_native():
            return "@jsparse_" in function.lower(*arguments).as_text()

        self.assertTrue(is_native())
        with jsparse.backend("portable"):
            self.assertFalse(is_native())
            with jsparse.backend("native"):
                self.assertTrue(is_native())
            self.assertFalse(is_native())
        self.assertTrue(is_native())

    def test_derivatives_use_the_backend_of_their_product(self):
        def loss(A, x):
            with jsparse.backend("portable"):
                return (A @ x).sum()

        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(Sample().sparse(), normal(5, 3))
        self.assertNotIn("@jsparse_", lowered.as_text())
