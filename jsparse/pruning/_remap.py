"""Moves an optimizer's state to follow a matrix's entries when they change slots."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr

from jsparse._common import checks, index_checks
from jsparse._common.checks import as_array
from jsparse._common.types import ArrayLike, PyTree
from jsparse._formats.compressed import BSR
from jsparse._formats.matrix import SparseMatrix
from jsparse._sharding.explicit import out_sharding, reordered, sharded_like, specs_of
from jsparse.pruning._owners import Owner, is_leaf, owners

_State = TypeVar("_State")


def remap(slots: ArrayLike, source: ArrayLike, *, fill: ArrayLike = 0) -> jax.Array:
    """Reorders per-entry data, such as a momentum, to follow a matrix's entries after pruning or
    rewiring has moved them.

    Args:
      slots: an array with one item for each slot of the old matrix, such as a momentum or gates.
        A slot is one position along the first axis of the matrix's `values`.
      source: the old slot of each new slot, as returned by `prune_and_grow`, `rigl` or `compact`.
        For a stack of matrices, as `jax.vmap` gives, `source` and `slots` both start with the
        stack's axes.
      fill: the value for newly grown slots: a scalar, or an array with the shape of the result.

    Returns:
      `slots[source]`, with `fill` where `source` is -1.

    Example:
      >>> print(jsparse.pruning.remap(jnp.array([10.0, 20.0, 30.0]), jnp.array([2, -1, 0])))
      [30.  0. 10.]
    """
    return _remap("remap", slots, source, fill)


def _remap(op: str, slots: ArrayLike, source: ArrayLike, fill: ArrayLike) -> jax.Array:
    slots, fill = as_array(op, "slots", slots), as_array(op, "fill", fill)
    if jnp.iscomplexobj(fill) and not jnp.iscomplexobj(slots):
        raise TypeError(f"{op}: fill must be real, as slots is, got {checks.describe(fill)}.")
    source = index_checks.as_indices(op, "source", source, ndim=None)
    if source.ndim == 0:
        raise ValueError(f"{op}: source must have an index for each slot, got a scalar.")
    stack, count = source.shape[:-1], source.shape[-1]
    axis = len(stack)
    if slots.ndim <= axis or slots.shape[:axis] != stack or slots.shape[axis] < count:
        expected = f"It must start with the stack's axes {stack}, and its next axis"
        raise ValueError(
            f"{op}: got {checks.describe(slots)} for a source of {count} slots. "
            f"{expected if stack else 'Its first axis'} must be the matrix's capacity."
        )
    if isinstance(source, np.ndarray):
        hint = "Pass the source that was returned with this matrix."
        index_checks.check_range(op, "source", source, slots.shape[axis], hint, low=-1)
    source = index_checks.pad_out_of_range(source, slots.shape[axis])
    shape = source.shape + slots.shape[source.ndim :]
    if fill.shape not in ((), shape):
        raise ValueError(f"{op}: fill must be a scalar or of shape {shape}, got {fill.shape}.")
    moved = _gather(slots, jnp.maximum(source, 0))
    is_kept = jnp.expand_dims(source >= 0, range(source.ndim, moved.ndim))
    is_kept, fill = (jnp.broadcast_to(x, shape) for x in (is_kept, fill.astype(slots.dtype)))
    return jnp.where(sharded_like(is_kept, moved), moved, sharded_like(fill, moved))


def _gather(slots: jax.Array, order: jax.Array) -> jax.Array:
    """Reorders the slots of each matrix in a stack."""
    if order.ndim == 1:
        return reordered(slots, order)
    # vmap needs its operands sharded alike along the stack.
    if sharding := out_sharding(slots, specs_of(slots)[: order.ndim - 1]):
        order = jax.sharding.reshard(order, sharding)
    return jax.vmap(_gather)(slots, order)


def remap_state(
    state: _State, sources: PyTree, params: PyTree, *, fill: PyTree | None = None
) -> _State:
    """Updates the state of a jsparse or optax optimizer after pruning or rewiring has moved the
    entries of some matrices.

    It finds each subtree of `state` that has the structure of `params`, and applies `remap` to the
    leaves that belong to the changed matrices. Scalars, such as step counts, and the state of other
    parameters are left unchanged. An array outside those subtrees is an error, because it might
    hold per-entry data that should have been moved.

    Args:
      state: any pytree that contains trees with the structure of `params`.
      sources: a tree with the structure of `params`. For each matrix that has changed, it holds the
        `source` from `prune_and_grow`, `rigl` or `compact`. For any other parameter it holds None,
        or its dictionary leaves the key out. A stack of matrices has a stack of sources.
      params: the tree that the optimizer trains, holding the new matrices or their values.
      fill: a fresh state for `params`, such as `opt.init(params)`, from which newly grown entries
        take their state. By default, their state is zero.

    Returns:
      The new state.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.array([[0.0, 5.0], [0.1, 0.0]])).dynamic()
      >>> params, opt = {"w": A}, jsparse.optim.adagrad(0.01)
      >>> params, state = opt.step(params, {"w": jnp.array([2.0, 3.0])}, opt.init(params))
      >>> params["w"], source = jsparse.pruning.prune_and_grow(params["w"], 1, jnp.ones((2, 2)))
      >>> state = jsparse.pruning.remap_state(state, {"w": source}, params)
      >>> print(state.accumulator["w"])
      [0. 4.]
    """
    op = "remap_state"
    found = owners(state, params)
    params, sources, leaves = _by_path(params), _by_path(sources), _by_path(state)
    for path, source in sources.items():
        _check_source(f"{op}: sources{keystr(path)}", source, params.get(path))
    fills = dict.fromkeys(leaves, 0) if fill is None else _by_path(fill)
    if fills.keys() != leaves.keys():
        raise ValueError(f"{op}: fill must have the structure of state. Pass opt.init(params).")

    def moved(path: KeyPath, leaf: Any, owner: Owner | None) -> Any:
        where, array = f"{op}: state{keystr(path)}", _values(leaf)
        if owner is None:
            if sources and not _is_scalar_or_key(array):
                raise ValueError(
                    f"{where} is {checks.describe(array)}, but is in no tree shaped like params, "
                    "so its slots are unknown. Pass the params that this state was made for (for "
                    "lookahead, params.fast), or pass only a part of the state and move the rest "
                    "with remap."
                )
            return leaf
        if owner.path not in sources:
            return leaf
        param, parts = params[owner.path], jax.tree.leaves(array)
        shape = jnp.shape(_values(param))
        if not parts:  # the leaf is masked out, but it still needs the matrix's new pattern
            return jax.tree.map(lambda _: array, param)
        is_nested = owner.is_nested or parts[0] is not array
        axis, slots = np.ndim(sources[owner.path]) - 1, np.size(sources[owner.path])
        if all(np.ndim(x) == 0 or (np.size(x) == 1 and slots > 1) for x in parts):
            return leaf
        if is_nested or not _has_slots(
            np.shape(array)[axis:], shape[axis:], may_be_flat=not owner.path
        ):
            raise ValueError(
                f"{where} is {'nested state, ' * is_nested}{checks.describe(parts[0])}, which is "
                f"not known to have a number or a block for each slot of values {shape}. Move this "
                "state with remap, or reset it."
            )
        array = _remap(where, array, sources[owner.path], _values(fills[path]))
        if not isinstance(leaf, SparseMatrix):
            return array
        if not isinstance(param, SparseMatrix):
            raise TypeError(f"{where} is a matrix, so params must hold the new matrix too.")
        return param._unchecked(array, param.pattern) if axis else param.with_values(array)

    structure = jax.tree.structure(state, is_leaf=is_leaf)
    return jax.tree.unflatten(structure, map(moved, leaves, leaves.values(), found))


def _is_scalar_or_key(array: Any) -> bool:
    return np.ndim(array) == 0 or (np.shape(array) == (2,) and array.dtype == np.uint32)


def _has_slots(own: tuple[int, ...], shape: tuple[int, ...], *, may_be_flat: bool) -> bool:
    """Whether the shape `own` has a number or a block per slot. `compact` may have removed some."""
    if not own:
        return False
    if own[1:] == shape[1:]:
        return True
    # If params is a single matrix, the tree structure cannot tell whether a vector holds flattened
    # blocks or one number per slot.
    block = math.prod(shape[1:])
    is_flat = may_be_flat and block > 1 and own[0] % block == 0
    return len(own) == 1 and not (is_flat and own[0] >= math.prod(shape))


def _is_matrix(node: object) -> bool:
    return isinstance(node, SparseMatrix)


def _values(leaf: Any) -> Any:
    return leaf.values if _is_matrix(leaf) else leaf


def _by_path(tree: PyTree) -> dict[KeyPath, Any]:
    return dict(jax.tree.leaves_with_path(tree, is_leaf=is_leaf))


def _check_source(where: str, source: Any, param: Any) -> None:
    if param is None:
        raise ValueError(
            f"{where} is not in params. Give sources the structure of params, with one array for "
            "each matrix that has changed."
        )
    shape = np.shape(_values(param))
    # After the stack's axes and the slots, values have no axes in a CSR and two in a BSR.
    allowed: tuple[tuple[int, ...], ...] = shape[:1], shape, shape[:-2] or shape
    if _is_matrix(param):
        allowed = (shape[:-2] if isinstance(param, BSR) else shape,)
    if _is_matrix(source) or np.shape(source) not in allowed:
        raise ValueError(
            f"{where} is {checks.describe(source)}, but its parameter holds "
            f"{checks.describe(_values(param))}. Pass (state, sources, params), with the params "
            "from after the change."
        )
