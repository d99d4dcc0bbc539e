"""The product of two sparse matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, index_checks
from jsparse._common.dtypes import accumulator_dtype, real_dtype
from jsparse._formats import slot_values
from jsparse._formats.capacity import as_capacity, fitted_rows, guarded
from jsparse._formats.compressed import BSR, CSR
from jsparse._formats.matrix import SparseMatrix, check_sparse
from jsparse._formats.pattern import DynamicPattern, Pattern, StaticPattern, check_pattern
from jsparse._ops.algebra import slot_maps
from jsparse._ops.algebra.convert import is_canonical, sum_duplicates, to_csr
from jsparse._ops.algebra.slot_maps import block_shape_of, capacity_of, is_dynamic
from jsparse._primitives.index import Index
from jsparse._primitives.spgemm import structure
from jsparse._primitives.spgemm.product import Role, bind_spgemm
from jsparse._sharding.explicit import replicated

_OP = "spgemm"


def spgemm(
    A: SparseMatrix, B: SparseMatrix, *, pattern: Pattern | None = None, capacity: int | None = None
) -> CSR | BSR:
    """Computes `A @ B` for two sparse matrices, as a sparse matrix.

    Static patterns give a static result of exact size, also inside `jit`. Neither the product
    nor its gradients store the pairs of entries that meet.

    Args:
      A: a `CSR` or a `BSR`, or the transpose of one, which is not copied.
      B: likewise. If its blocks are not as tall as those of `A` are wide, the result is a `CSR`.
      pattern: computes the product only where this pattern has entries, and returns it on this
        pattern. Outside `jit`, pass the pattern of an earlier result to save finding it again.
      capacity: the number of slots in the result, which is then dynamic. Traced patterns need this
        or `pattern`.

    Example:
      >>> A = jsparse.CSR.from_coo([0, 1], [1, 2], [2.0, 3.0], shape=(3, 3))
      >>> A @ A
      CSR(float32[1], shape=(3, 3), entries=1, static)
      >>> print(jax.jit(lambda A: jsparse.spgemm(A, A.T, capacity=4))(A.dynamic()).diagonal())
      [4. 9. 0.]

    References:
      Gustavson, "Two Fast Algorithms for Sparse Matrices", 1978.
    """
    check_sparse(_OP, "A", A)
    check_sparse(_OP, "B", B)
    capacity = as_capacity(_OP, capacity)
    if A.shape[1] != B.shape[0]:
        raise ValueError(f"{_OP}: cannot multiply {A.shape} by {B.shape}. Check for a missing .T.")
    is_blocked = block_shape_of(A)[1] == block_shape_of(B)[0]
    if pattern is not None:
        _check_pattern(pattern, capacity, A, B, is_blocked)
        is_blocked = (
            pattern.block_shape == (block_shape_of(A)[0], block_shape_of(B)[1]) and is_blocked
        )
    dtype = jnp.result_type(*(own._untransposed()[0]._checked_values(_OP) for own in (A, B)))
    A, B = (_prepared(own if is_blocked else to_csr(own, _OP), dtype) for own in (A, B))
    if pattern is None:
        pattern, needed = _product_pattern(A, B, capacity)
        blocks = _sample(A, B, pattern, "out")
        blocks = blocks if needed is None else guarded(_OP, blocks, needed)
    elif is_canonical(pattern):
        blocks = _sample(A, B, pattern, _cheapest_lookup(A, B, pattern))
    else:
        indptr, indices, slots = slot_maps.distinct_positions(
            *pattern._coordinates(_OP), pattern._grid
        )
        distinct = DynamicPattern._build(indptr, indices, pattern.shape, pattern.block_shape)
        blocks = slot_maps.gather(_sample(A, B, distinct, _cheapest_lookup(A, B, distinct)), slots)
    blocks = blocks.astype(dtype)
    if pattern.block_shape == (1, 1) and not (isinstance(A, BSR) and isinstance(B, BSR)):
        return CSR._unchecked(host.to_device(blocks.reshape(-1)), pattern)
    return BSR._unchecked(host.to_device(blocks), pattern)


def _prepared(A: Any, dtype: Any) -> Any:
    """In the dtype of the sums, and then with its duplicates summed. A real matrix stays real."""
    is_complex = jnp.issubdtype(A.dtype, jnp.complexfloating)
    wide = accumulator_dtype(dtype if is_complex else real_dtype(dtype))
    return sum_duplicates(A if A.dtype == wide else A.astype(wide), _OP)


def _check_pattern(
    pattern: Pattern, capacity: int | None, A: Any, B: Any, is_blocked: bool
) -> None:
    check_pattern(_OP, pattern)
    if capacity is not None:
        raise ValueError(f"{_OP}: a pattern has its own capacity. Pass one of the two.")
    shape = A.shape[0], B.shape[1]
    allowed = {(1, 1), (block_shape_of(A)[0], block_shape_of(B)[1]) if is_blocked else (1, 1)}
    if pattern.shape != shape or pattern.block_shape not in allowed:
        raise ValueError(
            f"{_OP}: the product is {shape} with blocks of {max(allowed)}, got {pattern!r}."
        )


def _is_traced(*matrices: Any) -> bool:
    return checks.is_traced(
        *(leaf for own in matrices for leaf in jax.tree.leaves(own._untransposed()[0].pattern))
    )


def _mask(A: Any) -> Any:
    stored, transposed = A._untransposed()
    indptr, indices = stored.pattern._rows(_OP)
    mask = structure.as_mask(indptr, indices, stored.pattern._grid)
    return mask.T if transposed else mask


def _product_pattern(A: Any, B: Any, capacity: int | None) -> tuple[Pattern, Any]:
    """Also returns the number of entries, if they may not fit."""
    sizes = (A.shape[0], B.shape[1]), (block_shape_of(A)[0], block_shape_of(B)[1])
    if not _is_traced(A, B):
        product = structure.on_host(_mask(A), _mask(B))
        index_checks.check_capacity(_OP, product.nnz)
        rows = product.indptr.astype(np.int32), product.indices.astype(np.int32, copy=False)
        if capacity is None and not is_dynamic(A, B):
            return StaticPattern(rows[0], rows[1] if product.nnz else [-1], *sizes), None
        rows = fitted_rows(*rows, capacity or max(product.nnz, 1))
        return DynamicPattern._build(*rows, *sizes), product.nnz
    if capacity is None:
        raise TypeError(
            f"{_OP}: a pattern is traced, so the size of the product is unknown. Use "
            "jsparse.spgemm(A, B, capacity=...), or pass the result's pattern."
        )
    stored, transposed = zip(A._untransposed(), B._untransposed(), strict=True)
    indices = (own.pattern._index(_OP) for own in stored)
    indptr, columns, needed = structure.traced(*indices, transposed=transposed, capacity=capacity)
    positions = sizes[0][0] // sizes[1][0] * (sizes[0][1] // sizes[1][1])
    may_overflow = capacity < min(positions, capacity_of(A) * capacity_of(B))
    return DynamicPattern._build(indptr, columns, *sizes), needed if may_overflow else None


def _cheapest_lookup(A: Any, B: Any, pattern: Pattern) -> Role:
    """The pattern to look up, so that the fewest pairs meet in the other two."""
    if _is_traced(A, B) or checks.is_traced(*jax.tree.leaves(pattern)):
        return "out"

    def lengths(pattern: Pattern, transposed: bool) -> list[np.ndarray]:
        index = pattern._index(_OP)
        both = [
            np.diff(np.asarray(own)).astype(float) for own in (index.indptr, index.column_indptr)
        ]
        return both[::-1] if transposed else both

    (a_rows, a_cols), (b_rows, b_cols) = (
        lengths(own.pattern, flag) for own, flag in (A._untransposed(), B._untransposed())
    )
    out_rows, out_cols = lengths(pattern, False)
    pairs: dict[Role, float] = {
        "out": a_cols @ b_rows,
        "left": out_cols @ b_cols,
        "right": out_rows @ a_rows,
    }
    return min(pairs, key=pairs.__getitem__)


def _sample(A: Any, B: Any, pattern: Pattern, looked_up: Role) -> jax.Array:
    stored, transposed = zip(A._untransposed(), B._untransposed(), strict=True)
    values = [own._checked_values(_OP) for own in stored]
    if pattern.is_dynamic or looked_up == "right" or checks.is_traced(*values):
        out = pattern._index(_OP)
    else:  # nothing will walk the result by columns, so that order is not worked out
        indptr, indices = map(host.to_device, pattern._rows(_OP))
        out = Index(
            indptr,
            indices,
            host.to_device(np.zeros(pattern._grid[1] + 1, np.int32)),
            indices,
            indices,
        )
    all_three = out, *(own.pattern._index(_OP) for own in stored)
    return _product(all_three, *values, transposed=transposed, looked_up=looked_up)


@host.jit("transposed", "looked_up")
def _product(indices: Any, a: jax.Array, b: jax.Array, **params: Any) -> jax.Array:
    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (slot_values.as_blocks(replicated(own)) for own in (a, b))
        return bind_spgemm(indices, a, b, **params)

    if not jnp.iscomplexobj(b) and not jnp.iscomplexobj(a):
        return product(a, b)
    if not jnp.iscomplexobj(b):
        return jax.lax.complex(product(a.real, b), product(a.imag, b))
    if not jnp.iscomplexobj(a):
        return jax.lax.complex(product(a, b.real), product(a, b.imag))
    real = product(a.real, b.real) - product(a.imag, b.imag)
    return jax.lax.complex(real, product(a.real, b.imag) + product(a.imag, b.real))
