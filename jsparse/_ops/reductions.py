"""The products whose terms are not summed: spmm's "mean", "max" and "min"."""

from typing import Any

import jax
import jax.numpy as jnp

from jsparse._common import host
from jsparse._common.dtypes import accumulator_dtype
from jsparse._formats.compressed import CSR
from jsparse._formats.matrix import SparseMatrix
from jsparse._primitives import batching
from jsparse._primitives.derivatives import with_derivatives_of
from jsparse._primitives.index import Index
from jsparse._primitives.products.bind import bind_spmm
from jsparse._primitives.reductions import segments
from jsparse._primitives.reductions.argmax import argmax_gather
from jsparse._primitives.reductions.row_max import row_max


def reduced_product(
    A: SparseMatrix, x: jax.Array, reduce: str, *, features_last: bool, dtype: Any
) -> jax.Array:
    """Reduces the rows of `A` over `x` [..., columns, width], or its transpose, or a vector."""
    op = "spmm"
    if not isinstance(A, CSR):
        raise TypeError(
            f"{op}: reduce={reduce!r} needs a CSR, got a {type(A).__name__}. Convert it with "
            "`A.to_csr()`."
        )
    stored, transposed = A._untransposed()
    if dtype is None:
        dtype = jnp.result_type(stored.values, x)
    if reduce == "mean":
        return _mean(
            stored.pattern._index(op),
            stored._checked_values(op),
            x,
            transpose=transposed,
            padded=stored.pattern._may_have_padding,
            features_last=features_last,
            dtype=dtype,
        )
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{op}: complex numbers have no {reduce}. Use reduce='sum' or 'mean'.")
    return _extreme(
        A.pattern._index(op),
        A._checked_values(op),
        x,
        smallest=reduce == "min",
        features_last=features_last,
        dtype=dtype,
    )


def _rounded(values: jax.Array, dtype: Any, wide: Any) -> jax.Array:
    """`values` rounded to `dtype` and held as `wide`. Their gradient is not rounded."""
    if jnp.promote_types(values.dtype, dtype) == dtype:
        return values.astype(dtype).astype(wide)
    return with_derivatives_of(values.astype(dtype).astype(wide), values.astype(wide))


@host.jit("transpose", "padded", "features_last", "dtype")
def _mean(
    index: Index,
    values: jax.Array,
    x: jax.Array,
    *,
    transpose: bool,
    padded: bool,
    features_last: bool,
    dtype: Any,
) -> jax.Array:
    dtype = jnp.result_type(dtype, float)
    wide = accumulator_dtype(dtype)  # the sum could overflow float16, where the mean does not
    width_axis = -2 if features_last else -1
    sums = bind_spmm(
        index,
        _rounded(values, dtype, wide)[:, None, None],
        (jnp.expand_dims(x, width_axis) if x.ndim == 1 else x).astype(dtype).astype(wide),
        transpose=transpose,
        x_features_last=features_last,
        y_features_last=features_last,
        precision=jax.lax.Precision.HIGHEST,
    )
    if padded and not transpose:  # the order by columns holds no padding
        counts = segments.sums(index, jnp.ones((index.capacity, 1), wide))
    else:
        counts = jnp.diff(index.column_indptr if transpose else index.indptr).astype(wide)
    divisors = jnp.expand_dims(jnp.where(counts == 0, 1, counts), width_axis)
    means = (sums / jnp.broadcast_to(divisors, sums.shape)).astype(dtype)
    return jnp.squeeze(means, width_axis) if x.ndim == 1 else means


@host.jit("smallest", "features_last", "dtype")
def _extreme(
    index: Index,
    values: jax.Array,
    x: jax.Array,
    *,
    smallest: bool,
    features_last: bool,
    dtype: Any,
) -> jax.Array:
    wide = accumulator_dtype(dtype)
    values, x = _rounded(values, dtype, wide), x.astype(dtype)

    def product(x: jax.Array) -> jax.Array:
        table, weights = jax.lax.stop_gradient((x, values.astype(dtype)))
        elements, argmax_slots = row_max(
            table, index.indices, index.indptr, weights, smallest=smallest
        )
        elements = with_derivatives_of(elements, argmax_gather(index, argmax_slots, x))
        return (argmax_gather(index, argmax_slots, values) * elements.astype(wide)).astype(dtype)

    if x.ndim == 1:
        return product(x[:, None])[:, 0]
    y = batching.map_batch_axes(product, [x.mT if features_last else x], [2])
    return y.mT if features_last else y
