"""pick and credit: a linear map and its transpose, which differentiate a row-wise maximum.

`winners` [rows, width] holds a slot of each row, or -1, as `row_max` gives them. `pick` reads, for
each, that slot's element of a source, or 0. The source is [capacity], or if `dense` is set
[columns, width], where a slot stands for its column. `credit` adds [rows, width] back into a source
in a fixed order, which the transpose of a gather would not do on a GPU.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from jsparse._native.backends import Backend, Kernel, current_backend, register_lowerings
from jsparse._native.shards import Axes
from jsparse._primitives import axes, chunks, products
from jsparse._primitives.index import INDEX_ARITY, Index
from jsparse._primitives.products import split_operands

pick_p = axes.new_primitive("pick")
credit_p = axes.new_primitive("credit")


def pick(index: Index, winners: jax.Array, source: jax.Array) -> jax.Array:
    """[rows, width]: the winners' elements of `source`."""
    return _bind(pick_p, *index, winners, source, dense=source.ndim == 2, backend=current_backend())


def _bind(primitive: Any, *operands: Any, dense: bool, backend: Backend) -> jax.Array:
    return primitive.bind(*axes.vary_together(*operands), dense=dense, backend=backend)


def _core_ranks(primitive: Any, dense: bool) -> tuple[int, ...]:
    return (1,) * INDEX_ARITY + (2, 2 if dense or primitive is credit_p else 1)


def _abstract_eval(primitive: Any, *avals: Any, dense: bool, **_: Any) -> Any:
    index, winners, operand = split_operands(avals)
    rows, width = axes.axes_of(winners)[-2:]
    if primitive is pick_p:
        core = [rows, width]
    else:
        core = [axes.Axis(index.columns), width] if dense else [axes.Axis(index.capacity)]
    batch = axes.broadcast_batch("spmm", avals, _core_ranks(primitive, dense))
    return axes.result_aval(avals, batch + core, operand.dtype)


def _jvp(primitive: Any, tangent: jax.Array, *operands: Any, **params: Any) -> jax.Array:
    return _bind(primitive, *operands[:-1], tangent, **params)


def _transpose(other: Any, cotangent: Any, *operands: Any, **params: Any) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    *known, wanted = operands
    wide = cotangent.astype(products.accumulator_dtype(cotangent.dtype))
    result = axes.as_cotangent(_bind(other, *known, wide, **params), wanted.aval)
    return [*[None] * len(known), result]


def _batch(primitive: Any, operands: Any, mapped: Any, **params: Any) -> tuple[jax.Array, int]:
    ranks = _core_ranks(primitive, params["dense"])
    operands = axes.lead_with_mapped_axis(*products.align_index(operands, mapped), ranks)
    return _bind(primitive, *operands, **params), 0


def _sharding(primitive: Any, *_: Any, dense: bool, **__: Any) -> Axes:
    source = ".w" if dense else "."
    operand, result = (source, ".w") if primitive is pick_p else (".w", source)
    return Axes([*"." * INDEX_ARITY, ".w", operand], [result], summed="w")


def _places(index: Index, winners: jax.Array, dense: bool) -> Any:
    """Where in a source the winners' elements are. Those of -1 are somewhere in bounds."""
    slots = jnp.maximum(winners, 0)
    if not dense:
        return slots
    cols = jnp.maximum(index.indices.at[slots].get(mode="clip"), 0)
    return cols, jnp.arange(winners.shape[1], dtype=jnp.int32)[None]


def _pick_single(*operands: jax.Array, dense: bool) -> jax.Array:
    index, winners, source = split_operands(operands)
    zeros = jnp.zeros(winners.shape, source.dtype)
    if source.size == 0:
        return zeros
    return jnp.where(winners < 0, zeros, source.at[_places(index, winners, dense)].get(mode="clip"))


def _credit_single(*operands: jax.Array, dense: bool) -> jax.Array:
    index, winners, cotangent = split_operands(operands)
    shape = (index.columns, winners.shape[1]) if dense else (index.capacity,)
    sums = jnp.zeros(shape, cotangent.dtype)
    if sums.size == 0:
        return sums

    def terms_of(winners: jax.Array, cotangent: jax.Array) -> Any:
        places = _places(index, winners, dense)
        return places if dense else (places,), jnp.where(winners < 0, 0, cotangent)

    # An entry has a term from each column, and an element of the dense operand from each row.
    if not dense and winners.size != 0 and chunks.may_be_long(winners.shape[1], sums.dtype):
        return chunks.compensated_sums(terms_of, (winners.T, cotangent.T), sums)
    places, terms = terms_of(winners, cotangent)
    sums = sums.at[places].add(terms)
    if not dense:
        return sums
    per_row = winners, cotangent
    return chunks.redo_long_rows(sums, index.column_indptr, index.capacity, terms_of, per_row)


def _portable(primitive: Any, *operands: jax.Array, dense: bool) -> jax.Array:
    single = functools.partial(_pick_single if primitive is pick_p else _credit_single, dense=dense)
    return axes.map_batch_axes(single, operands, _core_ranks(primitive, dense))


def _native(kernel: Kernel, ctx: mlir.LoweringRuleContext, *operands: Any, dense: bool) -> Any:
    index, *arrays = split_operands(operands)
    index_avals, winners, cotangent = split_operands(ctx.avals_in)
    # A transpose gives the cotangent every batch axis, but a later `vmap` may map either alone.
    shape = (*ctx.avals_out[0].shape[: -2 if dense else -1], *winners.shape[-2:])
    avals = [winners, cotangent]
    for i, aval in enumerate(avals):
        if aval.shape != shape:
            avals[i] = jax.core.ShapedArray(shape, aval.dtype)
            expand = mlir.lower_fun(lambda x: jnp.broadcast_to(x, shape), multiple_results=False)
            own = ctx.replace(avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype)])
            (arrays[i],) = expand(own.replace(avals_out=[avals[i]]), arrays[i])
    return kernel.emit(
        ctx, [*index.walked(dense), *arrays], [*index_avals.walked(dense), *avals], dense=dense
    )


for _primitive, _other in ((pick_p, credit_p), (credit_p, pick_p)):
    _primitive.def_abstract_eval(functools.partial(_abstract_eval, _primitive))
    ad.defjvp(_primitive, *[None] * (INDEX_ARITY + 1), functools.partial(_jvp, _primitive))
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _other)
    batching.primitive_batchers[_primitive] = functools.partial(_batch, _primitive)

# No library has a kernel for pick: XLA fuses its gathers into whatever reads them.
register_lowerings(
    pick_p,
    None,
    portable=functools.partial(_portable, pick_p),
    native=_native,
    sharding=functools.partial(_sharding, pick_p),
)
register_lowerings(
    credit_p,
    "credit",
    portable=functools.partial(_portable, credit_p),
    native=_native,
    supports=products.has_native_dtype,
    sharding=functools.partial(_sharding, credit_p),
)
