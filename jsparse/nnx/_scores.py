"""Reads the scores that a user gives for a layer's weights."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jsparse._common import checks
from jsparse._common.types import ArrayLike
from jsparse.nnx import _dense
from jsparse.nnx._dense import Features, map_stack
from jsparse.nnx._layers import Layer, Path, name_of
from jsparse.nnx._linear import SparseLinear
from jsparse.nnx._variables import stack_of

Scores = Callable[[Path, jax.Array], ArrayLike] | Mapping[Any, Any]


def scores_of(op: str, path: Path, layer: Layer, scores: Scores | None) -> Any:
    if scores is None:
        return None
    features, name = Features.of(layer), f"the scores of {name_of(path)}"
    if isinstance(layer, SparseLinear):
        stack = stack_of(layer.matrix)
    else:
        stack = _dense.stack_shape(op, name_of(path), layer)
    if not isinstance(scores, Mapping):
        found = scores(path, _dense_kernel(layer))
    elif (found := _look_up(scores, path)) is None:
        raise ValueError(
            f"{op}: scores has nothing at the path {path}. Add it, or leave that layer out with "
            "the filter."
        )
    found = checks.as_array(
        op, name, found.get_value() if isinstance(found, nnx.Variable) else found
    )
    if found.shape != stack + features.shape or jnp.iscomplexobj(found):
        raise ValueError(
            f"{op}: {name} must be real, with the dense kernel's shape {stack + features.shape}, "
            f"got {checks.describe(found)}."
        )
    return found


def _look_up(scores: Mapping[Any, Any], path: Path) -> Any:
    for key in (path, *(separator.join(map(str, path)) for separator in "./")):
        if not isinstance(found := scores.get(key, {}), Mapping):
            return found
    node: Any = scores
    for part in (*path, "kernel"):
        node = node.get(part) if isinstance(node, Mapping) else node
    return node


def _dense_kernel(layer: Layer) -> jax.Array:
    if not isinstance(layer, SparseLinear):
        return layer.kernel.get_value()
    features = Features.of(layer)
    rows, cols = features.matrix_shape
    return map_stack(
        lambda matrix: matrix.to_dense()[:rows, :cols].reshape(features.shape),
        stack_of(layer.matrix),
        layer.matrix,
    )
