"""group: a stable sort of positions by small integer keys. It builds traced patterns."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching, mlir

from jsparse._native.backends import Kernel, current_backend, register_lowerings
from jsparse._native.shards import Axes
from jsparse._primitives import axes

group_p = axes.new_primitive("group", multiple_results=True)


def group(keys: jax.Array, groups: int) -> tuple[jax.Array, jax.Array]:
    """Sorts the positions of int32 `keys` by key. Keys outside [0, groups) go last.

    Returns:
      `offsets` [groups + 1] and `order`, where `order[offsets[g]:offsets[g + 1]]` are the positions
      of the key g, ascending.
    """
    offsets, order = group_p.bind(keys, groups=groups, backend=current_backend())
    return offsets, order


def _abstract_eval(keys: Any, *, groups: int, **_: Any) -> list[Any]:
    *batch, positions = axes.axes_of(keys)
    return [
        axes.result_aval([keys], [*batch, axes.Axis(size)], keys.dtype)
        for size in (groups + 1, positions.size)
    ]


def _batch(operands: Any, mapped: Any, **params: Any) -> tuple[Any, tuple[int, int]]:
    return group_p.bind(jnp.moveaxis(operands[0], mapped[0], 0), **params), (0, 0)


def _portable_single(keys: jax.Array, *, groups: int) -> tuple[jax.Array, jax.Array]:
    keys = jnp.where((keys >= 0) & (keys < groups), keys, groups)
    counts = jnp.zeros(groups + 1, jnp.int32).at[keys].add(1)
    order = jnp.argsort(keys, stable=True, dtype=jnp.int32)
    return jnp.cumsum(counts, dtype=jnp.int32) - counts, order


def _portable(keys: jax.Array, **params: Any) -> Any:
    return axes.map_batch_axes(functools.partial(_portable_single, **params), [keys], [1])


def _native(kernel: Kernel, ctx: mlir.LoweringRuleContext, keys: Any, **_: Any) -> Any:
    return kernel.emit(ctx, [keys], ctx.avals_in)


group_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[group_p] = _batch
# Only the CPU has a kernel. A GPU uses XLA's sort, which is a radix sort for long lists.
register_lowerings(
    group_p,
    "group",
    portable=_portable,
    native=_native,
    sharding=lambda *_, **__: Axes(["."], ["."] * 2),
)
