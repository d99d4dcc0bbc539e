"""Pattern: which entries of a matrix are stored."""

import abc
import functools
import hashlib
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jsparse._common import checks, host, index_checks, scalar_checks
from jsparse._common.types import ArrayLike, SciPySparse, Shape, ShapeLike
from jsparse._formats import canonical, orders
from jsparse._native import compat
from jsparse._primitives.index import Index, entry_rows
from jsparse._primitives.products.static_index import StaticIndex, StaticInfo
from jsparse._primitives.products.stencil import StencilRuns, find_stencil_runs
from jsparse._primitives.sorting.column_order import with_column_order
from jsparse._sharding.explicit import replicated


class Pattern(abc.ABC):
    """The positions of a sparse matrix's entries, row by row. An entry may be a block.

    A *slot* is one position in a matrix's `values`. Row `r` owns the slots from `indptr[r]` up to
    `indptr[r + 1]`, and `indices` holds each slot's column. Columns may be unsorted or repeated. A
    slot that holds no entry is *padding*: that is every slot whose index is -1, and every slot from
    `indptr[-1]` on.

    Concrete indices give a *static* pattern, which has no pytree leaves. It is compiled into the
    program, and it compares and hashes by content. Traced indices, or the method `dynamic`, give a
    *dynamic* pattern, whose indices are leaves, so that it can change without recompiling.

    Attributes:
      shape: the matrix's shape, in elements.
      block_shape: the shape of an entry; (1, 1) for CSR.
      indptr: int32 [block rows + 1]. It is a read-only NumPy array if the pattern is static.
      indices: int32 [capacity], counting blocks. It is of the same kind as `indptr`.
    """

    def __new__(cls, *_: object, **__: object) -> Self:
        if cls is Pattern:
            raise TypeError("Pattern: build one with Pattern.from_csr or Pattern.from_mask.")
        return super().__new__(cls)

    _shape: Shape
    _block_shape: Shape

    @staticmethod
    def from_csr(
        indptr: ArrayLike, indices: ArrayLike, shape: ShapeLike, block_shape: ShapeLike = (1, 1)
    ) -> "Pattern":
        """Builds a pattern from compressed rows. The entries keep the order given.

        Args:
          indptr: where each block row starts in `indices`, and where the last one ends.
          indices: each slot's block column. Its length is the capacity. A concrete index out of
            range is an error. A traced index out of range acts as padding, and
            `checkify.index_checks` reports it.
          shape: the matrix's shape, in elements.
          block_shape: the shape of an entry, which must divide `shape`.

        Example:
          >>> jsparse.Pattern.from_csr([0, 2, 3], [0, 2, 1], shape=(2, 3))
          Pattern(shape=(2, 3), entries=3, static)
        """
        return from_csr("Pattern.from_csr", indptr, indices, shape, block_shape)

    @staticmethod
    def from_coo(
        rows: ArrayLike, cols: ArrayLike, shape: ShapeLike, block_shape: ShapeLike = (1, 1)
    ) -> "Pattern":
        """Builds a pattern from the row and the column of each entry, in any order.

        The entries are sorted as in `CSR.from_coo`. To put data that belongs to the entries into
        the same order, use `sort_edges`.
        """
        return from_coo("Pattern.from_coo", rows, cols, shape, block_shape)[0]

    @staticmethod
    def from_mask(mask: ArrayLike | SciPySparse, block_shape: ShapeLike = (1, 1)) -> "Pattern":
        """Builds a static pattern from a mask, which has a non-zero for each block to be stored.

        The mask must not be traced. It may be dense, or a SciPy sparse array such as the layouts
        give with `sparse=True`.

        Example:
          >>> jsparse.Pattern.from_mask([[1, 0], [1, 1]], block_shape=(8, 8))
          Pattern(shape=(16, 16), block_shape=(8, 8), entries=3, static)
        """
        op = "Pattern.from_mask"
        mask = canonical.concrete_mask(op, "mask", mask)
        block_rows, block_cols = scalar_checks.as_shape(op, "block_shape", block_shape, minimum=1)
        shape = (mask.shape[0] * block_rows, mask.shape[1] * block_cols)
        return from_csr(op, mask.indptr, mask.indices, shape, block_shape)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def block_shape(self) -> Shape:
        return self._block_shape

    @property
    @abc.abstractmethod
    def indptr(self) -> np.ndarray | jax.Array: ...

    @property
    @abc.abstractmethod
    def indices(self) -> np.ndarray | jax.Array: ...

    @property
    def capacity(self) -> int:
        """The number of slots, padding included, which is at least 1."""
        return self.indices.shape[-1]

    @property
    def is_dynamic(self) -> bool:
        """Whether the indices are pytree leaves."""
        return isinstance(self, DynamicPattern)

    def coordinates(self) -> tuple[jax.Array, jax.Array]:
        """Returns the row and the column of each slot, counting blocks.

        Both arrays are int32 [capacity], and hold -1 for padding.
        """
        rows, cols = map(_own_copy, self._coordinates("coordinates"))
        # Inside `jit`, a matrix that is built from a dynamic one's coordinates is dynamic too.
        return host.unfoldable((rows, cols)) if self.is_dynamic else (rows, cols)

    def dynamic(self, capacity: int | None = None) -> "Pattern":
        """Returns the same pattern with its indices as pytree leaves.

        If `capacity` is given, the pattern is padded to that many slots.
        """
        op = "dynamic"
        if capacity is not None:
            capacity = scalar_checks.as_size(op, "capacity", capacity, minimum=1)
        if self.is_dynamic and capacity in (None, self.capacity):
            return self
        capacity = capacity or self.capacity
        xp, indptr, indices = host.numpy_or_jax(*self._rows(op))
        traced = xp is not np
        needed = self.capacity if traced else int(indptr[-1])
        if capacity < needed:
            raise ValueError(
                f"{op}: capacity {capacity} cannot hold the {needed} slots that "
                f"{'a traced pattern may use' if traced else 'are in use'}. Pass {needed} or more."
            )
        index_checks.check_capacity(op, capacity)
        indices = xp.pad(
            indices[:capacity], (0, max(0, capacity - len(indices))), constant_values=-1
        )
        return DynamicPattern._build(indptr, indices, self.shape, self.block_shape)

    def static(self) -> "Pattern":
        """Returns the same pattern as a compile-time constant. The indices must not be traced.

        Every entry stays in its slot, so the same values go with both patterns.
        """
        if not self.is_dynamic:
            return self
        indptr, indices = self._rows("static")
        if checks.is_traced(indptr, indices):
            raise TypeError(
                "static: the pattern is traced, so it cannot become a constant. Call .static() "
                "outside jit, vmap and scan."
            )
        return StaticPattern(indptr, indices, self.shape, self.block_shape)

    @property
    def _grid(self) -> Shape:
        """The shape in blocks."""
        return self.shape[0] // self.block_shape[0], self.shape[1] // self.block_shape[1]

    @property
    def _stencil_runs(self) -> StencilRuns | None:
        return None

    @property
    def _may_have_padding(self) -> bool:
        return True

    @property
    def _may_have_duplicates(self) -> bool:
        return True

    @abc.abstractmethod
    def _index(self, op: str) -> Index:
        """The primitives' operands."""

    @abc.abstractmethod
    def _rows(self, op: str) -> tuple[Any, Any]:
        """`indptr` and `indices`, as NumPy arrays unless they are traced."""

    @abc.abstractmethod
    def _transposed(self) -> "Pattern":
        """The transpose's pattern, whose slots are in the order of `column_slots`."""

    def _coordinates(self, op: str) -> tuple[Any, Any]:
        """Each slot's block row and block column, both -1 for padding."""
        indptr, indices = self._rows(op)
        return entry_rows(indptr, indices), indices

    @abc.abstractmethod
    def _size_summary(self) -> str: ...

    def _summary(self) -> str:
        blocks = "" if self.block_shape == (1, 1) else f"block_shape={self.block_shape}, "
        return f"shape={self.shape}, {blocks}{self._size_summary()}"

    def __repr__(self) -> str:
        return f"Pattern({self._summary()})"


