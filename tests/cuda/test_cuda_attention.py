"""Small cases for the CUDA attention kernels. Together they launch every one of them."""

import jax
import jax.numpy as jnp
import numpy as np

import jsparse

from support import attention, attention_options, backends, base, emulator
from support.attention import TOLERANCES, Problem
from support.attention_options import Case

ONE_HEAD = {"heads": 1, "key_heads": 1}
GROUPED = {"heads": 2, "key_heads": 1, "per_head": True}

# For each tile width: several steps, more than one warp, and lengths that end inside a block.
VARIANTS = {
    "bfloat16": [
        Problem((64, 64), 100, 190, 64, "bfloat16", density=0.9, lengths=(170,), **ONE_HEAD),
        Problem((32, 16), 70, 90, 128, "bfloat16", causal=True, **GROUPED),
    ],
    "float16": [
        Problem((16, 32), 150, 60, 40, "float16", causal=True, density=0.9, **GROUPED),
        Problem((48, 48), 60, 130, 80, "float16", density=0.9, lengths=(101,), **ONE_HEAD),
    ],
    "float32": [
        Problem((64, 64), 90, 80, 64, causal=True, density=0.9, **ONE_HEAD),
        Problem((32, 8), 40, 50, 100, lengths=(43,), **GROUPED),
    ],
    "float64": [Problem((24, 20), 50, 45, 36, "float64", causal=True, lengths=(41,), **GROUPED)],
}
PATHS = {
    "several_tiles_to_a_block": [
        Problem((128, 128), 150, 140, 8, "bfloat16", causal=True, density=1, **ONE_HEAD),
        Problem((80, 70), 90, 150, 4, density=1, **ONE_HEAD),
    ],
    "many_blocks_to_a_step": [
        Problem((1, 1), 3, 140, 8, "bfloat16", **ONE_HEAD),
        Problem((3, 5), 80, 14, 8, "float16", causal=True, spare_blocks=2, **ONE_HEAD),
    ],
    "blocks_larger_than_the_lengths": [Problem((500, 300), 5, 19, 8, batch=2, lengths=(0, 11))],
    "heads_that_are_no_whole_packs": [
        Problem((8, 8), 21, 30, 13, "bfloat16", batch=2, **GROUPED),
        Problem((8, 8), 9, 12, 1, scale=-1.5),
    ],
    "heads_wider_than_a_tile": [
        Problem((32, 32), 20, 70, 136, "bfloat16", density=1, **GROUPED),
        Problem((32, 16), 20, 30, 261, causal=True, density=1, **ONE_HEAD),
        Problem((8, 8), 9, 20, 65, "float64", **ONE_HEAD),
    ],
}
SCORES = {"alibi": True, "soft_cap": 2.0, "dropout": 0.2}
OPTIONS = {
    **{
        f"modified_{dtype}": [
            Case(None, 40, 50, 16, dtype, key_heads=1, bias="qk", documents="packed", **SCORES),
            Case((8, 8), 20, 40, 8, dtype, value_dim=72, bias="blocks", mask="blocks", **SCORES),
        ]
        for dtype in VARIANTS
    },
    "split_rows": [
        Case(None, 2, 700, 8, dtype, offsets=(400,), causal=True, **ONE_HEAD) for dtype in VARIANTS
    ],
    "eight_warps": [
        Case(None, 250, 250, 8, "bfloat16", window=(70, 3), documents="shuffled", **ONE_HEAD),
        Case(None, 130, 130, 8, "float16", mask="qk", bias="k", **ONE_HEAD),
    ],
    "duplicates_under_a_dense_bias": [Case((5, 1), 9, 12, batch=2, bias="qk", density=1)],
    "dims_in_different_chunks": [
        Case(None, 9, 20, 136, "bfloat16", value_dim=8, bias="qk", alibi=True, **ONE_HEAD),
        Case((8, 8), 9, 20, 5, value_dim=130, offsets=(6,), bias="k", **ONE_HEAD),
    ],
}


def with_mask(problem, mask):
    """Gives `problem` this pattern in place of its random one."""
    vars(problem)["patterns"] = [jsparse.Pattern.from_mask(np.array(mask, bool), problem.block)]
    return problem


def blind(problem):
    """[batch, queries, heads]: the queries that see no key."""
    return ~problem.counts.any(3).swapaxes(1, 2)


