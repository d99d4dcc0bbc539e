"""The three primitives of fused attention.

    attention(inputs)                           = saved       fused
    attention_tangent(inputs, saved, dinputs)   = dout        linear in dinputs; unfused
    attention_gradient(inputs, saved, dout)     = dinputs     its transpose; fused

Reverse mode transposes the tangent before it can run, so it never stores scores. The last two take
their own derivatives from the unfused ops.

`saved` is the output and its softmax's statistics. They only spare the gradient's kernel some work:
every rule treats them as constants, and takes the whole derivative through the inputs.

Each primitive has the parameter `names`, which says what its operands are: see operands.py. The
gradient also has `wanted`, which names the inputs whose gradients it gives.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jsparse._native import compat
from jsparse._native.backends import NATIVE_DTYPES
from jsparse._native.compat import LoweringContext, Zero, is_undefined_primal
from jsparse._primitives import batching, dims
from jsparse._primitives.attention import native, unfused
from jsparse._primitives.attention.operands import (
    BROADCAST,
    DIFFERENTIABLE,
    INDEX,
    SAVED,
    Operands,
    Settings,
    axes,
    batch_shape,
    in_one_run,
    is_in_blocks,
    result_aval,
    saved_names,
)
from jsparse._primitives.index import Index
from jsparse._primitives.operands import check_dtypes
from jsparse._primitives.primitive import Primitive, kernel_or_portable
from jsparse._sharding.shards import Shard, ShardingRule

attention_p = Primitive("attention", multiple_results=True)
tangent_p = Primitive("attention_tangent", multiple_results=True)
gradient_p = Primitive("attention_gradient", multiple_results=True)

_LINEAR = ("dout", *(f"d{name}" for name in DIFFERENTIABLE))


def bind_attention(inputs: Operands, settings: Settings) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp [heads, queries], if the settings ask for it."""
    out, log_sum, *_ = _apply(attention_p, inputs, settings=settings)
    return out, log_sum


def _apply(primitive: Primitive, operands: Operands, **params: Any) -> Any:
    """`q` comes first, so that its dtype can be found without the names."""
    operands = {"q": operands["q"], **operands}
    return primitive.apply(*operands.values(), names=tuple(operands), **params)


