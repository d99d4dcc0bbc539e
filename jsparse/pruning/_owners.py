"""Finds the parameter that each leaf of an optimizer's state belongs to, by structure alone."""

from typing import Any, NamedTuple

import jax

from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import Pattern


class Owner(NamedTuple):
    path: tuple[Any, ...]  # in the parameters
    is_nested: bool  # the leaf is part of a tree that stands in the parameter's place


def is_leaf(node: Any) -> bool:
    return isinstance(node, SparseMatrix | Pattern)


def owners(state: Any, params: Any) -> list[Owner | None]:
    """One for each leaf of `state`, or None if it is in no subtree shaped like `params`."""
    whole: Any = _match(state, params, ())
    if whole is not None and not any(owner.is_nested for owner in whole):
        return whole
    if _is_single(state):
        return [None]
    parts = [owner for _, child in _children(state)[0] for owner in owners(child, params)]
    # A list of whole trees, or the tuple of an optax chain, may only happen to look like params.
    return parts if whole is None or any(parts) or type(state) is tuple else whole


def _match(state: Any, params: Any, path: tuple[Any, ...]) -> list[Owner] | None:
    """The owners if `state` is shaped like `params`. Parts of it may be masked out."""
    count = len(jax.tree.leaves(state, is_leaf=is_leaf))
    if count == 0 or _is_single(params):
        return [Owner(path, not _is_single(state))] * count
    (own, node), (wanted, wanted_node) = _children(state), _children(params)
    if _is_single(state) or node != wanted_node:
        return None
    found: list[Owner] = []
    for (_, child), (key, param) in zip(own, wanted, strict=True):
        if (part := _match(child, param, path + key)) is None:
            return None
        found += part
    return found


def _is_single(node: Any) -> bool:
    return is_leaf(node) or jax.tree_util.all_leaves([node])


def _children(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
