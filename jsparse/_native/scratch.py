"""Sizes the scratch memory that XLA allocates for a CUDA op."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

# Symbolic shapes cannot be rehearsed, so they get a bound: this many bytes for each element of the
# operands and results, and for a few more.
_BYTES_PER_ELEMENT = 16
_SPARE_ELEMENTS = 1 << 18

# XLA_FFI_DataType numbers these from 1.
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", None, None, "complex64", "bfloat16"),
)


def _code(dtype: Any) -> int:
    return _DTYPES.index(dtype.name) + 1


def _describe(
    operands: Sequence[Any], results: Sequence[Any], attributes: Mapping[str, Any]
) -> str:
    """A call in the format of csrc/ffi/detached.h."""
    lines = [
        " ".join(map(str, (kind, _code(aval.dtype), aval.ndim, *aval.shape)))
        for kind, avals in (("operand", operands), ("result", results))
        for aval in avals
    ]
    for name in sorted(attributes):
        value = np.asarray(attributes[name])
        lines.append(f"attribute {_code(value.dtype)} {name} {value.view(f'u{value.itemsize}')}")
    return "\n".join(lines)


def _bytes(*shape: Any) -> Any:
    return jax.core.ShapedArray(shape, np.dtype("uint8"))


def upper_bound(avals: Sequence[Any]) -> Any:
    """Scratch that is enough for any op on these operands and results."""
    return _bytes(sum(aval.size for aval in avals) + _SPARE_ELEMENTS, _BYTES_PER_ELEMENT)


class Scratch:
    """Asks a library what an op needs. It finds out by running the op without launching kernels."""

    def __init__(self, handle: ctypes.CDLL):
        self._handle = handle
        self._rehearse = handle.jsparse_scratch_bytes
        self._rehearse.restype = ctypes.c_char_p
        self._rehearse.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64)]

    def aval(
        self,
        op: str,
        operands: Sequence[Any],
        results: Sequence[Any],
        attributes: Mapping[str, Any],
    ) -> Any:
        """The abstract value of the call's extra result. Attributes must be scalars."""
        avals = [*operands, *results]
        if any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape):
            return upper_bound(avals)
        call = _describe(operands, [_bytes(0), *results], attributes)
        size = ctypes.c_int64()
        if error := self._rehearse(getattr(self._handle, f"jsparse_{op}"), call.encode(), size):
            raise ValueError(f"{error.decode()}.")
        return _bytes(max(size.value, 1))
