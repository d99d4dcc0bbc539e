"""pool: any one of a table, its ids' weights and its pooled bags, from the other two.

    pooled[b] = the sum of weights[i] * table[ids[i]] over the slots i of bag b

The other two are this one's transposes. Bags are the rows of a CSR matrix, so all three lower to
spmm or sddmm, except that CUDA has a lookup of its own, bag_sum. They are a primitive so that a
device builds that matrix from its own shard alone.

The operands are the ids, their offsets (empty if the ids' last axis is a bag), a ruler, and the two
that are given. The ruler is never read: it has the table's height and the sharding of its rows.
"""

import functools
import math
import string
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from jsparse._native.backends import (
    NATIVE_DTYPES,
    Backend,
    Kernel,
    current_backend,
    find_kernel,
    register_on_each_platform,
    unfoldable_indices,
    use_library,
)
from jsparse._native.partitioning import partitioned
from jsparse._native.shards import Axes, Shard
from jsparse._primitives import axes, products
from jsparse._primitives.bag_sum import bag_sum
from jsparse._primitives.group import group
from jsparse._primitives.index import Index, slot_rows

pool_p = axes.new_primitive("pool")

_ROLES = ("table", "weights", "pooled")


def even_offsets(bags: int, length: int) -> jax.Array:
    return jnp.arange(bags + 1, dtype=jnp.int32) * length


def in_bags(ids: jax.Array, offsets: jax.Array) -> jax.Array:
    """`ids`, with -1 for those in no bag."""
    slots, offsets = jnp.arange(ids.size, dtype=jnp.int32), axes.replicated(offsets)
    return jnp.where((slots >= offsets[0]) & (slots < offsets[-1]), ids, -1)


def bind_pool(
    ids: jax.Array, offsets: Any, ruler: jax.Array, *, unweighted: bool = False, **given: jax.Array
) -> jax.Array:
    """The table or the pooled bags, whichever is not among the two `given`.

    `unweighted` says that every weight is 1, so that a kernel need not be given them.
    """
    (result,) = set(_ROLES) - set(given)
    return _bind(
        ids,
        jnp.zeros(0, jnp.int32) if offsets is None else offsets,
        ruler,
        *(given[role] for role in _given(result)),
        result=result,
        rank=ids.ndim,
        unweighted=unweighted,
        dtype=given["table" if result == "pooled" else "pooled"].dtype,
        backend=current_backend(),
    )


def _bind(*operands: jax.Array, **params: Any) -> jax.Array:
    return pool_p.bind(*axes.vary_together(*operands), **params)


def _given(result: str) -> list[str]:
    return [role for role in _ROLES if role != result]


def _is_even(offsets: Any) -> bool:
    return offsets.shape[-1] == 0


def _core_axes(offsets: Any, result: str, rank: int) -> list[str]:
    """Those of the operands and the result, as in an `Axes`: rows, dim, and slots or a bag's."""
    bags = string.ascii_uppercase[: rank - 1]
    roles = {
        "table": "rd",
        "weights": bags + "s",
        "pooled": (bags if _is_even(offsets) else ".") + "d",
    }
    return [roles["weights"], ".", "r.", *(roles[role] for role in (*_given(result), result))]


def _abstract_eval(*avals: Any, result: str, rank: int, dtype: Any, **_: Any) -> Any:
    *cores, own = _core_axes(avals[1], result, rank)
    named: dict[str, axes.Axis] = {}
    for core, aval in zip(cores, avals, strict=True):
        for letter, axis in zip(core, axes.axes_of(aval)[-len(core) :], strict=True):
            if letter not in named or named[letter].spec is None:
                named[letter] = axis
    named["."] = axes.Axis(avals[1].shape[-1] - 1)
    batch = axes.broadcast_batch("embedding_bag", avals, list(map(len, cores)))
    return axes.result_aval(avals, batch + [named[letter] for letter in own], dtype)


def _jvp(position: int, tangent: jax.Array, *operands: Any, unweighted: bool, **params: Any) -> Any:
    """For the first or the second of the two that are given."""
    pair = [tangent if own == position else operands[3 + own] for own in (0, 1)]
    unweighted &= _given(params["result"])[position] != "weights"
    return _bind(*operands[:3], *pair, unweighted=unweighted, **params)


