"""Checks the arguments that are Flax's objects."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jsparse._common import checks


def check_rngs(op: str, rngs: object) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"{op}: rngs must be an nnx.Rngs(seed), got {checks.describe(rngs)}.")


def check_model(op: str, model: object) -> None:
    if not isinstance(model, nnx.Pytree):
        raise TypeError(f"{op}: model must be an nnx.Module, got {checks.describe(model)}.")


def check_optimizer(op: str, optimizer: object) -> None:
    if not isinstance(optimizer, nnx.Optimizer | None):
        raise TypeError(
            f"{op}: optimizer must be an nnx.Optimizer or None, got {checks.describe(optimizer)}."
        )


def as_predicate(op: str, name: str, filter: Any, example: str) -> nnx.filterlib.Predicate:
    try:
        return nnx.filterlib.to_predicate(filter)
    except (TypeError, ValueError):
        got = checks.describe(filter)
        raise TypeError(f"{op}: {name} must be a filter, such as {example}, got {got}.") from None


def as_metadata(op: str, name: str, metadata: object) -> dict[str, Any]:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"{op}: {name} must be a dict, got {checks.describe(metadata)}.")
    return dict(metadata or {})
