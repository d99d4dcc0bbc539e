"""What CSR and BSR share: values on a pattern, as a pytree."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jsparse._common import checks, host, scalar_checks
from jsparse._common.dtypes import accumulator_dtype
from jsparse._common.types import ArrayLike, DTypeLike, SciPySparse, Shape
from jsparse._formats import equality, slot_values
from jsparse._formats.algebra import Algebra, Axis
from jsparse._formats.capacity import resized
from jsparse._formats.gated import GatedMark
from jsparse._formats.pattern import Pattern, StaticPattern
from jsparse._primitives.index import Index
from jsparse._primitives.products.bind import Gating
from jsparse._sharding.explicit import out_sharding, replicated, reshaped


@dataclasses.dataclass(frozen=True)
class ProductOperands:
    """A matrix as the products take it. A transpose gives the arrays of the matrix it views."""

    pattern: Pattern
    index: Index
    values: jax.Array
    transposed: bool
    gating: Gating


class SparseMatrix(Algebra):
    """The type of every sparse matrix: a `CSR` or a `BSR`.

    Use it in annotations and with `isinstance`. To make a matrix, use one of those two classes. It
    is not meant for subclassing.

    Example:
      >>> isinstance(jsparse.CSR.from_dense(jnp.eye(2)), jsparse.SparseMatrix)
      True
    """

    # Code outside `_formats` reads a matrix through `_untransposed`, `_product_operands`,
    # `_checked_values`, `_clean_values` and `_blocks`, and makes one with `_unchecked` or `_gated`.

    # A transpose starts with only `_transpose_of`, which is all that a product needs. Its own
    # values and pattern are worked out if something asks for them.
    _transpose_of: Self | None = None
    _values: Any = None
    _pattern: Pattern | None = None
    # Products skip the blocks of zeros in a matrix that comes from `gate`.
    _is_gated = False
    # A gated matrix's index with the closed slots hidden, which saves looking for them. The index
    # is not part of the pytree, since it is right only while those slots' values are zero.
    _gated_index: Index | None = None
    _content_digest: str | None = None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def __init__(self, values: ArrayLike, pattern: Pattern) -> None:
        op = type(self).__name__
        if type(self) is SparseMatrix:
            raise TypeError(
                f"{op}: this is only the type that CSR and BSR share. Build one of those."
            )
        if not isinstance(pattern, Pattern):
            raise TypeError(
                f"{op}: pattern must be a Pattern, got {checks.describe(pattern)}. The order is "
                f"{op}(values, pattern); see also {op}.from_coo, from_dense and from_scipy."
            )
        values = checks.as_array(op, "values", values)
        if pattern.capacity == 1 and values.shape[:1] == (0,) and _may_be_empty(pattern):
            values = host.to_device(np.zeros((1, *values.shape[1:]), values.dtype))
        self._values, self._pattern = values, pattern
        self._checked_values(op)

    @classmethod
    def _unchecked(cls, values: Any, pattern: Any, is_gated: bool = False) -> Self:
        matrix = object.__new__(cls)
        matrix._values, matrix._pattern, matrix._is_gated = values, pattern, is_gated
        return matrix

    @classmethod
    def _entry_shape(cls, op: str, pattern: Pattern) -> tuple[int, ...]:
        """The shape of one slot's value."""
        raise NotImplementedError

    @property
    def values(self) -> jax.Array:
        """The stored numbers of a `CSR`, or the stored blocks of a `BSR`.

        Each position along the first axis is called a slot, and holds either an entry or padding.
        """
        source = self._transpose_of
        if source is None or self._values is not None:
            return self._values
        slots = source.pattern._index("T").column_slots
        values = slot_values.reorder(replicated(source._checked_values("T")), slots)
        values = host.to_device(values.swapaxes(1, 2) if values.ndim == 3 else values)
        # A tracer must not outlive its trace, nor a copy that has left the source's device.
        if not checks.is_traced(values) and _is_committed(values) == _is_committed(source.values):
            self._values = values
        return values

    @property
    def pattern(self) -> Pattern:
        """The position in the matrix of each slot of `values`."""
        source = self._transpose_of
        if source is None or self._pattern is not None:
            return self._pattern  # type: ignore[return-value]
        pattern = source.pattern._transposed()
        if not checks.is_traced(*jax.tree.leaves(pattern)):
            self._pattern = pattern
        return pattern

    @property
    def shape(self) -> Shape:
        """The numbers of rows and columns, counting elements and not blocks."""
        source = self._transpose_of
        return self.pattern.shape if source is None else source.shape[::-1]

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> np.dtype:
        return self._untransposed()[0].values.dtype

    @property
    def T(self) -> Self:
        """The transpose, in the same format. A product with the transpose copies nothing.

        The transpose's `values` are in its own row-major order. Reading them, or passing the
        transpose into `jit`, therefore makes a reordered copy.
        """
        if self._transpose_of is not None:
            return self._transpose_of
        transpose = self._unchecked(None, None, self._is_gated)
        transpose._transpose_of = self
        return transpose

    def with_values(self, values: ArrayLike) -> Self:
        """Returns a matrix with the same pattern and the given values."""
        return type(self)(values, self.pattern)

    def astype(self, dtype: DTypeLike) -> Self:
        """Returns a matrix with the same pattern, and with the values converted to `dtype`."""
        scalar_checks.as_dtype("astype", dtype)
        result = self._map(lambda matrix: matrix.values.astype(dtype))
        result._untransposed()[0]._gated_index = self._untransposed()[0]._gated_index
        return result

    def dynamic(self, capacity: int | None = None) -> Self:
        """Returns the same matrix with a dynamic pattern, which can change without recompiling.

        The pattern's index arrays become pytree leaves. If `capacity` is given, the matrix is
        padded to that many slots, which leaves room for more entries.
        """
        pattern = self.pattern.dynamic(capacity)
        values = self._checked_values("dynamic")
        if pattern.capacity != len(values):
            fitted = resized(replicated(values), pattern.capacity)
            values = host.to_device(fitted.astype(values.dtype))
        return self._unchecked(values, pattern, self._is_gated)

    def static(self) -> Self:
        """Returns the same matrix with a static pattern, so that `values` is its only leaf."""
        return self._unchecked(self.values, self.pattern.static(), self._is_gated)

    def to_dense(self) -> jax.Array:
        """Returns the matrix as a dense array. Entries at the same position add up."""
        if self._transpose_of is not None:
            return self._transpose_of.to_dense().T
        rows, cols = self.pattern._coordinates("to_dense")
        return _scatter(rows, cols, self._blocks("to_dense"), self.pattern._grid)

    def to_coo(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns `(rows, cols, values)`, which `from_coo` turns back into the matrix.

        The entries are in the order of `self.values`. For a `BSR`, rows and columns count blocks.
        A static matrix gives only its entries. A dynamic matrix gives every slot, and a slot of
        padding appears as a zero at (-1, -1).
        """
        pattern, values = self.pattern, self._checked_values("to_coo")
        if pattern.is_dynamic:
            values = slot_values.without_padding(values, pattern._rows("to_coo")[1])
            return *pattern.coordinates(), host.to_device(values)
        rows, cols = pattern._coordinates("to_coo")
        if pattern._may_have_padding:
            live = np.flatnonzero(cols >= 0).astype(np.int32)
            rows, cols, values = (
                rows[live],
                cols[live],
                slot_values.reorder(replicated(values), live),
            )
        return host.to_device(rows), host.to_device(cols), host.to_device(values)

    if TYPE_CHECKING:  # each format defines its own

        def to_scipy(self) -> SciPySparse: ...

    def _scipy_parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`(data, indices, indptr)` without padding, in arrays that SciPy may change."""
        self._checked_values("to_scipy")
        if checks.is_traced(*jax.tree.leaves(self)):
            raise TypeError(
                "to_scipy: the matrix is traced. Convert it outside jit, grad and vmap."
            )
        indptr, indices = self.pattern._rows("to_scipy")
        live = indices >= 0
        values = np.asarray(self.values)[live]
        if jnp.issubdtype(self.dtype, jnp.floating):  # SciPy has no half types
            values = values.astype(accumulator_dtype(self.dtype))
        return (
            values,
            indices[live],
            np.concatenate([[0], np.cumsum(live)])[indptr].astype(np.int32),
        )

    def sum(self, axis: Axis = None) -> jax.Array:
        """Sums along an axis, or over the whole matrix, and returns a dense array."""
        axes = as_axes("sum", axis)
        if len(axes) == 2:
            return self._untransposed()[0]._clean_values("sum").sum()
        matrix = self if axes[0] else self.T
        dtype = jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((1,), self.dtype)).dtype
        return matrix.astype(dtype) @ jnp.ones(matrix.shape[1], dtype)

    def conj(self) -> Self:
        """Returns the complex conjugate, on the same pattern."""
        return self._map(lambda matrix: host.unfoldable(matrix.values).conj())

    @property
    def real(self) -> Self:
        """The real part, on the same pattern."""
        return self._map(lambda matrix: host.unfoldable(matrix.values).real)

    @property
    def imag(self) -> Self:
        """The imaginary part, on the same pattern."""
        return self._map(lambda matrix: host.unfoldable(matrix.values).imag)

    def __neg__(self) -> Self:
        return self._map(lambda matrix: -host.unfoldable(matrix.values))

    def __eq__(self, other: object) -> bool:
        """Whether both have one format, shape and dtype, and the same entries in any order."""
        if isinstance(other, SparseMatrix):
            return self is other or equality.are_equal(self, other)
        if isinstance(other, numbers.Number | list | tuple) or hasattr(other, "shape"):
            raise TypeError(
                "==: a sparse matrix is compared as a whole, and only with a CSR or a BSR, got "
                f"{checks.describe(other)}. To compare element by element, use .to_dense()."
            )
        return NotImplemented

    def __hash__(self) -> int:
        return hash(equality.content_digest(self) or id(self))

    if not TYPE_CHECKING:  # a type checker would otherwise accept the matrix as an `ArrayLike`

        def __array__(self, *_: Any, **__: Any) -> np.ndarray:
            raise TypeError(
                f"A {type(self).__name__} does not become dense implicitly. Use .to_dense() or "
                ".values."
            )

    def __repr__(self) -> str:
        name, source = type(self).__name__, self._transpose_of
        if source is not None:
            return f"{source!r}.T"
        summary = self.pattern._summary() if isinstance(self.pattern, Pattern) else self.pattern
        return f"{name}({checks.describe(self.values)}, {summary})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._unchecked, (self.values, self.pattern, *[True] * self._is_gated)

    def _untransposed(self) -> tuple[Self, bool]:
        """The matrix that holds the values, and whether this one is its transpose."""
        source = self._transpose_of
        return (self, False) if source is None else (source, True)

    def _product_operands(self, op: str) -> ProductOperands:
        stored, transposed = self._untransposed()
        index, values = stored.pattern._index(op), stored._checked_values(op)
        gating: Gating = "index" if stored._gated_index else "values" if stored._is_gated else None
        return ProductOperands(
            stored.pattern, stored._gated_index or index, values, transposed, gating
        )

    def _gated(self, values: jax.Array, open_index: Index) -> Self:
        """A matrix on this pattern, whose products skip the slots that `open_index` hides."""
        result = self._unchecked(values, self.pattern, is_gated=True)
        result._gated_index = open_index
        return result

    def _checked_values(self, op: str) -> jax.Array:
        """The values, once they are seen to fit. Unflattening and `vmap` can give any shape."""
        pattern, values = self.pattern, checks.as_array(op, "values", self.values)
        if pattern.is_dynamic:
            pattern._index(op)
        expected = (pattern.capacity, *self._entry_shape(op, pattern))
        if values.shape != expected:
            stacked = values.shape[-len(expected) :] == expected
            fix = "For a stack of values, use jax.vmap." if stacked else "Give one per slot."
            raise ValueError(
                f"{op}: got values of shape {values.shape}, but {pattern!r} needs {expected}. {fix}"
            )
        return values

    def _blocks(self, op: str) -> jax.Array:
        """The values as [capacity, block rows, block columns]."""
        values = host.unfoldable(self._checked_values(op))
        return replicated(values).reshape(-1, *self.pattern.block_shape)

    def _clean_values(self, op: str) -> jax.Array:
        """The values with zeros for padding, which may hold NaN that would reach a gradient."""
        pattern, values = self.pattern, host.unfoldable(self._checked_values(op))
        if not pattern._may_have_padding:
            return values
        return _without_padding(values, pattern._index(op).indices)

    def _map(self, new_values: Callable[[Self], jax.Array]) -> Self:
        """Changes the values element by element, leaving a transpose lazy."""
        if self._transpose_of is not None:
            return self._transpose_of._map(new_values).T
        return self._unchecked(new_values(self), self.pattern, self._is_gated)

    def _flatten(self) -> tuple[Any, Any]:
        pattern = self.pattern
        static = pattern if isinstance(pattern, StaticPattern) else None
        children = (self.values, pattern) if static is None else (self.values,)
        return children, GatedMark(static) if self._is_gated else static

    def _flatten_with_keys(self) -> tuple[Any, Any]:
        children, static = self._flatten()
        # With the digest in its key, a checkpoint cannot be restored onto another pattern.
        is_static = len(children) == 1
        names = (f"values_{self.pattern._digest}",) if is_static else ("values", "pattern")  # type: ignore[attr-defined]
        return tuple(zip(map(GetAttrKey, names), children, strict=True)), static

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        is_gated = isinstance(static, GatedMark)
        static = static.pattern if is_gated else static
        return cls._unchecked(children[0], children[1] if static is None else static, is_gated)


