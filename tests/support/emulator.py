"""Runs the CUDA kernels on the CPU. docs/cuda.md says how it works and how to build it."""

import ctypes
import functools
import os
import unittest
from pathlib import Path

from jsparse._native import libraries


def built(name):
    """A file of the emulator's build. Skips the test unless there is such a build."""
    if not (folder := os.environ.get("JSPARSE_EMULATOR_BUILD")):
        raise unittest.SkipTest("needs the CUDA emulator: run `make test-cuda`")
    return Path(folder, name).resolve(strict=True)


@functools.cache
def load():
    """The CUDA library's handlers and kernels, as a library for the CPU platform."""
    path = built("lib/libjsparse_emulator.so")
    emulate = ctypes.CDLL(str(path)).jsparse_emulate
    emulate.restype, emulate.argtypes = ctypes.CFUNCTYPE(None), [ctypes.c_char_p, ctypes.c_void_p]
    return libraries.load(
        "emulator", path, "cpu", "emulator", lambda op, handler: emulate(op.encode(), handler)
    )
