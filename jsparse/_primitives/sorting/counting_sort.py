"""counting_sort: a stable sort of positions by small integer keys, which builds patterns."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jsparse._common import host
from jsparse._primitives import batching, dims
from jsparse._primitives.primitive import Primitive, kernel_or_portable
from jsparse._sharding.shards import ShardingRule

counting_sort_p = Primitive("counting_sort", multiple_results=True)


def counting_sort(keys: Any, groups: int) -> tuple[Any, Any]:
    """Sorts the positions of int32 `keys` by key. Keys outside [0, groups) go last.

    Returns:
      `offsets` [groups + 1] and `order`, where `order[offsets[g]:offsets[g + 1]]` are the positions
      of the key g, ascending. They are NumPy arrays if the keys are concrete.
    """
    xp, keys = host.numpy_or_jax(keys)
    if xp is np:
        return _on_host(keys, groups)
    offsets, order = counting_sort_p.apply(keys, groups=groups)
    return offsets, order


def _on_host(keys: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray]:
    """SciPy's conversion from rows to columns is a stable counting sort."""
    count, keys = len(keys), np.where((keys < 0) | (keys >= groups), groups, keys)
    if max(count, groups) < 2**15:  # NumPy sorts 16-bit keys by radix, and is quicker to start
        ends = np.cumsum(np.bincount(keys, minlength=groups + 1), dtype=np.int32)
        order = np.argsort(keys.astype(np.uint16), kind="stable")
        return np.append(np.int32(0), ends[:-1]), order.astype(np.int32)
    one_per_row = (np.ones(count, bool), keys, np.arange(count + 1))
    columns = scipy.sparse.csr_array(one_per_row, shape=(count, groups + 1)).tocsc()
    return columns.indptr[:-1].astype(np.int32), columns.indices.astype(np.int32)


def _abstract_eval(keys: Any, *, groups: int, **_: Any) -> list[Any]:
    *batch, positions = dims.dims_of(keys)
    return [
        dims.result_aval([keys], [*batch, dims.Dim(size)], keys.dtype)
        for size in (groups + 1, positions.size)
    ]


def _batch(operands: Any, mapped: Any, **params: Any) -> tuple[Any, tuple[int, int]]:
    return counting_sort_p.apply(jnp.moveaxis(operands[0], mapped[0], 0), **params), (0, 0)


def _portable_single(keys: jax.Array, *, groups: int) -> tuple[jax.Array, jax.Array]:
    keys = jnp.where((keys >= 0) & (keys < groups), keys, groups)
    counts = jnp.zeros(groups + 1, jnp.int32).at[keys].add(1)
    order = jnp.argsort(keys, stable=True, dtype=jnp.int32)
    return jnp.cumsum(counts, dtype=jnp.int32) - counts, order


def _portable(keys: jax.Array, **params: Any) -> Any:
    return batching.map_batch_axes(functools.partial(_portable_single, **params), [keys], [1])


counting_sort_p.define(
    abstract_eval=_abstract_eval,
    batch=_batch,
    sharding=lambda *_, **__: ShardingRule(["."], ["."] * 2),
    # Only the CPU has a kernel. A GPU uses XLA's sort, which is a radix sort for long lists.
    lowerings=kernel_or_portable("counting_sort", _portable),
)
