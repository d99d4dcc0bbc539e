"""Attention from sddmm, softmax and spmm. It stores the scores, and differentiates to any order.

csrc/core/score_rule.h gives the kernels the same formulas.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._common.dtypes import accumulator_dtype
from jsparse._common.index_checks import INT32_MAX
from jsparse._native.compat import unsimplified_min_dim
from jsparse._primitives import batching
from jsparse._primitives.attention.operands import (
    INDEX,
    Operands,
    Settings,
    axes,
    result_aval,
)
from jsparse._primitives.index import Index, coordinates
from jsparse._primitives.noise import element_noise
from jsparse._primitives.products.bind import bind_sddmm, bind_spmm
from jsparse._primitives.reductions import segments
from jsparse._primitives.reductions.softmax import normalize
from jsparse._primitives.sorting.column_order import with_column_order
from jsparse._sharding.explicit import in_automatic_mode

_BLOCK_SIDE = 32  # of the pattern that stands in if none is given
_DROPOUT_BITS = 24


class _Band(NamedTuple):
    """What the lengths, the window and the causal mask leave of one sequence's scores."""

    queries: Any
    keys: Any
    offset: Any
    before: Any
    after: Any

    @classmethod
    def of(cls, inputs: Operands, settings: Settings) -> "_Band":
        queries, keys = inputs["q"].shape[0], inputs["k"].shape[0]
        live, offset, before, after = inputs.get("limits", (queries, 0, INT32_MAX, INT32_MAX))
        after = jnp.minimum(after, 0) if settings.causal else after
        lengths = jnp.minimum(live, queries), jnp.minimum(inputs["key_lengths"], keys)
        return cls(*lengths, offset, before, after)

    def meets(self, query: jax.Array, key: jax.Array, height: int = 1, width: int = 1) -> jax.Array:
        """Whether a query sees a key in the blocks that start at these."""
        distance = key - query - self.offset
        near = (distance + (width - 1) >= -self.before) & (distance - (height - 1) <= self.after)
        return near & (query >= 0) & (query < self.queries) & (key >= 0) & (key < self.keys)


