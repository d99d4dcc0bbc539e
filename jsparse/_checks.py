"""Argument checks that the whole library shares. Errors name the op, what it got and the fix."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse import _host

INT32_MAX = 2**31 - 1

# Concrete indices are NumPy arrays; traced ones are tracers.
Indices = np.ndarray | jax.Array


def is_traced(*arrays: Any) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def describe(value: Any) -> str:
    """A short description of any value, such as `float32[3, 4]` or `list`."""
    has_shape = isinstance(getattr(value, "shape", None), tuple)
    if has_shape and hasattr(value, "dtype") and not _is_scipy(value):
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    return "None" if value is None else type(value).__name__


def _is_scipy(value: Any) -> bool:
    return type(value).__module__.startswith("scipy.")


def is_numeric(dtype: Any) -> bool:
    """Whether JAX computes with it. NumPy counts time spans and long doubles as numbers too."""
    if jnp.issubdtype(dtype, jnp.number):
        return dtype.type not in (np.timedelta64, np.longdouble, np.clongdouble)
    return dtype == jnp.bool_


def _densifier(value: Any) -> str | None:
    """If `value` is any library's sparse matrix, the method that makes it dense."""
    if hasattr(value, "__dlpack__"):  # PyTorch's dense tensors have a to_dense too
        return None
    return next((name for name in ("to_dense", "toarray", "todense") if hasattr(value, name)), None)


def as_host_or_traced(op: str, name: str, value: Any) -> Any:
    """A tracer if `value` is or holds one, and otherwise a NumPy array of its own dtype."""
    array: Any
    if is_traced(value) or (isinstance(value, jax.Array) and not is_numeric(value.dtype)):
        array = value  # NumPy would refuse a PRNG key in its own words
    elif method := _densifier(value):
        raise TypeError(
            f"{op}: {name} must be dense, got a {type(value).__name__}. Convert it with "
            f".{method}({'num_rows' if type(value).__name__ == 'RowSparse' else ''})."
        )
    elif isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{op}: {name} is a masked array. Say what its masked elements hold, with "
            ".filled(value): 0 for data, or -1 for indices that are padding."
        )
    else:
        try:
            array = np.asarray(value)
            if not array.dtype.isnative:  # as files give, and JAX refuses
                array = array.astype(array.dtype.newbyteorder())
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"{op}: {name} is not a rectangular array: {error}") from None
    if not is_numeric(array.dtype):
        got = describe(value) if isinstance(value, np.ndarray | jax.Array) else type(value).__name__
        fix = " Convert it to one with a dtype that JAX has, such as float32, complex64 or int32."
        fix *= bool(array.ndim)  # None, or a function, cannot be converted
        raise TypeError(f"{op}: {name} must be an array of numbers, got {got}.{fix}")
    return array


def as_array(op: str, name: str, value: Any) -> jax.Array:
    """`value` as a JAX array. Integers that JAX would silently wrap are an error."""
    return _host.to_device(as_data(op, name, value))


