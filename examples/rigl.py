"""Trains a very sparse network on scikit-learn's digits: with RigL, and on a fixed random pattern.

The two start from the same patterns and weights, and see the same batches. Patterns, seeds and the
share of entries to move are all run-time data, so every run uses one compiled step.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jsparse

_SPARSITY = flags.DEFINE_float("sparsity", 0.98, "Of the hidden layers.", 0, 1)
_SEEDS = flags.DEFINE_integer("seeds", 5, "Runs of each method.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 3000, "Training steps per run.", lower_bound=1)

SHAPES = {"first": (64, 300), "second": (300, 100)}
CLASSES, BATCH = 10, 64
# RigL rewires at this interval, for this part of the run. It moves a falling share of the entries.
INTERVAL, REWIRING_PART, FIRST_SHARE = 100, 0.75, 0.3
OPTIMIZER = optax.adam(5e-3)


class Network(NamedTuple):
    params: Any
    patterns: Any
    state: Any


def initial_network(seed: int) -> Network:
    layers: dict[str, Any] = {}
    for number, (name, shape) in enumerate(SHAPES.items(), start=seed * len(SHAPES)):
        mask = jsparse.layouts.random(shape, 1 - _SPARSITY.value, seed=number)
        pattern = jsparse.Pattern.from_mask(mask).dynamic()
        values = jsparse.init.variance_scaling(jax.random.key(number), pattern, scale=2.0)
        layers[name], layers[f"{name}_bias"] = jsparse.CSR(values, pattern), jnp.zeros(shape[1])
    layers["output"] = jnp.zeros((SHAPES["second"][1], CLASSES))
    params, patterns = jsparse.split(layers)
    return Network(params, patterns, OPTIMIZER.init(params))


def forward(layers: Any, x: jax.Array, probes: Any) -> tuple[jax.Array, Any]:
    """The logits, and each sparse layer's input. A probe's gradient is that layer's `dy`."""
    inputs = {}
    for name in SHAPES:
        inputs[name] = x
        x = jax.nn.relu(x @ layers[name] + layers[f"{name}_bias"] + probes[name])
    return x @ layers["output"], inputs


@functools.partial(jax.jit, donate_argnames="network")
def train_step(network: Network, images: Any, labels: Any, share: Any) -> Network:
    """An optimizer step, after which `share` of each layer's entries move."""
    params, patterns, state = network

    def loss(params: Any, probes: Any) -> tuple[jax.Array, Any]:
        logits, inputs = forward(jsparse.merge(params, patterns), images, probes)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), inputs

    probes = {name: jnp.zeros((len(images), shape[1])) for name, shape in SHAPES.items()}
    (grads, dys), inputs = jax.grad(loss, argnums=(0, 1), has_aux=True)(params, probes)
    updates, state = OPTIMIZER.update(grads, state)
    network = Network(optax.apply_updates(params, updates), patterns, state)

    def rewire(network: Network) -> Network:
        layers, sources = jsparse.merge(network.params, network.patterns), {}
        for name in SHAPES:
            k = (share * layers[name].pattern.capacity).astype(jnp.int32)
            layers[name], sources[name] = jsparse.pruning.rigl(
                layers[name], k, inputs[name], dys[name]
            )
        params, patterns = jsparse.split(layers)
        state = jsparse.pruning.remap_state(network.state, sources, params)
        return Network(params, patterns, state)

    return jax.lax.cond(share > 0, rewire, lambda network: network, network)


def share_to_move(step: int) -> float:
    progress = step / (REWIRING_PART * _STEPS.value)
    is_due = step % INTERVAL == 0 and progress < 1
    return FIRST_SHARE / 2 * (1 + np.cos(np.pi * progress)) if is_due else 0.0


def positions(network: Network) -> set[tuple[str, int, int]]:
    layers = jsparse.merge(network.params, network.patterns)
    entries = {name: np.transpose(layers[name].to_coo()[:2]).tolist() for name in SHAPES}
    return {(name, row, col) for name in SHAPES for row, col in entries[name]}


def run(seed: int, rewires: bool, data: list[np.ndarray]) -> tuple[float, float]:
    """Percentages: the held-out accuracy, and the entries that end at a new position."""
    images, test_images, labels, test_labels = data
    network, rng = initial_network(seed), np.random.default_rng(seed)
    first = positions(network)
    for step in range(1, _STEPS.value + 1):
        batch = rng.integers(len(labels), size=BATCH)
        share = np.float32(share_to_move(step) if rewires else 0)
        network = train_step(network, images[batch], labels[batch], share)
    layers = jsparse.merge(network.params, network.patterns)
    logits, _ = forward(layers, test_images, dict.fromkeys(SHAPES, 0))
    accuracy = np.mean(np.argmax(logits, axis=1) == test_labels)
    return 100 * accuracy, 100 * len(positions(network) - first) / len(first)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    images, labels = load_digits(return_X_y=True)
    images = (images / 8 - 1).astype(np.float32)
    data = train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, fun_name="", **__: (
            compiled.append(fun_name) if event.endswith("backend_compile_duration") else None
        )
    )
    for name, rewires in (("static", False), ("RigL", True)):
        scores, moved = np.transpose([run(seed, rewires, data) for seed in range(_SEEDS.value)])
        each = " ".join(f"{score:.1f}" for score in scores)
        print(
            f"{name:<7}{scores.mean():.1f}% held out, deviation {scores.std():.1f} ({each}); "
            f"{moved.mean():.1f}% of entries moved"
        )
    print(f"Compilations of the step: {sum('train_step' in name for name in compiled)}")


if __name__ == "__main__":
    app.run(main)
