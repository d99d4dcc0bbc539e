"""Prunes every linear layer of a model in place, and finalizes it."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jsparse import pruning
from jsparse._common import checks, host, scalar_checks
from jsparse._common.types import Scalar, Shape, ShapeLike
from jsparse._formats.compressed import BSR, CSR
from jsparse.nnx import _dense
from jsparse.nnx._arguments import as_predicate, check_model, check_optimizer
from jsparse.nnx._changes import Change, apply
from jsparse.nnx._dense import Features, map_stack
from jsparse.nnx._layers import Layer, Path, check_replaceable, linear_layers, name_of
from jsparse.nnx._linear import SparseLinear
from jsparse.nnx._scores import Scores, scores_of
from jsparse.nnx._variables import stack_of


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
      optimizer: the model's optimizer. Each weight that stays keeps its state. The weights move to
        other slots, so an optimizer that is not passed must not be used again.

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
            "is given each layer and its path, not the layer's variables. A layer that has been "
            "pruned is a SparseLinear, so a schedule should filter by path."
        )
    for path, layer in chosen.items():
        if not isinstance(layer, SparseLinear):
            check_replaceable(op, path, layer)
    _check_untied(op, model, chosen)
    _check_not_normalized(op, model, chosen)
    changes = [
        (_pruned_further if isinstance(layer, SparseLinear) else _pruned)(
            op, path, layer, sparsity, blocks, scores_of(op, path, layer, scores)
        )
        for path, layer in chosen.items()
    ]
    apply(op, model, optimizer, changes)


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
    padded = {}
    for path, layer in linear_layers(model):
        if not isinstance(layer, SparseLinear):
            continue
        if not all(map(host.is_readable, jax.tree.leaves(layer.matrix.pattern))):
            raise TypeError(
                f"{op}: the pattern of {name_of(path)} is traced or abstract, so its entries "
                "cannot be counted. Finalize a model that has its arrays, outside jit."
            )
        if layer.matrix.pattern._may_have_padding:
            padded[path] = layer
    _check_untied(op, model, padded)
    changes = list(map(_compacted, padded.values()))
    apply(op, model, optimizer, changes)


def _check_untied(op: str, model: nnx.Module, chosen: Mapping[Path, Layer]) -> None:
    kernels = {id(vars(layer)["kernel"]): path for path, layer in chosen.items()}
    for first, *others in nnx.find_duplicates(model, only=nnx.Variable):
        variable = functools.reduce(_child, first, model)
        if id(variable) in kernels:
            raise ValueError(
                f"{op}: the kernel of {name_of(kernels[id(variable)])} is shared, as {first} and "
                f"{others[0]}, and this would untie it. Share the whole layer, or do not prune "
                "it."
            )


def _check_not_normalized(op: str, model: nnx.Module, chosen: Mapping[Path, Layer]) -> None:
    for outer, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm):
            for path in (path for path in chosen if path[: len(outer)] == outer):
                raise TypeError(
                    f"{op}: {name_of(path)} is inside a {type(node).__name__}, which needs a dense "
                    "kernel. Leave it out with the filter."
                )


def _child(node: Any, key: Any) -> Any:
    return vars(node)[key] if key in getattr(node, "__dict__", ()) else node[key]


def _pruned(
    op: str, path: Path, layer: Any, sparsity: Scalar, blocks: Shape, scores: Any
) -> Change:
    features, stack = Features.of(layer), _dense.stack_shape(op, name_of(path), layer)
    matrix = map_stack(
        lambda kernel, own: _dense.pruned_kernel(
            op, features, kernel, own, sparsity, blocks
        ).dynamic(),
        stack,
        layer.kernel.get_value(),
        scores,
    )
    return Change(
        layer, matrix, lambda dense: map_stack(features.values_at, stack, dense, matrix.pattern)
    )


def _pruned_further(
    op: str, path: Path, layer: Any, sparsity: Scalar, blocks: Shape, scores: Any
) -> Change:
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
    return Change(layer, matrix, lambda slots: pruning.remap(slots, source))


def _compacted(layer: SparseLinear) -> Change:
    stack = stack_of(layer.matrix)
    capacity = max(1, int((np.asarray(layer.matrix.pattern.indices) >= 0).sum(-1).max()))

    def member(old: CSR | BSR) -> tuple[CSR | BSR, np.ndarray]:
        matrix, source = pruning.compact(old.static(), np.ones(old.pattern.capacity, bool))
        padded = np.pad(source, (0, capacity - len(source)), constant_values=-1)
        return matrix.dynamic(capacity) if stack else matrix, padded

    matrix, source = map_stack(member, stack, layer.matrix)
    return Change(layer, matrix, lambda slots: pruning.remap(slots, source))
