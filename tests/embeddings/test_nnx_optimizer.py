"""`jsparse.nnx.Optimizer` over several steps, against optimizers written in NumPy."""

import functools
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from absl.testing import parameterized
from flax import nnx

import jsparse.nnx
from jsparse.nnx import Optimizer, value_and_grad

from support import base
from support.bag_models import (
    DIM,
    Model,
    arrays,
    batch,
    loss,
    new_optimizer,
    reference_run,
    sparse_bag,
    train_step,
)

BATCHES = [batch(seed) for seed in range(4)]
STEPS = [[own] for own in BATCHES]


def jitted_step(**options):
    return nnx.jit(functools.partial(train_step, **options), donate_argnums=(0, 1))


class OptimizerTest(base.TestCase):
    @parameterized.product(mode=("sum", "mean", "max"), max_norm=(0.5, None))
    @pytest.mark.sweep
    def test_steps_with_joint_clipping(self, mode, max_norm):
        model, step = Model(mode=mode), jitted_step(max_norm=max_norm)
        optimizer = new_optimizer(model)
        for own in BATCHES:
            step(model, optimizer, *own)
        expected = reference_run(STEPS, mode, max_norm or np.inf)
        self.assert_close(arrays(nnx.state(model)), expected, 1e-4)
        self.assertEqual(optimizer.step[...], len(BATCHES))

    @parameterized.parameters("sum", "max")
    @pytest.mark.sweep
    def test_micro_batches_accumulate_in_scan(self, mode):
        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer, *batches):
            each = nnx.scan(value_and_grad(loss), in_axes=(None, 0, 0, 0), out_axes=0)
            _, stacked = each(model, *batches)
            grads = jax.tree.map(
                lambda own: own if isinstance(own, jsparse.RowSparse) else own.sum(0),
                stacked,
                is_leaf=lambda own: isinstance(own, jsparse.RowSparse),
            )
            optimizer.update(model, jsparse.optim.clip_by_global_norm(grads, 0.5))

        model, steps = Model(mode=mode), [BATCHES[:2], BATCHES[2:]]
        optimizer = new_optimizer(model)
        for batches in steps:
            step(model, optimizer, *map(np.stack, zip(*batches, strict=True)))
        self.assert_close(arrays(nnx.state(model)), reference_run(steps, mode, 0.5), 1e-4)

    @parameterized.parameters(loss, lambda model, users, *_: model.items(users).sum())
    def test_tables_are_updated_in_place(self, loss):
        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(model, optimizer, *batch):
            value, grads = value_and_grad(loss)(model, *batch)
            optimizer.update(model, jsparse.optim.clip_by_global_norm(grads, 1.0))
            return model, optimizer, value

        rows = 100_000
        model = Model(rows=rows)
        compiled = step.lower(model, new_optimizer(model), *batch()).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, rows)
        self.assertNotRegex(compiled.as_text(), rf"\[{rows},{DIM}\]\S* (copy|fusion|broadcast)\(")

    @parameterized.parameters(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
    @pytest.mark.slow
    def test_sharded_tables(self, kind):
        bag = functools.partial(sparse_bag, embedding_metadata={"out_sharding": ("rows", None)})
        with jax.set_mesh(jax.make_mesh((2, 2), ("data", "rows"), (kind,) * 2)):
            model, step = Model(bag), jitted_step(max_norm=0.5)
            optimizer = new_optimizer(model)
            for users, *rest in BATCHES:
                step(model, optimizer, jax.device_put(users, jax.P("data")), *rest)
        for leaf in jax.tree.leaves((model.items, optimizer.table_state)):
            self.assertEqual(leaf.sharding.spec[:1], ("rows",) * (leaf.ndim > 0))
        self.assert_close(arrays(nnx.state(model)), reference_run(STEPS, max_norm=0.5), 1e-4)

    @pytest.mark.slow
    def test_resumes_from_a_checkpoint(self):
        def create():
            return (model := Model()), new_optimizer(model)

        run, step = create(), jitted_step()
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "run")
        for own in BATCHES[:2]:
            step(*run, *own)
        graphdef, abstract = nnx.split(nnx.eval_shape(create))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, nnx.state(run))
            checkpointer.wait_until_finished()
            run = nnx.merge(graphdef, checkpointer.restore(path, abstract))
        for own in BATCHES[2:]:
            step(*run, *own)
        self.assert_close(arrays(nnx.state(run[0])), reference_run(STEPS), 1e-4)

    @pytest.mark.slow
    def test_a_model_with_tables_is_pruned(self):
        model = nnx.Sequential(
            sparse_bag(np.ones((5, 4)), "sum"), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        )
        optimizer = Optimizer(model, optax.sgd(0.0, momentum=1.0), tables=jsparse.optim.sgd(1.0))
        gradient, expected = value_and_grad(lambda model: model([[2]]).sum()), np.ones((5, 4))
        for sparsity in 0.5, 0.75:
            jsparse.nnx.prune(model, sparsity, optimizer=optimizer)
            expected[2] -= model.layers[1].matrix.to_dense().sum(1)
            optimizer.update(model, gradient(model)[1])
        self.assert_close(model.layers[0].embedding[...], expected)

    def test_a_frozen_table_and_refused_gradients(self):
        model = Model()
        before, optimizer = arrays(nnx.state(model)), new_optimizer(model)
        trained = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("users")))
        _, partial = value_and_grad(loss, argnums=nnx.DiffState(0, trained))(model, *batch())
        for message, grads in (
            ("in place of Flax's", jax.tree.map(jnp.ones_like, nnx.state(model))),
            ("nothing for the table users.embedding", partial),
            ("second result", (0.0, partial)),
        ):
            self.assertRaisesRegex((TypeError, ValueError), message, optimizer.update, model, grads)
        self.assert_close(arrays(nnx.state(model)), before, 0)
        new_optimizer(model, wrt=trained).update(model, partial)
        after = arrays(nnx.state(model))
        changed = {path[0] for path in before if (before[path] != after[path]).any()}
        self.assertEqual(changed, {"items", "gain"})
