"""Finds the slots of many ids at once, in memory that follows the cache and not the table."""

import numpy as np

_EMPTY = -1
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class Directory:
    """An open hash table of slots. Each round of a loop probes for all the ids still unsettled.

    An entry counts only if its slot holds the id sought, so an eviction removes nothing. The table
    is rebuilt when such leftovers have filled a third of it.

    Attributes:
      ids: the id in each slot, or -1.
    """

    def __init__(self, capacity: int) -> None:
        # The spare last element is what an empty entry points at.
        self.ids = np.full(capacity + 1, -1, np.int64)
        self._bits = max(6 * capacity, 8).bit_length()
        self._entries = np.full(1 << self._bits, _EMPTY, np.int32)
        self._used = 0

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each id's slot, or -1."""
        slots, unsettled = np.full(len(ids), -1), np.arange(len(ids))
        at, step = self._home(ids), 0
        while len(ids):
            entries = self._entries[at]
            found = self.ids[entries] == ids
            slots[unsettled] = np.where(found, entries, -1)
            rest = np.flatnonzero(~found & (entries != _EMPTY))
            step += 1
            ids, unsettled, at = ids[rest], unsettled[rest], self._next(at[rest], step)
        return slots

    def assign(self, ids: np.ndarray, slots: np.ndarray) -> None:
        """Puts absent ids in distinct slots, in place of whatever those held."""
        self.ids[slots] = ids
        if 3 * (self._used + len(ids)) > len(self._entries):
            self._entries.fill(_EMPTY)
            self._used, slots = 0, np.flatnonzero(self.ids >= 0)
        self._used += len(slots)
        at, step = self._home(self.ids[slots]), 0
        while len(slots):
            # Of several that claim one entry, one wins, and the others move on.
            entries = self._entries[at]
            self._entries[at] = np.where(entries == _EMPTY, slots, entries)
            rest = np.flatnonzero(self._entries[at] != slots)
            step += 1
            slots, at = slots[rest], self._next(at[rest], step)

    def _home(self, ids: np.ndarray) -> np.ndarray:
        mixed = ids.view(np.uint64) * _GOLDEN_RATIO
        mixed ^= mixed >> 32  # one product alone bunches ids of some strides together
        return (mixed * _GOLDEN_RATIO >> 64 - self._bits).view(np.int64)

    def _next(self, at: np.ndarray, step: int) -> np.ndarray:
        """Steps of 1, 2, 3 and so on visit every entry of a table whose size is a power of 2."""
        return at + step & len(self._entries) - 1
