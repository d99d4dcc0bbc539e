"""Gives layers their new weights, and carries the optimizer's state along."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jsparse._formats.compressed import BSR, CSR
from jsparse.nnx._dense import Features
from jsparse.nnx._layers import (
    Layer,
    Path,
    make_sparse,
)
from jsparse.nnx._linear import SparseLinear, holding_values


@dataclasses.dataclass(frozen=True)
class Change:
    """A layer's new weights. `move` does to an array like its old kernel what was done to that."""

    layer: Layer
    matrix: CSR | BSR
    move: Callable[[jax.Array], jax.Array]


def apply(
    op: str, model: nnx.Module, optimizer: nnx.Optimizer | None, changes: Sequence[Change]
) -> None:
    if optimizer is not None:
        moved = _moved_state(op, model, optimizer, changes)
        nnx.update(optimizer.opt_state, moved)
    for change in changes:
        make_sparse(op, change.layer, change.matrix)


def _moved_state(
    op: str, model: nnx.Module, optimizer: nnx.Optimizer, changes: Sequence[Change]
) -> nnx.State:
    """Returns the optimizer's state for the changed model."""
    trained = nnx.state(model, optimizer.wrt, graph=True)
    params = dict(nnx.to_flat_state(trained))
    by_kernel = {id(vars(change.layer)["kernel"]): change for change in changes}

    def moved(path: Path, variable: Any) -> Any:
        # A parameter's state has that parameter's path at the end of its own.
        owner: Any = next((params[path[i:]] for i in range(len(path)) if path[i:] in params), None)
        change, array = by_kernel.get(id(owner)), variable.get_value()
        if change is None or np.shape(array) != np.shape(owner):
            return variable
        was_dense, features = not isinstance(change.layer, SparseLinear), Features.of(change.layer)
        return holding_values(variable, change.matrix, change.move(array), features, was_dense)

    def new_param(_: Path, variable: Any) -> Any:
        change = by_kernel.get(id(variable))
        return variable.get_value() if change is None else change.matrix.values

    def shapes(state: Any) -> dict[Any, Any]:
        leaves = nnx.to_flat_state(nnx.state(nnx.as_pure(state), graph=True))
        return {path: np.shape(leaf) for path, leaf in leaves}

    state = nnx.map_state(moved, nnx.state(optimizer.opt_state, graph=True))
    fresh = jax.eval_shape(optimizer.tx.init, nnx.map_state(new_param, trained))
    wanted = shapes(jax.tree.map(lambda leaf: np.broadcast_to(0, leaf.shape), fresh))
    if differing := wanted.items() ^ shapes(state).items():
        where = ".".join(map(str, min(differing, key=str)[0]))
        raise ValueError(
            f"{op}: the optimizer's state at {where} cannot follow the weights. Either it depends "
            "on a kernel's shape, as in Adafactor and Muon, or the optimizer was made for another "
            "module. Leave the optimizer out, and make a new one afterwards."
        )
    return state
