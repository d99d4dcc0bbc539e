"""CSR and BSR, and the ways to make them."""

from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jsparse._common import checks, host, index_checks
from jsparse._common.types import ArrayLike, SciPySparse, Shape, ShapeLike
from jsparse._formats import canonical, orders, slot_values
from jsparse._formats import pattern as patterns
from jsparse._formats.algebra import Algebra
from jsparse._formats.capacity import as_capacity, fitted_rows, guarded, resized
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import Pattern
from jsparse._primitives.sorting.counting_sort import counting_sort
from jsparse._sharding.explicit import replicated

if TYPE_CHECKING:
    from jax.experimental import sparse

_Matrix = TypeVar("_Matrix", bound=SparseMatrix)


class _Conversions(Algebra):
    """Between the two formats."""

    def to_csr(self) -> "CSR":
        """Returns the matrix as a `CSR`, with an entry for every element of every block."""
        return self._ops.to_csr(self)

    def to_bsr(self, block_shape: ShapeLike, *, capacity: int | None = None) -> "BSR":
        """Returns the matrix as a `BSR`, with a block wherever it has an entry.

        With a dynamic pattern, or a `capacity`, the result is dynamic. By default it then has room
        for a block for each slot.
        """
        return self._ops.to_bsr(self, block_shape, capacity)


class CSR(SparseMatrix, _Conversions):
    """A sparse matrix of single numbers, stored in compressed sparse rows.

    A `CSR` is a pytree. With a static pattern its only leaf is `values`, so `jax.grad` returns a
    `CSR` and any optimizer can train it. To train a matrix with a dynamic pattern, see `split`.

    Args:
      values: [capacity]: a number for each slot of the pattern.
      pattern: the position of each value in the matrix.

    Example:
      >>> A = jsparse.CSR.from_dense(jnp.array([[1.0, 0.0], [2.0, 3.0]]))
      >>> A
      CSR(float32[3], shape=(2, 2), entries=3, static)
      >>> print(A @ jnp.array([1.0, 10.0]))
      [ 1. 32.]
    """

    @classmethod
    def _entry_shape(cls, op: str, pattern: Pattern) -> tuple[int, ...]:
        if pattern.block_shape != (1, 1):
            raise ValueError(f"{op}: the pattern has blocks of {pattern.block_shape}. Use BSR.")
        return ()

    @classmethod
    def from_coo(
        cls,
        rows: ArrayLike,
        cols: ArrayLike,
        values: ArrayLike,
        shape: ShapeLike,
        *,
        capacity: int | None = None,
    ) -> Self:
        """Builds a matrix from the row, the column and the value of each entry, in any order.

        The entries are sorted by row and then by column. Entries at the same position stay
        separate, and add up in products. An entry at (-1, -1) is padding. If `rows` or `cols` is
        traced, the pattern is dynamic, and any entry that is out of range is padding too. With a
        `capacity`, the pattern is dynamic and has that many slots.
        """
        op = "CSR.from_coo"
        return _from_coo(cls, op, rows, cols, values, shape, as_capacity(op, capacity), ndim=1)

    @classmethod
    def from_dense(cls, matrix: ArrayLike, *, capacity: int | None = None) -> Self:
        """Builds a matrix from the non-zeros of a dense matrix.

        With a `capacity`, the pattern is dynamic, and the dense matrix may be traced.
        """
        pattern, blocks = _nonzero_blocks("CSR.from_dense", matrix, (1, 1), capacity)
        return cls(blocks.reshape(-1), pattern)

    @classmethod
    def from_scipy(cls, matrix: SciPySparse, *, capacity: int | None = None) -> Self:
        """Converts any SciPy sparse array or matrix, keeping duplicates and stored zeros.

        The entries of a SciPy CSR keep their order, so `values` lines up with SciPy's `data`. With
        a `capacity`, the pattern is dynamic and has that many slots.
        """
        op = "CSR.from_scipy"
        index_checks.check_scipy(op, matrix)
        capacity = as_capacity(op, capacity)
        if matrix.format == "csr":
            return _from_compressed(cls, op, matrix, (1, 1), capacity)
        coo = canonical.convertible(op, matrix).tocoo()
        return _from_coo(cls, op, coo.row, coo.col, coo.data, coo.shape, capacity, ndim=1)

    @classmethod
    def from_jax_sparse(cls, matrix: "sparse.BCOO | sparse.BCSR") -> Self:
        """Converts a 2-D `BCOO` or `BCSR` of `jax.experimental.sparse`, traced or not."""
        from jax.experimental import sparse  # slow to import, and rarely needed

        op = "CSR.from_jax_sparse"
        if not isinstance(matrix, sparse.BCOO | sparse.BCSR):
            raise TypeError(f"{op}: expected a BCOO or a BCSR, got {type(matrix).__name__}.")
        if matrix.ndim != 2:
            raise ValueError(f"{op}: expected 2 axes, got {matrix.shape}. For more, use jax.vmap.")
        if isinstance(matrix, sparse.BCSR):
            return _from_compressed(cls, op, matrix, (1, 1))
        if matrix.n_sparse != 2:
            matrix = matrix.update_layout(n_batch=0, n_dense=0)
        xp, indices = host.numpy_or_jax(
            index_checks.as_indices(op, "indices", matrix.indices, ndim=2)
        )
        # BCOO pads with indices past the end, and counts negative ones from it.
        shape, indices = np.array(matrix.shape), indices.astype(int)
        indices = xp.where(indices < 0, indices + shape[None], indices)
        inside = ((indices >= 0) & (indices < shape[None])).all(axis=1, keepdims=True)
        rows, cols = xp.where(inside, indices, -1).T
        return _from_coo(cls, op, rows, cols, matrix.data, matrix.shape, None, ndim=1)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """Returns a copy as a SciPy `csr_array`. Half-precision values become float32."""
        return scipy.sparse.csr_array(self._scipy_parts(), shape=self.shape)


