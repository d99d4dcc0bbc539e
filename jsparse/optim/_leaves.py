"""Updates one leaf of a tree of parameters: an array or a sparse matrix."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jsparse._common import checks, host
from jsparse._common.dtypes import accumulator_dtype
from jsparse._formats.compressed import BSR
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import Pattern
from jsparse._formats.row_sparse import RowSparse
from jsparse._primitives.noise import element_noise
from jsparse._primitives.tables import rule
from jsparse._primitives.tables.rule import Coefficients, Variables
from jsparse._primitives.tables.update_rows import RowGradient, update_rows
from jsparse._sharding.explicit import out_sharding, reshaped, specs_of, vary_together


def is_leaf(node: Any) -> bool:
    return isinstance(node, SparseMatrix | Pattern | RowSparse)


def trainable(where: str, leaf: Any) -> jax.Array | None:
    """Returns the leaf's floating-point array, or None for a leaf that is never trained."""
    array = leaf.values if isinstance(leaf, SparseMatrix) else leaf
    if isinstance(array, RowSparse):
        raise TypeError(
            f"{where} is a RowSparse, which is a gradient. The calls are init(params) and "
            "step(params, grads, state)."
        )
    if not isinstance(array, float | complex) and not hasattr(array, "dtype"):
        return None
    dtype = getattr(array, "dtype", type(array))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"{where} is complex. Hold its real and imaginary parts as two leaves.")
    return checks.as_array(where, "it", array) if jnp.issubdtype(dtype, jnp.floating) else None


def row_axes(leaf: Any, array: jax.Array) -> int:
    """Returns how many leading axes of `array` index rows. A sparse matrix has one row per slot."""
    if isinstance(leaf, SparseMatrix):
        return array.ndim - 2 * isinstance(leaf, BSR)
    return min(array.ndim, 1)


def live_slots(matrix: SparseMatrix) -> jax.Array:
    """Returns a mask over the leading axes of the values, which is False for padding."""
    values = matrix.values
    count = row_axes(matrix, values)
    sharding = out_sharding(values, specs_of(values)[:count])
    return jnp.broadcast_to(
        matrix.pattern.indices >= 0, values.shape[:count], out_sharding=sharding
    )


def as_gradient(where: str, leaf: Any, param: jax.Array, grad: Any) -> jax.Array | RowSparse:
    """Returns `grad` as an array or a `RowSparse`, if it fits `param`, the array in `leaf`."""
    if isinstance(grad, RowSparse):
        return _as_row_gradient(where, leaf, param, grad)
    if isinstance(grad, SparseMatrix):
        if not isinstance(leaf, SparseMatrix) or not _may_share_pattern(leaf, grad):
            raise ValueError(
                f"{where} is not on the pattern of its gradient, {grad!r}. "
                f"{_gradient_fix(leaf, param, grad)}"
            )
        grad = grad.values
    grad = checks.as_array(where, "its gradient", grad)
    if grad.shape != param.shape or jnp.issubdtype(grad.dtype, jnp.complexfloating):
        raise ValueError(
            f"{where} holds {checks.describe(param)}, but its gradient is "
            f"{checks.describe(grad)}. {_gradient_fix(leaf, param, grad)}"
        )
    return grad


def _as_row_gradient(where: str, leaf: Any, param: jax.Array, grad: RowSparse) -> RowSparse:
    if isinstance(leaf, SparseMatrix) or param.ndim == 0:
        got = repr(leaf) if isinstance(leaf, SparseMatrix) else checks.describe(param)
        raise TypeError(
            f"{where} is {got}, but a RowSparse is the gradient of a dense array that has rows. "
            f"{_gradient_fix(leaf, param, grad)}"
        )
    grad._check(where, len(param))
    if param.ndim == 1 and grad._clipped_as_bags:
        raise ValueError(
            f"{where} is a vector, but clip_by_global_norm read its gradient as rows of "
            f"{grad._row_shape[0]}. Pass params to clip_by_global_norm."
        )
    read, row = grad._for_table(param.shape), param.shape[1:]
    if read._row_shape not in (row, (math.prod(row),)):
        fix = "Give each id or bag a row of the parameter's shape."
        if not row:
            fix = "Give each id one number, as values[..., None] if you add gradients together."
        raise ValueError(
            f"{where} has rows of shape {row}, but those of its gradient, {grad!r}, have shape "
            f"{grad._row_shape}. {fix}"
        )
    if any(specs_of(param)[2:]):  # flattening its rows would move the whole table between devices
        raise ValueError(
            f"{where} is sharded as {jax.typeof(param).sharding.spec}, but a RowSparse can update "
            "only an array that is sharded along its first two axes. Reshard it and its state."
        )
    return read


