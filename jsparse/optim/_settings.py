"""Checks the optimizers' settings. A traced one, as in a sweep under `vmap`, is taken on trust."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jsparse import _checks

_RANGES: dict[str, Callable[[float], bool]] = {
    "positive": lambda x: 0 < x < math.inf,
    "at least 0": lambda x: 0 <= x < math.inf,
    "in [0, 1]": lambda x: 0 <= x <= 1,
    "in [0, 1)": lambda x: 0 <= x < 1,
}

Range = Literal["positive", "at least 0", "in [0, 1]", "in [0, 1)"]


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
