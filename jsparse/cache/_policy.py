"""Chooses the rows to evict."""

import math

import numpy as np

POLICIES = ("lru", "lfu", "lfu_pin")

# A slot's rank is its number of touches, which LRU leaves at 0, above the time of the last one.
_TIME_BITS = 47
_TIME_MASK = (1 << _TIME_BITS) - 1
MAX_TOUCHES = (1 << 63 - _TIME_BITS) - 2


class Policy:
    """Evicts the slots of lowest rank.

    A search of all slots would make a small lookup cost as much as the cache is large. So it keeps
    a shortlist, outside which every rank is above a threshold. That stays true, because a rank
    falls only when its slot is refilled, and such a slot came from the shortlist.
    """

    def __init__(self, name: str, capacity: int, pin_after: int) -> None:
        self._counts_touches = name != "lru"
        self._ranks = np.zeros(capacity, np.int64)
        pinned = pin_after + 1 if name == "lfu_pin" else MAX_TOUCHES + 1
        self._highest_evictable = (pinned << _TIME_BITS) - 1
        self._filled = self._clock = 0
        self._shortlist, self._threshold = np.empty(0, np.int64), -1

    def touch(self, slots: np.ndarray) -> None:
        ranks = np.arange(self._clock, self._clock + len(slots))
        self._clock += len(slots)
        if self._counts_touches:
            ranks |= np.minimum((self._ranks[slots] >> _TIME_BITS) + 1, MAX_TOUCHES) << _TIME_BITS
        self._ranks[slots] = ranks

    def admit(self, hits: np.ndarray, misses: int) -> np.ndarray:
        """Touches a lookup's hits, and gives the slots for as many of its misses as may enter."""
        start, capacity = self._clock, len(self._ranks)
        self.touch(hits)
        free = np.arange(self._filled, min(self._filled + misses, capacity))
        self._filled += len(free)
        self.touch(free)  # like the hits, they are now safe from this lookup
        kept = len(hits) + len(free)
        victims = self._lowest(min(misses - len(free), capacity - kept), start, kept)
        if self._counts_touches:
            # One large scan must not sweep out the rows that have proved useful.
            unproved = np.count_nonzero(self._ranks[victims] >> _TIME_BITS == 1)
            victims = victims[: max(unproved, max(capacity // 8, 1) - len(free))]
        self._ranks[victims] = 0
        self.touch(victims)
        return np.concatenate([free, victims])

    def _lowest(self, count: int, start: int, kept: int) -> np.ndarray:
        """Up to `count` unpinned slots, lowest first, except the `kept` touched since `start`."""
        if count == 0:
            return self._shortlist[:0]
        # This length balances the cost of reading the list against that of making it.
        length = math.isqrt(count * len(self._ranks)) + count + kept
        slots = self._candidates(start)
        is_short = len(slots) < count and self._threshold < self._highest_evictable
        if is_short or len(slots) > 8 * length:
            self._make_shortlist(length)
            slots = self._candidates(start)
        if len(slots) > count:
            slots = slots[np.argpartition(self._ranks[slots], count)[:count]]
        return slots[np.argsort(self._ranks[slots])]

    def _candidates(self, start: int) -> np.ndarray:
        ranks = self._ranks[self._shortlist]
        stays = np.flatnonzero(ranks <= self._threshold)
        self._shortlist = self._shortlist[stays]
        return self._shortlist[ranks[stays] & _TIME_MASK < start]

    def _make_shortlist(self, length: int) -> None:
        self._threshold = self._highest_evictable
        if length < len(self._ranks):
            self._threshold = min(self._threshold, int(np.partition(self._ranks, length)[length]))
        self._shortlist = np.flatnonzero(self._ranks <= self._threshold)
