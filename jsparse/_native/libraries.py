"""Loads the shared libraries that hold the kernels."""

import ctypes
import dataclasses
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib.version

from jsparse import _native
from jsparse._native.rehearsal import Rehearser

# Slowest first.
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")

_SHARED_OPS = (
    "argmax_scatter_add",
    "attention",
    "attention_gradient",
    "attention_gradient_v2",
    "attention_v2",
    "clean_offsets",
    "ragged_dot",
    "ragged_outer",
    "row_max",
    "sddmm",
    "spgemm",
    "spmm",
    "update_rows",
)
# The handlers that each back end must have. A GPU sorts with XLA's kernels.
_PLANNED_OPS = ("planned_sddmm", "planned_spmm")
_CPU_OPS = (
    *_SHARED_OPS,
    *_PLANNED_OPS,
    "complex_spmm",
    "counting_sort",
    "spgemm_structure",
    "transposed_spmm",
    "unique_ids",
)
_CUDA_OPS = (*_SHARED_OPS, "bag_sum", "marked_sddmm", "marked_spmm")
_OPS = sorted({*_CPU_OPS, *_CUDA_OPS})
# Exported programs name their targets, so a change to a handler's operands needs a new version.
# That is an op of its own, whose name ends with the version, and the old one stays.
_VERSION = re.compile(r"_v\d+$")
# For the same reason, these ops keep the names under which their targets were released.
_RELEASED_NAMES = {
    "argmax_scatter_add": "credit",
    "counting_sort": "group",
    "unique_ids": "distinct",
}
_REINSTALL = "Reinstall jsparse with `pip install .` (in a checkout, `pip install -e .`)"


class LibraryError(RuntimeError):
    """A library cannot be used. The message gives the cause and the fix."""


@dataclasses.dataclass(frozen=True)
class Library:
    """One back end's kernels, registered with XLA."""

    name: str
    platform: str
    targets: dict[str, str] = dataclasses.field(compare=False, repr=False)
    handle: ctypes.CDLL = dataclasses.field(compare=False, repr=False)
    # Set if it has the CUDA kernels, whose handlers take scratch memory as their first result.
    rehearser: Rehearser | None = dataclasses.field(compare=False, repr=False)

    @property
    def has_cuda_kernels(self) -> bool:
        """Also true of the emulator, whose platform is the CPU."""
        return self.rehearser is not None


def find(name: str) -> Path:
    """The file of the library `name`."""
    override = os.environ.get("JSPARSE_LIBRARY_DIR")
    folders = [override] if override else list(_native.__path__)
    filename = f"libjsparse_{name}.so"
    for folder in folders:
        if (path := Path(folder, filename)).is_file():
            return path
    fix = "Correct or unset JSPARSE_LIBRARY_DIR" if override else _REINSTALL
    if name == "cuda":  # the fix depends on the driver, so `availability` adds it
        fix = "It is built only if nvcc is found"
    raise LibraryError(f"{filename} is not in {' or '.join(folders)}. {fix}.")


def target_name(op: str, prefix: str = "jsparse") -> str:
    return f"{prefix}_{_RELEASED_NAMES.get(op, op)}{'' if _VERSION.search(op) else '_v1'}"


def check_declared(op: str) -> None:
    """A misspelt op would otherwise get the portable lowering on every platform."""
    if op not in _OPS:
        raise ValueError(f"No back end declares the op {op!r}. They have: {', '.join(_OPS)}.")


def target_names() -> list[str]:
    """The custom calls that a program may hold, on any platform."""
    return list(map(target_name, _OPS))


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


@functools.cache
def _open(path: Path) -> ctypes.CDLL:
    try:
        handle = ctypes.CDLL(str(path))
    except OSError as error:
        raise LibraryError(f"{path} does not load ({error}). {_REINSTALL}.") from error
    handle.jsparse_jaxlib_version.restype = ctypes.c_char_p
    built, running = handle.jsparse_jaxlib_version().decode(), jaxlib.version.__version__
    # Registering such a handler would stop JAX itself from starting.
    if _release(built) > _release(running):
        raise LibraryError(
            f"{path.name} was built for jaxlib {built}, which is newer than the installed "
            f"{running}. {_REINSTALL}, with build isolation."
        )
    return handle


@functools.cache
def load(
    name: str,
    path: Path,
    platform: str,
    prefix: str = "jsparse",
    wrap: Callable[[str, Any], Any] = lambda op, handler: handler,
) -> Library:
    """Registers the ops of the library's back end as targets `<prefix>_<op>_v<version>`.

    XLA calls `wrap(op, handler)`, which is how the CUDA emulator stands in for a GPU.
    """
    handle = _open(path)
    rehearser = Rehearser(handle) if hasattr(handle, "jsparse_rehearse") else None
    targets = {op: target_name(op, prefix) for op in (_CUDA_OPS if rehearser else _CPU_OPS)}
    if missing := [op for op in targets if not hasattr(handle, f"jsparse_{op}")]:
        raise LibraryError(
            f"{path} lacks {', '.join(missing)}, so it is from another version. {_REINSTALL}."
        )
    for op, target in targets.items():
        stages = {"execute": jax.ffi.pycapsule(wrap(op, getattr(handle, f"jsparse_{op}")))}
        if op in _PLANNED_OPS:
            stages["instantiate"] = jax.ffi.pycapsule(handle.jsparse_instantiate_plans)
        jax.ffi.register_ffi_target(
            target, stages, platform="CUDA" if platform == "cuda" else platform
        )
    return Library(name, platform, targets, handle, rehearser)


def supported_instruction_sets() -> list[str]:
    """The instruction sets that this processor can run, slowest first."""
    supports = _open(find("baseline")).jsparse_cpu_supports
    supports.restype, supports.argtypes = ctypes.c_bool, [ctypes.c_char_p]
    return [isa for isa in INSTRUCTION_SETS if supports(isa.encode())]


def _load_cpu() -> Library:
    supported = supported_instruction_sets()
    isa = os.environ.get("JSPARSE_ISA") or supported[-1]
    if isa not in supported:
        raise ValueError(
            f"jsparse: JSPARSE_ISA is {isa!r}, but this processor runs {', '.join(supported)}. "
            "Set it to one of those, or unset it."
        )
    return load(isa, find(isa), "cpu")


def _load_cuda() -> Library:
    # This needs no driver: the targets wait in a queue until JAX starts its CUDA back end.
    return load("cuda", find("cuda"), "cuda")


def _load_defaults() -> dict[str, Library | LibraryError]:
    defaults: dict[str, Library | LibraryError] = {}
    for platform, loader in {"cpu": _load_cpu, "cuda": _load_cuda}.items():
        try:
            defaults[platform] = loader()
        except LibraryError as error:
            defaults[platform] = error
    return defaults


# By platform. Loaded on import, since a deserialised program needs its targets without tracing.
DEFAULTS = _load_defaults()
