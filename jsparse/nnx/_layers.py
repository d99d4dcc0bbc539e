"""Finds the linear layers of a model, and makes them sparse in place."""

from collections.abc import Iterator
from typing import Any

from flax import nnx

from jsparse._formats.compressed import BSR, CSR
from jsparse.nnx import _dense
from jsparse.nnx._dense import Dense
from jsparse.nnx._linear import SparseLinear

Path = tuple[str | int, ...]
Layer = Dense | SparseLinear


def linear_layers(model: nnx.Module) -> Iterator[tuple[Path, Layer]]:
    """Each layer once, with the first of its paths."""
    for path, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, Layer):
            yield path, node  # type: ignore[misc]


def name_of(path: Path) -> str:
    return f"the layer {'.'.join(map(str, path))}" if path else "the model"


def check_replaceable(op: str, path: Path, layer: Dense) -> None:
    _dense.check_plain(op, name_of(path), layer)
    own = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith("flax.")]
    if lost := [name for kind in own for name in vars(kind) if not name.startswith("_")]:
        raise TypeError(
            f"{op}: {name_of(path)} is a {type(layer).__name__}, whose `{lost[0]}` a SparseLinear "
            "would drop. Leave it out with the filter."
        )


def make_sparse(op: str, layer: Any, matrix: CSR | BSR) -> None:
    """Changes the layer itself, so that all that refers to it, in the model or not, follows."""
    was_dense = not isinstance(layer, SparseLinear)
    if was_dense:
        layer.precision = _dense.precision_of(layer)
        for name in ("dot_general", "dot_general_cls", "promote_dtype"):
            vars(layer).pop(name, None)
        object.__setattr__(layer, "__class__", SparseLinear)
    layer._hold(op, matrix, matrix.pattern.is_dynamic, was_dense)
