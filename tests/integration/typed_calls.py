"""A user's calls, which test_typing.py gives to mypy. It is never run.

mypy must reject each line that has an ignore, for that reason, and accept every other line.
"""

from collections.abc import Sequence
from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jsparse
import jsparse.nnx
from jsparse import BSR, CSR, Pattern, RowSparse, init, layouts, optim, pruning
from jsparse.cache import ArrayStore, EmbeddingCache


def right(A: CSR, W: BSR, x: jax.Array, ids: Sequence[int], gradient: RowSparse) -> None:
    assert_type(A @ x, jax.Array)
    assert_type(x @ W.T, jax.Array)
    assert_type(np.ones(3) @ A, jax.Array)
    assert_type(-2 * A + A / np.float32(2), CSR)
    assert_type(jsparse.spmm(A, [1.0, 2.0], reduce="max", precision="highest"), jax.Array)
    assert_type(jsparse.spmm(x, W, dtype=jnp.bfloat16), jax.Array)
    assert_type(jsparse.softmax(W, scale=x), BSR)
    assert_type(jsparse.split_matrix(A, 2), list[CSR])
    assert_type(CSR.from_coo(ids, range(3), np.ones(3), x.shape).dynamic(8), CSR)
    assert_type(Pattern.from_mask([[1, 0], [1, 1]], (np.int64(8), 8)), Pattern)
    assert_type(layouts.random((4, 4), np.float32(0.5), seed=np.int64(0)), np.ndarray)
    layouts.causal((4, 4), sparse=True).toarray()
    assert_type(pruning.rigl(W, jnp.int32(1), x, x)[0], BSR)
    assert_type(optim.adagrad_update(x, x, gradient, 0.1).update, RowSparse)
    assert_type(optim.adagrad_update(x, x, x, 0.1).update, jax.Array)
    optim.adagrad(lambda step: 0.1 / (1 + step), state_dtype=jnp.bfloat16)
    jsparse.embedding_bag(A, ids, [0, 2, 3], weights=np.ones(3), mode="mean")
    jsparse.attention(x, x, x, [W.pattern, W.pattern], is_causal=True)
    assert_type(jsparse.attention(x, x, x, local_window_size=(9, 0), segment_ids=(x, x)), jax.Array)
    assert_type(jsparse.attention(x, x, x, bias=W, return_residual=True)[1], jax.Array)
    jsparse.ragged_dot(x, x, [1, 2], "highest", jnp.float32, group_offset=0)
    jsparse.nnx.attention_fn(is_causal=True, q_offset=x)
    EmbeddingCache(ArrayStore("table.npy"), np.int64(5), policy="lfu_pin").lookup(ids)
    jsparse.nnx.EmbeddingBag(10, 4, rngs=nnx.Rngs(0))


def either_format(matrix: jsparse.SparseMatrix, x: jax.Array) -> None:
    assert_type(matrix.T @ x, jax.Array)
    matrix.to_scipy()
    either_format(jsparse.sddmm(x, x, matrix.pattern), x)


def wrong(A: CSR, x: jax.Array, gradient: RowSparse) -> None:
    jsparse.spmm(x, x)  # type: ignore[call-overload]
    jsparse.spmm(A, x, reduce="avg")  # type: ignore[call-overload]
    jsparse.sddmm(x, x, A)  # type: ignore[arg-type]
    jsparse.sddmm(A, x, A.pattern)  # type: ignore[arg-type]
    jsparse.softmax(x)  # type: ignore[type-var]
    CSR(A.pattern, x)  # type: ignore[arg-type]
    CSR.from_dense("matrix.npy")  # type: ignore[arg-type]
    A.with_values(gradient)  # type: ignore[arg-type]
    _ = A + 1  # type: ignore[operator]
    optim.adam("1e-3")  # type: ignore[arg-type]
    layouts.random((4, 4), 0.5, seed=0.5)  # type: ignore[call-overload]
    pruning.block_norms(A, norm="l3")  # type: ignore[arg-type]
    init.variance_scaling(0, A.pattern)  # type: ignore[arg-type]
    jsparse.embedding_bag(x, [0], mode="avg")  # type: ignore[arg-type]
    jsparse.TTEmbedding.create(x, 1e6, 8, 4)  # type: ignore[arg-type]
    EmbeddingCache(ArrayStore("table.npy"), 5, policy="fifo")  # type: ignore[arg-type]
    jsparse.nnx.EmbeddingBag(10, 4, rngs=0)  # type: ignore[arg-type]
