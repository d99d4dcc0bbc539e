"""Runs the CUDA kernels on the CPU. docs/cuda.md says how it works and how to build it."""

import ctypes
import functools
import os
import unittest
from pathlib import Path

from jsparse._native import libraries

_LIBRARY = "lib/libjsparse_emulator.so"


def built(name):
    """A file of the emulator's build. Skips the test unless there is such a build."""
    if not (folder := os.environ.get("JSPARSE_EMULATOR_BUILD")):
        raise unittest.SkipTest("needs the CUDA emulator: run `make test-cuda`")
    return Path(folder, name).resolve(strict=True)


@functools.cache
def on_the_cpu_client(name, path):
    """Loads a library of CUDA handlers so that XLA's CPU client can call them."""
    emulate = ctypes.CDLL(str(built(_LIBRARY))).jsparse_emulate
    emulate.restype, emulate.argtypes = ctypes.CFUNCTYPE(None), [ctypes.c_char_p, ctypes.c_void_p]
    return libraries.load(
        name, path, "cpu", name, lambda op, handler: emulate(op.encode(), handler)
    )


def load():
    return on_the_cpu_client("emulator", built(_LIBRARY))


class Counts(ctypes.Structure):
    """Executed instructions, as in emulator/counters.h."""

    _fields_ = tuple((n, ctypes.c_uint64) for n in ("mma", "async_copies", "float16_conversions"))


def take_counts():
    """What has been executed since the last call. Wait for any results first."""
    counts = Counts()
    ctypes.CDLL(str(built(_LIBRARY))).jsparse_take_counts(ctypes.byref(counts))
    return counts
