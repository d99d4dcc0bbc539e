"""Pruning whole Flax models, against dense models whose weights NumPy has masked."""

import functools
import unittest.mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from flax import nnx

import jsparse
from jsparse.nnx import SparseLinear, finalize, prune

from support import base
from support.matrices import normal
from support.pruned_models import Transformer, X, kernels, mask_weights, masks_by, run


def magnitude(path, kernel):
    return np.float64(kernel) ** 2


def loss(model):
    return jnp.sin(model(X)).sum()


def train_step(model, optimizer, masks=None):
    grads = nnx.grad(loss)(model)
    for path, mask in (masks or {}).items():
        functools.reduce(lambda node, key: node[key], path, grads)["kernel"][...] *= mask
    optimizer.update(model, grads)


def sizes(model):
    return {path: layer.matrix.pattern.capacity for path, layer in kernels(model).items()}


class PruneTest(base.TestCase):
    @parameterized.parameters(
        (0.7, (1, 1)), (0.5, (4, 5)), (0, (1, 1)), (1, (2, 2)), (0.3, (32, 1))
    )
    @pytest.mark.sweep(first=2)
    def test_every_projection_keeps_its_largest_blocks(self, sparsity, block):
        model, dense = Transformer(), Transformer()
        mask_weights(dense, masks_by(magnitude, dense, sparsity, block))
        prune(model, sparsity, block_shape=block)
        self.assertEqual({type(layer) for layer in kernels(model).values()}, {SparseLinear})
        self.assert_close(run(model), run(dense), 1e-5)
        finalize(model)
        self.assert_close(run(model), run(dense), 1e-5)
        for path, layer in kernels(model).items():
            self.assertEqual(layer.matrix.pattern.is_dynamic, path[0] == "stack")

    @parameterized.parameters("function", "tuples", "strings", "state", "pure")
    @pytest.mark.sweep
    def test_scores_and_filter(self, form):
        def score(path, kernel):
            return normal(*kernel.shape, seed=len(path))

        model, dense, chosen = Transformer(), Transformer(), nnx.Not(nnx.PathContains("head"))
        by_path = {path: score(path, own.kernel) for path, own in kernels(dense).items()}
        state = nnx.map_state(
            lambda path, own: own.replace(score(path[:-1], own)), nnx.state(dense)
        )
        scores = {
            "function": score,
            "tuples": by_path,
            "strings": {".".join(path): own for path, own in by_path.items()},
            "state": state,
            "pure": nnx.to_pure_dict(state),
        }[form]
        masks = masks_by(score, dense, 0.6, (2, 2))
        del masks["head",]
        mask_weights(dense, masks)
        for sparsity in (0.2, 0.6):
            prune(model, sparsity, block_shape=(2, 2), scores=scores, filter=chosen)
        self.assertIs(type(model.head), nnx.Linear)
        self.assert_close(run(model), run(dense), 1e-5)

    @parameterized.parameters(((1, 1),), ((4, 5),))
    @pytest.mark.slow
    def test_a_schedule_carries_the_state_of_adam(self, block):
        model, dense, traces = Transformer(), Transformer(), []
        tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.02, eps=1e-3))
        optimizer, dense_optimizer = (nnx.Optimizer(m, tx, wrt=nnx.Param) for m in (model, dense))
        step = nnx.jit(lambda *run: traces.append(None) or train_step(*run))
        dense_step, masks = nnx.jit(train_step), None
        for sparsity in (0.3, 0.5, 0.7, 0.9, None):
            for _ in range(2):
                step(model, optimizer)
                dense_step(dense, dense_optimizer, masks)
            self.assert_close(run(model), run(dense), 1e-4)
            if sparsity is not None:
                prune(model, sparsity, block_shape=block, optimizer=optimizer)
                mask_weights(dense, masks := masks_by(magnitude, dense, sparsity, block))
                for moment in dense_optimizer.opt_state[1][0][1:]:
                    for path, mask in masks.items():
                        own = functools.reduce(lambda node, key: node[key], path, moment)
                        own["kernel"][...] *= mask
            if sparsity == 0.9:
                finalize(model, optimizer=optimizer)
        self.assertLen(traces, 3)  # dense, dynamic and final
        if block == (1, 1):
            self.assertEqual(sizes(model)["attention", "query"], round(12 * 12 * 0.1))
            self.assertEqual(sizes(model)["stack",], round(12 * 12 * 0.1))

    @pytest.mark.slow
    def test_a_schedule_runs_inside_jit_and_never_regrows(self):
        model, dense = Transformer(), Transformer()
        mask_weights(dense, masks_by(magnitude, dense, 0.8))
        prune(model, 0)
        jitted = nnx.jit(prune)
        for sparsity in (0.5, 0.8, 0.1):
            jitted(model, sparsity)
        self.assert_close(run(model), run(dense), 1e-5)

    @pytest.mark.slow
    def test_a_later_prune_reaches_caches_and_works_in_cond(self):
        def trained(cached):
            model = Transformer()
            optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
            prune(model, 0.5, optimizer=optimizer)
            step = (nnx.cached_partial if cached else functools.partial)(
                nnx.jit(train_step), model, optimizer
            )
            step()
            if cached:
                prune(model, 0.75, optimizer=optimizer)
            else:
                branches = lambda m, o: prune(m, 0.75, optimizer=o), lambda m, o: None
                nnx.jit(lambda flag, *run: nnx.cond(flag, *branches, *run))(True, model, optimizer)
            step()
            return run(model)

        self.assert_close(trained(True), trained(False), 1e-5)

    def test_a_stack_that_is_mapped_without_its_patterns(self):
        prune(stack := Transformer().stack, 0.5)
        mapped = nnx.vmap(
            lambda layer: layer(X), in_axes=(nnx.StateAxes({nnx.Param: 0, ...: None}),)
        )
        self.assertRaisesRegex(ValueError, "PatternVariable as well", mapped, stack)

    def test_a_static_layer_is_pruned_further(self):
        layer = SparseLinear(jsparse.Pattern.from_mask(np.ones((2, 3))), rngs=nnx.Rngs(0))
        layer.kernel[...] = jnp.array([1.0, -6, 2, 5, -3, 4])
        optimizer = nnx.Optimizer(layer, optax.sgd(0.0, momentum=1.0), wrt=nnx.Param)
        optimizer.update(layer, nnx.state(layer, nnx.Param))
        prune(layer, 0.5, optimizer=optimizer)
        self.assertFalse(layer.matrix.pattern.is_dynamic)
        self.assert_equal(layer.matrix.to_dense(), [[0, -6, 0], [5, 0, 4]])
        optimizer.update(layer, nnx.state(layer, nnx.Param))
        self.assert_equal(optimizer.opt_state[0].trace["kernel"][...], [-12, 10, 8])

    def test_a_shared_layer_stays_shared(self):
        layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        prune(model := nnx.Sequential(layer, nnx.relu, layer), 0.75)
        self.assertIs(model.layers[0], model.layers[2])
        self.assertEqual(layer.matrix.pattern.capacity, 4)

    @pytest.mark.slow
    def test_attention_decodes(self):
        def decoded(attention):
            attention.init_cache(X.shape)
            return [attention(X[:, [i]], decode=True) for i in range(X.shape[1])]

        model, dense = Transformer(), Transformer()
        mask_weights(dense, masks_by(magnitude, dense, 0.5))
        prune(model, 0.5)
        self.assert_close(decoded(model.attention), decoded(dense.attention), 1e-5)

    def test_refusals_change_nothing(self):
        class Described(nnx.Linear):
            def describe(self): ...

        def with_last(layer):
            return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), layer)

        rngs = nnx.Rngs(0)
        plain, tied = (with_last(nnx.Linear(4, 4, rngs=rngs)) for _ in range(2))
        tied.layers[1].kernel = tied.layers[0].kernel
        factored = optax.adafactor(0.1, min_dim_size_to_factor=2)
        for message, model, options in (
            (
                "layers.1 is a LoRALinear",
                with_last(nnx.LoRALinear(4, 4, lora_rank=1, rngs=rngs)),
                {},
            ),
            ("whose `describe`", with_last(Described(4, 4, rngs=rngs)), {}),
            ("own dot_general", with_last(nnx.Linear(4, 4, dot_general=print, rngs=rngs)), {}),
            ("would untie", tied, {}),
            (
                "inside a SpectralNorm",
                with_last(nnx.SpectralNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs)),
                {},
            ),
            ("selects no", plain, {"filter": nnx.Param}),
            ("nothing at the path", plain, {"scores": {"layers.0": np.ones((4, 4))}}),
            (r"kernel's shape \(4, 4\)", plain, {"scores": lambda *_: np.ones(16)}),
            ("Adafactor", plain, {"optimizer": nnx.Optimizer(plain, factored, wrt=nnx.Param)}),
            (
                "another module",
                plain,
                {"optimizer": nnx.Optimizer(tied, optax.adam(1), wrt=nnx.Param)},
            ),
        ):
            with self.subTest(message), self.assertRaisesRegex((TypeError, ValueError), message):
                prune(model, 0.5, **options)
            self.assertIs(type(model.layers[0]), nnx.Linear)
        self.assertRaisesRegex(TypeError, "abstract", prune, nnx.eval_shape(Transformer), 0.5)
        self.assertRaisesRegex(TypeError, "sparsity is traced", nnx.jit(prune), plain, 0.5)
        prune(plain, 0.5, block_shape=(2, 2))
        self.assertRaisesRegex(
            ValueError, "already has blocks", prune, plain, 0.5, block_shape=(4, 4)
        )
        self.assertRaisesRegex(TypeError, "outside jit", nnx.jit(finalize), plain)


