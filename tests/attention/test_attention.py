"""attention and its layouts, against dense attention in float64."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jsparse
from jsparse import Pattern, layouts
from jsparse._native.libraries import INSTRUCTION_SETS

from support import attention, backends, base
from support.attention import TOLERANCES, Problem

# Every option at once.
MIXED = {"heads": 4, "batch": 2, "causal": True, "per_head": True}
PROBLEMS = [
    Problem((5, 3), 23, 31, 7, lengths=(17, 0), spare_blocks=1, **MIXED),
    Problem(),
    Problem((1, 1), 19, 150, 20, key_heads=1),
    Problem((16, 16), 40, 40, 32, "bfloat16", lengths=(40, 9), **MIXED),
    Problem((32, 32), 70, 33, 64, "float16", key_heads=1, causal=True),
    Problem((64, 64), 130, 200, 64, heads=1, key_heads=1, lengths=(170,)),
    Problem((64, 64), 150, 150, 64, "bfloat16", heads=1, key_heads=1, causal=True, density=1),
    Problem((128, 128), 140, 250, 16, "float16", heads=1, key_heads=1, density=1),
    Problem((8, 8), 33, 90, 5, "float64", lengths=(90, 1), **MIXED),
    Problem((100, 7), 170, 60, 3, "float64", scale=-0.8, causal=True),
    Problem((2, 150), 5, 280, 130, "bfloat16", key_heads=1),
    Problem((64, 64), 1, 300, 128, heads=4, key_heads=1, lengths=(257,)),
    Problem((4, 4), 9, 9, 1, scale=0.0),
    Problem((3, 1), 8, 1, 19, "float16"),
    Problem((1, 9), 40, 150, 93, "float64", lengths=(0, 31), **MIXED),
    Problem((8, 8), 150, 40, 12, heads=4, batch=2, lengths=(33, 40)),
]

NATIVE = (*INSTRUCTION_SETS, *backends.CUDA)


class KernelTest(base.TestCase):
    def check(self, problems):
        for problem, actual in zip(problems, attention.run(problems), strict=True):
            with self.subTest(repr(problem)):
                self.assertEqual({x.dtype for x in actual}, {problem.arrays[0].dtype})
                expected = problem.expected()
                tolerance = TOLERANCES[problem.dtype]
                self.assert_close(actual[::3], expected[::3], tolerance)
                if problem.keys > 1:  # or dq and dk cancel to nothing
                    self.assert_close(actual[1:3], expected[1:3], tolerance)
                blind = ~problem.counts.any(3).swapaxes(1, 2)
                self.assertFalse(np.stack(actual[:2])[:, blind].any())

    @backends.on_each(quick_on_portable=True)
    def test_output_and_gradients(self):
        problems = [problem for problem in PROBLEMS if problem.work <= self.backend.max_work]
        self.check(problems[:: self.backend.stride])

    @backends.on_each(NATIVE)
    def test_scores_far_past_overflow(self):
        """A weight's error is that of its score, so the tolerance grows with the scale."""
        problems = [
            Problem((height, 16), 32, 150, dtype=dtype, scale=scale, causal=causal, density=1)
            for height in (1, 16)
            for dtype, scale, causal in (("float32", 30.0, False), ("float64", -300.0, True))
        ]
        for problem, actual in zip(problems, attention.run(problems), strict=True):
            tolerance = TOLERANCES[problem.dtype] * abs(problem.scale)
            self.assert_close(actual, problem.expected(), tolerance)

    @backends.on_each(NATIVE)
    def test_one_huge_score_picks_its_value(self):
        pattern = Pattern.from_mask(np.ones((1, 9)), (16, 16))
        q = np.float32([1e15, -1e15]).reshape(2, 1, 1)
        k = np.linspace(1e15, 2e15, 140, dtype=np.float32).reshape(140, 1, 1)
        v = np.arange(1, 141, dtype=np.float32).reshape(k.shape)
        out, pull_back = jax.vjp(lambda v: jsparse.attention(q, k, v, pattern), v)
        self.assert_equal(out.ravel(), [140, 1])
        self.assert_equal(pull_back(jnp.ones_like(out))[0].ravel(), [1, *[0] * 138, 1])

    @backends.on_each(NATIVE)
    def test_nan_reaches_just_the_queries_that_see_it(self):
        pattern = Pattern.from_mask(np.eye(4), (16, 16))
        q, k, v = np.ones((3, 64, 1, 8), np.float32)
        q[3, 0, 0] = k[20, 0, 0] = v[40] = np.nan
        spoilt = np.isnan(jsparse.attention(q, k, v, pattern)).all((1, 2))
        self.assert_equal(np.flatnonzero(spoilt), [3, *range(16, 48)])


