"""The operands of attention's primitives. Many are optional, so they go by name.

After its batch axes, each operand has the axes that its letters stand for, where "h" is the heads.

    q, k, v          [length, heads, dim]
    key_lengths      []
    the `Index`      [1 or heads, size], if there is a pattern. It may have no batch axes.
    limits           [4]: the queries' length, their offset, and the window before and after
    query_segments,
    key_segments     [length]
    mask, bias       [heads, queries, keys], or [heads, capacity, block rows, block columns]
    slopes           [heads]
    seeds            [heads, 2]

`limits` comes with any of the operands after it, and with any call that has no pattern. It selects
the second version of the kernels' targets.

All operands have the same batch axes, except that those of a mask or a bias may be 1. So may their
heads, queries and keys. A tangent or a gradient has the name of its operand, after a "d".
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._common.dtypes import accumulator_dtype
from jsparse._primitives import dims
from jsparse._primitives.index import Index

Operands = Mapping[str, Any]

INDEX = Index._fields
DIFFERENTIABLE = ("q", "k", "v", "bias", "slopes")
BROADCAST = ("mask", "bias", "dbias")
# The forward pass's results, which csrc/core/attention.h describes.
SAVED = ("out", "log_sum", "remainders")
LARGEST_OFFSET = 2**30

_AXES = {
    **dict.fromkeys(("q", "k", "v", "out", "dq", "dk", "dv", "dout"), ".h."),
    **dict.fromkeys(("log_sum", "remainders", "seeds"), "h."),
    **dict.fromkeys(("limits", "query_segments", "key_segments"), "."),
    **dict.fromkeys(("slopes", "dslopes"), "h"),
    **dict.fromkeys(INDEX, ".."),
    "key_lengths": "",
}


class Settings(NamedTuple):
    scale: float
    causal: bool
    precision: jax.lax.Precision
    block_shape: tuple[int, int] | None = None  # of the pattern
    window: int | None = None  # the most keys that a query's window holds, if that is known
    has_offset: bool = False
    soft_cap: float = 0.0
    dropout_rate: float = 0.0
    exact_log_sum: bool = False  # it is in natural units, and has remainders; needs `limits`


def saved_names(settings: Settings) -> tuple[str, ...]:
    return SAVED if settings.exact_log_sum else SAVED[:2]


def batch_shape(operands: Operands) -> tuple[Any, ...]:
    return operands["key_lengths"].shape


def axes(name: str, operands: Operands) -> str:
    """A letter for each axis after the batch axes, as a `ShardingRule` takes them."""
    if name in _AXES:
        return _AXES[name]
    return "h..." if is_in_blocks(name.removeprefix("d"), operands) else "h.."


def is_in_blocks(name: str, operands: Operands) -> bool:
    return bool(operands[name].ndim == len(batch_shape(operands)) + 4)


def in_one_run(array: jax.Array, batch: tuple[Any, ...]) -> jax.Array:
    """Broadcasts the batch axes between the array's own, since the kernels step through one run."""
    own = [axis for axis in range(len(batch)) if array.shape[axis] != 1]
    if len(own) < 2:
        return array
    run = slice(own[0], own[-1])
    return jnp.broadcast_to(
        array, (*array.shape[: run.start], *batch[run], *array.shape[run.stop :])
    )


def result_aval(name: str, avals: Operands) -> Any:
    """The type of one of `SAVED`, or of the gradient of one of `DIFFERENTIABLE`."""
    dense = {own: aval for own, aval in avals.items() if own not in INDEX}
    ranks = [len(axes(own, avals)) for own in dense]
    batch = dims.broadcast_batch("attention", list(dense.values()), ranks)
    queries, heads, _ = dims.dims_of(avals["q"])[-3:]
    if name == "out":
        shape, dtype = [*batch, queries, heads, dims.dims_of(avals["v"])[-1]], avals["q"].dtype
    elif name in SAVED:
        shape, dtype = [*batch, heads, queries], accumulator_dtype(avals["q"].dtype)
    else:
        own, dtype = dims.dims_of(avals[name]), avals[name].dtype
        leading = [a if a.size != b.size else b for a, b in zip(own, batch, strict=False)]
        shape = [*leading, *own[len(batch) :]]
    return dims.result_aval(list(avals.values()), shape, dtype)
