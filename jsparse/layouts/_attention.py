"""Layouts for attention, whose rows are queries and columns keys. Combine them with & and |."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jsparse import _checks, _settings
from jsparse._formats.validation import Shape

# How many pairs of positions a predicate is asked about at once.
_PAIRS_PER_CALL = 1 << 22


def _positions(op: str, shape: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows as a column, and the columns as a row."""
    rows, cols = _checks.as_shape(op, "shape", shape)
    return np.arange(rows)[:, None], np.arange(cols)[None, :]


def causal(shape: Shape, block_shape: Shape = (1, 1)) -> np.ndarray:
    """The blocks in which some key is no later than some query.

    To mask the later keys inside those blocks too, pass `is_causal=True` to `attention`.

    Args:
      shape: (rows, columns), in blocks.
      block_shape: the pattern's block shape. It matters only if it is not square.

    Example:
      >>> print(jsparse.layouts.causal((2, 3)).astype(int))
      [[1 0 0]
       [1 1 0]]
    """
    op = "layouts.causal"
    rows, cols = _positions(op, shape)
    height, width = _checks.as_shape(op, "block_shape", block_shape, minimum=1)
    return cols * width < (rows + 1) * height


def sliding_window(shape: Shape, window: int | tuple[int, int]) -> np.ndarray:
    """A band around the diagonal.

    Args:
      shape: (rows, columns), in blocks.
      window: how many blocks a query block sees besides its own, as (before, after), or one
        number for both.

    Example:
      >>> print(jsparse.layouts.sliding_window((3, 4), (1, 0)).astype(int))
      [[1 0 0 0]
       [1 1 0 0]
       [0 1 1 0]]
    """
    op = "layouts.sliding_window"
    rows, cols = _positions(op, shape)
    sides = window if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"{op}: window must be a number or a pair (before, after), got {window}.")
    before, after = (_checks.as_size(op, "window", side) for side in sides)
    before, after = min(before, rows.size), min(after, cols.size)  # sys.maxsize would overflow
    return (cols >= rows - before) & (cols <= rows + after)


def strided(shape: Shape, stride: int, *, fixed: bool = False) -> np.ndarray:
    """One key block in every `stride`.

    Args:
      shape: (rows, columns), in blocks.
      stride: the distance between the blocks of a row.
      fixed: if false, a query block sees the blocks at multiples of `stride` from its own. If
        true, all see the same ones: the last of each `stride`.

    Example:
      >>> print(jsparse.layouts.strided((2, 6), 3).astype(int))
      [[1 0 0 1 0 0]
       [0 1 0 0 1 0]]
      >>> print(jsparse.layouts.strided((2, 6), 3, fixed=True).astype(int))
      [[0 0 1 0 0 1]
       [0 0 1 0 0 1]]
    """
    op = "layouts.strided"
    rows, cols = _positions(op, shape)
    stride = _checks.as_size(op, "stride", stride, minimum=1)
    fixed = _settings.as_flag(op, "fixed", fixed)
    return cols % stride == (np.full_like(rows, -1) if fixed else rows) % stride


def global_tokens(shape: Shape, blocks: Any) -> np.ndarray:
    """Full rows and columns, for the blocks of tokens that see all and are seen by all.

    Args:
      shape: (rows, columns), in blocks.
      blocks: how many blocks at the start are global, or a list of the global blocks' positions.

    Example:
      >>> print(jsparse.layouts.global_tokens((3, 4), 1).astype(int))
      [[1 1 1 1]
       [1 0 0 0]
       [1 0 0 0]]
    """
    op = "layouts.global_tokens"
    rows, cols = _positions(op, shape)
    if np.ndim(blocks) == 0:
        blocks = range(_checks.as_size(op, "blocks", blocks))
    chosen = np.asarray(_checks.as_indices(op, "blocks", blocks))
    _checks.check_range(op, "blocks", chosen, max(shape), "It counts blocks, not tokens.")
    return np.isin(rows, chosen) | np.isin(cols, chosen)


def from_predicate(
    shape: Shape, predicate: Callable[[np.ndarray, np.ndarray], Any], block_shape: Shape = (1, 1)
) -> np.ndarray:
    """The blocks in which `predicate` holds for at least one pair of positions.

    A block is kept whole: `attention` does not apply the predicate inside it.

    Args:
      shape: (rows, columns), in blocks.
      predicate: `predicate(queries, keys)` gets NumPy arrays of token positions, [n, 1] and
        [1, m], and returns booleans that broadcast to [n, m]. It is asked about every pair, a few
        million at a time.
      block_shape: the pattern's block shape.

    Example:
      >>> near = lambda queries, keys: abs(queries - keys) < 3
      >>> print(jsparse.layouts.from_predicate((2, 4), near, (8, 8)).astype(int))
      [[1 1 0 0]
       [1 1 1 0]]
    """
    op = "layouts.from_predicate"
    rows, cols = _checks.as_shape(op, "shape", shape)
    height, width = _checks.as_shape(op, "block_shape", block_shape, minimum=1)
    _settings.check_callable(op, "predicate", predicate, "(queries, keys)")
    mask, keys = np.zeros((rows, cols), bool), np.arange(cols * width)[None, :]
    step = max(1, _PAIRS_PER_CALL // max(height * keys.size, 1))
    for first in range(0, rows, step):
        count = min(step, rows - first)
        queries = np.arange(first * height, (first + count) * height)[:, None]
        holds = _ask(op, predicate, queries, keys)
        mask[first : first + count] = np.any(holds.reshape(count, height, cols, width).any(1), 2)
    return mask


def _ask(op: str, predicate: Any, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    holds, shape = np.asarray(predicate(queries, keys)), (queries.size, keys.size)
    if holds.dtype != bool:
        raise TypeError(f"{op}: predicate must return booleans, got {_checks.describe(holds)}.")
    try:
        return np.broadcast_to(holds, shape)
    except ValueError:
        raise ValueError(
            f"{op}: given queries {queries.shape} and keys {keys.shape}, predicate must return an "
            f"array that broadcasts to {shape}, got {holds.shape}."
        ) from None
