"""Moves a matrix's smallest entries to the free positions with the highest scores."""

import functools
from typing import SupportsIndex

import jax
import jax.numpy as jnp

from jsparse._common import checks, host, index_checks
from jsparse._common.checks import as_real
from jsparse._common.types import ArrayLike
from jsparse._formats import orders, slot_values, slots
from jsparse._formats.matrix import SparseMatrix, check_sparse
from jsparse._formats.slots import Matrix
from jsparse._primitives.loops import loop
from jsparse._sharding.explicit import automatic, sharded_like, vary_together
from jsparse.pruning import _gradient, _select
from jsparse.pruning._magnitude import check_countable, norms

# Up to this many scores are computed once and stored. With more, each pass of the selection
# computes them again.
_KEPT_SCORES = 2**22
_MOVES_AT_ONCE = 2**14

# The row and the column of each slot.
_Coordinates = tuple[jax.Array, ...]


def prune_and_grow(A: Matrix, k: SupportsIndex, scores: ArrayLike) -> tuple[Matrix, jax.Array]:
    """Removes a matrix's `k` smallest entries, and adds `k` entries of zeros at the free positions
    with the highest scores.

    An entry is a number in a `CSR` and a block in a `BSR`. Its size is the sum of its absolute
    values. A position is free if `A` has no entry there, so a position that is pruned is not grown
    again by the same call.

    In a tie, the entry that comes first in `A.values` is pruned, and the first position in
    row-major order is grown. An entry that holds NaN is pruned first, and a position whose score is
    NaN is grown last.

    Args:
      A: a `CSR` or a `BSR`. Convert it with `.dynamic()` before training.
      k: the number of entries to move, which is an integer and may be traced. It is capped at the
        number of entries and at the number of free positions.
      scores: a score for each position, of shape [block rows, block columns]. To grow at random, as
        sparse evolutionary training (SET) does, pass uniform noise.

    Returns:
      A pair `(matrix, source)`. The matrix has as many entries as `A`, in row-major order. It has a
      dynamic pattern and the pytree structure of `A.dynamic()`, so jitted functions do not
      recompile. `source[i]` is the index in `A.values` that `matrix.values[i]` came from, or -1 for
      a grown entry. Pass `source` to `remap` or `remap_state` to move an optimizer's state too.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.array([[0.0, 5.0], [0.1, 0.0]])).dynamic()
      >>> A, source = jsparse.pruning.prune_and_grow(A, 1, jnp.array([[7, 9], [9, 3]]))
      >>> print(*A.to_coo(), source)
      [0 0] [0 1] [0. 5.] [-1  0]

    References:
      Mocanu et al., "Scalable training of artificial neural networks with adaptive sparse
        connectivity inspired by network science", 2018.
    """
    op = "prune_and_grow"
    A, k = _as_rewirable(op, A), _as_count(op, k)
    scores = as_real(op, "scores", scores, A.pattern._grid, "block position")
    return _sharded_as(A, *_by_scores(A, k, scores))


def rigl(A: Matrix, k: SupportsIndex, x: ArrayLike, dy: ArrayLike) -> tuple[Matrix, jax.Array]:
    """Takes one RigL step: removes a matrix's `k` smallest entries, and adds `k` entries of zeros
    at the free positions where the gradient of the layer `y = x @ A` is largest.

    This is `prune_and_grow`, with each block scored by the sum of the absolute values of its
    gradient. The dense gradient is computed one tile at a time, so a large one is never in memory
    all at once. For a layer `y = A @ x`, call `rigl(A, k, dy.T, x.T)`.

    Args:
      A: a `CSR` or a `BSR`.
      k: the number of entries to move, as in `prune_and_grow`.
      x: the layer's input, of shape [..., rows].
      dy: the gradient of the loss with respect to `y`, of shape [..., columns]. To get it, add an
        array of zeros to `y` and differentiate with respect to that array, as the example does.

    Returns:
      A pair `(matrix, source)`, as `prune_and_grow` returns.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.array([[1.0, 0.0], [0.0, 0.1]])).dynamic()
      >>> x, target = jnp.array([[1.0, 0.0]]), jnp.array([[1.0, 2.0]])
      >>> loss = lambda probe: jnp.sum((x @ A + probe - target) ** 2)
      >>> dy = jax.grad(loss)(jnp.zeros((1, 2)))
      >>> A, source = jsparse.pruning.rigl(A, 1, x, dy)
      >>> print(*A.to_coo())
      [0 0] [0 1] [1. 0.]

    References:
      Evci et al., "Rigging the Lottery: Making All Tickets Winners", 2020.
    """
    op = "rigl"
    A, k = _as_rewirable(op, A), _as_count(op, k)
    x, dy = _gradient.as_batches(op, x, dy)
    if (x.shape[1], dy.shape[1]) != A.shape:
        raise ValueError(
            f"{op}: for A of shape {A.shape}, x must be [..., {A.shape[0]}] and dy "
            f"[..., {A.shape[1]}], but their last axes are {x.shape[1]} and {dy.shape[1]}."
        )
    return _sharded_as(A, *_by_gradient(A, k, x, dy))