def _is_committed(values: Any) -> bool:
    return getattr(values, "committed", False)


def _may_be_empty(pattern: Pattern) -> bool:
    return checks.is_traced(pattern.indices) or bool(np.all(np.asarray(pattern.indices) < 0))


def as_axes(op: str, axis: Axis) -> tuple[int, ...]:
    """The axes to reduce, as 0 and 1."""
    axes = (0, 1) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = tuple(scalar_checks.as_size(op, "axis", one, minimum=-2) for one in axes)
    if not axes or max(axes) > 1 or len({one % 2 for one in axes}) != len(axes):
        raise ValueError(f"{op}: axis must be 0, 1, both or None, got {axis}.")
    return tuple(one % 2 for one in axes)


_without_padding = host.jit()(slot_values.without_padding)


@host.jit("grid", inline=False)
def _scatter(rows: jax.Array, cols: jax.Array, blocks: jax.Array, grid: Shape) -> jax.Array:
    _, block_rows, block_cols = blocks.shape
    wide = accumulator_dtype(blocks.dtype)
    dense = jnp.zeros((grid[0], block_rows, grid[1], block_cols), wide)
    if 0 not in grid:
        terms = jnp.where((cols >= 0)[:, None, None], blocks.astype(wide), 0)
        at = dense.at[jnp.maximum(rows, 0), :, jnp.maximum(cols, 0)]
        dense = at.add(terms, out_sharding=out_sharding(blocks, ()))
    return reshaped(dense, (grid[0] * block_rows, grid[1] * block_cols), ()).astype(blocks.dtype)


def check_sparse(op: str, name: str, value: Any) -> None:
    if not isinstance(value, SparseMatrix):
        raise TypeError(
            f"{op}: {name} must be a CSR or a BSR, got {checks.describe(value)}. Convert it with "
            "from_dense or from_scipy, or undo jsparse.split with jsparse.merge."
        )


def float_values(op: str, A: Any) -> jax.Array:
    """The values of a real floating-point matrix, with zeros for padding."""
    check_sparse(op, "A", A)
    values = A._clean_values(op)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise TypeError(
            f"{op}: A must hold real floating-point values, got {values.dtype}. "
            f"{checks.how_to_make_float(values)}"
        )
    return values
