"""`hash_ids`, against SplitMix64 in Python's integers."""

import jax
import numpy as np
import scipy.stats
from absl.testing import parameterized

import jsparse

from support import base


def split_mix(z):
    z = (z + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


class HashIdsTest(base.TestCase):
    def test_is_the_published_generator(self):
        """Trained tables depend on it. These are SplitMix64's first outputs from the seed 0."""
        outputs, rows = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4], 2**31 - 2
        self.assert_equal(
            jsparse.hash_ids([0, 0x9E3779B97F4A7C15], rows), [z % rows for z in outputs]
        )

    @parameterized.parameters("int8", "uint16", "int32", "uint32", "int64", "uint64")
    def test_depends_on_the_number_and_not_its_dtype(self, dtype):
        limits = np.iinfo(dtype)
        ids = np.random.default_rng(0).integers(limits.min, limits.max, (5, 7), dtype)
        expected = [-1 if one == -1 else split_mix(one) % 1000 for one in ids.ravel().tolist()]
        for spelling in ids, ids.tolist():
            rows = jsparse.hash_ids(spelling, 1000)
            self.assertEqual(rows.dtype, np.int32)
            self.assert_equal(rows, np.reshape(expected, ids.shape))

    def test_padding_stays_and_high_bits_count(self):
        self.assert_equal(jsparse.hash_ids([[-1], [2**64 - 1]], 7), [[-1], [-1]])
        self.assertEqual(jsparse.hash_ids(np.zeros((0, 2), int), 7).shape, (0, 2))
        counts = np.bincount(jsparse.hash_ids(np.arange(64_000) << 40, 64))
        self.assertGreater(scipy.stats.chisquare(counts).pvalue, 1e-3)

    def test_ids_that_jit_has_truncated_are_refused(self):
        with self.assertRaisesRegex(TypeError, "on the host"):
            jax.jit(lambda ids: jsparse.hash_ids(ids, 5))(np.array([2**40]))
        self.assertRaisesRegex(ValueError, "fit 64 bits", jsparse.hash_ids, [2**64], 5)
