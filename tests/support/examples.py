"""Each example's training step, with arguments for a batch of `scale` times the usual size."""

import contextlib
import functools
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from absl import flags
from absl.testing import flagsaver

import jsparse

from support import base
from support.public_ops import floats, ints

FOLDER = base.ROOT / "examples"


def _digits(example, scale):
    params, batch = example.initial_params(np.random.default_rng(0), 48), scale * example.BATCH
    examples = example.Examples(floats(batch, example.PIXELS), ints(batch))
    return example.train_step, params, example.OPTIMIZER.init(params), {}, examples


def _char_lstm(example, scale):
    flags.FLAGS.batch *= scale
    text = ints(flags.FLAGS.length + 1, flags.FLAGS.batch)
    return example.train_step, example.start("sparse", 100), text


def _rigl(example, scale):
    batch = scale * example.BATCH
    return example.train_step, example.initial_network(0), floats(batch, 64), ints(batch), floats()


def _transformer(example, scale):
    flags.FLAGS.experts = 8
    params = example.initial_params(100)
    text = example.Text(*[ints(scale * flags.FLAGS.batch, flags.FLAGS.length + 1)] * 2)
    step = functools.partial(example.train_step, model=example.OURS)
    return step, params, example.optimizer().init(params), text


def _poisson(example, scale):
    mesh = example.build_mesh(48 * scale, 4)
    return jax.grad(lambda log_k: example.temperatures(mesh, log_k).sum()), floats(16)


def _citation_graph(scale):
    """With the sizes of Cora: adjacency, features, labels and splits."""
    nodes = 2708 * scale
    adjacency, features = (
        jsparse.CSR.from_scipy(
            scipy.sparse.random_array((nodes, cols), density=per_row / cols, dtype="f", rng=0)
        )
        for cols, per_row in ((nodes, 5), (1433, 18))
    )
    return (
        adjacency,
        features,
        ints(nodes),
        dict.fromkeys(("train", "val", "test"), ints(140 * scale)),
    )


def _gcn(example, scale):
    weights = jnp.zeros((1433, example.HIDDEN)), jnp.zeros((example.HIDDEN, 7))
    state, graph = example.OPTIMIZER.init(weights), example.Graph(*_citation_graph(scale))
    return example.train_epoch, weights, state, jax.random.key(0), graph


def _gat(example, scale):
    adjacency, *rest = _citation_graph(scale)
    return lambda graph: example.train(graph, 0, 100, 7), example.Graph(adjacency.pattern, *rest)


def _recommender(example, scale):
    batch = scale * example.BATCH
    sizes = {"users": 1_000_000, "films": 500_000, "genres": 25}
    tables = {name: floats(rows, 1 + example.FACTORS) for name, rows in sizes.items()}
    ratings = example.Ratings(ints(batch), ints(batch), ints(batch, 8), floats(batch))
    state = jax.eval_shape(example.OPTIMIZER.init, tables)
    return example.train_step, tables, state, ratings, floats()


STEPS = {
    build.__name__[1:]: build
    for build in (_digits, _char_lstm, _rigl, _gcn, _gat, _recommender, _poisson, _transformer)
}


@contextlib.contextmanager
def step(name, scale):
    """The step, and then its arguments. The flags are removed again, since examples share names."""
    with (
        flagsaver.flagsaver(),
        mock.patch.object(sys, "path", [str(FOLDER), *sys.path]),
        jax.numpy_rank_promotion("allow"),
    ):
        example = SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))
        flags.FLAGS.mark_as_parsed()
        yield STEPS[name](example, scale)
