"""Pruning, and dynamic sparse training: changing a matrix's pattern inside `jit`."""

from jsparse.pruning._gradient import dense_gradient
from jsparse.pruning._magnitude import (
    block_norms,
    compact,
    gates_by_magnitude,
    gates_by_threshold,
    group_lasso,
)
from jsparse.pruning._remap import remap, remap_state
from jsparse.pruning._rewire import prune_and_grow, rigl

__all__ = [
    "block_norms",
    "compact",
    "dense_gradient",
    "gates_by_magnitude",
    "gates_by_threshold",
    "group_lasso",
    "prune_and_grow",
    "remap",
    "remap_state",
    "rigl",
]
