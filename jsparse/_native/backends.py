"""Chooses between a native kernel and the portable lowering."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jsparse._native.libraries import DEFAULTS, Library, LibraryError
from jsparse._native.partitioning import partitioned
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


def _old_gpus() -> list[str]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:  # the program is being lowered for another machine
        return []
    return [device.device_kind for device in devices if float(device.compute_capability) < 8]


@functools.cache
def _default_library(platform: str) -> Library | None:
    library = DEFAULTS[platform]
    if platform == "cuda" and (old := _old_gpus()):
        library = LibraryError(f"its kernels need compute capability 8.0, which a {old[0]} lacks.")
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
        scratch = []
        if self.library.scratch:
            scratch.append(self.library.scratch.aval(self.op, avals, ctx.avals_out, attributes))
        lowering = jax.ffi.ffi_lowering(
            self.library.targets[self.op],
            operand_output_aliases={i: o + len(scratch) for i, o in (aliases or {}).items()},
        )
        ctx = ctx.replace(avals_in=avals, avals_out=[*scratch, *ctx.avals_out])
        return list(lowering(ctx, *operands, **attributes))[len(scratch) :]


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
    op: str,
    *,
    portable: Callable[..., Any],
    native: Callable[..., Any],
    supports: Callable[..., bool] = lambda *avals: True,
    sharding: Callable[..., Axes] | None = None,
) -> None:
    """Registers the lowerings of a primitive that has a `backend` parameter.

    Args:
      primitive: the primitive.
      op: the name of its handler in the libraries.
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
        library = _library(backend, platform) if platform and supports(*ctx.avals_in) else None
        if library and op in library.targets:
            return native(Kernel(library, op), ctx, *operands, **params)
        function = in_automatic_mode(functools.partial(portable, **params), ctx.avals_out)
        return mlir.lower_fun(function, primitive.multiple_results)(ctx, *operands)

    for platform in (None, *DEFAULTS):
        rule: Any = functools.partial(lower, platform)
        rule = partitioned(primitive, rule, sharding) if sharding else rule
        mlir.register_lowering(primitive, rule, platform=platform)
