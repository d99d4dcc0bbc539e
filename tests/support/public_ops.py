"""A typical use of every public op that can run inside `jit`, for a batch of any size."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jsparse
from jsparse import BSR, CSR, Pattern, RowSparse, init, layouts, optim, pruning

SIDE, BLOCK, ROWS, DIM, LENGTH = 1024, 32, 100_000, 64, 20


class Use(NamedTuple):
    """A function of arrays.

    Attributes:
      kernels: the native ops that it and its gradient call on CUDA.
      working_bytes: the temporaries that its documented method needs, beyond its operands' size.
    """

    function: Any
    arguments: tuple
    kernels: str = ""
    working_bytes: int = 0


def floats(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def ints(*shape):
    return floats(*shape, dtype="int32")


@functools.cache
def pattern(block=1):
    mask = layouts.random((SIDE // block,) * 2, 0.1 if block > 1 else 0.02, seed=0)
    return Pattern.from_mask(mask, (block, block))


def values(block=1, dtype="float32"):
    return floats(pattern(block).capacity, *(block,) * 2 * (block > 1), dtype=dtype)


def matrix(own):
    return CSR(own, pattern()) if own.ndim == 1 else BSR(own, pattern(BLOCK))


def train(batch):
    """Its cores, and ids."""
    table = jax.eval_shape(
        lambda: jsparse.TTEmbedding.create(jax.random.key(0), 11_000_000, DIM, 32)
    )
    return table, ints(batch, LENGTH)


def rows_of(batch, arrays):
    """The bytes of some arrays with a row for each id."""
    return arrays * batch * LENGTH * DIM * 4


def _products(n):
    csr, bsr, x, y = values(), values(BLOCK), floats(SIDE, n), floats(n, SIDE)
    half = values(BLOCK, "bfloat16"), floats(n, SIDE, dtype="bfloat16")
    both, dynamic = "marked_spmm marked_sddmm", pattern().dynamic()
    complex_csr, complex_bsr = values(1, "complex64"), values(BLOCK, "complex64")
    complex_x, complex_y = (floats(*dense.shape, dtype="complex64") for dense in (x, y))

    def reduced(reduce):
        return lambda v, x: jsparse.spmm(matrix(v), x, reduce=reduce)

    def sampled(block):
        return lambda a, b: jsparse.sddmm(a, b, pattern(block)).values

    def promoted(v, x):
        with jax.numpy_dtype_promotion("standard"):
            return matrix(v) @ x

    def gated(v, gates, y):
        return y @ jsparse.gate(matrix(v), gates)

    return {
        "spmm": Use(lambda v, x: matrix(v) @ x, (csr, x), both),
        "spmm/right": Use(lambda v, y: y @ matrix(v), (csr, y), both),
        "spmm/vector": Use(lambda v, x: matrix(v) @ x, (csr, floats(SIDE)), both),
        "spmm/dynamic": Use(lambda v, p, x: CSR(v, p) @ x, (csr, dynamic, x), "spmm sddmm"),
        "spmm/blocks": Use(lambda v, y: y @ matrix(v), half, "marked_spmm sddmm"),
        "spmm/complex": Use(lambda v, x: matrix(v) @ x, (complex_csr, complex_x), both),
        "spmm/complex_blocks": Use(
            lambda v, y: y @ matrix(v), (complex_bsr, complex_y), "marked_spmm sddmm"
        ),
        "spmm/complex_operand": Use(promoted, (csr, complex_x), both),
        "spmm/mean": Use(reduced("mean"), (csr, x), both),
        "spmm/max": Use(reduced("max"), (csr, x), "row_max argmax_scatter_add"),
        "sddmm": Use(sampled(1), (x, y), both),
        "sddmm/blocks": Use(sampled(BLOCK), (x, y), "sddmm marked_spmm"),
        "sddmm/complex": Use(sampled(1), (complex_x, complex_y), both),
        "gate": Use(gated, (bsr, floats(bsr.shape[0]), y), "spmm sddmm"),
    }


def _on_patterns(n):
    csr, bsr, vector, edges = values(), values(BLOCK), floats(SIDE), ints(16 * n)
    both, shape = "marked_spmm marked_sddmm", (SIDE, SIDE)
    qkv = [floats(n // 128, SIDE, 4, 64, dtype="bfloat16")] * 3
    projection = jsparse.SparseProjection.from_stride(SIDE, 3)

    def of_matrix(function):
        return lambda v: jax.tree.leaves(function(matrix(v)))

    def attend(q, k, v):
        return jsparse.attention(q, k, v, pattern(BLOCK), is_causal=True)

    def attend_with_options(q, k, v, bias, ids):
        options = {"alibi_slopes": bias[0, : q.shape[2]], "bias": bias, "segment_ids": ids}
        options |= {"dropout_rate": 0.1, "dropout_key": jax.random.key(0), "logits_soft_cap": 9.0}
        return jsparse.attention(q, k, v, is_causal=True, local_window_size=99, **options)

    def decode(q, k, v, offset):
        return jsparse.attention(q[:, :1], k, v, is_causal=True, q_offset=offset)

    def from_edges(rows, cols, data, x):
        return CSR.from_coo(rows, cols, data, shape) @ x

    def project(x):
        return projection.scatter_mul(projection.scatter_add(x, y := projection.gather(x)), y)

    return {
        "attention": Use(attend, qkv, "attention attention_gradient"),
        "attention/options": Use(
            attend_with_options,
            (*qkv, floats(qkv[0].shape[1], qkv[0].shape[1]), ints(*qkv[0].shape[:2])),
            "attention_v2 attention_gradient_v2",
        ),
        "attention/decoding": Use(
            decode, (*qkv, ints(qkv[0].shape[0])), "attention_v2 attention_gradient_v2"
        ),
        "ragged_dot": Use(
            jsparse.ragged_dot,
            (floats(n, 64), floats(8, 64, 128), ints(8)),
            "ragged_dot ragged_outer",
        ),
        "softmax": Use(of_matrix(jsparse.softmax), (csr,), f"row_max {both}"),
        "outer_sum": Use(
            lambda a, b: jsparse.outer_sum(a, b, pattern()).values, (vector,) * 2, both
        ),
        "l2_normalize": Use(of_matrix(jsparse.l2_normalize), (bsr,), both),
        "CSR": Use(from_edges, (edges, edges, floats(16 * n), floats(SIDE, 64)), "spmm sddmm"),
        "BSR": Use(of_matrix(lambda A: (A.sum(0), A.to_dense(), A.T.values)), (bsr,), both),
        "sort_edges": Use(
            lambda i, j, data: jsparse.sort_edges(i, j, data, shape),
            (edges, edges, floats(16 * n, 8)),
        ),
        "concatenate": Use(of_matrix(lambda A: jsparse.concatenate([A, A], 1)), (csr,)),
        "split_matrix": Use(of_matrix(lambda A: jsparse.split_matrix(A, 2, 1)), (csr,)),
        "partition_rows": Use(of_matrix(lambda A: jsparse.partition_rows(A, 4)[0].values), (csr,)),
        "values_at": Use(lambda dense: jsparse.values_at(dense, pattern()), (floats(*shape),)),
        "SparseProjection": Use(project, (floats(n, SIDE),), "marked_spmm"),
    }


def _algebra(n):
    csr, dynamic, summing = values(), pattern().dynamic(), "spmm"

    def of_matrix(function):
        return lambda v: function(matrix(v)).values

    return {
        "add": Use(of_matrix(lambda A: jsparse.add(A, A.T)), (csr,), summing, 40 * csr.size),
        "aggregate": Use(
            lambda m, p: jsparse.aggregate(m, p), (floats(csr.size, 64), dynamic), summing
        ),
        "block_diag": Use(of_matrix(lambda A: jsparse.block_diag([A, A])), (csr,)),
        "diags": Use(lambda d: jsparse.diags([d, d[1:]], [0, 1]).values, (floats(n),)),
        "kron": Use(of_matrix(lambda A: jsparse.kron(jsparse.eye(2), A)), (csr,)),
        "spgemm": Use(of_matrix(lambda A: A @ A.T), (csr,), "spgemm"),
        "take": Use(
            of_matrix(lambda A: jsparse.take(A, np.arange(SIDE) // 2)),
            (csr,),
            "bag_sum spmm",
            100 * csr.size,
        ),
        "tril": Use(of_matrix(jsparse.tril), (csr,)),
        "triu": Use(lambda v: jsparse.triu(matrix(v)).values, (values(BLOCK),)),
    }


def _tables(n):
    table, ids, flat = floats(ROWS, DIM), ints(n, LENGTH), ints(n * LENGTH)

    # An id's partial products take 11 times its row, and a chunk holds up to 256 MB of them.
    train_bytes = 2 * min(rows_of(n, 11), 256 << 20) + rows_of(n, 3)

    def look_up(mode):
        return functools.partial(jsparse.embedding_bag, mode=mode)

    def ragged(table, ids, offsets, weights):
        return jsparse.embedding_bag(table, ids, offsets, weights=weights)

    def cached(table, ids):
        return jsparse.embedding_bag(table.with_cache(64).count(ids).refresh()[0], ids)

    return {
        "embedding_bag": Use(look_up("sum"), (table, ids), "bag_sum spmm"),
        "embedding_bag/mean": Use(look_up("mean"), (table, ids), "bag_sum spmm"),
        "embedding_bag/max": Use(look_up("max"), (table, ids), "row_max spmm", rows_of(n, 1)),
        "embedding_bag/offsets": Use(
            ragged,
            (table, flat, ints(n + 1), floats(n * LENGTH)),
            "bag_sum clean_offsets spmm sddmm",
        ),
        "embedding_bag/sparse": Use(
            lambda v, ids: jsparse.embedding_bag(matrix(v), ids),
            (values(BLOCK), ids),
            "bag_sum spmm",
        ),
        "embedding_bag/train": Use(look_up("sum"), train(n), "bag_sum spmm sddmm", train_bytes),
        "TTEmbedding": Use(
            cached, train(n // 8), "bag_sum spmm sddmm", rows_of(n // 8, 2 * 11 + 3)
        ),
        "gather_rows": Use(jsparse.gather_rows, (table, ids), "bag_sum spmm"),
        "RowSparse": Use(
            lambda ids, dy: RowSparse(ids, dy).to_dense(ROWS), (ids, floats(n, DIM)), "spmm bag_sum"
        ),
    }


def _optimizers(n):
    arguments = floats(ROWS, DIM), ints(n, LENGTH), floats(n, DIM)

    def step(opt):
        def function(table, ids, dy):
            return opt.step(table, RowSparse(ids, dy), opt.init(table))[0]

        return Use(function, arguments, "update_rows bag_sum spmm")

    def single_update(table, ids, dy):
        return optim.adagrad_update(table, table**2, RowSparse(ids, dy), 0.1).param

    def clipped(ids, dy):
        return optim.clip_by_global_norm(RowSparse(ids, dy), 1.0).values

    return {
        "adagrad": step(optim.adagrad(0.1, row_wise=True)),
        "adam": step(optim.adam(0.1)),
        "sgd": step(optim.sgd(0.1, momentum=0.9)),
        "adagrad_update": Use(single_update, arguments, "bag_sum spmm", rows_of(n, 2)),
        "global_norm": Use(
            lambda ids, dy: optim.global_norm(RowSparse(ids, dy)),
            arguments[1:],
            "bag_sum spmm",
            rows_of(n, 2),
        ),
        "clip_by_global_norm": Use(clipped, arguments[1:], "bag_sum spmm", rows_of(n, 2)),
    }


def _pruning(n):
    bsr, x, key = values(BLOCK), floats(n, SIDE), floats(2, dtype="uint32")
    dynamic, slots, grid = pattern(BLOCK).dynamic(), bsr.shape[0], (SIDE // BLOCK,) * 2

    def of_matrix(function, *more):
        return Use(lambda v: jax.tree.leaves(function(matrix(v), *more)), (bsr,))

    def rewired(function, *more):
        return Use(lambda v, p, *xs: function(BSR(v, p), 8, *xs), (bsr, dynamic, *more))

    def compacted(v):
        return pruning.compact(matrix(v), np.arange(slots) % 2)[0].values

    def moved_state(v, source):
        return pruning.remap_state({"w": v}, {"w": source}, {"w": v})

    return {
        "block_norms": of_matrix(pruning.block_norms),
        "gates_by_magnitude": of_matrix(pruning.gates_by_magnitude, 0.5),
        "gates_by_threshold": of_matrix(pruning.gates_by_threshold, 0.5),
        "group_lasso": of_matrix(pruning.group_lasso, 0.1),
        "compact": Use(compacted, (bsr,)),
        "dense_gradient": Use(pruning.dense_gradient, (x, x)),
        "prune_and_grow": rewired(pruning.prune_and_grow, floats(*grid)),
        "rigl": rewired(pruning.rigl, x, x),
        "remap": Use(pruning.remap, (bsr, ints(slots))),
        "remap_state": Use(moved_state, (bsr, ints(slots))),
        "variance_scaling": Use(lambda key: init.variance_scaling(key, pattern(BLOCK)), (key,)),
        "identity": Use(lambda scale: init.identity(pattern(BLOCK), scale=scale), (floats(),)),
    }


@functools.cache
def uses(batch):
    """By the op's public name, after which a slash may name a variant."""
    groups = (_products, _on_patterns, _algebra, _tables, _optimizers, _pruning)
    return {name: use for group in groups for name, use in group(batch).items()}


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.inexact)


def with_gradient(function):
    """Also returns the gradient of every floating-point leaf, for a loss that is not linear."""

    def both(*arguments):
        leaves, structure = jax.tree.flatten(arguments)
        trained = {i: leaf for i, leaf in enumerate(leaves) if is_float(leaf)}

        def loss(trained):
            own = structure.unflatten(trained.get(i, leaf) for i, leaf in enumerate(leaves))
            results = jax.tree.leaves(function(*own))
            return sum((jnp.sin(y).real.sum(dtype="float32") for y in results if is_float(y)), 0.0)

        return function(*arguments), jax.grad(loss)(trained)

    return both
