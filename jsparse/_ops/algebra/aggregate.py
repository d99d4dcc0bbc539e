"""Reduces the messages on a graph's edges to its nodes."""

import math
from typing import get_args

import jax
import jax.numpy as jnp

from jsparse._common import checks, host, scalar_checks
from jsparse._common.types import ArrayLike
from jsparse._formats.pattern import Pattern, check_pattern
from jsparse._ops.algebra.slot_maps import incidence
from jsparse._ops.spmm import Reduction, spmm
from jsparse._primitives.index import entry_rows
from jsparse._sharding.explicit import replicated, reshaped


def aggregate(messages: ArrayLike, pattern: Pattern, *, reduce: Reduction = "sum") -> jax.Array:
    """Reduces the messages of each row's entries, as `jax.ops.segment_sum` does.

    The messages of padding may hold anything, NaN included, and get a zero gradient.

    Args:
      messages: [capacity, ...], with a message for each slot of the pattern.
      pattern: a static or a dynamic pattern. If it has blocks, the rows are rows of blocks.
      reduce: "sum", "mean", "max" or "min". A row without entries gives zeros.

    Returns:
      An array of shape [rows, ...].

    Example:
      >>> pattern = jsparse.Pattern.from_mask([[1, 1], [0, 0], [0, 1]])
      >>> print(jsparse.aggregate(jnp.array([1.0, 5.0, 2.0]), pattern, reduce="mean"))
      [3. 0. 2.]
    """
    op = "aggregate"
    check_pattern(op, pattern)
    scalar_checks.check_choice(op, "reduce", reduce, get_args(Reduction))
    messages = checks.as_array(op, "messages", messages)
    if messages.shape[:1] != (pattern.capacity,):
        raise ValueError(
            f"{op}: messages must be [{pattern.capacity}, ...], with one for each slot of the "
            f"pattern, got {messages.shape}. To put an edge list in that order, use sort_edges."
        )
    if reduce in ("max", "min") and jnp.iscomplexobj(messages):
        raise TypeError(f"{op}: complex numbers have no {reduce}. Use reduce='sum' or 'mean'.")
    return _aggregate(messages, *pattern._index(op)[:2], reduce=reduce)


@host.jit("reduce")
def _aggregate(
    messages: jax.Array, indptr: jax.Array, indices: jax.Array, *, reduce: Reduction
) -> jax.Array:
    members = jnp.where(indices < 0, -1, jnp.arange(len(indices), dtype=jnp.int32))
    ones = incidence(indptr, members, entry_rows(indptr, indices), messages.dtype)
    rows = reshaped(replicated(messages), (len(messages), math.prod(messages.shape[1:])), ())
    reduced = spmm(ones, rows, reduce=reduce)
    return reshaped(reduced, (len(reduced), *messages.shape[1:]), ())