class ArgumentTest(base.TestCase):
    def test_matches_jax(self):
        """With no batch axis, grouped heads, both lengths, and operands of different dtypes."""
        q, k, v, _ = (x[0] for x in Problem(queries=30, heads=4).arrays)
        mask = layouts.sliding_window((4, 4), 1)
        options = {
            "is_causal": True,
            "query_seq_lengths": np.int32([27]),
            "key_value_seq_lengths": np.int32([25]),
        }
        k = k.astype(np.float16)
        dense_mask = np.kron(mask, np.ones((8, 8), bool))[None, :30, :30]
        expected = jax.jit(
            lambda: jax.nn.dot_product_attention(q, np.float32(k), v, mask=dense_mask, **options)
        )()
        actual = jsparse.attention(q, k, v, Pattern.from_mask(mask, (8, 8)), **options)
        self.assertEqual(actual.dtype, np.float32)
        self.assert_close(actual, expected)

    def test_padding_may_hold_nan_in_every_operand(self):
        problem = Problem(queries=30, batch=2, lengths=(11, 30))
        q, k, v, dout = (x.copy() for x in problem.arrays)
        dout[0, 11:] = 0
        out, *gradients = problem.expected(*(np.float64(x) for x in (q, k, v, dout)))
        out[0, 11:], q[0, 11:], dout[0, 11:] = 0, np.nan, np.nan
        step = jax.jit(lambda *xs: problem.step(*xs, query_seq_lengths=problem.lengths))
        self.assert_close(step(q, k, v, dout), (out, *gradients), 5e-6)

    def test_the_pieces_compose_to_the_same(self):
        problem = Problem(queries=24, keys=32)
        pattern, scale = problem.pattern, problem.dim**-0.5

        def head(q, k, v, dout):
            weights = jsparse.softmax(jsparse.sddmm(q, k.T, pattern), scale=scale)
            return weights @ v, weights.T @ dout

        actual = jax.jit(jax.vmap(head, 1, 1))(*(x[0] for x in problem.arrays))
        self.assert_close(actual, [x[0] for x in problem.expected()[::3]], 5e-6)

    @parameterized.parameters("batch", "queries", "keys", "heads", "dim")
    def test_empty_sizes(self, size):
        sizes = {"batch": 2, "queries": 5, "keys": 6, "heads": 2, "dim": 3, size: 0}
        q, k = (
            np.ones([sizes[name] for name in ("batch", length, "heads", "dim")], np.float32)
            for length in ("queries", "keys")
        )
        pattern = Pattern.from_mask([[1]], (8, 8))
        actual = jax.jit(lambda *xs: Problem().step(*xs, pattern))(q, k, k, q)
        self.assert_close(actual, [0 * x for x in (q, q, k, k)])

    def test_a_pattern_with_no_blocks(self):
        problem = Problem()
        actual = problem.step(*problem.arrays, Pattern.from_mask(np.zeros((3, 4)), (8, 8)))
        self.assertFalse(any(x.any() for x in jax.device_get(actual)))

    def test_errors(self):
        x, pattern = np.ones((2, 20, 4, 8), np.float32), Pattern.from_mask(np.eye(3), (8, 8))
        small = Pattern.from_mask(np.eye(2), (8, 8))
        cases = [
            (ValueError, r"not cover 20 .* \(24, 24\): .* \(3, 3\)", {"pattern": small}),
            (TypeError, r"a Pattern, got float64\[3, 3\].* mask by name", {"pattern": np.eye(3)}),
            (TypeError, "must be a Pattern, got NoneType", {"pattern": [pattern, None]}),
            (ValueError, "2 patterns for 4 heads", {"pattern": [pattern] * 2}),
            (ValueError, "head 3 has", {"pattern": [pattern] * 3 + [small]}),
            (TypeError, "v must be an array", {"v": None}),
            (TypeError, "real floating-point.* q int32", {"q": np.int32(x)}),
            (ValueError, "add an axis", dict.fromkeys("qkv", x[0, :, 0])),
            (ValueError, r"without the batch, got q float32\[20, 8\].*8\]\.$", {"q": x[0, :, 0]}),
            (ValueError, "k and v must have the same shape", {"v": x[:, :4]}),
            (ValueError, "same batch and dim", {"q": x[:1]}),
            (ValueError, "3 query heads .* 4 key heads", {"q": x[:, :, :3]}),
            (ValueError, "scale must be finite", {"scale": np.inf}),
            (TypeError, "is_causal must be True or False", {"is_causal": np.ones((20, 20))}),
            (ValueError, r"lengths must have shape \(2,\)", {"key_value_seq_lengths": [3]}),
            (TypeError, "lengths must be integers", {"key_value_seq_lengths": [3.0, 4.0]}),
            (ValueError, r"lengths\[1\] is 21.* room for 20", {"query_seq_lengths": [3, 21]}),
            (ValueError, "precision must be", {"precision": "best"}),
        ]
        for error, message, wrong in cases:
            with self.subTest(message), self.assertRaisesRegex(error, f"attention: .*{message}"):
                jsparse.attention(**{"q": x, "k": x, "v": x, "pattern": pattern} | wrong)


