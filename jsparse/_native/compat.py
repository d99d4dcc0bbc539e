"""Every use of JAX's internals: the corners of its API that differ between versions, or may.

It imports nothing else of ours, so any layer may import it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray as ShapedArray
from jax.core import Tracer as Tracer
from jax.core import max_dim as max_dim
from jax.core import min_dim as min_dim
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import source_info_util
from jax.extend.core import Literal as Literal
from jax.extend.core import Primitive as Primitive
from jax.extend.core import take_current_trace
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters.ad import Zero as Zero
from jax.interpreters.ad import instantiate_zeros as instantiate_zeros
from jax.interpreters.ad import is_undefined_primal as is_undefined_primal
from jax.interpreters.mlir import ir_constant as ir_constant
from jax.sharding import AbstractMesh

LoweringContext = mlir.LoweringRuleContext
Rule = Callable[..., Any]

_NO_MESH = AbstractMesh((), ())

# Traces and settings.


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


def matmul_precision_setting() -> str | None:
    """The value of `jax.default_matmul_precision`."""
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


# Abstract values.


def unsimplified_min_dim(a: Any, b: Any) -> Any:
    """`min_dim`, without its search for the smaller size, which takes minutes if minima nest."""
    if (own := next(filter(jax.export.is_symbolic_dim, (a, b)), None)) is None:
        return min(a, b)
    return type(own)._from_operation("min", a, b, scope=own.scope)


def plain_aval(aval: Any, sharding: Any = None) -> Any:
    """`aval` with this sharding, and no record of the `shard_map` axes over which it varies."""
    return ShapedArray(aval.shape, aval.dtype, sharding=sharding)


def varying_axes(aval: Any) -> frozenset[Any]:
    """The `shard_map` axes over which a value varies."""
    return aval.manual_axis_type.varying


def derived_aval(like: Any, shape: Any, dtype: Any, spec: Any, varying: frozenset[Any]) -> Any:
    """A strongly typed abstract value on the mesh of `like`."""
    return like.update(
        shape=shape,
        dtype=dtype,
        weak_type=False,
        sharding=like.sharding.update(spec=spec),
        manual_axis_type=like.manual_axis_type.update(varying=varying),
    )


def zero_tangent(primal: jax.Array) -> Zero:
    return Zero(jax.typeof(primal).to_tangent_aval())


def zeros(aval: Any) -> jax.Array:
    """Zeros of exactly this type, which includes its sharding and its `shard_map` axes."""
    return instantiate_zeros(Zero(aval))


# Traced programs.


def open_jaxpr(jaxpr: Any) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any], dict[Any, Any]]:
    """The inputs, equations, outputs and constants of a jaxpr, whether or not it is closed."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    constants = dict(zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True))
    return inner.invars, inner.eqns, inner.outvars, constants


@contextlib.contextmanager
def equation_context(equation: Any) -> Iterator[None]:
    """Restores the mesh, the names and the source line under which an equation was traced."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        yield


def evaluate_equation(equation: Any, operands: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def source_line(equation: Any) -> str:
    return source_info_util.summarize(equation.source_info)


def scan_arity(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many of the next ones are carried."""
    if "ft_in" in equation.params:
        constants, carried, _ = equation.params["ft_in"].unpack()
        return len(constants), len(carried)
    return equation.params["num_consts"], equation.params["num_carry"]


# The tables of a primitive's rules.


def register_eager_call(primitive: Primitive) -> None:
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))


def register_jvp(primitive: Primitive, rule: Rule) -> None:
    ad.primitive_jvps[primitive] = rule


def register_operand_jvps(primitive: Primitive, rules: Sequence[Rule | None]) -> None:
    ad.defjvp(primitive, *rules)


def register_transpose(primitive: Primitive, rule: Rule) -> None:
    ad.primitive_transposes[primitive] = rule


def register_batching(primitive: Primitive, rule: Rule) -> None:
    batching.primitive_batchers[primitive] = rule


def register_lowering(primitive: Primitive, rule: Rule, platform: str | None) -> None:
    mlir.register_lowering(primitive, rule, platform=platform)


