"""Trains a character transformer on packed documents, and then generates text with a cache.

A document is a paragraph. Each character sees only a window of the earlier ones in its own
document. Beside the model is the same one on `jax.nn.dot_product_attention` with a dense mask.

With --experts, each layer's feed-forward network is a mixture of experts that drops no token.
Beside the model is then the same one on `jax.lax.ragged_dot`.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import corpus
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

import jsparse

_DATA = flags.DEFINE_string("data", None, "A text file. By default, Python's own help topics.")
_LENGTH = flags.DEFINE_integer("length", 1024, "Characters per sequence.", lower_bound=2)
_WINDOW = flags.DEFINE_integer("window", 128, "Characters that each one sees.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch", 2, "Sequences per step.", lower_bound=1)
_LAYERS = flags.DEFINE_integer("layers", 2, "Transformer layers.", lower_bound=1)
_HEADS = flags.DEFINE_integer("heads", 4, "Attention heads, of 32 features each.", lower_bound=1)
_EXPERTS = flags.DEFINE_integer("experts", None, "Experts in each layer.", lower_bound=2)
_STEPS = flags.DEFINE_integer("steps", 300, "Training steps.", lower_bound=1)
_RATE = flags.DEFINE_float("rate", 5e-3, "Adam's highest learning rate.", lower_bound=0)
_PROMPT = flags.DEFINE_string("prompt", "The ", "The start of the generated text.")
_GENERATE = flags.DEFINE_integer("generate", 200, "Characters to generate.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights, the batches and the sampling.")

DIM = 32
CHOICES = 2  # experts for each token
BALANCE_WEIGHT = 0.01
HELD_OUT_BATCHES = 20

Params = dict[str, Any]
# attend(layer, q, k, v) gives the attention's output, and what is to be kept of that layer.
Attend = Callable[[int, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]


class Text(NamedTuple):
    characters: Any
    documents: Any  # the number of each character's document


class Model(NamedTuple):
    """What the models that are compared differ in."""

    attention: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
    ragged_dot: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] = jsparse.ragged_dot


def windowed_attention(q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array) -> jax.Array:
    return jsparse.attention(
        q, k, v, is_causal=True, local_window_size=_WINDOW.value - 1, segment_ids=documents
    )


def dense_attention(q: jax.Array, k: jax.Array, v: jax.Array, documents: jax.Array) -> jax.Array:
    same_document = documents[:, None, :, None] == documents[:, None, None, :]
    return jax.nn.dot_product_attention(
        q, k, v, mask=same_document, is_causal=True, local_window_size=_WINDOW.value - 1
    )


OURS = Model(windowed_attention)


def load() -> tuple[Text, Text, np.ndarray]:
    """The first 90% of the text and the rest, and the alphabet."""
    documents = [own + "\n\n" for own in corpus.read(_DATA.value).split("\n\n")]
    alphabet, ids = np.unique(list("".join(documents)), return_inverse=True)
    numbers = np.repeat(np.arange(len(documents)), list(map(len, documents)))
    training, held_out = np.split(np.int32([ids, numbers]), [len(ids) * 9 // 10], axis=1)
    if held_out.shape[1] <= _LENGTH.value:
        raise app.UsageError(
            f"{len(ids)} characters are too few for a --length of {_LENGTH.value}."
        )
    return Text(*training), Text(*held_out), alphabet


def sample_batch(text: Text, rng: np.random.Generator) -> Text:
    starts = rng.integers(len(text.characters) - _LENGTH.value, size=(_BATCH.value, 1))
    return Text(*(own[starts + np.arange(_LENGTH.value + 1)] for own in text))


def initial_params(alphabet: int) -> Params:
    width, rng = _HEADS.value * DIM, np.random.default_rng(_SEED.value)

    def weights(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32) / math.sqrt(shape[-2]))

    def layer() -> Params:
        attention = {"qkv": weights(width, 3 * width), "mix": weights(width, width)}
        if not (experts := _EXPERTS.value):
            return attention | {"up": weights(width, 4 * width), "down": weights(4 * width, width)}
        hidden = 4 * width // CHOICES  # so that a token takes as many FLOPs as without experts
        up, down = weights(experts, width, hidden), weights(experts, hidden, width)
        return attention | {"router": weights(width, experts), "up": up, "down": down}

    return {
        "embedding": weights(alphabet, width) * math.sqrt(alphabet),
        "layers": [layer() for _ in range(_LAYERS.value)],
        "output": jnp.zeros((width, alphabet)),
    }


def normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def rotate(x: jax.Array, first: Any) -> jax.Array:
    """Rotary positions, from `first` on. Scores then depend only on distances."""
    positions = first + jnp.arange(x.shape[1])
    angles = positions[:, None, None] * 1e4 ** -np.linspace(0, 1, DIM // 2, endpoint=False)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def feed_forward(layer: Params, x: jax.Array, model: Model) -> tuple[jax.Array, Any]:
    """The output, and a loss that is 1 if the experts are used evenly, and higher otherwise."""
    if "router" not in layer:
        return jax.nn.relu(x @ layer["up"]) @ layer["down"], 1.0
    tokens, count = x.reshape(-1, x.shape[-1]), len(layer["up"])
    chances = jax.nn.softmax(tokens @ layer["router"])
    gates, experts = jax.lax.top_k(chances, CHOICES)
    order, sizes = jnp.argsort(experts.ravel()), jnp.bincount(experts.ravel(), length=count)
    hidden = jax.nn.relu(model.ragged_dot(tokens[order // CHOICES], layer["up"], sizes))
    outputs = model.ragged_dot(hidden, layer["down"], sizes)[jnp.argsort(order)]
    shares = gates / gates.sum(1, keepdims=True)
    mixed = (shares[..., None] * outputs.reshape(*gates.shape, -1)).sum(1)
    return mixed.reshape(x.shape), count * (sizes / experts.size) @ chances.mean(0)


def forward(params: Params, characters: jax.Array, model: Model, attend: Attend, first: Any) -> Any:
    """The logits, the layers' mean balancing loss, and what `attend` keeps of each layer."""
    x, imbalance, kept = params["embedding"][characters], 0.0, []
    for number, layer in enumerate(params["layers"]):
        heads = (normalize(x) @ layer["qkv"]).reshape(*characters.shape, -1, DIM)
        q, k, v = jnp.split(heads, 3, axis=2)
        attended, own = attend(number, rotate(q, first), rotate(k, first), v)
        x += attended.reshape(x.shape) @ layer["mix"]
        added, loss = feed_forward(layer, normalize(x), model)
        x, imbalance, kept = x + added, imbalance + loss / _LAYERS.value, [*kept, own]
    return normalize(x) @ params["output"], imbalance, kept


