"""What happens when a result's entries may not fit its capacity: nothing is cut off silently."""

from typing import Any

import jax.numpy as jnp

from jsparse._common import checks, host, index_checks, scalar_checks


def as_capacity(op: str, capacity: Any) -> int | None:
    if capacity is None:
        return None
    capacity = scalar_checks.as_size(op, "capacity", capacity, minimum=1)
    index_checks.check_capacity(op, capacity)
    return capacity


def guarded(op: str, values: Any, needed: Any, fix: str = "Pass a larger capacity.") -> Any:
    """Returns `values` if they have a slot for each of `needed` entries.

    Otherwise a concrete count raises. A traced one gives NaN values, and `checkify.index_checks`
    reports it.
    """
    capacity = len(values)
    if not checks.is_traced(needed):
        if needed > capacity:
            raise ValueError(
                f"{op}: the result has {needed} entries, but a capacity of {capacity}. {fix}"
            )
        return values
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        raise TypeError(
            f"{op}: the result may outgrow its capacity of {capacity}, and {values.dtype} values "
            "have no NaN to show that. Convert them to floats, or leave room for every entry."
        )
    fits = needed <= capacity
    # The report says that the index `needed` is out of bounds for a size of `capacity`.
    index_checks.report_to_checkify(jnp.where(fits, 0, needed), capacity)
    return nan_unless(fits, host.to_device(values))


def nan_unless(condition: Any, values: Any) -> Any:
    """A product, so that the gradient is NaN too."""
    return values * jnp.where(condition, 1.0, jnp.nan)


def resized(array: Any, capacity: int) -> Any:
    """Cuts the first axis, or pads it with zeros. A concrete array gives NumPy."""
    xp, array = host.numpy_or_jax(values=[array])
    if len(array) >= capacity:
        return array[:capacity]
    spare = xp.zeros_like(array, shape=(capacity - len(array), *array.shape[1:]))
    return xp.concatenate([array, spare])


def fitted_rows(indptr: Any, indices: Any, capacity: int) -> tuple[Any, Any]:
    """Compressed rows with their padding last, cut or padded to `capacity` slots."""
    xp, indptr, indices = host.numpy_or_jax(indptr, indices)
    spare = 0, max(0, capacity - len(indices))
    return xp.minimum(indptr, capacity), xp.pad(indices[:capacity], spare, constant_values=-1)
