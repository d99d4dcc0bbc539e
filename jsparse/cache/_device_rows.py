"""The cached rows and their pending deltas, on the device.

Lists whose length depends on the data are padded to a power of 2, so few programs are compiled.
In a list of slots, -1 means none.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._primitives import bags
from jsparse._primitives.products import accumulator_dtype
from jsparse.cache._batch import Batch

_SHORTEST_LIST = 256
# XLA's CPU client uses a NumPy array in place if it is aligned to this many bytes.
_ALIGNMENT = 64


class DeviceRows:
    """A slot's value is its row as the store has it, plus its pending delta.

    Kept apart, the two are added just as the store adds them, so rounding never drives the cache
    and the store apart. The deltas of a half-precision table are float32.
    """

    def __init__(self, capacity: int, dim: int, dtype: np.dtype, device: jax.Device) -> None:
        self._device, shape = device, (max(capacity, 1), dim)
        self._stored = jnp.zeros(shape, dtype, device=device)
        self._pending = jnp.zeros(shape, accumulator_dtype(dtype), device=device)

    def write(self, slots: np.ndarray, rows: np.ndarray) -> jax.Array:
        """Puts in rows from the store, and returns them as they are on the device."""
        placed = jax.device_put(_padded(rows, self._stored.dtype, 0), self._device)
        self._stored = _write(self._stored, _indices(slots), placed)
        return placed

    def read(self, batch: Batch, slots: np.ndarray, has_pending: bool) -> jax.Array:
        """The rows of a batch whose distinct ids are in `slots`."""
        if not has_pending:
            return _take(self._stored, batch.spread(slots))
        rows = _values(self._stored, self._pending, _indices(slots), None, None)
        return _take(rows, batch.spread(np.arange(len(slots))))

    def read_with(
        self, batch: Batch, slots: np.ndarray, others: jax.Array, places: np.ndarray
    ) -> jax.Array:
        """Like `read`, but an id with no slot gets the row of `others` that `places` names."""
        rows = _values(self._stored, self._pending, _indices(slots), others, _indices(places))
        return _take(rows, batch.spread(np.arange(len(slots))))

    def sum_by_id(self, batch: Batch, deltas: Any) -> jax.Array:
        order = np.full(deltas.size // deltas.shape[-1], -1, np.int32)
        order[: len(batch.order)] = batch.order
        ends = _padded(batch.starts[1:], np.int32, batch.starts[-1])
        deltas = jax.device_put(deltas, self._device)
        # Waited for, because `deltas` may share the caller's memory.
        return _sum(deltas, order, ends, self._pending.dtype).block_until_ready()

    def add_to_stored(self, slots: np.ndarray, sums: jax.Array) -> np.ndarray:
        """A faster `settle` of all the slots, for when they have nothing pending."""
        self._stored = _add(self._stored, _indices(slots), sums)
        return np.asarray(sums)[: len(slots)]

    def settle(self, slots: np.ndarray, due: np.ndarray, sums: Any = None) -> np.ndarray:
        """Adds `sums` to the pending deltas. Moves those `due` to the rows, and returns them."""
        self._stored, self._pending, totals = _settle(
            self._stored, self._pending, _indices(slots), _padded(due, bool, False), sums
        )
        places = np.flatnonzero(due)
        if len(places) == 0:
            return np.empty((0, totals.shape[1]), totals.dtype)
        if len(places) < len(slots):
            totals = _take(totals, _indices(places))
        return np.asarray(totals)[: len(places)]


def _padded(array: np.ndarray, dtype: Any, fill: Any) -> np.ndarray:
    shape = (1 << (max(len(array), _SHORTEST_LIST) - 1).bit_length(), *array.shape[1:])
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    result = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
    result[: len(array)], result[len(array) :] = array, fill
    return result


def _indices(array: np.ndarray) -> np.ndarray:
    return _padded(array, np.int32, -1)


def _set(table: jax.Array, slots: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[slots].set(rows, mode="drop", wrap_negative_indices=False)


_write = jax.jit(_set, donate_argnums=0)


@functools.partial(jax.jit, donate_argnums=0)
def _add(table: jax.Array, slots: jax.Array, deltas: jax.Array) -> jax.Array:
    if table.dtype == deltas.dtype:
        return table.at[slots].add(deltas, mode="drop", wrap_negative_indices=False)
    rows = bags.take(table, slots).astype(deltas.dtype) + deltas
    return _set(table, slots, rows.astype(table.dtype))


@jax.jit
def _take(table: jax.Array, slots: jax.Array) -> jax.Array:
    flat = slots.ravel() if slots.size else jnp.full(1, -1, jnp.int32)
    return bags.take(table, flat)[: slots.size].reshape(*slots.shape, table.shape[1])


@jax.jit
def _values(
    stored: jax.Array, pending: jax.Array, slots: jax.Array, others: Any, places: Any
) -> jax.Array:
    rows = bags.take(stored, slots).astype(pending.dtype) + bags.take(pending, slots)
    rows = rows.astype(stored.dtype)
    return rows if others is None else jnp.where(slots[:, None] < 0, _take(others, places), rows)


@functools.partial(jax.jit, static_argnames="dtype")
def _sum(deltas: jax.Array, order: jax.Array, ends: jax.Array, dtype: np.dtype) -> jax.Array:
    deltas = deltas.reshape(len(order), -1).astype(dtype)
    return bags.pool(deltas, order, jnp.pad(ends, (1, 0)))


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _settle(
    stored: jax.Array, pending: jax.Array, slots: jax.Array, due: jax.Array, sums: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    totals = bags.take(pending, slots) if sums is None else bags.take(pending, slots) + sums
    pending = _set(pending, slots, jnp.where(due[:, None], 0, totals))
    return _add(stored, jnp.where(due, slots, -1), totals), pending, totals
