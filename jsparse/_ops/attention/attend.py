"""Turns attention's checked arguments into the operands of its primitive."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._common import host
from jsparse._common.dtypes import accumulator_dtype
from jsparse._common.index_checks import INT32_MAX
from jsparse._ops.attention.arguments import Blocks, SharedKey
from jsparse._primitives.attention.fused import bind_attention
from jsparse._primitives.attention.operands import LARGEST_OFFSET, Settings, in_one_run
from jsparse._primitives.index import Index


class Options(NamedTuple):
    """The arrays that a call may have. Each has all of its axes, though some may be of size 1."""

    indexes: Sequence[Index]
    traced_scale: jax.Array | None
    key_lengths: jax.Array | None
    query_lengths: jax.Array | None
    offset: jax.Array | None
    window: Sequence[jax.Array] | None
    segments: Sequence[jax.Array] | None
    mask: jax.Array | Blocks | None
    bias: jax.Array | Blocks | None
    slopes: jax.Array | None
    dropout_key: jax.Array | SharedKey | None


@host.jit("settings", "return_residual")
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    options: Options,
    *,
    settings: Settings,
    return_residual: bool,
) -> Any:
    dtype, value_dim = jnp.result_type(q, k, v), v.shape[-1]
    if 0 in (*q.shape[:-1], k.shape[-3]):
        out = jnp.zeros_like(q, dtype, (*q.shape[:-1], value_dim))
        log_sum = jnp.full(q.shape[:-1], -jnp.inf, dtype)
        return (out, log_sum) if return_residual else out

    q = _scaled(q, options, accumulator_dtype(dtype))
    # A dim of 0 gives scores of 0, as does one of zeros.
    q, k, v = (x if x.shape[-1] != 0 else x.sum(-1, keepdims=True) for x in (q, k, v))
    inputs = {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}
    inputs["key_lengths"] = _or(options.key_lengths, jnp.full(k.shape[:-3], k.shape[-3], jnp.int32))
    if options.indexes:
        inputs |= _stack(options.indexes)._asdict()
    extras = _extra_operands(inputs["q"], options)
    has_limits = any(x is not None for x in (options.query_lengths, options.offset, options.window))
    if extras or has_limits or settings.soft_cap or return_residual or not options.indexes:
        inputs |= {"limits": _limits(q, options), **extras}

    out, log_sum = bind_attention(inputs, settings)
    out = out if value_dim != 0 else out[..., :0]
    return (out, log_sum.swapaxes(-1, -2).astype(dtype)) if return_residual else out


def _or(array: Any, default: Any) -> Any:
    return default if array is None else array


def _scaled(q: jax.Array, options: Options, wide: Any) -> jax.Array:
    """q times a traced scale. It is NaN if a sparse mask or bias is on another traced pattern."""
    for blocks in (options.mask, options.bias):
        for matches in blocks.matches if isinstance(blocks, Blocks) else ():
            q = jnp.where(matches, q, jnp.nan)
    if options.traced_scale is None:
        return q
    # A query that sees no key may hold NaN, which must not reach the scale's gradient.
    q, is_finite = q.astype(wide), jnp.isfinite(q)
    return jnp.where(is_finite, jnp.where(is_finite, q, 0) * options.traced_scale.astype(wide), q)


def _limits(q: jax.Array, options: Options) -> jax.Array:
    offset = jnp.clip(_or(options.offset, 0), -LARGEST_OFFSET, LARGEST_OFFSET)
    fields = _or(options.query_lengths, q.shape[-3]), offset, *_or(options.window, [INT32_MAX] * 2)
    # Unlike stacking, this takes fields of which only some are sharded.
    limits = jnp.zeros((*q.shape[:-3], len(fields)), jnp.int32)
    position = jax.lax.broadcasted_iota(jnp.int32, limits.shape, limits.ndim - 1)
    for number, field in enumerate(fields):
        limits = jnp.where(
            position == number, field[..., None] if jnp.ndim(field) else field, limits
        )
    return limits.astype(jnp.int32)


def _extra_operands(q: jax.Array, options: Options) -> dict[str, jax.Array]:
    batch, heads, wide = q.shape[:-3], q.shape[-2], accumulator_dtype(q.dtype)
    extras = {}
    for name, ids in zip(("query_segments", "key_segments"), options.segments or (), strict=False):
        extras[name] = jnp.broadcast_to(ids, (*batch, ids.shape[-1]))
    if options.mask is not None:
        extras["mask"] = _per_pair(options.mask, batch)
    if options.bias is not None:
        extras["bias"] = _per_pair(options.bias, batch).astype(wide)
        # A softmax ignores what is added to all of a query's scores.
        if not isinstance(options.bias, Blocks) and options.bias.shape[-1] == 1:
            extras["bias"] = jax.lax.stop_gradient(extras["bias"])
    if options.slopes is not None:
        extras["slopes"] = jnp.broadcast_to(options.slopes.astype(wide), (*batch, heads))
    if (key := options.dropout_key) is not None:
        key, shape = (key.key, (2,)) if isinstance(key, SharedKey) else (key, (*batch, heads, 2))
        extras["seeds"] = jnp.broadcast_to(
            jax.random.bits(key, shape, "uint32"), (*batch, heads, 2)
        )
    return extras


def _per_pair(array: jax.Array | Blocks, batch: tuple[Any, ...]) -> jax.Array:
    if not isinstance(array, Blocks):
        return in_one_run(array, batch)
    capacity = max(map(len, array.values))
    padded = [jnp.pad(x, ((0, capacity - len(x)), (0, 0), (0, 0))) for x in array.values]
    return jnp.expand_dims(jnp.stack(padded), range(len(batch)))


def _stack(indexes: Sequence[Index]) -> Index:
    """Pads the heads' patterns to one capacity."""
    capacity = max(index.capacity for index in indexes)

    def padded(index: Index) -> Index:
        if index.capacity == capacity:
            return index
        spare = jnp.arange(index.capacity, capacity, dtype=jnp.int32)
        return index._replace(
            indices=jnp.append(index.indices, jnp.full_like(spare, -1)),
            column_indices=jnp.append(index.column_indices, jnp.full_like(spare, -1)),
            column_slots=jnp.append(index.column_slots, spare),
        )

    return Index(*map(jnp.stack, zip(*map(padded, indexes), strict=True)))
