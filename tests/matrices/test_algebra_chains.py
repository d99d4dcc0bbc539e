"""Chains of sparse algebra and their derivatives, against dense float64 arrays."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jsparse
from jsparse import CSR

from support import base
from support.matrices import Sample, normal

N = 6
D, ORDER, MASK = normal(N) + 3, np.array([4, 4, -1, 0, 2, 1]), np.arange(N) % 3 > 0


def same(function):
    return function, function


def padded(A, xp):
    """A 6 x 6 matrix again, from a smaller square one."""
    rest = N - A.shape[0]
    if xp is jnp:
        return jax.scipy.linalg.block_diag(A, jnp.eye(rest))
    return jsparse.block_diag([A, jsparse.eye(rest)])


def in_both(function):
    return (lambda A, B: function(A, B, jsparse)), (lambda A, B: function(A, B, jnp))


# Each maps two 6 x 6 matrices to a third. The first function is for sparse ones.
OPS = {
    "add": (jsparse.add, jnp.add),
    "subtract": (lambda A, B: A - B.dynamic(A.pattern.capacity + B.pattern.capacity), jnp.subtract),
    "multiply": same(operator.mul),
    "spgemm": (lambda A, B: jsparse.spgemm(A, B, capacity=N * N), jnp.matmul),
    "spgemm_of_transposes": (
        lambda A, B: jsparse.spgemm(A.T, B.T, capacity=40),
        lambda A, B: A.T @ B.T,
    ),
    "transpose": same(lambda A, B: A.T),
    "scale_columns": same(lambda A, B: A * D[None]),
    "scale_rows": same(lambda A, B: B.sum(1)[:, None] * A),
    "divide": same(lambda A, B: A.T / (1 + B.mean(0) ** 2)[None]),
    "dense_factor": same(lambda A, B: A * normal(N, N)),
    "broadcast_row": same(lambda A, B: A * B[2:3]),
    "rows": same(lambda A, B: A[ORDER]),
    "columns": same(lambda A, B: A[:, ORDER]),
    "reversed": same(lambda A, B: A[::-1, ::-1]),
    "outer": same(lambda A, B: A[np.ix_(ORDER, ORDER[::-1])]),
    "slices": in_both(lambda A, B, xp: padded(A[2:, :4], xp)),
    "masks": in_both(lambda A, B, xp: padded(A[MASK][:, MASK], xp)),
    "kron": in_both(lambda A, B, xp: xp.kron(A[:3, 3:], B[:2, :2])),
    "tril": in_both(lambda A, B, xp: xp.tril(A, 1)),
    "triu": in_both(lambda A, B, xp: xp.triu(A.T, -2)),
    "map": (lambda A, B: A.map(jnp.tanh), lambda A, B: jnp.tanh(A)),
    "power": same(lambda A, B: A**2 / 4),
    "abs": same(lambda A, B: abs(A)),
    "sum_duplicates": (lambda A, B: A.sum_duplicates(), lambda A, B: A),
    "to_csr": (lambda A, B: A.to_csr(), lambda A, B: A),
    "to_bsr": (lambda A, B: A.to_bsr((3, 2)), lambda A, B: A),
    "to_jax_sparse": (lambda A, B: CSR.from_jax_sparse(A.to_jax_sparse()), lambda A, B: A),
    "diagonals": (
        lambda A, B: jsparse.add(A, jsparse.diags([B.diagonal(-1), B[0, 1]], [1, -3])),
        lambda A, B: A + jnp.diag(B.diagonal(-1), 1) + B[0, 1] * jnp.eye(N, k=-3),
    ),
    "elements": same(lambda A, B: A * (B[ORDER, ORDER[::-1]] + B[3] + B[:, -1])[None]),
    "extremes": same(lambda A, B: A * (B.max(0) - B.min(1) + B.max())[None]),
}


def samples(seed, block=(1, 1), dynamic=False, entries=11):
    grid = N // block[0], N // block[1]
    return [Sample(block, grid, entries, dynamic=dynamic, seed=2 * seed + i) for i in range(2)]


def with_nan_padding(sample):
    values = np.float64(sample.values)
    values[-2:] = np.nan
    return values


class ChainTest(base.TestCase):
    def check(self, names, first, second):
        """Values and derivatives in both modes, with each pattern an argument of `jit`."""

        def chain(which, A, B):
            for name in names:
                A = OPS[name][which](A, B)
            return A.to_dense() if which == 0 else A

        def sparse(patterns, *values):
            kinds = (type(own.sparse()) for own in (first, second))
            return chain(0, *map(lambda kind, *parts: kind(*parts), kinds, values, patterns))

        def dense(_, a, b):
            return chain(1, first.dense(a), second.dense(b))

        def derivatives(function, patterns, *values):
            function = functools.partial(function, patterns)
            result, pull_back = jax.vjp(function, *values)
            tangents = tuple(
                jnp.cos(jnp.arange(own.size) * 1.0).reshape(own.shape) for own in values
            )
            return (
                result,
                pull_back(np.float64(normal(N, N))),
                jax.jvp(function, values, tangents)[1],
            )

        with jax.enable_x64():
            patterns, values = (
                (first.pattern, second.pattern),
                map(with_nan_padding, (first, second)),
            )
            values = [jnp.asarray(own) for own in values]
            run = jax.jit(derivatives, static_argnums=0)
            expected = run(dense, None, *map(jnp.nan_to_num, values))
            self.assert_close(run(sparse, patterns, *values), expected, 1e-6)
            self.assert_close(sparse(patterns, *values), expected[0], 1e-6)

    @parameterized.product(name=list(OPS), kind=("static", "dynamic", "blocks", "dynamic blocks"))
    @pytest.mark.sweep(stride=17)
    def test_each_op(self, name, kind):
        block = (2, 2) if "blocks" in kind else (1, 1)
        self.check([name], *samples(len(name), block, "dynamic" in kind, 5 if block[0] > 1 else 11))

    @parameterized.parameters(range(12))
    @pytest.mark.sweep
    def test_random_chains(self, seed):
        rng = np.random.default_rng(seed)
        blocks = [(1, 1), (1, 1), (2, 3), (3, 3)]
        first, second = (
            samples(
                seed,
                blocks[rng.integers(4)],
                rng.random() < 0.4,
                rng.choice([0, 3, 14], p=[0.1, 0.2, 0.7]),
            )[i]
            for i in range(2)
        )
        first.values[:1] = 0  # a stored zero
        self.check(
            rng.choice([name for name in OPS if name not in ("abs", "extremes")], 4), first, second
        )

    @pytest.mark.slow
    def test_vmap_over_patterns_and_values(self):
        pairs = [samples(seed, dynamic=True) for seed in range(3)]
        stacks = jax.tree.map(
            lambda *x: jnp.stack(x), *([own.sparse() for own in pair] for pair in pairs)
        )
        for name, (sparse, dense) in OPS.items():
            with self.subTest(name):
                result = jax.jit(jax.vmap(lambda A, B: sparse(A, B).to_dense()))(*stacks)  # noqa: B023
                expected = [dense(*(jnp.asarray(own.dense()) for own in pair)) for pair in pairs]
                self.assert_close(result, np.stack(expected), 1e-5)
