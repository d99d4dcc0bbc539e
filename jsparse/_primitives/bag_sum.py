"""bag_sum: a lookup as one CUDA call, with no array of offsets or weights to make first.

Only the lowering of `pool` binds it, so it needs no derivatives and no sharding.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching, mlir

from jsparse._native.backends import Kernel
from jsparse._primitives import axes

bag_sum_p = axes.new_primitive("bag_sum")

# Offsets, ids, weights and the table.
_CORE_RANKS = (1, 1, 1, 2)


def bag_sum(
    kernel: Kernel, table: jax.Array, ids: jax.Array, offsets: jax.Array, weights: Any, bags: int
) -> jax.Array:
    """[bags, dim]. With empty offsets, the bags share the ids equally. Weights may be None."""
    weights = jnp.zeros(0, table.dtype) if weights is None else weights
    operands = axes.vary_together(offsets, ids, weights, table)
    return bag_sum_p.bind(*operands, kernel=kernel, bags=bags)


def _abstract_eval(*avals: Any, bags: int, **_: Any) -> Any:
    table = avals[-1]
    batch = axes.broadcast_batch("embedding_bag", avals, _CORE_RANKS)
    return axes.result_aval(avals, [*batch, axes.Axis(bags), axes.axes_of(table)[-1]], table.dtype)


def _batch(operands: Any, mapped: Any, **params: Any) -> tuple[jax.Array, int]:
    operands, mapped = axes.map_together(operands, mapped, 2)  # the offsets and the ids
    return bag_sum_p.bind(*axes.lead_with_mapped_axis(operands, mapped, _CORE_RANKS), **params), 0


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, kernel: Kernel, bags: int) -> Any:
    return kernel.emit(ctx, operands, ctx.avals_in)


bag_sum_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[bag_sum_p] = _batch
mlir.register_lowering(bag_sum_p, _lower)
