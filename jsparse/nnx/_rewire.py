"""Gives a sparse layer a new dynamic pattern, during training."""

import jax
import numpy as np
from flax import nnx

from jsparse import pruning
from jsparse._common import index_checks
from jsparse._common.types import ArrayLike
from jsparse._formats.matrix import SparseMatrix, check_sparse
from jsparse.nnx._arguments import check_optimizer
from jsparse.nnx._linear import SparseLinear


def rewire(
    model: nnx.Module,
    optimizer: nnx.Optimizer | None,
    layer: SparseLinear,
    matrix: SparseMatrix,
    source: ArrayLike,
) -> None:
    """Replaces the weight matrix of a `SparseLinear`, and moves the optimizer's state to match.

    A slot is a position along the first axis of `matrix.values`. A weight that stays takes its
    optimizer state to its new slot, and a newly grown weight gets the optimizer's initial state.
    The layer and the optimizer are changed in place. This works inside `nnx.jit` and `nnx.cond`.

    Args:
      model: the module that `optimizer` trains.
      optimizer: the model's optimizer, or None if there is no state to move.
      layer: a `SparseLinear` in `model` whose pattern is dynamic.
      matrix: the new weight matrix, which is the first result of calling `pruning.rigl`,
        `pruning.prune_and_grow` or `pruning.compact` on `layer.matrix`.
      source: the second result of that call, which gives the old slot of each new slot, or -1.
    """
    op = "rewire"
    if not isinstance(layer, SparseLinear) or layer.pattern is None:
        raise TypeError(
            f"{op}: layer must be a SparseLinear on a dynamic pattern. Build it from "
            "pattern.dynamic(), or with rewirable=True."
        )
    check_optimizer(op, optimizer)
    check_sparse(op, "matrix", matrix)
    matrix._checked_values(op)
    old = layer.matrix
    expected = old.shape, old.values.shape, old.dtype
    if (matrix.shape, matrix.values.shape, matrix.dtype) != expected:
        raise ValueError(f"{op}: the layer holds {old!r}, which {matrix!r} cannot replace.")
    if not any(node is layer for _, node in nnx.iter_graph(model)):
        raise ValueError(
            f"{op}: layer is not part of model. Inside jit, take it from the argument."
        )
    source = index_checks.as_indices(op, "source", source)
    if len(source) != (capacity := old.pattern.capacity):
        raise ValueError(f"{op}: source must have the layer's {capacity} slots, got {len(source)}.")
    if isinstance(source, np.ndarray):
        hint = "Pass the source that was returned with this matrix."
        index_checks.check_range(op, "source", source, capacity, hint, low=-1)
    if optimizer is not None:
        _remap_optimizer(model, optimizer, layer.kernel, matrix.values, source)
    layer.kernel.set_value(matrix.values)
    layer.pattern.set_value(matrix.pattern.dynamic())


def _remap_optimizer(
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    kernel: nnx.Param,
    values: jax.Array,
    source: index_checks.Indices,
) -> None:
    trained = nnx.state(model, optimizer.wrt)
    paths = {path for path, node in nnx.iter_graph(model) if node is kernel}
    sources = nnx.map_state(lambda path, _: source if path in paths else None, trained)
    # Use the new values, because some optimizers start their state as a copy of the parameters.
    params = nnx.map_state(lambda path, own: values if path in paths else own, nnx.as_pure(trained))
    state = pruning.remap_state(
        nnx.as_pure(optimizer.opt_state), sources, params, fill=optimizer.tx.init(params)
    )
    nnx.update(optimizer.opt_state, nnx.state(state))
