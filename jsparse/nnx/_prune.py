"""Prunes every linear layer of a model in place, and carries the optimizer's state along."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jsparse import pruning
from jsparse._common import checks, scalar_checks
from jsparse._common.types import ArrayLike, Scalar, Shape, ShapeLike
from jsparse._formats.compressed import BSR, CSR
from jsparse.nnx import _dense
from jsparse.nnx._arguments import as_predicate, check_model, check_optimizer
from jsparse.nnx._dense import Dense, Features, map_stack
from jsparse.nnx._linear import SparseLinear, holding_values

Path = tuple[str | int, ...]
Layer = Dense | SparseLinear
Scores = Callable[[Path, jax.Array], ArrayLike] | Mapping[Any, Any]


@dataclasses.dataclass(frozen=True)
class _Change:
    """A layer's new weights. `move` does to an array like its old kernel what was done to that."""

    layer: Layer
    matrix: CSR | BSR
    move: Callable[[jax.Array], jax.Array]


def prune(
    model: nnx.Module,
    sparsity: Scalar,
    *,
    block_shape: ShapeLike = (1, 1),
    filter: nnx.filterlib.Filter = ...,
    scores: Scores | None = None,
    optimizer: nnx.Optimizer | None = None,
) -> None:
    """Prunes a model's linear layers in place, each to the same sparsity.

    Every `nnx.Linear` and `nnx.LinearGeneral` becomes a `SparseLinear` with a dynamic pattern, and
    each member of a stack gets a pattern of its own. A later call prunes further without changing
    any shape, so a jitted step is not compiled again. Call `finalize` after the last one. If any
    layer is refused, nothing is changed.

    Args:
      model: the module to prune.
      sparsity: the fraction of each layer's blocks that are gone afterwards, from 0 to 1. A layer
        that is already sparser stays as it is. It may be traced, once the layers are sparse.
      block_shape: the shape of a block, which need not divide the kernels. A layer that is already
        sparse keeps its own.
      filter: a Flax filter, such as `nnx.PathContains("mlp")`, which is given each layer and its
        path in the model.
      scores: a score for each weight, in the shape of the dense kernel. The blocks with the largest
        sums are kept, and by default those with the largest l2 norms. It is a function of
        `(path, dense kernel)`, or a mapping from the layers' paths, or a tree like the dense
        model's state.
      optimizer: the model's optimizer. Each weight that stays keeps its state.

    Example:
      >>> from flax import nnx
      >>> model = nnx.Sequential(nnx.Linear(10, 20, rngs=nnx.Rngs(0)), nnx.relu)
      >>> for sparsity in (0.5, 0.9):
      ...     jsparse.nnx.prune(model, sparsity)
      >>> jsparse.nnx.finalize(model)
      >>> model.layers[0].matrix
      CSR(float32[20], shape=(10, 20), entries=20, static)
    """
    op = "prune"
    check_model(op, model)
    check_optimizer(op, optimizer)
    sparsity = scalar_checks.as_number(op, "sparsity", sparsity, "in [0, 1]")
    blocks = scalar_checks.as_shape(op, "block_shape", block_shape, minimum=1)
    selects = as_predicate(op, "filter", filter, 'nnx.PathContains("mlp")')
    if not (scores is None or callable(scores) or isinstance(scores, Mapping)):
        raise TypeError(
            f"{op}: scores must be a function of (path, kernel), or a mapping from paths to "
            f"arrays, got {checks.describe(scores)}."
        )
    chosen = {path: layer for path, layer in linear_layers(model) if selects(path, layer)}
    if not chosen:
        raise ValueError(
            f"{op}: the filter selects no Linear, LinearGeneral or SparseLinear in the model. It "
            "is given each layer and its path, not the layer's variables."
        )
    for path, layer in chosen.items():
        if not isinstance(layer, SparseLinear):
            check_replaceable(op, path, layer)
    _check_untied(op, model, chosen)
    changes = [
        (_pruned_further if isinstance(layer, SparseLinear) else _pruned)(
            op, path, layer, sparsity, blocks, _scores_of(op, path, layer, scores)
        )
        for path, layer in chosen.items()
    ]
    _apply(op, model, optimizer, changes)


def finalize(model: nnx.Module, *, optimizer: nnx.Optimizer | None = None) -> None:
    """Makes a pruned model as small and as fast as it can be, in place.

    Each `SparseLinear` loses its padding, and its pattern becomes static. The members of a stack
    share one compiled program, so they keep dynamic patterns, with the least capacity that holds
    them all. The model can still be trained, and pruned further outside `jit`.

    Args:
      model: the module that was pruned.
      optimizer: the model's optimizer, if training goes on.
    """
    op = "finalize"
    check_model(op, model)
    check_optimizer(op, optimizer)
    changes = []
    for path, layer in linear_layers(model):
        if not isinstance(layer, SparseLinear):
            continue
        if not all(map(_is_concrete, jax.tree.leaves(layer.matrix.pattern))):
            raise TypeError(
                f"{op}: the pattern of {name_of(path)} is traced or abstract, so its entries "
                "cannot be counted. Finalize a model that has its arrays, outside jit."
            )
        if layer.matrix.pattern._may_have_padding:
            changes.append(_compacted(layer))
    _apply(op, model, optimizer, changes)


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


