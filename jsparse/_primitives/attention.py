"""The three primitives of fused attention.

    attention(inputs)                       = out, log_sum    fused
    attention_tangent(inputs, saved, dqkv)  = dout            linear in dqkv; unfused
    attention_gradient(inputs, saved, dout) = dq, dk, dv      its transpose; fused

Reverse mode transposes the tangent before it can run, so it never stores scores. The last two take
their own derivatives from the unfused ops.

`saved` is the first one's two results. They only spare the gradient's kernel some work: every rule
treats them as constants, and takes the whole derivative through q, k and v.

The inputs are the index arrays [1 or heads, size], the keys' length [], q [queries, heads, dim],
and k and v [keys, key heads, dim]. All operands have the same batch axes before those, except that
the index arrays may have none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jsparse._native.backends import Backend, Kernel, register_lowerings
from jsparse._native.partitioning import partitioned
from jsparse._native.shards import Axes, Shard
from jsparse._primitives import attention_unfused, axes, products
from jsparse._primitives.attention_unfused import Settings
from jsparse._primitives.index import INDEX_ARITY, Index

attention_p = axes.new_primitive("attention", multiple_results=True)
tangent_p = axes.new_primitive("attention_tangent", multiple_results=True)
gradient_p = axes.new_primitive("attention_gradient", multiple_results=True)

# Positions among the operands.
_LENGTHS, _Q, _K, _V, _OUT, _LOG_SUM, _LINEAR = range(INDEX_ARITY, INDEX_ARITY + 7)
_QKV = (_Q, _K, _V)


def bind_attention(
    index: Index, lengths: jax.Array, *qkv: jax.Array, settings: Settings, backend: Backend
) -> jax.Array:
    return _bind(attention_p, *index, lengths, *qkv, settings=settings, backend=backend)[0]


def _bind(primitive: Primitive, *operands: Any, **params: Any) -> list[jax.Array]:
    return primitive.bind(*axes.vary_together(*operands), **params)


def _batch_axes(avals: Sequence[Any]) -> list[axes.Axis]:
    rank = avals[_LENGTHS].ndim
    return axes.broadcast_batch(
        "attention", avals[_LENGTHS:], [aval.ndim - rank for aval in avals[_LENGTHS:]]
    )


def _like(avals: Sequence[Any], position: int) -> Any:
    """The type of a result that is shaped like q, k or v."""
    own = avals[position]
    return axes.result_aval(avals, _batch_axes(avals) + axes.axes_of(own)[-3:], own.dtype)


def _attention_avals(*avals: Any, **_: Any) -> list[Any]:
    q = avals[_Q]
    products.check_dtypes("attention", Index(*avals[:INDEX_ARITY]), q.dtype, q.dtype)
    queries, heads, _dim = axes.axes_of(q)[-3:]
    log_sum = [*_batch_axes(avals), heads, queries]
    return [_like(avals, _Q), axes.result_aval(avals, log_sum, products.accumulator_dtype(q.dtype))]


def _batch(primitive: Primitive, operands: Any, mapped: Any, **params: Any) -> Any:
    index = operands[:INDEX_ARITY]
    if index[0].ndim == 2 and all(axis is None for axis in mapped[:INDEX_ARITY]):
        rest = axes.map_all(operands[INDEX_ARITY:], mapped[INDEX_ARITY:])
    else:
        moved = axes.map_all(operands, mapped)
        index, rest = moved[:INDEX_ARITY], moved[INDEX_ARITY:]
        batch = rest[0].shape
        index = [jnp.expand_dims(x, range(1, len(batch) + 3 - x.ndim)) for x in index]
        index = [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in index]
    results = _bind(primitive, *index, *rest, **params)
    return results, [0] * len(results)


def _varying(function: Callable[..., Any], operands: Sequence[Any], moving: Sequence[int]) -> Any:
    """`function` of the operands at the positions `moving`, with the others fixed."""

    def of_moving(*own: Any) -> Any:
        given = dict(zip(moving, own, strict=True))
        return function(*(given.get(i, operand) for i, operand in enumerate(operands)))

    return of_moving


def _unfused(*inputs: Any, settings: Settings, backend: Backend) -> jax.Array:
    like = _like([jax.typeof(x) for x in inputs], _Q)
    return attention_unfused.attend(settings, backend, like, *inputs)


def _unfused_tangent(*operands: Any, moving: tuple[int, ...], **params: Any) -> list[jax.Array]:
    function = _varying(functools.partial(_unfused, **params), operands[:_OUT], moving)
    return [jax.jvp(function, [operands[i] for i in moving], list(operands[_LINEAR:]))[1]]


def _unfused_gradient(*operands: Any, **params: Any) -> list[jax.Array]:
    function = _varying(functools.partial(_unfused, **params), operands[:_OUT], _QKV)
    out, pull_back = jax.vjp(function, *operands[_Q:_OUT])
    gradients = pull_back(axes.as_cotangent(operands[_LINEAR], jax.typeof(out)))
    avals = [jax.typeof(x) for x in operands]
    return [axes.as_cotangent(x, _like(avals, i)) for i, x in zip(_QKV, gradients, strict=True)]


def _zero_tangent(x: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _attention_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    # An outer derivative needs `out` to move, but not as one of the `saved`.
    out, log_sum = attention_p.bind(*primals, **params)
    moving = tuple(i for i in _QKV if not isinstance(tangents[i], ad.Zero))
    dout: Any = _zero_tangent(out)
    if moving:
        operands = (*primals, jax.lax.stop_gradient(out), log_sum, *(tangents[i] for i in moving))
        (dout,) = _bind(tangent_p, *operands, moving=moving, **params)
    return [out, log_sum], [dout, _zero_tangent(log_sum)]


def _linear_jvp(
    primitive: Primitive, unfused: Callable[..., Any], primals: Any, tangents: Any, **params: Any
) -> Any:
    results = primitive.bind(*primals, **params)
    candidates = (*_QKV, *range(_LINEAR, len(primals)))
    moving = [i for i in candidates if not isinstance(tangents[i], ad.Zero)]
    if not moving:
        return results, [_zero_tangent(x) for x in results]
    function = _varying(functools.partial(unfused, **params), primals, moving)
    point, direction = ([xs[i] for i in moving] for xs in (primals, tangents))
    return results, jax.jvp(function, point, direction)[1]


def _tangent_transpose(cotangents: Any, *operands: Any, moving: Any, **params: Any) -> list[Any]:
    (dout,) = cotangents
    if isinstance(dout, ad.Zero):
        return [None] * len(operands)
    gradients = _bind(gradient_p, *operands[:_LINEAR], dout, **params)
    return [None] * _LINEAR + [
        axes.as_cotangent(gradients[i - _Q], x.aval) if ad.is_undefined_primal(x) else None
        for i, x in zip(moving, operands[_LINEAR:], strict=True)
    ]


def _gradient_transpose(cotangents: Any, *operands: Any, **params: Any) -> list[Any]:
    given = {i: x for i, x in zip(_QKV, cotangents, strict=True) if not isinstance(x, ad.Zero)}
    if not given:
        return [None] * len(operands)
    dqkv = [axes.as_cotangent(x, jax.typeof(operands[i])) for i, x in given.items()]
    (dout,) = _bind(tangent_p, *operands[:_LINEAR], *dqkv, moving=tuple(given), **params)
    return [None] * _LINEAR + [axes.as_cotangent(dout, operands[_LINEAR].aval)]


def _on_shard(primitive: Primitive, shard: Shard, *operands: Any, **params: Any) -> Any:
    """Each device takes its heads' patterns. If XLA knew of that cut, it would shuffle them."""
    index, heads = list(operands[:INDEX_ARITY]), operands[_Q].shape[-2]
    if index[0].shape[-2] > heads:
        index = [
            jax.lax.dynamic_slice_in_dim(x, shard.start("h", heads), heads, x.ndim - 2)
            for x in index
        ]
    return primitive.bind(*index, *operands[INDEX_ARITY:], **params)


