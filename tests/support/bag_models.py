"""Flax models with embedding bags, and their twins in plain JAX code, which are the references."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jsparse.nnx
from jsparse import RowSparse

from support import tables
from support.matrices import normal

ROWS, DIM = 12, 4


class DenseBag(nnx.Module):
    """`EmbeddingBag` by indexing, with an array of [bags, ids, dim]."""

    def __init__(self, table, mode):
        self.embedding, self.mode = nnx.Param(jnp.asarray(table)), mode

    def __call__(self, ids, offsets=None, *, weights=None):
        table, ids = self.embedding[...], jnp.asarray(ids)
        rows, member = table[ids], (ids >= 0) & (ids < len(table))
        if weights is not None:
            rows = rows * jnp.where(member, weights, 0)[..., None]
        if offsets is not None:
            slots, offsets = jnp.arange(len(ids))[None], jnp.asarray(offsets)[:, None]
            rows, member = (
                rows[None],
                member[None] & (slots >= offsets[:-1]) & (slots < offsets[1:]),
            )
        count = member.sum(-1, keepdims=True)
        if self.mode == "max":
            # The gradient of `max` looks for equal values, which XLA may round differently.
            rows = jnp.where(member[..., None], rows, -jnp.inf)
            best = jnp.take_along_axis(rows, rows.argmax(-2, keepdims=True), -2)[..., 0, :]
            return jnp.where(count > 0, best, 0)
        total = jnp.where(member[..., None], rows, 0).sum(-2)
        return total / jnp.maximum(count, 1) if self.mode == "mean" else total


def sparse_bag(table, mode, **options):
    def init(key, shape, dtype):
        return jnp.zeros(shape, dtype) + np.asarray(table, dtype)

    return jsparse.nnx.EmbeddingBag(
        *table.shape, mode=mode, embedding_init=init, rngs=nnx.Rngs(0), **options
    )


class Model(nnx.Module):
    def __init__(self, bag=sparse_bag, mode="sum", rows=ROWS):
        self.users = bag(normal(rows, DIM, seed=1), "mean")
        self.items = bag(normal(rows, DIM, seed=2), mode)
        self.gain = nnx.Param(jnp.asarray(normal(DIM, seed=3)))

    def score(self, pooled):
        return jnp.sin(pooled @ self.gain[...]).sum()


def batch(seed=0):
    """Six bags of users of one length, and six ragged bags of items."""
    users = np.random.default_rng(seed).integers(-1, ROWS - 2, (6, 2), np.int32)
    return users, *tables.random_bags(ROWS, size=10, seed=seed)[:2]


def loss(model, users, items, offsets):
    return model.score(model.users(users) * model.items(items, offsets))


def arrays(state, rows=ROWS):
    """A state as a dict of arrays by path, with each `RowSparse` made dense."""
    values = {path: own.get_value() for path, own in nnx.to_flat_state(state)}
    return {
        path: own.to_dense(rows) if isinstance(own, RowSparse) else own
        for path, own in values.items()
    }


def train_step(model, optimizer, *batch, max_norm=None):
    value, grads = jsparse.nnx.value_and_grad(loss)(model, *batch)
    if max_norm is not None:
        grads = jsparse.optim.clip_by_global_norm(grads, max_norm)
    optimizer.update(model, grads)
    return value


def new_optimizer(model, **options):
    rule = jsparse.optim.adam(0.1, row_wise=True, weight_decay=0.1)
    return jsparse.nnx.Optimizer(model, optax.adam(0.1), tables=rule, **options)


_dense_gradient = nnx.jit(nnx.grad(loss))


def reference_run(steps, mode="sum", max_norm=np.inf):
    """The parameters after `new_optimizer` has taken each step, which is a list of batches."""
    model = Model(DenseBag, mode)
    variables = dict(nnx.to_flat_state(nnx.state(model)))
    trainers = {
        path: tables.Trainer("adam", 0.1, own[...], row_wise=True, weight_decay=0.1)
        for path, own in variables.items()
    }
    trainers["gain",] = tables.Trainer("adam", 0.1, model.gain[...][:, None])
    for batches in steps:
        terms = [jax.device_get(arrays(_dense_gradient(model, *own))) for own in batches]
        grads = {path: sum(np.float64(term[path]) for term in terms) for path in trainers}
        scale = min(1, max_norm / np.sqrt(sum((own**2).sum() for own in grads.values())))
        assert scale < 1 or max_norm == np.inf, "The gradient is too small to be clipped."
        touched = {
            "users": {row for users, _, _ in batches for row in users.flat},
            "items": {row for _, items, offsets in batches for row in items[: offsets[-1]]},
            "gain": set(range(DIM)),
        }
        for path, trainer in trainers.items():
            trainer.step({row: scale * grads[path][row] for row in touched[path[0]] - {-1}})
            variables[path][...] = np.float32(trainer.table).reshape(variables[path].shape)
    return arrays(nnx.state(model))
