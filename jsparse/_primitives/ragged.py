"""The two primitives of `ragged_dot`, whose rules are written in terms of each other.

Group g has the rows from offsets[g] to offsets[g + 1], and the offsets never decrease.

    ragged_dot(x, W)[rows of g] = x[rows of g] W[g]            d/dx: ragged_dot(dy, W^T)
                                                               d/dW: ragged_outer(x, dy)
    ragged_outer(x, y)[g]       = x[rows of g]^T y[rows of g]  d/dx: ragged_dot(y, dW^T)
                                                               d/dy: ragged_dot(x, dW)

A flag stands for the transpose, so the weights never move. The two operands have one dtype, and the
result has either that or the dtype of its sums. Batch axes broadcast.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jsparse._common.dtypes import accumulator_dtype, allows_tf32
from jsparse._native import compat
from jsparse._native.backends import NATIVE_DTYPES, Kernel
from jsparse._native.compat import LoweringContext, Zero, is_undefined_primal
from jsparse._primitives import batching, dims, loops
from jsparse._primitives.primitive import Primitive, kernel_or_portable
from jsparse._sharding.shards import Label, Shard, ShardingRule, mesh_axes

ragged_dot_p = Primitive("ragged_dot")
ragged_outer_p = Primitive("ragged_outer")

_DOT_RANKS, _OUTER_RANKS = (1, 2, 3), (1, 2, 2)
_PORTABLE_TILE_ROWS = 64


def bind_ragged_dot(
    offsets: jax.Array,
    x: jax.Array,
    weights: jax.Array,
    *,
    transposed: bool,
    dtype: Any,
    precision: jax.lax.Precision,
) -> jax.Array:
    """Rows that are in no group give zeros."""
    return ragged_dot_p.apply(
        offsets, x, weights, transposed=transposed, dtype=jnp.dtype(dtype), precision=precision
    )


def _dot_aval(*avals: Any, transposed: bool, dtype: Any, **_: Any) -> Any:
    _offsets, x, weights = avals
    core = [dims.dims_of(x)[-2], dims.dims_of(weights)[-2 if transposed else -1]]
    return dims.result_aval(
        avals, dims.broadcast_batch("ragged_dot", avals, _DOT_RANKS) + core, dtype
    )


def _outer_aval(
    *avals: Any, summed: Sequence[int], specs: Sequence[Any], dtype: Any, **_: Any
) -> Any:
    """The batch axes in `summed` are left with size 1. `specs` shard the result's last three."""
    offsets, x, y = avals
    batch = dims.broadcast_batch("ragged_dot", avals, _OUTER_RANKS)
    for axis in summed:
        batch[axis] = dims.Dim(1)
    explicit = {name for aval in avals for name in aval.sharding.mesh.explicit_axes}
    core = [
        dims.Dim(size, tuple(name for name in mesh_axes(spec) if name in explicit) or None)
        for size, spec in zip((offsets.shape[-1] - 1, x.shape[-1], y.shape[-1]), specs, strict=True)
    ]
    return dims.result_aval(avals, batch + core, dtype)


def _linear_in(primitive: Primitive, position: int) -> Callable[..., jax.Array]:
    def jvp(tangent: jax.Array, *operands: Any, **params: Any) -> jax.Array:
        return primitive.apply(*operands[:position], tangent, *operands[position + 1 :], **params)

    return jvp