def _sharded_as(A: Matrix, result: Matrix, source: jax.Array) -> tuple[Matrix, jax.Array]:
    return result._unchecked(sharded_like(result.values, A.values), result.pattern), source


def _as_rewirable(op: str, A: Matrix) -> Matrix:
    check_sparse(op, "A", A)
    A._checked_values(op)
    check_countable(op, A.pattern._grid)
    return A.dynamic()


def _as_count(op: str, k: SupportsIndex) -> jax.Array:
    count = index_checks.as_indices(op, "k", k, ndim=0)
    if not checks.is_traced(count) and count < 0:
        raise ValueError(f"{op}: k must be at least 0, got {count}.")
    return index_checks.saturate_to_int32(count)


@host.jit(inline=False)
@automatic
def _by_scores(A: Matrix, k: jax.Array, scores: jax.Array) -> tuple[Matrix, jax.Array]:
    scores = jax.lax.stop_gradient(scores)
    return _rewire(A, vary_together(k, scores)[0], functools.partial(jax.lax.dynamic_slice, scores))


@host.jit(inline=False)
@automatic
def _by_gradient(A: Matrix, k: jax.Array, x: jax.Array, dy: jax.Array) -> tuple[Matrix, jax.Array]:
    x, dy = jax.lax.stop_gradient((x, dy))
    (rows, cols), block_shape = A.pattern._grid, A.pattern.block_shape
    if rows * cols <= _KEPT_SCORES:
        return _by_scores(A, k, _gradient.pooled(x, dy, block_shape, "sum"))
    window = functools.partial(_gradient.pooled_window, x, dy, block_shape, "sum")
    return _rewire(A, vary_together(k, x, dy)[0], window)


def _rewire(A: Matrix, k: jax.Array, window: _select.Window) -> tuple[Matrix, jax.Array]:
    """Prunes and grows `k` entries. `window(corner, shape)` returns a rectangle of the scores."""
    index, grid = A.pattern._index("prune_and_grow"), A.pattern._grid
    if 0 in grid:
        return A, jnp.arange(index.capacity, dtype=jnp.int32)
    live = index.indices >= 0
    k = vary_together(jnp.clip(k, 0, live.sum(dtype=jnp.int32)), A.values)[0]

    distinct_rows = jnp.where(orders.repeats(index), -1, index.column_indices)
    free = _select.all_except(distinct_rows, index.indices[index.column_slots], grid)
    grown = _select.top_k(_select.in_windows(window, grid[0]), grid[0], free, k)
    k = jnp.minimum(k, _select.size(grown))
    pruned = _select.top_k_in_list(_pruning_scores(jax.lax.stop_gradient(A)), live, k)

    rows = slots.in_slot_order(index, index.column_indices)
    rows, cols = _move(rows, index.indices, pruned, grown, k)
    result, order = slots.rearranged(A, rows, cols, A.values, A.shape, dynamic=True)
    is_kept = ~_select.as_list(pruned, index.capacity)[order]
    result = result._unchecked(slot_values.keep(is_kept, result.values), result.pattern)
    return result, jnp.where(is_kept, order, -1)


def _pruning_scores(A: SparseMatrix) -> _select.Scores:
    """Scores the slots so that the smallest entry has the highest score."""
    # A CSR's magnitudes are computed on demand, since storing them would double its values' memory.
    is_scalar = A.values.ndim == 1 and jnp.issubdtype(A.dtype, jnp.floating)
    sizes = _select.gather_from(A.values if is_scalar else norms("prune_and_grow", A, "l1"))
    return lambda some_slots: ~_select.sort_keys(jnp.abs(sizes(some_slots)))


def _move(
    rows: jax.Array, cols: jax.Array, pruned: jax.Array, grown: jax.Array, k: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Assigns a grown position to each pruned slot, in chunks, so that the cost scales with k."""
    size = min(len(rows), _MOVES_AT_ONCE)
    nth_pruned, nth_grown = _select.nth_position(pruned), _select.nth_position(grown)

    def move_some(step: jax.Array, coordinates: _Coordinates) -> _Coordinates:
        # The last chunk is padded by repeating the last move.
        numbers = jnp.minimum(step * size + jnp.arange(size, dtype=jnp.int32), k - 1)
        row, col = nth_pruned(numbers)
        moved = row * pruned.shape[-1] + col
        pairs = zip(coordinates, nth_grown(numbers), strict=True)
        return tuple(old.at[moved].set(new) for old, new in pairs)

    return loop(-(-k // size), move_some, (rows, cols), k)
