"""distinct: turns bags of ids into the bags of each distinct id, at a cost set by the ids alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._primitives import bags
from jsparse._primitives.index import slot_rows


class Distinct(NamedTuple):
    """The transpose of some bags, without the table's absent rows. -1 marks padding."""

    row_ids: Any  # [capacity]: the distinct ids, ascending, and then padding
    starts: Any  # [capacity + 1]: where each one's occurrences start in the next two arrays
    slots: Any  # [ids]: the occurrences' positions among the ids, ascending for each id
    bags: Any  # [ids]: their bags
    local_ids: Any  # [ids]: each given id's position in `row_ids`


def distinct(ids: jax.Array, offsets: jax.Array, rows: int) -> Distinct:
    """Groups the ids of bags over a table of `rows` rows."""
    size = len(ids)
    capacity = max(min(size, rows), 1)
    ids = bags.in_bags(ids, offsets)
    keys = jnp.where((ids >= 0) & (ids < rows), ids, rows)
    positions = jnp.arange(size, dtype=jnp.int32)
    keys, slots = jax.lax.sort((keys, positions), num_keys=1, is_stable=True)
    live = keys < rows
    first = live & ((positions == 0) | (keys != jnp.roll(keys, 1)))
    rank = jnp.cumsum(first, dtype=jnp.int32) - 1
    # Every access is in bounds, so that checkify reports only the user's ids.
    target = jnp.where(first, rank, capacity + 1)
    end = jnp.sum(live, dtype=jnp.int32)
    return Distinct(
        jnp.full(capacity + 2, -1, jnp.int32).at[target].set(keys)[:capacity],
        jnp.full(capacity + 2, end).at[target].set(positions)[:-1],
        jnp.where(live, slots, -1),
        jnp.where(live, slot_rows(offsets, size)[slots], -1),
        jnp.zeros_like(ids).at[slots].set(jnp.where(live, rank, -1), unique_indices=True),
    )
