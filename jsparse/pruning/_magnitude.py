"""Prunes blocks by the magnitude of their weights. In a CSR, each entry counts as a block."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, index_checks, scalar_checks
from jsparse._common.dtypes import accumulator_dtype
from jsparse._common.types import ArrayLike, Scalar, Shape
from jsparse._formats import slot_values, slots
from jsparse._formats.matrix import SparseMatrix, check_sparse, float_values
from jsparse._formats.slots import Matrix
from jsparse._ops.weights import as_gates, gate
from jsparse._sharding.explicit import automatic, vary_together
from jsparse.pruning import _select

Norm = Literal["l1", "l2", "max"]


def block_norms(A: SparseMatrix, *, norm: Norm = "l2") -> jax.Array:
    """Returns the norm of each stored block of a sparse matrix.

    The gradient at a block of zeros is zero, so the sum of the norms can serve as a penalty in a
    loss.

    Args:
      A: a `CSR` or a `BSR`. In a `CSR`, each entry counts as a block.
      norm: the norm to take of each block's elements: "l1", "l2" or "max".

    Returns:
      A vector as long as `A.values`, in float32 or a wider type. It holds zeros for padding.

    Example:
      >>> A = jsparse.BSR.from_dense(jnp.array([[3.0, -4.0, 0.0, 1.0]]), block_shape=(1, 2))
      >>> print(jsparse.pruning.block_norms(A))
      [5. 1.]
    """
    return norms("block_norms", A, norm)


def norms(op: str, A: SparseMatrix, norm: Norm) -> jax.Array:
    check_sparse(op, "A", A)
    scalar_checks.check_choice(op, "norm", norm, get_args(Norm))
    values = A._clean_values(op).reshape(A.pattern.capacity, -1)
    values = values.astype(accumulator_dtype(jnp.result_type(values, float)))
    magnitudes = jnp.abs(jnp.where(values == 0, 0, values))  # abs alone has a slope of 1 at 0
    if norm == "max":
        return magnitudes.max(1)
    if norm == "l1" or values.shape[1] == 1:
        return magnitudes.sum(1)
    squares = jnp.square(magnitudes).sum(1)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def gates_by_magnitude(
    A: SparseMatrix, sparsity: Scalar, *, norm: Norm = "l2", absolute: bool = False
) -> jax.Array:
    """Returns boolean gates that prune a given fraction of the blocks, choosing those with the
    smallest norms.

    Of `n` blocks, `floor(n * (1 - sparsity) + 0.5)` are kept. This count is exact, with
    `sparsity` read to seven decimal places. Among blocks with equal norms, those that come
    first in `A.values` are kept. A block whose norm is NaN is pruned first.

    For gradual magnitude pruning, call this function during training with a rising `sparsity`. If
    you `compact` the matrix between calls, pass `absolute=True`, or else the fractions compound.

    Args:
      A: a `CSR` or a `BSR`.
      sparsity: the fraction of the blocks to prune, from 0 to 1. It may be traced.
      norm: the norm to take of each block's elements: "l1", "l2" or "max".
      absolute: whether `n` counts every position in the matrix, so that `sparsity` is that of the
        result. A matrix that is already as sparse then keeps all of its blocks. By default, `n`
        counts only the stored blocks.

    Returns:
      A boolean vector as long as `A.values`, to pass to `jsparse.gate` or `compact`. It is True for
      the blocks to keep, and False for the other blocks and for padding.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.array([[3.0, -1.0], [2.0, -4.0]]))
      >>> print(jsparse.pruning.gates_by_magnitude(A, 0.5))
      [ True False False  True]

    References:
      Zhu and Gupta, "To prune, or not to prune: exploring the efficacy of pruning for model
        compression", 2017.
    """
    op = "gates_by_magnitude"
    sizes = norms(op, A, norm)
    sparsity = scalar_checks.as_number(op, "sparsity", sparsity, "in [0, 1]")
    live = A.pattern._rows(op)[1] >= 0
    stored = live.sum(dtype=np.int32)
    if scalar_checks.as_flag(op, "absolute", absolute):
        kept = jnp.minimum(stored, kept_positions(op, A.pattern._grid, sparsity))
    else:
        kept = _kept(stored, jnp.asarray(sparsity, jnp.float32))
    return largest(jax.lax.stop_gradient(sizes), live, kept)


def kept_positions(op: str, grid: Shape, sparsity: Scalar) -> jax.Array:
    """Returns how many blocks a matrix of `grid` block positions stores at this sparsity."""
    check_countable(op, grid)
    return _kept(np.int32(grid[0] * grid[1]), jnp.asarray(sparsity, jnp.float32))


def check_countable(op: str, grid: Shape) -> None:
    if grid[0] * grid[1] >= index_checks.INT32_MAX:
        raise ValueError(
            f"{op}: {grid[0]} x {grid[1]} positions do not fit 32-bit counts. Use larger blocks, "
            "or cut the matrix with split_matrix."
        )


@jax.jit
def _kept(stored: jax.Array, sparsity: jax.Array) -> jax.Array:
    """Returns how many of the `stored` blocks to keep.

    It uses int32 arithmetic on the seven decimals that float32 holds, so that a traced `sparsity`
    gives the same count as a Python float.
    """
    one = 10**7
    # 128 divides `one`, and scaling by it is exact. A single product would lose the last decimal.
    fraction, whole = jnp.modf(jnp.clip(sparsity, 0, 1) * 128)
    share = one - whole.astype(jnp.int32) * (one // 128)
    share -= jnp.round(fraction * (one // 128)).astype(jnp.int32)
    # Long multiplication, since stored * share overflows.
    high, low = jnp.divmod(stored, one)
    carry, digits = jnp.int32(one // 2), share
    for _ in range(7):
        carry, digits = (carry + low * (digits % 10)) // 10, digits // 10
    return high * share + low * digits + carry


@host.jit(inline=False)
@automatic
def largest(sizes: jax.Array, live: jax.Array, k: jax.Array) -> jax.Array:
    """Returns gates that keep the `k` largest of the sizes that are `live`."""
    k = vary_together(k, sizes, live)[0]
    return _select.as_list(_select.top_k_in_list(_select.gather_from(sizes), live, k), len(sizes))


def gates_by_threshold(A: SparseMatrix, threshold: Scalar, *, norm: Norm = "l2") -> jax.Array:
    """Returns boolean gates that keep the blocks whose norm is at least `threshold`.

    Args:
      A: a `CSR` or a `BSR`.
      threshold: the smallest norm to keep. It may be traced.
      norm: the norm to take of each block's elements: "l1", "l2" or "max".

    Returns:
      A boolean vector as long as `A.values`, to pass to `jsparse.gate` or `compact`. It is True for
      the blocks to keep, and False for the other blocks and for padding.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.array([[3.0, -1.0], [2.0, -4.0]]))
      >>> print(jsparse.pruning.gates_by_threshold(A, 2.0))
      [ True False  True  True]
    """
    op = "gates_by_threshold"
    threshold = scalar_checks.as_number(op, "threshold", threshold, "at least 0")
    return (norms(op, A, norm) >= threshold) & (A.pattern._rows(op)[1] >= 0)


def compact(A: Matrix, gates: ArrayLike) -> tuple[Matrix, jax.Array]:
    """Removes the blocks whose gate is 0 from a matrix, and multiplies the others by their gates.

    The result equals `jsparse.gate(A, gates)`, but no longer stores the removed blocks. A matrix
    with a static pattern gets a smaller static pattern, so `gates` must be concrete. A matrix with
    a dynamic pattern can be compacted under `jit`, because its arrays keep their shapes: the room
    that is freed becomes padding. To give that room back, compact `A.static()` outside `jit`.

    Args:
      A: a `CSR` or a `BSR`.
      gates: a real or boolean vector as long as `A.values`.

    Returns:
      A pair `(matrix, source)`. The matrix has its entries in row-major order. `source[i]` is the
      index in `A.values` that `matrix.values[i]` came from, or -1 for padding. Pass `source` to
      `remap` or `remap_state` to move an optimizer's state in the same way.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.array([[3.0, -1.0], [2.0, -4.0]]))
      >>> A, source = jsparse.pruning.compact(A, jnp.array([True, False, False, True]))
      >>> print(A.values, source)
      [ 3. -4.] [0 3]
    """
    op = "compact"
    float_values(op, A)
    checked, pattern = as_gates(op, A, gates), A.pattern
    xp, gates, *coordinates = host.numpy_or_jax(
        checks.as_host_or_traced(op, "gates", gates), *pattern._coordinates(op)
    )
    if xp is not np and not pattern.is_dynamic:
        raise TypeError(
            f"{op}: traced gates cannot set the size of a static pattern. Call it outside jit, or "
            "pass A.dynamic()."
        )
    rows, cols = (xp.where(gates != 0, indices, -1) for indices in coordinates)
    values = gate(A, checked).values
    result, order = slots.rearranged(A, rows, cols, values, A.shape, dynamic=pattern.is_dynamic)
    return result, host.to_device(xp.where(cols[order] >= 0, order, -1))


def group_lasso(
    A: Matrix, rate: Scalar, gates: ArrayLike | None = None, *, eps: Scalar = 1e-12
) -> Matrix:
    """Shrinks the l2 norm of each block by `rate`, so that small blocks become exactly zero.

    This is the proximal step of the group lasso penalty, with one group for each block:

        block = block * (1 - min(rate / sqrt(sum(block ** 2) + eps), 1))

    Args:
      A: a `CSR` or a `BSR`.
      rate: the learning rate times the strength of the penalty. It may be traced.
      gates: an optional vector as long as `A.values`. Blocks whose gate is 0 are left unchanged.
      eps: a small positive number added inside the square root.

    Returns:
      A matrix with the pattern and dtype of `A`.

    Example:
      >>> A = jsparse.BSR.from_dense(jnp.array([[3.0, 4.0, 0.0, 1.0]]), block_shape=(1, 2))
      >>> print(jsparse.pruning.group_lasso(A, 2.5).to_dense())
      [[1.5 2.  0.  0. ]]

    References:
      Yuan and Lin, "Model selection and estimation in regression with grouped variables", 2006.
    """
    op = "group_lasso"
    values = float_values(op, A)
    wide = values.astype(accumulator_dtype(values.dtype))
    rate = jnp.asarray(scalar_checks.as_number(op, "rate", rate, "at least 0"), wide.dtype)
    eps = jnp.asarray(scalar_checks.as_number(op, "eps", eps, "positive"), wide.dtype)
    squares = jnp.square(wide).reshape(len(wide), -1).sum(1)
    factors = 1 - jnp.minimum(rate / jnp.sqrt(squares + eps), 1)
    if gates is not None:
        factors = jnp.where(host.unfoldable(as_gates(op, A, gates)) == 0, 1, factors)
    return A._unchecked(
        (wide * slot_values.per_slot(factors, wide)).astype(values.dtype), A.pattern
    )
