"""A table's lookup as a traced program records it, and the `RowSparse` that it stands for."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._formats.row_sparse import RowSparse
from jsparse._native import compat
from jsparse._primitives import batching
from jsparse._primitives.index import in_bags, slot_rows
from jsparse._primitives.reductions.row_max import row_max_p
from jsparse._primitives.tables.pool import pool_p
from jsparse._sharding.explicit import replicated

# The position of the table among the operands of both primitives.
_TABLE = 3


class Lookup(NamedTuple):
    """The arguments of one lookup. Each `vmap` or `scan` around it adds an axis to every field."""

    # Zeros that are added to the lookup's result, so that their gradient is that of the result.
    perturbation: jax.Array
    ids: jax.Array
    offsets: jax.Array | None = None
    weights: jax.Array | None = None
    argmax_slots: jax.Array | None = None


def looked_up_table(equation: Any, tables: Sequence[int | None]) -> int | None:
    """Returns the table that an equation looks up, given the table that each operand is, if any."""
    if equation.primitive is pool_p and equation.params["result"] == "pooled":
        others = *tables[:2], *tables[_TABLE + 1 :]  # the third operand gives only its shape
    elif equation.primitive is row_max_p:
        others = tuple(tables[:_TABLE])
    else:
        return None
    return tables[_TABLE] if all(other is None for other in others) else None


def blank(equation: Any) -> Lookup:
    """Returns a lookup with the types of this equation's, in which every id is padding."""

    def zeros(aval: Any, shape: tuple[int, ...]) -> jax.Array:
        spec, varying = jax.P(*[None] * len(shape)), compat.varying_axes(result)
        return compat.zeros(compat.derived_aval(result, shape, aval.dtype, spec, varying))

    result = equation.outvars[0].aval
    avals = [var.aval for var in equation.invars], [var.aval for var in equation.outvars]
    fields = {name: zeros(*own) for name, own in _fields(equation, *avals).items()}
    return Lookup(compat.zeros(result), fields.pop("ids") - 1, **fields)


def record(equation: Any, operands: Sequence[Any], lookup: Lookup) -> tuple[list[Any], Lookup]:
    """Evaluates the equation with the perturbation of `lookup`, and fills in its other fields."""
    results = compat.evaluate_equation(equation, operands)
    fields = {
        name: jnp.broadcast_to(replicated(array), shape)
        for name, (array, shape) in _fields(equation, operands, results).items()
    }
    return [results[0] + lookup.perturbation, *results[1:]], lookup._replace(**fields)


def _fields(equation: Any, operands: Sequence[Any], results: Sequence[Any]) -> dict[str, Any]:
    """For each field that the lookup needs, its source and its shape with every batch axis."""
    if equation.primitive is row_max_p:
        batch = results[0].shape[:-2]
        cores = {
            "offsets": (operands[0], 1),
            "ids": (operands[1], 1),
            "argmax_slots": (results[1], 2),
        }
    else:
        ids, offsets, _, _, weights = operands
        rank, has_offsets = equation.params["rank"], offsets.shape[-1] != 0
        batch = results[0].shape[: -2 if has_offsets else -rank]
        cores = {"ids": (ids, rank)}
        cores |= {"offsets": (offsets, 1)} if has_offsets else {}
        cores |= {} if equation.params["unweighted"] else {"weights": (weights, rank)}
    return {name: (own, (*batch, *own.shape[-core:])) for name, (own, core) in cores.items()}


def table_gradient(table: jax.Array, lookups: Sequence[Lookup]) -> RowSparse:
    """Sums a table's lookups, whose perturbations have been replaced by their gradients."""
    if not lookups:
        return RowSparse(jnp.full(1, -1, jnp.int32), jnp.zeros((1, table.shape[1]), table.dtype))
    terms = [_gradient(lookup, table.shape[0]) for lookup in lookups]
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(operator.add, terms)


def _gradient(lookup: Lookup, rows: int) -> RowSparse:
    values, ids, offsets, weights, argmax_slots = lookup
    # Clipping does not see the table, so it would count an id past the end as a row.
    ids = jnp.where((ids >= 0) & (ids < rows), ids, -1)
    if offsets is not None and argmax_slots is not None:
        operands = replicated(values), ids, offsets, argmax_slots
        ids, values = batching.map_batch_axes(_gradient_of_max, operands, (2, 1, 1, 2))
        offsets = None
    return RowSparse.tree_unflatten("sum", (ids, values, offsets, weights, None))


def _gradient_of_max(
    values: jax.Array, ids: jax.Array, offsets: jax.Array, argmax_slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Gives each id its bag's gradient in the columns where its row was the largest."""
    if values.shape[0] == 0:
        return ids[:0], values
    bags = slot_rows(offsets, ids.size)
    slots = jnp.arange(ids.size, dtype=jnp.int32)[:, None]
    is_largest = argmax_slots.at[bags].get(mode="clip") == slots
    return in_bags(ids, offsets), jnp.where(is_largest, values.at[bags].get(mode="clip"), 0)
