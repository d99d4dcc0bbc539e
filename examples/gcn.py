"""A two-layer graph convolutional network, with the settings of Kipf and Welling (ICLR 2017).

    python examples/gcn.py --data cora.npz

planetoid.py describes the file. The paper reports 81.5% on Cora and 70.3% on Citeseer.
"""

import statistics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import planetoid
from absl import app, flags, logging

import jsparse

_DATA = flags.DEFINE_string("data", None, "The graph, as an .npz file.", required=True)
_SEEDS = flags.DEFINE_integer("seeds", 10, "Runs to average.", lower_bound=1)
_EPOCHS = flags.DEFINE_integer("epochs", 200, "The most epochs in a run.", lower_bound=1)

HIDDEN, DROPOUT, WEIGHT_DECAY, STOPPING_WINDOW = 16, 0.5, 5e-4, 10
OPTIMIZER = optax.adam(0.01)

Weights = tuple[jax.Array, jax.Array]


class Graph(NamedTuple):
    adjacency: jsparse.CSR
    features: jsparse.CSR
    labels: jax.Array
    splits: dict[str, jax.Array]


def load(path: str) -> Graph:
    """Normalises the adjacency to D^-1/2 (A + I) D^-1/2."""
    adjacency, *rest = planetoid.read(path)
    scale = adjacency.sum(axis=1) ** -0.5
    return Graph(scale[:, None] * adjacency * scale[None], *rest)


def dropout(key: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(jax.random.bernoulli(key, DROPOUT, x.shape), 0, x / (1 - DROPOUT))


def logits(weights: Weights, graph: Graph, key: jax.Array | None) -> jax.Array:
    """Applies dropout if there is a key. Of the features, only the stored values need it."""
    features = graph.features
    if key is not None:
        key, feature_key = jax.random.split(key)
        features = features.with_values(dropout(feature_key, features.values))
    hidden = jax.nn.relu(graph.adjacency @ (features @ weights[0]))
    if key is not None:
        hidden = dropout(key, hidden)
    return graph.adjacency @ (hidden @ weights[1])


def loss(weights: Weights, graph: Graph, split: str, key: jax.Array | None = None) -> jax.Array:
    nodes = graph.splits[split]
    predicted = logits(weights, graph, key)[nodes]
    errors = optax.softmax_cross_entropy_with_integer_labels(predicted, graph.labels[nodes])
    return errors.mean() + WEIGHT_DECAY * optax.l2_loss(weights[0]).sum()


@jax.jit
def train_epoch(
    weights: Weights, state: Any, key: jax.Array, graph: Graph
) -> tuple[Weights, Any, jax.Array, jax.Array]:
    """The new weights, optimizer state and key, and the validation loss."""
    key, dropout_key = jax.random.split(key)
    updates, state = OPTIMIZER.update(jax.grad(loss)(weights, graph, "train", dropout_key), state)
    weights = optax.apply_updates(weights, updates)
    return weights, state, key, loss(weights, graph, "val")


@jax.jit
def accuracy(weights: Weights, graph: Graph) -> jax.Array:
    correct = logits(weights, graph, None).argmax(axis=1) == graph.labels
    return correct[graph.splits["test"]].mean()


def train(graph: Graph, seed: int) -> tuple[float, int]:
    """The test accuracy and the epochs run. Stops once the validation loss tops its average."""
    key, first, second = jax.random.split(jax.random.key(seed), 3)
    glorot, classes = jax.nn.initializers.glorot_uniform(), int(graph.labels.max()) + 1
    weights = glorot(first, (graph.features.shape[1], HIDDEN)), glorot(second, (HIDDEN, classes))
    state, losses = OPTIMIZER.init(weights), []
    for epoch in range(_EPOCHS.value):
        weights, state, key, validation_loss = train_epoch(weights, state, key, graph)
        recent = losses[-STOPPING_WINDOW:]
        losses.append(float(validation_loss))
        if epoch > STOPPING_WINDOW and losses[-1] > statistics.mean(recent):
            break
    return float(accuracy(weights, graph)), len(losses)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    try:
        graph = load(_DATA.value)
    except (OSError, KeyError, ValueError) as error:
        raise app.UsageError(f"Cannot read {_DATA.value}: {error}. See --help.") from error
    print(f"adjacency: {graph.adjacency}\nfeatures: {graph.features}")
    results = []
    for seed in range(_SEEDS.value):
        result, epochs = train(graph, seed)
        results.append(result)
        print(f"seed {seed}: test accuracy {result:.1%} after {epochs} epochs", flush=True)
    print(f"mean test accuracy {np.mean(results):.2%}, standard deviation {np.std(results):.2%}")


if __name__ == "__main__":
    app.run(main)