@functools.partial(jax.jit, static_argnames="model")
def predict(params: Params, text: Text, model: Model) -> tuple[jax.Array, jax.Array]:
    """The logits, and the balancing loss."""

    def attend(_: int, *qkv: jax.Array) -> tuple[jax.Array, None]:
        return model.attention(*qkv, text.documents), None

    return forward(params, text.characters, model, attend, 0)[:2]


def losses(params: Params, text: Text, model: Model) -> jax.Array:
    """The bits per character, and the balancing loss."""
    logits, imbalance = predict(params, Text(*(own[:, :-1] for own in text)), model)
    nats = optax.softmax_cross_entropy_with_integer_labels(logits, text.characters[:, 1:])
    return jnp.stack([nats.mean() / math.log(2), imbalance])


def optimizer() -> optax.GradientTransformation:
    warmup = _STEPS.value // 10
    schedule = optax.warmup_cosine_decay_schedule(0, _RATE.value, warmup, _STEPS.value + 1)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))


@functools.partial(jax.jit, static_argnames="model", donate_argnames=("params", "state"))
def train_step(params: Params, state: Any, text: Text, model: Model) -> tuple[Params, Any]:
    grads = jax.grad(lambda own: losses(own, text, model) @ jnp.array([1, BALANCE_WEIGHT]))(params)
    updates, state = optimizer().update(grads, state)
    return optax.apply_updates(params, updates), state


