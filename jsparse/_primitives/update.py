"""update_rows: applies the optimizers' rule to the rows that a gradient touches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jsparse._primitives import bags, rounding, rule
from jsparse._primitives.rule import Coefficients, Variables


class RowGradient(NamedTuple):
    """Row `row_ids[r]` gets the sum of `weights[e] * values[sources[e]]` over its entries `e`,
    which run from `starts[r]` to `starts[r + 1]`. The ids are distinct, apart from padding."""

    row_ids: Any  # [capacity]
    starts: Any  # [capacity + 1]
    sources: Any  # [entries]
    weights: Any  # [entries]
    values: Any  # [bags, dim]

    def sums(self) -> jax.Array:
        """[capacity, dim], with zeros for padding."""
        return bags.pool(self.values, self.sources, self.starts, self.weights)


def plain_update(
    old: Variables, grad: RowGradient, coefficients: Coefficients, step: jax.Array, seed: Any
) -> rule.Result:
    """Gathers, updates and scatters. The rate and the update are those of `grad.row_ids`."""
    ids, (rows, dim) = grad.row_ids, old.param.shape
    live = (ids >= 0) & (ids < rows)
    # Padding goes to distinct rows past the end: JAX differentiates only such scatters cheaply.
    targets = jnp.where(live, ids.astype(jnp.uint32), rows + jnp.arange(len(ids), dtype=jnp.uint32))
    noise = None
    if seed is not None:
        noise = rounding.element_noise(seed, ids[:, None], jnp.arange(dim)[None, :])
    touched = jax.tree.map(lambda array: array.at[targets].get(mode="fill", fill_value=0), old)
    result = rule.apply(touched, grad.sums(), coefficients, step, noise)
    new = jax.tree.map(
        lambda array, part: array.at[targets].set(part, mode="drop", unique_indices=True),
        old,
        result.variables,
    )
    return result._replace(variables=new)


def update_rows(
    old: Variables, grad: RowGradient, coefficients: Coefficients, step: jax.Array, seed: Any
) -> Variables:
    """Updates a table [rows, dim] and its state. `seed` is uint32[2], or None for no noise."""
    return plain_update(old, grad, coefficients, step, seed).variables
