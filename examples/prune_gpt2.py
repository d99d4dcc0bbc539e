"""Prunes GPT-2, and compares its loss, its size on disk and its speed with the dense model's.

Every projection in the blocks is pruned, by magnitude or by Wanda's scores. The table of tokens,
which is also the head, stays dense. Each model is saved, and then restored and measured in a
process of its own.

References:
  Sun et al., "A Simple and Effective Pruning Approach for Large Language Models", 2023.
"""

import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
from absl import app, flags, logging
from flax import nnx

import jsparse.nnx

_MODEL = flags.DEFINE_string("model", "distilbert/distilgpt2", "A Hugging Face name, or a folder.")
_DATA = flags.DEFINE_string("data", None, "A text file. Its last tenth is held out.", required=True)
_SPARSITIES = flags.DEFINE_list("sparsities", "0.5,0.7,0.9", "The shares of the weights to prune.")
_METHODS = flags.DEFINE_list("methods", "magnitude,wanda", "How to choose the weights.")
_STEPS = flags.DEFINE_integer("steps", 0, "Steps of fine-tuning, for the dense model too.", 0)
_RATE = flags.DEFINE_float("rate", 3e-4, "Adam's learning rate.", 0)
_BATCH = flags.DEFINE_integer("batch", 4, "Windows in a batch.", 1)
_LENGTH = flags.DEFINE_integer("length", 128, "Tokens in a window.", 2)
_WINDOWS = flags.DEFINE_integer("windows", 16, "Windows for the loss, and for Wanda's norms.", 1)
_TOKENS = flags.DEFINE_integer("tokens", 64, "Tokens to generate in each timing.", 1)
_TIMINGS = flags.DEFINE_integer("timings", 5, "Timings of each model. The median counts.", 1)
_OUTPUT = flags.DEFINE_string("output", None, "A folder in which to keep the saved models.")
_MEASURE = flags.DEFINE_multi_string("measure", [], "Only restore these files, and measure them.")


@flags.validator(_METHODS, "must be among magnitude and wanda")
def _are_methods(names: list[str]) -> bool:
    return set(names) <= {"magnitude", "wanda"}


@flags.validator(_SPARSITIES, "must be numbers from 0 to 1")
def _are_shares(numbers: list[str]) -> bool:
    try:
        return all(0 <= float(number) <= 1 for number in numbers)
    except ValueError:
        return False