class FromLinearTest(base.TestCase):
    @parameterized.parameters(
        ((3, 4), (2, 5), {"axis": (0, -1)}, (3, 7, 4)),
        (6, (2, 5), {"axis": 1, "use_bias": False}, (2, 6, 3)),
        ((2, 3), 5, {"axis": (-2, -1), "batch_axis": {0: 2}}, (2, 7, 2, 3)),
        (6, 5, {"batch_axis": {0: 2, 1: 3}}, (2, 3, 6)),
    )
    @pytest.mark.sweep
    def test_linear_general(self, inputs, outputs, options, shape):
        init = nnx.initializers.normal(1)
        dense = nnx.LinearGeneral(inputs, outputs, bias_init=init, rngs=nnx.Rngs(0), **options)
        layer, x = SparseLinear.from_linear(dense, 0.5, block_shape=(2, 3)), normal(*shape)
        mask_weights(dense, masks_by(magnitude, dense, 0.5, (2, 3)))
        self.assert_close(layer(x), dense(x))
        self.assertRaisesRegex(ValueError, "inputs must", layer, normal(9, 9))

    def test_preferred_element_type_and_precision(self):
        options = {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32}
        dense = nnx.Linear(8, 4, precision=("default", "highest"), rngs=nnx.Rngs(0), **options)
        layer, x = SparseLinear.from_linear(dense, 0), normal(3, 8)
        self.assertEqual(
            (layer(x).dtype, layer.precision), (jnp.float32, jax.lax.Precision.HIGHEST)
        )
        self.assert_close(layer(x), dense(x))

    def test_an_adapter_is_refused(self):
        adapted = nnx.LoRALinear(4, 4, lora_rank=1, rngs=nnx.Rngs(0))
        self.assertRaisesRegex(TypeError, "would drop", SparseLinear.from_linear, adapted, 0.5)

    def test_from_matrix_copies(self):
        W, x = jsparse.BSR.from_dense(normal(4, 6), (2, 3)), normal(4)
        bias = jnp.asarray(normal(6))
        for matrix in W, W.dynamic(7), jsparse.BSR.from_dense(normal(4, 6), (1, 1)):
            layer = SparseLinear.from_matrix(matrix, bias)
            y = nnx.jit(lambda layer: layer(x), donate_argnums=0)(layer)
            self.assert_close(y, x @ np.asarray(matrix.to_dense()) + np.asarray(bias))

    def test_a_pattern_that_a_trace_cannot_see_is_never_silently_wrong(self):
        saved, fresh = (
            SparseLinear.from_linear(nnx.Linear(8, 8, rngs=nnx.Rngs(seed)), 0.5) for seed in (0, 1)
        )
        pure, x = nnx.to_pure_dict(nnx.state(saved)), normal(8)

        def result(layer):
            return jax.jit(lambda pure: nnx.merge(nnx.graphdef(layer), pure)(x))(pure)

        self.assert_close(result(saved), saved(x))
        self.assertTrue(np.isnan(result(fresh)).all())
        nnx.update(fresh, jax.tree.map(jnp.zeros_like, nnx.state(fresh)))
        self.assertRaisesRegex(ValueError, "no longer holds a pattern", fresh, x)

    @pytest.mark.slow
    def test_pruning_inside_jit_gives_a_static_pattern_outside(self):
        def create(sparsity):
            return SparseLinear.from_linear(nnx.Linear(80, 80, rngs=nnx.Rngs(0)), sparsity)

        for sparsity in (0.5, 0.995):  # a bitmask, and indices
            layer, x = nnx.jit(create, static_argnums=0)(sparsity), normal(80)
            self.assertEqual(layer.matrix.pattern, create(sparsity).matrix.pattern)
            self.assert_close(nnx.jit(lambda layer, x: layer(x))(layer, x), create(sparsity)(x))
        self.assertRaisesRegex(ValueError, "rewirable=True", nnx.jit(lambda: create(0.5)(x)))

    def test_a_step_does_not_read_the_pattern_back(self):
        layer = SparseLinear.from_linear(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), 0.5)
        with unittest.mock.patch.object(np, "split", side_effect=AssertionError) as read:
            for jit in nnx.jit, jax.jit:
                layer = jit(lambda layer: layer)(layer)
            self.assertFalse(read.called)
            self.assertRaises(AssertionError, jax.tree.map, jnp.copy, layer)


