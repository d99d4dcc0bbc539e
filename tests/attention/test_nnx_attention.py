"""nnx.attention_fn in Flax's MultiHeadAttention, against Flax's own attention."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from flax import nnx

import jsparse.nnx
from jsparse.nnx import attention_fn

from support import base
from support.matrices import normal

X = normal(2, 12, 16)
DISTANCE = np.subtract.outer(np.arange(12), np.arange(12))
BLOCKS = np.tri(3, dtype=bool) & ~np.eye(3, k=-1, dtype=bool)
# Options, and the mask that stands for them.
VARIANTS = {
    "plain": ({}, DISTANCE >= 0),
    "window": ({"is_causal": True, "local_window_size": 3}, (DISTANCE >= 0) & (DISTANCE <= 3)),
    "pattern": (
        {"pattern": jsparse.Pattern.from_mask(BLOCKS, (4, 4))},
        (DISTANCE >= 0) & np.kron(BLOCKS, np.ones((4, 4), bool)),
    ),
}


def layer(function=nnx.dot_product_attention, **options):
    options = {"decode": False, "num_kv_heads": 2, **options}
    return nnx.MultiHeadAttention(4, 16, attention_fn=function, rngs=nnx.Rngs(0), **options)


class AttentionFnTest(base.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jax.numpy_rank_promotion("allow"))

    def test_trains_as_flax_does(self):
        @nnx.jit
        def step(model, optimizer, mask):
            loss, grads = nnx.value_and_grad(lambda m: jnp.square(m(X, mask=mask) - X).mean())(
                model
            )
            optimizer.update(model, grads)
            return loss

        def losses(model, mask):
            optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
            return [step(model, optimizer, mask) for _ in range(4)]

        options, window = VARIANTS["window"]
        ids = np.arange(24).reshape(2, 12) // 5
        packed = nnx.make_attention_mask(ids, ids, jnp.equal)
        actual = losses(layer(attention_fn(**options)), packed)
        self.assert_close(actual, losses(layer(), packed * window), 1e-5)

    @parameterized.parameters(*VARIANTS)
    def test_decoding_equals_the_full_pass(self, name):
        options, mask = VARIANTS[name]
        model = layer(attention_fn(**options), decode=True)
        model.init_cache(X.shape)
        decode = nnx.jit(lambda model, token: model(token))
        tokens = [decode(model, X[:, i : i + 1]) for i in range(12)]
        self.assert_close(np.concatenate(tokens, 1), layer()(X, mask=mask), 1e-5)

    def test_decoding_after_left_padding(self):
        real = (np.arange(12) >= np.array([[0], [5]]))[:, None, None]
        options, mask = VARIANTS["window"]
        model = layer(attention_fn(**options), decode=True)
        model.init_cache(X.shape)
        tokens = [model(X[:, i : i + 1], mask=real) for i in range(12)]
        expected = layer()(X, mask=mask & real)
        self.assert_close(np.concatenate(tokens, 1)[:, 5:], expected[:, 5:], 1e-5)

    def test_one_query_on_padded_keys(self):
        mask = (np.arange(12) < np.array([[4], [9]]))[:, None, None]
        actual, expected = (own(X[:, :1], X, mask=mask) for own in (layer(attention_fn()), layer()))
        self.assert_close(actual, expected, 1e-5)

    def test_the_layers_own_settings_apply(self):
        actual, expected = (
            own(X[None], is_causal=True)
            for own in (layer(attention_fn(), dtype=jnp.bfloat16), layer(dtype=jnp.bfloat16))
        )
        self.assertEqual(actual.dtype, jnp.bfloat16)
        self.assert_close(actual, expected, 2e-2)

    @parameterized.parameters(True, False)
    def test_dropout(self, broadcast):
        model, twins = (
            layer(attention_fn(), dropout_rate=0.5, broadcast_dropout=broadcast),
            X[[0, 0]],
        )
        self.assert_close(model(twins, deterministic=True), layer()(twins), 1e-5)
        first, second = (model(twins, deterministic=False) for _ in range(2))
        self.assertFalse(np.allclose(first, second))
        self.assertEqual(np.allclose(*first), broadcast)

    def test_arrays_among_the_options_are_not_state(self):
        function = pickle.loads(pickle.dumps(attention_fn(alibi_slopes=jnp.arange(4.0))))
        model = nnx.merge(*nnx.split(layer(function)))
        self.assertEqual(*(jax.tree.structure(nnx.state(own)) for own in (model, layer())))

        def biased(*qkv, **options):
            bias = -np.arange(4.0)[:, None, None] * np.abs(DISTANCE)
            return nnx.dot_product_attention(*qkv, bias=jnp.asarray(bias), **options)

        self.assert_close(model(X), layer(biased)(X), 1e-5)

    def test_layers_with_equal_settings_have_one_structure(self):
        def structure(window, **options):
            pattern = jsparse.Pattern.from_mask(BLOCKS, (4, 4))
            return nnx.graphdef(layer(attention_fn(pattern, local_window_size=window, **options)))

        self.assertEqual(structure((3, 0)), structure((3, 0)))
        self.assertNotEqual(structure((3, 0)), structure((2, 0)))
        self.assertNotEqual(*(structure(3, alibi_slopes=np.full(4, x)) for x in (1.0, 2.0)))

    def test_errors(self):
        with self.assertRaisesRegex(ValueError, "attention_fn: .* without sow_weights"):
            layer(attention_fn())(X, sow_weights=True)
        with self.assertRaisesRegex(TypeError, "attention_fn: the layer sets dropout_rate"):
            attention_fn(dropout_rate=0.1)
        with self.assertRaisesRegex(TypeError, "unknown option window.*local_window_size"):
            attention_fn(window=3)