def _transpose(cotangent: Any, *operands: Any, result: str, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    ids, offsets, ruler, *pair = operands
    if ad.is_undefined_primal(ruler):  # cut from the very table that is being solved for
        ruler = ad.instantiate_zeros(ad.Zero(ruler.aval))
    known = {**dict(zip(_given(result), pair, strict=True)), result: cotangent}
    wanted = next(role for role, array in known.items() if ad.is_undefined_primal(array))
    aval = known[wanted].aval
    params.update(result=wanted, dtype=aval.dtype)
    solved = _bind(ids, offsets, ruler, *(known[role] for role in _given(wanted)), **params)
    solved = axes.as_cotangent(solved, aval)
    return [None] * 3 + [solved if role == wanted else None for role in _given(result)]


def _batch(operands: Any, mapped: Any, *, result: str, rank: int, **params: Any) -> Any:
    offsets = operands[1] if mapped[1] is None else jnp.moveaxis(operands[1], mapped[1], 0)
    *ranks, _ = map(len, _core_axes(offsets, result, rank))
    operands = axes.lead_with_mapped_axis(operands, mapped, ranks)
    return _bind(*operands, result=result, rank=rank, **params), 0


def _on_shard(shard: Shard, ids: Any, offsets: Any, ruler: Any, *pair: Any, **params: Any) -> Any:
    slots = ids.shape[-1]
    offsets = jnp.clip(offsets - shard.start("s", slots), 0, slots)
    return pool_p.bind(shard.local("r", ruler.shape[-2], ids), offsets, ruler, *pair, **params)


def _sharding(*avals: Any, result: str, rank: int, **_: Any) -> Axes:
    *cores, own = _core_axes(avals[1], result, rank)
    return Axes(cores, [own], summed=cores[0] + "rd", stays="rd", on_shard=_on_shard)


def _index(ids: jax.Array, offsets: jax.Array, rows: int, by_column: bool) -> Index:
    if not by_column:  # which would cost the whole table. XLA drops these stand-ins unread.
        return Index(offsets, ids, jnp.zeros(rows + 1, jnp.int32), ids, ids)
    row_offsets, slots = group(in_bags(ids, offsets), rows)
    return Index(offsets, ids, row_offsets, slot_rows(offsets, ids.size)[slots], slots)


def _single(
    *operands: jax.Array, result: str, shape: tuple[int, ...], dtype: Any, backend: Backend
) -> jax.Array:
    ids, offsets, ruler, *pair = operands
    given = dict(zip(_given(result), pair, strict=True))
    if _is_even(offsets):
        offsets = even_offsets(math.prod(ids.shape[:-1]), ids.shape[-1])
    if "pooled" in given:
        given["pooled"] = given["pooled"].reshape(offsets.size - 1, given["pooled"].shape[-1])
    index = _index(ids.ravel(), offsets, ruler.shape[0], by_column=result == "table")
    common: dict[str, Any] = {"precision": jax.lax.Precision.HIGHEST, "backend": backend}
    if result == "weights":
        return products.bind_sddmm(
            index,
            given["pooled"],
            given["table"],
            block_shape=(1, 1),
            a_features_last=False,
            b_features_last=False,
            dtype=dtype,
            **common,
        ).reshape(shape)
    return products.bind_spmm(
        index,
        given["weights"].reshape(ids.size, 1, 1),
        given["pooled" if result == "table" else "table"],
        transpose=result == "table",
        x_features_last=False,
        y_features_last=False,
        **common,
    ).reshape(shape)


def _single_lookup(
    kernel: Kernel, *operands: jax.Array, shape: tuple[int, ...], unweighted: bool
) -> jax.Array:
    ids, offsets, _, table, weights = operands
    flat = None if unweighted else weights.ravel()
    return bag_sum(kernel, table, ids.ravel(), offsets, flat, math.prod(shape[:-1])).reshape(shape)


def _lower_products(
    platform: str | None,
    ctx: Any,
    *operands: Any,
    result: str,
    rank: int,
    unweighted: bool,
    **params: Any,
) -> Any:
    (_, offsets, _, first, second), (out,) = ctx.avals_in, ctx.avals_out
    *ranks, own = map(len, _core_axes(offsets, result, rank))
    shape = out.shape[-own:]
    is_lookup = result == "pooled" and first.dtype == second.dtype and first.dtype in NATIVE_DTYPES
    if is_lookup and (kernel := find_kernel(params["backend"], platform, "bag_sum")):
        single = functools.partial(_single_lookup, kernel, shape=shape, unweighted=unweighted)
    else:
        single = functools.partial(_single, result=result, shape=shape, **params)

    def compute(*arrays: jax.Array) -> jax.Array:
        with use_library(params["backend"]):
            return axes.map_batch_axes(single, arrays, ranks)

    operands = unfoldable_indices(operands, ctx.avals_in)
    return mlir.lower_fun(compute, multiple_results=False)(ctx, *operands)


def _lower(platform: str | None, ctx: Any, *operands: Any, **params: Any) -> Any:
    (ids, *_), (out,) = ctx.avals_in, ctx.avals_out
    if 0 in (ids.size, out.size):  # neither the kernels nor XLA's shard_map take nothing at all
        zeros = mlir.lower_fun(lambda: [jnp.zeros(out.shape, out.dtype)])
        return zeros(ctx.replace(avals_in=[]))
    rule = functools.partial(_lower_products, platform)
    return partitioned(pool_p, rule, _sharding)(ctx, *operands, **params)


pool_p.def_abstract_eval(_abstract_eval)
ad.defjvp(pool_p, None, None, None, functools.partial(_jvp, 0), functools.partial(_jvp, 1))
ad.primitive_transposes[pool_p] = _transpose
batching.primitive_batchers[pool_p] = _batch
register_on_each_platform(pool_p, lambda platform: functools.partial(_lower, platform))
