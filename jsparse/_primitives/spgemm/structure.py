"""Finds the pattern of a product of two sparse matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jsparse._common import host
from jsparse._primitives.index import Index
from jsparse._primitives.sorting.counting_sort import counting_sort
from jsparse._primitives.spgemm.terms import Terms, fold_terms, walked
from jsparse._sharding.explicit import automatic


def on_host(left: scipy.sparse.sparray, right: scipy.sparse.sparray) -> scipy.sparse.csr_array:
    """From boolean arrays, whose terms cannot cancel. The result's rows are sorted."""
    product = (left.tocsr() @ right.tocsr()).tocsr()
    product.sort_indices()
    return product


def as_mask(indptr: np.ndarray, indices: np.ndarray, grid: Any) -> scipy.sparse.csr_array:
    """The pattern's padding must come last."""
    count = indptr[-1]
    return scipy.sparse.csr_array((np.ones(count, bool), indices[:count], indptr), shape=grid)


@host.jit("transposed", "capacity")
@automatic
def traced(
    left: Index, right: Index, *, transposed: tuple[bool, bool], capacity: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns `indptr` and `indices` for the first `capacity` entries, and how many there are.

    Terms come row by row, so only the last row of a chunk can get more entries from the next one.
    That row stays pending, and the others are sorted and written out.
    """
    first, second = walked(left, transposed[0]), walked(right, transposed[1])
    rows, cols = first[0].rows, second[0].columns
    longest_row = max(1, min(cols, right.capacity))
    chunk = max(left.capacity, min(capacity, 2**22), rows + cols, 1024)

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
    carry = fold_terms(write_finished, (*empty, jnp.int32(0)), first, second, chunk)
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
