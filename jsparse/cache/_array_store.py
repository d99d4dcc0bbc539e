"""A table in a NumPy array, or in a memory-mapped file."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from jsparse.cache._store import ABSENT, Store, check_table

_DTYPES = ("float32", "float64", "float16", "bfloat16")


class ArrayStore(Store):
    """A table in this machine's memory or on its disk, which is updated in place.

    Caches in one process share a table by sharing its store. Processes can each open the same
    file: they then share a lock and the rows' versions, in the file `<name>.versions` beside it.

    Args:
      array: [rows, dim] of floats: a NumPy array, an `np.memmap`, or the path of a `.npy` file to
        map. A read-only array serves lookups, and is taken never to change.

    Example:
      >>> store = jsparse.cache.ArrayStore(np.array([[1.0], [2.0], [4.0]], np.float32))
      >>> print(store.read([2, -1, 0]).ravel())
      [4. 0. 1.]
    """

    def __init__(self, array: Any) -> None:
        if isinstance(array, str | os.PathLike):
            array = np.lib.format.open_memmap(os.fspath(array), mode="r+")
        check_table("ArrayStore", array, _DTYPES)
        self.shape, self.dtype = array.shape, array.dtype.newbyteorder("=")
        self.writable = array.flags.writeable
        self._rows = np.asarray(array)
        self._lock = threading.Lock()
        self._sequences: dict[str, int] = {}
        self._file: _SharedFile | None = None
        if not self.writable:
            self._versions = np.broadcast_to(np.int64(0), len(array))
        elif isinstance(array, np.memmap) and array.filename and array.mode != "c":
            self._file = _SharedFile(array)
            self._versions = self._file.versions
        else:
            self._versions = np.zeros(len(array), np.int64)

    def pull(
        self, ids: np.ndarray, versions: np.ndarray, bound: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with self._locked():
            stored = self._versions[ids]
            lag = stored - versions
            stale = np.flatnonzero((versions == ABSENT) | (lag > bound) | (lag < 0))
            return stale, self._rows[ids[stale]], stored[stale]

    def push(
        self, worker: str, sequence: int, ids: np.ndarray, deltas: np.ndarray, counts: np.ndarray
    ) -> None:
        # NumPy can be set to raise on overflow, which would block this push for ever.
        with self._locked(), np.errstate(all="ignore"):
            if sequence > self._sequences.get(worker, 0):
                self._rows[ids] += deltas
                self._versions[ids] += counts
                self._sequences[worker] = sequence

    def sync(self) -> None:
        if self._file:
            self._file.table.flush()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock, self._file.locked() if self._file else contextlib.nullcontext():
            yield


class _SharedFile:
    """The versions of a mapped table, in a sparse file that is also its lock."""

    def __init__(self, table: np.memmap) -> None:
        self.table = table
        path = os.path.realpath(str(table.filename))
        self._handle = open(f"{path}.versions", "a+b")  # noqa: SIM115
        weakref.finalize(self, self._handle.close).atexit = False  # caches flush at exit
        with self.locked():
            if os.fstat(self._handle.fileno()).st_size < 8 * len(table):
                self._handle.truncate(8 * len(table))
        self.versions = np.asarray(np.memmap(self._handle, "<i8", "r+", shape=len(table)))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        import fcntl  # only POSIX has it

        fcntl.flock(self._handle, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._handle, fcntl.LOCK_UN)
