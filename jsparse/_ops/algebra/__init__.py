"""Sparse algebra. This module gives the matrices the ops behind their operators and methods."""

import types
from typing import Any

from jsparse._formats.matrix import SparseMatrix
from jsparse._ops.algebra import convert, elementwise, indexing, statistics, sums
from jsparse._ops.algebra.products import spgemm
from jsparse._ops.spmm import spmm


def _matmul(left: Any, right: Any) -> Any:
    both = isinstance(left, SparseMatrix) and isinstance(right, SparseMatrix)
    return (spgemm if both else spmm)(left, right)


SparseMatrix._ops = types.SimpleNamespace(
    matmul=_matmul,
    plus=sums.plus,
    times=elementwise.times,
    power=elementwise.power,
    map_entries=elementwise.map_entries,
    index=indexing.index,
    nnz=statistics.nnz,
    diagonal=statistics.diagonal,
    mean=statistics.mean,
    extreme=statistics.extreme,
    sum_duplicates=convert.sum_duplicates,
    filter_entries=convert.filter_entries,
    eliminate_zeros=convert.eliminate_zeros,
    to_csr=convert.to_csr,
    to_bsr=convert.to_bsr,
    to_jax_sparse=convert.to_jax_sparse,
)
