"""A two-layer graph attention network, with the settings of Velickovic et al. (ICLR 2018).

    python examples/gat.py --data cora.npz

planetoid.py describes the file. The paper reports 83.0% on Cora and 72.5% on Citeseer.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import planetoid
from absl import app, flags, logging

import jsparse

_DATA = flags.DEFINE_string("data", None, "The graph, as an .npz file.", required=True)
_SEEDS = flags.DEFINE_integer("seeds", 5, "Runs to average.", lower_bound=1)
_FIRST_SEED = flags.DEFINE_integer("first_seed", 0, "The seed of the first run.", lower_bound=0)
_EPOCHS = flags.DEFINE_integer("epochs", 10_000, "The most epochs in a run.", lower_bound=1)

HEADS, HIDDEN, DROPOUT, SLOPE, PATIENCE = 8, 8, 0.6, 0.2, 100
OPTIMIZER = optax.chain(optax.add_decayed_weights(5e-4), optax.adam(0.005))


class Graph(NamedTuple):
    edges: jsparse.Pattern
    features: jsparse.CSR
    labels: jax.Array
    splits: dict[str, jax.Array]


class Head(NamedTuple):
    """A head's parameters. A layer's are the same, stacked."""

    projection: jax.Array  # [inputs, outputs]
    attention: jax.Array  # [2, outputs]: for an edge's receiver, and for its sender
    attention_bias: jax.Array  # [2]
    bias: jax.Array  # [outputs]


Layers = tuple[Head, Head]


class Run(NamedTuple):
    layers: Layers
    state: Any
    chosen: Layers  # the last to set both of the validation records
    least_loss: Any = jnp.inf
    best_accuracy: Any = 0.0
    epoch: Any = 0
    last_record: Any = 0


def load(path: str) -> Graph:
    adjacency, *rest = planetoid.read(path)
    return Graph(adjacency.pattern, *rest)


def new_layer(key: jax.Array, heads: int, inputs: int, outputs: int) -> Head:
    glorot = jax.nn.initializers.glorot_uniform

    def new_head(key: jax.Array) -> Head:
        first, second = jax.random.split(key)
        attention = glorot(batch_axis=0)(second, (2, outputs, 1))[:, :, 0]
        return Head(glorot()(first, (inputs, outputs)), attention, jnp.zeros(2), jnp.zeros(outputs))

    return jax.vmap(new_head)(jax.random.split(key, heads))


def dropout(key: jax.Array | None, x: Any) -> Any:
    """Of a sparse matrix, whose one leaf is its values, only the stored entries need it."""
    if key is None:
        return x
    return jax.tree.map(
        lambda v: jnp.where(jax.random.bernoulli(key, DROPOUT, v.shape), 0, v / (1 - DROPOUT)), x
    )


def attend(head: Head, key: jax.Array | None, edges: jsparse.Pattern, x: Any) -> jax.Array:
    """One head's output, with dropout if there is a key. `x` may be sparse."""
    keys = [None] * 3 if key is None else jax.random.split(key, 3)
    h = dropout(keys[0], x) @ head.projection
    as_receiver, as_sender = head.attention @ h.T + head.attention_bias[:, None]
    scores = jsparse.outer_sum(as_receiver, as_sender, edges)
    weights = jsparse.softmax(scores.with_values(jax.nn.leaky_relu(scores.values, SLOPE)))
    return dropout(keys[1], weights) @ dropout(keys[2], h) + head.bias[None]


def logits(layers: Layers, graph: Graph, key: jax.Array | None) -> jax.Array:
    keys = [None] * 2 if key is None else jnp.split(jax.random.split(key, HEADS + 1), [HEADS])
    heads = jax.vmap(attend, in_axes=(0, 0, None, None))  # they share the graph and the input
    hidden = jnp.hstack(jax.nn.elu(heads(layers[0], keys[0], graph.edges, graph.features)))
    return heads(layers[1], keys[1], graph.edges, hidden).mean(axis=0)


def evaluate(
    layers: Layers, graph: Graph, split: str, key: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The loss and the accuracy."""
    nodes = graph.splits[split]
    predicted, labels = logits(layers, graph, key)[nodes], graph.labels[nodes]
    errors = optax.softmax_cross_entropy_with_integer_labels(predicted, labels)
    return errors.mean(), (predicted.argmax(axis=1) == labels).mean()


@functools.partial(jax.jit, static_argnames="classes")
def train(graph: Graph, seed: int, epochs: int, classes: int) -> tuple[jax.Array, jax.Array]:
    """The test accuracy and the epochs run. Stops once the validation split sets no records."""
    key, first, second = jax.random.split(jax.random.key(seed), 3)
    layers = (
        new_layer(first, HEADS, graph.features.shape[1], HIDDEN),
        new_layer(second, 1, HEADS * HIDDEN, classes),
    )

    def goes_on(run: Run) -> jax.Array:
        return (run.epoch < epochs) & (run.epoch < run.last_record + PATIENCE)

    def train_epoch(run: Run) -> Run:
        noise = jax.random.fold_in(key, run.epoch)
        gradient, _ = jax.grad(evaluate, has_aux=True)(run.layers, graph, "train", noise)
        updates, state = OPTIMIZER.update(gradient, run.state, run.layers)
        layers = optax.apply_updates(run.layers, updates)
        loss, accuracy = evaluate(layers, graph, "val")
        records = jnp.stack([loss <= run.least_loss, accuracy >= run.best_accuracy])
        return Run(
            layers,
            state,
            jax.tree.map(functools.partial(jnp.where, records.all()), layers, run.chosen),
            jnp.minimum(loss, run.least_loss),
            jnp.maximum(accuracy, run.best_accuracy),
            run.epoch + 1,
            jnp.where(records.any(), run.epoch + 1, run.last_record),
        )

    run = jax.lax.while_loop(goes_on, train_epoch, Run(layers, OPTIMIZER.init(layers), layers))
    return evaluate(run.chosen, graph, "test")[1], run.epoch


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    try:
        graph = load(_DATA.value)
    except (OSError, KeyError, ValueError) as error:
        raise app.UsageError(f"Cannot read {_DATA.value}: {error}. See --help.") from error
    print(f"edges: {graph.edges}\nfeatures: {graph.features}")
    results, classes = [], int(graph.labels.max()) + 1
    for seed in range(_FIRST_SEED.value, _FIRST_SEED.value + _SEEDS.value):
        result, epochs = train(graph, seed, _EPOCHS.value, classes)
        results.append(float(result))
        print(f"seed {seed}: test accuracy {results[-1]:.1%} after {epochs} epochs", flush=True)
    print(f"mean test accuracy {np.mean(results):.2%}, standard deviation {np.std(results):.2%}")


if __name__ == "__main__":
    app.run(main)