class CudaAttentionTest(base.TestCase):
    def compare(self, problem, actual):
        self.assert_close(actual, problem.expected(), TOLERANCES[problem.dtype])
        out, dq, dk, dv = actual
        self.assertFalse(np.stack([out, dq])[:, blind(problem)].any())
        for item, length in enumerate(problem.lengths or ()):
            self.assertFalse(np.stack([dk, dv])[:, item, length:].any())

    def check(self, problems):
        for problem, actual in zip(problems, attention.run(problems), strict=True):
            with self.subTest(repr(problem)):
                self.compare(problem, actual)

    @backends.on_each(backends.CUDA, dtype=VARIANTS)
    def test_every_kernel(self, dtype):
        self.check(VARIANTS[dtype])

    @backends.on_each(backends.CUDA, dim=[40, 100, 136])
    def test_tf32(self, dim):
        """tf32 has the 11 bits of float16, so that tolerance holds, and the one of float32 not."""
        problem = Problem((32, 24), 70, 90, dim, causal=True, lengths=(81,), **GROUPED)
        with jax.default_matmul_precision("tensorfloat32"):
            (actual,) = attention.run([problem])
        self.assert_close(actual, problem.expected(), TOLERANCES["float16"])
        for got, expected in zip(actual, problem.expected(), strict=True):
            with self.assertRaises(AssertionError):
                self.assert_close(got, expected, TOLERANCES["float32"])

    def check_options(self, case, tolerance=None):
        with self.subTest(repr(case)), jax.enable_x64():
            actual = jax.jit(case.step)(*case.arrays)
            attention_options.check(self, case, actual, tolerance or TOLERANCES[case.dtype])

    @backends.on_each(backends.CUDA, path=OPTIONS)
    def test_options(self, path):
        for case in OPTIONS[path]:
            self.check_options(case)

    @backends.on_each(backends.CUDA)
    def test_modified_tf32(self):
        with jax.default_matmul_precision("tensorfloat32"):
            for case in OPTIONS["modified_float32"]:
                self.check_options(case, TOLERANCES["float16"])

    @backends.on_each(backends.CUDA, path=PATHS)
    def test_paths(self, path):
        self.check(PATHS[path])

    @backends.on_each(backends.CUDA, dtype=["bfloat16", "float32"])
    def test_nan_in_a_query_that_sees_nothing_stays_out(self, dtype):
        # The first 8 queries share a tile with others, but all of their keys come later.
        problem = with_mask(Problem((24, 8), 24, 24, dtype=dtype, causal=True), [[0, 1, 1]])
        self.assertEqual(blind(problem).sum(), 8 * problem.heads)
        q, k, v, dout = (x.copy() for x in problem.arrays)
        q[:, :8] = dout[:, :8] = np.nan
        self.compare(problem, jax.device_get(jax.jit(problem.step)(q, k, v, dout)))

    @backends.on_each(backends.CUDA, dtype=["bfloat16", "float32"])
    def test_huge_scores_give_one_key_all_of_the_weight(self, dtype):
        problem = Problem((16, 16), 16, 80, dtype=dtype, scale=1e10 / 3, **ONE_HEAD)
        (actual,) = attention.run([with_mask(problem, np.ones((1, 5)))])
        self.assert_close(actual[::3], problem.expected()[::3], TOLERANCES[dtype])
        self.assertTrue(np.isfinite(np.stack(actual[:2]).astype(float)).all())

    @backends.on_each(backends.CUDA)
    def test_lengths_out_of_range_act_as_the_nearest(self):
        problem = Problem((16, 16), 20, 20, dtype="bfloat16", batch=2, lengths=(0, 20), **ONE_HEAD)
        step = jax.jit(lambda n: problem.step(*problem.arrays, key_value_seq_lengths=n))
        self.compare(problem, jax.device_get(step(np.array([-(2**31), 2**31 - 1], np.int32))))


class CostTest(base.TestCase):
    def products(self, layout, side, **options):
        """How many mma the output and the gradients take."""
        pattern = jsparse.Pattern.from_mask(layout, (side, side))
        x = jnp.ones((1, len(layout) * side, 1, 8), "bfloat16")

        def step(x):
            out, pull_back = jax.vjp(lambda x: jsparse.attention(x, x, x, pattern, **options), x)
            return pull_back(out)

        emulator.take_counts()
        jax.block_until_ready(jax.jit(step)(x))
        return emulator.take_counts().mma

    @backends.on_each(["emulator"])
    def test_masked_blocks_cost_no_arithmetic(self):
        full = np.ones((2, 2), bool)
        per_block = self.products(np.eye(2, dtype=bool), 64) // 2
        self.assertGreater(per_block, 0)
        self.assertBetween(self.products(full, 64, is_causal=True), 2 * per_block, 3 * per_block)
        documents = np.arange(128) // 64
        self.assertEqual(self.products(full, 64, segment_ids=documents), 2 * per_block)
        same = documents[:, None] == documents
        self.assertEqual(self.products(full, 64, mask=same), 2 * per_block)
        self.assertEqual(self.products(full, 64, key_value_seq_lengths=[64]), 2 * per_block)
        with self.subTest("small blocks fill their steps"):
            self.assertEqual(self.products(np.ones((4, 4), bool), 16), per_block)

    @backends.on_each(["emulator"])
    def test_decoding_copies_only_the_keys_that_are_seen(self):
        def copies(cache):
            q, k = (jnp.ones((1, length, 1, 8), "bfloat16") for length in (1, cache))
            options = {"is_causal": True, "local_window_size": 127, "q_offset": cache - 1}
            attend = jax.jit(lambda q, k: jsparse.attention(q, k, k, **options))
            return emulator.counted(attend, q, k)[1].async_copies

        self.assertEqual(copies(4096), copies(256))
