"""Stochastic rounding to half precision. csrc/core/rounding.h draws the same bits.

The noise is a hash of a seed, the row, the column and the array being rounded. So it depends on
neither the back end nor the order of the work, and untouched rows cost nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common.dtypes import is_half
from jsparse._primitives.noise import GOLDEN_RATIO, mix

_SMALLEST_NORMAL_FLOAT16 = 2.0**-14


def narrow(x: jax.Array, dtype: Any, noise: jax.Array | None, stream: int) -> jax.Array:
    """Casts `x`, rounding up with the chance that makes it unbiased. Differentiates as a cast.

    Arrays that share `noise` need different streams. One number per row takes column 0's noise.
    """
    if noise is None or not is_half(dtype):
        return x.astype(dtype)
    noise = noise[(..., *[0] * (noise.ndim - x.ndim))]
    noise = mix(noise + np.uint32((stream + 1) * GOLDEN_RATIO % 2**32))
    value = jax.lax.stop_gradient(x)
    magnitude = jnp.abs(value)
    dropped, lift = np.uint32(0xFFFF), jnp.zeros_like(magnitude)
    if dtype == jnp.float16:
        # Subnormals are spaced like the lowest normal numbers, so they are rounded among those.
        dropped = np.uint32(0x1FFF)
        lift = jnp.where(magnitude < _SMALLEST_NORMAL_FLOAT16, _SMALLEST_NORMAL_FLOAT16, lift)
    bits = jax.lax.bitcast_convert_type(magnitude + lift, jnp.uint32)
    bits = (bits + (noise & dropped)) & ~dropped
    rounded = jnp.copysign(jax.lax.bitcast_convert_type(bits, jnp.float32) - lift, value)
    return jnp.where(jnp.isfinite(value), rounded - (value - x), x).astype(dtype)
