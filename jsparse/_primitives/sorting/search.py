"""Finds positions in a pattern whose rows are sorted and have no duplicates."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import host
from jsparse._primitives.loops import loop


def find_slots(indptr: Any, indices: Any, rows: Any, cols: Any) -> Any:
    """The slot at each position, or -1 if it has none or its row is -1. Concrete gives NumPy."""
    xp, indptr, indices, rows, cols = host.numpy_or_jax(indptr, indices, rows, cols)
    low, end = (indptr[xp.clip(rows + i, 0, len(indptr) - 1)] for i in (0, 1))
    last = len(indices) - 1

    def halve(_: Any, bounds: tuple[Any, Any]) -> tuple[Any, Any]:
        low, high = bounds
        middle = low + (high - low) // 2
        is_before = (low < high) & (indices[xp.clip(middle, 0, last)] < cols)
        return xp.where(is_before, middle + 1, low), xp.where(is_before, high, middle)

    if xp is np:
        bounds = low, end
        for step in range(int((end - low).max(initial=0)).bit_length()):
            bounds = halve(step, bounds)
    else:
        steps = 32 - jax.lax.clz(jnp.max(end - low, initial=0))
        bounds = loop(steps, halve, (low, end), indptr, indices, rows, cols)
    is_found = (rows >= 0) & (bounds[0] < end) & (indices[xp.clip(bounds[0], 0, last)] == cols)
    return xp.where(is_found, bounds[0], -1)