def stack_of(matrix: CSR | BSR) -> tuple[int, ...]:
    return matrix.values.shape[: -1 if isinstance(matrix, CSR) else -3]


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array) and not checks.is_traced(leaf)


def _check_untied(op: str, model: nnx.Module, chosen: Mapping[Path, Layer]) -> None:
    kernels = {id(vars(layer)["kernel"]): path for path, layer in chosen.items()}
    for first, *others in nnx.find_duplicates(model, only=nnx.Variable):
        variable = functools.reduce(_child, first, model)
        if id(variable) in kernels:
            raise ValueError(
                f"{op}: the kernel of {name_of(kernels[id(variable)])} is shared, as {first} and "
                f"{others[0]}, and pruning would untie it. Leave it out with the filter, or share "
                "the whole layer."
            )


def _child(node: Any, key: str | int) -> Any:
    return vars(node)[key] if key in getattr(node, "__dict__", ()) else node[key]


def _scores_of(op: str, path: Path, layer: Layer, scores: Scores | None) -> Any:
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


def _pruned(
    op: str, path: Path, layer: Any, sparsity: Scalar, blocks: Shape, scores: Any
) -> _Change:
    features, stack = Features.of(layer), _dense.stack_shape(op, name_of(path), layer)
    matrix = map_stack(
        lambda *arrays: _dense.pruned_kernel(op, features, *arrays, sparsity, blocks).dynamic(),
        stack,
        layer.kernel.get_value(),
        scores,
    )
    return _Change(
        layer, matrix, lambda dense: map_stack(features.values_at, stack, dense, matrix.pattern)
    )


def _pruned_further(
    op: str, path: Path, layer: Any, sparsity: Scalar, blocks: Shape, scores: Any
) -> _Change:
    features, stack, own = Features.of(layer), stack_of(layer.matrix), layer.matrix.pattern
    if blocks not in ((1, 1), own.block_shape):
        raise ValueError(
            f"{op}: {name_of(path)} already has blocks of {own.block_shape}, which cannot become "
            f"{blocks}. Pass the same block_shape, or leave it out with the filter."
        )

    def member(matrix: CSR | BSR, scores: Any) -> tuple[CSR | BSR, jax.Array]:
        matrix = matrix.dynamic() if stack else matrix
        scores = None if scores is None else features.values_at(scores, matrix.pattern)
        return pruning.compact(matrix, _dense.largest(op, matrix, sparsity, scores))

    matrix, source = map_stack(member, stack, layer.matrix, scores)
    return _Change(layer, matrix, lambda slots: pruning.remap(slots, source))


def _compacted(layer: SparseLinear) -> _Change:
    stack = stack_of(layer.matrix)
    capacity = max(1, int((np.asarray(layer.matrix.pattern.indices) >= 0).sum(-1).max()))

    def member(old: CSR | BSR) -> tuple[CSR | BSR, np.ndarray]:
        matrix, source = pruning.compact(old.static(), np.ones(old.pattern.capacity, bool))
        padded = np.pad(source, (0, capacity - len(source)), constant_values=-1)
        return matrix.dynamic(capacity) if stack else matrix, padded

    matrix, source = map_stack(member, stack, layer.matrix)
    return _Change(layer, matrix, lambda slots: pruning.remap(slots, source))


def _apply(
    op: str, model: nnx.Module, optimizer: nnx.Optimizer | None, changes: Sequence[_Change]
) -> None:
    if optimizer is not None:
        moved = _moved_state(op, model, optimizer, changes)
        nnx.update(optimizer.opt_state, moved)
    for change in changes:
        make_sparse(op, change.layer, change.matrix)


def _moved_state(
    op: str, model: nnx.Module, optimizer: nnx.Optimizer, changes: Sequence[_Change]
) -> nnx.State:
    """Returns the optimizer's state for the changed model."""
    trained = nnx.state(model, optimizer.wrt, graph=True)
    params = dict(nnx.to_flat_state(trained))
    by_kernel = {id(vars(change.layer)["kernel"]): change for change in changes}

    def moved(path: Path, variable: Any) -> Any:
        # A parameter's state has that parameter's path at the end of its own.
        owner = next((params[path[i:]] for i in range(len(path)) if path[i:] in params), None)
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
