"""Windows, segments, offsets, masks, biases and dropout, against dense attention in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax.experimental import checkify

import jsparse
from jsparse import BSR, Pattern
from jsparse._native.libraries import INSTRUCTION_SETS

from support import attention_options, backends, base
from support.attention import TOLERANCES
from support.attention_options import Case
from support.matrices import normal, with_gradients

NATIVE = (*INSTRUCTION_SETS, *backends.CUDA)
SCORES = {"alibi": True, "soft_cap": 2.0, "dropout": 0.2}
# Long enough to be split among threads.
DECODING = [
    Case(None, 1, 5000, 20, batch=2, causal=True, offsets=(4700, 3), key_heads=1),
    Case(None, 9, 3000, 8, "float64", offsets=(2000,), window=(1500, 700), bias="hqk", **SCORES),
    Case(None, 1, 3000, 8, "bfloat16", documents="packed", offsets=(2900,), mask="k"),
    Case((4, 64), 3, 2500, 8, causal=True, offsets=(2402,), bias="blocks", density=0.9),
    Case((1, 1), 2, 2500, 8, value_dim=3, mask="blocks"),
]


class KernelTest(base.TestCase):
    def check(self, cases):
        with jax.enable_x64():
            for case in cases:
                with self.subTest(repr(case)):
                    actual = jax.jit(case.step)(*case.arrays)
                    attention_options.check(self, case, actual, TOLERANCES[case.dtype])

    @backends.on_each(quick_on_portable=True)
    def test_any_mixture(self):
        self.check(map(attention_options.random_case, range(8, 20, self.backend.stride)))

    @backends.on_each()
    @pytest.mark.slow
    def test_many_more_mixtures(self):
        self.check(map(attention_options.random_case, range(20, 110, self.backend.stride)))

    @backends.on_each(NATIVE)
    def test_few_queries_with_many_keys(self):
        self.check(DECODING)

    @backends.on_each(INSTRUCTION_SETS)
    def test_one_true_element_keeps_a_tile_of_the_mask(self):
        """Each tile of 64 x 64 has one, in another row and column."""
        keys = np.random.default_rng(0).permutation(64) * 65
        q, k, v = (normal(length, 1, 4).astype("float32") for length in (64, 4096, 4096))
        out = jsparse.attention(q, k, v, mask=keys[:, None] == np.arange(4096))
        np.testing.assert_allclose(out, v[keys], rtol=1e-6)

    @backends.on_each(dtype=["float32", "float64"])
    def test_a_row_of_the_lowest_float_has_equal_weights(self, dtype):
        """Such a bias absorbs the scores, and also the logarithm of the number of keys."""
        bias = np.zeros((12, 40), dtype)
        bias[3], bias[4, 1:], bias[5] = np.finfo(dtype).min, -1e30, -np.inf
        q, k, v = (normal(length, 1, 8).astype(dtype) for length in (12, 40, 40))
        with jax.enable_x64():
            jacobian = jax.jacrev(lambda v: jsparse.attention(q, k, v, bias=bias)[3:6, 0, 0])
            weights = jax.jit(jacobian)(v)[:, :, 0, 0]
        self.assert_close(weights, np.stack([np.full(40, 1 / 40), np.eye(40)[0], np.zeros(40)]))

    @backends.on_each(NATIVE)
    def test_one_huge_score_has_its_log_sum_and_its_gradient(self):
        q, k = np.float32([[[1e5]]]), np.linspace(1e5, 3e5, 70, dtype="f").reshape(70, 1, 1)
        attend = jax.jit(lambda v: jsparse.attention(q, k, v, return_residual=True))
        out, pull_back, log_sum = jax.vjp(attend, k, has_aux=True)
        self.assert_close(log_sum, np.float32([[3e10]]))
        self.assert_close(pull_back(jnp.ones_like(out))[0].ravel(), np.eye(70)[-1])

    @backends.on_each(NATIVE)
    def test_padded_queries_do_not_trip_debug_infs(self):
        x = normal(2, 4, 1, 2)
        gradient = jax.grad(lambda q: jsparse.attention(q, x, x, query_seq_lengths=[4, 1]).sum())
        with jax.debug_infs():
            self.assertEqual(np.asarray(gradient(x)).any((2, 3)).sum(1).tolist(), [4, 1])

    @backends.on_each(NATIVE)
    def test_a_query_that_sees_nothing_leaves_the_scales_gradient_alone(self):
        x, mask = normal(4, 1, 2), np.tri(4, k=-1, dtype=bool)
        gradient = jax.grad(
            lambda scale, q: jsparse.attention(q, x, x, scale=scale, mask=mask).sum()
        )
        poisoned = np.concatenate([np.nan * x[:1], x[1:]])
        self.assert_close(gradient(0.5, poisoned), gradient(0.5, x))

    @backends.on_each(NATIVE)
    def test_traced_settings_may_be_any_integers(self):
        q, k = normal(1, 20, 1, 4), normal(1, 30, 1, 4)
        pattern = Pattern.from_mask(np.ones((3, 4)), (8, 8))

        @jax.jit
        def results(offset, before, after):
            options = {"q_offset": offset, "local_window_size": (before, after)}
            return [
                with_gradients(
                    lambda *qkv, own=own: jsparse.attention(*qkv, own, **options), q, q, k, k
                )
                for own in (None, pattern)
            ]

        extremes = np.int32([-(2**31), 0, 2**31 - 1])
        for offset, before, after in itertools.product(extremes, repeat=3):
            free, on_pattern = jax.device_get(results(offset, before, after))
            self.assertTrue(np.isfinite(np.concatenate([*free, *on_pattern], axis=1)).all())
            self.assertEqual(on_pattern[0].any(), offset == 0 and min(before, after) >= 0)


class JaxTest(base.TestCase):
    @parameterized.parameters(*range(0, 128, 8))
    @pytest.mark.sweep(stride=5)
    def test_every_combination_of_its_options(self, first):
        rng = np.random.default_rng(0)
        (q, dout), (k, v) = normal(2, 2, 19, 4, 8), normal(2, 2, 23, 2, 8)
        mask = rng.random((2, 1, 19, 23)) < 0.7
        mask[..., range(19), range(19)] = True  # so that no row is wholly masked
        every = {
            "bias": normal(4, 19, 23),
            "mask": mask,
            "scale": 0.2,
            "is_causal": True,
            "query_seq_lengths": np.int32([19, 12]),
            "key_value_seq_lengths": np.int32([21, 19]),
            "local_window_size": (5, 2) if first % 16 else 4,
        }

        def step(attend, options):
            def function(q, k, v, given):
                return attend(q, k, v, return_residual=True, **options | given)

            given = {name: options[name] for name in options.keys() & {"bias"}}
            out, pull_back, log_sum = jax.vjp(function, q, k, v, given, has_aux=True)
            return out, log_sum[:, :12], pull_back(dout)

        combinations = [
            {name: x for bit, (name, x) in enumerate(every.items()) if number >> bit & 1}
            for number in range(first, first + 8)
        ]
        actual, expected = (
            jax.jit(lambda attend=attend: [step(attend, own) for own in combinations])()
            for attend in (jsparse.attention, jax.nn.dot_product_attention)
        )
        self.assert_close(actual, expected, 5e-6)

    def test_without_a_batch_and_in_half_precision(self):
        q, k, v = normal(3, 9, 2, 8).astype(jnp.bfloat16)
        options = {"mask": np.tri(9, dtype=bool)[None, None], "bias": np.arange(9) % 2}
        actual, expected = (
            jax.jit(lambda attend=attend: attend(q, k, v, return_residual=True, **options))()
            for attend in (jsparse.attention, jax.nn.dot_product_attention)
        )
        self.assertEqual([x.dtype for x in actual], [x.dtype for x in expected])
        self.assert_close(actual, expected, TOLERANCES["bfloat16"])


class DecodingTest(base.TestCase):
    @parameterized.parameters(None, 16)
    def test_a_cache_gives_the_rows_of_the_full_result(self, side):
        """In chunks of any size, with all options that depend on positions, and one compilation."""
        q, k, v = normal(3, 2, 60, 2, 8)
        options = {
            "pattern": side and Pattern.from_mask(np.tri(4) - np.eye(4, k=-2), (side, side)),
            "is_causal": True,
            "local_window_size": 40,
            "alibi_slopes": [0.5, 0.01],
            "dropout_rate": 0.2,
            "dropout_key": jax.random.key(0),
        }
        expected = jsparse.attention(q, k, v, **options)
        attend = jax.jit(lambda *qkv, first: jsparse.attention(*qkv, q_offset=first, **options))
        for size, first in itertools.product((1, 11), (0, 7, 31, 49)):
            written = np.arange(60)[:, None, None] < first + size
            caches = (np.where(written, x, np.nan) for x in (k, v))
            actual = attend(q[:, first : first + size], *caches, first=first)
            self.assert_close(actual, expected[:, first : first + size])
        self.assertEqual(attend._cache_size(), 2)

    def test_log_sums_merge_the_halves_of_the_keys(self):
        q, k, v = normal(3, 30, 2, 8)
        parts = [
            jsparse.attention(
                q,
                k[at : at + 15],
                v[at : at + 15],
                is_causal=True,
                q_offset=-at,
                return_residual=True,
            )
            for at in (0, 15)
        ]
        outs, log_sums = map(np.stack, zip(*parts, strict=True))
        merged = (np.exp(log_sums - np.logaddexp(*log_sums))[..., None] * outs).sum(0)
        self.assert_close(merged, jax.nn.dot_product_attention(q, k, v, is_causal=True))


class DropoutTest(base.TestCase):
    def test_draws_are_independent_and_have_the_rate(self):
        cases = [Case(None, 200, 200, batch=2, dropout=0.3, seed=seed) for seed in (0, 1)]
        kept = np.stack([case.kept for case in cases]) - 0.7
        error = 4 / np.sqrt(kept.size / 2)  # standard deviations
        self.assertLess(abs(kept.mean()), error * np.sqrt(0.21))
        shifts = [((1,), (axis,)) for axis in range(5)] + [((1, 1), (3, 4)), ((1, -1), (3, 4))]
        for shift, axes in shifts:
            self.assertLess(abs((kept * np.roll(kept, shift, axes)).mean()), error * 0.21, axes)
        self.assertLess(abs((kept * kept.swapaxes(3, 4)).mean()), (error + 1 / 200) * 0.21)

    def test_a_key_without_a_rate_drops_nothing(self):
        q = normal(9, 1, 4)
        actual = jsparse.attention(q, q, q, dropout_key=jax.random.PRNGKey(0))
        self.assert_equal(actual, jsparse.attention(q, q, q))


class ArgumentTest(base.TestCase):
    def test_new_windows_and_documents_compile_nothing(self):
        q, k, v = normal(3, 2, 40, 2, 8)
        attend = jax.jit(lambda **options: jsparse.attention(q, k, v, **options))
        distance = np.subtract.outer(np.arange(40), np.arange(40))
        for before, size in ((np.int32([3, 30]), 7), (np.int32([0, 9]), 25)):
            ids = np.arange(80).reshape(2, 40) // size
            mask = (ids[:, :, None] == ids[:, None]) & (distance <= before[:, None, None])
            expected = jax.nn.dot_product_attention(
                q, k, v, mask=(mask & (distance >= -2))[:, None]
            )
            self.assert_close(attend(local_window_size=(before, 2), segment_ids=ids), expected)
        self.assertEqual(attend._cache_size(), 1)

    def test_a_list_of_two_is_a_pair_only_if_it_is_not_the_batch(self):
        q, ids = normal(2, 4, 1, 2), [[0, 0, 1, 1], [0, 1, 1, 1]]
        expected = jsparse.attention(q, q, q, segment_ids=np.array(ids))
        for spelling in (ids, [ids, ids], (ids, ids)):
            self.assert_equal(jsparse.attention(q, q, q, segment_ids=spelling), expected)

    def test_boolean_segment_ids(self):
        q, ids = normal(4, 1, 2), np.array([True, False, True, True])
        self.assert_equal(*(jsparse.attention(q, q, q, segment_ids=x) for x in (ids, 5 * ids)))

    def test_only_queries_that_exist_need_a_row_of_the_pattern(self):
        x, pattern = normal(2, 4, 1, 2), Pattern.from_mask(np.ones((2, 2)), (2, 2))

        def attend(offset, lengths, x=x):
            return jsparse.attention(x, x, x, pattern, q_offset=offset, query_seq_lengths=lengths)

        def report(*arguments):
            checked = checkify.checkify(jax.jit(attend), checkify.index_checks)
            return checked(*map(np.int32, arguments))[0].get()

        self.assertFalse(attend([9, 2], [0, 2])[0].any())
        self.assertEqual(attend(1, [], x[:0]).shape, (0, 4, 1, 2))
        self.assertIsNone(report([9, 0], [0, 100]))
        self.assertIn("out-of-bounds", report([0, 2], [0, 3]))

    def test_dims_of_zero(self):
        x = normal(5, 1, 3)
        out, log_sum = jsparse.attention(x[..., :0], x[..., :0], x, return_residual=True)
        self.assert_close((out, log_sum), (0 * x + x.mean(0), np.full((5, 1), np.log(5))))
        out, log_sum = jsparse.attention(x, x, x[..., :0], return_residual=True)
        self.assertEqual(out.shape, (5, 1, 0))
        self.assert_equal(log_sum, jsparse.attention(x, x, x, return_residual=True)[1])
        _, log_sum = jsparse.attention(x, x[:0], x[:0], return_residual=True)
        self.assertEqual(log_sum.tolist(), [[-np.inf]] * 5)

    def test_a_bias_on_another_traced_pattern_gives_nan(self):
        x = normal(4, 1, 2)
        own, other = (Pattern.from_mask(m, (2, 2)).dynamic(2) for m in (np.eye(2), 1 - np.eye(2)))
        attend = jax.jit(lambda pattern, bias: jsparse.attention(x, x, x, pattern, bias=bias))
        bias = BSR(np.ones((2, 2, 2), "f"), own)
        self.assert_close(attend(own, bias), jsparse.attention(x, x, x, own))
        self.assertTrue(np.isnan(attend(other, bias)).all())

    def test_errors(self):
        x, pattern = np.ones((2, 16, 4, 8), np.float32), Pattern.from_mask(np.eye(2), (8, 8))
        blocks, ids = BSR(np.ones((2, 8, 8), "f"), pattern), np.zeros((2, 16), int)
        other = {"pattern": Pattern.from_mask(1 - np.eye(2), (8, 8))}
        cases = [
            (ValueError, "holds no key", {"local_window_size": (-1, 0)}),
            (ValueError, "holds no key", {"local_window_size": (-1, 5), "is_causal": True}),
            (ValueError, r"tuple \(before, after\)", {"local_window_size": np.int32([1, 2])}),
            (TypeError, "local_window_size must be integers", {"local_window_size": 2.5}),
            (TypeError, "For no limit, pass the length", {"local_window_size": (np.inf, 0)}),
            (TypeError, "Pass a bias or a mask by name", {"pattern": np.zeros((16, 16))}),
            (ValueError, "each of the 16 queries", {"segment_ids": ids[:, :1]}),
            (ValueError, "1 queries and 16 keys.* a tuple", {"q": x[:, :1], "segment_ids": ids}),
            (ValueError, "does not fit int32", {"segment_ids": ids + 2**32}),
            (ValueError, r"q_offset must broadcast to \[batch\]", {"q_offset": [1, 2, 3]}),
            (ValueError, "positions 1 to 16.* 0 to 15", {"q_offset": 1, "pattern": pattern}),
            (TypeError, "mask must be boolean.* as bias", {"mask": np.zeros((16, 16))}),
            (TypeError, "Pass booleans as mask", {"bias": np.zeros((16, 16), bool)}),
            (ValueError, r"here \(2, 4, 16, 16\), got \(2, 16\)", {"mask": ids > 0}),
            (ValueError, "Pass pattern=bias.pattern", {"bias": blocks}),
            (ValueError, "very slots of the pattern", {"bias": blocks, **other}),
            (ValueError, "2 matrices for 4 heads", {"bias": [blocks] * 2, "pattern": pattern}),
            (TypeError, "mask must be boolean", {"mask": blocks, "pattern": pattern}),
            (ValueError, r"alibi_slopes must broadcast", {"alibi_slopes": [1.0, 2.0]}),
            (ValueError, "logits_soft_cap must be positive", {"logits_soft_cap": 0}),
            (ValueError, "needs a dropout_key", {"dropout_rate": 0.1}),
            (ValueError, r"dropout_rate must be in \[0, 1\)", {"dropout_rate": 1}),
        ]
        for error, message, wrong in cases:
            with self.subTest(message), self.assertRaisesRegex(error, f"attention: .*{message}"):
                jsparse.attention(**{"q": x, "k": x, "v": x} | wrong)
        with self.assertRaisesRegex(TypeError, "logits_soft_cap .* static argument"):
            jax.jit(lambda cap: jsparse.attention(x, x, x, logits_soft_cap=cap))(1.0)