class BSR(SparseMatrix, _Conversions):
    """A sparse matrix of dense blocks, stored in compressed sparse rows of blocks.

    A `BSR` works as a `CSR` does. Any block shape that divides the matrix is allowed, and the
    kernels are tuned for square blocks of 8, 16, 32, 64 and 128.

    Args:
      values: [capacity, *block_shape]: a block for each slot of the pattern.
      pattern: the position of each block in the matrix.

    Example:
      >>> pattern = jsparse.Pattern.from_mask([[1, 0], [1, 1]], block_shape=(8, 8))
      >>> W = jsparse.BSR(jnp.ones((3, 8, 8)), pattern)
      >>> (jnp.ones((5, 16)) @ W).shape
      (5, 16)

    References:
      Gray, Radford and Kingma, "GPU Kernels for Block-Sparse Weights", 2017.
    """

    @classmethod
    def _entry_shape(cls, op: str, pattern: Pattern) -> tuple[int, ...]:
        return pattern.block_shape

    @classmethod
    def from_coo(
        cls,
        block_rows: ArrayLike,
        block_cols: ArrayLike,
        blocks: ArrayLike,
        shape: ShapeLike,
        *,
        capacity: int | None = None,
    ) -> Self:
        """Builds a matrix from blocks and their positions, as `CSR.from_coo` does from numbers.

        `blocks` is [entries, *block_shape]. The positions count blocks, and `shape` counts
        elements.
        """
        op = "BSR.from_coo"
        capacity = as_capacity(op, capacity)
        return _from_coo(cls, op, block_rows, block_cols, blocks, shape, capacity, ndim=3)

    @classmethod
    def from_dense(
        cls, matrix: ArrayLike, block_shape: ShapeLike, *, capacity: int | None = None
    ) -> Self:
        """Builds a matrix from the non-zero blocks of a dense one, as `CSR.from_dense` does."""
        pattern, blocks = _nonzero_blocks("BSR.from_dense", matrix, block_shape, capacity)
        return cls(blocks, pattern)

    @classmethod
    def from_scipy(
        cls,
        matrix: SciPySparse,
        block_shape: ShapeLike | None = None,
        *,
        capacity: int | None = None,
    ) -> Self:
        """Converts a SciPy BSR as it is, or any SciPy sparse matrix to the given `block_shape`."""
        op = "BSR.from_scipy"
        index_checks.check_scipy(op, matrix)
        if block_shape is not None:
            _, block_shape, _ = index_checks.shapes(op, matrix.shape, block_shape)
            matrix = canonical.convertible(op, matrix).tobsr(blocksize=block_shape)
        elif matrix.format != "bsr":
            raise TypeError(
                f"{op}: a {type(matrix).__name__} has no blocks. Pass block_shape, or use "
                "CSR.from_scipy."
            )
        return _from_compressed(cls, op, matrix, matrix.blocksize, as_capacity(op, capacity))

    def to_scipy(self) -> scipy.sparse.bsr_array:
        """Returns a copy as a SciPy `bsr_array`. Half-precision values become float32."""
        return scipy.sparse.bsr_array(
            self._scipy_parts(), shape=self.shape, blocksize=self.pattern.block_shape
        )


