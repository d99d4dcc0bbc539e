"""clean_offsets: makes traced offsets rise, and stay within what they index."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching, mlir

from jsparse._native.backends import Kernel, current_backend, register_lowerings
from jsparse._native.shards import Axes
from jsparse._primitives import axes

clean_offsets_p = axes.new_primitive("clean_offsets")


def clean_offsets(offsets: jax.Array, limit: int) -> jax.Array:
    """The running maximum of int32 `offsets`, clipped to [0, limit]."""
    if jax.export.is_symbolic_dim(limit):
        return _portable(offsets, limit=limit)
    return clean_offsets_p.bind(axes.replicated(offsets), limit=limit, backend=current_backend())


def _abstract_eval(offsets: Any, **_: Any) -> Any:
    return axes.result_aval([offsets], axes.axes_of(offsets), offsets.dtype)


def _batch(operands: Any, mapped: Any, **params: Any) -> tuple[jax.Array, int]:
    return clean_offsets_p.bind(*axes.map_all(operands, mapped), **params), 0


def _portable(offsets: jax.Array, *, limit: Any) -> jax.Array:
    return jax.lax.cummax(jnp.clip(offsets, 0, limit), offsets.ndim - 1)


def _native(kernel: Kernel, ctx: mlir.LoweringRuleContext, offsets: Any, *, limit: int) -> Any:
    return kernel.emit(ctx, [offsets], ctx.avals_in, limit=np.int64(limit))


clean_offsets_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[clean_offsets_p] = _batch
register_lowerings(
    clean_offsets_p,
    "clean_offsets",
    portable=_portable,
    native=_native,
    sharding=lambda *_, **__: Axes(["."], ["."]),
)
