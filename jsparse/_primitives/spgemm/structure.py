"""Finds the pattern of a product of two sparse matrices."""

import concurrent.futures
import functools
import itertools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jsparse._common import host
from jsparse._primitives import batching, dims
from jsparse._primitives.index import Index
from jsparse._primitives.primitive import Primitive, kernel_or_portable
from jsparse._primitives.sorting.counting_sort import counting_sort
from jsparse._primitives.spgemm.terms import Rows, Terms, fold_terms
from jsparse._sharding.shards import ShardingRule

structure_p = Primitive("spgemm_structure", multiple_results=True)
_ENTRIES_PER_THREAD, _MOST_THREADS = 100_000, 8


def on_host(left: Any, right: Any) -> scipy.sparse.csr_array:
    """From boolean SciPy arrays, whose terms cannot cancel. The result's rows are sorted."""
    left, right = left.tocsr(), right.tocsr()

    def multiply(rows: Any) -> scipy.sparse.csr_array:
        product = rows @ right
        product.sort_indices()
        return product

    threads = min(left.nnz // _ENTRIES_PER_THREAD, os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2:
        return multiply(left)
    cuts = [
        0,
        *np.searchsorted(left.indptr, np.arange(1, threads) * left.nnz // threads),
        left.shape[0],
    ]
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:  # SciPy releases the lock
        parts = pool.map(multiply, (left[start:stop] for start, stop in itertools.pairwise(cuts)))
        return scipy.sparse.vstack(list(parts), format="csr")


def as_mask(indptr: np.ndarray, indices: np.ndarray, grid: Any) -> scipy.sparse.csr_array:
    """The pattern's padding must come last."""
    count = indptr[-1]
    return scipy.sparse.csr_array((np.ones(count, bool), indices[:count], indptr), shape=grid)


def traced(
    left: Index, right: Index, *, transposed: tuple[bool, bool], capacity: int
) -> list[jax.Array]:
    """Returns `indptr` and `indices` for the first `capacity` entries, and how many there are."""
    rows = *left.walked(transposed[0])[:2], *right.walked(transposed[1])[:2]
    cols = right.rows if transposed[1] else right.columns
    return structure_p.apply(*host.unfoldable(rows), cols=cols, capacity=capacity)


def _abstract_eval(*avals: Any, capacity: int, **_: Any) -> list[Any]:
    *batch, offsets = dims.dims_of(avals[0])
    cores: Any = [dims.Dim(offsets.size)], [dims.Dim(capacity)], []
    return [dims.result_aval(avals, [*batch, *core], jnp.dtype("int32")) for core in cores]


def _batch(operands: Any, mapped: Any, **params: Any) -> tuple[Any, tuple[int, ...]]:
    return structure_p.apply(*batching.map_all(operands, mapped), **params), (0, 0, 0)


def _portable_single(*arrays: jax.Array, cols: int, capacity: int) -> tuple[jax.Array, ...]:
    """Terms come row by row, so only the last row of a chunk can get more entries from the next.

    That row stays pending, and the others are sorted and written out.
    """
    left = Rows(arrays[0], arrays[1], len(arrays[2]) - 1)
    right = Rows(arrays[2], arrays[3], cols)
    rows = len(left.indptr) - 1
    longest_row = max(1, min(cols, len(right.indices)))
    chunk = max(len(left.indices), min(capacity, 2**22), rows + cols, 1024)

    def write_finished(carry: Any, terms: Terms) -> Any:
        pending, written, count = carry
        own_rows, own_cols = jnp.concatenate([pending, jnp.stack(terms[:2])], axis=1)
        _, by_column = counting_sort(own_cols, cols)
        order = by_column[counting_sort(own_rows[by_column], rows)[1]]
        places = jnp.stack([own_rows[order], own_cols[order]])
        is_new = jnp.pad((places[:, 1:] != places[:, :-1]).any(0), (1, 0), constant_values=True)
        is_new &= places[0] >= 0
        is_pending = places[0] == places[0].max()
        pending = _appended(jnp.full_like(pending, -1), 0, places, is_new & is_pending)[0]
        return pending, *_appended(written, count, places, is_new & ~is_pending)

    empty = (jnp.full((2, size + 1), -1, jnp.int32) for size in (longest_row, capacity))
    carry = fold_terms(write_finished, (*empty, jnp.int32(0)), left, right, chunk)
    pending, written, count = carry
    written, count = _appended(written, count, pending, pending[0] >= 0)
    return counting_sort(written[0, :-1], rows)[0], written[1, :-1], count


def _appended(array: jax.Array, count: Any, places: jax.Array, chosen: jax.Array) -> Any:
    """Writes the chosen places from column `count` on. The last column takes what has no room."""
    ends = count + jnp.cumsum(chosen, dtype=jnp.int32)
    spare = array.shape[1] - 1
    targets = jnp.where(chosen, jnp.clip(ends - 1, 0, spare), spare)
    array = array.at[:, targets].set(places).at[:, spare].set(-1)
    return array, jnp.where(ends[-1] < count, np.iinfo(np.int32).max, ends[-1])


def _portable(*arrays: jax.Array, **params: Any) -> Any:
    return batching.map_batch_axes(functools.partial(_portable_single, **params), arrays, [1] * 4)


def _native(kernel: Any, ctx: Any, *operands: Any, cols: int, **_: Any) -> Any:
    return kernel.emit(ctx, operands, ctx.avals_in, cols=np.int64(cols))


structure_p.define(
    abstract_eval=_abstract_eval,
    batch=_batch,
    sharding=lambda *_, **__: ShardingRule(["."] * 4, [".", ".", ""]),
    # Only the CPU has a kernel. A GPU sorts the terms with XLA's sort.
    lowerings=kernel_or_portable("spgemm_structure", _portable, _native),
)
