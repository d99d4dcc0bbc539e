"""attention_fn: `jsparse.attention` in the form that Flax's attention layers call."""

from collections.abc import Callable, Hashable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._formats.pattern import check_pattern
from jsparse._ops.attention import AttentionOptions, Patterns, attention
from jsparse._ops.attention.arguments import SharedKey

_OP = "attention_fn"
# What the layer decides, and the name of its own argument for it.
_OF_THE_LAYER = {
    "mask": "pass mask= when you call it",
    "dropout_rate": "give it dropout_rate=",
    "dropout_key": "give it dropout_rate= and rngs=",
}


def attention_fn(
    pattern: Patterns = None, **options: Unpack[AttentionOptions]
) -> Callable[..., jax.Array]:
    """Returns a function to pass as the `attention_fn` of `flax.nnx.MultiHeadAttention`.

    The layer's `mask`, `is_causal`, dropout, `dtype` and `precision` all apply. With `decode=True`,
    Flax passes one query and a mask of the cache, but not the query's position. So a single query
    under a mask is taken to be at the last key that the mask shows, unless `q_offset` is given.

    Args:
      pattern: as for `jsparse.attention`.
      **options: other keyword arguments of `jsparse.attention`, except for `mask` and those of
        dropout. Arrays among them are constants of the layer, and are not trained.

    Example:
      >>> from flax import nnx
      >>> windowed = jsparse.nnx.attention_fn(is_causal=True, local_window_size=127)
      >>> layer = nnx.MultiHeadAttention(4, 32, attention_fn=windowed, rngs=nnx.Rngs(0))
      >>> layer(jnp.ones((2, 500, 32)), decode=False).shape
      (2, 500, 32)
    """
    for own in (
        () if pattern is None else pattern if isinstance(pattern, list | tuple) else [pattern]
    ):
        check_pattern(_OP, own)
    for name in options:
        if name in _OF_THE_LAYER:
            raise TypeError(f"{_OP}: the layer sets {name}, so {_OF_THE_LAYER[name]}.")
        if name not in AttentionOptions.__annotations__:
            known = ", ".join(sorted(AttentionOptions.__annotations__.keys() - _OF_THE_LAYER))
            raise TypeError(f"{_OP}: got the unknown option {name}. The options are {known}.")
    return _AttentionFn(pattern, dict(options))


class _AttentionFn:
    """Equal settings make equal functions, so that two such layers share a compiled step."""

    def __init__(self, pattern: Patterns, options: dict[str, Any]) -> None:
        self.pattern, self.options = pattern, options

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        return _attend(self.pattern, self.options, *args, **kwargs)

    def _key(self) -> Hashable:
        leaves, structure = jax.tree.flatten((self.pattern, self.options))
        return structure, *(
            (id(x),) if isinstance(x, jax.Array | np.ndarray) else x for x in leaves
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AttentionFn) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


def _attend(
    pattern: Patterns,
    given: dict[str, Any],
    /,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    is_causal: bool = False,
) -> jax.Array:
    if module is not None:
        raise ValueError(
            f"{_OP}: the attention weights are never stored, so they cannot be sown. Call the "
            "layer without sow_weights."
        )
    options = {"precision": precision, **given}
    if is_causal:
        options["is_causal"] = True
    if bias is not None:
        if given.get("bias") is not None:
            raise ValueError(f"{_OP}: both the options and the layer give a bias. Pass only one.")
        options["bias"] = bias
    if dropout_rate and not deterministic:
        options |= {"dropout_rate": dropout_rate, "dropout_key": dropout_rng}
        if broadcast_dropout and dropout_rng is not None:
            options["dropout_key"] = SharedKey(dropout_rng)
    if mask is not None:
        options["mask"] = mask = jnp.asarray(mask, bool)
        if query.shape[-3] == 1 and "q_offset" not in options:
            # The mask shows no later key anyway, and this way the kernels need not read all of it.
            options |= {"q_offset": _last_shown(mask, key.shape[-3]), "is_causal": True}
    q, k, v = (x if dtype is None else x.astype(dtype) for x in (query, key, value))
    return attention(q, k, v, pattern, **options)


def _last_shown(mask: jax.Array, keys: int) -> jax.Array:
    """For each sequence, the last key that any head sees."""
    mask = jnp.expand_dims(mask, range(max(3 - mask.ndim, 0)))
    positions = jnp.expand_dims(jnp.arange(keys, dtype=jnp.int32), range(mask.ndim - 1))
    return jnp.where(mask, positions, 0).max((-3, -2, -1), initial=0)
