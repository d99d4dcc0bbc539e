"""The operators and methods that a sparse matrix shares with SciPy's arrays."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

import jax

from jsparse._common.types import ArrayLike, Scalar

if TYPE_CHECKING:
    from jax.experimental import sparse

Axis = int | tuple[int, ...] | None


class Algebra:
    """Each method calls an op. The ops import the formats, so `_ops.algebra` fills in `_ops`."""

    _ops: ClassVar[Any]
    # Makes NumPy leave `array @ matrix` and `array * matrix` to us.
    __array_ufunc__ = None
    # Python would otherwise iterate by indexing, and make every row dense.
    __iter__ = None

    @overload
    def __matmul__(self, other: "Algebra") -> Self: ...
    @overload
    def __matmul__(self, other: ArrayLike) -> jax.Array: ...
    def __matmul__(self, other: "ArrayLike | Algebra") -> jax.Array | Self:
        return self._ops.matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return self._ops.matmul(other, self)

    def __add__(self, other: "Algebra") -> Self:
        return self._ops.plus("+", self, other)

    def __sub__(self, other: "Algebra") -> Self:
        return self._ops.plus("-", self, other)

    # These let `sum` start from 0, and refuse the rest, for which NumPy's error would mislead.
    def __radd__(self, other: int) -> Self:
        return self._ops.plus("+", self, other)

    def __rsub__(self, other: int) -> Self:
        return -self._ops.plus("-", self, other)

    def __mul__(self, other: "ArrayLike | Algebra") -> Self:
        return self._ops.times("*", self, other)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self._ops.times("/", self, divisor)

    def __rtruediv__(self, dividend: ArrayLike) -> Self:
        return self._ops.times("/", dividend, self)

    def __pow__(self, exponent: Scalar) -> Self:
        return self._ops.power(self, exponent)

    def __abs__(self) -> Self:
        return self._ops.map_entries("abs", self, abs)

    def __getitem__(self, key: object) -> Self | jax.Array:
        return self._ops.index(self, key)

    @property
    def nnz(self) -> int | jax.Array:
        """The number of stored elements, counting duplicates and stored zeros but not padding.

        It is an int, unless the pattern is traced.
        """
        return self._ops.nnz(self)

    def diagonal(self, k: int = 0) -> jax.Array:
        """Returns the elements `A[i, i + k]`, as a dense vector."""
        return self._ops.diagonal(self, k)

    def mean(self, axis: Axis = None) -> jax.Array:
        """Returns the mean along an axis, or of all elements. Absent entries count as 0."""
        return self._ops.mean(self, axis)

    def max(self, axis: Axis = None) -> jax.Array:
        """Returns the maximum along an axis, or of all elements. Absent entries count as 0."""
        return self._ops.extreme("max", self, axis)

    def min(self, axis: Axis = None) -> jax.Array:
        """Returns the minimum along an axis, or of all elements. Absent entries count as 0."""
        return self._ops.extreme("min", self, axis)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Self:
        """Applies an element-wise function to the matrix, and keeps its pattern.

        Duplicates are summed first. The function must keep 0 as it is, or it would fill the matrix,
        and it is called one more time to check that. Use this in place of `jax.tree.map`, which
        would also change the indices of a dynamic pattern.

        Example:
          >>> A = jsparse.CSR.from_coo([0, 0], [1, 1], [1.0, 2.0], shape=(1, 2)).dynamic(4)
          >>> print(A.map(jnp.square).to_dense())
          [[0. 9.]]
        """
        return self._ops.map_entries("map", self, function)

    def sum_duplicates(self) -> Self:
        """Returns the same matrix with one entry at each position, and with sorted rows.

        A static pattern shrinks, and a dynamic one keeps its capacity.
        """
        return self._ops.sum_duplicates(self)

    def filter(self, keep: ArrayLike) -> Self:
        """Returns the matrix of only those entries for which `keep`, a boolean per slot, is True.

        A static pattern shrinks if `keep` is concrete. Otherwise the result is dynamic, and has the
        same capacity.

        Example:
          >>> A = jsparse.CSR.from_dense(jnp.array([[1.0, -2.0, 3.0]]))
          >>> A.filter(A.values > 0)
          CSR(float32[2], shape=(1, 3), entries=2, static)
        """
        return self._ops.filter_entries("filter", self, keep)

    def eliminate_zeros(self) -> Self:
        """Returns the matrix without its stored zeros, or blocks of zeros, as `filter` would."""
        return self._ops.eliminate_zeros(self)

    def to_jax_sparse(self) -> "sparse.BCOO":
        """Returns the matrix as a `BCOO` of `jax.experimental.sparse`, traced or not."""
        return self._ops.to_jax_sparse(self)