# Lowering.


def retyped(
    ctx: LoweringContext,
    avals_in: Sequence[Any] | None = None,
    avals_out: Sequence[Any] | None = None,
) -> LoweringContext:
    """The context for a step of a lowering, whose operands or results are not the primitive's."""
    return ctx.replace(
        avals_in=ctx.avals_in if avals_in is None else avals_in,
        avals_out=ctx.avals_out if avals_out is None else avals_out,
    )


def lower(ctx: LoweringContext, function: Callable[..., Any], *operands: Any) -> list[Any]:
    """Emits a JAX function of the operands. It may return one array, or a sequence of them."""
    return list(mlir.lower_fun(lambda *arrays: jax.tree.leaves(function(*arrays)))(ctx, *operands))


def optimization_barrier(operand: Any) -> Any:
    return stablehlo.OptimizationBarrierOp([operand]).results[0]


def lowering_platforms(ctx: LoweringContext) -> Sequence[str]:
    return ctx.module_context.platforms


# Partitioning.


def enclosing_mesh(ctx: LoweringContext) -> AbstractMesh | None:
    """The mesh of the `shard_map` that is being lowered, if any."""
    context = ctx.module_context.axis_context
    return context.mesh.abstract_mesh if isinstance(context, mlir.SPMDAxisContext) else None


def manual_axes(ctx: LoweringContext) -> frozenset[Any]:
    """The mesh axes that the `shard_map`s around the op have made manual."""
    return getattr(ctx.module_context.axis_context, "manual_axes", frozenset())


def allows_custom_partitioning(ctx: LoweringContext) -> bool:
    """An exported program would need this process's callback, and GSPMD reads no sharding rules."""
    is_exported = ctx.module_context.lowering_parameters.for_export
    return not is_exported and getattr(jax.config, "jax_use_shardy_partitioner", True)


def automatic_devices(ctx: LoweringContext) -> int:
    """How many devices XLA may still divide an op among, now that it is being lowered."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(size for name, size in sizes.items() if name not in context.manual_axes)
    return context.num_devices


def lower_custom_partitioning(
    ctx: LoweringContext,
    operands: Sequence[Any],
    *,
    partition: Callable[..., Any],
    factors: Sequence[Sequence[str]],
    whole: Sequence[str],
    identity: str,
) -> Any:
    """Emits a call that XLA cuts into shards, by calling `partition` with undecoded shardings.

    Args:
      ctx: the context of the primitive that is being lowered.
      operands: its operands.
      partition: the callback of `custom_partitioning`.
      factors: a name for each axis of each operand, and then of each result. Shardings propagate
        between axes of the same name.
      whole: the names of the axes that must not be cut.
      identity: what tells this call from others in the compilation cache.
    """
    avals_out, mappings = ctx.avals_out, tuple(ArrayMapping(*own) for own in factors)
    rule = SdyShardingRule(
        mappings[: len(operands)], mappings[len(operands) :], need_replication_factors=tuple(whole)
    )

    def result_types(*_: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.lax.full(aval.shape, 0, aval.dtype) for aval in avals_out)

    partitioned = custom_partitioning(result_types)
    partitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule)

    def function(*arrays: jax.Array) -> Any:
        with set_xla_metadata(jsparse_call=identity):
            return partitioned(*arrays)

    # Its lowering wants the program's devices, and then only counts them. A primitive that asked
    # for the real ones could not be exported on an abstract mesh, nor share a program among meshes.
    devices = automatic_devices(ctx)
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


def _lower_meshless(ctx: LoweringContext, *operands: Any, function: Any) -> Any:
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        ctx = ctx.replace(avals_in=list(map(plain_aval, ctx.avals_in)))
        return mlir.lower_fun(function)(ctx, *operands)


_meshless_p = Primitive("jsparse_meshless")
_meshless_p.multiple_results = True
_meshless_p.def_abstract_eval(_meshless_types)
mlir.register_lowering(_meshless_p, _lower_meshless)
