"""Checks of indices, and of the matrices and shapes that they come with."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jsparse._common import checks, host, scalar_checks
from jsparse._common.types import Shape

INT32_MAX = 2**31 - 1


# Concrete indices are NumPy arrays; traced ones are tracers.
Indices = np.ndarray | jax.Array


def as_indices(op: str, name: str, value: Any, *, ndim: int | None = 1) -> Indices:
    """Integer indices, of their own width: nothing has been wrapped."""
    array = checks.as_host_or_traced(op, name, value)
    if array.size == 0 and not checks.is_traced(array):
        array = array.astype(np.int32)  # [] is float64 to NumPy
    if not jnp.issubdtype(array.dtype, jnp.integer):
        fix = "If it holds whole numbers, convert it with .astype(int)."
        if array.dtype == jnp.bool_:
            fix = "For the positions of a mask, use nonzero."
        raise TypeError(f"{op}: {name} must be integers, got {checks.describe(array)}. {fix}")
    if ndim is not None and array.ndim != ndim:
        fix = " For a stack of them, use jax.vmap." if array.ndim > ndim else ""
        raise ValueError(
            f"{op}: {name} must have {ndim} {'axis' if ndim == 1 else 'axes'}, got "
            f"{checks.describe(array)}.{fix}"
        )
    return array


def check_range(
    op: str, name: str, indices: np.ndarray, bound: int, hint: str, low: int = 0
) -> None:
    """Requires `low <= indices < bound`."""
    if indices.size and (int(indices.min()) < low or int(indices.max()) >= bound):
        position = np.argwhere((indices < low) | (indices >= bound))[0]
        raise ValueError(
            f"{op}: {name}[{', '.join(map(str, position))}] is {indices[tuple(position)]}, outside "
            f"[0, {bound}). {hint}"
        )


def saturate_to_int32(indices: Indices) -> jax.Array:
    """int32 indices, in which any that do not fit have become the nearest that does."""
    own = jnp.iinfo(indices.dtype)
    xp, indices = host.numpy_or_jax(indices)
    clipped = xp.clip(indices, max(own.min, -INT32_MAX), min(own.max, INT32_MAX))
    return host.to_device(clipped.astype(np.int32))


# Jitted, so that the gather is dead code in an eager call too.
@host.jit("bound", inline=False)
def report_to_checkify(indices: jax.Array, bound: int) -> None:
    """Lets `checkify.index_checks` report indices outside [0, bound).

    It instruments this gather, which is otherwise dead code. `checkify.debug_check` would instead
    add an effect, and with it some 50 microseconds, to every call of the user's function.
    """
    indices = jnp.atleast_1d(indices)  # a scalar would make a slice, which takes no sharding
    sharding = jax.typeof(indices).sharding
    jnp.zeros(max(bound, 1), bool).at[indices].get(
        wrap_negative_indices=False, out_sharding=sharding if sharding.mesh.explicit_axes else None
    )


def pad_out_of_range(indices: Indices, bound: int) -> jax.Array:
    """int32 indices, in which any outside [0, bound) have become the padding, -1."""
    narrow = host.unfoldable(saturate_to_int32(indices))
    report_to_checkify(jnp.where(narrow == -1, 0, narrow), bound)
    return jnp.where((narrow >= 0) & (narrow < bound), narrow, -1)


def shapes(op: str, shape: Any, block_shape: Any) -> tuple[Shape, Shape, Shape]:
    """The shape in elements, the block shape, and the shape in blocks."""
    shape = scalar_checks.as_shape(op, "shape", shape)
    block_shape = scalar_checks.as_shape(op, "block_shape", block_shape, minimum=1)
    if shape[0] % block_shape[0] or shape[1] % block_shape[1]:
        raise ValueError(
            f"{op}: block_shape {block_shape} does not divide the shape {shape}. Pad the matrix, "
            "or choose another block shape."
        )
    grid = shape[0] // block_shape[0], shape[1] // block_shape[1]
    if max(grid) >= INT32_MAX:
        raise ValueError(
            f"{op}: {grid[0]} x {grid[1]} blocks do not fit 32-bit indices. Split the matrix, or "
            "use larger blocks."
        )
    return shape, block_shape, grid


def check_capacity(op: str, capacity: int) -> None:
    if capacity >= INT32_MAX:
        raise ValueError(f"{op}: {capacity} entries do not fit 32-bit indices. Split the matrix.")


def concrete_matrix(op: str, name: str, matrix: Any) -> np.ndarray:
    matrix = checks.as_host_or_traced(op, name, matrix)
    if checks.is_traced(matrix):
        raise TypeError(
            f"{op}: {name} is traced, so the number of entries is unknown. Convert it outside jit "
            "and grad. Inside them, give from_dense a capacity, or from_coo the positions."
        )
    if matrix.ndim != 2:
        raise ValueError(f"{op}: {name} must have 2 axes, got {checks.describe(matrix)}.")
    return matrix


def check_scipy(op: str, matrix: Any) -> None:
    if not scipy.sparse.issparse(matrix):
        raise TypeError(
            f"{op}: expected a SciPy sparse array or matrix, got {type(matrix).__name__}. For a "
            "dense one, use from_dense."
        )
    if matrix.ndim != 2:
        raise ValueError(f"{op}: expected 2 axes, got shape {matrix.shape}. Reshape it first.")


def check_indptr(op: str, indptr: np.ndarray, capacity: int) -> None:
    if indptr[0] != 0:
        raise ValueError(f"{op}: indptr must start at 0, got {indptr[0]}.")
    if (falls := np.flatnonzero(indptr[1:] < indptr[:-1])).size:
        row = falls[0]
        raise ValueError(
            f"{op}: indptr must not decrease, but indptr[{row}:{row + 2}] is "
            f"{indptr[row : row + 2].tolist()}. It is the running sum of the rows' lengths."
        )
    if int(indptr[-1]) > capacity:
        raise ValueError(
            f"{op}: indptr ends at {indptr[-1]}, but there are only {capacity} indices. It must "
            "end at the number of entries."
        )