@jax.tree_util.register_static
class StaticPattern(Pattern):
    """Everything derived from the indices is computed once, when first needed."""

    def __init__(self, indptr: Any, indices: Any, shape: Shape, block_shape: Shape) -> None:
        self._shape, self._block_shape = shape, block_shape
        self._indptr, self._indices = np.array(indptr, np.int32), np.array(indices, np.int32)
        self._indptr.flags.writeable = self._indices.flags.writeable = False

    @property
    def indptr(self) -> np.ndarray:
        return self._indptr

    @property
    def indices(self) -> np.ndarray:
        return self._indices

    def _stored_form(self) -> list[memoryview]:
        """Shape, block shape and capacity in int64; then indptr and indices in int32."""
        sizes = np.array([*self.shape, *self.block_shape, self.capacity], "<i8")
        return [
            sizes.data,
            *(a.astype("<i4", copy=False).data for a in (self.indptr, self.indices)),
        ]

    @functools.cached_property
    def _digest(self) -> str:
        """Checkpoints store this in their keys, so it must never change."""
        sha = hashlib.sha256()
        for part in self._stored_form():
            sha.update(part)
        return sha.hexdigest()[:32]

    @functools.cached_property
    def _entries(self) -> int:
        return int(np.count_nonzero(self.indices >= 0))

    @property
    def _may_have_padding(self) -> bool:
        return self._entries < self.capacity

    @functools.cached_property
    def _may_have_duplicates(self) -> bool:
        return not self._is_canonical and bool(orders.repeats(self._device_index).any())

    @functools.cached_property
    def _is_canonical(self) -> bool:
        """Whether the columns rise along each row, with no padding among them."""
        used = self.indices[: self.indptr[-1]]
        falls = np.flatnonzero(used[1:] <= used[:-1]) + 1
        return bool(used.min(initial=0) >= 0 and np.isin(falls, self.indptr).all())

    @functools.cached_property
    def _device_index(self) -> Index:
        index = with_column_order(self.indptr, self.indices, self._grid[1])
        return Index(*map(compat.constant, index))

    @functools.cached_property
    def _static_index(self) -> StaticIndex:
        index = self._device_index
        info = StaticInfo(self._digest, self.indptr, np.asarray(index.column_indptr))
        return StaticIndex.tree_unflatten(info, index)

    @functools.cached_property
    def _stencil_runs(self) -> StencilRuns | None:
        return find_stencil_runs(self.indptr, self.indices) if self.block_shape == (1, 1) else None

    @functools.cached_property
    def _transpose(self) -> "StaticPattern":
        index = self._device_index
        return StaticPattern(
            index.column_indptr, index.column_indices, self.shape[::-1], self.block_shape[::-1]
        )

    def _index(self, op: str) -> Index:
        # Outside a program, patterns of one size share a compilation, so none is specialised.
        return self._static_index if compat.is_staging() else self._device_index

    def _rows(self, op: str) -> tuple[np.ndarray, np.ndarray]:
        return self.indptr, self.indices

    def _transposed(self) -> Pattern:
        return self._transpose

    def _size_summary(self) -> str:
        padded = "" if self._entries == self.capacity else f"capacity={self.capacity}, "
        return f"entries={self._entries}, {padded}static"

    def __eq__(self, other: object) -> bool:
        return self._digest == other._digest if isinstance(other, StaticPattern) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[Any, ...]:
        return StaticPattern, (self.indptr, self.indices, self.shape, self.block_shape)


