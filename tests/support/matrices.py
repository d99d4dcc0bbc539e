"""Small seeded matrices, each with a dense twin that is built without jsparse."""

import numpy as np

import jsparse


def normal(*shape, seed=0):
    """Float32, and different for each shape."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class Sample:
    """A pattern with unsorted and repeated columns, an empty row, and two slots of padding."""

    def __init__(self, block=(1, 1), grid=(4, 5), entries=9, *, dynamic=False, seed=0):
        rng = np.random.default_rng(seed)
        self.rows = np.sort(rng.integers(min(1, grid[0] - 1), grid[0], entries))
        self.cols = rng.integers(grid[1], size=entries)
        self.rows[1:2], self.cols[1:2] = self.rows[:1], self.cols[:1]
        self.indptr = np.searchsorted(self.rows, np.arange(grid[0] + 1))
        self.indices = np.append(self.cols, [0, 0])
        self.block, self.shape = block, (grid[0] * block[0], grid[1] * block[1])
        pattern = jsparse.Pattern.from_csr(self.indptr, self.indices, self.shape, block)
        self.pattern = pattern.dynamic() if dynamic else pattern
        self.values = normal(entries + 2, *(() if block == (1, 1) else block), seed=seed)
        # [slot, block row, block column]: 1 where the slot lies.
        self._places = np.zeros((entries + 2, *grid), np.int8)
        self._places[np.arange(entries), self.rows, self.cols] = 1

    def sparse(self, values=None):
        kind = jsparse.CSR if self.block == (1, 1) else jsparse.BSR
        return kind(self.values if values is None else values, self.pattern)

    def dense(self, values=None):
        """Works on NumPy arrays, and on JAX's in a differentiable way."""
        values = self.values.astype(np.float64) if values is None else values
        einsum = values.__array_namespace__().einsum
        blocks = values.reshape(-1, *self.block)
        return einsum("sij,src->ricj", blocks, self._places).reshape(self.shape)

    def sample(self, dense):
        """The elements of `dense` at each slot, with zeros for padding."""
        _, rows, cols = self._places.shape
        blocks = dense.reshape(rows, self.block[0], cols, self.block[1])
        einsum = dense.__array_namespace__().einsum
        return einsum("ricj,src->sij", blocks, self._places).reshape(self.values.shape)
