"""A cache's counters."""

import dataclasses
from typing import Self


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """What a cache has done. Padding is never counted.

    Attributes:
      ids_looked_up: ids given to lookups, repeats included.
      ids_updated: ids given to updates, repeats included.
      hits: each lookup's distinct ids that were in the cache, stale or not.
      misses: those that were not.
      evictions: rows that made room for others.
      rows_pulled: rows that came from the store: the misses, and the stale hits.
      rows_pushed: rows of deltas that the store has accepted.
    """

    ids_looked_up: int = 0
    ids_updated: int = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    rows_pulled: int = 0
    rows_pushed: int = 0

    @property
    def miss_rate(self) -> float:
        """The share of lookups' distinct ids that missed, or 0 if there were none."""
        return self.misses / max(self.hits + self.misses, 1)

    @property
    def transfer_rate(self) -> float:
        """Rows moved, in either direction, for each id looked up or updated."""
        return (self.rows_pulled + self.rows_pushed) / max(self.ids_looked_up + self.ids_updated, 1)

    def _plus(self, **counts: int) -> Self:
        return dataclasses.replace(self, **{k: getattr(self, k) + v for k, v in counts.items()})
