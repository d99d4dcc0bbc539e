"""The spgemm kernels and their derivatives, against dense products in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from absl.testing import parameterized

import jsparse
from jsparse import CSR, Pattern
from jsparse._primitives.spgemm import structure
from jsparse._primitives.spgemm.product import bind_spgemm

from support import backends, base
from support.matrices import Sample, normal, with_gradients


class Canonical:
    """A pattern with sorted rows, an empty row, a full one, and padding that holds NaN."""

    def __init__(self, grid, block, seed, dtype="float32"):
        self.mask = np.random.default_rng(seed).random(grid) < 0.3
        self.mask[1], self.mask[-1] = False, True
        self.count, self.block = self.mask.sum(), block
        self.pattern = Pattern.from_mask(self.mask, block).dynamic(self.count + 3)
        self.blocks = normal(self.count + 3, *block, seed=seed).astype(dtype)
        self.blocks[self.count :] = np.nan
        tiles = np.zeros((*grid, *block))
        tiles[self.mask] = self.blocks[: self.count]
        self.dense = tiles.swapaxes(1, 2).reshape(self.pattern.shape)

    def sample(self, dense):
        tiles = dense.reshape(len(self.mask), self.block[0], -1, self.block[1]).swapaxes(1, 2)
        return np.pad(tiles[self.mask], [(0, 3), (0, 0), (0, 0)])


def ordered(pair, flipped):
    return pair[::-1] if flipped else pair


class KernelTest(base.TestCase):
    @backends.on_each(
        blocks=((1, 1, 1), (2, 3, 1), (9, 2, 27)),
        looked_up=("out", "left", "right"),
        dtype=("float32", "float64"),
    )
    @pytest.mark.sweep(stride=7)
    def test_each_orientation_with_its_gradients(self, blocks, looked_up, dtype):
        out = Canonical((7, 9), (blocks[0], blocks[2]), 0, dtype)
        flags = list(itertools.product((False, True), repeat=2))
        for transposed in flags[:: 1 if self.backend.stride < 4 else 3]:
            a = Canonical(
                ordered((7, 13), transposed[0]), ordered(blocks[:2], transposed[0]), 1, dtype
            )
            b = Canonical(
                ordered((13, 9), transposed[1]), ordered(blocks[1:], transposed[1]), 2, dtype
            )
            indices = tuple(own.pattern._index("") for own in (out, a, b))

            def product(a, b):
                return bind_spgemm(indices, a, b, transposed=transposed, looked_up=looked_up)  # noqa: B023

            with jax.enable_x64():
                results = jax.jit(with_gradients, static_argnums=0)(
                    product, out.blocks, a.blocks, b.blocks
                )
            left, right = (
                own.dense.T if flag else own.dense
                for own, flag in zip((a, b), transposed, strict=True)
            )
            da, db = out.dense @ right.T, left.T @ out.dense
            expected = (
                out.sample(left @ right),
                a.sample(da.T if transposed[0] else da),
                b.sample(db.T if transposed[1] else db),
            )
            self.assert_close(results, expected, 2e-6 if dtype == "float32" else 1e-13)

    @backends.on_each(looked_up=("out", "left", "right"), block=((1, 1), (2, 2)))
    @pytest.mark.sweep(stride=4)
    def test_infinity_reaches_only_what_entries_join_it_to(self, looked_up, block):
        out, a, b = (Canonical((8, 8), block, seed) for seed in range(3))
        a.blocks[0], b.blocks[2] = np.inf, np.nan
        indices = tuple(own.pattern._index("") for own in (out, a, b))
        result = bind_spgemm(
            indices, a.blocks, b.blocks, transposed=(False, False), looked_up=looked_up
        )
        spoilt = [np.zeros((8, 8), bool) for _ in range(2)]
        for own, mask, slot in zip(spoilt, (a.mask, b.mask), (0, 2), strict=True):
            own[tuple(np.argwhere(mask)[slot])] = True
        reached = (spoilt[0] @ b.mask | a.mask @ spoilt[1])[out.mask]
        self.assert_equal(~np.isfinite(result[: out.count]).all((1, 2)), reached)

    @backends.on_each(
        [name for name in backends.BACKENDS if name != "portable"], looked_up=("out", "left")
    )
    def test_long_sums_of_equal_terms(self, looked_up):
        row, one = (Pattern.from_mask(np.ones((1, size)))._index("") for size in (100_000, 1))
        tenths = np.full((100_000, 1, 1), 0.1, np.float32)
        result = bind_spgemm(
            (one, row, row), tenths, tenths, transposed=(False, True), looked_up=looked_up
        )
        self.assert_close(result.ravel(), np.array([1e5 * float(tenths[0, 0, 0]) ** 2]))

    @backends.on_each(mapped=("a", "b", "patterns"))
    @pytest.mark.sweep(stride=2)
    def test_nested_vmap(self, mapped):
        firsts, second = (
            [Sample(dynamic=True, seed=s) for s in range(2)],
            Sample(grid=(5, 4), seed=3),
        )
        pattern, scales = Pattern.from_mask(np.ones((4, 4))), np.float32([1, -2, 3])

        def product(A, scale):
            factors = (
                (A * scale, second.sparse()) if mapped == "a" else (A, second.sparse() * scale)
            )
            return jsparse.spgemm(
                *factors, **({"capacity": 16} if mapped == "patterns" else {"pattern": pattern})
            ).to_dense()

        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(own.sparse() for own in firsts))
        result = jax.jit(jax.vmap(jax.vmap(product, (None, 0)), (0, None)))(stack, scales)
        expected = [[own.dense() @ second.dense() * scale for scale in scales] for own in firsts]
        self.assert_close(result, np.array(expected))

    @backends.on_each([name for name in backends.BACKENDS if name not in ("portable", "emulator")])
    def test_many_tasks_repeat_bit_for_bit(self):
        a = scipy.sparse.random_array(
            (3000, 3000), density=0.004, format="csr", dtype="float32", rng=0
        )
        A, run = (
            CSR.from_scipy(a),
            jax.jit(jax.value_and_grad(lambda A: ((A @ A.T) ** 2).sum() / 4)),
        )
        a = a.astype(np.float64)
        self.assert_close(run(A)[1].values, (a @ a.T @ a)[a.nonzero()], 1e-5)
        self.assert_close(run(A), run(A), 0)


class SpgemmTest(base.TestCase):
    @parameterized.product(block=((1, 1), (2, 2)), dynamic=(False, True))
    @pytest.mark.sweep(stride=3)
    def test_any_pattern_is_sampled(self, block, dynamic):
        out, a, b = (Sample(block, (4, 4), dynamic=dynamic, seed=seed) for seed in range(3))
        product = jax.jit(lambda A, B, pattern: jsparse.spgemm(A, B.T, pattern=pattern))
        result = product(a.sparse(), b.sparse(), out.pattern)
        self.assert_close(result.values, out.sample(a.dense() @ b.dense().T))
        self.assert_equal(result.pattern.indices, out.pattern.indices)

    @pytest.mark.slow
    def test_second_derivatives(self):
        sample = Sample(grid=(4, 4))

        def hessian(matrix, densify):
            return jax.jit(
                jax.hessian(lambda v: jnp.sin(densify(matrix(v) @ matrix(v).T @ matrix(v))).sum())
            )(sample.values)

        self.assert_close(
            hessian(sample.sparse, CSR.to_dense), hessian(sample.dense, jnp.asarray), 1e-5
        )

    @parameterized.parameters("native", "portable")
    @pytest.mark.slow
    def test_a_traced_pattern_holds_no_list_of_the_terms(self, backend):
        """200^3 terms go through many chunks, and rows straddle them."""
        a = normal(200, 200) * (normal(200, 200, seed=1) > -1)
        a[7] = 0
        self.enterContext(jsparse.backend(backend))
        A = CSR.from_dense(a).dynamic()
        program = jax.jit(lambda A: jsparse.spgemm(A, A.T, capacity=199**2)).lower(A).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 200**3)
        self.assert_close(program(A).to_dense(), np.float64(a) @ a.T, 1e-5)

    @backends.on_each(quick_on_portable=True, capacity=(7, 99))
    def test_the_entries_are_counted_whatever_the_capacity(self, capacity):
        a, b = Canonical((7, 13), (1, 1), 1), Canonical((9, 13), (1, 1), 2)
        indices = (own.pattern._index("") for own in (a, b))
        indptr, columns, count = structure.traced(
            *indices, transposed=(False, True), capacity=capacity
        )
        expected = scipy.sparse.csr_array(a.mask @ b.mask.T)
        self.assertEqual(count, expected.nnz)
        self.assert_equal(indptr, np.minimum(expected.indptr, capacity))
        self.assert_equal(columns, np.append(expected.indices, [-1] * capacity)[:capacity])

    @pytest.mark.slow
    def test_a_hub_costs_only_the_sampled_entries(self):
        """The whole product of this star would have 10^12 terms."""
        n = 10**6
        star = CSR.from_coo(np.arange(n), np.zeros(n, int), np.ones(n), (n, n))
        diagonal = jsparse.eye(n).pattern
        value, gradient = jax.value_and_grad(
            lambda A: jsparse.spgemm(A, A.T, pattern=diagonal).sum()
        )(star)
        self.assertEqual(value, n)
        self.assert_equal(gradient.values, np.full(n, 2))

    @parameterized.parameters(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
    @pytest.mark.slow
    def test_a_sharded_batch(self, kind):
        sample, values = Sample(grid=(4, 4)), normal(4, 11)

        def loss(values):
            return jax.vmap(
                lambda v: ((sample.sparse(v) @ sample.sparse(v).T + jsparse.eye(4))[1:] ** 2).sum()
            )(values).sum()

        expected = jax.jit(jax.grad(loss))(values)
        with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
            self.assert_close(
                jax.jit(jax.grad(loss))(jax.device_put(values, jax.P("data"))), expected
            )