def train(model: Model, training: Text, alphabet: int) -> tuple[Params, float]:
    """The weights, and the median seconds of a step."""
    params, rng, seconds = initial_params(alphabet), np.random.default_rng(_SEED.value), []
    state = optimizer().init(params)
    for _ in range(_STEPS.value):
        batch, before = sample_batch(training, rng), time.perf_counter()
        params, state = jax.block_until_ready(train_step(params, state, batch, model))
        seconds.append(time.perf_counter() - before)
    return params, statistics.median(seconds)


def evaluate(params: Params, held_out: Text, model: Model) -> np.ndarray:
    rng = np.random.default_rng(0)
    batches = (sample_batch(held_out, rng) for _ in range(HELD_OUT_BATCHES))
    return np.mean([losses(params, own, model) for own in batches], axis=0)


def extend(params: Params, caches: Any, characters: jax.Array, first: Any) -> tuple[jax.Array, Any]:
    """The logits after `characters`, which start at position `first`, and the new caches."""

    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Any]:
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(cache, new, first, axis=1)
            for cache, new in zip(caches[layer], (k, v), strict=True)
        )
        attended = jsparse.attention(
            q, keys, values, is_causal=True, local_window_size=_WINDOW.value - 1, q_offset=first
        )
        return attended, (keys, values)

    logits, _, caches = forward(params, characters[None], OURS, attend, first)
    return logits[0, -1], caches


@jax.jit
def generate(params: Params, prompt: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The next characters of the prompt's document, and the logits that each was drawn from."""

    def step(carry: Any, position: jax.Array) -> Any:
        logits, caches = carry
        character = jax.random.categorical(jax.random.fold_in(key, position), logits)
        return extend(params, caches, character[None], position), (character, logits)

    end = len(prompt) + _GENERATE.value
    unwritten = jnp.full((1, end, _HEADS.value, DIM), jnp.nan)  # which no query sees
    prefilled = extend(params, [(unwritten, unwritten)] * _LAYERS.value, prompt, 0)
    return jax.lax.scan(step, prefilled, jnp.arange(len(prompt), end))[1]


def show_sample(params: Params, alphabet: np.ndarray, reference: Model) -> None:
    prompt = np.searchsorted(alphabet, list(_PROMPT.value))
    characters, logits = generate(params, prompt, jax.random.key(_SEED.value))
    whole = np.concatenate([prompt, characters])[None]
    print(f"\n{''.join(alphabet[whole[0]])}\n")
    expected = predict(params, Text(whole, 0 * whole), reference)[0][0, len(prompt) - 1 : -1]
    difference = jnp.abs(logits - expected).max()
    print(f"The cached logits differ from a full forward pass by at most {difference:.1e}.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    training, held_out, alphabet = load()
    if not _PROMPT.value or not set(_PROMPT.value) <= set(alphabet):
        raise app.UsageError("--prompt must have one or more characters, all from the text.")
    peer_name, peer = "dense attention", Model(dense_attention)
    if _EXPERTS.value:
        peer_name, peer = "jax.lax.ragged_dot", OURS._replace(ragged_dot=jax.lax.ragged_dot)
    print(
        f"{'':<20}{'held-out bits':>15}{'step time':>12}{'  balancing loss' * bool(_EXPERTS.value)}"
    )
    trained = {}
    for name, model in {"jsparse": OURS, peer_name: peer}.items():
        trained[name], seconds = train(model, training, len(alphabet))
        bits, imbalance = evaluate(trained[name], held_out, model)
        balance = f"{imbalance:>16.3f}" if _EXPERTS.value else ""
        print(f"{name:<20}{bits:>15.3f}{1e3 * seconds:>9.0f} ms{balance}", flush=True)
    show_sample(trained["jsparse"], alphabet, peer)


if __name__ == "__main__":
    app.run(main)
