"""Counts and reductions, in which absent entries count as zeros."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import host, index_checks, scalar_checks
from jsparse._common.dtypes import accumulator_dtype
from jsparse._formats.algebra import Axis
from jsparse._formats.matrix import SparseMatrix, as_axes
from jsparse._ops.algebra import slot_maps
from jsparse._ops.algebra.convert import elements, sum_duplicates, to_csr
from jsparse._ops.spmm import spmm


def nnz(A: SparseMatrix) -> int | jax.Array:
    pattern = A._untransposed()[0].pattern
    xp, indices = host.numpy_or_jax(pattern._rows("nnz")[1])
    entries = xp.count_nonzero(indices >= 0)
    return (int(entries) if xp is np else entries) * math.prod(pattern.block_shape)


def diagonal(A: SparseMatrix, k: int) -> jax.Array:
    op = "diagonal"
    k = scalar_checks.as_size(op, "k", k, minimum=-index_checks.INT32_MAX)
    size = max(0, min(A.shape[0] + min(k, 0), A.shape[1] - max(k, 0)))
    if size == 0:
        return jnp.zeros(0, A.dtype)
    entries = elements(op, A)
    xp, rows, cols = host.numpy_or_jax(entries.rows, entries.cols)
    targets = xp.where(cols - rows == k, xp.minimum(rows, cols), -1)
    return host.to_device(slot_maps.sum_into(entries.values, targets, size))


def mean(A: SparseMatrix, axis: Axis) -> jax.Array:
    axes, dtype = as_axes("mean", axis), jnp.result_type(A.dtype, float)
    total = A.astype(accumulator_dtype(dtype)).sum(axes)  # the sum could overflow float16
    return (total / float(math.prod(A.shape[own] for own in axes))).astype(dtype)


def extreme(op: str, A: SparseMatrix, axis: Axis) -> jax.Array:
    axes = as_axes(op, axis)
    if any(A.shape[own] == 0 for own in axes):
        raise ValueError(f"{op}: a matrix of shape {A.shape} has no elements along the axis.")
    if jnp.issubdtype(A.dtype, jnp.complexfloating):
        raise TypeError(f"{op}: complex numbers have no {op}. Use abs(A) or A.real.")
    by_row = sum_duplicates(to_csr(A if 1 in axes else A.T, op), op)
    by_row = by_row.astype(jnp.int32) if A.dtype == bool else by_row
    stored = spmm(by_row, jnp.ones(by_row.shape[1], by_row.dtype), reduce=op)  # type: ignore[call-overload]
    is_full = jnp.diff(host.unfoldable(by_row.pattern._index(op).indptr)) == by_row.shape[1]
    beats_zero = ~(stored <= 0 if op == "max" else stored >= 0)
    result = jnp.where(is_full | beats_zero, stored, 0).astype(A.dtype)
    return getattr(result, op)() if len(axes) == 2 else result
