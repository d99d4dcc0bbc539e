"""Fast, differentiable sparse matrices for JAX."""

from jsparse import cache, init, layouts, optim, pruning
from jsparse._formats.compressed import BSR, CSR
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import Pattern
from jsparse._formats.row_sparse import RowSparse
from jsparse._formats.tensor_train import TTEmbedding
from jsparse._formats.trees import merge, split
from jsparse._interop import disabled_export_checks, products_saveable
from jsparse._native.backends import backend
from jsparse._ops.algebra.aggregate import aggregate
from jsparse._ops.algebra.constructors import block_diag, diags, eye, kron, tril, triu
from jsparse._ops.algebra.indexing import take
from jsparse._ops.algebra.products import spgemm
from jsparse._ops.algebra.sums import add
from jsparse._ops.assemble import concatenate, split_matrix, values_at
from jsparse._ops.attention import attention
from jsparse._ops.edges import outer_sum, sort_edges
from jsparse._ops.embeddings import embedding_bag, gather_rows
from jsparse._ops.hashing import hash_ids
from jsparse._ops.partition import partition_rows
from jsparse._ops.projection import SparseProjection
from jsparse._ops.ragged import ragged_dot
from jsparse._ops.sddmm import sddmm
from jsparse._ops.softmax import softmax
from jsparse._ops.spmm import spmm
from jsparse._ops.weights import gate, l2_normalize
from jsparse._spy import spy

__version__ = "0.1.0"

__all__ = [
    "BSR",
    "CSR",
    "Pattern",
    "RowSparse",
    "SparseMatrix",
    "SparseProjection",
    "TTEmbedding",
    "add",
    "aggregate",
    "attention",
    "backend",
    "block_diag",
    "cache",
    "concatenate",
    "diags",
    "disabled_export_checks",
    "embedding_bag",
    "eye",
    "gate",
    "gather_rows",
    "hash_ids",
    "init",
    "kron",
    "l2_normalize",
    "layouts",
    "merge",
    "optim",
    "outer_sum",
    "partition_rows",
    "products_saveable",
    "pruning",
    "ragged_dot",
    "sddmm",
    "softmax",
    "sort_edges",
    "spgemm",
    "split",
    "split_matrix",
    "spmm",
    "spy",
    "take",
    "tril",
    "triu",
    "values_at",
]
