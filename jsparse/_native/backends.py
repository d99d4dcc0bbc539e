"""Chooses between a native kernel and the portable lowering."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jsparse._native import availability, scratch
from jsparse._native.libraries import DEFAULTS, Library, LibraryError, check_declared
from jsparse._native.partitioning import partitioned
from jsparse._native.rehearsal import Rehearsal
from jsparse._native.shards import Axes

# A Library stands for itself, which is how tests reach each instruction set.
Backend = Literal["native", "portable"] | Library

NATIVE_DTYPES = tuple(map(jnp.dtype, ("float32", "float64", "bfloat16", "float16")))

# Part of jit's cache key, so a change retraces. Primitives carry the value as a parameter.
_current = jax.make_user_context("native")


def backend(name: Literal["native", "portable"]) -> AbstractContextManager[None]:
    """Chooses how the ops traced inside a `with` block are computed.

    Args:
      name: "native", the default, uses the CPU and CUDA kernels, and portable code for other
        platforms and for complex and integer dtypes. "portable" uses plain `jax.lax` code
        everywhere, which is slow but makes a good second opinion.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.eye(2))
      >>> with jsparse.backend("portable"):
      ...     print(A @ jnp.ones(2))
      [1. 1.]
    """
    if not isinstance(name, str) or name not in ("native", "portable"):
        raise ValueError(f"backend: expected 'native' or 'portable', got {name!r}.")
    return _current(name)


def use_library(library: Library) -> AbstractContextManager[None]:
    """Like `backend`, but for one particular library."""
    return _current(library)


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

    def rehearse(
        self, operands: Sequence[Any], results: Sequence[Any], attributes: Mapping[str, Any]
    ) -> Rehearsal | None:
        """What a CUDA op needs for these abstract values, unless a shape is symbolic."""
        rehearser = self.library.rehearser
        return rehearser.rehearse(self.op, operands, results, attributes) if rehearser else None

    def emit(
        self,
        ctx: mlir.LoweringRuleContext,
        operands: Sequence[mlir.ir.Value],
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
            return list(lowering(ctx.replace(avals_in=avals), *operands, **attributes))
        if rehearsal := self.rehearse(avals, ctx.avals_out, attributes):
            space = scratch.of_size(max(rehearsal.scratch_bytes, 1))
        else:
            space = scratch.upper_bound(self.op, avals, ctx.avals_out, attributes)
        lowering = jax.ffi.ffi_lowering(
            target, operand_output_aliases={i: o + 1 for i, o in aliases.items()}
        )
        ctx = ctx.replace(avals_in=avals, avals_out=[space, *ctx.avals_out])
        _, *results = lowering(ctx, *map(_own_buffer, operands), **attributes)
        return list(map(_own_buffer, results))


def _barrier(array: Any) -> Any:
    return stablehlo.OptimizationBarrierOp([array]).results[0]


def unfoldable_indices(operands: Sequence[Any], avals: Sequence[Any]) -> tuple[Any, ...]:
    """Hides whether index operands are constants. XLA would fold the work on them, very slowly."""
    pairs = zip(operands, avals, strict=True)
    return tuple(_barrier(array) if aval.dtype == jnp.int32 else array for array, aval in pairs)


def _own_buffer(array: Any) -> Any:
    """Stops XLA's GPU compiler from passing `array` to a custom call as a slice of another.

    It would do so even if the slice were misaligned, or the result then overlapped an operand.
    """
    return _barrier(array)


def find_kernel(backend: Backend, platform: str | None, op: str) -> Kernel | None:
    """The kernel for `op`, if this back end has one on this platform."""
    check_declared(op)
    library = _library(backend, platform) if platform else None
    return Kernel(library, op) if library and op in library.targets else None


def register_on_each_platform(primitive: Primitive, rule_for: Callable[[str | None], Any]) -> None:
    """Registers `rule_for(platform)`, where None stands for the platforms that have no library."""
    for platform in (None, *DEFAULTS):
        mlir.register_lowering(primitive, rule_for(platform), platform=platform)


def in_automatic_mode(function: Callable[..., Any], avals_out: Sequence[Any]) -> Any:
    """Lets `function` index and reshape freely when the mesh has explicit axes."""
    shardings = [aval.sharding for aval in avals_out]
    if not shardings[0].mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(
        function,
        axes=shardings[0].mesh.explicit_axes,
        out_sharding=shardings[0] if len(shardings) == 1 else tuple(shardings),
    )


def register_lowerings(
    primitive: Primitive,
    op: str | None,
    *,
    portable: Callable[..., Any],
    native: Callable[..., Any],
    supports: Callable[..., bool] = lambda *avals: True,
    sharding: Callable[..., Axes] | None = None,
) -> None:
    """Registers the lowerings of a primitive that has a `backend` parameter.

    Args:
      primitive: the primitive.
      op: the name of its handler in the libraries, or None if it is meant to have none.
      portable: `portable(*arrays, **params)` computes it with JAX.
      native: `native(kernel, ctx, *operands, **params)` emits the call to a `Kernel`.
      supports: whether the kernels take operands of these abstract values.
      sharding: `sharding(*avals, **params)` gives its `Axes`. Without, each device does all of it.
    """

    def lower(
        platform: str | None,
        ctx: mlir.LoweringRuleContext,
        *operands: mlir.ir.Value,
        backend: Backend,
        **params: Any,
    ) -> Any:
        if op and supports(*ctx.avals_in) and (kernel := find_kernel(backend, platform, op)):
            return native(kernel, ctx, *operands, **params)
        function = in_automatic_mode(functools.partial(portable, **params), ctx.avals_out)
        operands = unfoldable_indices(operands, ctx.avals_in)
        return mlir.lower_fun(function, primitive.multiple_results)(ctx, *operands)

    def rule_for(platform: str | None) -> Any:
        rule = functools.partial(lower, platform)
        return partitioned(primitive, rule, sharding) if sharding else rule

    register_on_each_platform(primitive, rule_for)
