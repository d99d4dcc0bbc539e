"""Calls the kinds of initialiser that a sparse layer takes, and adapts their sharding metadata."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jsparse._common import checks
from jsparse._formats.pattern import Pattern
from jsparse._ops.assemble import values_at

_MOST_DENSE_ELEMENTS = 2**28


def initial_values(
    op: str, kernel_init: Callable[..., Any], key: jax.Array, pattern: Pattern, dtype: np.dtype
) -> tuple[Any, dict[str, Any]]:
    """Returns the values, and the metadata that `nnx.with_partitioning` may have given them."""
    try:
        names = list(inspect.signature(kernel_init).parameters)
        # Flax's wrappers show the signature of what they wrap, but take no keywords.
        own = inspect.signature(kernel_init, follow_wrapped=False).parameters.values()
    except ValueError:  # it has no signature
        names, own = [], None
    takes_keywords = own is None or [one.kind for one in own] != [inspect.Parameter.VAR_POSITIONAL]
    is_dense = names[1:2] == ["shape"]
    if is_dense:
        _check_dense_size(op, pattern)
        result = kernel_init(key, pattern.shape, dtype)
    else:
        arguments = (pattern,) if names[:1] == ["pattern"] else (key, pattern)
        result = kernel_init(*arguments, **({"dtype": dtype} if takes_keywords else {}))
    metadata: Mapping[str, Any] = {}
    if isinstance(result, nnx.VariableMetadata):
        metadata = result.metadata
        result = checks.as_array(op, "values", result.raw_value).astype(dtype)
    return values_at(result, pattern) if is_dense else result, dict(metadata)


def _check_dense_size(op: str, pattern: Pattern) -> None:
    if math.prod(pattern.shape) > _MOST_DENSE_ELEMENTS:
        raise ValueError(
            f"{op}: a Flax initialiser would fill the whole {pattern.shape} matrix, which has more "
            "than 2^28 elements. Use one from jsparse.init."
        )


def for_values(metadata: Mapping[str, Any], kernel_axes: int, value_axes: int) -> dict[str, Any]:
    """Returns a dense kernel's metadata for its sparse values.

    No axis of the values is one of the kernel's, so only the axes of a stack stay sharded.
    """

    def adapted(sharding: Any) -> Any:
        if isinstance(sharding, jax.NamedSharding):
            return sharding.update(spec=jax.P(*adapted(sharding.spec)))
        return (*tuple(sharding)[:-kernel_axes], *[None] * value_axes)

    shardings = "out_sharding", "optimizer_sharding"
    return {
        name: adapted(value) if name in shardings and value else value
        for name, value in metadata.items()
    }


def for_new_values(metadata: Mapping[str, Any], value_axes: int) -> dict[str, Any]:
    """Returns metadata that was written either for the values or for a dense matrix."""
    sharding = metadata.get("out_sharding") or ()
    is_for_dense = len(getattr(sharding, "spec", sharding)) == 2
    return for_values(metadata, 2, value_axes) if is_for_dense else dict(metadata)
