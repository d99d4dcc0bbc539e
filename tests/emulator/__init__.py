"""Runs the CUDA kernels on the CPU. docs/cuda.md says how it works and how to build it."""

import ctypes
import functools
import os
from pathlib import Path

from jsparse._native import libraries

BUILD = Path(
    os.environ.get("JSPARSE_EMULATOR_BUILD") or Path(__file__).parents[2] / "build" / "emulator"
)
LIBRARY = BUILD / "lib" / "libjsparse_emulator.so"
NOT_BUILT = "the CUDA emulator is not built; run `make emulator`"


@functools.cache
def load():
    """The CUDA library's handlers and kernels, as a library for the CPU platform."""
    emulate = ctypes.CDLL(str(LIBRARY)).jsparse_emulate
    emulate.restype, emulate.argtypes = ctypes.CFUNCTYPE(None), [ctypes.c_char_p, ctypes.c_void_p]
    return libraries.load(
        "emulator", LIBRARY, "cpu", "emulator", lambda op, handler: emulate(op.encode(), handler)
    )
