"""Random bits as a hash of a seed, a row and a column. csrc/core/noise.h draws the same bits."""

import jax
import jax.numpy as jnp
import numpy as np

GOLDEN_RATIO = 0x9E3779B9


def mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def element_noise(seed: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """uint32 noise from two words of seed, for integer `rows` and `columns` that broadcast."""
    row_noise = mix(mix(rows.astype(jnp.uint32) ^ seed[0]) + seed[1])
    return mix(row_noise + columns.astype(jnp.uint32) * np.uint32(GOLDEN_RATIO))