def _sharding(primitive: Primitive, *avals: Any, **_: Any) -> Axes:
    """Heads are cut into groups. A lone key head serves them all, so its gradient is their sum."""
    own = {**dict.fromkeys(range(INDEX_ARITY), ".."), _LENGTHS: "", _LOG_SUM: "h."}
    results = {attention_p: [".h.", "h."], tangent_p: [".h."], gradient_p: [".h."] * 3}[primitive]
    operands = [own.get(i, ".h.") for i in range(len(avals))]
    return Axes(operands, results, summed="h", on_shard=functools.partial(_on_shard, primitive))


def _portable(*inputs: jax.Array, settings: Settings) -> tuple[jax.Array, jax.Array]:
    """The portable gradient does not read the log-sums, so they are left as zeros."""
    out = _unfused(*inputs, settings=settings, backend="portable")
    log_sum = jnp.zeros_like(out[..., 0], products.accumulator_dtype(out.dtype))
    return out, log_sum.swapaxes(-1, -2)


def _native(kernel: Kernel, ctx: mlir.LoweringRuleContext, *operands: Any, settings: Any) -> Any:
    # Only the gradient walks the column order, and no kernel needs its slots.
    kept = [*range(2 if kernel.op == "attention" else 4), *range(INDEX_ARITY, len(operands))]
    return kernel.emit(
        ctx,
        [operands[i] for i in kept],
        [ctx.avals_in[i] for i in kept],
        block_rows=np.int64(settings.block_shape[0]),
        block_cols=np.int64(settings.block_shape[1]),
        columns=np.int64(Index(*ctx.avals_in[:INDEX_ARITY]).columns),
        scale=np.float64(settings.scale),
        causal=settings.causal,
        allow_tf32=products.allows_tf32(settings.precision),
    )


attention_p.def_abstract_eval(_attention_avals)
tangent_p.def_abstract_eval(lambda *avals, **_: [_like(avals[:_OUT], _Q)])
gradient_p.def_abstract_eval(lambda *avals, **_: [_like(avals, i) for i in _QKV])
ad.primitive_jvps[attention_p] = _attention_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_linear_jvp, tangent_p, _unfused_tangent)
ad.primitive_jvps[gradient_p] = functools.partial(_linear_jvp, gradient_p, _unfused_gradient)
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_transposes[gradient_p] = _gradient_transpose
for _primitive in (attention_p, tangent_p, gradient_p):
    batching.primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
mlir.register_lowering(
    tangent_p,
    partitioned(
        tangent_p, mlir.lower_fun(_unfused_tangent), functools.partial(_sharding, tangent_p)
    ),
)
register_lowerings(
    attention_p,
    "attention",
    portable=_portable,
    native=_native,
    supports=products.has_native_dtype,
    sharding=functools.partial(_sharding, attention_p),
)
register_lowerings(
    gradient_p,
    "attention_gradient",
    portable=lambda *xs, settings: tuple(
        _unfused_gradient(*xs, settings=settings, backend="portable")
    ),
    native=_native,
    supports=products.has_native_dtype,
    sharding=functools.partial(_sharding, gradient_p),
)
