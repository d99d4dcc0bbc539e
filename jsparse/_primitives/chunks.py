"""What the portable products share: they visit entries a chunk at a time, so that no array of
[entries, width] is built."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jsparse._primitives.axes import vary_together

_MIN_FEATURES, _MAX_FEATURES = 256, 16384


def chunk_size(features: int, block_shape: Sequence[int]) -> int:
    """Entries per chunk, so that a chunk gathers no more than the dense operands' `features`."""
    if jax.export.is_symbolic_dim(features):
        features = _MAX_FEATURES
    return max(1, min(max(features, _MIN_FEATURES), _MAX_FEATURES) // max(block_shape))


def as_blocks(dense: jax.Array, block: int, features_last: bool) -> jax.Array:
    """[blocks, block, width]."""
    dense = dense.T if features_last else dense
    return dense.reshape(dense.shape[0] // block, block, dense.shape[1])


def take_blocks(blocks: jax.Array, indices: jax.Array) -> jax.Array:
    """`blocks[indices]`, with zeros for -1."""
    if blocks.shape[0] == 0:
        return jnp.zeros((len(indices), *blocks.shape[1:]), blocks.dtype)
    return blocks.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def scan_chunks(
    step: Callable[..., tuple[jax.Array, Any]],
    carry: jax.Array,
    per_slot: Sequence[jax.Array],
    size: int,
) -> tuple[jax.Array, Any]:
    """Runs `carry, out = step(carry, *chunks)`, and joins the outs. Pads with -1, as padding is."""
    capacity = per_slot[0].shape[0]
    if not jax.export.is_symbolic_dim(capacity) and capacity <= size:
        return step(carry, *per_slot)
    count = -(-capacity // size)

    def chunked(array: jax.Array) -> jax.Array:
        padding = jnp.full((count * size - capacity, *array.shape[1:]), -1).astype(array.dtype)
        return jnp.concatenate([array, padding]).reshape(count, size, *array.shape[1:])

    carry, *chunks = vary_together(carry, *map(chunked, per_slot))
    carry, outs = jax.lax.scan(lambda state, chunk: step(state, *chunk), carry, chunks)
    return carry, jax.tree.map(lambda out: jax.lax.collapse(out, 0, 2)[:capacity], outs)
