"""`jsparse.nnx.value_and_grad`, against Flax's own on a twin model in plain JAX code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from flax import nnx

import jsparse.nnx
from jsparse import RowSparse
from jsparse.nnx import Table, value_and_grad

from support import base, tables
from support.bag_models import DIM, ROWS, DenseBag, Model, arrays, sparse_bag
from support.matrices import normal

# Two micro-batches of ragged bags, each with an empty bag and padding in and after the bags.
IDS, OFFSETS, _ = map(
    np.stack, zip(*(tables.random_bags(ROWS, size=10, seed=s) for s in (0, 1)), strict=True)
)
WEIGHTS = normal(*IDS.shape)


def ragged(model, ids, offsets):
    return model.score(model.items(ids, offsets))


def weighted(model, ids, offsets):
    learned = WEIGHTS[0] * model.gain[0] + model.users(ids[1, :, None])[:, 0]
    return model.score(model.items(ids[0], offsets[0], weights=learned))


def twice(model, ids, offsets):
    return ragged(model, ids[0], offsets[0]) * model.score(model.items(ids.reshape(2, 2, 5)))


def computed_ids(model, ids, offsets):
    nearest = jnp.argsort(model.users(ids), axis=-1) * 4  # the last of them is past the end
    return model.score(model.items(nearest) * model.users(ids))


def mapped(model, ids, offsets):
    return nnx.vmap(ragged, in_axes=(None, 0, 0))(model, ids, offsets).prod()


def mapped_apart(model, ids, offsets):
    def one(model, ids, offsets, weights):
        return model.score(model.items(ids, offsets, weights=weights))

    inner = nnx.vmap(one, in_axes=(None, None, 0, None))
    return nnx.vmap(inner, in_axes=(None, None, None, 0))(model, ids[0], offsets, WEIGHTS).prod()


def scanned(model, ids, offsets):
    @nnx.scan(in_axes=(None, nnx.Carry, 0, 0), reverse=True)
    def step(model, carry, ids, offsets):
        return jnp.cos(carry) * ragged(model, ids, offsets), model.score(model.users(ids))

    last, each = step(model, 0.5, ids, offsets)
    return last + each[0] - 2 * each[1]


def carried(model, ids, offsets):
    def step(model, ids, offsets):
        return model, ragged(model, ids, offsets)

    return nnx.scan(step, in_axes=(nnx.Carry, 0, 0))(model, ids, offsets)[1].prod()


def rematerialized(model, ids, offsets):
    return nnx.remat(twice)(model, ids, offsets)


_jitted = nnx.jit(ragged)


def jitted(model, ids, offsets):
    return _jitted(model, ids[0], offsets[0]) * _jitted(model, ids[1], offsets[1])


def branching(model, ids, offsets):
    def of_users(model, ids, offsets):
        return model.score(model.users(ids))

    @nnx.scan(in_axes=(None, 0, 0, 0), out_axes=0)
    def step(model, flag, ids, offsets):
        return nnx.cond(flag, nnx.remat(ragged), of_users, model, ids, offsets)

    return step(model, jnp.array([True, False]), ids, offsets).prod()


def partly_stopped(model, ids, offsets):
    frozen = jax.lax.stop_gradient(model.items.embedding[...])
    return jnp.sin(model.items(ids) @ frozen.T).sum()


LOSSES = (
    *(weighted, twice, computed_ids, mapped, mapped_apart, scanned, carried, rematerialized),
    *(jitted, branching, partly_stopped),
)


def named_rows(grad):
    """The rows that a step with this gradient decays."""
    opt, ones = jsparse.optim.sgd(1.0, weight_decay=1.0), jnp.ones((ROWS, DIM))
    return set(np.flatnonzero(opt.step(ones, 0 * grad, opt.init(ones))[0][:, 0] == 0))


class GradientTest(base.TestCase):
    def check(self, loss, sparse, dense, *arguments, tolerance=1e-5):
        value, grads = nnx.jit(value_and_grad(loss))(sparse, *arguments)
        expected, expected_grads = nnx.jit(nnx.value_and_grad(loss))(dense, *arguments)
        for _, own in nnx.to_flat_state(grads):
            self.assertEqual(isinstance(own.get_value(), RowSparse), isinstance(own, Table))
        self.assertEqual(arrays(grads).keys(), arrays(expected_grads).keys())
        self.assert_close((value, arrays(grads)), (expected, arrays(expected_grads)), tolerance)
        return grads

    @parameterized.named_parameters(
        (f"{loss.__name__}_{mode}", loss, mode)
        for loss in LOSSES
        for mode in ("sum", "mean", "max")
    )
    @pytest.mark.sweep(stride=14)
    def test_matches_the_dense_gradient(self, loss, mode):
        self.check(loss, Model(mode=mode), Model(DenseBag, mode), IDS, OFFSETS)

    @pytest.mark.slow
    def test_a_shared_table_has_one_gradient(self):
        models = Model(mode="max"), Model(DenseBag, "max")
        for model in models:
            model.users.embedding = model.items.embedding
        grads = self.check(weighted, *models, IDS, OFFSETS)
        self.assertLen(nnx.to_flat_state(grads), 2)

    @pytest.mark.slow
    def test_half_precision_table(self):
        half = functools.partial(sparse_bag, param_dtype=jnp.bfloat16, dtype=jnp.float32)
        self.check(weighted, Model(half), Model(DenseBag), IDS, OFFSETS, tolerance=0.05)

    @parameterized.parameters("sum", "max")
    @pytest.mark.sweep
    def test_names_only_the_rows_that_were_looked_up(self, mode):
        def loss(model, flag):
            first, second = (
                lambda m, ids=ids: m.items(ids, [0, 2]).sum() for ids in ([1, 2, 3], [4, 5])
            )
            return nnx.cond(flag, first, second, model)

        step = nnx.jit(value_and_grad(loss))
        for flag, rows in (True, {1, 2}), (False, {4, 5}):
            grads = step(Model(mode=mode), flag)[1]
            self.assertEqual(named_rows(grads["items"]["embedding"].get_value()), rows)
            self.assertEqual(named_rows(grads["users"]["embedding"].get_value()), set())

    @parameterized.product(mode=("sum", "max"), shape=((0, 3), (3, 0)))
    @pytest.mark.slow
    def test_no_ids(self, mode, shape):
        def loss(model, ids):
            return model.items(ids).sum() + model.items(ids.ravel(), [0]).sum()

        grads = nnx.jit(value_and_grad(loss))(Model(mode=mode), np.zeros(shape, np.int32))[1]
        self.assertEqual(named_rows(grads["items"]["embedding"].get_value()), set())

    @pytest.mark.slow
    def test_an_id_past_the_end_does_not_count_towards_the_norm(self):
        step = nnx.jit(value_and_grad(lambda model, ids: model.items(ids).sum()))
        grads = step(Model(), np.array([[3], [ROWS]]))[1]
        self.assert_close(jsparse.optim.global_norm(grads), np.sqrt(DIM))

    @pytest.mark.slow
    def test_a_table_in_a_module_of_the_users(self):
        def loss(table, ids):
            rows, local_ids, _ = jsparse.gather_rows(table[...], ids)
            return (rows[local_ids] ** 2).sum()

        table = normal(ROWS, DIM)
        grad = value_and_grad(loss)(Table(jnp.asarray(table)), np.array([3, 5, 3]))[1]
        counts = np.bincount([3, 5, 3], minlength=ROWS)[:, None]
        self.assert_close(grad.get_value().to_dense(ROWS), 2 * counts * table)

    @pytest.mark.slow
    def test_an_ensemble(self):
        def gradients(transform, bag):
            models = jax.tree.map(lambda own: jnp.stack([own, own[::-1]]), Model(bag))
            return nnx.jit(nnx.vmap(lambda *own: arrays(transform(ragged)(*own)[1])))(
                models, IDS, OFFSETS
            )

        expected = gradients(nnx.value_and_grad, DenseBag)
        self.assert_close(gradients(value_and_grad, sparse_bag), expected, 1e-5)


class Stateful(Model):
    def __init__(self, bag):
        super().__init__(bag)
        self.norm = nnx.BatchNorm(DIM, momentum=0.5, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))


class LikeFlaxTest(base.TestCase):
    @parameterized.parameters(True, False)
    @pytest.mark.sweep
    def test_arguments_and_changes_of_state(self, jit):
        def loss(model, ids, shift, rngs, *, power):
            hidden = model.dropout(model.norm(model.items(ids) + shift["x"]))
            model.hidden = nnx.Intermediate(hidden)
            return model.score(hidden**power + rngs.normal()), {"hidden": hidden}

        def run(transform, bag):
            argnums = 2, nnx.DiffState(0, nnx.All(nnx.Param, nnx.Not(nnx.PathContains("users"))))
            gradient = transform(argnums=argnums, has_aux=True)(functools.partial(loss, power=2))

            def step(model, rngs):
                outputs, (dshift, grads) = gradient(model, IDS.reshape(5, 4), shift, rngs)
                return outputs, dshift, arrays(grads), nnx.pop(model, nnx.Intermediate)

            model, rngs, shift = Stateful(bag), nnx.Rngs(2), {"x": normal(5, DIM)}
            step = nnx.jit(step) if jit else step
            results = [step(model, rngs) for _ in range(2)]
            return results, nnx.state((model, rngs), nnx.Any(nnx.BatchStat, nnx.RngCount))

        self.assert_close(run(value_and_grad, sparse_bag), run(nnx.value_and_grad, DenseBag), 2e-5)

    def test_keywords_and_data_that_is_not_an_array(self):
        def loss(label, model):
            return model.items([[1]]).sum(), (label, 3, model.items.embedding[...])

        def run(model):
            (_, aux), grads = value_and_grad(loss, argnums=1, has_aux=True)("text", model=model)
            self.assertEqual(aux[:2], ("text", 3))
            self.assertIs(aux[2], model.items.embedding.get_value())
            self.assertIsInstance(grads["items"]["embedding"].get_value(), RowSparse)

        nnx.eval_shape(run, Model())

    def test_strict_promotion(self):
        with jax.numpy_dtype_promotion("strict"):
            for mode in "mean", "max":
                jax.eval_shape(value_and_grad(scanned), Model(mode=mode), IDS, OFFSETS)


def _tied_head(model):
    return (model.items(IDS) @ model.items.embedding[...].T).sum()


def _in_while_loop(model):
    return jax.lax.while_loop(lambda x: x < 1, lambda x: x + model.items(IDS).sum(), 0.0)


def _in_custom_rule(model):
    look_up = jax.custom_jvp(lambda table: jsparse.embedding_bag(table, IDS))
    look_up.defjvp(lambda primals, tangents: (look_up(*primals), look_up(*tangents)))
    return look_up(model.items.embedding[...]).sum()


def _chosen_by_cond(model):
    both = model.items.embedding[...], model.users.embedding[...]
    table = jax.lax.cond(model.gain[0] > 0, lambda: both[0], lambda: both[1])
    return jsparse.embedding_bag(table, IDS).sum()


def _swapped_in_scan(model):
    both = model.items.embedding[...], model.users.embedding[...]
    first, _ = jax.lax.scan(lambda pair, _: (pair[::-1], None), both, length=3)[0]
    return jsparse.embedding_bag(first, IDS).sum()


def _over_rows(model):
    return jax.lax.map(jnp.sum, model.items.embedding[...]).sum()


def _as_weights(model):
    ids = np.zeros((ROWS, DIM), np.int32)
    return model.users(ids, weights=model.items.embedding[...]).sum()


def _rescaled(model):
    model.items.embedding[...] *= 2
    return model.items(IDS).sum()


class ErrorTest(base.TestCase):
    @parameterized.parameters(
        (_tied_head, "transpose"),
        (_in_while_loop, "while"),
        (_in_custom_rule, "custom_jvp_call"),
        (_chosen_by_cond, "cond"),
        (_swapped_in_scan, "scan"),
        (_over_rows, "scan"),
        (_as_weights, "jsparse_pool"),
        (_rescaled, "mul"),
    )
    def test_any_other_use_of_a_table_is_refused(self, loss, primitive):
        model = Model()
        before = model.items.embedding.get_value()
        message = rf"table (items|users)\.embedding goes into `{primitive}` at .*\.py:\d+"
        self.assertRaisesRegex(ValueError, message, value_and_grad(loss), model)
        self.assertIs(model.items.embedding.get_value(), before)

    @pytest.mark.slow
    def test_the_fix_for_a_tied_head(self):
        model = Model()
        model.items.embedding = nnx.Param(model.items.embedding.get_value())
        expected = nnx.grad(_tied_head)(Model(DenseBag))
        self.assert_close(arrays(value_and_grad(_tied_head)(model)[1]), arrays(expected))

    def test_a_stack_of_tables_is_refused(self):
        models = jax.tree.map(lambda own: np.stack([own, own]), Model())
        with self.assertRaisesRegex(ValueError, r"float32\[2, 12, 4\]. In place of a stack"):
            value_and_grad(lambda models: nnx.vmap(lambda m: m.items(IDS))(models).sum())(models)

    def test_wrong_calls(self):
        model = Model()
        for message, call in {
            "ids.* is 12, outside": lambda: value_and_grad(lambda m: m.items([12]).sum())(model),
            "scalar, got float32": lambda: value_and_grad(lambda m: m.items(IDS))(model),
            "set has_aux": lambda: value_and_grad(lambda m: (1.0, 2))(model),
            "must return a pair": lambda: value_and_grad(lambda m: 1.0, has_aux=True)(model),
            "got 1 positional": lambda: value_and_grad(lambda m: 1.0, argnums=1)(model),
            "arguments once": lambda: value_and_grad(ragged, argnums=(0, 0)),
            "one of its methods": lambda: value_and_grad(model.score),
        }.items():
            self.assertRaisesRegex((TypeError, ValueError), message, call)
