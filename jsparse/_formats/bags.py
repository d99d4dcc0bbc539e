"""Checks users' bags of ids, and puts them in the one form that the primitives take."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsparse import _checks
from jsparse._formats import validation
from jsparse._primitives import bags


class Bags(NamedTuple):
    ids: Any  # int32 [n], with n at least 1
    offsets: Any  # int32 [bags + 1], in order and within the ids
    weights: Any  # [n], or None


def check_rows(op: str, rows: int) -> None:
    if rows >= _checks.INT32_MAX:
        raise ValueError(f"{op}: a table of {rows} rows does not fit 32-bit ids. Split it.")


def as_ids(op: str, ids: Any, rows: int | None = None) -> jax.Array:
    """int32 ids of any shape. Concrete ones must be -1 or in the table; traced ones never wrap."""
    ids = _checks.as_indices(op, "ids", ids, ndim=None)
    validation.check_capacity(op, ids.size)
    if rows is not None:
        check_rows(op, rows)
    if isinstance(ids, np.ndarray):
        bound = _checks.INT32_MAX if rows is None else rows
        hint = "An id is a row of the table, or -1 for padding."
        _checks.check_range(op, "ids", np.atleast_1d(ids), bound, hint, low=-1)
    elif rows is not None:
        narrow = _checks.saturate_to_int32(ids)
        _checks.report_to_checkify(jnp.where(narrow == -1, 0, narrow), rows)
    return _checks.saturate_to_int32(ids)


def as_offsets(op: str, offsets: Any, ids: jax.Array) -> jax.Array:
    offsets = _checks.as_indices(op, "offsets", offsets)
    if ids.ndim != 1:
        raise ValueError(
            f"{op}: with offsets, ids must have 1 axis, got {_checks.describe(ids)}. For bags of "
            "one length, leave offsets out."
        )
    if len(offsets) == 0:
        raise ValueError(
            f"{op}: offsets is empty. Give the start of each bag, and the end of the last."
        )
    if isinstance(offsets, np.ndarray):
        falls = np.flatnonzero(offsets[1:] < offsets[:-1])
        if offsets[0] != 0 or falls.size or int(offsets[-1]) > len(ids):
            at = 0 if offsets[0] != 0 else falls[0] + 1 if falls.size else len(offsets) - 1
            raise ValueError(
                f"{op}: offsets must start at 0, never decrease, and end within the {len(ids)} "
                f"ids, but offsets[{at}] is {offsets[at]}. It is the running sum of the bags' "
                "lengths."
            )
    return _checks.saturate_to_int32(offsets)


def as_weights(op: str, weights: Any, ids: jax.Array) -> jax.Array:
    weights = _checks.as_array(op, "weights", weights)
    if weights.shape != ids.shape:
        raise ValueError(
            f"{op}: got weights of shape {weights.shape} for ids of shape {ids.shape}. Give one "
            "weight per id."
        )
    return weights


def flatten(ids: jax.Array, offsets: jax.Array | None, weights: jax.Array | None) -> Bags:
    """Without offsets, the last axis of `ids` is a bag. An offset that falls ends an empty bag."""
    if offsets is None:
        offsets = bags.even_offsets(math.prod(ids.shape[:-1]), ids.shape[-1])
    else:
        given, offsets = offsets, jax.lax.cummax(jnp.clip(offsets, 0, ids.size))
        _checks.report_to_checkify(jnp.where(given < offsets, -1, given), ids.size + 1)
    if ids.size == 0:
        no_weights = None if weights is None else jnp.zeros(1, weights.dtype)
        return Bags(jnp.full(1, -1, jnp.int32), offsets, no_weights)
    return Bags(ids.ravel(), offsets, None if weights is None else weights.ravel())
