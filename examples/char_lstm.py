"""Trains a character LSTM whose recurrent weights are block-sparse, on a small-world layout.

Beside it are a dense LSTM with as many parameters, and the step time of a dense one as wide. All
three run the same code: only the type of the recurrent matrix differs.
"""

import functools
import math
import statistics
import time
from typing import Any

import corpus
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

import jsparse

MODELS = ("sparse", "dense", "wide")

_DATA = flags.DEFINE_string("data", None, "A text file. By default, Python's own help topics.")
_HIDDEN = flags.DEFINE_integer("hidden", 1600, "The sparse LSTM's width.", lower_bound=1)
_BLOCK = flags.DEFINE_integer("block", 32, "The side of a block.", lower_bound=1)
_LINKS = flags.DEFINE_integer("links", 2, "A block row has 2 * links + 1 blocks per gate.")
_BATCH = flags.DEFINE_integer("batch", 64, "Sequences per step.", lower_bound=1)
_LENGTH = flags.DEFINE_integer("length", 32, "Characters per sequence.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 500, "Training steps.", lower_bound=1)
_RATE = flags.DEFINE_float("rate", 5e-3, "Adam's first learning rate.", lower_bound=0)
_TRAIN = flags.DEFINE_list("train", ["sparse", "dense"], f"Which of {MODELS} to train.")
_TIMINGS = flags.DEFINE_integer("timings", 5, "Timed steps for each model.", lower_bound=0)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the layout, the weights and the batches.")
flags.register_validator("train", lambda names: set(names) <= set(MODELS), f"Choose from {MODELS}.")
flags.register_multi_flags_validator(
    ["hidden", "block"], lambda f: f["hidden"] % f["block"] == 0, "--block must divide --hidden."
)

GATES = 4

Params = dict[str, Any]


def load() -> tuple[np.ndarray, np.ndarray, int]:
    """The first 90% of the text and the rest, each as `batch` streams, and the alphabet's size."""
    text = corpus.read(_DATA.value)
    alphabet, ids = np.unique(list(text), return_inverse=True)
    parts = np.split(ids.astype(np.int32), [len(ids) * 9 // 10])
    streams = [part[: len(part) // _BATCH.value * _BATCH.value] for part in parts]
    training, held_out = (part.reshape(_BATCH.value, -1).T for part in streams)
    if len(training) <= _LENGTH.value or len(held_out) < 2:
        raise app.UsageError(f"{len(text)} characters are too few for this --batch and --length.")
    return training, held_out, len(alphabet)


def size(params: Params) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def initial_params(name: str, alphabet: int) -> Params:
    hidden, block = _HIDDEN.value, _BLOCK.value
    if name == "dense":
        # Solves 4 h^2 + linear h + alphabet = the sparse model's size.
        linear = GATES * (alphabet + 1) + alphabet
        wanted = size(initial_params("sparse", alphabet)) - alphabet
        hidden = round((math.sqrt(linear**2 + 4 * GATES * wanted) - linear) / (2 * GATES))
    keys = jax.random.split(jax.random.key(_SEED.value))
    if name == "sparse":
        # One small-world graph for each gate.
        grid = (hidden // block, GATES * hidden // block)
        mask = jsparse.layouts.watts_strogatz(grid, _LINKS.value, 0.5, seed=_SEED.value)
        pattern = jsparse.Pattern.from_mask(mask, (block, block))
        values = jsparse.init.variance_scaling(keys[0], pattern)
        recurrent = jsparse.BSR(values.reshape(-1, block, block), pattern)
    else:
        recurrent = jax.nn.initializers.lecun_normal()(keys[0], (hidden, GATES * hidden))
    return {
        "input": jax.random.normal(keys[1], (alphabet, GATES * hidden)),
        "recurrent": recurrent,
        "bias": jnp.zeros(GATES * hidden),
        "output": jnp.zeros((hidden, alphabet)),
        "output_bias": jnp.zeros(alphabet),
    }


def zero_memory(params: Params) -> tuple[jax.Array, jax.Array]:
    shape = (_BATCH.value, params["output"].shape[0])
    return jnp.zeros(shape), jnp.zeros(shape)


def bits_per_character(params: Params, memory: Any, text: jax.Array) -> tuple[jax.Array, Any]:
    """Predicts each row of `text` [time, batch] from those before it."""
    table = params["input"] + params["bias"]

    def cell(memory: Any, characters: jax.Array) -> tuple[Any, jax.Array]:
        c, h = memory
        i, f, o, g = jnp.split(table[characters] + h @ params["recurrent"], GATES, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    memory, outputs = jax.lax.scan(cell, memory, text[:-1])
    logits = outputs @ params["output"] + params["output_bias"]
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, text[1:]).mean()
    return nats / math.log(2), memory


def optimizer() -> optax.GradientTransformation:
    schedule = optax.cosine_decay_schedule(_RATE.value, _STEPS.value)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))


@functools.partial(jax.jit, donate_argnames="carry")
def train_step(carry: Any, text: jax.Array) -> tuple[Any, jax.Array]:
    params, state, memory = carry
    (bits, memory), grads = jax.value_and_grad(bits_per_character, has_aux=True)(
        params, memory, text
    )
    updates, state = optimizer().update(grads, state)
    return (optax.apply_updates(params, updates), state, memory), bits


def start(name: str, alphabet: int) -> Any:
    params = initial_params(name, alphabet)
    return params, optimizer().init(params), zero_memory(params)


def train(name: str, training: np.ndarray, held_out: np.ndarray, alphabet: int) -> float:
    """Prints the progress, and returns the held-out bits per character."""
    carry, length, losses = start(name, alphabet), _LENGTH.value, []
    for step in range(_STEPS.value):
        first = step % ((len(training) - 1) // length) * length
        carry, bits = train_step(carry, training[first : first + length + 1])
        losses.append(float(bits))
        if (step + 1) % 100 == 0:
            print(f"{name}: step {step + 1}, {np.mean(losses[-100:]):.3f} bits", flush=True)
    params, memory, total = carry[0], zero_memory(carry[0]), 0.0
    for first in range(0, len(held_out) - 1, length):
        text = held_out[first : first + length + 1]
        bits, memory = jax.jit(bits_per_character)(params, memory, text)
        total += float(bits) * (len(text) - 1)
    return total / (len(held_out) - 1)


def step_seconds(text: np.ndarray, alphabet: int) -> dict[str, float]:
    """Median times, with the models taking turns. The first round compiles."""
    carries = {name: start(name, alphabet) for name in MODELS}
    seconds: dict[str, list[float]] = {name: [] for name in MODELS}
    for _ in range(1 + _TIMINGS.value):
        for name in MODELS:
            before = time.perf_counter()
            carries[name], _ = jax.block_until_ready(train_step(carries[name], text))
            seconds[name].append(time.perf_counter() - before)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    training, held_out, alphabet = load()
    recurrent = initial_params("sparse", alphabet)["recurrent"]
    print(f"{recurrent}: density {recurrent.values.size / math.prod(recurrent.shape):.1%}")
    bits = {name: train(name, training, held_out, alphabet) for name in _TRAIN.value}
    seconds = step_seconds(training[: _LENGTH.value + 1], alphabet) if _TIMINGS.value else {}
    print(f"\n{'':<8}{'width':>7}{'parameters':>12}{'held-out bits':>15}{'step time':>12}")
    for name in MODELS:
        params = jax.eval_shape(functools.partial(initial_params, name, alphabet))
        score = f"{bits[name]:.3f}" if name in bits else "-"
        step = f"{1e3 * seconds[name]:.0f} ms" if seconds else "-"
        print(f"{name:<8}{params['output'].shape[0]:>7}{size(params):>12,}{score:>15}{step:>12}")
    if seconds:
        print(f"The sparse step is {seconds['wide'] / seconds['sparse']:.1f}x as fast as the wide.")


if __name__ == "__main__":
    app.run(main)
