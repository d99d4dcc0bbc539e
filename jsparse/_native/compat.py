"""The corners of JAX's API that differ between versions, or are likely to."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive, take_current_trace
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

_NO_MESH = AbstractMesh((), ())


def constant(array: np.ndarray) -> jax.Array:
    """A device array that is safe to cache: tied to no trace and no mesh that is active now."""
    with take_current_trace(), jax.sharding.use_abstract_mesh(_NO_MESH):
        return jax.device_put(array)


def transfer(array: np.ndarray) -> jax.Array:
    """Places an array where `jnp.asarray` would, but compiles nothing and gives no tracer."""
    if not is_staging() and not jax.sharding.get_abstract_mesh().manual_axes:
        with take_current_trace():
            if not (mesh := _concrete_mesh()).empty:
                whole = jax.NamedSharding(mesh, jax.P())
                return jax.make_array_from_callback(array.shape, whole, lambda _: array)
    return constant(array)


def _concrete_mesh() -> Any:
    try:
        return jax.sharding.get_mesh()
    except ValueError:  # JAX refuses under a `vmap` whose axis has a name or is sharded
        return _NO_MESH


def is_staging() -> bool:
    """Whether ops are being recorded into a program, as under `jit` or `scan`, and not run."""
    trace: Any
    with take_current_trace() as trace:
        while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
            trace = getattr(trace, "parent_trace", None)
        return trace is not None


def min_dim(a: Any, b: Any) -> Any:
    """`jax.core.min_dim`, without its search for the smaller, which takes minutes if they nest."""
    if (own := next(filter(jax.export.is_symbolic_dim, (a, b)), None)) is None:
        return min(a, b)
    return type(own)._from_operation("min", a, b, scope=own.scope)


def plain_aval(aval: Any, sharding: Any = None) -> Any:
    """`aval` with this sharding, and no record of the `shard_map` axes over which it varies."""
    return jax.core.ShapedArray(aval.shape, aval.dtype, sharding=sharding)


def automatic_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA may still divide an op among, now that it is being lowered."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(size for name, size in sizes.items() if name not in context.manual_axes)
    return context.num_devices


def lower_custom_partitioning(
    function: Any, ctx: mlir.LoweringRuleContext, devices: int, operands: Sequence[Any]
) -> Any:
    """Emits a `custom_partitioning` function whose callback takes undecoded shardings.

    Its lowering wants the program's devices, and then only counts them. A primitive that asked JAX
    for the real ones could not be exported on an abstract mesh, nor share a program among meshes.
    """
    stand_ins = mlir.ShardingContext(devices, (jax.local_devices()[0],) * devices)
    ctx = ctx.replace(module_context=ctx.module_context.replace(axis_context=stand_ins))
    return _lower_meshless(ctx, *operands, function=function)


def tiles(array: jax.ShapeDtypeStruct, devices: int) -> np.ndarray:
    """[axes, devices]: which piece of each axis each device has, in such a callback's argument."""
    sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
    result = np.zeros((array.ndim, devices), int)
    if not sharding.is_replicated() and sharding.is_tiled():
        grid = np.indices(sharding.tile_assignment_dimensions()).reshape(-1, devices)
        result[:, sharding.tile_assignment_devices()] = grid[: array.ndim]
    return result


def outside_any_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """Traces and lowers `function` as if no mesh were set.

    XLA calls back while the user's mesh is still set, whose axes mean nothing on one shard.
    """
    return lambda *arrays: tuple(_meshless_p.bind(*arrays, function=function))


def _meshless_types(*avals: Any, function: Callable[..., Any]) -> Any:
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        return jax.make_jaxpr(function)(*map(plain_aval, avals)).out_avals


def _lower_meshless(ctx: mlir.LoweringRuleContext, *operands: Any, function: Any) -> Any:
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        ctx = ctx.replace(avals_in=list(map(plain_aval, ctx.avals_in)))
        return mlir.lower_fun(function)(ctx, *operands)


_meshless_p = Primitive("jsparse_meshless")
_meshless_p.multiple_results = True
_meshless_p.def_abstract_eval(_meshless_types)
mlir.register_lowering(_meshless_p, _lower_meshless)