class LayoutTest(base.TestCase):
    @parameterized.parameters((5, 9), (9, 5), (0, 4))
    def test_each_follows_its_rule(self, *shape):
        cases = [
            (layouts.causal(shape), lambda i, j: j <= i),
            (layouts.sliding_window(shape, 2), lambda i, j: abs(i - j) <= 2),
            (layouts.sliding_window(shape, (2, 1)), lambda i, j: j - i in (-2, -1, 0, 1)),
            (layouts.sliding_window(shape, (0, 2**63 - 1)), lambda i, j: j >= i),
            (layouts.strided(shape, 3), lambda i, j: (i - j) % 3 == 0),
            (layouts.strided(shape, 3, fixed=True), lambda i, j: j in (2, 5, 8)),
            (layouts.global_tokens(shape, 2), lambda i, j: min(i, j) < 2),
            (layouts.global_tokens(shape, [3]), lambda i, j: 3 in (i, j)),
            (layouts.global_tokens(shape, 0), lambda i, j: False),
            (layouts.from_predicate(shape, lambda q, k: k == 7, (2, 3)), lambda i, j: j == 2),
        ]
        for mask, rule in cases:
            self.assertEqual((mask.shape, mask.dtype), (shape, bool))
            self.assertEqual(mask.ravel().tolist(), [rule(*at) for at in np.ndindex(shape)])

    @parameterized.parameters((3, 5), (5, 3), (600, 300))
    def test_blocks_are_kept_if_any_pair_is(self, *block):
        expected = np.tri(7 * block[0], 6 * block[1], dtype=bool)
        expected = expected.reshape(7, block[0], 6, block[1]).any((1, 3))
        self.assert_equal(layouts.causal((7, 6), block), expected)
        self.assert_equal(layouts.from_predicate((7, 6), lambda q, k: k <= q, block), expected)

    def test_errors(self):
        cases = [
            (TypeError, "causal: shape must be a pair", layouts.causal, 4),
            (ValueError, "window must be at least 0", layouts.sliding_window, (4, 4), (1, -1)),
            (ValueError, "or a pair", layouts.sliding_window, (4, 4), (1, 1, 1)),
            (ValueError, "stride must be at least 1", layouts.strided, (4, 4), 0),
            (ValueError, "counts blocks, not tokens", layouts.global_tokens, (4, 4), [64]),
            (ValueError, "counts blocks, not tokens", layouts.global_tokens, (4, 4), 64),
            (TypeError, "must be a function", layouts.from_predicate, (4, 4), None),
            (TypeError, "must return booleans", layouts.from_predicate, (4, 4), np.add),
            (ValueError, "broadcasts", layouts.from_predicate, (4, 4), lambda q, k: [True] * 3),
        ]
        for error, message, function, *arguments in cases:
            with self.subTest(message), self.assertRaisesRegex(error, message):
                function(*arguments)
