"""Runs the CUDA kernels on the CPU. docs/cuda.md says how it works and how to build it."""

import contextlib
import ctypes
import functools
import os
import unittest
from pathlib import Path

import jax

from jsparse._native import libraries, rehearsal

_LIBRARY = "lib/libjsparse_emulator.so"
# The shared memory of one multiprocessor.
CARDS = {"h100": 228 << 10, "a100": 164 << 10, "rtx4090": 100 << 10}


def built(name):
    """A file of the emulator's build. Skips the test unless there is such a build."""
    if not (folder := os.environ.get("JSPARSE_EMULATOR_BUILD")):
        raise unittest.SkipTest("needs the CUDA emulator: run `make test-cuda`")
    return Path(folder, name).resolve(strict=True)


@functools.cache
def on_the_cpu_client(name, path, prefix=None):
    """Loads a library of CUDA handlers so that XLA's CPU client can call them."""
    emulate = ctypes.CDLL(str(built(_LIBRARY))).jsparse_emulate
    emulate.restype, emulate.argtypes = ctypes.CFUNCTYPE(None), [ctypes.c_char_p, ctypes.c_void_p]
    return libraries.load(
        name, path, "cpu", prefix or name, lambda op, handler: emulate(op.encode(), handler)
    )


def load(prefix=None):
    return on_the_cpu_client("emulator", built(_LIBRARY), prefix)


@contextlib.contextmanager
def card(name):
    """Emulates this card, and then an H100 again. Wait for any results before leaving."""
    set_bytes = load().handle.jsparse_set_multiprocessor_bytes
    set_bytes(CARDS[name])
    try:
        yield
    finally:
        set_bytes(CARDS["h100"])


def call_at(op, operands, results, attributes, addresses):
    """Runs a handler on buffers at these addresses, and returns its error. Scratch is a result."""
    handle = load().handle
    handle.jsparse_call_at.restype = ctypes.c_char_p
    description = rehearsal._describe(operands, results, attributes).encode()
    pointers = (ctypes.c_void_p * len(addresses))(*addresses)
    return handle.jsparse_call_at(getattr(handle, f"jsparse_{op}"), description, pointers).decode()


class Counts(ctypes.Structure):
    """As in emulator/counters.h."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("mma", "async_copies", "float16_conversions", "pack_loads"),
            *("launches", "most_shared_bytes", "card_queries"),
        )
    )


def take_counts():
    """What has been executed since the last call. Wait for any results first."""
    counts = Counts()
    ctypes.CDLL(str(built(_LIBRARY))).jsparse_take_counts(ctypes.byref(counts))
    return counts


def counted(function, *arguments):
    """The result of `function`, and what it executed."""
    take_counts()
    return jax.device_get(function(*arguments)), take_counts()
