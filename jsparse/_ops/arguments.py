"""Arguments that several ops take."""

from typing import Any

import jax

from jsparse import _checks


def as_dense(op: str, name: str, value: Any) -> jax.Array:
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