def _in_one_dtype(cotangent: jax.Array, operand: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A float32 cotangent may be rounded to bfloat16, but float16 lacks the range for it."""
    dtype = cotangent.dtype if operand.dtype == jnp.float16 else operand.dtype
    return cotangent.astype(dtype), operand.astype(dtype)


def _dot_transpose(
    dy: Any, offsets: Any, x: Any, weights: Any, *, transposed: bool, precision: Any, **_: Any
) -> list[Any]:
    if isinstance(dy, Zero):
        return [None] * 3
    if is_undefined_primal(x):
        dy, weights = _in_one_dtype(dy, weights)
        dx = bind_ragged_dot(
            offsets, dy, weights, transposed=not transposed, dtype=dy.dtype, precision=precision
        )
        return [None, dims.as_cotangent(dx, x.aval), None]
    dy, x = _in_one_dtype(dy, x)
    dweights = ragged_outer_p.apply(
        offsets,
        *((dy, x) if transposed else (x, dy)),
        summed=dims.shared_axes(weights.aval.shape[:-3], dy.shape[:-2]),
        specs=tuple(axis.spec for axis in dims.dims_of(weights.aval)[-3:]),
        dtype=x.dtype,
        precision=precision,
    )
    return [None, None, dims.as_cotangent(dweights, weights.aval)]


def _outer_transpose(
    dweights: Any, offsets: Any, x: Any, y: Any, *, precision: Any, **_: Any
) -> list[Any]:
    if isinstance(dweights, Zero):
        return [None] * 3
    wants_x = is_undefined_primal(x)
    known, wanted = (y, x) if wants_x else (x, y)
    dweights, known = _in_one_dtype(dweights, known)
    cotangent = bind_ragged_dot(
        offsets, known, dweights, transposed=wants_x, dtype=known.dtype, precision=precision
    )
    cotangent = dims.as_cotangent(cotangent, wanted.aval)
    return [None, cotangent, None] if wants_x else [None, None, cotangent]


def _batch(primitive: Primitive, ranks: Any, operands: Any, mapped: Any, **params: Any) -> Any:
    return primitive.apply(*batching.lead_with_mapped_axis(operands, mapped, ranks), **params), 0


def _on_shard(
    primitive: Primitive, summed_labels: Any, shard: Shard, *operands: Any, **params: Any
) -> jax.Array:
    """A device has some of the groups and of the rows. Its sums are rounded once they are whole."""
    offsets, x, other = operands
    groups, rows = (offsets.shape[-1] - 1) // shard.count("g"), x.shape[-2]
    offsets = jax.lax.dynamic_slice_in_dim(offsets, shard.start("g", groups), groups + 1, axis=-1)
    if any(label in shard.mesh_axes for label in summed_labels):
        params["dtype"] = accumulator_dtype(params["dtype"])
    return primitive.apply(jnp.clip(offsets - shard.start("m", rows), 0, rows), x, other, **params)


def _dot_sharding(*_: Any, transposed: bool, **__: Any) -> ShardingRule:
    operands = [".", "mk", "gnk" if transposed else "gkn"]
    on_shard = functools.partial(_on_shard, ragged_dot_p, "k")
    return ShardingRule(operands, ["mn"], summed="gk", stays="g", on_shard=on_shard)


def _outer_sharding(*_: Any, summed: Sequence[int], **__: Any) -> ShardingRule:
    labels: list[Label] = ["m", *summed]
    on_shard = functools.partial(_on_shard, ragged_outer_p, labels)
    return ShardingRule([".", "mk", "mn"], ["gkn"], summed=labels, stays="g", on_shard=on_shard)


def _for_each_tile(offsets: jax.Array, rows: Any, body: Any, result: jax.Array, *like: Any) -> Any:
    """Calls body(group, first row, which rows are the group's, result) for tiles of one group."""
    if 0 in (result.size, *(x.size for x in like)):
        return result
    size = compat.unsimplified_min_dim(rows, _PORTABLE_TILE_ROWS)
    ends = jnp.cumsum((jnp.diff(offsets) + (size - 1)) // size, dtype=jnp.int32)

    def step(tile: jax.Array, result: jax.Array) -> jax.Array:
        group = (ends[:-1] <= tile).sum(dtype=jnp.int32)
        # Counted from the group's end, so a tile can only start too early.
        end = offsets[group + 1] - (ends[group] - 1 - tile) * size
        first = jnp.maximum(end - size, 0).astype(jnp.int32)
        own = first + jnp.arange(size, dtype=jnp.int32)[:, None]
        return body(group, first, (own >= offsets[group]) & (own < end), result)

    return loops.loop(ends[-1], step, result, offsets, *like)


def _product(left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    wide = accumulator_dtype(left.dtype)
    return jnp.matmul(left.astype(wide), right.astype(wide), precision=precision)


def _portable_dot(*operands: jax.Array, transposed: bool, dtype: Any, precision: Any) -> jax.Array:
    def single(offsets: jax.Array, x: jax.Array, weights: jax.Array) -> jax.Array:
        def write(group: jax.Array, first: jax.Array, live: jax.Array, y: jax.Array) -> jax.Array:
            rows, old = (jax.lax.dynamic_slice_in_dim(own, first, live.shape[0]) for own in (x, y))
            new = _product(rows, weights[group].T if transposed else weights[group], precision)
            return jax.lax.dynamic_update_slice_in_dim(
                y, jnp.where(live, new.astype(dtype), old), first, 0
            )

        y = jnp.zeros((x.shape[0], weights.shape[1 if transposed else 2]), dtype)
        return _for_each_tile(offsets, x.shape[0], write, y, x, weights)

    return batching.map_batch_axes(single, operands, _DOT_RANKS)


def _portable_outer(
    *operands: jax.Array, summed: Any, dtype: Any, precision: Any, **_: Any
) -> jax.Array:
    def single(offsets: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        def add(group: jax.Array, first: jax.Array, live: jax.Array, sums: jax.Array) -> jax.Array:
            left, right = (
                jnp.where(live, jax.lax.dynamic_slice_in_dim(own, first, live.shape[0]), 0)
                for own in (x, y)
            )
            return sums.at[group].add(_product(left.T, right, precision))

        sums = jnp.zeros((offsets.shape[0] - 1, x.shape[1], y.shape[1]), accumulator_dtype(x.dtype))
        return _for_each_tile(offsets, x.shape[0], add, sums, x, y)

    sums = batching.map_batch_axes(single, operands, _OUTER_RANKS)
    return sums.sum([axis - 3 for axis in summed], keepdims=True).astype(dtype)


def _native(
    kernel: Kernel, ctx: LoweringContext, *operands: Any, precision: Any, **params: Any
) -> Any:
    flags = {"transposed": params["transposed"]} if kernel.op == "ragged_dot" else {}
    return kernel.emit(ctx, operands, ctx.avals_in, allow_tf32=allows_tf32(precision), **flags)


def _has_kernel(*avals: Any) -> bool:
    """Without elements there is nothing to compute, and the portable lowering gives zeros."""
    return avals[-1].dtype in NATIVE_DTYPES and all(aval.size != 0 for aval in avals)


ragged_dot_p.define(
    abstract_eval=_dot_aval,
    jvp=[None, _linear_in(ragged_dot_p, 1), _linear_in(ragged_dot_p, 2)],
    transpose=_dot_transpose,
    batch=functools.partial(_batch, ragged_dot_p, _DOT_RANKS),
    sharding=_dot_sharding,
    lowerings=kernel_or_portable("ragged_dot", _portable_dot, _native, _has_kernel),
)
ragged_outer_p.define(
    abstract_eval=_outer_aval,
    jvp=[None, _linear_in(ragged_outer_p, 1), _linear_in(ragged_outer_p, 2)],
    transpose=_outer_transpose,
    batch=functools.partial(_batch, ragged_outer_p, _OUTER_RANKS),
    sharding=_outer_sharding,
    lowerings=kernel_or_portable("ragged_outer", _portable_outer, _native, _has_kernel),
)
