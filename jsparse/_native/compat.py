"""The corners of JAX's API that differ between versions, or are likely to."""

import jax
import numpy as np
from jax.extend.core import take_current_trace
from jax.sharding import AbstractMesh


def constant(array: np.ndarray) -> jax.Array:
    """A device array that is safe to cache: tied to no trace and no mesh that is active now."""
    with take_current_trace(), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        return jax.device_put(array)