def from_blocks(blocks: Any, pattern: Pattern) -> CSR | BSR:
    """A CSR if the blocks are 1 x 1, and otherwise a BSR."""
    if pattern.block_shape == (1, 1):
        return CSR._unchecked(blocks.reshape(-1), pattern)
    return BSR._unchecked(blocks, pattern)


def _from_compressed(
    cls: type[_Matrix], op: str, matrix: Any, block_shape: Shape, capacity: int | None = None
) -> _Matrix:
    shape, block_shape, grid = index_checks.shapes(op, matrix.shape, block_shape)
    rows = canonical.compressed_rows(op, matrix.indptr, matrix.indices, grid)
    values = checks.as_data(op, "data", matrix.data)
    return cls(*with_capacity(op, *rows, values, shape, block_shape, capacity))


def _from_coo(
    cls: type[_Matrix],
    op: str,
    rows: Any,
    cols: Any,
    values: Any,
    shape: ShapeLike,
    capacity: int | None,
    *,
    ndim: int,
) -> _Matrix:
    values, rows = checks.as_data(op, "values", values), index_checks.as_indices(op, "rows", rows)
    if values.ndim != ndim or len(values) != len(rows):
        expected = f"({len(rows)},{' block rows, block columns' if ndim == 3 else ''})"
        raise ValueError(f"{op}: {len(rows)} entries need values {expected}, got {values.shape}.")
    shape, block_shape, grid = index_checks.shapes(op, shape, values.shape[1:] or (1, 1))
    rows, cols = canonical.coordinates(op, rows, cols, grid)
    indptr, order = orders.row_major(rows, cols, grid)
    values = slot_values.reorder(replicated(values), order)
    return cls(*with_capacity(op, indptr, cols[order], values, shape, block_shape, capacity))


def with_capacity(
    op: str,
    indptr: Any,
    indices: Any,
    values: Any,
    shape: Shape,
    block_shape: Shape,
    capacity: int | None,
) -> tuple[Any, Pattern]:
    """Values and a pattern, from rows whose padding is last. A capacity makes it dynamic."""
    if capacity is None:
        return values, patterns.from_clean_rows(indptr, indices, shape, block_shape)
    values = resized(values, capacity)
    if capacity < len(indices):
        values = guarded(op, values, indptr[-1])
    rows = fitted_rows(indptr, indices, capacity)
    return values, patterns.DynamicPattern._build(*rows, shape, block_shape)


def _nonzero_blocks(op: str, matrix: Any, block_shape: Any, capacity: Any) -> tuple[Pattern, Any]:
    capacity = as_capacity(op, capacity)
    matrix = checks.as_host_or_traced(op, "the matrix", matrix)
    if not checks.is_traced(matrix) or capacity is None or matrix.ndim != 2:
        matrix = index_checks.concrete_matrix(op, "the matrix", matrix)
    shape, block_shape, grid = index_checks.shapes(op, matrix.shape, block_shape)
    matrix = replicated(matrix).reshape(grid[0], block_shape[0], grid[1], block_shape[1])
    blocks = matrix.swapaxes(1, 2).reshape(-1, *block_shape)
    mask = (blocks != 0).any(axis=(1, 2))
    slots: Any
    if capacity is not None and checks.is_traced(mask):
        index_checks.check_capacity(op, mask.size)
        # `nonzero` would write out of bounds, which checkify reports.
        ranks = jnp.minimum(jnp.where(mask, jnp.cumsum(mask) - 1, capacity), capacity)
        positions = jnp.arange(mask.size, dtype=jnp.int32)
        slots = jnp.full(capacity + 1, -1, jnp.int32).at[ranks].set(positions)[:-1]
        blocks = slot_values.keep(slots >= 0, resized(blocks, max(mask.size, 1))[slots])
        blocks = blocks if capacity >= mask.size else guarded(op, blocks, mask.sum())
    else:
        slots = np.flatnonzero(mask)
        blocks = checks.as_data(op, "the matrix", blocks[slots])
    xp, slots = host.numpy_or_jax(slots if len(slots) else np.full(1, -1))
    rows, cols = (xp.where(slots < 0, -1, own) for own in divmod(slots, max(grid[1], 1)))
    indptr, _ = counting_sort(rows.astype(np.int32), grid[0])
    values, pattern = with_capacity(
        op, indptr, cols.astype(np.int32), blocks, shape, block_shape, capacity
    )
    return pattern, values
