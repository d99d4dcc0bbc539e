"""What a cache needs of the place where its table lives."""

import abc
from typing import Any

import numpy as np

from jsparse import _checks

# The version of a row that the caller does not hold.
ABSENT = -1
# One request carries at most this many numbers, so that it does not hold a server up for long.
_ELEMENTS_AT_ONCE = 2**22


class StoreError(ConnectionError):
    """The store could not be reached, or could not do what was asked."""


class Store(abc.ABC):
    """A table whose rows have versions. Subclass it to keep a table somewhere new.

    A row's version counts the updates that it has had. `pull` and `push` are for the cache: their
    ids are int64, distinct and in range, and they may be called from any thread.

    Attributes:
      shape: (rows, dim).
      dtype: that of the rows.
      writable: whether `push` works.
    """

    shape: tuple[int, int]
    dtype: np.dtype
    writable: bool = True

    def read(self, ids: Any) -> np.ndarray:
        """A copy of the stored rows, [*ids.shape, dim], with zeros for the id -1.

        It lacks the deltas that caches have yet to push.
        """
        ids = as_ids("read", "ids", ids, self.shape[0])
        distinct, places = np.unique(ids[ids >= 0], return_inverse=True)
        rows = np.zeros((*ids.shape, self.shape[1]), self.dtype)
        rows[ids >= 0] = self.pull(distinct, np.full(len(distinct), ABSENT), 0)[1][places]
        return rows

    @abc.abstractmethod
    def pull(
        self, ids: np.ndarray, versions: np.ndarray, bound: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ascending positions in `ids` of the stale rows, those rows, and their versions.

        A row is stale if the version given is -1, or the stored one is not 0 to `bound` above it.
        """

    @abc.abstractmethod
    def push(
        self, worker: str, sequence: int, ids: np.ndarray, deltas: np.ndarray, counts: np.ndarray
    ) -> None:
        """Atomically adds `deltas` to the rows and `counts` to their versions.

        A worker numbers its pushes from 1, and repeats one that raised. A push whose number is
        not above the worker's last must do nothing.
        """

    def sync(self) -> None:  # noqa: B027
        """Writes out whatever the store buffers. A cache's `flush` ends with this."""


def as_ids(op: str, name: str, value: Any, rows: int) -> np.ndarray:
    """An int64 copy of concrete ids, which never pass through JAX's 32 bits."""
    ids = _checks.as_indices(op, name, value, ndim=None)
    if not isinstance(ids, np.ndarray):
        raise TypeError(
            f"{op}: {name} is traced, but a store is reached from the host. Call {op} outside "
            "jax.jit, and pass the rows in."
        )
    hint = "An id is a row of the table, or -1 for padding."
    _checks.check_range(op, name, np.atleast_1d(ids), rows, hint, low=-1)
    return ids.astype(np.int64)


def check_table(op: str, table: Any, dtypes: tuple[str, ...]) -> None:
    if not isinstance(table, np.ndarray) or isinstance(table, np.ma.MaskedArray):
        raise TypeError(
            f"{op}: the table must be a plain NumPy array, got {type(table).__name__}. Convert it "
            "with np.array."
        )
    if table.ndim != 2 or table.size == 0:
        raise ValueError(
            f"{op}: the table must be [rows, dim] and not empty, got {_checks.describe(table)}."
        )
    check_dtype(op, table.dtype, dtypes)


def check_dtype(op: str, dtype: np.dtype, dtypes: tuple[str, ...]) -> None:
    if dtype.name not in dtypes:
        raise TypeError(f"{op}: the table must be {' or '.join(dtypes)}, got {dtype}. Cast it.")


def parts(rows: int, dim: int) -> list[slice]:
    """Cuts a list of rows into requests."""
    step = max(_ELEMENTS_AT_ONCE // max(dim, 32), 1)  # a short row still costs a lookup
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
