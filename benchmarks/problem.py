"""A product to time: its operands, and its results in float64."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

_GATHERED_ELEMENTS = 1 << 18


@dataclasses.dataclass(frozen=True)
class Problem:
    """`A @ x`, or `x @ A` unless `sparse_first`. A width of 1 makes `x` a vector.

    A *step* gives the product and, from the cotangent `dy`, the gradients of A's values and of x.
    """

    matrix: scipy.sparse.csr_array | scipy.sparse.bsr_array
    width: int
    sparse_first: bool = True
    dtype: str = "float32"

    @property
    def block_shape(self) -> tuple[int, int]:
        return getattr(self.matrix, "blocksize", (1, 1))

    @property
    def density(self) -> float:
        return self.matrix.nnz / (self.matrix.shape[0] * self.matrix.shape[1])

    @property
    def tolerance(self) -> float:
        return 1e-12 if self.dtype == "float64" else max(2e-5, float(jnp.finfo(self.dtype).eps))

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """Each entry's block row."""
        lengths = np.diff(self.matrix.indptr)
        return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    @functools.cached_property
    def values(self) -> np.ndarray:
        return self.matrix.data.astype(jnp.dtype(self.dtype))

    @functools.cached_property
    def x(self) -> np.ndarray:
        return self._random(self.matrix.shape[self.sparse_first], seed=2)

    @functools.cached_property
    def dy(self) -> np.ndarray:
        return self._random(self.matrix.shape[not self.sparse_first], seed=3)

    def product(self, matrix: Any, x: Any) -> Any:
        return matrix @ x if self.sparse_first else x @ matrix

    def expected(self, step: bool) -> Any:
        return (self._y, *self._gradients) if step else self._y

    def _random(self, features: int, seed: int) -> np.ndarray:
        shape = (features, self.width) if self.sparse_first else (self.width, features)
        array = np.random.default_rng(seed).standard_normal(shape, np.float32)
        return (array.ravel() if self.width == 1 else array).astype(jnp.dtype(self.dtype))

    @functools.cached_property
    def _exact(self) -> scipy.sparse.sparray:
        parts = (self.values.astype(np.float64), self.matrix.indices, self.matrix.indptr)
        return type(self.matrix)(parts, shape=self.matrix.shape)

    @functools.cached_property
    def _y(self) -> np.ndarray:
        return self.product(self._exact, self.x.astype(np.float64))

    @functools.cached_property
    def _gradients(self) -> tuple[np.ndarray, np.ndarray]:
        x, dy = self.x.astype(np.float64), self.dy.astype(np.float64)
        by_row, by_col = (dy, x) if self.sparse_first else (x.T, dy.T)
        by_row = np.ascontiguousarray(by_row).reshape(-1, self.block_shape[0], self.width)
        by_col = np.ascontiguousarray(by_col).reshape(-1, self.block_shape[1], self.width)
        size = max(1, _GATHERED_ELEMENTS // by_row[0].size)
        chunks = (slice(start, start + size) for start in range(0, len(self.rows), size))
        blocks = [by_row[self.rows[at]] @ by_col[self.matrix.indices[at]].mT for at in chunks]
        return np.concatenate(blocks).reshape(self.values.shape), self.product(self._exact.T, dy)
