"""Bad input gets an error that names the op, what it got and the fix."""

import re

import jax
import numpy as np
import scipy.sparse
from absl.testing import parameterized
from jax.experimental.sparse import BCOO

import jsparse
from jsparse import BSR, CSR, Pattern, merge, sddmm, spmm

from support import base

ones = np.ones
PATTERN = Pattern.from_csr([0, 2, 3], [0, 2, 1], (2, 3))
SCIPY = scipy.sparse.eye_array(4, format="csr")


def A():
    return CSR(ones(3), PATTERN)


def rows(indptr, indices, shape=(2, 3), *block_shape):
    return lambda: Pattern.from_csr(indptr, indices, shape, *block_shape)


def traced(function, *arguments):
    return lambda: jax.eval_shape(function, *(a() if callable(a) else a for a in arguments))


def mapped(function):
    """A dynamic matrix, with `function` applied to each leaf."""
    return jax.tree.map(function, A().dynamic())


# By message, in which ... stands for any text.
VALUE_ERRORS = {
    "Pattern.from_csr: indices[1] is 3, outside [0, 3)": rows([0, 1, 2], [0, 3]),
    "indices[0] is -1, outside [0, 3)": rows([0, 1, 2], [-1, 0]),
    "indices[0] is 4294967296, outside [0, 3)": rows([0, 1, 1], [2**32]),
    "indices[0] is 8, outside [0, 2). Indices count blocks": rows([0, 1], [8], (8, 16), (8, 8)),
    "indptr has 2 elements, but 2 (block) rows need 3": rows([0, 1], [0]),
    "indptr must start at 0, got 1": rows([1, 1, 1], [0]),
    "indptr must not decrease, but indptr[1:3] is [2, 1]": rows(np.uint8([0, 2, 1]), [0, 1]),
    "indptr ends at 3, but there are only 2 indices": rows([0, 1, 3], [0, 1]),
    "indices must have 1 axis, got int64[1, 1]...jax.vmap": rows([0, 1, 1], [[0]]),
    "indices is not a rectangular array": rows([0, 1, 1], [[0], [0, 1]]),
    "block_shape (2, 2) does not divide the shape (2, 3). Pad": rows([0, 0], [], (2, 3), (2, 2)),
    "block_shape[0] must be at least 1, got 0": rows([0], [], (2, 3), (0, 1)),
    "shape[1] must be at least 0, got -3": rows([0, 0, 0], [], (2, -3)),
    "shape must be a pair (rows, columns), got (2, 3, 4)": rows([0, 0, 0], [], (2, 3, 4)),
    "1 x 2147483648 blocks do not fit 32-bit indices": rows([0, 0], [], (1, 2**31)),
    "Pattern.from_mask: mask must have 2 axes, got float64[3]": lambda: Pattern.from_mask(ones(3)),
    "CSR: got values of shape (2,)...needs (3,). Give one per slot": lambda: CSR(ones(2), PATTERN),
    "CSR: got values of shape (0,)...needs (1,)": lambda: CSR([], Pattern.from_mask([[1]])),
    "CSR: got values of shape (4, 3)...use jax.vmap": lambda: CSR(ones((4, 3)), PATTERN),
    "BSR: got values of shape (3,)...needs (3, 1, 1)": lambda: BSR(ones(3), PATTERN),
    "CSR: the pattern has blocks of (2, 2). Use BSR": lambda: CSR(
        [1], Pattern.from_mask([[1]], (2, 2))
    ),
    "CSR: values spans 0 to 4294967296, which does not fit int32": lambda: CSR(
        [0, 1, 2**32], PATTERN
    ),
    "CSR.from_coo: rows[0] is 2, outside [0, 2)": lambda: CSR.from_coo([2], [0], [1], (2, 3)),
    "entry 0 is at (-1, 0). Negative indices do not wrap": lambda: CSR.from_coo(
        [-1], [0], [1], (2, 3)
    ),
    "got 1 rows and 2 cols": lambda: CSR.from_coo([0], [0, 1], [1], (2, 3)),
    "1 entries need values (1,), got (2,)": lambda: CSR.from_coo([0], [0], [1, 2], (2, 3)),
    "BSR.from_dense: block_shape (3, 3) does not divide": lambda: BSR.from_dense(
        ones((4, 4)), (3, 3)
    ),
    "dynamic: capacity 2 cannot hold the 3 slots...Pass 3 or more": lambda: A().dynamic(2),
    "*: the shapes (2, 3) and (2,) do not broadcast...d[:, None]": lambda: A() * ones(2),
    "sum: axis must be 0, 1, both or None, got 2": lambda: A().sum(2),
    "spmm: cannot multiply sparse (2, 3) by dense (5, 3)...try x @ A.T": lambda: A() @ ones((5, 3)),
    "spmm: cannot multiply dense (2, 5) by sparse (2, 3)...try A.T @ x": lambda: ones((2, 5)) @ A(),
    "by dense (2,): the dense last axis must be 3": lambda: A() @ ones(2),
    "spmm: the dense operand is a scalar. To scale a matrix, use *": lambda: A() @ 2.0,
    "spmm: reduce must be...got 'prod'": lambda: spmm(A(), ones(3), reduce="prod"),
    "spmm: precision must be...got 'exact'": lambda: spmm(A(), ones(3), precision="exact"),
    "spmm: the pattern's indices are int32[1, 3]...jax.vmap": lambda: (
        mapped(lambda x: x[None]) @ ones(3)
    ),
    "sddmm: cannot sample (2, 4) @ (3, 4)...b (depth, 3)": lambda: sddmm(
        ones((2, 4)), ones((3, 4)), PATTERN
    ),
    "sddmm: a and b must have 2 axes...jax.vmap": lambda: sddmm(
        ones((5, 2, 4)), ones((4, 3)), PATTERN
    ),
    "merge: at ['w'], values float64[2] do not fit": lambda: merge(
        {"w": ones(2)}, {"w": PATTERN.dynamic()}
    ),
    "backend: expected 'native' or 'portable', got 'gpu'": lambda: jsparse.backend("gpu"),
}
TYPE_ERRORS = {
    "Pattern: build one with Pattern.from_csr": lambda: Pattern([0, 1], [0], (1, 1)),
    "indices must be integers, got float64[1]. If it holds whole": rows([0, 1, 1], [0.5]),
    "indices must be integers, got bool[1]": rows([0, 1, 1], [True]),
    "shape[0] must be a Python integer, got float": rows([0, 0, 0], [], (2.0, 3)),
    "block_shape must be a pair (rows, columns), got 8": lambda: Pattern.from_mask([[1]], 8),
    "from_mask: mask is traced...from_coo": traced(Pattern.from_mask, ones((2, 2))),
    "CSR.from_dense: the matrix is traced": traced(CSR.from_dense, ones((2, 2))),
    "CSR.from_dense: the matrix is a masked array": lambda: CSR.from_dense(np.ma.ones((2, 2))),
    "static: the pattern is traced...outside jit": traced(CSR.static, lambda: A().dynamic()),
    "to_scipy: the matrix is traced...outside jit": traced(CSR.to_scipy, A),
    "CSR: pattern must be a Pattern...CSR(values, pattern)": lambda: CSR(PATTERN, ones(3)),
    "CSR: values must be an array of numbers, got list": lambda: CSR(["a", "b", "c"], PATTERN),
    "CSR.from_scipy: expected a SciPy sparse...from_dense": lambda: CSR.from_scipy(ones((2, 2))),
    "BSR.from_scipy: a csr_array has no blocks. Pass block_shape": lambda: BSR.from_scipy(SCIPY),
    "from_jax_sparse: expected a BCOO or a BCSR": lambda: CSR.from_jax_sparse(SCIPY),
    "A CSR does not become dense implicitly. Use .to_dense()": lambda: np.asarray(A()),
    "+: a sparse matrix and int would give a full matrix...to_dense": lambda: A() + 1,
    "+: a sparse matrix and float64[2, 3] would give": lambda: ones((2, 3)) + A(),
    "-: a sparse matrix and int would give": lambda: 1 - A(),
    "spmm: one operand must be a CSR or a BSR, got csr_array": lambda: spmm(SCIPY, ones(4)),
    "spmm: the other operand must be dense, got a CSR...to_dense": lambda: spmm(A(), A().T),
    "spmm: the other operand must be an array of numbers, got None": lambda: A() @ None,
    "indices are float32, not int32...jsparse.split": lambda: mapped(lambda x: 0.5 * x) @ ones(3),
    "the other operand must be dense, got a BCOO...todense()": lambda: (
        A() @ BCOO.fromdense(ones(3))
    ),
    "CSR.from_dense: the matrix must be dense, got a csr_array": lambda: CSR.from_dense(SCIPY),
    "CSR: values must be dense, got a CSR": lambda: A().with_values(A()),
    "got timedelta64[s][3]. Convert it": lambda: A() @ ones(3, "timedelta64[s]"),
    "sddmm: pattern must be a Pattern, got CSR": lambda: sddmm(ones((2, 1)), ones((1, 3)), A()),
    "merge: at the root...merge(params, patterns)": lambda: merge(
        *jsparse.split(A().dynamic())[::-1]
    ),
}


