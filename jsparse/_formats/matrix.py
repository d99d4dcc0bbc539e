"""What CSR and BSR share: values on a pattern, as a pytree."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from jsparse import _checks
from jsparse._formats.pattern import Pattern, StaticPattern
from jsparse._formats.validation import Shape
from jsparse._primitives.axes import replicated
from jsparse._primitives.index import Index
from jsparse._primitives.products import accumulator_dtype


class SparseMatrix:
    """The base of `CSR` and `BSR`."""

    # The product behind `@`. The ops import the formats, so `_ops.spmm` fills this in.
    _matmul: ClassVar[Callable[[Any, Any], jax.Array]]
    # Makes NumPy leave `array @ matrix` and `scalar * matrix` to us.
    __array_ufunc__ = None

    # A transpose starts with only `_transpose_of`, which is all that a product needs. Its own
    # values and pattern are worked out if something asks for them.
    _transpose_of: Self | None = None
    _values: Any = None
    _pattern: Pattern | None = None
    # Set by `gate`: the index with closed slots hidden. It is not part of the pytree, since it
    # holds only while those slots' values are zero.
    _gated_index: Index | None = None

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def __init__(self, values: Any, pattern: Pattern) -> None:
        op = type(self).__name__
        if not isinstance(pattern, Pattern):
            raise TypeError(
                f"{op}: pattern must be a Pattern, got {_checks.describe(pattern)}. The order is "
                f"{op}(values, pattern); see also {op}.from_coo, from_dense and from_scipy."
            )
        values = _checks.as_array(op, "values", values)
        if pattern.capacity == 1 and values.shape[:1] == (0,) and _may_be_empty(pattern):
            values = jnp.zeros((1, *values.shape[1:]), values.dtype)
        self._values, self._pattern = values, pattern
        self._checked_values(op)

    @classmethod
    def _unchecked(cls, values: Any, pattern: Any) -> Self:
        matrix = object.__new__(cls)
        matrix._values, matrix._pattern = values, pattern
        return matrix

    @classmethod
    def _entry_shape(cls, op: str, pattern: Pattern) -> tuple[int, ...]:
        """The shape of one slot's value."""
        raise NotImplementedError

    @property
    def values(self) -> jax.Array:
        """One value (CSR) or block (BSR) per slot of the pattern."""
        source = self._transpose_of
        if source is None or self._values is not None:
            return self._values
        slots = source.pattern._index("T").column_slots
        values = replicated(source._checked_values("T")).at[slots].get(unique_indices=True)
        values = values.mT if values.ndim == 3 else values
        if not _checks.is_traced(values):  # a tracer must not outlive its trace
            self._values = values
        return values

    @property
    def pattern(self) -> Pattern:
        source = self._transpose_of
        if source is None or self._pattern is not None:
            return self._pattern  # type: ignore[return-value]
        pattern = source.pattern._transposed()
        if not _checks.is_traced(*jax.tree.leaves(pattern)):
            self._pattern = pattern
        return pattern

    @property
    def shape(self) -> Shape:
        source = self._transpose_of
        return self.pattern.shape if source is None else source.shape[::-1]

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> np.dtype:
        return (self._transpose_of or self).values.dtype

    @property
    def T(self) -> Self:
        """The transpose, in the same format. Products with it copy nothing.

        Its `values` are in its own row-major order, so asking for them, or passing it into `jit`,
        gathers them.
        """
        if self._transpose_of is not None:
            return self._transpose_of
        transpose = self._unchecked(None, None)
        transpose._transpose_of = self
        return transpose

    def with_values(self, values: Any) -> Self:
        """A matrix with this pattern and other values."""
        return type(self)(values, self.pattern)

    def astype(self, dtype: Any) -> Self:
        """A matrix with this pattern, and its values converted."""
        return self._map(lambda matrix: matrix.values.astype(dtype))

    def dynamic(self, capacity: int | None = None) -> Self:
        """This matrix with its indices as leaves, padded to `capacity` slots if that is given."""
        pattern = self.pattern.dynamic(capacity)
        values = self._checked_values("dynamic")
        if pattern.capacity != len(values):
            padding = [(0, pattern.capacity - len(values), 0)] + [(0, 0, 0)] * (values.ndim - 1)
            values = jax.lax.pad(replicated(values), jnp.zeros((), values.dtype), padding)
        return self._unchecked(values, pattern)

    def static(self) -> Self:
        """This matrix with a constant pattern, so that its values are its only leaf."""
        return self._unchecked(self.values, self.pattern.static())

    def to_dense(self) -> jax.Array:
        """The dense matrix. Duplicate entries add up."""
        if self._transpose_of is not None:
            return self._transpose_of.to_dense().T
        rows, cols = self.pattern._coordinates("to_dense")
        return _scatter(rows, cols, self._blocks("to_dense"), self.pattern._grid)

    def to_coo(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`(rows, cols, values)` in slot order, counting blocks: the arguments of `from_coo`.

        A static matrix gives just its entries. A dynamic one gives every slot, with padding as a
        zero at (-1, -1).
        """
        rows, cols = self.pattern._coordinates("to_coo")
        values = self._clean_values("to_coo")
        if not self.pattern.is_dynamic and (live := np.flatnonzero(cols >= 0)).size < len(cols):
            rows, cols, values = rows[live], cols[live], replicated(values)[live]
        return jnp.array(rows), jnp.array(cols), values

    def _scipy_parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`(data, indices, indptr)` without padding, in arrays that SciPy may change."""
        self._checked_values("to_scipy")
        if _checks.is_traced(*jax.tree.leaves(self)):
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

    def sum(self, axis: int | tuple[int, ...] | None = None) -> jax.Array:
        """The sum along an axis, or of everything, as a dense array."""
        axes = (0, 1) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        axes = tuple(_checks.as_size("sum", "axis", one, minimum=-2) for one in axes)
        if not axes or max(axes) > 1 or len({one % 2 for one in axes}) != len(axes):
            raise ValueError(f"sum: axis must be 0, 1, both or None, got {axis}.")
        if len(axes) == 2:
            return (self._transpose_of or self)._clean_values("sum").sum()
        matrix = self if axes[0] % 2 else self.T
        dtype = jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((1,), self.dtype)).dtype
        return matrix.astype(dtype) @ jnp.ones(matrix.shape[1], dtype)

    def __matmul__(self, other: Any) -> jax.Array:
        return SparseMatrix._matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return SparseMatrix._matmul(other, self)

    def __neg__(self) -> Self:
        return self._map(lambda matrix: -matrix.values)

    def __mul__(self, scalar: Any) -> Self:
        scalar = _as_scalar("*", scalar)
        return self._map(lambda matrix: matrix._clean_values("*") * scalar)

    __rmul__ = __mul__

    def __truediv__(self, scalar: Any) -> Self:
        scalar = _as_scalar("/", scalar)
        return self._map(lambda matrix: matrix._clean_values("/") / scalar)

    def __add__(self, other: Any) -> Self:
        return self._combine("+", jnp.add, other)

    def __sub__(self, other: Any) -> Self:
        return self._combine("-", jnp.subtract, other)

    # Reached only with something else on the left, where NumPy's own error would mislead.
    __radd__, __rsub__ = __add__, __sub__

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError(
            f"A {type(self).__name__} does not become dense implicitly. Use .to_dense() or .values."
        )

    def __repr__(self) -> str:
        name, source = type(self).__name__, self._transpose_of
        if source is not None:
            return f"{source!r}.T"
        summary = self.pattern._summary() if isinstance(self.pattern, Pattern) else self.pattern
        return f"{name}({_checks.describe(self.values)}, {summary})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._unchecked, (self.values, self.pattern)

    def _checked_values(self, op: str) -> jax.Array:
        """The values, if they fit: unflattening checks nothing, and `vmap` returns stacks."""
        pattern, values = self.pattern, _checks.as_array(op, "values", self.values)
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
        return replicated(self._checked_values(op)).reshape(-1, *self.pattern.block_shape)

    def _clean_values(self, op: str) -> jax.Array:
        """The values with zeros for padding, which may hold NaN that would reach a gradient."""
        pattern, values = self.pattern, self._checked_values(op)
        if not pattern._may_have_padding:
            return values
        live = jnp.expand_dims(pattern.indices >= 0, range(1, values.ndim))
        return jnp.where(live, values, jnp.zeros((), values.dtype))

    def _map(self, new_values: Callable[[Self], jax.Array]) -> Self:
        """Changes the values element by element, leaving a transpose lazy."""
        if self._transpose_of is not None:
            return self._transpose_of._map(new_values).T
        return self._unchecked(new_values(self), self.pattern)

    def _combine(self, op: str, function: Callable[..., jax.Array], other: Any) -> Self:
        if type(other) is not type(self):
            got = (
                type(other).__name__ if isinstance(other, SparseMatrix) else _checks.describe(other)
            )
            raise TypeError(
                f"{op}: needs two {type(self).__name__} matrices on one pattern, got {got}. For a "
                "dense result, use .to_dense()."
            )
        same = _same_pattern(self.pattern, other.pattern)
        if same is False:
            raise ValueError(
                f"{op}: the matrices are on different patterns, {self.pattern!r} and "
                f"{other.pattern!r}. Join their .to_coo() triplets with from_coo instead."
            )
        values = function(self._checked_values(op), other._checked_values(op))
        if same is not True:
            if not jnp.issubdtype(values.dtype, jnp.inexact):
                raise TypeError(
                    f"{op}: cannot tell whether two traced patterns are equal. If they are, use "
                    f"A.with_values(A.values {op} B.values)."
                )
            values = jnp.where(same, values, jnp.nan)  # a trace cannot raise
        return self._unchecked(values, self.pattern if self.pattern.is_dynamic else other.pattern)

    def _flatten(self) -> tuple[Any, Any]:
        pattern = self.pattern
        if isinstance(pattern, StaticPattern):
            return (self.values,), pattern
        return (self.values, pattern), None

    def _flatten_with_keys(self) -> tuple[Any, Any]:
        children, static = self._flatten()
        # With the digest in its key, a checkpoint cannot be restored onto another pattern.
        names = ("values", "pattern") if static is None else (f"values_{static._digest}",)
        return tuple(zip(map(GetAttrKey, names), children, strict=True)), static

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        return cls._unchecked(children[0], children[1] if static is None else static)


