"""Following an error's suggested fix gives what the failed call meant."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jsparse
from jsparse import BSR, CSR, TTEmbedding

from support import base
from support.matrices import Sample, normal

PERMUTATION = np.eye(4, dtype=np.float32)[[2, 0, 3, 1]]


class AdviceTest(base.TestCase):
    def message(self, function, *arguments):
        with self.assertRaises((TypeError, ValueError)) as caught:
            function(*arguments)
        return str(caught.exception)

    def follow(self, message, **names):
        (code,) = re.findall("`(.*?)`", message)
        return eval(code, {"jnp": jnp, "jsparse": jsparse, **names})

    def test_reduction_of_blocks(self):
        A = BSR.from_dense(PERMUTATION, (2, 2)).astype(jnp.bfloat16)
        fixed = self.follow(self.message(lambda: jsparse.spmm(A, A.to_dense(), reduce="max")), A=A)
        self.assertEqual((type(fixed), fixed.dtype), (CSR, A.dtype))
        self.assert_equal(fixed.to_dense(), PERMUTATION)

    def test_table_that_is_not_finite(self):
        table = np.ones((8, 4), np.float32)
        table[0, :2] = np.inf, np.nan
        fixed = self.follow(self.message(TTEmbedding.from_dense, table, 8), table=table)
        self.assert_close(TTEmbedding.from_dense(fixed, 8).to_dense(), np.isfinite(table), 1e-5)

    @parameterized.parameters((np.complex64, False), (np.int32, True))
    def test_only_real_numbers_are_told_to_be_cast(self, dtype, is_told):
        x, A = np.ones((4, 1, 4), dtype), CSR.from_dense(PERMUTATION).astype(dtype)
        for call in (
            lambda: TTEmbedding.from_dense(x[:, 0], 2),
            lambda: jsparse.softmax(A),
            lambda: jsparse.attention(x, x, x, A.pattern),
        ):
            self.assertEqual("astype" in self.message(call), is_told)

    def test_mask_is_not_told_to_become_ids(self):
        message = self.message(jsparse.embedding_bag, PERMUTATION, np.array([True, False]))
        self.assertEndsWith(message, "For the positions of a mask, use nonzero.")

    def test_cores_are_not_told_to_take_row_factors(self):
        self.assertNotIn("row_factors=", self.message(TTEmbedding, [np.ones((2, 1, 1, 1))] * 2, 5))

    def test_tangent_of_a_dynamic_matrix(self):
        sample, x = Sample(dynamic=True), normal(5, 2)

        def derivative(rule):
            product = jax.custom_jvp(lambda A: A @ x)
            product.defjvp(lambda primals, tangents: (primals[0] @ x, rule(*primals, *tangents)))
            return jax.jvp(lambda v: product(sample.sparse(v)), [sample.values], [sample.values])[1]

        message = self.message(derivative, lambda A, dA: dA @ x)
        self.assertIn("Use A.with_values(dA.values) in place of dA", message)
        self.assert_close(
            derivative(lambda A, dA: A.with_values(dA.values) @ x), sample.dense() @ x
        )
