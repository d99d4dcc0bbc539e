"""Updates one leaf of a tree of parameters: an array or a sparse matrix."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jsparse import _checks
from jsparse._formats.compressed import BSR
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import Pattern
from jsparse._formats.row_sparse import RowSparse
from jsparse._primitives import rounding, rule
from jsparse._primitives.axes import out_sharding, specs_of
from jsparse._primitives.products import accumulator_dtype
from jsparse._primitives.rule import Coefficients, Variables
from jsparse._primitives.update_rows import update_rows


def is_leaf(node: Any) -> bool:
    return isinstance(node, SparseMatrix | Pattern | RowSparse)


def trainable(where: str, leaf: Any) -> jax.Array | None:
    """The floats that a leaf holds, or None if it is of a kind that is never trained."""
    array = leaf.values if isinstance(leaf, SparseMatrix) else leaf
    if isinstance(array, RowSparse):
        raise TypeError(f"{where} is a RowSparse, which is a gradient. Parameters come first.")
    if not isinstance(array, float | complex) and not hasattr(array, "dtype"):
        return None
    dtype = getattr(array, "dtype", type(array))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{where} is complex. Hold its real and imaginary parts as two leaves.")
    return jnp.asarray(array) if jnp.issubdtype(dtype, jnp.floating) else None


def row_axes(leaf: Any, array: jax.Array) -> int:
    """How many leading axes count rows. A sparse matrix's rows, in this sense, are its slots."""
    if isinstance(leaf, SparseMatrix):
        return array.ndim - 2 * isinstance(leaf, BSR)
    return min(array.ndim, 1)


def live_slots(matrix: SparseMatrix) -> jax.Array:
    """Which slots are not padding, along the leading axes of the values."""
    values = matrix.values
    count = row_axes(matrix, values)
    sharding = out_sharding(values, specs_of(values)[:count])
    return jnp.broadcast_to(
        matrix.pattern.indices >= 0, values.shape[:count], out_sharding=sharding
    )


def as_gradient(where: str, leaf: Any, param: jax.Array, grad: Any) -> jax.Array | RowSparse:
    """The gradient of `param`, the floats of `leaf`, if it fits them."""
    if isinstance(grad, RowSparse):
        if isinstance(leaf, SparseMatrix) or param.ndim != 2:
            got = repr(leaf) if isinstance(leaf, SparseMatrix) else _checks.describe(param)
            raise TypeError(
                f"{where} is {got}, but a RowSparse is the gradient of an array [rows, dim]. Hold "
                "one number per row as [rows, 1]."
            )
        grad._check(where, len(param))
        if grad.values.shape[-1] != param.shape[1]:
            raise ValueError(f"{where} has rows of {param.shape[1]}, but its gradient is {grad!r}.")
        return grad
    if isinstance(grad, SparseMatrix):
        if not isinstance(leaf, SparseMatrix) or not _may_share_pattern(leaf, grad):
            raise ValueError(
                f"{where} is not on the pattern of its gradient, {grad!r}. Pass the gradient that "
                "jax.grad gives for it."
            )
        grad = grad.values
    grad = _checks.as_array(where, "its gradient", grad)
    if grad.shape != param.shape or jnp.issubdtype(grad.dtype, jnp.complexfloating):
        raise ValueError(
            f"{where} holds {_checks.describe(param)}, but its gradient is "
            f"{_checks.describe(grad)}. For the gradient of some rows, use RowSparse(ids, values)."
        )
    return grad


def _may_share_pattern(first: SparseMatrix, second: SparseMatrix) -> bool:
    # A dynamic gradient's indices cannot be compared: `allow_int` fills them with float0.
    if first.pattern.is_dynamic or second.pattern.is_dynamic:
        return first.shape == second.shape
    return first.pattern == second.pattern


def _positions(shape: tuple[int, ...], axes: range) -> jax.Array:
    """Each element's row-major position along `axes`, broadcastable to `shape`."""
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return jnp.arange(math.prod(sizes), dtype=jnp.uint32).reshape(sizes)


def dense_update(
    old: Variables, grad: jax.Array, coefficients: Coefficients, step: Any, seed: Any, axes: int
) -> rule.Result:
    """Updates every row of a parameter whose first `axes` axes count rows."""
    noise, shape = None, grad.shape
    if seed is not None and grad.size:
        rows, columns = _positions(shape, range(axes)), _positions(shape, range(axes, len(shape)))
        noise = rounding.element_noise(seed, rows, columns)
    return rule.apply(old, grad, coefficients, step, noise)


# Jitted, so that an eager step is one dispatch per leaf.
@functools.partial(jax.jit, static_argnames="axes", inline=True)
def update(
    old: Variables,
    grad: jax.Array | RowSparse,
    coefficients: Coefficients,
    step: jax.Array,
    seed: jax.Array | None,
    live: jax.Array | None,
    *,
    axes: int,
) -> Variables:
    """The new variables. Rows that are not `live` keep their bits, and may hold NaN."""
    if old.param.size == 0:
        return old
    if isinstance(grad, RowSparse):
        by_row = grad._by_row(len(old.param), accumulator_dtype(old.param.dtype))
        return update_rows(old, by_row, coefficients, step, seed)
    if live is None:
        return dense_update(old, grad, coefficients, step, seed, axes).variables

    def where_live(array: jax.Array, otherwise: Any = 0) -> jax.Array:
        return jnp.where(rule.per_element(live, array), array, otherwise)

    clean, grad = jax.tree.map(where_live, (old, grad))
    new = dense_update(clean, grad, coefficients, step, seed, axes).variables
    return jax.tree.map(where_live, new, old)