def _may_be_empty(pattern: Pattern) -> bool:
    return _checks.is_traced(pattern.indices) or bool(np.all(np.asarray(pattern.indices) < 0))


def _same_pattern(first: Pattern, second: Pattern) -> bool | jax.Array:
    """A traced answer if only the run can tell."""
    if not first.is_dynamic and not second.is_dynamic:
        return first == second
    if any(getattr(first, a) != getattr(second, a) for a in ("shape", "block_shape", "capacity")):
        return False
    pairs = ((first.indptr, second.indptr), (first.indices, second.indices))
    if all(mine is theirs for mine, theirs in pairs):
        return True
    if _checks.is_traced(*pairs[0], *pairs[1]):
        return jnp.array_equal(*pairs[0]) & jnp.array_equal(*pairs[1])
    return all(np.array_equal(*pair) for pair in pairs)


def _as_scalar(op: str, value: Any) -> jax.Array:
    if isinstance(value, SparseMatrix) or np.ndim(value) != 0:
        raise TypeError(
            f"{op}: a sparse matrix scales only by a scalar. For a product use @, and for an "
            f"element-wise result A.with_values(A.values {op} other)."
        )
    return _checks.as_array(op, "the scalar", value)


@functools.partial(jax.jit, static_argnames="grid")
def _scatter(rows: jax.Array, cols: jax.Array, blocks: jax.Array, grid: Shape) -> jax.Array:
    _, block_rows, block_cols = blocks.shape
    wide = accumulator_dtype(blocks.dtype)
    dense = jnp.zeros((grid[0], block_rows, grid[1], block_cols), wide)
    if 0 not in grid:
        terms = jnp.where((cols >= 0)[:, None, None], blocks.astype(wide), 0)
        dense = dense.at[jnp.maximum(rows, 0), :, jnp.maximum(cols, 0)].add(terms)
    return dense.reshape(grid[0] * block_rows, grid[1] * block_cols).astype(blocks.dtype)
