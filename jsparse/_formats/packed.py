"""A pattern as a string of bytes, for files and checkpoints.

A pattern with sorted, distinct entries and no padding among them is stored with a bit for each
position, in row-major order and highest bit first, if that is shorter. Any other is stored as
`indptr` and then `indices`, in little-endian int32. The length therefore tells the two apart.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks
from jsparse._common.types import Shape
from jsparse._formats.pattern import Pattern, from_csr


class Sizes(NamedTuple):
    """What the bytes leave out."""

    shape: Shape
    block_shape: Shape
    capacity: int

    @classmethod
    def of(cls, pattern: Pattern) -> "Sizes":
        return cls(pattern.shape, pattern.block_shape, pattern.capacity)

    @property
    def grid(self) -> Shape:
        return self.shape[0] // self.block_shape[0], self.shape[1] // self.block_shape[1]

    @property
    def mask_bytes(self) -> int:
        return -(-self.grid[0] * self.grid[1] // 8)

    @property
    def index_bytes(self) -> int:
        return 4 * (self.grid[0] + 1 + self.capacity)


def pack(op: str, pattern: Pattern) -> Any:
    """Returns uint8 [length]. A traced pattern must be sorted and distinct, with padding last."""
    sizes, (rows, cols) = Sizes.of(pattern), pattern._coordinates(op)
    mask_is_shorter = sizes.mask_bytes < sizes.index_bytes
    if checks.is_traced(rows, cols):
        if mask_is_shorter:
            return jnp.packbits(jnp.zeros(sizes.grid, bool).at[rows, cols].max(cols >= 0))
        arrays = jnp.concatenate(pattern._rows(op))
        return jax.lax.bitcast_convert_type(arrays, jnp.uint8).ravel()
    indptr, indices = pattern._rows(op)
    positions = (rows.astype(np.int64) * sizes.grid[1] + cols)[: indptr[-1]]
    if mask_is_shorter and np.all(np.diff(positions, prepend=-1) > 0):
        mask = np.zeros(8 * sizes.mask_bytes, bool)
        mask[positions] = True
        return np.packbits(mask)
    return np.concatenate([indptr, indices]).astype("<i4").view(np.uint8)


def unpack(op: str, data: np.ndarray, sizes: Sizes) -> Pattern:
    """Returns a static pattern, or raises a ValueError if `data` holds none of these sizes."""
    if data.shape == (sizes.index_bytes,):
        indptr, indices = np.split(np.ascontiguousarray(data).view("<i4"), [sizes.grid[0] + 1])
        return from_csr(op, indptr, indices, sizes.shape, sizes.block_shape)
    if data.shape == (sizes.mask_bytes,):
        positions = np.flatnonzero(np.unpackbits(data, count=sizes.grid[0] * sizes.grid[1]))
        if len(positions) <= sizes.capacity:
            return at_positions(op, positions, sizes)
    raise ValueError(f"{op}: the stored pattern does not have the {sizes}.")


def at_positions(op: str, positions: Any, sizes: Sizes) -> Pattern:
    """Returns the pattern with entries at these rising positions in the row-major grid."""
    xp, (rows, cols) = jnp if checks.is_traced(positions) else np, sizes.grid
    indptr = xp.searchsorted(positions, xp.arange(rows + 1) * cols)
    spare = 0, sizes.capacity - len(positions)
    indices = xp.pad(positions % max(cols, 1), spare, constant_values=-1)
    return from_csr(op, indptr, indices, sizes.shape, sizes.block_shape)
