"""Trains a sparse network on scikit-learn's handwritten digits, beside its masked dense twin.

The first layer is a CSR matrix and the second is block-sparse. Both networks start from the same
weights and see the same batches, so they learn the same function; only the cost differs.
"""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jsparse

_EPOCHS = flags.DEFINE_integer("epochs", 30, "Passes over the training set.", lower_bound=1)
_BLOCKS = flags.DEFINE_integer("blocks", 48, "Hidden units, in blocks of 32.", lower_bound=4)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the patterns, the weights and the batches.")

PIXELS, CLASSES, BATCH, BLOCK = 64, 10, 64, 32
# Each hidden unit reads this many pixels; each block of the second layer, this many blocks.
PIXELS_PER_UNIT, BLOCKS_PER_BLOCK = 12, 4
OPTIMIZER = jsparse.optim.adagrad(learning_rate=0.02)

Params = dict[str, Any]


class Examples(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def load() -> tuple[Examples, Examples]:
    """The training set and the held-out set, with pixels from -1 to 1."""
    images, labels = load_digits(return_X_y=True)
    images = (images / 8 - 1).astype(np.float32)
    split = train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)
    return Examples(*split[::2]), Examples(*split[1::2])


def random_mask(rng: np.random.Generator, rows: int, cols: int, per_column: int) -> np.ndarray:
    return rng.random((rows, cols)).argsort(axis=0) < per_column


def initial_params(rng: np.random.Generator, blocks: int) -> Params:
    hidden = blocks * BLOCK
    first = jsparse.Pattern.from_mask(random_mask(rng, PIXELS, hidden, PIXELS_PER_UNIT))
    second = jsparse.Pattern.from_mask(
        random_mask(rng, blocks, blocks, BLOCKS_PER_BLOCK), block_shape=(BLOCK, BLOCK)
    )

    def normal(shape: tuple[int, ...], fan_in: int) -> jax.Array:
        return jnp.asarray(rng.normal(0, (2 / fan_in) ** 0.5, shape), jnp.float32)

    return {
        "first": jsparse.CSR(normal((first.capacity,), PIXELS_PER_UNIT), first),
        "second": jsparse.BSR(
            normal((second.capacity, BLOCK, BLOCK), BLOCKS_PER_BLOCK * BLOCK), second
        ),
        "output": jnp.zeros((hidden, CLASSES)),
    }


def as_masked_dense(params: Params) -> tuple[Params, Params]:
    """The same weights as dense arrays, and the masks of the layers that were sparse."""
    dense = {name: params[name].to_dense() for name in ("first", "second")}
    masks = {name: weights != 0 for name, weights in dense.items()}
    return {**dense, "output": jnp.copy(params["output"])}, masks


def logits(params: Params, masks: Params, images: jax.Array) -> jax.Array:
    params = params | {name: params[name] * mask for name, mask in masks.items()}
    hidden = jax.nn.relu(images @ params["first"])
    hidden = jax.nn.relu(hidden @ params["second"])
    return hidden @ params["output"]


@functools.partial(jax.jit, donate_argnames=("params", "state"))
def train_step(
    params: Params, state: Any, masks: Params, batch: Examples
) -> tuple[Params, Any, jax.Array]:
    def loss(params: Params) -> jax.Array:
        predicted = logits(params, masks, batch.images)
        return optax.softmax_cross_entropy_with_integer_labels(predicted, batch.labels).mean()

    # A sparse matrix is a pytree, so its gradient is a sparse matrix on the same pattern.
    value, grads = jax.value_and_grad(loss)(params)
    return *OPTIMIZER.step(params, grads, state), value


def batches(rng: np.random.Generator, examples: Examples) -> Iterator[Examples]:
    order = rng.permutation(len(examples.labels))
    for start in range(0, len(order) - BATCH + 1, BATCH):
        yield Examples(*(array[order[start : start + BATCH]] for array in examples))


def train(name: str, params: Params, masks: Params, data: tuple[Examples, Examples]) -> str:
    """Prints the progress, and returns a line of results."""
    training, held_out = data
    rng, state, seconds = np.random.default_rng(_SEED.value), OPTIMIZER.init(params), []
    for epoch in range(1, _EPOCHS.value + 1):
        losses = []
        for batch in batches(rng, training):
            start = time.perf_counter()
            params, state, loss = jax.block_until_ready(train_step(params, state, masks, batch))
            seconds.append(time.perf_counter() - start)
            losses.append(float(loss))
        if epoch == 1 or epoch % 5 == 0:
            print(f"{name}: epoch {epoch:2}, loss {statistics.mean(losses):.4f}", flush=True)
    predicted = jax.jit(logits)(params, masks, held_out.images).argmax(axis=1)
    accuracy = np.mean(np.asarray(predicted) == held_out.labels)
    weights = sum(leaf.size for leaf in jax.tree.leaves(params))
    return f"{name:<14}{weights:>10,}{accuracy:>19.1%}{1e3 * statistics.median(seconds):>11.2f} ms"


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    data = load()
    sparse = initial_params(np.random.default_rng(_SEED.value), _BLOCKS.value)
    dense, masks = as_masked_dense(sparse)
    for name in masks:
        print(f"{name} layer: {sparse[name]}")
    results = train("sparse", sparse, {}, data), train("masked dense", dense, masks, data)
    print(
        f"\n{'':<14}{'weights':>10}{'held-out accuracy':>19}{'step time':>14}", *results, sep="\n"
    )


if __name__ == "__main__":
    app.run(main)