def as_data(op: str, name: str, value: Any) -> Any:
    """Like `as_array`, but what is on the host stays there, in the dtype that JAX would give it."""
    if isinstance(value, jax.Array) and is_numeric(value.dtype):
        return value
    if isinstance(value, bool | int | float | complex):
        return jnp.asarray(value)  # weakly typed
    array = as_host_or_traced(op, name, value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if jnp.issubdtype(dtype, jnp.integer) and dtype != array.dtype and array.size:
        low, high = int(array.min()), int(array.max())
        if low < jnp.iinfo(dtype).min or high > jnp.iinfo(dtype).max:
            raise ValueError(
                f"{op}: {name} spans {low} to {high}, which does not fit {dtype}. Set "
                "jax_enable_x64, or convert it to floats, which rounds it."
            )
    return array.astype(dtype, copy=False)


def as_indices(op: str, name: str, value: Any, *, ndim: int | None = 1) -> Indices:
    """Integer indices, of their own width: nothing has been wrapped."""
    array = as_host_or_traced(op, name, value)
    if array.size == 0 and not is_traced(array):
        array = array.astype(np.int32)  # [] is float64 to NumPy
    if not jnp.issubdtype(array.dtype, jnp.integer):
        fix = "If it holds whole numbers, convert it with .astype(int)."
        if array.dtype == jnp.bool_:
            fix = "For the positions of a mask, use nonzero."
        raise TypeError(f"{op}: {name} must be integers, got {describe(array)}. {fix}")
    if ndim is not None and array.ndim != ndim:
        fix = " For a stack of them, use jax.vmap." if array.ndim > ndim else ""
        raise ValueError(
            f"{op}: {name} must have {ndim} {'axis' if ndim == 1 else 'axes'}, got "
            f"{describe(array)}.{fix}"
        )
    return array


def how_to_make_float(*arrays: Any) -> str:
    """The fix for arrays that must be real floating-point. A cast would drop an imaginary part."""
    if any(jnp.issubdtype(array.dtype, jnp.complexfloating) for array in arrays):
        return "Complex numbers are not supported here."
    return "Convert integers and booleans with .astype(jnp.float32)."


def check_range(
    op: str, name: str, indices: np.ndarray, bound: int, hint: str, low: int = 0
) -> None:
    """Requires `low <= indices < bound`."""
    if indices.size and (int(indices.min()) < low or int(indices.max()) >= bound):
        position = np.argwhere((indices < low) | (indices >= bound))[0]
        raise ValueError(
            f"{op}: {name}[{', '.join(map(str, position))}] is {indices[tuple(position)]}, outside "
            f"[0, {bound}). {hint}"
        )


def saturate_to_int32(indices: Indices) -> jax.Array:
    """int32 indices, in which any that do not fit have become the nearest that does."""
    own = jnp.iinfo(indices.dtype)
    xp, indices = _host.numpy_or_jax(indices)
    clipped = xp.clip(indices, max(own.min, -INT32_MAX), min(own.max, INT32_MAX))
    return _host.to_device(clipped.astype(np.int32))


# Jitted, so that the gather is dead code in an eager call too.
@_host.jit("bound", inline=False)
def report_to_checkify(indices: jax.Array, bound: int) -> None:
    """Lets `checkify.index_checks` report indices outside [0, bound).

    It instruments this gather, which is otherwise dead code. `checkify.debug_check` would instead
    add an effect, and with it some 50 microseconds, to every call of the user's function.
    """
    sharding = jax.typeof(indices).sharding
    jnp.zeros(max(bound, 1), bool).at[indices].get(
        wrap_negative_indices=False, out_sharding=sharding if sharding.mesh.explicit_axes else None
    )


def pad_out_of_range(indices: Indices, bound: int) -> jax.Array:
    """int32 indices, in which any outside [0, bound) have become the padding, -1."""
    narrow = _host.unfoldable(saturate_to_int32(indices))
    report_to_checkify(jnp.where(narrow == -1, 0, narrow), bound)
    return jnp.where((narrow >= 0) & (narrow < bound), narrow, -1)


def as_size(op: str, name: str, value: Any, *, minimum: int = 0) -> int:
    try:
        size = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        size = None
    if size is None:
        raise TypeError(f"{op}: {name} must be a Python integer, got {describe(value)}.")
    if size < minimum:
        raise ValueError(f"{op}: {name} must be at least {minimum}, got {size}.")
    return size


def as_shape(op: str, name: str, value: Any, *, minimum: int = 0) -> tuple[int, int]:
    if not isinstance(value, tuple | list | np.ndarray | jax.Array):
        raise TypeError(f"{op}: {name} must be a pair (rows, columns), got {value!r}.")
    if getattr(value, "ndim", 1) != 1 or len(value) != 2:
        raise ValueError(f"{op}: {name} must be a pair (rows, columns), got {value!r}.")
    rows, cols = (as_size(op, f"{name}[{i}]", value[i], minimum=minimum) for i in range(2))
    return rows, cols
