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

from jsparse._native.shards import mesh_axes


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


def specs_of(array: Any) -> tuple[Any, ...]:
    """The explicit mesh axes that each axis is sharded over."""
    return tuple(jax.typeof(array).sharding.spec)


def out_sharding(like: Any, specs: Sequence[Any] | None = None) -> Any:
    """JAX's argument of that name: `specs`, or else those of `like`, if its mesh is explicit."""
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return None
    return sharding if specs is None else sharding.update(spec=PartitionSpec(*specs))


def automatic(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that indexes and reshapes more freely than explicit mesh axes allow.

    Its results are whole on each device, except along the axes of an enclosing `vmap`.
    """

    @functools.wraps(function)
    def call(*arrays: Any, **static: Any) -> Any:
        own = functools.partial(function, **static)
        shardings = (out_sharding(leaf, ()) for leaf in jax.tree.leaves(arrays))
        if whole := next(filter(None, shardings), None):
            own = jax.sharding.auto_axes(own, axes=whole.mesh.explicit_axes, out_sharding=whole)
        return own(*arrays)

    return call


def reshaped(array: jax.Array, shape: Sequence[Any], specs: Sequence[Any]) -> jax.Array:
    return array.reshape(shape, out_sharding=out_sharding(array, specs))


def reordered(array: jax.Array, order: Any, **options: Any) -> jax.Array:
    """`array[order]`. If that leaves its length as it is, it stays sharded as it is."""
    specs = None if len(order) == len(array) else (None, *specs_of(array)[1:])
    return array.at[order].get(out_sharding=out_sharding(array, specs), **options)


def sharded_like(array: jax.Array, like: Any) -> jax.Array:
    """`array` with the explicit sharding of `like`, which has its shape."""
    if specs_of(array) == specs_of(like):
        return array
    return (
        jax.sharding.reshard(array, out_sharding(like))
        if any(specs_of(like))
        else replicated(array)
    )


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


def _without_repeats(axes: Sequence[Axis]) -> PartitionSpec:
    """A mesh axis stays with the first axis that is sharded over it."""
    specs: list[tuple[Any, ...]] = []
    for axis in axes:
        specs.append(tuple(name for name in mesh_axes(axis.spec) if name not in sum(specs, ())))
    return PartitionSpec(*(spec or None for spec in specs))


def result_aval(operands: Sequence[Any], axes: Sequence[Axis], dtype: Any) -> Any:
    """An abstract value on the operands' mesh that varies over the same manual axes."""
    like = next((aval for aval in operands if not aval.sharding.mesh.empty), operands[0])
    varying = frozenset().union(*map(_varying, operands))
    return like.update(
        shape=tuple(axis.size for axis in axes),
        dtype=dtype,
        weak_type=False,
        sharding=like.sharding.update(spec=_without_repeats(axes)),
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


def _with_one_leading_spec(arrays: Sequence[Any]) -> list[Any]:
    """If any array's first axis is sharded explicitly, shards them all so, as `vmap` requires."""
    like = next((array for array in arrays if specs_of(array)[0] is not None), None)
    if like is None:
        return list(arrays)
    spec = specs_of(like)[0]
    return [
        jax.sharding.reshard(array, out_sharding(like, (spec, *specs_of(array)[1:])))
        for array in arrays
    ]


def map_all(operands: Sequence[Any], mapped: Sequence[int | None]) -> list[Any]:
    """Makes `vmap`'s axis the first of every operand, for kernels that do not broadcast."""
    size = next(x.shape[axis] for x, axis in zip(operands, mapped, strict=True) if axis is not None)
    return _with_one_leading_spec(
        [
            jax.lax.broadcast(operand, (size,)) if axis is None else jnp.moveaxis(operand, axis, 0)
            for operand, axis in zip(operands, mapped, strict=True)
        ]
    )


def map_together(
    operands: Sequence[Any], mapped: Sequence[int | None], count: int
) -> tuple[list[Any], list[int | None]]:
    """If `vmap` maps any of the first `count` operands, maps them all: they share batch axes."""
    if all(axis is None for axis in mapped[:count]):
        return list(operands), list(mapped)
    together = map_all(operands[:count], mapped[:count])
    return [*together, *operands[count:]], [*[0] * count, *mapped[count:]]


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
    alike = iter(
        _with_one_leading_spec([x for x, axis in zip(inner, in_axes, strict=True) if axis == 0])
    )
    inner = [x if axis is None else next(alike) for x, axis in zip(inner, in_axes, strict=True)]
    return jax.vmap(lambda *xs: map_batch_axes(function, xs, core_ranks), tuple(in_axes))(*inner)