@jax.tree_util.register_pytree_with_keys_class
class DynamicPattern(Pattern):
    """The column order is among the leaves, so that it is computed per pattern and not per call."""

    def __init__(self, leaves: Index, shape: Shape, block_shape: Shape) -> None:
        self._leaves, self._shape, self._block_shape = leaves, shape, block_shape

    @classmethod
    def _build(
        cls, indptr: Any, indices: Any, shape: Shape, block_shape: Shape
    ) -> "DynamicPattern":
        """From int32 rows that start at 0, never decrease, and have -1 for all padding."""
        index = with_column_order(indptr, indices, shape[1] // block_shape[1])
        return cls(Index(*map(_own_copy, index)), shape, block_shape)

    @property
    def indptr(self) -> np.ndarray | jax.Array:
        return self._leaves.indptr

    @property
    def indices(self) -> np.ndarray | jax.Array:
        return self._leaves.indices

    def _index(self, op: str) -> Index:
        if any(getattr(leaf, "dtype", None) == jax.dtypes.float0 for leaf in self._leaves):
            raise TypeError(
                f"{op}: this is a tangent or a gradient of a dynamic matrix A, and JAX has dropped "
                "its indices. Use A.with_values(dA.values) in place of dA."
            )
        if any(getattr(leaf, "ndim", None) != 1 for leaf in self._leaves):
            raise ValueError(
                f"{op}: the pattern's indices are {checks.describe(self.indices)}, not one list. "
                "For a stack of patterns, use jax.vmap."
            )
        if changed := [leaf.dtype for leaf in self._leaves if leaf.dtype != jnp.int32]:
            raise TypeError(
                f"{op}: the pattern's indices are {changed[0]}, not int32. Did a cast or an "
                "optimizer reach them? Take patterns out of the tree first, with jsparse.split."
            )
        return Index(*(replicated(host.to_device(leaf)) for leaf in self._leaves))

    def _rows(self, op: str) -> tuple[Any, Any]:
        index = self._index(op)
        xp, *rows = host.numpy_or_jax(self.indptr, self.indices)
        return (rows[0], rows[1]) if xp is np else host.unfoldable(index[:2])

    def _transposed(self) -> Pattern:
        index = self._index("T")
        return DynamicPattern._build(
            index.column_indptr, index.column_indices, self.shape[::-1], self.block_shape[::-1]
        )

    def _size_summary(self) -> str:
        shape = getattr(self.indices, "shape", ())
        return f"capacity={shape[-1]}, dynamic" if shape else "dynamic"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        keys = map(GetAttrKey, Index._fields)
        return tuple(zip(keys, self._leaves, strict=True)), (self.shape, self.block_shape)

    def tree_flatten(self) -> tuple[Any, Any]:
        return tuple(self._leaves), (self.shape, self.block_shape)

    @classmethod
    def tree_unflatten(cls, shapes: Any, leaves: Any) -> "DynamicPattern":
        return cls(Index(*leaves), *shapes)


def _own_copy(array: Any) -> jax.Array:
    """A copy that the user may donate without destroying a pattern's buffer."""
    return jnp.array(array) if isinstance(array, jax.Array) else host.to_device(array)


def from_clean_rows(indptr: Any, indices: Any, shape: Shape, block_shape: Shape) -> Pattern:
    """A static pattern from NumPy arrays and a dynamic one from any others. Checks nothing."""
    if isinstance(indptr, np.ndarray) and isinstance(indices, np.ndarray):
        return StaticPattern(indptr, indices, shape, block_shape)
    return DynamicPattern._build(indptr, indices, shape, block_shape)


def from_csr(op: str, indptr: Any, indices: Any, shape: Any, block_shape: Any) -> Pattern:
    shape, block_shape, grid = index_checks.shapes(op, shape, block_shape)
    return from_clean_rows(
        *canonical.compressed_rows(op, indptr, indices, grid), shape, block_shape
    )


def from_coo(op: str, rows: Any, cols: Any, shape: Any, block_shape: Any) -> tuple[Pattern, Any]:
    """A pattern in row-major order, and for each slot the position of its entry in the input."""
    shape, block_shape, grid = index_checks.shapes(op, shape, block_shape)
    rows, cols = canonical.coordinates(op, rows, cols, grid)
    indptr, order = orders.row_major(rows, cols, grid)
    return from_clean_rows(indptr, cols[order], shape, block_shape), order


def check_pattern(op: str, pattern: Any) -> None:
    if not isinstance(pattern, Pattern):
        raise TypeError(
            f"{op}: pattern must be a Pattern, got {type(pattern).__name__}. Pass a sparse "
            "matrix's .pattern, or use Pattern.from_mask."
        )