class ErrorTest(base.TestCase):
    @parameterized.parameters(
        *((ValueError, message) for message in VALUE_ERRORS),
        *((TypeError, message) for message in TYPE_ERRORS),
    )
    def test_message(self, kind, message):
        with self.assertRaisesRegex(kind, ".*".join(map(re.escape, message.split("...")))):
            (VALUE_ERRORS | TYPE_ERRORS)[message]()

    @parameterized.product(name=("csr", "csc", "bsr"), wrong=("indices", "indptr"))
    def test_invalid_scipy_matrix_never_reaches_its_own_conversions(self, name, wrong):
        """They would write out of bounds."""
        matrix = SCIPY.asformat(name, copy=True)
        getattr(matrix, wrong)[1] = 10**8
        for convert in (CSR.from_scipy, lambda matrix: BSR.from_scipy(matrix, (2, 2))):
            with self.assertRaisesRegex(ValueError, f"from_scipy: {wrong}.*100000000"):
                convert(matrix)

    def test_scipy_triplets_changed_after_scipy_checked_them(self):
        matrix = SCIPY.tocoo(copy=True)
        matrix.row[1] = 10**8
        with self.assertRaisesRegex(ValueError, r"BSR.from_scipy: row\[1\] is 100000000"):
            BSR.from_scipy(matrix, (2, 2))
