"""The CUDA ops' scratch memory. None of this needs a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jsparse
from jsparse._native import libraries, scratch

from support import backends, base, scratch_calls, stored_cuda, toolkit
from support.matrices import Sample, normal


def needed(call):
    return toolkit.cuda_library().rehearser.rehearse(*call).scratch_bytes


class ScratchTest(base.TestCase):
    def test_every_op_has_a_bound(self):
        ops = [op for op in toolkit.cuda_library().targets if not op.startswith("marked_")]
        self.assertCountEqual(ops, scratch._BOUNDS)
        self.assertCountEqual(ops, scratch_calls.MAKERS)

    @parameterized.parameters(*scratch_calls.MAKERS)
    @pytest.mark.sweep(stride=3)
    def test_stays_within_the_bound_for_symbolic_shapes(self, op):
        for call in scratch_calls.random_calls(op, 2000):
            try:
                size = needed(call)
            except ValueError as error:
                self.assertIn("must be below 2^31", str(error))
                continue
            if size < 16 << 30:  # the documented limit
                self.assertLessEqual(size, scratch.upper_bound(*call).size, call)

    def test_released_programs_provide_enough(self):
        for call, provided in stored_cuda.released_scratch():
            self.assertLessEqual(needed(call), provided, call)

    @parameterized.product(op=("spmm", "sddmm"), block=(1, 32))
    def test_is_small_when_no_operand_is_staged(self, op, block):
        rows, entries, width = 1_600_000 // block, 23_000_000 // block**2, 128
        call = scratch_calls.product(op, "float32", (block,) * 2, rows, rows, entries, width)
        self.assertLess(needed(call), 4 * 1_600_000 * width / 10)

    @parameterized.parameters((100, 4096, 2), (100, 32768, 5), (1, 4096, 8))
    def test_sum_is_split_as_far_as_its_traffic_pays(self, blocks, width, parts):
        call = scratch_calls.product("sddmm", "bfloat16", (128, 128), 32, 32, blocks, width)
        self.assertEqual(needed(call) // (4 * blocks * 128 * 128), parts)

    def test_error_in_a_rehearsal_is_raised(self):
        with self.assertRaisesRegex(ValueError, "jsparse.spmm: too large for one CUDA grid"):
            needed(
                scratch_calls.product("spmm", "float32", (8, 8), 1 << 30, 1, 1, 1000, (True,) * 2)
            )

    def test_attention_keeps_only_its_queries_terms(self):
        for dtype in ("bfloat16", "float16", "float32", "float64"):
            call = scratch_calls.attention("attention_gradient", dtype, 1, 3_000_000, 8, 64)
            self.assertEqual(needed(call), 16 * 3_000_000 * 8)

    @parameterized.parameters(
        (2**30, 1, 8, r"attention_gradient: .* below 2\^30"),
        (1, 2**20, 256, r"attention_gradient: .* below 2\^30"),
        (2**29, 512, 8, "too large for one CUDA grid"),
    )
    def test_attention_past_the_limits_is_refused(self, length, heads, dim, message):
        with self.assertRaisesRegex(ValueError, message):
            needed(scratch_calls.attention("attention_gradient", "float32", 1, length, heads, dim))

    @backends.on_each(backends.CUDA)
    def test_sampling_with_a_transposed_operand_copies_nothing(self):
        pattern = Sample(grid=(900, 900)).pattern
        q = normal(900, 64)
        sample = jax.jit(lambda q, k: jsparse.sddmm(q, k.T, pattern).values)
        memory = sample.lower(q, q).compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, q.nbytes / 10)

    def exported(self, function, *shapes):
        """For this back end. Each shape is a dtype and its sizes, of which `n` is symbolic."""
        scope = jax.export.SymbolicScope()
        arguments = [
            jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes, scope=scope), dtype)
            for dtype, sizes in shapes
        ]
        prefixes = ("jsparse", "emulator")
        allowed = [libraries.target_name(op, own) for op in scratch._BOUNDS for own in prefixes]
        return jax.export.export(
            jax.jit(function),
            platforms=["cpu" if self.backend is backends.BACKENDS["emulator"] else "cuda"],
            disabled_checks=list(map(jax.export.DisabledSafetyCheck.custom_call, allowed)),
        )(*arguments)

    @backends.on_each(backends.CUDA, block=[1, 8])
    def test_symbolic_width(self, block):
        sample = Sample((block, block))
        exported = self.exported(lambda x: x @ sample.sparse(), ("f", f"n, {4 * block}"))
        x = normal(7, 4 * block)
        self.assert_close(exported.call(x), x @ sample.dense())

    @backends.on_each(backends.CUDA)
    def test_symbolic_batch_through_every_gradient(self):
        blocks, entries = Sample((8, 8)), Sample()

        def loss(values, table, x, q, ids):
            A = entries.sparse(values)
            results = (A @ x, jsparse.spmm(A, x, reduce="max"), jsparse.embedding_bag(table, ids))
            return sum(
                jnp.sin(y).sum() for y in (*results, jsparse.attention(q, q, q, blocks.pattern))
            )

        gradient = jax.grad(loss, (0, 1, 2, 3))
        shapes = ("f", "11"), ("f", "9, 5"), ("f", "5, n"), ("f", "n, 32, 1, 3"), ("i", "n, 2")
        ids = np.int32([[1, 8], [-1, 3], [3, 3]])
        arguments = entries.values, normal(9, 5), normal(5, 3), normal(3, 32, 1, 3), ids
        actual = self.exported(gradient, *shapes).call(*arguments)
        with jsparse.backend("portable"):
            self.assert_close(actual, jax.jit(gradient)(*arguments), 1e-5)
