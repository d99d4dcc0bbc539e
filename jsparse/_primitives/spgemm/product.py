"""spgemm: the product of two sparse matrices, only where a third pattern has entries.

Every pattern must have sorted rows without duplicates. The operands are the indices of the result,
the left matrix and the right one, and then the two matrices' blocks. Both gradients are spgemm.

The CPU kernel goes through all the pairs of entries that meet in two of the three patterns, and
looks each pair up in the third. A gradient looks up the same pattern as its product did, so it goes
through the same pairs, and costs as much.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common.dtypes import accumulator_dtype
from jsparse._native import compat
from jsparse._native.backends import Kernel
from jsparse._primitives import batching, dims
from jsparse._primitives.index import INDEX_ARITY, Index
from jsparse._primitives.primitive import Primitive, kernel_or_portable
from jsparse._primitives.sorting.search import find_slots
from jsparse._primitives.spgemm.terms import Rows, Terms, fold_terms
from jsparse._sharding.shards import ShardingRule

spgemm_p = Primitive("spgemm")

Role = Literal["out", "left", "right"]
_CORE_RANKS = (*[1] * (3 * INDEX_ARITY), 3, 3)


def bind_spgemm(
    indices: tuple[Index, Index, Index],
    left: jax.Array,
    right: jax.Array,
    *,
    transposed: tuple[bool, bool],
    looked_up: Role,
) -> jax.Array:
    """The result's blocks. `transposed` says which of the two matrices multiply as transposes."""
    arrays = (array for index in indices for array in index)
    return spgemm_p.apply(*arrays, left, right, transposed=transposed, looked_up=looked_up)


def _split(operands: Any) -> tuple[Index, Index, Index, Any, Any]:
    out, left, right = (Index(*operands[i * INDEX_ARITY :][:INDEX_ARITY]) for i in range(3))
    return out, left, right, operands[-2], operands[-1]


def _abstract_eval(*avals: Any, transposed: tuple[bool, bool], **__: Any) -> Any:
    out, _, _, left, right = _split(avals)
    block = left.shape[-1 if transposed[0] else -2], right.shape[-2 if transposed[1] else -1]
    batch = dims.broadcast_batch("spgemm", avals, _CORE_RANKS)
    return dims.result_aval(avals, [*batch, *map(dims.Dim, (out.capacity, *block))], left.dtype)


def _jvp(position: int, tangent: jax.Array, *operands: Any, **params: Any) -> jax.Array:
    replaced = list(operands)
    replaced[position] = tangent
    return spgemm_p.apply(*replaced, **params)


def _transpose(cotangent: Any, *operands: Any, transposed: Any, looked_up: Role) -> list[Any]:
    out, left, right, a, b = _split(operands)
    cotangent, (a_transposed, b_transposed) = compat.instantiate_zeros(cotangent), transposed
    is_left = compat.is_undefined_primal(a)
    # Each factor is its role here, its index, its blocks, and whether it is transposed.
    if is_left:
        factors = [("out", out, cotangent, False), ("right", right, b, not b_transposed)]
    else:
        factors = [("left", left, a, not a_transposed), ("out", out, cotangent, False)]
    if transposed[not is_left]:  # the gradient of the stored matrix is the product's transpose
        factors = [(*rest, not flag) for *rest, flag in reversed(factors)]  # type: ignore[misc]
    roles, indices, blocks, flags = zip(*factors, strict=True)
    new_roles: dict[str, Role] = {roles[0]: "left", roles[1]: "right"}
    gradient = bind_spgemm(
        (left if is_left else right, indices[0], indices[1]),
        *blocks,
        transposed=flags,
        looked_up=new_roles.get(looked_up, "out"),
    )
    gradient = dims.as_cotangent(gradient, (a if is_left else b).aval)
    return [*[None] * (3 * INDEX_ARITY), *((gradient, None) if is_left else (None, gradient))]


