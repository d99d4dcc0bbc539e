"""Arguments that every layer takes."""

from typing import Any

from flax import nnx

from jsparse import _checks


def check_rngs(op: str, rngs: Any) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"{op}: rngs must be an nnx.Rngs(seed), got {_checks.describe(rngs)}.")
