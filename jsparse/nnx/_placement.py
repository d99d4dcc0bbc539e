"""Puts new arrays on the devices of the ones that they replace."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def placed(array: Any, old: Any, shared_axes: int | None = None) -> Any:
    """Returns `array` on the devices of `old`, and sharded like it along the first axes."""
    if checks.is_traced(array, old):
        return array
    sharding = getattr(old, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        spec = jax.P(*tuple(sharding.spec)[:shared_axes])
        # An abstract model knows only the names of its mesh's axes.
        mesh = sharding.mesh if isinstance(sharding.mesh, jax.sharding.Mesh) else None
        mesh = mesh or jax.sharding.get_mesh()
        sharding = None if mesh.empty else jax.NamedSharding(mesh, spec)
    elif not getattr(old, "committed", False):
        sharding = None
    return (
        array
        if sharding is None and isinstance(array, jax.Array)
        else jax.device_put(array, sharding)
    )


def placed_like(op: str, name: str, stored: Any, template: Any) -> Any:
    """Returns a stored array as the kind of leaf that `template` is, and on its devices."""
    if is_key(template) and not is_key(stored):
        stored = jax.random.wrap_key_data(stored, dtype=template.dtype)
    if np.shape(stored) != np.shape(template):
        raise ValueError(
            f"{op}: {name} was stored with the shape {np.shape(stored)}, but needs "
            f"{np.shape(template)}."
        )
    if isinstance(template, jax.Array | jax.ShapeDtypeStruct):
        return placed(stored, template)
    return np.asarray(stored) if hasattr(template, "dtype") else np.asarray(stored).item()
