"""distinct: turns bags of ids into the bags of each distinct id, at a cost set by the ids alone."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching, mlir

from jsparse._native.backends import Kernel, current_backend, register_lowerings
from jsparse._native.shards import Axes
from jsparse._primitives import axes, bags
from jsparse._primitives.index import slot_rows

distinct_p = axes.new_primitive("distinct", multiple_results=True)


class Distinct(NamedTuple):
    """The transpose of some bags, without the table's absent rows. -1 marks padding."""

    row_ids: Any  # [capacity]: the distinct ids, ascending, and then padding
    starts: Any  # [capacity + 1]: where each one's occurrences start in the next two arrays
    slots: Any  # [ids]: the occurrences' positions among the ids, ascending for each id
    bags: Any  # [ids]: their bags
    local_ids: Any  # [ids]: each given id's position in `row_ids`


def distinct(ids: jax.Array, offsets: jax.Array, rows: int, *wanted: str) -> Distinct:
    """Groups the ids of bags over a table of `rows` rows.

    Of the results with an element per id, those not `wanted` are left empty, which saves time.
    """
    has = tuple(name in wanted for name in Distinct._fields[2:])
    operands = axes.vary_together(ids, offsets)
    return Distinct(*distinct_p.bind(*operands, rows=rows, has=has, backend=current_backend()))


def _capacity(size: int, rows: int) -> int:
    return jax.core.max_dim(jax.core.min_dim(size, rows), 1)


def _abstract_eval(ids: Any, offsets: Any, *, rows: int, has: Any, **_: Any) -> list[Any]:
    *batch, (size, _spec) = axes.axes_of(ids)
    capacity = _capacity(size, rows)
    return [
        axes.result_aval([ids, offsets], [*batch, axes.Axis(length)], ids.dtype)
        for length in (capacity, capacity + 1, *(size * wanted for wanted in has))
    ]


def _batch(operands: Any, mapped: Any, **params: Any) -> tuple[Any, tuple[int, ...]]:
    return distinct_p.bind(*axes.map_all(operands, mapped), **params), (0,) * len(Distinct._fields)


def _portable(ids: jax.Array, offsets: jax.Array, *, rows: int, has: Any) -> tuple[Any, ...]:
    if ids.ndim > 1:
        return jax.vmap(functools.partial(_portable, rows=rows, has=has))(ids, offsets)
    (size,) = ids.shape
    capacity = _capacity(size, rows)
    ids = bags.in_bags(ids, offsets)
    keys = jnp.where((ids >= 0) & (ids < rows), ids, rows)
    positions = jnp.arange(size, dtype=jnp.int32)
    keys, slots = jax.lax.sort((keys, positions), num_keys=1, is_stable=True)
    live = keys < rows
    first = live & ((positions == 0) | (keys != jnp.roll(keys, 1)))
    rank = jnp.cumsum(first, dtype=jnp.int32) - 1
    # Dropping the rest, rather than sending it to one spare place, spares a GPU the collisions.
    target = jnp.where(first, rank, capacity + 1)
    end = jnp.sum(live, dtype=jnp.int32)
    per_id = (
        jnp.where(live, slots, -1),
        jnp.where(live, slot_rows(offsets, size)[slots], -1),
        jnp.zeros_like(ids).at[slots].set(jnp.where(live, rank, -1), unique_indices=True),
    )
    return (
        jnp.full(capacity, -1, jnp.int32).at[target].set(keys, mode="drop"),
        jnp.full(capacity + 1, end).at[target].set(positions, mode="drop"),
        *(array if wanted else array[:0] for array, wanted in zip(per_id, has, strict=True)),
    )


def _native(
    kernel: Kernel, ctx: mlir.LoweringRuleContext, *operands: Any, rows: int, **_: Any
) -> Any:
    return kernel.emit(ctx, operands, ctx.avals_in, rows=np.int64(rows))


distinct_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[distinct_p] = _batch
# Only the CPU has a kernel. A GPU uses XLA's sort, which is a radix sort for long lists.
register_lowerings(
    distinct_p,
    "distinct",
    portable=_portable,
    native=_native,
    sharding=lambda *_, **__: Axes(["."] * 2, ["."] * len(Distinct._fields)),
)