class InitialiserTest(base.TestCase):
    def test_each_kind(self):
        mask = np.array([[1, 0, 1], [0, 1, 1]])
        pattern, kept = jsparse.Pattern.from_mask(mask, (2, 2)), np.kron(mask, np.ones((2, 2)))
        lecun = nnx.initializers.lecun_normal()
        dense = nnx.Linear(4, 6, kernel_init=lecun, rngs=nnx.Rngs(0)).kernel[...]
        for init, expected in (
            (lecun, dense),
            (nnx.initializers.ones, 1),
            (jsparse.init.identity, np.hstack([np.eye(4), np.eye(4, 2)])),
            (
                functools.partial(jsparse.init.identity, scale=2),
                2 * np.hstack([np.eye(4), np.eye(4, 2)]),
            ),
            (nnx.with_metadata(lecun, tag="lecun"), dense),
        ):
            layer = SparseLinear(pattern, kernel_init=init, rngs=nnx.Rngs(0))
            self.assert_close(layer.matrix.to_dense(), expected * kept)
        self.assertEqual(layer.kernel.tag, "lecun")

    def test_a_dense_initialiser_for_a_huge_matrix_is_refused(self):
        pattern = jsparse.Pattern.from_coo([0], [0], (10**5, 10**5))
        with self.assertRaisesRegex(ValueError, "jsparse.init"):
            SparseLinear(pattern, kernel_init=nnx.initializers.normal(), rngs=nnx.Rngs(0))
