"""update_rows: applies the optimizers' rule to the rows that a gradient touches.

The kernels fuse the sum of duplicates with the update. Derivatives go through the plain rule.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._native.backends import (
    Kernel,
)
from jsparse._native.compat import LoweringContext, Zero
from jsparse._primitives import batching, dims
from jsparse._primitives.noise import element_noise
from jsparse._primitives.operands import has_native_dtype
from jsparse._primitives.primitive import Primitive, kernel_or_portable
from jsparse._primitives.tables import bags, rule
from jsparse._primitives.tables.rule import Coefficients, Variables
from jsparse._sharding import explicit
from jsparse._sharding.shards import Shard, ShardingRule

update_rows_p = Primitive("update_rows", multiple_results=True)

_VARIABLES = len(Variables._fields)


class RowGradient(NamedTuple):
    """Row `row_ids[r]` gets the sum of `weights[e] * values[sources[e]]` over its entries `e`,
    which run from `starts[r]` to `starts[r + 1]`. The ids ascend, and then come any padding's."""

    row_ids: Any  # [capacity]
    starts: Any  # [capacity + 1]
    sources: Any  # [entries]
    weights: Any  # [entries]
    values: Any  # [bags, dim]

    def sums(self) -> jax.Array:
        """[capacity, dim], with zeros for padding."""
        return bags.pool(self.values, self.sources, self.starts, self.weights)


def _with_spare_rows(ids: jax.Array, live: jax.Array) -> jax.Array:
    """`ids`, with distinct untouched rows for its padding. There are no more ids than rows.

    JAX differentiates a scatter cheaply only if its rows are distinct, and checkify reports any
    that is out of range.
    """
    size = ids.shape[0]
    taken = jnp.zeros(size + 1, bool).at[jnp.where(live, jnp.minimum(ids, size), size)].set(True)
    spare = jnp.argsort(taken[:size], stable=True).astype(ids.dtype)
    return jnp.where(live, ids, spare[jnp.maximum(jnp.cumsum(~live) - 1, 0)])


def plain_update(
    old: Variables, grad: RowGradient, coefficients: Coefficients, step: Any, seed: Any
) -> rule.Result:
    """Gathers, updates and scatters. The rate and the update are those of `grad.row_ids`."""
    ids, (rows, dim) = grad.row_ids, old.param.shape
    live = (ids >= 0) & (ids < rows)
    targets = _with_spare_rows(ids, live)

    def where_live(part: jax.Array, otherwise: Any = 0) -> jax.Array:
        return jnp.where(rule.per_element(live, part), part, otherwise)

    def read(array: jax.Array) -> jax.Array:
        whole = explicit.out_sharding(array, ())
        return array.at[targets].get(mode="fill", fill_value=0, out_sharding=whole)

    def write(array: jax.Array, part: jax.Array) -> jax.Array:
        own = explicit.out_sharding(array)
        return array.at[targets].set(part, mode="drop", unique_indices=True, out_sharding=own)

    noise = None
    if seed is not None:
        noise = element_noise(seed, ids[:, None], jnp.arange(dim)[None, :])
    before = jax.tree.map(read, old)
    result = rule.apply(jax.tree.map(where_live, before), grad.sums(), coefficients, step, noise)
    new = jax.tree.map(write, old, jax.tree.map(where_live, result.variables, before))
    return result._replace(variables=new)


def update_rows(
    old: Variables, grad: RowGradient, coefficients: Coefficients, step: jax.Array, seed: Any
) -> Variables:
    """Updates a table [rows, dim] and its state, in place where XLA can.

    The table is not empty. `grad` has the dtype that it is computed in, and `seed` is uint32[2], or
    None to round to nearest.
    """
    wide = grad.values.dtype
    variables = map(_or_empty, old, (wide, wide, wide, wide, jnp.int32))
    numbers = (*coefficients, rule.second_floor(old.second))
    scalars = jnp.stack([jnp.asarray(value, wide) for value in numbers])
    new = update_rows_p.apply(*variables, *grad, scalars, step, _or_empty(seed, jnp.uint32))
    return Variables._make(map(_unless_empty, new))