def _batch(operands: Any, mapped: Any, **params: Any) -> tuple[jax.Array, int]:
    """The kernels take each operand with all the batch axes, or with none."""
    operands = batching.lead_with_mapped_axis(operands, mapped, _CORE_RANKS)
    own = [x.shape[: x.ndim - rank] for x, rank in zip(operands, _CORE_RANKS, strict=True)]
    batch = jnp.broadcast_shapes(*own)
    whole = [
        jnp.broadcast_to(x, batch + x.shape[len(shape) :]) if shape not in ((), batch) else x
        for x, shape in zip(operands, own, strict=True)
    ]
    return spgemm_p.apply(*whole, **params), 0


def _by_rows(index: Index, blocks: jax.Array, transposed: bool) -> tuple[Rows, jax.Array]:
    if not transposed:
        return Rows(index.indptr, index.indices, index.columns), blocks
    rows = Rows(index.column_indptr, index.column_indices, index.rows)
    return rows, blocks[index.column_slots].mT


def _portable_single(*operands: Any, transposed: tuple[bool, bool], **_: Any) -> jax.Array:
    out, left, right, a, b = _split(operands)
    (left_rows, a), (right_rows, b) = map(_by_rows, (left, right), (a, b), transposed)
    wide = accumulator_dtype(a.dtype)

    def add(sums: jax.Array, terms: Terms) -> jax.Array:
        slots = find_slots(out.indptr, out.indices, terms.rows, terms.cols)
        factors = a[terms.left_entries].astype(wide), b[terms.right_entries].astype(wide)
        products = jnp.matmul(*factors, precision="highest")
        return sums.at[slots].add(products, mode="drop", wrap_negative_indices=False)

    sums = jnp.zeros((out.capacity, a.shape[1], b.shape[2]), wide)
    chunk = max(left.capacity, 2**14 // max(1, a[0].size))
    return fold_terms(add, sums, left_rows, right_rows, chunk, a, b, out.indices).astype(a.dtype)


def _portable(*operands: Any, **params: Any) -> jax.Array:
    single = functools.partial(_portable_single, **params)
    return batching.map_batch_axes(single, operands, _CORE_RANKS)


def _native(kernel: Kernel, ctx: Any, *operands: Any, transposed: Any, looked_up: Role) -> Any:
    if kernel.library.has_cuda_kernels:
        looked_up = "left"
    out, left, right, a, b = _split(list(zip(operands, ctx.avals_in, strict=True)))
    # Each factor is its index, whether that is walked by columns, and its blocks.
    first, second = (left, transposed[0], a), (right, transposed[1] ^ (looked_up != "out"), b)
    is_swapped = looked_up == "right"  # the result's transpose then looks up its left factor
    if is_swapped:
        first, second = second, first

    def columns(index: Index, by_columns: bool) -> int:
        return (index.indptr if by_columns else index.column_indptr)[1].shape[-1] - 1

    given = [*out.walked(is_swapped)]
    for index, by_columns, blocks in first, second:
        given += [*index.walked(by_columns), blocks]
    arrays, avals = zip(*given, strict=True)
    return kernel.emit(
        ctx,
        arrays,
        avals,
        depth=np.int64(columns(*first[:2])),
        cols=np.int64(columns(out, is_swapped)),
        out_transposed=is_swapped,
        left_transposed=first[1],
        right_transposed=second[1],
        right_by_columns=looked_up != "out",
    )


spgemm_p.define(
    abstract_eval=_abstract_eval,
    jvp=[*[None] * (3 * INDEX_ARITY), *(functools.partial(_jvp, i) for i in (-2, -1))],
    transpose=_transpose,
    batch=_batch,
    sharding=lambda *_, **__: ShardingRule(["." * rank for rank in _CORE_RANKS], ["..."]),
    lowerings=kernel_or_portable(
        "spgemm", _portable, _native, lambda *avals: avals[-1].dtype in (np.float32, np.float64)
    ),
)
