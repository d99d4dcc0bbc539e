"""Saves a pruned model to one file, and restores it from the shape of the dense one.

docs/checkpoints.md gives the format.
"""

import json
import os
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jsparse._common import checks, host
from jsparse._formats import packed
from jsparse._formats.pattern import Pattern
from jsparse.nnx._arguments import check_model
from jsparse.nnx._dense import Features, map_stack
from jsparse.nnx._layers import check_replaceable, linear_layers, make_sparse
from jsparse.nnx._linear import SparseLinear
from jsparse.nnx._placement import is_key, placed, placed_like
from jsparse.nnx._variables import StaticKernel, as_matrix, stack_of

_Model = TypeVar("_Model", bound=nnx.Module)
_FORMAT = 2


def save(model: nnx.Module, path: str | os.PathLike[str]) -> None:
    """Writes all of a model's variables, and the patterns of its sparse layers, to one file.

    A pattern takes at most one bit for each weight of the dense layer, if its entries are sorted
    and distinct as those of `prune` are. A file that is already there is replaced only when the new
    one is complete.

    Args:
      model: any module, with sparse layers or without.
      path: the name of the file, which is a NumPy `.npz` archive.

    Example:
      >>> import tempfile
      >>> from flax import nnx
      >>> build = lambda: nnx.Sequential(nnx.Linear(10, 20, rngs=nnx.Rngs(0)))
      >>> jsparse.nnx.prune(model := build(), 0.9)
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     jsparse.nnx.save(model, f"{folder}/model.npz")
      ...     restored = jsparse.nnx.restore(nnx.eval_shape(build), f"{folder}/model.npz")
      >>> restored.layers[0].matrix == model.layers[0].matrix
      True
    """
    op = "save"
    check_model(op, model)
    path = _as_path(op, path)
    header: dict[str, Any] = {"format": _FORMAT, "layers": {}, "dtypes": {}}
    arrays = {}
    sparse = {name: own for name, own in _layers(model).items() if isinstance(own, SparseLinear)}
    leaves = _leaves(model) | {_kernel(name): own.matrix.values for name, own in sparse.items()}
    for name, leaf in leaves.items():
        if isinstance(leaf, jax.ShapeDtypeStruct) or checks.is_traced(leaf):
            raise TypeError(f"{op}: {name} is abstract or traced. Save a real model, outside jit.")
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        if array.dtype == object:
            raise TypeError(f"{op}: {name} is {checks.describe(leaf)}, which is not an array.")
        arrays[f"variables/{name}"], header["dtypes"][name] = array, array.dtype.name
    for name, layer in sparse.items():
        pattern = jax.device_get(layer.matrix.pattern)
        stack = np.shape(pattern.indices)[:-1]
        header["layers"][name] = {
            **packed.Sizes.of(pattern)._asdict(),
            "dynamic": pattern.is_dynamic,
            "features": Features.of(layer).shape,
            "stack": stack,
        }
        for number, member in enumerate(np.ndindex(stack)):
            own = jax.tree.map(lambda leaf: leaf[member], pattern)  # noqa: B023
            arrays[f"patterns/{name}/{number}"] = packed.pack(op, own)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        np.savez(Path(folder, "new.npz"), header=json.dumps(header), **arrays)  # type: ignore[arg-type]
        Path(folder, "new.npz").replace(path)


def restore(model: _Model, path: str | os.PathLike[str]) -> _Model:
    """Returns the model that `save` wrote, with its sparse layers and their patterns.

    Args:
      model: the same model before it was pruned, or its abstract shape from `nnx.eval_shape`. It
        may also be pruned already. It is not modified, and only its structure and shardings count.
      path: the name of the file.
    """
    op = "restore"
    check_model(op, model)
    path = _as_path(op, path)
    header, arrays = _read(op, path)
    stored = {
        name: arrays[f"variables/{name}"].view(jnp.dtype(dtype))  # NumPy forgets bfloat16
        for name, dtype in header["dtypes"].items()
    }
    model = nnx.clone(model, graph=True)
    layers = _layers(model)
    for name, layer in layers.items():
        if name in header["layers"]:
            _restore_layer(
                op, name, layer, header["layers"][name], arrays, stored.pop(_kernel(name))
            )
        elif isinstance(layer, SparseLinear):
            raise ValueError(f"{op}: {name} is dense in {path}, so it must be dense in the model.")
    leaves = _leaves(model)
    if differing := sorted(leaves.keys() ^ stored.keys()):
        has, lacks = ("the model", path) if differing[0] in leaves else (path, "the model")
        raise ValueError(f"{op}: {has} has {differing[0]}, but {lacks} does not.")
    state = _plain_state(model)
    restored = [placed_like(op, name, stored[name], leaf) for name, leaf in leaves.items()]
    nnx.update(model, jax.tree.unflatten(jax.tree.structure(state), restored))
    return model


def _as_path(op: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{op}: path must be the name of a file, got {checks.describe(path)}.")
    if Path(path).is_dir():
        raise ValueError(
            f"{op}: {path} is a folder, but a saved model is one file. Open the folder of an Orbax "
            "checkpoint with Orbax."
        )
    return Path(path)


def _read(op: str, path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            header, arrays = json.loads(archive["header"].item()), dict(archive)
            version = header["format"]
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise ValueError(
            f"{op}: {path} is damaged, or was not written by jsparse.nnx.save ({error})."
        ) from None
    if version != _FORMAT:
        raise ValueError(f"{op}: {path} has format {version}, which needs a later jsparse.")
    return header, arrays


def _layers(model: nnx.Module) -> dict[str, Any]:
    return {"/".join(map(str, path)): layer for path, layer in linear_layers(model)}


def _kernel(layer_name: str) -> str:
    return f"{layer_name}/kernel".removeprefix("/")


def _plain_state(model: nnx.Module) -> nnx.State:
    """The model's state without its sparse layers' weights and patterns, and without variables."""
    weights = {
        id(vars(layer).get(name))
        for layer in _layers(model).values()
        if isinstance(layer, SparseLinear)
        for name in ("kernel", "pattern", "static_pattern")
    }
    return nnx.as_pure(nnx.state(model, lambda _, own: id(own) not in weights, graph=True))


def _leaves(model: nnx.Module) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(_plain_state(model))
    }


def _restore_layer(
    op: str,
    name: str,
    layer: Any,
    entry: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    values: np.ndarray,
) -> None:
    sizes = packed.Sizes(tuple(entry["shape"]), tuple(entry["block_shape"]), entry["capacity"])
    stack = tuple(entry["stack"])

    def member(number: np.ndarray) -> Pattern:
        pattern = packed.unpack(op, arrays[f"patterns/{name}/{number}"], sizes)
        return pattern.dynamic() if entry["dynamic"] else pattern

    numbers = np.arange(np.prod(stack, dtype=int)).reshape(stack)
    matrix = as_matrix(host.to_device(values), map_stack(member, stack, numbers))
    found = (*stack_of(matrix), *entry["features"])
    wanted = found[: -len(entry["features"])] + Features.of(layer).shape
    if not isinstance(layer, SparseLinear):
        check_replaceable(op, (name,), layer)
        wanted = np.shape(layer.kernel.get_value())
    if found != wanted:
        raise ValueError(
            f"{op}: {_kernel(name)} was stored for the shape {found}, but needs {wanted}."
        )
    kernel = vars(layer)["kernel"]
    if isinstance(kernel, StaticKernel) and kernel.get_metadata("pattern") == matrix.pattern:
        kernel.set_value(placed(matrix.values, kernel.get_value()))
    else:
        make_sparse(op, layer, matrix)
