"""Batch axes, shardings and `shard_map` types, as the primitives share them.

An operand has some batch axes and then a fixed number of its own, its core rank. Batch axes
broadcast as in NumPy, so a shared operand is never copied.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import xla
from jax.sharding import PartitionSpec


class Axis(NamedTuple):
    size: int
    spec: Any = None  # the explicit mesh axes that it is sharded over


def new_primitive(name: str, *, multiple_results: bool = False) -> Primitive:
    primitive = Primitive(f"jsparse_{name}")
    primitive.multiple_results = multiple_results
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    return primitive


def _varying(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def vary_together(*arrays: Any) -> list[Any]:
    """Casts arrays to vary over the same `shard_map` axes, as a primitive's operands must.

    The cast's transpose is what sums a replicated operand's gradient across devices.
    """
    own = [_varying(jax.typeof(array)) for array in arrays]
    union = frozenset().union(*own)
    return [
        array if axes == union else jax.lax.pcast(array, tuple(union - axes), to="varying")
        for array, axes in zip(arrays, own, strict=True)
    ]


def replicated(array: Any) -> Any:
    """`array` whole on each device, as gathering from it needs if the mesh has explicit axes."""
    if not isinstance(array, jax.Array) or not any(jax.typeof(array).sharding.spec):
        return array
    return jax.sharding.reshard(array, jax.typeof(array).sharding.update(spec=PartitionSpec()))


def axes_of(aval: Any) -> list[Axis]:
    return [Axis(*axis) for axis in zip(aval.shape, aval.sharding.spec, strict=True)]


def broadcast_batch(op: str, avals: Sequence[Any], core_ranks: Sequence[int]) -> list[Axis]:
    """The batch axes of the result."""
    batches = [
        axes_of(aval)[: aval.ndim - rank] for aval, rank in zip(avals, core_ranks, strict=True)
    ]
    shape = jnp.broadcast_shapes(*(tuple(axis.size for axis in batch) for batch in batches))
    result = []
    for position in range(-len(shape), 0):
        specs = {batch[position].spec for batch in batches if len(batch) >= -position} - {None}
        if len(specs) > 1:
            raise TypeError(
                f"{op}: a batch axis is sharded over {' and '.join(sorted(map(str, specs)))} in "
                "different operands. Give them one sharding with jax.sharding.reshard."
            )
        result.append(Axis(shape[position], specs.pop() if specs else None))
    return result


def result_aval(operands: Sequence[Any], axes: Sequence[Axis], dtype: Any) -> Any:
    """An abstract value on the operands' mesh that varies over the same manual axes."""
    like = next((aval for aval in operands if not aval.sharding.mesh.empty), operands[0])
    varying = frozenset().union(*map(_varying, operands))
    return like.update(
        shape=tuple(axis.size for axis in axes),
        dtype=dtype,
        weak_type=False,
        sharding=like.sharding.update(spec=PartitionSpec(*(axis.spec for axis in axes))),
        manual_axis_type=like.manual_axis_type.update(varying=varying),
    )


def lead_with_mapped_axis(
    operands: Sequence[Any], mapped: Sequence[int | None], core_ranks: Sequence[int]
) -> list[Any]:
    """Makes `vmap`'s axis the first batch axis. Unmapped operands stay as they are."""
    ranks = [
        operand.ndim - core - (axis is not None)
        for operand, axis, core in zip(operands, mapped, core_ranks, strict=True)
    ]
    return [
        operand
        if axis is None
        else jnp.expand_dims(jnp.moveaxis(operand, axis, 0), range(1, 1 + max(ranks) - rank))
        for operand, axis, rank in zip(operands, mapped, ranks, strict=True)
    ]


def map_all(operands: Sequence[Any], mapped: Sequence[int | None]) -> list[Any]:
    """Makes `vmap`'s axis the first of every operand, for kernels that do not broadcast."""
    size = next(x.shape[axis] for x, axis in zip(operands, mapped, strict=True) if axis is not None)
    return [
        jax.lax.broadcast(operand, (size,)) if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, mapped, strict=True)
    ]


def shared_axes(shape: Sequence[int], full: Sequence[int]) -> tuple[int, ...]:
    """The axes along which `shape` is broadcast to `full`, counted from the end."""
    return tuple(
        axis
        for axis in range(-len(full), 0)
        if full[axis] != 1 and (-axis > len(shape) or shape[axis] == 1)
    )


def as_cotangent(array: jax.Array, aval: Any) -> jax.Array:
    """Sums over the axes along which `aval` was broadcast, and takes on its type."""
    if axes := shared_axes(aval.shape, array.shape):
        array = array.sum(axes, keepdims=True)
    array = jnp.squeeze(array, tuple(range(array.ndim - aval.ndim))).astype(aval.dtype)
    if jax.typeof(array).sharding.spec != aval.sharding.spec:
        array = jax.sharding.reshard(array, aval.sharding)
    return array


def map_batch_axes(
    function: Callable[..., Any], operands: Sequence[jax.Array], core_ranks: Sequence[int]
) -> Any:
    """Applies a function of core operands along their broadcast batch axes."""
    ranks = [operand.ndim - core for operand, core in zip(operands, core_ranks, strict=True)]
    rank = max(ranks)
    if rank == 0:
        return function(*operands)
    outer = [operand.shape[0] for operand, own in zip(operands, ranks, strict=True) if own == rank]
    size = next((size for size in outer if size != 1), 1)
    inner, in_axes = [], []
    for operand, own in zip(operands, ranks, strict=True):
        is_mapped = own == rank and operand.shape[0] == size
        inner.append(operand[0] if own == rank and not is_mapped else operand)
        in_axes.append(0 if is_mapped else None)
    return jax.vmap(lambda *xs: map_batch_axes(function, xs, core_ranks), tuple(in_axes))(*inner)