def _blocks_of_band(band: _Band, queries: Any, keys: Any, window: int | None) -> tuple[Index, Any]:
    """A pattern that covers the band, whose rows count the queries from 0, and its block shape."""
    height, width = 1 if queries == 1 else _BLOCK_SIDE, _BLOCK_SIDE
    rows, columns = (queries + height - 1) // height, (keys + width - 1) // width
    tops = height * jnp.arange(rows, dtype=jnp.int32)[:, None]
    per_row, first = columns, jnp.zeros_like(tops)
    if window is not None:
        per_row = unsimplified_min_dim(columns, (window + height + width - 3) // width + 1)
        first = jnp.clip((tops + band.offset - band.before) // width, 0, columns - per_row)
    cols = first + jnp.arange(per_row, dtype=jnp.int32)[None, :]
    indices = jnp.where(band.meets(tops, cols * width, height, width), cols, -1).ravel()
    indptr = per_row * jnp.arange(rows + 1, dtype=jnp.int32)
    return with_column_order(indptr, indices, columns), (height, width)


def _take(x: jax.Array, *indices: jax.Array) -> jax.Array:
    """`x[indices]`, each clipped. So an axis of size 1 is broadcast."""
    return x[tuple(jnp.clip(i, 0, size - 1) for i, size in zip(indices, x.shape, strict=False))]


def _any_at(positions: jax.Array, flags: jax.Array, size: Any) -> jax.Array:
    """[size, 1]: whether any flag at each position is set."""
    positions = jnp.clip(positions, 0, size - 1)
    return jnp.zeros(size, jnp.int32).at[positions].max(flags.astype(jnp.int32))[:, None] > 0


def _shifted(x: jax.Array, shift: Any, size: Any, fill: float = 0) -> jax.Array:
    """`size` rows, in which row i of x has moved to row i + shift."""
    if isinstance(shift, int):
        return jax.lax.pad(
            x, x.dtype.type(fill), [(shift, size - x.shape[0] - shift, 0), (0, 0, 0)]
        )
    source = jnp.arange(size, dtype=jnp.int32) - shift
    return jnp.where(((source >= 0) & (source < x.shape[0]))[:, None], _take(x, source), fill)


def _on_blocks(array: jax.Array, query: jax.Array, key: jax.Array) -> jax.Array:
    """The elements of a mask or a bias."""
    return array if array.ndim == 3 else _take(array, query, key)


def _visible(inputs: Operands, band: _Band, query: jax.Array, key: jax.Array) -> jax.Array:
    visible = band.meets(query, key)
    if "key_segments" in inputs:
        visible &= _take(inputs["query_segments"], query) == _take(inputs["key_segments"], key)
    if "mask" in inputs:
        visible &= _on_blocks(inputs["mask"], query, key)
    return visible


def _log_sum_exp(index: Index, scores: jax.Array) -> jax.Array:
    peaks = segments.maxima(index, scores.max(2))
    peaks = jnp.where(peaks == -jnp.inf, 0, peaks)
    spread = segments.spread(index, peaks, scores.shape[1])[:, :, None]
    terms = jnp.exp(jnp.where(scores == spread, 0, scores - spread))
    return peaks + jnp.log(segments.sums(index, terms.sum(2)))


def _one_head(settings: Settings, inputs: Operands) -> tuple[jax.Array, jax.Array]:
    q, k, v = (inputs[name] for name in "qkv")
    band, wide = _Band.of(inputs, settings), accumulator_dtype(q.dtype)
    if settings.block_shape:
        index, (height, width) = Index(*(inputs[name] for name in INDEX)), settings.block_shape
    else:
        index, (height, width) = _blocks_of_band(band, q.shape[0], k.shape[0], settings.window)
    first_row = band.offset if settings.block_shape and settings.has_offset else 0
    rows, cols = coordinates(index)
    query = (rows * height - first_row)[:, None, None] + jnp.arange(height, dtype=jnp.int32)[
        None, :, None
    ]
    key = (cols * width)[:, None, None] + jnp.arange(width, dtype=jnp.int32)[None, None, :]
    visible = _visible(inputs, band, query, key)

    # What nobody sees may be NaN, which a weight of zero would not remove.
    sees = _any_at(query[:, :, 0], visible.any(2), q.shape[0])
    is_seen = _any_at(key[:, 0], visible.any(1), k.shape[0])
    k, v = (_shifted(jnp.where(is_seen, x, 0), 0, index.columns * width) for x in (k, v))
    scores = bind_sddmm(
        index,
        _shifted(jnp.where(sees, q.astype(wide), 0), first_row, index.rows * height)
        * settings.scale,
        k,
        block_shape=(height, width),
        a_features_last=False,
        b_features_last=False,
        dtype=wide,
        precision=settings.precision,
    )
    if settings.soft_cap:
        scores = settings.soft_cap * jnp.tanh(scores / settings.soft_cap)
    if "bias" in inputs:
        scores += _on_blocks(inputs["bias"], query, key)
    if "slopes" in inputs:
        scores -= inputs["slopes"] * jnp.abs(query + band.offset - key).astype(wide)
    scores = jnp.where(visible, scores, -jnp.inf)

    weights = normalize(index, scores)
    if rate := settings.dropout_rate:
        draws = element_noise(inputs["seeds"], query + band.offset, key) >> (32 - _DROPOUT_BITS)
        weights = jnp.where(draws.astype(wide) < rate * 2**_DROPOUT_BITS, 0, weights / (1 - rate))
    out = bind_spmm(
        index,
        weights,
        v,
        transpose=False,
        x_features_last=False,
        y_features_last=False,
        precision=settings.precision,
    )
    out = jnp.where(sees, _shifted(out, -first_row, q.shape[0]), 0)
    log_sum = _log_sum_exp(index, jax.lax.stop_gradient(scores))[:, None]
    return out.astype(q.dtype), _shifted(log_sum, -first_row, q.shape[0], -jnp.inf)[:, 0]


def _heads_first(name: str, inputs: Operands) -> tuple[jax.Array, int]:
    """The operand with its heads as the last batch axis, and how many axes follow that one."""
    x, letters = inputs[name], axes(name, inputs)
    if name in ("k", "v"):
        # Widened first, so that a key head's gradient is summed before it is rounded.
        group = inputs["q"].shape[-2] // x.shape[-2]
        x = jnp.repeat(x.astype(accumulator_dtype(x.dtype)), group, axis=-2)
    if name in ("q", "k", "v"):
        return x.swapaxes(-2, -3), 2
    if name in INDEX or letters.startswith("h"):
        return x, len(letters) - 1
    return jnp.expand_dims(x, -1 - len(letters)), len(letters)


def _all_heads(settings: Settings, inputs: Operands) -> tuple[jax.Array, jax.Array]:
    arrays, ranks = zip(*(_heads_first(name, inputs) for name in inputs), strict=True)
    out, log_sum = batching.map_batch_axes(
        lambda *own: _one_head(settings, dict(zip(inputs, own, strict=True))), arrays, ranks
    )
    return out.swapaxes(-2, -3), log_sum


def attend(settings: Settings, inputs: Operands) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp, which has no derivative."""
    avals = {name: jax.typeof(x) for name, x in inputs.items()}
    results = [result_aval(name, avals) for name in ("out", "log_sum")]
    return in_automatic_mode(functools.partial(_all_heads, settings), results)(dict(inputs))
