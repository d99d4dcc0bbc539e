"""Checks scalar settings. A traced one, as in a sweep under `vmap`, is taken on trust."""

import math
from collections.abc import Callable, Collection
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jsparse import _checks

_RANGES: dict[str, Callable[[float], bool]] = {
    "finite": math.isfinite,
    "positive": lambda x: 0 < x < math.inf,
    "at least 0": lambda x: 0 <= x < math.inf,
    "in [0, 1]": lambda x: 0 <= x <= 1,
    "in [0, 1)": lambda x: 0 <= x < 1,
}

Range = Literal["finite", "positive", "at least 0", "in [0, 1]", "in [0, 1)"]


def as_number(op: str, name: str, value: Any, allowed: Range) -> Any:
    """A Python float, or a scalar tracer."""
    array = _checks.as_host_or_traced(op, name, value)
    if array.ndim or jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{op}: {name} must be a real scalar, got {_checks.describe(array)}.")
    if _checks.is_traced(array):
        return array
    if not _RANGES[allowed](float(array)):
        raise ValueError(f"{op}: {name} must be {allowed}, got {value}.")
    return float(array)


def as_schedule(op: str, learning_rate: Any) -> Callable[[jax.Array], Any]:
    """A function from the number of steps taken to the rate, which a schedule may bring to 0."""
    if callable(learning_rate):
        return lambda step: as_number(op, "the scheduled rate", learning_rate(step), "at least 0")
    rate = as_number(op, "learning_rate", learning_rate, "positive")
    return lambda step: rate


def as_key(op: str, key: Any) -> jax.Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == jnp.uint32 and len(shape or ()) == 1:
        return jax.random.wrap_key_data(key)
    raise TypeError(
        f"{op}: key must be one PRNG key, got {_checks.describe(key)}. Use jax.random.key(seed)."
    )


def check_choice(op: str, name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(
            f"{op}: {name} must be one of {', '.join(map(repr, choices))}, got {value!r}."
        )


def as_float_dtype(op: str, dtype: Any) -> Any:
    try:
        is_float = dtype is not None and jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise TypeError(f"{op}: dtype must be a real floating-point type, got {dtype!r}.")
    return jax.dtypes.canonicalize_dtype(dtype)
