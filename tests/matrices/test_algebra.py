"""Sparse algebra: the sizes of results, and what each op means at its edges."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from absl.testing import parameterized
from jax.experimental import checkify

import jsparse
from jsparse import BSR, CSR

from support import base
from support.matrices import Sample, normal


def path_graph():
    return CSR.from_coo([0, 1], [1, 2], [1.0, 1.0], (3, 3))


def error_of(function, *arguments):
    return checkify.checkify(jax.jit(function), checkify.index_checks)(*arguments)[0].get()


class SizeTest(base.TestCase):
    def test_static_results_are_exact_inside_jit(self):
        a, b = (
            scipy.sparse.random_array((30, 30), density=0.1, format="csr", rng=s) for s in (0, 1)
        )
        functions = (
            *(operator.add, operator.sub, operator.mul, operator.matmul),
            *(lambda A, B: A[[3, 3, 7]], lambda A, B: A[5:20:2, 1:], lambda A, B: A.T @ B),
        )
        results = jax.jit(lambda A, B: [f(A, B) for f in functions])(*map(CSR.from_scipy, (a, b)))
        for result, expected in zip(results, (f(a, b) for f in functions), strict=True):
            self.assertFalse(result.pattern.is_dynamic)
            self.assertEqual((result.nnz, result.pattern.capacity), (expected.nnz,) * 2)
            self.assert_close(result.to_dense(), expected.toarray())

    def test_a_graph_is_made_symmetric(self):
        A = path_graph()
        for result in (
            A + A.T,
            A.dynamic() + A.dynamic().T,
            jax.jit(lambda A: A + A.T)(A),
            sum([A, A.T]),
        ):
            self.assert_equal(result @ jnp.ones(3), [1, 2, 1])
        self.assert_equal(jax.jit(lambda A: A + A.T)(A.dynamic(4)) @ jnp.ones(3), [1, 2, 1])

    def test_a_sum_of_traced_patterns_keeps_its_capacity_and_equal_slots(self):
        A = Sample(dynamic=True).sparse()
        total = jax.jit(lambda A, B: jax.lax.scan(lambda A, _: (A + B, None), A, length=2)[0])(A, A)
        self.assert_equal(total.pattern.indices, A.pattern.indices)
        self.assert_close(total.values, 3 * A.values)

    @parameterized.parameters(
        (lambda A: A + A.T, 4),
        (lambda A: jsparse.add(A, A.T, capacity=3), 4),
        (lambda A: jsparse.spgemm(jsparse.add(A, A.T), jsparse.add(A, A.T), capacity=2), 5),
        (lambda A: jsparse.take(A, A.pattern.indices[:1].repeat(3)), 3),
        (lambda A: CSR.from_dense(A.to_dense() + 1, capacity=8), 9),
        (lambda A: CSR.from_coo(*A.to_coo(), A.shape, capacity=1), 2),
        (lambda A: A.to_bsr((1, 3), capacity=1), 2),
    )
    @pytest.mark.sweep(stride=3)
    def test_traced_entries_that_do_not_fit_are_reported(self, function, needed):
        A = path_graph().dynamic()
        self.assertTrue(np.isnan(jax.jit(function)(A).values).all())
        self.assertIn(f"index {needed} ", error_of(function, A))

    def test_an_overflow_reaches_the_gradient(self):
        A = path_graph().dynamic()
        gradient = jax.jit(jax.grad(lambda v, p: (CSR(v, p) + CSR(v, p).T).sum()))
        self.assertTrue(np.isnan(gradient(A.values, A.pattern)).any())

    @pytest.mark.slow
    def test_a_sum_of_equal_traced_patterns_works_wherever_it_was_released(self):
        A = CSR.from_dense(np.float32([[1, 2], [3, 4]])).dynamic()
        add, expected = jax.jit(lambda A, B: (A + B).values), [2, 4, 6, 8]
        exported = jax.export.export(add, disabled_checks=jsparse.disabled_export_checks())(A, A)
        self.assert_equal(jax.export.deserialize(exported.serialize()).call(A, A), expected)
        weak = A.with_values(jnp.full(4, 1.0))
        self.assertEqual(jax.jit(operator.sub)(A.astype("bfloat16"), weak).dtype, "bfloat16")
        with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
            sharded = A.with_values(jax.device_put(A.values, jax.P("x")))
            self.assert_equal(add(sharded, sharded), expected)
            stack = jax.tree.map(lambda leaf: jax.device_put(np.stack([leaf] * 2), jax.P("x")), A)
            each = jax.shard_map(jax.vmap(add), out_specs=jax.P("x"))
            self.assert_equal(jax.jit(each)(stack, stack), [expected] * 2)

            def one(stack):
                return add(A, jax.tree.map(lambda leaf: leaf[0], stack))

            self.assert_equal(
                jax.jit(jax.shard_map(one, out_specs=jax.P("x")))(stack), expected * 2
            )

    def test_a_long_row_does_not_make_a_result_dense(self):
        n = 50_000
        row, star = (
            CSR.from_coo(np.zeros(n, int), np.arange(n), np.ones(n), (m, n)) for m in (1, n)
        )
        self.assertEqual((jsparse.eye(n) * row).nnz, n)
        self.assertLessEqual(jax.eval_shape(lambda i: star[i], np.arange(n)).values.size, 4 * n)

    def test_integers_that_are_sure_to_fit(self):
        for dense in np.eye(2, dtype=int), np.zeros((0, 3), int):
            self.assert_equal(
                jax.jit(lambda x: CSR.from_dense(x, capacity=4).to_dense())(dense), dense
            )
        A = path_graph().astype(int).dynamic()
        self.assertEqual(jax.jit(lambda A: jsparse.spgemm(A, A, capacity=4))(A).nnz, 1)

    def test_concrete_entries_that_do_not_fit_raise(self):
        A = path_graph()
        for call in (
            lambda: jsparse.add(A, A.T, capacity=1),
            lambda: jsparse.spgemm(A, A.T, capacity=1),
            lambda: jsparse.take(A, [0, 0], capacity=1),
            lambda: CSR.from_dense(np.eye(2), capacity=1),
            lambda: CSR.from_scipy(A.to_scipy(), capacity=1),
            lambda: BSR.from_scipy(A.to_scipy(), (1, 3), capacity=1),
            lambda: A.to_bsr((1, 3), capacity=1),
        ):
            self.assertRaisesRegex(ValueError, r"has \d entries, but a capacity of 1", call)
        with self.assertRaisesRegex(TypeError, "no NaN"):
            jax.jit(lambda A: jsparse.add(A, A, capacity=2))(A.astype(int).dynamic())

    def test_constructors_pad_to_a_capacity(self):
        dense = normal(4, 6) * (normal(4, 6, seed=1) > 0.5)
        coo = scipy.sparse.coo_array(dense)
        for A in (
            CSR.from_coo(coo.row, coo.col, coo.data, (4, 6), capacity=20),
            CSR.from_scipy(coo.tocsr(), capacity=20),
            BSR.from_scipy(coo, (2, 2), capacity=20),
            CSR.from_dense(dense, capacity=20),
            jax.jit(lambda m: CSR.from_dense(m, capacity=20))(dense),
            jax.jit(lambda m: BSR.from_dense(m, (2, 3), capacity=20))(dense),
        ):
            self.assertEqual((A.pattern.is_dynamic, A.pattern.capacity), (True, 20))
            self.assert_equal(A.to_dense(), dense)
        gradient = jax.grad(lambda m: CSR.from_dense(m, capacity=20).sum())(dense)
        self.assert_equal(gradient, dense != 0)

    def test_building_a_new_graph_compiles_nothing(self):
        def build(edges):
            A = CSR.from_coo(
                *np.arange(2 * edges).reshape(2, -1) % 9, np.ones(edges), (9, 9), capacity=99
            )
            static = CSR.from_coo(*np.arange(2 * edges).reshape(2, -1) % 9, np.ones(edges), (9, 9))
            return A, (static + jsparse.eye(9))[[1, 2]][:, 1:].sum_duplicates()

        build(5)
        with jax.log_compiles(), self.assertNoLogs("jax", "WARNING"):
            build(37)

    def test_filter_and_eliminate_zeros(self):
        A = CSR.from_coo([0, 0, 1, 1], [0, 1, 0, 1], [1.0, 0, -2, 3], (2, 2))
        self.assertEqual(
            (A.nnz, A.eliminate_zeros().nnz, A.to_bsr((1, 1)).eliminate_zeros().nnz), (4, 3, 3)
        )
        kept = jax.jit(lambda A: A.filter(A.values > 0))(A)
        self.assertEqual((kept.pattern.is_dynamic, kept.nnz), (True, 2))
        self.assert_equal(kept.to_dense(), [[1, 0], [0, 3]])
        self.assert_equal(
            A.T.filter(np.array([False, True, False, False])).to_dense(), [[0, -2], [0, 0]]
        )

    @pytest.mark.slow
    def test_a_million_rows(self):
        n, rng = 10**6, np.random.default_rng(0)
        a = scipy.sparse.csr_array((normal(n), rng.integers(n, size=(2, n))), shape=(n, n))
        rows = rng.integers(n, size=1000)
        expected = ((a + a.T) @ a * a.sum(0)[None])[rows][:, 5:]

        def chain(A):
            return (jsparse.spgemm(jsparse.add(A, A.T), A, capacity=4 * n) * A.sum(0)[None])[
                rows[:500]
            ]

        A = CSR.from_scipy(a)
        self.assertLess(
            abs((((A + A.T) @ A * A.sum(0)[None])[rows][:, 5:]).to_scipy() - expected).max(), 1e-4
        )
        program = jax.jit(chain).lower(A.dynamic()).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, 1000 * n)
        self.assertLess(
            abs(program(A.dynamic()).to_scipy()[:, 5:] - expected.tocsr()[:500]).max(), 1e-4
        )


class SemanticsTest(base.TestCase):
    @parameterized.parameters("sum", "mean", "max", "min")
    @pytest.mark.sweep(stride=2)
    def test_aggregate(self, reduce):
        def reference(messages):
            runs = (messages[sample.indptr[i] : sample.indptr[i + 1]] for i in range(4))
            return jnp.stack(
                [getattr(own, reduce)(0) if len(own) else jnp.zeros((2, 3)) for own in runs]
            )

        def derivatives(function, messages):
            result, pull_back = jax.vjp(function, messages)
            return result, pull_back(normal(4, 2, 3))

        sample, messages = Sample(dynamic=True), normal(11, 2, 3)
        expected = derivatives(reference, messages)
        messages[-2:] = np.nan
        ours = jax.jit(
            lambda p, m: derivatives(lambda m: jsparse.aggregate(m, p, reduce=reduce), m)
        )
        for pattern in sample.pattern, sample.pattern.static():
            self.assert_close(ours(pattern, messages), expected)

    def test_a_padded_graph_is_normalised_with_the_unpadded_gradient(self):
        rows, cols, x = np.array([0, 1, 1, 2]), np.array([1, 0, 2, 1]), normal(5, 2)

        @jax.jit
        @jax.grad
        def gradient(weights, rows, cols):
            A = CSR.from_coo(rows, cols, weights, (5, 5))
            scale = A.sum(1) ** -0.5  # infinite for the last two nodes
            return ((A * scale[:, None] / (1 / scale)[None] @ x) ** 2).sum()

        def dense(weights):
            A = jnp.zeros((3, 3)).at[rows, cols].set(weights)
            return ((A / jnp.sqrt(jnp.outer(A.sum(1), A.sum(1))) @ x[:3]) ** 2).sum()

        weights = np.float32([1, 2, 3, 4])
        pad = functools.partial(np.pad, pad_width=(0, 3), constant_values=-1)
        expected = np.pad(jax.grad(dense)(weights), (0, 3))
        self.assert_close(gradient(pad(weights), pad(rows), pad(cols)), expected, 1e-5)

    @parameterized.parameters(operator.mul, operator.truediv)
    @pytest.mark.sweep
    def test_every_shape_of_scale(self, apply):
        permutation = np.eye(4, dtype=np.float32)[[2, 0, 3, 1]]  # as many slots as columns
        for A in (
            CSR.from_dense(permutation),
            BSR.from_dense(permutation, (1, 1)),
            Sample((2, 3), dynamic=True).sparse(),
            Sample().sparse().T,
        ):
            (rows, cols), dense = A.shape, np.asarray(A.to_dense())
            scales = [3 + normal(*own) / 2 for own in ((cols,), (1, cols), (rows, 1), A.shape)]
            results = jax.jit(lambda A, scales: [apply(A, d).to_dense() for d in scales])(A, scales)
            self.assert_close(results, [apply(dense, d) for d in scales])

    def test_an_absent_entry_multiplies_nothing(self):
        A, B = (CSR.from_dense(np.float32(m)) for m in ([[np.inf, 1]], [[0, 2]]))
        self.assert_equal((A * B).to_dense(), [[0, 2]])
        self.assert_equal((B * np.float32([np.nan, 3])).to_dense(), [[0, 6]])
        self.assert_equal(jax.grad(lambda B: (A * B).sum())(B).values, [1])
        self.assertEqual(
            jax.grad(lambda v: B.dynamic(3).with_values(v).map(jnp.sqrt).sum())(
                jnp.array([4.0, 0, 0])
            ).tolist(),
            [0.25, 0, 0],
        )

    @parameterized.parameters("int32", "bool", "bfloat16", "complex64")
    @pytest.mark.sweep
    def test_dtypes_follow_numpy(self, dtype):
        a = np.array([[0, 2, 0], [1, 0, 3], [0, 0, 1]]) * (1 + 2j if "complex" in dtype else 1)
        a = jnp.asarray(a).astype(dtype)
        functions = [
            *(lambda A: A + A.T, lambda A: A * A.T, lambda A: A @ A, lambda A: A[::-1], abs),
            *(lambda A: A * a[1][None], lambda A: A.conj().real, lambda A: A.imag),
            *(lambda A: A.diagonal(1), lambda A: A.mean(0), lambda A: A[1, 2]),
        ]
        functions += [lambda A: A.max(1), lambda A: A.min()] * ("complex" not in dtype)
        for run in (lambda f: f), jax.jit:
            results = run(lambda A: [f(A) for f in functions])(CSR.from_dense(a))
            for got, function in zip(results, functions, strict=True):
                self.assertEqual(got.dtype, function(a).dtype)
                self.assert_close(
                    got.to_dense() if isinstance(got, CSR) else got,
                    function(a),
                    1e-2 if "16" in dtype else 1e-6,
                )

    def test_half_precision_duplicates_are_summed_in_float32(self):
        A = CSR.from_coo([0, 0], [0, 0], np.float16([6e4, 6e4]), (1, 1))
        self.assert_equal((A @ CSR.from_dense(np.float16([[0.25]]))).values, [3e4])

    def test_a_traced_exponent_that_would_fill_the_matrix_gives_nan(self):
        power = jax.jit(lambda A, p: (A**p).values)
        np.testing.assert_array_equal(
            [power(path_graph(), p) for p in (2.0, -1.0)], [[1, 1], [np.nan] * 2]
        )

    def test_extremes_count_absent_entries_only_where_there_are_some(self):
        A = CSR.from_coo([0, 0, 0, 1, 2], [0, 0, 1, 0, 1], [-1, -2, -4, -5, np.nan], (3, 2))
        np.testing.assert_array_equal(A.max(1), [-3, 0, np.nan])

    @parameterized.parameters(
        *(
            (key,)
            for key in (2, -1, (1, -2), (..., 1), (slice(1, None, 2), [0, 0]), ([[0], [2]], [1, 3]))
        ),
        *(
            (key,)
            for key in (slice(3, 1), [], ([0, 3], 1), ([[0, 1]], [[2], [3]]), (1, slice(2)), ...)
        ),
        (normal(4, 5) > 0,),
        ((np.array([True, False, True, False]), [1, 4]),),
    )
    @pytest.mark.sweep(stride=5)
    def test_indexing_follows_numpy(self, key):
        result, expected = Sample().sparse()[key], Sample().dense()[key]
        self.assert_close(result.to_dense() if isinstance(result, CSR) else result, expected)

    def test_traced_indices(self):
        sample, rows = Sample(), np.array([3, -3, 9, 3])
        expected = sample.dense()[[3, 1, 0, 3]] * [[1], [1], [0], [1]]
        run = jax.jit(lambda A, rows: (A[rows].to_dense(), A[rows, 1], A.T[:, rows[0]]))
        self.assert_close(run(sample.sparse(), rows), (expected, expected[:, 1], expected[0]))
        self.assertIn(
            "index 9 ",
            error_of(operator.getitem, sample.sparse(), rows),
        )

    def test_whole_blocks_stay_blocks(self):
        A = Sample((2, 2), (3, 3)).sparse()
        for result in (
            A[2:, [4, 5]],
            A + A.T,
            A @ A,
            jsparse.tril(A),
            jsparse.kron(path_graph(), A),
            A * A.T,
        ):
            self.assertEqual(result.pattern.block_shape, (2, 2))
        self.assertIsInstance(A[1:], CSR)

    def test_constructors(self):
        for ours, expected in (
            (jsparse.eye(3, 4, -1), np.eye(3, 4, -1)),
            (jsparse.eye(0), np.eye(0)),
            (jsparse.eye(2, k=5), np.zeros((2, 2))),
            (jsparse.diags([1, 2], -1), np.diag([1, 2], -1)),
            (jsparse.diags([[1, 2], 7], [0, 1], (2, 3)), [[1, 7, 0], [0, 2, 7]]),
            (jsparse.diags(np.ones((2, 2)), [1, -1]), np.eye(3, k=1) + np.eye(3, k=-1)),
            (jsparse.block_diag([jsparse.eye(2, 0), jsparse.eye(1)]), [[0], [0], [1]]),
        ):
            self.assert_equal(ours.to_dense(), expected)

    def test_refusals_give_the_fix(self):
        A, jit = path_graph(), jax.jit
        for message, call in (
            ("full matrix. For a dense result", lambda: A + 1),
            ("full matrix", lambda: np.ones((3, 3)) - A),
            ("divides by its zeros", lambda: 1 / A),
            ("divides by its zeros", lambda: A / A),
            ("would fill", lambda: A**0),
            ("would fill", lambda: jit(lambda A: A.map(jnp.exp))(A)),
            ("do not broadcast", lambda: A * np.ones(2)),
            ("same shape", lambda: A + A[1:]),
            ("missing .T", lambda: A @ A[1:]),
            ("capacity=", lambda: jit(operator.matmul)(A.dynamic(), A)),
            ("index 3 is out of range", lambda: A[3]),
            ("index -4 is out of range", lambda: A[:, [0, -4]]),
            ("out of range", lambda: A[np.array([2**32])]),
            ("exactly two axes", lambda: A[0, 0, 0]),
            ("must be integers", lambda: A[0.5]),
            ("cannot be traced", lambda: jit(lambda mask: A[mask])(np.ones(3, bool))),
            ("cannot be traced", lambda: jit(lambda i: A[i:])(1)),
            ("not iterable", lambda: list(A)),
        ):
            self.assertRaisesRegex((TypeError, ValueError), message, call)
        self.assertRaises(IndexError, operator.getitem, A, 3)

    @pytest.mark.slow
    def test_real_matrices_agree_with_scipy(self):
        paths = sorted(base.data_file("matrices").glob("**/*.mtx"))
        self.assertNotEmpty(paths)
        for path in paths:
            a = scipy.sparse.csr_array(scipy.io.mmread(path)) * 1.0
            with self.subTest(path.name), jax.enable_x64():
                A = CSR.from_scipy(a)
                for ours, theirs in (
                    *(
                        (f(A), f(a))
                        for f in (lambda A: A @ A.T, lambda A: A[[5, 0, 5]][:, 3::2], abs)
                    ),
                    *(
                        (f(A), f(a))
                        for f in (lambda A: A[::-1] * A - A, lambda A: A * A.mean(0)[None])
                    ),
                    (jsparse.triu(A, 1), scipy.sparse.triu(a, 1)),
                ):
                    self.assertLessEqual(
                        abs(ours.to_scipy() - theirs).max(), 1e-12 * abs(theirs).max()
                    )
                self.assert_close(A.diagonal(), a.diagonal(), 1e-12)
