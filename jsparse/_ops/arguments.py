"""Arguments that several ops take."""

from typing import Any

import jax
import scipy.sparse

from jsparse import _checks
from jsparse._formats.matrix import SparseMatrix


def as_dense(op: str, name: str, value: Any) -> jax.Array:
    if isinstance(value, SparseMatrix) or scipy.sparse.issparse(value):
        raise TypeError(
            f"{op}: {name} must be dense, got a {type(value).__name__}. Convert it with "
            f"{'.to_dense()' if isinstance(value, SparseMatrix) else '.toarray()'}."
        )
    return _checks.as_array(op, name, value)


def as_precision(op: str, precision: Any) -> jax.lax.Precision:
    """Unlike `jnp.matmul`'s default, None means full precision on every platform."""
    try:
        return jax.lax.Precision.HIGHEST if precision is None else jax.lax.Precision(precision)
    except (TypeError, ValueError):
        raise ValueError(
            f"{op}: precision must be None, a jax.lax.Precision, or a name such as 'highest' or "
            f"'tensorfloat32', got {precision!r}."
        ) from None
