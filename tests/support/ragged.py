"""Problems for ragged_dot, and their results from a loop over the groups in float64."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Problem(NamedTuple):
    sizes: tuple[int, ...]
    rows: int
    k: int
    n: int

    def arrays(self, dtype="float32"):
        """lhs, rhs and the result's gradient. What no group uses is NaN."""
        rng, rows, k, n = np.random.default_rng(0), self.rows, self.k, self.n
        lhs, rhs, dy = map(rng.standard_normal, ((rows, k), (len(self.sizes), k, n), (rows, n)))
        lhs[sum(self.sizes) :] = dy[sum(self.sizes) :] = rhs[np.equal(self.sizes, 0)] = np.nan
        return tuple(x.astype(jnp.dtype(dtype)) for x in (lhs, rhs, dy))


def expected(lhs, rhs, dy, sizes):
    """The product, and the gradients of lhs and rhs."""
    lhs, rhs, dy = (np.asarray(x).astype(np.float64) for x in (lhs, rhs, dy))
    y, dlhs, drhs = map(np.zeros_like, (dy, lhs, rhs))
    for group, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        rows = slice(end - size, end)
        y[rows], dlhs[rows] = lhs[rows] @ rhs[group], dy[rows] @ rhs[group].T
        drhs[group] = lhs[rows].T @ dy[rows]
    return y, dlhs, drhs
