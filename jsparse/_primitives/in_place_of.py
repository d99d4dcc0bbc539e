"""in_place_of: one array's value with another's derivatives.

It is a primitive because `scan` drops a `custom_jvp` rule from the forward pass of a gradient. A
second derivative then differentiates the function's body, which must have the right derivative too.
"""

from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from jsparse._primitives import axes

in_place_of_p = axes.new_primitive("in_place_of")


def in_place_of(value: jax.Array, original: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `original`, which has its type and is never computed."""
    return in_place_of_p.bind(*axes.vary_together(value, original))


def _batch(operands: Any, mapped: Any) -> tuple[jax.Array, int]:
    return in_place_of(*axes.map_all(operands, mapped)), 0


in_place_of_p.def_abstract_eval(lambda value, original: value)
ad.primitive_jvps[in_place_of_p] = lambda primals, tangents: (in_place_of(*primals), tangents[1])
ad.primitive_transposes[in_place_of_p] = lambda cotangent, value, original: [None, cotangent]
batching.primitive_batchers[in_place_of_p] = _batch
mlir.register_lowering(in_place_of_p, lambda ctx, value, original: [value])