# The operands are the variables, the gradient, the coefficients, the step and the seed. They all
# have the same batch axes, and one that is absent has a single empty axis of its own.
def _or_empty(array: jax.Array | None, dtype: Any) -> jax.Array:
    return jnp.zeros(0, dtype) if array is None else array


def _unless_empty(array: jax.Array) -> jax.Array | None:
    return array if array.size else None


def _abstract_eval(*avals: Any, **_: Any) -> list[Any]:
    return [dims.result_aval(avals, dims.dims_of(a), a.dtype) for a in avals[:_VARIABLES]]


def _plain(*operands: jax.Array) -> list[jax.Array]:
    *arrays, scalars, step, seed = operands
    if step.ndim:
        return batching.map_batch_axes(_plain, operands, [x.ndim - step.ndim for x in operands])
    old, grad = arrays[:_VARIABLES], RowGradient(*arrays[_VARIABLES:])
    variables = Variables._make(map(_unless_empty, old))
    coefficients = Coefficients(*scalars[:-1])
    new = plain_update(variables, grad, coefficients, step, _unless_empty(seed)).variables
    return [before if after is None else after for before, after in zip(old, new, strict=True)]


def _jvp(primals: Any, tangents: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, Zero)]

    def of_moving(*arrays: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(moving, arrays, strict=True))
        return _plain(*(replaced.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(operands: Any, mapped: Any) -> tuple[Any, tuple[int, ...]]:
    return update_rows_p.apply(*batching.map_all(operands, mapped)), (0,) * _VARIABLES


def _own_rows(shard: Shard, rows: int, *grad: jax.Array) -> tuple[jax.Array, ...]:
    """A gradient's indices and weights, with the run of rows on this shard moved to the front."""
    row_ids, starts, *per_entry = grad
    row_ids = shard.local("r", rows, row_ids)
    first, count = jnp.argmax(row_ids >= 0), jnp.sum(row_ids >= 0)
    steps = jnp.arange(min(len(row_ids), rows) + 1)
    starts = starts[first + jnp.minimum(steps, count)]
    return (
        jnp.roll(row_ids, -first)[: len(steps) - 1],
        starts - starts[0],
        *(jnp.roll(array, -starts[0]) for array in per_entry),
    )


def _on_shard(shard: Shard, *operands: jax.Array) -> Any:
    *arrays, values, scalars, step, seed = operands
    variables, grad = arrays[:_VARIABLES], arrays[_VARIABLES:]
    rows, dim = variables[0].shape[-2:]
    if "r" in shard.mesh_axes:
        grad = batching.map_batch_axes(functools.partial(_own_rows, shard, rows), grad, (1,) * 4)
    if seed.size:  # Kernels hash positions within the shard, so each needs a seed of its own.
        corner = jnp.array([shard.start("r", rows), shard.start("d", dim)]).astype(seed.dtype)
        seed ^= jnp.broadcast_to(corner, seed.shape)
    return update_rows_p.apply(*variables, *grad, values, scalars, step, seed)


def _sharding(*avals: Any, **_: Any) -> ShardingRule:
    rank, second = avals[-2].ndim, Variables(*avals[:_VARIABLES]).second
    is_row_wise = second.size and second.ndim == rank + 1
    dim = "." if is_row_wise else "d"  # a row-wise rule averages over it
    variables = [("r" + dim)[: aval.ndim - rank] for aval in avals[:_VARIABLES]]
    operands = [*variables, *"....", "." + dim, ".", "", "."]
    return ShardingRule(operands, variables, stays="rd", on_shard=_on_shard)


def _native(kernel: Kernel, ctx: LoweringContext, *operands: Any) -> Any:
    return kernel.emit(ctx, operands, ctx.avals_in, aliases={i: i for i in range(_VARIABLES)})


def _supports(param: Any, *_: Any) -> bool:
    return has_native_dtype(param)


update_rows_p.define(
    abstract_eval=_abstract_eval,
    jvp=_jvp,
    batch=_batch,
    sharding=_sharding,
    lowerings=kernel_or_portable("update_rows", _plain, _native, _supports),
)
