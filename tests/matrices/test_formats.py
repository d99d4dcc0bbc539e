"""CSR and BSR: conversions, arithmetic and reprs."""

import copy
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from absl.testing import parameterized
from jax.experimental import sparse as jax_sparse

from jsparse import BSR, CSR, Pattern

from support import base
from support.matrices import Sample, normal

DENSE = np.array([[0, 1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0], [0, 0, 3, 4]], np.float32)
each_kind = parameterized.product(block=((1, 1), (2, 3)), dynamic=(False, True))


class ConversionTest(base.TestCase):
    def assert_rows(self, A, indptr, indices, values):
        actual = A.pattern.indptr, A.pattern.indices, A.values
        self.assert_close(actual, [*map(np.array, (indptr, indices, values))], tolerance=0)

    def test_from_dense_keeps_non_zeros(self):
        self.assert_rows(CSR.from_dense(DENSE), [0, 1, 2, 2, 4], [1, 0, 2, 3], [1, 2, 3, 4])
        blocks = [[[0, 1], [2, 0]], [[0, 0], [3, 4]]]
        self.assert_rows(BSR.from_dense(DENSE, (2, 2)), [0, 1, 2], [0, 1], blocks)

    @parameterized.parameters(False, True)
    def test_from_coo_sorts_and_keeps_duplicates(self, traced):
        def build(rows, cols):
            return CSR.from_coo(rows, cols, [1.0, 2.0, 9.0, 3.0, 4.0], (3, 3))

        A = (jax.jit(build) if traced else build)(
            np.array([2, 0, -1, 2, 2]), np.array([1, 2, -1, 0, 1])
        )
        self.assertEqual(A.pattern.is_dynamic, traced)
        self.assert_rows(A, [0, 1, 1, 4], [2, 0, 1, 1, -1], [2, 3, 1, 4, 9])

    def test_from_coo_with_two_billion_columns(self):
        A = CSR.from_coo([0, 0], [2**31 - 3, 2**24 + 1], [1.0, 2.0], (1, 2**31 - 2))
        self.assert_rows(A, [0, 2], [2**24 + 1, 2**31 - 3], [2, 1])

    def test_from_coo_without_entries(self):
        for A in (
            CSR.from_coo([], [], [], (2, 4)),
            BSR.from_coo([], [], np.ones((0, 2, 2)), (2, 4)),
        ):
            self.assertEqual(A.pattern.capacity, 1)
            self.assert_equal(A.to_dense(), np.zeros((2, 4)))
            self.assertEqual(A.to_scipy().nnz, 0)

    @parameterized.parameters("csr", "csc", "coo", "bsr", "dia", "dok", "lil")
    def test_from_any_scipy_format(self, name):
        for kind in ("array", "matrix"):
            matrix = getattr(scipy.sparse, f"{name}_{kind}")(DENSE)
            self.assert_equal(CSR.from_scipy(matrix).to_dense(), DENSE)
            self.assert_equal(BSR.from_scipy(matrix, (2, 1)).to_dense(), DENSE)

    @parameterized.parameters("csr", "csc", "coo", "bsr", "dia")
    def test_from_scipy_with_any_index_type(self, name):
        for dtype in (np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64):
            matrix = getattr(scipy.sparse, f"{name}_array")(DENSE)
            for field in {"indptr", "indices", "offsets"} & vars(matrix).keys():
                signed = field == "offsets" and np.dtype(dtype).kind == "u"
                setattr(matrix, field, getattr(matrix, field).astype(int if signed else dtype))
            if name == "coo":
                matrix.coords = tuple(part.astype(dtype) for part in matrix.coords)
            self.assert_equal(CSR.from_scipy(matrix).to_dense(), DENSE)
            self.assert_equal(BSR.from_scipy(matrix, (2, 1)).to_dense(), DENSE)

    def test_files_come_through_scipy(self):
        market = b"%%MatrixMarket matrix coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n"
        matrix = scipy.io.mmread(io.BytesIO(market), spmatrix=False)
        self.assert_equal(CSR.from_scipy(matrix).to_dense(), [[1, 1], [1, 0]])
        scipy.sparse.save_npz(file := io.BytesIO(), BSR.from_dense(DENSE, (2, 2)).to_scipy())
        file.seek(0)
        self.assert_equal(BSR.from_scipy(scipy.sparse.load_npz(file)).to_dense(), DENSE)

    def test_scipy_csr_keeps_its_order_and_shares_no_memory(self):
        matrix = scipy.sparse.csr_array((np.float32([1, 0, 3]), [2, 0, 2], [0, 3]), shape=(1, 3))
        A = CSR.from_scipy(matrix)
        for other in (matrix, A.to_scipy()):
            other.data[:], other.indices[:] = 7, 1
        self.assert_rows(A, [0, 3], [2, 0, 2], [1, 0, 3])

    @parameterized.product(kind=("BCOO", "BCSR"), traced=(False, True))
    @pytest.mark.sweep(stride=3)
    def test_from_padded_jax_sparse(self, kind, traced):
        matrix = getattr(jax_sparse, kind).fromdense(DENSE, nse=6)
        A = (jax.jit(CSR.from_jax_sparse) if traced else CSR.from_jax_sparse)(matrix)
        self.assertEqual(A.pattern.is_dynamic, traced)
        self.assert_equal(A.to_dense(), DENSE)

    @each_kind
    def test_round_trips_leave_out_padding(self, block, dynamic):
        sample = Sample(block, dynamic=dynamic)
        A = sample.sparse(np.concatenate([sample.values[:-2], sample.values[-2:] * np.nan]))
        self.assertLen(A.to_coo()[0], 11 if dynamic else 9)
        self.assertLen(A.to_scipy().data, 9)
        self.assert_close(A.to_scipy().toarray(), sample.dense())
        copies = (
            type(A).from_scipy(A.to_scipy()),
            type(A).from_coo(*A.to_coo(), A.shape),
            pickle.loads(pickle.dumps(A)),
            copy.deepcopy(A),
            A.dynamic(20).static(),
            A.dynamic(9),
        )
        for matrix in (A, *copies):
            self.assert_close(matrix.to_dense(), sample.dense())

    def test_arrays_of_the_other_byte_order(self):
        indices, values = (np.array([1, 0], np.dtype(name).newbyteorder()) for name in ("i4", "f4"))
        self.assert_equal(CSR.from_coo(indices, indices, values, (2, 2)) @ (values + 2), [0, 2])

    def test_half_precision_goes_to_scipy_as_float32(self):
        matrix = CSR.from_dense(DENSE).astype(jnp.bfloat16).to_scipy()
        self.assertEqual(matrix.dtype, np.float32)
        self.assert_equal(matrix.toarray(), DENSE)


