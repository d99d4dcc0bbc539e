"""Attention problems, and dense attention in NumPy's float64 to check them against."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jsparse
from jsparse._formats.pattern import from_clean_rows

# Of the largest element. Half types round their results, and on a GPU their weights.
TOLERANCES = {"float64": 1e-13, "float32": 5e-6, "float16": 3e-3, "bfloat16": 2e-2}


def dense(q, k, v, dout, counts, scale):
    """The output, dq, dk and dv. `counts` [batch, heads, queries, keys] weighs each key.

    It takes complex numbers too, which gives exact derivatives.
    """
    group = q.shape[2] // k.shape[2]
    # Whatever no query sees may hold NaN.
    seen = counts.any(2).swapaxes(1, 2)[..., None]
    k, v = (np.where(seen, np.repeat(x, group, axis=2), 0) for x in (k, v))
    q, k, v, dout = (x.swapaxes(1, 2) for x in (q, k, v, dout))
    scores = np.where(counts > 0, scale * q @ k.mT, -1e300)
    weights = counts * np.exp(scores - scores.real.max(-1, keepdims=True))
    weights /= np.where(counts.any(-1), weights.sum(-1), 1)[..., None]
    dweights = dout @ v.mT
    dscores = scale * weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
    out, dq, dk, dv = (
        x.swapaxes(1, 2) for x in (weights @ v, dscores @ k, dscores.mT @ q, weights.mT @ dout)
    )
    return out, dq, *(x.reshape(*x.shape[:2], -1, group, x.shape[3]).sum(3) for x in (dk, dv))


@dataclasses.dataclass(frozen=True)
class Problem:
    """Random patterns with unsorted and repeated blocks, padding and, given 3 rows, an empty one.

    Keys and values past `lengths` are NaN.
    """

    block: tuple[int, int] = (8, 8)
    queries: int = 21
    keys: int = 30
    dim: int = 8
    dtype: str = "float32"
    heads: int = 2
    key_heads: int = 2
    batch: int = 1
    causal: bool = False
    lengths: tuple[int, ...] | None = None
    per_head: bool = False
    scale: float | None = None
    density: float = 0.6
    spare_blocks: int = 0  # by which the pattern reaches past the lengths
    seed: int = 0

    @property
    def work(self):
        return self.batch * self.heads * self.queries * self.keys * self.dim * self.density

    @functools.cached_property
    def patterns(self):
        rng = np.random.default_rng(self.seed)
        grid = -(-np.array([self.queries, self.keys]) // self.block) + self.spare_blocks
        rows, cols = grid.tolist()
        result = []
        for _ in range(self.heads if self.per_head else 1):
            sizes = np.maximum(rng.binomial(cols + 1, self.density, rows), 1)
            sizes[1:2] *= rows < 3
            indptr = np.cumsum([0, *sizes])
            indices = rng.integers(0, cols, indptr[-1] + 2)
            indices[0] = 0
            indices[3::7] = indices[-2:] = -1
            shape = (rows * self.block[0], cols * self.block[1])
            result.append(from_clean_rows(indptr, indices, shape, self.block))
        return result

    @property
    def pattern(self):
        return self.patterns if self.per_head else self.patterns[0]

    @functools.cached_property
    def arrays(self):
        """q, k, v and dout."""
        rng = np.random.default_rng(self.seed + 1)
        q, dout = rng.standard_normal((2, self.batch, self.queries, self.heads, self.dim))
        k, v = rng.standard_normal((2, self.batch, self.keys, self.key_heads, self.dim))
        for item, length in enumerate(self.lengths or ()):
            k[item, length:] = v[item, length:] = np.nan
        return tuple(x.astype(jnp.dtype(self.dtype)) for x in (q, k, v, dout))

    @functools.cached_property
    def counts(self):
        counts = np.zeros((self.batch, self.heads, self.queries, self.keys))
        for head in range(self.heads):
            pattern = self.patterns[head if self.per_head else 0]
            blocks = np.zeros(np.array(pattern.shape) // self.block)
            for row, own in enumerate(np.split(pattern.indices, pattern.indptr[1:])[:-1]):
                np.add.at(blocks[row], own[own >= 0], 1)
            counts[:, head] = np.kron(blocks, np.ones(self.block))[: self.queries, : self.keys]
        for item, length in enumerate(self.lengths or ()):
            counts[item, ..., length:] = 0
        return np.tril(counts) if self.causal else counts

    def expected(self, *arrays):
        arrays = arrays or (x.astype(np.float64) for x in self.arrays)
        return dense(*arrays, self.counts, self.dim**-0.5 if self.scale is None else self.scale)

    def attend(self, q, k, v, pattern=None, **options):
        defaults = {"scale": self.scale, "key_value_seq_lengths": self.lengths}
        pattern = pattern or self.pattern
        return jsparse.attention(q, k, v, pattern, is_causal=self.causal, **defaults | options)

    def step(self, q, k, v, dout, pattern=None, **options):
        """The output, dq, dk and dv."""
        out, pull_back = jax.vjp(lambda *qkv: self.attend(*qkv, pattern, **options), q, k, v)
        return out, *pull_back(dout)


def run(problems):
    """Each problem's step, all in one compilation."""

    def steps(arrays):
        return [problem.step(*own) for problem, own in zip(problems, arrays, strict=True)]

    with jax.enable_x64():
        return jax.device_get(jax.jit(steps)([problem.arrays for problem in problems]))
