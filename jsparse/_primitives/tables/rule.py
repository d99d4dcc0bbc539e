"""The update rule of every optimizer, in plain JAX. csrc/core/rule.h is its native twin.

With w the parameter, g its gradient, and m and v the first and second moments:

    g <- g + coupled_decay * w
    m <- first_decay * m + first_gain * g
    v <- second_decay * v + second_gain * g^2          (or the mean of g^2 over the row)
    w <- w - rate * direction - decoupled_decay * w

    direction = first_weight * m + gradient_weight * g              or g, without m
    rate = learning_rate / (sqrt(second_weight * v) + eps)          or learning_rate, without v

An optimizer is a choice of moments and coefficients. A positive v is stored as at least
`second_floor`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._common.dtypes import accumulator_dtype
from jsparse._primitives.tables import rounding


class Coefficients(NamedTuple):
    """Scalars, in the order in which the kernels read them. `second_floor` follows them there."""

    learning_rate: Any
    coupled_decay: Any = 0.0
    decoupled_decay: Any = 0.0
    first_decay: Any = 0.0
    first_gain: Any = 1.0
    first_weight: Any = 1.0
    gradient_weight: Any = 0.0
    second_decay: Any = 1.0
    second_gain: Any = 1.0
    second_weight: Any = 1.0
    eps: Any = 0.0
    halflife: Any = 1.0


class Variables(NamedTuple):
    """A parameter and its state, with None for what an optimizer does not keep.

    An array with one number per row lacks the parameter's trailing axes.
    """

    param: Any
    first: Any = None  # per element
    second: Any = None  # per element or per row
    row_count: Any = None  # per row: its visits, each fading by half in `halflife` steps
    last_seen: Any = None  # per row: the step of its last visit


class Result(NamedTuple):
    variables: Variables
    rate: jax.Array
    update: jax.Array
    decayed_gradient: jax.Array


def per_element(array: jax.Array, like: jax.Array) -> jax.Array:
    """Makes one number per row broadcast along the row."""
    return jnp.expand_dims(array, range(array.ndim, like.ndim))


def unless_zero(x: jax.Array, function: Any, otherwise: Any) -> jax.Array:
    """`function(x)`, but `otherwise` at 0, where neither it nor a derivative may become NaN."""
    return jnp.where(x == 0, otherwise, function(jnp.where(x == 0, 1, x)))


def second_floor(second: jax.Array | None) -> float:
    """The least positive second moment. Stored as 0, it would leave only eps to divide by.

    The other dtypes reach as low as the one that the square is computed in.
    """
    is_narrow = second is not None and second.dtype == jnp.float16
    return float(jnp.finfo(jnp.float16).smallest_subnormal) if is_narrow else 0.0


def _term(coefficient: jax.Array, x: jax.Array) -> jax.Array:
    """A coefficient of 0 switches its term off. It keeps its derivative where `x` is finite."""
    return coefficient * jnp.where((coefficient == 0) & ~jnp.isfinite(x), 0, x)


def apply(
    old: Variables, grad: jax.Array, coefficients: Coefficients, step: Any, noise: Any
) -> Result:
    """Updates every row. `noise` is `element_noise`, or None to round to nearest."""
    wide = accumulator_dtype(old.param.dtype)
    c = Coefficients(*(jnp.asarray(value, wide) for value in coefficients))
    w, first, second, row_count = jax.tree.map(lambda array: array.astype(wide), old[:4])

    decay, last_seen = c.coupled_decay, old.last_seen
    if row_count is not None:
        counted = jnp.where(row_count > 0, row_count, 0)
        decay *= per_element(unless_zero(counted, lambda n: c.halflife / n, 1), w)
    if last_seen is not None:
        idle = jnp.maximum(step - last_seen, 0).astype(wide)
        row_count = 1 + jnp.exp2(-idle / c.halflife) * row_count
        last_seen = jnp.maximum(last_seen, step)
    direction = grad = grad.astype(wide) + _term(decay, w)

    rate = c.learning_rate
    if first is not None:
        first = _term(c.first_decay, first) + c.first_gain * grad
        direction = _term(c.first_weight, first) + _term(c.gradient_weight, grad)
    if second is not None:
        square = jnp.mean(grad * grad, tuple(range(second.ndim, w.ndim)))
        second = _term(c.second_decay, second) + c.second_gain * square
        root = unless_zero(c.second_weight * second, jnp.sqrt, 0)
        rate = unless_zero(root + c.eps, lambda divisor: c.learning_rate / divisor, 0)
        if floor := second_floor(old.second):
            second = jnp.where((second > 0) & (second < floor), floor, second)
    update = -(per_element(rate, w) * direction + _term(c.decoupled_decay, w))

    stored = [
        None if new is None else rounding.narrow(new, old[stream].dtype, noise, stream)
        for stream, new in enumerate((w + update, first, second, row_count))
    ]
    return Result(Variables._make([*stored, last_seen]), rate, update, grad)
