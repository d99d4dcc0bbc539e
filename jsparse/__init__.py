"""Fast, differentiable sparse matrices for JAX."""

from jsparse import optim
from jsparse._formats.compressed import BSR, CSR
from jsparse._formats.pattern import Pattern
from jsparse._formats.row_sparse import RowSparse
from jsparse._formats.trees import merge, split
from jsparse._native.backends import backend
from jsparse._ops.embeddings import embedding_bag, gather_rows
from jsparse._ops.sddmm import sddmm
from jsparse._ops.spmm import spmm

__version__ = "0.1.0"

__all__ = [
    "BSR",
    "CSR",
    "Pattern",
    "RowSparse",
    "backend",
    "embedding_bag",
    "gather_rows",
    "merge",
    "optim",
    "sddmm",
    "split",
    "spmm",
]
