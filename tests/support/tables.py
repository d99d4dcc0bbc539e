"""Seeded bags of ids, and the lookups and optimizers as NumPy loops in float64."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jsparse import RowSparse, optim

from support.matrices import normal


class Bags(NamedTuple):
    ids: Any
    offsets: Any
    weights: Any

    def members(self, rows):
        """For each bag, the slots that are not padding."""
        spans = zip(self.offsets[:-1], self.offsets[1:], strict=True)
        return [[slot for slot in range(*span) if 0 <= self.ids[slot] < rows] for span in spans]


def random_bags(rows=11, count=6, size=24, seed=0, hot=0.3):
    """Repeats, an empty bag, and padding in and after the bags, whose weights are NaN.

    No id names the first or last row, where a clamped or wrapped one would land.
    """
    rng = np.random.default_rng(seed)
    ids = np.where(rng.random(size) < hot, 2, rng.integers(1, rows - 1, size))
    ids[rng.random(size) < 0.15] = -1
    offsets = np.sort(rng.integers(size - 1, size=count + 1))
    offsets[0], offsets[2], offsets[-1] = 0, offsets[1], size - 2
    used = (ids >= 0) & (np.arange(size) < offsets[-1])
    weights = np.where(used, normal(size, seed=seed), np.nan)
    return Bags(ids.astype(np.int32), offsets.astype(np.int32), weights.astype(np.float32))


def pool(table, bags, mode, dy):
    """The lookup, and the gradients of the table and the weights for the cotangent `dy`."""
    table, dy = np.asarray(table, np.float64), np.asarray(dy, np.float64)
    weights = np.ones(len(bags.ids)) if bags.weights is None else bags.weights.astype(np.float64)
    pooled, dtable, dweights = np.zeros(dy.shape), np.zeros(table.shape), np.zeros(len(weights))
    for bag, slots in enumerate(bags.members(len(table))):
        if not slots:
            continue
        ids = bags.ids[slots]
        terms = weights[slots, None] * table[ids]
        shares = np.full(terms.shape, 1 / len(slots) if mode == "mean" else 1.0)
        if mode == "max":
            shares = np.arange(len(slots))[:, None] == terms.argmax(axis=0)
        pooled[bag] = (shares * terms).sum(axis=0)
        np.add.at(dtable, ids, shares * weights[slots, None] * dy[bag])
        dweights[slots] = (shares * table[ids] * dy[bag]).sum(axis=1)
    return pooled, dtable, dweights


def row_gradients(bags, values, rows, mode="sum"):
    """The summed gradient of each row that is touched."""
    dense = pool(np.zeros((rows, values.shape[1])), bags, mode, values)[1]
    return {bags.ids[slot]: dense[bags.ids[slot]] for slots in bags.members(rows) for slot in slots}


def _square(g, row_wise):
    return np.mean(g**2) if row_wise else g**2


def _adagrad(w, g, s, t, rate, eps=1e-10, decay=1, weight_decay=0, row_wise=False, **more):
    if halflife := more.get("counter_halflife"):
        weight_decay *= halflife / s["row_count"] if s["row_count"] > 0 else 1
        s["row_count"] = 1 + 2 ** (-(t - s["last_seen"]) / halflife) * s["row_count"]
        s["last_seen"] = t
    g = g + weight_decay * w
    s["accumulator"] = decay * s["accumulator"] + _square(g, row_wise)
    return w - rate * g / (np.sqrt(s["accumulator"]) + eps)


def _sgd(w, g, s, t, rate, momentum=None, nesterov=False, weight_decay=0, **_):
    g = g + weight_decay * w
    if not momentum:
        return w - rate * g
    s["momentum"] = momentum * s["momentum"] + g
    return w - rate * (g + momentum * s["momentum"] if nesterov else s["momentum"])


def _adam(w, g, s, t, rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0, row_wise=False, **_):
    m = s["first_moment"] = b1 * s["first_moment"] + (1 - b1) * g
    v = s["second_moment"] = b2 * s["second_moment"] + (1 - b2) * _square(g, row_wise)
    return w - rate * (m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps) + weight_decay * w)


class Trainer:
    """An optimizer that goes row by row. It takes only the shapes of its state from jsparse."""

    def __init__(self, name, rate, table, **options):
        self.optimizer = getattr(optim, name)(rate, **options)
        self.rule = {"adagrad": _adagrad, "sgd": _sgd, "adam": _adam}[name]
        self.rate, self.options, self.steps = rate, options, 0
        self.table = np.array(table, np.float64)
        fields = jax.eval_shape(self.optimizer.init, table)._asdict()
        self.state = {
            name: np.full(array.shape, float(options.get(f"initial_{name}", 0)))
            for name, array in fields.items()
            if array is not None and name != "step"
        }

    def step(self, gradients):
        self.steps += 1
        for row, g in gradients.items():
            own = {name: array[row] for name, array in self.state.items()}
            self.table[row] = self.rule(
                self.table[row], g, own, self.steps, self.rate, **self.options
            )
            for name, array in self.state.items():
                array[row] = own[name]

    @property
    def leaves(self):
        """Those of `(params, state)`."""
        return [self.table, self.steps, *self.state.values()]


def large_step():
    """A step that is enough work for both the sort and the update to be shared among threads."""
    bags, opt = random_bags(50_000, 999, 450_000), optim.adam(0.1, row_wise=True)
    table = normal(50_000, 24).astype(jax.numpy.bfloat16)
    grad = RowSparse(bags.ids, normal(999, 24), bags.offsets, weights=bags.weights)
    return jax.jit(opt.step)(table, grad, opt.init(table), jax.random.key(0))
