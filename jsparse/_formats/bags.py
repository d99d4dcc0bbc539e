"""Checks users' bags of ids, and converts them to the one form that the primitives take.

A bag is a list of ids whose rows are reduced to a single row.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, index_checks
from jsparse._common.types import ArrayLike
from jsparse._primitives.index import even_offsets, in_bags
from jsparse._primitives.tables.clean_offsets import clean_offsets
from jsparse._sharding import explicit


class Bags(NamedTuple):
    ids: jax.Array  # int32 [n], with n at least 1
    offsets: jax.Array  # int32 [bags + 1], in order and within the ids
    weights: jax.Array | None  # [n]


def as_int32(indices: index_checks.Indices) -> jax.Array:
    """Converts indices to int32, saturating any that do not fit instead of wrapping them.

    Concrete indices stay concrete inside a trace, so that their range can still be checked.
    """
    is_ready = isinstance(indices, jax.Array) and indices.dtype == jnp.int32
    return host.to_device(indices) if is_ready else index_checks.saturate_to_int32(indices)


def checked(
    op: str, ids: Any, offsets: Any, rows: int | None, *, stacks: bool = False
) -> tuple[Any, Any]:
    """Checks ids and optional offsets, and returns them as arrays.

    A concrete id that lies in a bag must be -1, or a row of a table that has `rows` rows. With
    `stacks`, ids and offsets may share leading axes.
    """
    ids = index_checks.as_indices(op, "ids", ids, ndim=None)
    for count, what in ((ids.size, "ids"), (rows or 0, "rows")):
        if not jax.export.is_symbolic_dim(count) and count >= index_checks.INT32_MAX:
            raise ValueError(f"{op}: {count} {what} do not fit 32-bit indices. Split them up.")
    if offsets is not None:
        offsets = index_checks.as_indices(op, "offsets", offsets, ndim=None if stacks else 1)
        _check_offsets(op, offsets, ids)

    if checks.is_traced(offsets) and not checks.is_traced(ids):
        # With traced offsets, any id may turn out to be in no bag. So refuse only the ids that no
        # table could have.
        hint = "An id must fit 32 bits."
        index_checks.check_range(
            op, "ids", ids, index_checks.INT32_MAX + 1, hint, low=-index_checks.INT32_MAX - 1
        )
    if not checks.is_traced(ids, offsets):
        used: Any = np.atleast_1d(ids)
        if offsets is not None:
            used = np.where(np.arange(ids.shape[-1]) < offsets[..., -1:], ids, 0)
        hint = "An id is a row of the table, or -1 for padding."
        bound = index_checks.INT32_MAX if rows is None else rows
        index_checks.check_range(op, "ids", used, bound, hint, low=-1)
    elif rows is not None and not jax.export.is_symbolic_dim(rows):
        used, ends = host.unfoldable(jax.tree.map(as_int32, (ids, offsets)))
        if ends is not None:
            used = in_bags(used, ends) if ends.ndim == 1 else _in_stacked_bags(used, ends)
        index_checks.report_to_checkify(jnp.where(used == -1, 0, used), rows)
    return ids, offsets


def as_bags(
    op: str, ids: ArrayLike, offsets: ArrayLike | None, rows: int | None, *, stacks: bool = False
) -> tuple[jax.Array, jax.Array | None]:
    """Checks ids and optional offsets, and returns them as int32 arrays."""
    wide = checked(op, ids, offsets, rows, stacks=stacks)
    narrow_ids, narrow_offsets = jax.tree.map(as_int32, wide)
    if isinstance(ids, jax.Array) and not checks.is_traced(ids) and len(ids.devices()) > 1:
        with jax.ensure_compile_time_eval():  # the check on the host lost their sharding
            narrow_ids = jax.device_put(narrow_ids, ids.sharding)
    return narrow_ids, narrow_offsets


def _check_offsets(op: str, offsets: index_checks.Indices, ids: index_checks.Indices) -> None:
    if offsets.ndim == 1 and ids.ndim != 1:
        raise ValueError(
            f"{op}: with offsets, ids must have 1 axis, got {checks.describe(ids)}. For bags of "
            "one length, leave offsets out."
        )
    if 0 in (ids.ndim, offsets.ndim) or ids.shape[:-1] != offsets.shape[:-1]:
        raise ValueError(
            f"{op}: offsets must have 1 axis, or in a stack the same leading axes as ids, got "
            f"{checks.describe(offsets)} for ids of shape {ids.shape}."
        )
    if offsets.shape[-1] == 0:
        raise ValueError(
            f"{op}: offsets is empty. Give the start of each bag, and the end of the last."
        )
    if not isinstance(offsets, np.ndarray):
        return
    for member in np.ndindex(offsets.shape[:-1]):
        own, size = offsets[member], ids.shape[-1]
        falls = np.flatnonzero(own[1:] < own[:-1])
        if own[0] != 0 or falls.size or int(own[-1]) > size:
            at = 0 if own[0] != 0 else falls[0] + 1 if falls.size else len(own) - 1
            raise ValueError(
                f"{op}: offsets must start at 0, never decrease, and end within the {size} ids, "
                f"but offsets[{', '.join(map(str, (*member, at)))}] is {own[at]}. It is the "
                "running sum of the bags' lengths."
            )


def as_weights(op: str, weights: ArrayLike, ids: jax.Array) -> jax.Array:
    weights = checks.as_array(op, "weights", weights)
    if weights.shape != ids.shape:
        raise ValueError(
            f"{op}: got weights of shape {weights.shape} for ids of shape {ids.shape}. Give one "
            "weight per id."
        )
    return weights


def monotonic_offsets(offsets: jax.Array, size: int) -> jax.Array:
    """Makes offsets non-decreasing and at most `size`, as the primitives require.

    A bag whose end comes before its start becomes empty.
    """
    clean = clean_offsets(offsets, size)
    if not jax.export.is_symbolic_dim(size):
        index_checks.report_to_checkify(jnp.where(offsets < clean, -1, offsets), size + 1)
    return clean


def flatten(ids: jax.Array, offsets: jax.Array | None, weights: jax.Array | None) -> Bags:
    """Converts bags to a flat list of ids with offsets.

    Without `offsets`, the last axis of `ids` is a bag. Only the first axis of `ids` keeps its
    sharding.
    """
    if offsets is None:
        offsets = even_offsets(math.prod(ids.shape[:-1]), ids.shape[-1])
    else:
        offsets = monotonic_offsets(offsets, ids.size)
    if ids.size == 0:
        no_weights = None if weights is None else jnp.zeros(1, weights.dtype)
        return Bags(jnp.full(1, -1, jnp.int32), offsets, no_weights)
    specs = explicit.specs_of(ids)[:1]
    ids, weights = jax.tree.map(lambda x: explicit.reshaped(x, (x.size,), specs), (ids, weights))
    return Bags(ids, offsets, weights)


def _in_stacked_bags(ids: jax.Array, offsets: jax.Array) -> jax.Array:
    """`in_bags` for each member of a stack."""
    slots = jnp.expand_dims(jnp.arange(ids.shape[-1], dtype=jnp.int32), range(ids.ndim - 1))
    return jnp.where((slots >= offsets[..., :1]) & (slots < offsets[..., -1:]), ids, -1)


def flatten_stack(ids: jax.Array, offsets: jax.Array, weights: jax.Array | None) -> Bags:
    """Like `flatten`, for ids and offsets with leading axes, whose bags it lays end to end."""
    count, size = math.prod(ids.shape[:-1]), ids.shape[-1]
    offsets = offsets.reshape(count, offsets.shape[-1])
    offsets = jax.vmap(lambda own: monotonic_offsets(own, size))(offsets)
    ids = _in_stacked_bags(ids.reshape(count, size), offsets)
    # A member's last bag reaches up to the next member's first, which adds only padding to it.
    starts = offsets[:, :-1] + size * jnp.arange(count, dtype=jnp.int32)[:, None]
    offsets = jnp.append(starts.ravel(), jnp.full(1, ids.size, jnp.int32))
    return flatten(ids.ravel(), offsets, None if weights is None else weights.ravel())
