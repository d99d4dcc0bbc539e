"""The gradient of a layer's weights at every position, stored or not."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jsparse import _checks, _settings
from jsparse._formats import slots, validation
from jsparse._formats.validation import Shape
from jsparse._ops.arguments import as_dense
from jsparse._primitives.axes import replicated
from jsparse._primitives.loops import loop
from jsparse._primitives.products import accumulator_dtype
from jsparse.pruning._select import TILE_ELEMENTS

_POOLS: dict[str, Any] = {"sum": jnp.sum, "mean": jnp.mean, "max": jnp.max}


def dense_gradient(
    x: Any, dy: Any, block_shape: Shape = (1, 1), *, pool: str | None = None
) -> jax.Array:
    """The gradient of `y = x @ A` for all of `A`, as if it were dense: `x.T @ dy`.

    Args:
      x: the layer's input, [..., rows].
      dy: the gradient of its output, [..., columns]. See `rigl` for how to get it.
      block_shape: the blocks to pool over.
      pool: None for the gradient itself; or "sum", "mean" or "max" of the magnitudes in each
        block. Pooling works through the gradient in strips, and never holds all of it.

    Returns:
      An array with one element per block, in float32 or wider.

    Example:
      >>> x, dy = jnp.array([[1.0, -2.0]]), jnp.array([[1.0, 3.0]])
      >>> print(jsparse.pruning.dense_gradient(x, dy))
      [[ 1.  3.]
       [-2. -6.]]
      >>> print(jsparse.pruning.dense_gradient(x, dy, (1, 2), pool="max"))
      [[3.]
       [6.]]
    """
    op = "dense_gradient"
    x, dy = as_batches(op, x, dy)
    _, block_shape, _ = validation.shapes(op, (x.shape[1], dy.shape[1]), block_shape)
    if pool is not None:
        _settings.check_choice(op, "pool", pool, _POOLS)
        return pooled(x, dy, block_shape, pool)
    if block_shape != (1, 1):
        raise ValueError(
            f"{op}: blocks of {block_shape} need a pool: 'sum', 'mean' or 'max'. For the gradient "
            "itself, leave block_shape out."
        )
    return _product(x, dy)


def as_batches(op: str, x: Any, dy: Any) -> tuple[jax.Array, jax.Array]:
    """Both as [batch, features]."""
    x, dy = as_dense(op, "x", x), as_dense(op, "dy", dy)
    if x.ndim == 0 or dy.ndim == 0 or x.shape[:-1] != dy.shape[:-1]:
        raise ValueError(
            f"{op}: x and dy must be [..., rows] and [..., columns] with the same leading axes, "
            f"got {_checks.describe(x)} and {_checks.describe(dy)}. For a layer A @ x, pass dy.T "
            "and x.T, in that order."
        )
    batch = math.prod(x.shape[:-1])
    # Gathering a sharded batch moves less than summing its dense gradients would.
    return replicated(x).reshape(batch, x.shape[-1]), replicated(dy).reshape(batch, dy.shape[-1])


def _product(x: jax.Array, dy: jax.Array) -> jax.Array:
    dtype = accumulator_dtype(jnp.result_type(x, dy, float))
    return jnp.matmul(x.T, dy, precision="highest", preferred_element_type=dtype)


def pinned(array: jax.Array, step: jax.Array) -> jax.Array:
    """Ties `array` to a loop's step. Else XLA widens all of a bfloat16 one before the loop."""
    return jax.lax.optimization_barrier((array, step))[0]


def _product_in_parts(x: jax.Array, dy: jax.Array) -> jax.Array:
    """Takes a few examples at a time if `dy` must be widened, so as not to copy all of it."""
    part = max(1, TILE_ELEMENTS // max(1, dy.shape[1]))
    result = jax.eval_shape(_product, x, dy)
    if len(dy) <= part or dy.dtype == result.dtype:
        return _product(x, dy)

    def add_part(number: jax.Array, total: jax.Array) -> jax.Array:
        start = jnp.minimum(number * part, len(dy) - part)  # the last overlaps the one before
        is_new = start + jnp.arange(part) >= number * part
        own = (jax.lax.dynamic_slice_in_dim(pinned(a, start), start, part) for a in (x, dy))
        return total + _product(*(slots.keep(is_new, array) for array in own))

    zeros = jnp.zeros(result.shape, result.dtype)
    return loop(-(-len(dy) // part), add_part, zeros, x, dy)


@functools.partial(jax.jit, static_argnames=("block_shape", "pool"), inline=True)
def pooled(x: jax.Array, dy: jax.Array, block_shape: Shape, pool: str) -> jax.Array:
    (height, width), reduce = block_shape, _POOLS[pool]
    rows, cols = x.shape[1] // height, dy.shape[1] // width
    strip = max(1, TILE_ELEMENTS // max(1, height * dy.shape[1]))

    def pool_strip(x: jax.Array) -> jax.Array:
        count = x.shape[1] // height
        magnitudes = jnp.abs(_product_in_parts(x, dy)).reshape(count, height, cols * width)
        return reduce(reduce(magnitudes, 1).reshape(count, cols, width), 2)

    if rows <= strip:
        return pool_strip(x)

    def write_strip(number: jax.Array, scores: jax.Array) -> jax.Array:
        start = jnp.minimum(number * strip, rows - strip)  # the last overlaps the one before
        own = jax.lax.dynamic_slice_in_dim(pinned(x, start), start * height, strip * height, axis=1)
        return jax.lax.dynamic_update_slice_in_dim(scores, pool_strip(own), start, axis=0)

    scores = jnp.zeros((rows, cols), jax.eval_shape(pool_strip, x).dtype)
    return loop(-(-rows // strip), write_strip, scores, x, dy)
