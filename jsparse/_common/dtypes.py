"""The dtypes and the precision in which ops compute."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._native import compat

# Values of JAX's `default_matmul_precision`. The others need more bits than tf32 has.
_TF32 = ("high", "tensorfloat32", "TF32_TF32_F32")
_LESS_THAN_TF32 = (
    *("default", "bfloat16", "F16_F16_F16", "F16_F16_F32", "BF16_BF16_BF16", "BF16_BF16_F32"),
    *(f"ANY_F8_ANY_F8_{sums}{fast}" for sums in ("F32", "ANY") for fast in ("", "_FAST_ACCUM")),
)


def is_numeric(dtype: Any) -> bool:
    """Whether JAX computes with it. NumPy counts time spans and long doubles as numbers too."""
    if jnp.issubdtype(dtype, jnp.number):
        return dtype.type not in (np.timedelta64, np.longdouble, np.clongdouble)
    return dtype == jnp.bool_


def is_half(dtype: Any) -> bool:
    return dtype in (jnp.float16, jnp.bfloat16)


def accumulator_dtype(dtype: Any) -> Any:
    """The dtype in which sums of `dtype` are formed."""
    if dtype == jnp.bool_:
        return jnp.dtype("int32")
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32:
        return jnp.dtype("float32")
    return jnp.dtype(dtype)


def real_dtype(dtype: Any) -> Any:
    """The dtype of the parts of a complex `dtype`. Any other dtype is its own."""
    return jnp.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.complexfloating) else dtype


def default_precision() -> jax.lax.Precision:
    """Full precision, unless JAX's `default_matmul_precision` setting asks for tf32 or less."""
    return precision_named(compat.matmul_precision_setting())


def precision_named(setting: str | None) -> jax.lax.Precision:
    """For a value of that setting, which may be the name of an algorithm preset."""
    if setting in _LESS_THAN_TF32:
        return jax.lax.Precision.DEFAULT
    return jax.lax.Precision.HIGH if setting in _TF32 else jax.lax.Precision.HIGHEST


def allows_tf32(precision: jax.lax.Precision) -> bool:
    return precision != jax.lax.Precision.HIGHEST
