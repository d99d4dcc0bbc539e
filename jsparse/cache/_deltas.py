"""An update's deltas, on their way from the caller to the cache's thread."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


class Deltas:
    """Borrows the caller's array, which saves a copy as long as the caller waits."""

    def __init__(self, array: np.ndarray | jax.Array) -> None:
        self._array: Any = array
        self._lock = threading.Lock()

    def detach(self) -> None:
        """Lets the caller change or donate its array, by copying it unless it has been used."""
        with self._lock:
            if isinstance(self._array, np.ndarray):
                self._array = self._array.copy()
            elif self._array is not None:
                # Unlike `copy`, this compiles nothing for a new shape.
                self._array = jax.device_put(self._array, may_alias=False)

    @contextlib.contextmanager
    def used(self) -> Iterator[np.ndarray | jax.Array]:
        """Gives the array, once. It must not be read after the block."""
        with self._lock:
            array, self._array = self._array, None
            yield array
