"""Arguments that several ops take."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from jsparse import _checks
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import Pattern
from jsparse._primitives.products import default_precision


def as_dense(op: str, name: str, value: Any) -> jax.Array:
    return _checks.as_array(op, name, value)


def as_precision(op: str, precision: Any) -> jax.lax.Precision:
    """None follows JAX's setting. Unlike in `jnp.matmul`, no setting means full precision."""
    if precision is None:
        return default_precision()
    if isinstance(precision, str | jax.lax.Precision):  # False, or 0, would mean the lowest
        with contextlib.suppress(ValueError):
            return jax.lax.Precision(precision)
    raise ValueError(
        f"{op}: precision must be None, a jax.lax.Precision, or a name such as 'highest' or "
        f"'tensorfloat32', got {precision!r}."
    )


def check_sparse(op: str, name: str, value: Any) -> None:
    if not isinstance(value, SparseMatrix):
        raise TypeError(
            f"{op}: {name} must be a CSR or a BSR, got {_checks.describe(value)}. Convert it with "
            "from_dense or from_scipy, or undo jsparse.split with jsparse.merge."
        )


def check_pattern(op: str, pattern: Any) -> None:
    if not isinstance(pattern, Pattern):
        raise TypeError(
            f"{op}: pattern must be a Pattern, got {type(pattern).__name__}. Pass a sparse "
            "matrix's .pattern, or use Pattern.from_mask."
        )


def as_real(op: str, name: str, value: Any, shape: tuple[int, ...], one_per: str) -> jax.Array:
    array = as_dense(op, name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{op}: {name} must be real, got {_checks.describe(array)}.")
    if array.shape != shape:
        raise ValueError(
            f"{op}: {name} must have shape {shape}, one per {one_per}, got {array.shape}."
        )
    return array


def float_values(op: str, A: Any) -> jax.Array:
    """The values of a real floating-point matrix, with zeros for padding."""
    check_sparse(op, "A", A)
    values = A._clean_values(op)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise TypeError(
            f"{op}: A must hold real floating-point values, got {values.dtype}. "
            f"{_checks.how_to_make_float(values)}"
        )
    return values
