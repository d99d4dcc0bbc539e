"""Reads Flax's dense layers, and chooses the weights that a sparse one keeps."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes

from jsparse._common import checks, host
from jsparse._common.scalar_checks import as_precision
from jsparse._common.types import PyTree, Scalar, Shape
from jsparse._formats import packed
from jsparse._formats.compressed import BSR, CSR
from jsparse._formats.pattern import Pattern
from jsparse._ops.assemble import values_at
from jsparse._sharding.explicit import replicated
from jsparse.nnx._variables import as_matrix
from jsparse.pruning import _magnitude

DENSE_LAYERS = nnx.Linear, nnx.LinearGeneral
Dense = nnx.Linear | nnx.LinearGeneral


@dataclasses.dataclass(frozen=True)
class Features:
    """The axes of a layer's dense kernel, which follow those of any stack."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, layer: Any) -> Self:
        sizes = layer.in_features, layer.out_features
        return cls(*(tuple(np.atleast_1d(own).tolist()) for own in sizes))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs + self.outputs

    @property
    def matrix_shape(self) -> Shape:
        return math.prod(self.inputs), math.prod(self.outputs)

    def padded_shape(self, block_shape: Shape) -> Shape:
        rows, cols = self.matrix_shape
        return rows + -rows % block_shape[0], cols + -cols % block_shape[1]

    def values_at(self, dense: Any, pattern: Pattern) -> jax.Array:
        """Reads an array that has the shape of one dense kernel at a pattern's entries."""
        xp, dense = (np, np.asarray(dense)) if host.is_readable(dense) else (jnp, replicated(dense))
        spare = np.subtract(pattern.shape, self.matrix_shape)
        matrix = xp.pad(dense.reshape(self.matrix_shape), [(0, size) for size in spare])
        return values_at(matrix, pattern)


def check_plain(op: str, name: str, layer: Dense) -> None:
    """Refuses a layer that does more than a sparse one would."""
    base = next(kind for kind in DENSE_LAYERS if isinstance(layer, kind))
    held = {path[0] for path, _ in nnx.to_flat_state(nnx.state(layer, graph=True))}
    products = layer.dot_general, getattr(layer, "dot_general_cls", None)
    for is_lost, what in (
        (type(layer).__call__ is not base.__call__, "its own __call__"),
        (held - {"kernel", "bias"}, f"the variables {sorted(held - {'kernel', 'bias'})}"),
        (any(own not in (None, jax.lax.dot_general) for own in products), "its own dot_general"),
        (layer.promote_dtype is not dtypes.promote_dtype, "its own promote_dtype"),
    ):
        if is_lost:
            raise TypeError(
                f"{op}: {name} is a {type(layer).__name__} with {what}, which a SparseLinear would "
                f"drop. Leave it dense, or copy its weights into a plain nnx.{base.__name__} first."
            )


def precision_of(layer: Dense) -> jax.lax.Precision | None:
    """Flax also allows a precision for each operand, of which this gives the higher."""
    given = layer.precision if isinstance(layer.precision, tuple) else (layer.precision,)
    precisions = [as_precision("SparseLinear", own) for own in given if own is not None]
    return max(precisions, key=lambda precision: precision.value, default=None)


def stack_shape(op: str, name: str, layer: Dense) -> tuple[int, ...]:
    """The axes that come before those of one kernel."""
    shape, own = np.shape(layer.kernel.get_value()), Features.of(layer).shape
    if shape[-len(own) :] != own:
        raise ValueError(
            f"{op}: the kernel of {name} has the shape {shape}, which does not end in {own}. Stack "
            "layers along leading axes."
        )
    return shape[: -len(own)]


def map_stack(function: Callable[..., PyTree], stack: tuple[int, ...], *trees: PyTree) -> PyTree:
    """Like `vmap` over each axis of the stack, but concrete members stay concrete."""
    if not stack:
        return function(*trees)
    members = [
        map_stack(function, stack[1:], *jax.tree.map(lambda x: replicated(x)[i], trees))  # noqa: B023
        for i in range(stack[0])
    ]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *members)


def largest(op: str, matrix: CSR | BSR, sparsity: Scalar, scores: jax.Array | None) -> jax.Array:
    """Gates that keep the blocks of largest norm, or of largest sum of the values `scores`."""
    if scores is None:
        return _magnitude.gates_by_magnitude(matrix, sparsity, absolute=True)
    sums = scores.reshape(len(scores), -1).sum(1, dtype=jnp.result_type(scores, jnp.int32))
    kept = _magnitude.kept_positions(op, matrix.pattern._grid, sparsity)
    return _magnitude.largest(sums, matrix.pattern._rows(op)[1] >= 0, kept)


def pruned_kernel(
    op: str, features: Features, kernel: Any, scores: Any, sparsity: Scalar, block_shape: Shape
) -> CSR | BSR:
    """Prunes one dense kernel. The pattern is static, unless the kernel or scores are traced."""
    if isinstance(kernel, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{op}: the layer is abstract, so it has no weights to choose from. For an abstract "
            "sparse layer, prune inside nnx.eval_shape."
        )
    if checks.is_traced(sparsity):
        raise TypeError(
            f"{op}: sparsity is traced, but it sets the size of a layer that is still dense. Prune "
            "once outside jit, if only to a sparsity of 0."
        )
    shape = features.padded_shape(block_shape)
    grid = packed.Sizes(shape, block_shape, 1).grid
    with jax.ensure_compile_time_eval():
        count = int(_magnitude.kept_positions(op, grid, sparsity))
    full = Pattern.from_mask(np.ones(grid, bool), block_shape)
    scores = None if scores is None else features.values_at(scores, full)
    kept = largest(op, as_matrix(features.values_at(kernel, full), full), sparsity, scores)
    positions = (
        np.flatnonzero(kept) if host.is_readable(kept) else jnp.flatnonzero(kept, size=count)
    )
    pattern = packed.at_positions(op, positions, packed.Sizes(shape, block_shape, max(count, 1)))
    return as_matrix(features.values_at(kernel, pattern), pattern)
