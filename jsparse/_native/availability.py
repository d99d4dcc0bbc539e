"""Whether this machine can run a platform's library, and what to do if it cannot."""

import ctypes
from typing import Any

import jax

from jsparse._native.libraries import DEFAULTS, Library, LibraryError

# A CUDA release, as (major, minor).
_Version = tuple[int, int]

# That of the nvcc which JSPARSE_CUDA=ON fetches.
_FETCHED_VERSION = (13, 0)


def local_devices(platform: str) -> list[Any]:
    """There may be none, as when a program is lowered for another machine."""
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return []


def usable_library(platform: str) -> Library | LibraryError:
    """The library of `platform`, or else why it cannot be used, with the fix."""
    library = DEFAULTS[platform]
    if platform != "cuda":
        return library
    cards = local_devices("cuda")
    for card in cards:
        if float(card.compute_capability) < 8:
            return LibraryError(
                f"The kernels need compute capability 8.0, which a {card.device_kind} lacks. If "
                "there are newer cards, hide this one with CUDA_VISIBLE_DEVICES."
            )
    if isinstance(library, LibraryError):
        return LibraryError(f"{library} {_how_to_build(_driver_version())}")
    for card in cards:
        if reason := _probe(library, card):
            return LibraryError(_explain(library, card, reason))
    return library


def _probe(library: Library, card: Any) -> str:
    """Why the card cannot load the kernels, or nothing if it can."""
    probe = library.handle.jsparse_probe
    probe.restype = ctypes.c_char_p
    return (probe(card.local_hardware_id) or b"").decode()


def _explain(library: Library, card: Any, reason: str) -> str:
    built, driver = _as_version(library.handle.jsparse_cuda_version()), _driver_version()
    cause = f"A {card.device_kind} cannot load the kernels ({reason})."
    if driver and driver < built:
        return (
            f"{cause} They were built with CUDA {_dotted(built)}, and the driver is for CUDA "
            f"{_dotted(driver)}. {_use_older_nvcc(driver)}"
        )
    architecture = card.compute_capability.replace(".", "")
    return (
        f"{cause} Reinstall jsparse with machine code for that card: `pip install . -C "
        f"cmake.define.JSPARSE_CUDA_ARCHITECTURES={architecture}`."
    )


def _how_to_build(driver: _Version | None) -> str:
    if driver and driver < _FETCHED_VERSION:
        return f"The driver is for CUDA {_dotted(driver)}. {_use_older_nvcc(driver)}"
    return "Reinstall jsparse with `JSPARSE_CUDA=ON pip install .`, which needs no CUDA toolkit."


def _use_older_nvcc(driver: _Version) -> str:
    return (
        "Install an nvcc that is no newer, as with `conda install -c conda-forge "
        f"'cuda-nvcc<{driver[0]}.{driver[1] + 1}'`, and reinstall jsparse with "
        "`CUDACXX=<that nvcc> pip install .`; or else update the driver and reinstall."
    )


def _driver_version() -> _Version | None:
    """The newest CUDA that the driver supports, if there is a driver."""
    number = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return None if failed else _as_version(number.value)


def _as_version(number: int) -> _Version:
    return number // 1000, number % 1000 // 10


def _dotted(version: _Version) -> str:
    return "{}.{}".format(*version)
