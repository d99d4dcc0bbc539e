"""Chooses between a native kernel and the portable lowering."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._native import availability, compat, scratch
from jsparse._native.compat import LoweringContext
from jsparse._native.libraries import Library, LibraryError, check_declared
from jsparse._native.rehearsal import Rehearsal

# A Library stands for itself, which is how tests reach each instruction set.
Backend = Literal["native", "portable"] | Library

NATIVE_DTYPES = tuple(map(jnp.dtype, ("float32", "float64", "bfloat16", "float16")))

# Part of jit's cache key, so a change retraces. Primitives carry the value as a parameter.
_current = jax.make_user_context("native")


def backend(name: Literal["native", "portable"]) -> AbstractContextManager[None]:
    """Chooses whether the ops inside a `with` block run on native kernels or on plain JAX code.

    Args:
      name: "native", the default, uses the CPU and CUDA kernels, and portable code for other
        platforms and for integer dtypes. "portable" uses plain `jax.lax` code everywhere, which
        is slow, but gives an independent result to compare with.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.eye(2))
      >>> with jsparse.backend("portable"):
      ...     print(A @ jnp.ones(2))
      [1. 1.]
    """
    if not isinstance(name, str) or name not in ("native", "portable"):
        raise ValueError(f"backend: expected 'native' or 'portable', got {name!r}.")
    return _current(name)


def use_backend(choice: Backend) -> AbstractContextManager[None]:
    """Like `backend`, but it also takes one particular library."""
    return _current(choice)


def current_backend() -> Backend:
    return _current.value


@functools.cache
def _default_library(platform: str) -> Library | None:
    library = availability.usable_library(platform)
    if isinstance(library, LibraryError):
        warnings.warn(
            f"jsparse is using its much slower portable lowering on {platform}: {library}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return library


def _library(backend: Backend, platform: str) -> Library | None:
    if isinstance(backend, Library) and backend.platform == platform:
        return backend
    return None if backend == "portable" else _default_library(platform)


class Kernel(NamedTuple):
    """An op of one library, while a primitive is being lowered."""

    library: Library
    op: str

    def variant(self, prefix: str) -> "Kernel":
        """The same op, through a handler that is told more about the pattern."""
        return self._replace(op=f"{prefix}_{self.op}")

    def rehearse(
        self, operands: Sequence[Any], results: Sequence[Any], attributes: Mapping[str, Any]
    ) -> Rehearsal | None:
        """What a CUDA op needs for these abstract values, unless a shape is symbolic."""
        rehearser = self.library.rehearser
        return rehearser.rehearse(self.op, operands, results, attributes) if rehearser else None

    def emit(
        self,
        ctx: LoweringContext,
        operands: Sequence[Any],
        avals: Sequence[Any],
        aliases: Mapping[int, int] | None = None,
        **attributes: Any,
    ) -> Any:
        """Emits the custom call. Its results are the primitive's.

        `aliases` maps the positions of operands to those of the results that overwrite them.
        """
        target, aliases = self.library.targets[self.op], aliases or {}
        if not self.library.has_cuda_kernels:
            lowering = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases)
            return list(lowering(compat.retyped(ctx, avals), *operands, **attributes))
        if rehearsal := self.rehearse(avals, ctx.avals_out, attributes):
            space = scratch.of_size(max(rehearsal.scratch_bytes, 1))
        else:
            space = scratch.upper_bound(self.op, avals, ctx.avals_out, attributes)
        lowering = jax.ffi.ffi_lowering(
            target, operand_output_aliases={i: o + 1 for i, o in aliases.items()}
        )
        ctx = compat.retyped(ctx, avals, [space, *ctx.avals_out])
        _, *results = lowering(ctx, *map(_own_buffer, operands), **attributes)
        return list(map(_own_buffer, results))


def unfoldable_indices(operands: Sequence[Any], avals: Sequence[Any]) -> tuple[Any, ...]:
    """Hides whether index operands are constants. XLA would fold the work on them, very slowly."""
    pairs = zip(operands, avals, strict=True)
    return tuple(
        compat.optimization_barrier(array) if aval.dtype == jnp.int32 else array
        for array, aval in pairs
    )


def _own_buffer(array: Any) -> Any:
    """Stops XLA's GPU compiler from passing `array` to a custom call as a slice of another.

    It would do so even if the slice were misaligned, or the result then overlapped an operand.
    """
    return compat.optimization_barrier(array)


def find_kernel(backend: Backend, platform: str | None, op: str) -> Kernel | None:
    """The kernel for `op`, if this back end has one on this platform."""
    check_declared(op)
    library = _library(backend, platform) if platform else None
    return Kernel(library, op) if library and op in library.targets else None