class ArithmeticTest(base.TestCase):
    @each_kind
    def test_matches_dense(self, block, dynamic):
        sample = Sample(block, dynamic=dynamic)
        other = normal(*sample.values.shape, seed=1)

        def matrices(A, B):
            return -A, 2 * A, np.float32(2) * A, A * jnp.float32(3), A / 4, A + B, A.T - B.T

        def sums(A):
            return A.sum(), A.sum(0), A.sum(1), A.sum(-1), A.sum((0, 1)), A.T.sum(0)

        function = jax.jit(lambda A, B: ([M.to_dense() for M in matrices(A, B)], sums(A)))
        expected = matrices(sample.dense(), sample.dense(other)), sums(sample.dense())
        self.assert_close(function(sample.sparse(), sample.sparse(other)), expected)

    @each_kind
    def test_transpose_is_a_matrix_in_its_own_right(self, block, dynamic):
        sample = Sample(block, dynamic=dynamic)
        A = sample.sparse()
        self.assertIs(A.T.T, A)
        self.assertEqual((type(A.T), A.T.shape, A.T.dtype), (type(A), A.shape[::-1], A.dtype))
        self.assertEqual(A.T.pattern.block_shape, block[::-1])
        self.assert_close(A.T.to_scipy().toarray(), sample.dense().T)
        x = normal(A.shape[0])
        self.assert_close(jax.jit(lambda B: B @ x)(A.T), sample.dense().T @ x)

    def test_python_scalars_keep_the_dtype(self):
        A = CSR.from_dense(DENSE).astype(jnp.bfloat16)
        self.assertEqual([(A * 2.5).dtype, (A.T / 2).dtype], [jnp.bfloat16] * 2)

    def test_traced_matrices_on_different_patterns_add_up_if_the_sum_fits(self):
        first, second = (Sample(dynamic=True, seed=seed) for seed in (0, 1))
        total = jax.jit(lambda A, B: A + B)(first.sparse(), second.sparse())
        self.assertEqual(total.pattern.capacity, first.pattern.capacity)
        self.assert_close(total.to_dense(), first.dense() + second.dense())


class ReprTest(base.TestCase):
    def test_reprs(self):
        A, B = CSR.from_dense(DENSE[:2]), BSR.from_dense(DENSE, (2, 2))
        expected = {
            "CSR(float32[2], shape=(2, 4), entries=2, static)": A,
            "CSR(float32[2], shape=(2, 4), entries=2, static).T": A.T,
            "CSR(float32[5], shape=(2, 4), capacity=5, dynamic)": A.dynamic(5),
            "BSR(float32[2, 2, 2], shape=(4, 4), block_shape=(2, 2), entries=2, static)": B,
            "Pattern(shape=(2, 4), entries=2, capacity=5, static)": A.dynamic(5).static().pattern,
            "Pattern(shape=(1, 1), entries=0, capacity=1, static)": Pattern.from_mask([[0]]),
            "CSR(None, shape=(2, 4), dynamic)": jax.tree.map(lambda _: None, A.dynamic()),
        }
        self.assertEqual([repr(value) for value in expected.values()], list(expected))

    def test_repr_inside_a_trace(self):
        A, seen = CSR.from_dense(DENSE).dynamic(), []
        jax.eval_shape(lambda A: seen.append(repr(A)), A)
        self.assertEqual(seen, [repr(A)])
