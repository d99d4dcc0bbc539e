"""spmm: the product of a sparse and a dense matrix, in either order."""

import functools
from typing import Any, Literal, get_args, overload

import jax
import jax.numpy as jnp

from jsparse._common.checks import as_array
from jsparse._common.dtypes import accumulator_dtype, real_dtype
from jsparse._common.scalar_checks import as_float_dtype, as_precision, check_choice
from jsparse._common.types import ArrayLike, DTypeLike, PrecisionLike
from jsparse._formats import slot_values
from jsparse._formats.matrix import SparseMatrix
from jsparse._ops.reductions import reduced_product
from jsparse._primitives.index import Index
from jsparse._primitives.products.bind import Gating, bind_spmm
from jsparse._primitives.products.stencil import StencilRuns

Reduction = Literal["sum", "mean", "max", "min"]


@overload
def spmm(
    A: SparseMatrix,
    x: ArrayLike,
    *,
    reduce: Reduction = ...,
    precision: PrecisionLike = ...,
    dtype: DTypeLike | None = ...,
) -> jax.Array: ...
@overload
def spmm(
    A: ArrayLike,
    x: SparseMatrix,
    *,
    reduce: Reduction = ...,
    precision: PrecisionLike = ...,
    dtype: DTypeLike | None = ...,
) -> jax.Array: ...
def spmm(
    A: SparseMatrix | ArrayLike,
    x: SparseMatrix | ArrayLike,
    *,
    reduce: Reduction = "sum",
    precision: PrecisionLike = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Computes `A @ x`, where one of the two is a `CSR` or a `BSR`.

    Shapes and dtypes follow `jnp.matmul`: the dense operand may be a vector or have leading batch
    axes. Half-precision types accumulate in float32.

    Args:
      A: the sparse matrix; or the dense operand, for a product with the sparse one on the right.
      x: the other operand.
      reduce: how the terms of each output combine, where `A[i, j] * x[j, k]` is a term for each
        stored entry. It is "sum", or for a `CSR` also "mean", "max" or "min". An output with no
        terms is 0. If several terms tie for a maximum or a minimum, the first gets the gradient.
      precision: "highest" means full float32. A lower precision lets a GPU multiply blocks in tf32.
        None follows `jax.default_matmul_precision`, and means full float32 if that is not set.
      dtype: the floating-point type of the product, to which both operands are rounded. For mixed
        precision, pass a half type with a float32 matrix: the matrix's gradient is then summed in
        float32, and never rounded to half precision.

    Returns:
      A dense array.

    Example:
      >>> A = jsparse.CSR.from_coo([0, 1], [2, 0], [2.0, 3.0], shape=(2, 3))
      >>> print(jsparse.spmm(A, jnp.array([1.0, 10.0, 100.0])))
      [200.   3.]
      >>> A = jsparse.CSR.from_coo([0, 0], [0, 1], [1.0, 1.0], shape=(2, 2))
      >>> print(jsparse.spmm(A, jnp.array([-5.0, -7.0]), reduce="max"))
      [-5.  0.]
    """
    check_choice("spmm", "reduce", reduce, get_args(Reduction))
    sparse_first = isinstance(A, SparseMatrix)
    matrix, other = (A, x) if sparse_first else (x, A)
    if not isinstance(matrix, SparseMatrix):
        raise TypeError(
            f"spmm: one operand must be a CSR or a BSR, got {type(A).__name__} and "
            f"{type(x).__name__}. Convert it with from_scipy, from_dense or from_jax_sparse."
        )
    dense = as_array("spmm", "the other operand", other)
    _check_shapes(matrix, dense, sparse_first)
    precision = as_precision("spmm", precision)
    dtype = None if dtype is None else _as_product_dtype(dtype, matrix, dense)
    if reduce != "sum":
        by_row = matrix if sparse_first else matrix.T
        return reduced_product(by_row, dense, reduce, features_last=not sparse_first, dtype=dtype)
    stored = matrix._product_operands("spmm")
    # x @ A is (A^T x^T)^T, and reading x as features-last does both outer transposes.
    transpose = stored.transposed == sparse_first
    is_vector = dense.ndim == 1 or dense.shape[-1 if sparse_first else -2] == 1
    uses_stencils = is_vector and not (transpose or stored.gating)
    return _product(
        stored.index,
        stored.values,
        dense,
        transpose=transpose,
        stencil_runs=stored.pattern._stencil_runs if uses_stencils else None,
        features_last=not sparse_first,
        precision=precision,
        dtype=dtype,
        gated=stored.gating,
    )


def _as_product_dtype(dtype: Any, *operands: Any) -> Any:
    if any(jnp.issubdtype(operand.dtype, jnp.complexfloating) for operand in operands):
        raise TypeError("spmm: dtype is for real operands, but one is complex. Leave dtype out.")
    return as_float_dtype("spmm", dtype)


def _check_shapes(matrix: SparseMatrix, dense: jax.Array, sparse_first: bool) -> None:
    if dense.ndim == 0:
        raise ValueError("spmm: the dense operand is a scalar. To scale a matrix, use *.")
    needed = matrix.shape[1] if sparse_first else matrix.shape[0]
    axis, other_axis = (-2, -1) if sparse_first else (-1, -2)
    if dense.shape[axis if dense.ndim > 1 else 0] == needed:
        return
    shapes = (f"sparse {matrix.shape}", f"dense {dense.shape}")
    left, right = shapes if sparse_first else reversed(shapes)
    which = "last" if dense.ndim == 1 or not sparse_first else "second-to-last"
    message = f"spmm: cannot multiply {left} by {right}: the dense {which} axis must be {needed}."
    if dense.ndim > 1 and dense.shape[other_axis] == needed:
        message += " It looks transposed; try " + ("x @ A.T." if sparse_first else "A.T @ x.")
    raise ValueError(message)


# Jitted, so that an eager call is one dispatch. Patterns of one size share a compilation.
@functools.partial(
    jax.jit,
    static_argnames=("transpose", "stencil_runs", "features_last", "precision", "dtype", "gated"),
    inline=True,
)
def _product(
    index: Index,
    values: jax.Array,
    x: jax.Array,
    *,
    transpose: bool,
    stencil_runs: StencilRuns | None,
    features_last: bool,
    precision: jax.lax.Precision,
    dtype: Any,
    gated: Gating,
) -> jax.Array:
    dtype = jnp.result_type(values, x) if dtype is None else dtype
    # The primitive rounds wider values itself, so that their gradient stays wide.
    is_wider = jnp.issubdtype(values.dtype, jnp.floating) and values.itemsize > dtype.itemsize
    # A real matrix stays real beside a complex operand, which halves the arithmetic.
    values_dtype = dtype if jnp.iscomplexobj(values) else real_dtype(dtype)
    values = values.astype(accumulator_dtype(dtype) if is_wider else values_dtype)
    width_axis = -2 if features_last else -1
    y = bind_spmm(
        index,
        slot_values.as_blocks(values),
        (jnp.expand_dims(x, width_axis) if x.ndim == 1 else x).astype(dtype),
        transpose=transpose,
        x_features_last=features_last,
        y_features_last=features_last,
        precision=precision,
        stencil_runs=stencil_runs,
        gated=gated,
    )
    return jnp.squeeze(y, width_axis) if x.ndim == 1 else y