def _by_name(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Turns `rule(operands, **params)` into one that takes the operands one by one."""

    def call(*operands: Any, names: Sequence[str], **params: Any) -> Any:
        return rule(_named(names, operands), **params)

    return call


def _named(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _inputs(operands: Operands) -> dict[str, Any]:
    return {name: x for name, x in operands.items() if name not in (*SAVED, *_LINEAR)}


def _constants(operands: Operands) -> dict[str, Any]:
    return {name: x for name, x in operands.items() if name not in _LINEAR}


def _result_names(primitive: Primitive, params: Any) -> Sequence[str]:
    """A gradient goes by the name of its input."""
    if primitive is attention_p:
        return saved_names(params["settings"])
    return params["wanted"] if primitive is gradient_p else ["out"]


def _abstract_eval(primitive: Primitive, avals: Operands, **params: Any) -> list[Any]:
    if "indptr" in avals:
        check_dtypes("attention", Index(*map(avals.get, INDEX)), *[avals["q"].dtype] * 2)
    return [result_aval(name, avals) for name in _result_names(primitive, params)]


def _batch(primitive: Primitive, arrays: Any, mapped: Any, *, names: Any, **params: Any) -> Any:
    """Only a shared pattern, mask or bias is not copied for each element of the new axis."""
    operands, axis_of = _named(names, arrays), _named(names, mapped)
    shared: list[str] = []
    for together in (INDEX, ("mask",), ("bias", "dbias")):
        if all(axis_of.get(name) is None for name in together):
            shared += [name for name in together if name in names]
    if "indptr" in shared and operands["indptr"].ndim > 2:
        shared = [name for name in shared if name not in INDEX]
    if "bias" in params.get("wanted", ()) and "bias" in shared:
        shared.remove("bias")

    own = [name for name in names if name not in shared]
    moved = _named(own, batching.map_all(*([xs[n] for n in own] for xs in (operands, axis_of))))
    moved |= {
        name: operands[name][None] if name in BROADCAST else operands[name] for name in shared
    }
    batch, bias = batch_shape(moved), moved.get("bias", 0)
    for name in own:
        if name in INDEX:
            x = jnp.expand_dims(moved[name], range(1, len(batch) + 3 - moved[name].ndim))
            moved[name] = jnp.broadcast_to(x, batch + x.shape[-2:])
        elif name in BROADCAST:
            moved[name] = in_one_run(moved[name], batch)
    results = _named(_result_names(primitive, params), _apply(primitive, moved, **params))
    if "bias" in results and (filled := dims.shared_axes(jnp.shape(bias), moved["bias"].shape)):
        results["bias"] = results["bias"].sum(filled, keepdims=True)
    return list(results.values()), [0] * len(results)


def _unfused_tangent(operands: Operands, *, settings: Settings) -> list[jax.Array]:
    inputs = _inputs(operands)
    direction = {name: operands[f"d{name}"] for name in DIFFERENTIABLE if f"d{name}" in operands}
    point = {name: inputs[name] for name in direction}
    return [jax.jvp(lambda x: unfused.attend(settings, inputs | x)[0], [point], [direction])[1]]


def _unfused_gradient(operands: Operands, *, settings: Settings, wanted: Any) -> tuple[Any, ...]:
    inputs = _inputs(operands)
    point = {name: inputs[name] for name in wanted}
    out, pull_back = jax.vjp(lambda x: unfused.attend(settings, inputs | x)[0], point)
    (gradients,) = pull_back(dims.as_cotangent(operands["dout"], jax.typeof(out)))
    avals = {name: jax.typeof(x) for name, x in operands.items()}
    return tuple(dims.as_cotangent(gradients[name], result_aval(name, avals)) for name in wanted)


def _moving(names: Any, tangents: Any, among: Sequence[str]) -> dict[str, Any]:
    pairs = zip(names, tangents, strict=True)
    return {name: x for name, x in pairs if name in among and not isinstance(x, Zero)}


def _attention_jvp(primals: Any, tangents: Any, *, names: Any, **params: Any) -> Any:
    # An outer derivative needs `out` to move, but not as one of the `saved`.
    out, *statistics = attention_p.apply(*primals, names=names, **params)
    dout: Any = compat.zero_tangent(out)
    if moving := _moving(names, tangents, DIFFERENTIABLE):
        saved = dict(zip(SAVED, (jax.lax.stop_gradient(out), *statistics), strict=False))
        linear = {f"d{name}": x for name, x in moving.items()}
        (dout,) = _apply(tangent_p, _named(names, primals) | saved | linear, **params)
    return [out, *statistics], [dout, *map(compat.zero_tangent, statistics)]


def _linear_jvp(
    primitive: Primitive, unfused: Any, primals: Any, tangents: Any, *, names: Any, **params: Any
) -> Any:
    results, operands = primitive.apply(*primals, names=names, **params), _named(names, primals)
    if not (direction := _moving(names, tangents, (*DIFFERENTIABLE, *_LINEAR))):
        return results, [compat.zero_tangent(x) for x in results]
    point = {name: operands[name] for name in direction}
    return results, list(
        jax.jvp(lambda x: unfused(operands | x, **params), [point], [direction])[1]
    )


def _with_room_for_gradient(inputs: Operands, settings: Settings) -> jax.Array:
    """The bias, broadcast along the axes over which the kernels cannot sum its gradient."""
    bias, batch = inputs["bias"], batch_shape(inputs)
    heads, *core = bias.shape[len(batch) :]
    in_blocks = is_in_blocks("bias", inputs)
    if not in_blocks and core[0] == 1:
        return jnp.broadcast_to(bias, (*batch, inputs["q"].shape[-2], *core))
    # A task owns the same rows of the bias in every sequence only if their tiles are alike.
    tiles_differ = settings.block_shape and (settings.has_offset or inputs["indptr"].ndim > 2)
    return jnp.broadcast_to(bias, (*batch, heads, *core)) if tiles_differ or 0 in batch else bias


def _tangent_transpose(cotangents: Any, *arrays: Any, names: Any, settings: Settings) -> list[Any]:
    (dout,) = cotangents
    if isinstance(dout, Zero):
        return [None] * len(arrays)
    unknown = {
        name[1:]: x.aval for name, x in _named(names, arrays).items() if is_undefined_primal(x)
    }
    operands = _constants(_named(names, arrays)) | {"dout": dout}
    if "bias" in unknown:
        operands["bias"] = _with_room_for_gradient(operands, settings)
    wanted = tuple(name for name in DIFFERENTIABLE if name in ("q", "k", "v", *unknown))
    gradients = _named(wanted, _apply(gradient_p, operands, settings=settings, wanted=wanted))
    found = {f"d{name}": dims.as_cotangent(gradients[name], aval) for name, aval in unknown.items()}
    return list(map(found.get, names))


def _gradient_transpose(
    cotangents: Any, *arrays: Any, names: Any, wanted: Any, **params: Any
) -> Any:
    operands = _named(names, arrays)
    if not (given := _moving(wanted, cotangents, wanted)):
        return [None] * len(arrays)
    linear = {
        f"d{name}": dims.as_cotangent(x, jax.typeof(operands[name])) for name, x in given.items()
    }
    (dout,) = _apply(tangent_p, _constants(operands) | linear, **params)
    dout = dims.as_cotangent(dout, operands["dout"].aval)
    return [dout if name == "dout" else None for name in names]


def _on_shard(primitive: Primitive, shard: Shard, *arrays: Any, names: Any, **params: Any) -> Any:
    """Each device takes its heads' patterns. If XLA knew of that cut, it would shuffle them."""
    operands = _named(names, arrays)
    heads = operands["q"].shape[-2]
    if "indptr" in operands and operands["indptr"].shape[-2] > heads:
        start = shard.start("h", heads)
        for name in INDEX:
            x = operands[name]
            operands[name] = jax.lax.dynamic_slice_in_dim(x, start, heads, x.ndim - 2)
    return _apply(primitive, operands, **params)


def _sharding(primitive: Primitive, avals: Operands, **params: Any) -> ShardingRule:
    """Heads are cut into groups. The gradient of what they or the batch share is their sum."""
    results = _result_names(primitive, params)
    batch = range(-len(batch_shape(avals)), 0) if "bias" in results else ()
    return ShardingRule(
        [axes(name, avals) for name in avals],
        [axes(name, avals) for name in results],
        summed=("h", *batch),
        on_shard=functools.partial(_on_shard, primitive),
    )


def _portable(inputs: Operands, *, settings: Settings) -> tuple[jax.Array, ...]:
    """The portable gradient reads no statistics, so what only it would need is left as zeros."""
    out, log_sum = unfused.attend(settings, inputs)
    zeros = jnp.zeros_like(log_sum)
    return (out, log_sum, zeros) if settings.exact_log_sum else (out, zeros)


def _lower_tangent(ctx: LoweringContext, *operands: Any, **params: Any) -> Any:
    return compat.lower(ctx, functools.partial(_by_name(_unfused_tangent), **params), *operands)


def _fused_or(op: str, portable: Callable[..., Any]) -> Any:
    return kernel_or_portable(
        op, _by_name(portable), native.emit, lambda q, *_: q.dtype in NATIVE_DTYPES
    )


def _define(primitive: Primitive, **rules: Any) -> None:
    primitive.define(
        abstract_eval=_by_name(functools.partial(_abstract_eval, primitive)),
        batch=functools.partial(_batch, primitive),
        sharding=_by_name(functools.partial(_sharding, primitive)),
        **rules,
    )


_define(attention_p, jvp=_attention_jvp, lowerings=_fused_or("attention", _portable))
_define(
    tangent_p,
    jvp=functools.partial(_linear_jvp, tangent_p, _unfused_tangent),
    transpose=_tangent_transpose,
    lowerings={None: _lower_tangent},
)
_define(
    gradient_p,
    jvp=functools.partial(_linear_jvp, gradient_p, _unfused_gradient),
    transpose=_gradient_transpose,
    lowerings=_fused_or("attention_gradient", _unfused_gradient),
)