def read_windows(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The training text and the held-out text, as tokens [windows, length + 1]."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    tokens = np.int32(tokenizer.encode(Path(_DATA.value).read_text("utf-8")).ids)
    size = _LENGTH.value + 1
    windows = tokens[: len(tokens) // size * size].reshape(-1, size)
    if len(windows) < 10:
        raise app.UsageError(f"--data has {len(tokens)} tokens, but needs at least {10 * size}.")
    return windows[: -(len(windows) // 10)], windows[-(len(windows) // 10) :]


def sample(windows: np.ndarray) -> np.ndarray:
    """Some of the windows, evenly spaced."""
    return windows[:: max(len(windows) // _WINDOWS.value, 1)][: _WINDOWS.value]


@jax.jit
def loss(model: gpt2.GPT2, windows: jax.Array) -> jax.Array:
    logits, _ = model(windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


class Probe(nnx.Module):
    """Calls a layer, and keeps the l2 norm of each of its input features."""

    def __init__(self, layer: nnx.Module) -> None:
        self.layer = layer

    def __call__(self, x: jax.Array) -> jax.Array:
        self.norms = nnx.data(jnp.sqrt(jnp.square(x).sum((0, 1))).ravel())
        return self.layer(x)


@jax.jit
def input_norms(block: gpt2.Block, x: jax.Array) -> dict[str, jax.Array]:
    probes = {name: Probe(getattr(block, name)) for name in gpt2.PROJECTIONS}
    for name, probe in probes.items():
        setattr(block, name, probe)  # jit has made a copy of the block
    block(x)
    return {name: probe.norms for name, probe in probes.items()}


def wanda_scores(norms: dict[str, jax.Array], path: tuple, kernel: np.ndarray) -> np.ndarray:
    """Ranks each output's weights by |weight| * input norm, so all outputs keep as many."""
    norm = np.asarray(norms[path[-1]])
    scores = np.abs(kernel.reshape(len(norm), -1).T, order="C") * norm
    ranks = np.empty(scores.shape, np.float32)
    np.put_along_axis(ranks, scores.argsort(axis=1), np.arange(len(norm))[None], axis=1)
    return ranks.T.reshape(kernel.shape)


def prune_by_wanda(model: gpt2.GPT2, sparsity: float, windows: np.ndarray) -> None:
    """Goes block by block, so that each is scored on the inputs that the pruned model gives it."""
    x, apply = model.embed(windows[:, :-1]), jax.jit(lambda block, x: block(x)[0])
    for block in model.blocks:
        scores = functools.partial(wanda_scores, input_norms(block, x))
        jsparse.nnx.prune(block, sparsity, scores=scores)
        x = apply(block, x)


@nnx.jit(donate_argnames=("model", "optimizer"))
def train_step(model: gpt2.GPT2, optimizer: nnx.Optimizer, windows: jax.Array) -> None:
    optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))(model, windows))


def fine_tune(model: gpt2.GPT2, windows: np.ndarray) -> None:
    """Trains the blocks, and leaves the embeddings as they are."""
    rate = optax.linear_schedule(_RATE.value, 0, _STEPS.value)
    tx = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.All(nnx.Param, nnx.PathContains("blocks")))
    for batch in np.random.default_rng(0).choice(windows, (_STEPS.value, _BATCH.value)):
        train_step(model, optimizer, batch)


def build(folder: Path, windows: np.ndarray, method: str, sparsity: float, path: Path) -> None:
    model = gpt2.load(folder)
    if method == "magnitude":
        jsparse.nnx.prune(model, sparsity)
    elif method == "wanda":
        prune_by_wanda(model, sparsity, sample(windows))
    if _STEPS.value:
        fine_tune(model, windows)
    jsparse.nnx.finalize(model)
    jsparse.nnx.save(model, path)


def measure(folder: Path, windows: np.ndarray, paths: list[str]) -> dict:
    """The loss of the last of the saved models, and the tokens per second of each."""
    models = [jsparse.nnx.restore(gpt2.abstract_model(folder), path) for path in paths]
    held_out = np.mean([loss(models[-1], window[None]) for window in sample(windows)])

    def speed(model: gpt2.GPT2) -> float:
        start = time.perf_counter()
        gpt2.generate(model, windows[:1, :1], 1 + _TOKENS.value).block_until_ready()
        return _TOKENS.value / (time.perf_counter() - start)

    # The models take turns, so that they meet the same load. The first round compiles.
    speeds = [[speed(model) for model in models] for _ in range(1 + _TIMINGS.value)][1:]
    return {"loss": float(held_out), "speeds": np.median(speeds, axis=0).tolist()}


def measure_in_new_process(folder: Path, *paths: Path) -> dict:
    options = [f"--model={folder}", *(f"--measure={path}" for path in paths)]
    command = [sys.executable, *sys.argv, *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    folder = gpt2.find(_MODEL.value)
    if max(_LENGTH.value, 1 + _TOKENS.value) > (most := gpt2.read_config(folder).n_positions):
        raise app.UsageError(f"--length and --tokens must fit the model's {most} positions.")
    training, held_out = read_windows(folder)
    if _MEASURE.value:
        print(json.dumps(measure(folder, held_out, _MEASURE.value)))
        return

    runs = [(method, float(share)) for share in _SPARSITIES.value for method in _METHODS.value]
    print("method     sparsity    loss      MB  tokens/s  dense tokens/s  speed-up")
    with tempfile.TemporaryDirectory() as temporary:
        output = Path(_OUTPUT.value or temporary)
        output.mkdir(parents=True, exist_ok=True)
        dense = output / "dense.npz"
        for method, sparsity in [("dense", 0), *runs]:
            path = dense if method == "dense" else output / f"{method}-{sparsity}.npz"
            build(folder, training, method, sparsity, path)
            jax.clear_caches()  # the compiled programs hold on to much memory
            result = measure_in_new_process(folder, *dict.fromkeys([dense, path]))
            baseline, speed = result["speeds"][0], result["speeds"][-1]
            print(
                f"{method:<10} {sparsity:>8.0%} {result['loss']:>7.3f} "
                f"{path.stat().st_size / 1e6:>7.1f} {speed:>9.1f} {baseline:>15.1f} "
                f"{speed / baseline:>8.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    app.run(main)
