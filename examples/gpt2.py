"""GPT-2 in Flax NNX, with a key/value cache, and a loader for Hugging Face's checkpoints.

Nothing here knows about sparsity: `prune_gpt2.py` prunes the model from outside.

References:
  Radford et al., "Language Models are Unsupervised Multitask Learners", 2019.
"""

import dataclasses
import functools
import json
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

FILES = ("config.json", "model.safetensors", "tokenizer.json")
# The options of `config.json` that would change the arithmetic, and the values that are built here.
SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
# The linear layers of a block.
PROJECTIONS = ("query", "key", "value", "out", "up", "down")

# One block's keys and values, each [batch, heads, positions, head size].
Cache = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
    """The model's sizes, under their names in `config.json`."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_head: int
    n_layer: int
    layer_norm_epsilon: float = 1e-5

    @property
    def head_shape(self) -> tuple[int, int]:
        return self.n_head, self.n_embd // self.n_head


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, heads = config.n_embd, config.head_shape
        self.attention_norm = layer_norm(config, rngs)
        self.query = nnx.LinearGeneral(width, heads, rngs=rngs)
        self.key = nnx.LinearGeneral(width, heads, rngs=rngs)
        self.value = nnx.LinearGeneral(width, heads, rngs=rngs)
        self.out = nnx.LinearGeneral(heads, width, axis=(-2, -1), rngs=rngs)
        self.mlp_norm = layer_norm(config, rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(
        self, x: jax.Array, cache: Cache | None = None, start: int | jax.Array = 0
    ) -> tuple[jax.Array, Cache]:
        h = self.attention_norm(x)
        q, k, v = (project(h).swapaxes(1, 2) for project in (self.query, self.key, self.value))
        if cache is not None:
            k = jax.lax.dynamic_update_slice_in_dim(cache[0], k, start, axis=2)
            v = jax.lax.dynamic_update_slice_in_dim(cache[1], v, start, axis=2)
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) / q.shape[-1] ** 0.5
        is_past = jnp.arange(k.shape[2])[None] <= start + jnp.arange(q.shape[2])[:, None]
        weights = jax.nn.softmax(jnp.where(is_past[None, None], scores, -jnp.inf))
        x += self.out((weights @ v).swapaxes(1, 2))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x)))), (k, v)


class GPT2(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.tokens = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.positions = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        self.blocks = nnx.List(Block(config, rngs) for _ in range(config.n_layer))
        self.norm = layer_norm(config, rngs)

    def embed(self, tokens: jax.Array, start: int | jax.Array = 0) -> jax.Array:
        return self.tokens(tokens) + self.positions(start + jnp.arange(tokens.shape[1])[None])

    def __call__(
        self, tokens: jax.Array, caches: list[Cache] | None = None, start: int | jax.Array = 0
    ) -> tuple[jax.Array, list[Cache]]:
        """The logits after each of `tokens` [batch, length], and the caches with those added."""
        x, filled = self.embed(tokens, start), []
        for number, block in enumerate(self.blocks):
            x, cache = block(x, caches[number] if caches else None, start)
            filled.append(cache)
        # The head is tied to the table of tokens.
        return jnp.einsum("btd,vd->btv", self.norm(x), self.tokens.embedding[...]), filled


def layer_norm(config: Config, rngs: nnx.Rngs) -> nnx.LayerNorm:
    epsilon = config.layer_norm_epsilon
    return nnx.LayerNorm(config.n_embd, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


@functools.partial(jax.jit, static_argnames="length")
def generate(model: GPT2, prompt: jax.Array, length: int) -> jax.Array:
    """Continues `prompt` [batch, tokens] greedily to `length` tokens, reading one at each step.

    The whole loop is one program, so Python adds nothing to the time of a token.
    """
    (batch, given), (heads, size) = prompt.shape, model.config.head_shape
    if not 0 < given <= length <= model.config.n_positions:
        raise ValueError(
            f"Cannot continue {given} tokens to {length}, in a model with "
            f"{model.config.n_positions} positions."
        )

    def step(position: jax.Array, carry: tuple[jax.Array, list[Cache]]) -> tuple:
        tokens, caches = carry
        logits, caches = model(tokens[:, position, None], caches, position)
        following = jnp.where(position + 1 < given, tokens[:, position + 1], logits[:, 0].argmax(1))
        return tokens.at[:, position + 1].set(following), caches

    empty = jnp.zeros((batch, heads, length, size))
    carry = jnp.pad(prompt, ((0, 0), (0, length - given))), [(empty, empty)] * len(model.blocks)
    return jax.lax.fori_loop(0, length - 1, step, carry)[0]


def find(name: str) -> Path:
    """The folder `name`, or else a download of the Hugging Face model of that name."""
    if Path(name).is_dir():
        return Path(name)
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(FILES)))


def read_config(folder: Path) -> Config:
    settings = json.loads((folder / "config.json").read_text())
    for name, value in SUPPORTED.items():
        if settings.get(name, value) != value:
            raise ValueError(f"{folder} has {name}={settings[name]!r}, but only {value!r} works.")
    names = {field.name for field in dataclasses.fields(Config)} & settings.keys()
    return Config(**{name: settings[name] for name in names})


def abstract_model(folder: Path) -> GPT2:
    """The model that `folder` describes, with shapes in place of its weights."""
    return nnx.eval_shape(lambda: GPT2(read_config(folder), nnx.Rngs(0)))


def load(folder: Path) -> GPT2:
    """The model in `folder`, in float32."""
    model = abstract_model(folder)
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    arrays = {name.removeprefix("transformer."): array for name, array in stored.items()}

    def fill(variable: nnx.Variable, array: np.ndarray) -> None:
        variable.set_value(jax.device_put(array.astype(np.float32).reshape(variable.shape)))

    def fill_norm(norm: nnx.LayerNorm, name: str) -> None:
        fill(norm.scale, arrays[f"{name}.weight"])
        fill(norm.bias, arrays[f"{name}.bias"])

    def fill_linear(name: str, *layers: nnx.Linear | nnx.LinearGeneral) -> None:
        """Layers that are stored as one lie side by side."""
        kernels = np.split(arrays[f"{name}.weight"], len(layers), axis=1)
        biases = np.split(arrays[f"{name}.bias"], len(layers))
        for layer, kernel, bias in zip(layers, kernels, biases, strict=True):
            fill(layer.kernel, kernel)
            fill(layer.bias, bias)

    fill(model.tokens.embedding, arrays["wte.weight"])
    fill(model.positions.embedding, arrays["wpe.weight"])
    fill_norm(model.norm, "ln_f")
    for number, block in enumerate(model.blocks):
        fill_norm(block.attention_norm, f"h.{number}.ln_1")
        fill_linear(f"h.{number}.attn.c_attn", block.query, block.key, block.value)
        fill_linear(f"h.{number}.attn.c_proj", block.out)
        fill_norm(block.mlp_norm, f"h.{number}.ln_2")
        fill_linear(f"h.{number}.mlp.c_fc", block.up)
        fill_linear(f"h.{number}.mlp.c_proj", block.down)
    return model