def _gradient_fix(leaf: Any, param: jax.Array, grad: jax.Array | RowSparse | SparseMatrix) -> str:
    """Returns the advice for an error about a gradient that does not fit `param`."""
    general = f"Pass a real array of shape {param.shape}"
    if isinstance(grad, RowSparse) or jnp.issubdtype(grad.dtype, jnp.complexfloating):
        return f"{general}."
    if isinstance(leaf, SparseMatrix):
        if isinstance(grad, jax.Array) and grad.shape == leaf.shape:
            return f"{general}. jsparse.values_at reads a dense gradient on the matrix's pattern."
        return f"{general}, with the gradient of each slot of the matrix's own pattern."
    if isinstance(grad, SparseMatrix):
        shapes = {".values": grad.values.shape, ".to_dense()": grad.shape}
        fits = [name for name, shape in shapes.items() if shape == param.shape]
        return f"{general}, such as its {fits[0]}." if fits else f"{general}."
    if grad.ndim == param.ndim and grad.shape[1:] == param.shape[1:]:
        return f"{general}, or RowSparse(ids, values) for the gradient of some rows."
    return f"{general}."


def _may_share_pattern(first: SparseMatrix, second: SparseMatrix) -> bool:
    # A dynamic gradient's indices cannot be compared: `allow_int` fills them with float0.
    if first.pattern.is_dynamic or second.pattern.is_dynamic:
        return first.shape == second.shape
    return first.pattern == second.pattern


def _positions(shape: tuple[int, ...], axes: range) -> jax.Array:
    """Returns each element's row-major position along `axes`, broadcastable to `shape`."""
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return jnp.arange(math.prod(sizes), dtype=jnp.uint32).reshape(sizes)


def dense_update(
    old: Variables,
    grad: jax.Array,
    coefficients: Coefficients,
    step: jax.Array | None,
    seed: jax.Array | None,
    axes: int,
) -> rule.Result:
    """Updates every row of a parameter whose first `axes` axes index its rows."""
    noise, shape = None, grad.shape
    if seed is not None and grad.size:
        rows, columns = _positions(shape, range(axes)), _positions(shape, range(axes, len(shape)))
        noise = element_noise(seed, rows, columns)
    return rule.apply(old, grad, coefficients, step, noise)


def flatten_rows(variables: Variables) -> Variables:
    """Reshapes the parameter, and any state of the same shape, to [rows, dim]."""
    shape = variables.param.shape

    def flatten(array: jax.Array | None) -> jax.Array | None:
        if array is None or array.shape != shape or array.ndim == 2:
            return array
        return reshaped(array, (shape[0], math.prod(shape[1:])), specs_of(array)[:2])

    return variables._replace(
        **{name: flatten(getattr(variables, name)) for name in ("param", "first", "second")}
    )


def restore_rows(new: Variables, old: Variables) -> Variables:
    """Undoes `flatten_rows(old)`."""

    def restore(array: jax.Array, like: jax.Array) -> jax.Array:
        return array if array.shape == like.shape else reshaped(array, like.shape, specs_of(like))

    return jax.tree.map(restore, new, old)


def fused_update(
    old: Variables,
    grad: RowGradient,
    coefficients: Coefficients,
    step: jax.Array,
    seed: jax.Array | None,
) -> Variables:
    """Runs the `update_rows` kernel on a parameter with any number of axes."""

    def run(flat: Variables) -> Variables:
        return update_rows(flat, grad, coefficients, step, seed)

    def run_in_branch(flat: Variables) -> Variables:
        # XLA's CPU compiler copies each operand that a kernel overwrites. It later removes the
        # copy, unless the copy was fused with a reshape. An always-taken branch prevents fusion.
        operands = jax.tree.leaves((flat, grad, coefficients, step, seed))
        flat = jax.tree.map(lambda array: vary_together(array, *operands)[0], flat)
        return jax.lax.cond(jax.lax.optimization_barrier(True), run, lambda same: same, flat)

    if old.param.ndim == 2:
        return run(old)
    new = jax.lax.platform_dependent(flatten_rows(old), cpu=run_in_branch, default=run)
    return restore_rows(new, old)


# Jitted, so that an eager step is one dispatch per leaf.
@host.jit("axes")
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
    """Returns the new variables. Rows that are not `live` are unchanged, and may hold NaN."""
    if old.param.size == 0:
        return old
    if isinstance(grad, RowSparse):
        by_row = grad._by_row(len(old.param), accumulator_dtype(old.param.dtype))
        return fused_update(old, by_row, coefficients, step, seed)
    if live is None:
        return dense_update(old, grad, coefficients, step, seed, axes).variables

    def where_live(array: jax.Array, otherwise: jax.Array | int = 0) -> jax.Array:
        return jnp.where(rule.per_element(live, array), array, otherwise)

    clean, grad = jax.tree.map(where_live, (old, grad))
    new = dense_update(clean, grad, coefficients, step, seed, axes).variables
    return jax.tree.map(where_live, new, old)
