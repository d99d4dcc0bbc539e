"""The tests' base class, and access to other processes and to real data."""

import contextlib
import os
import subprocess
import sys
import unittest
from pathlib import Path

import jax
import numpy as np
from absl.testing import parameterized

ROOT = Path(__file__).parents[2]


class TestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        # Users turn this on, so the library must not rely on rank promotion.
        self.enterContext(jax.numpy_rank_promotion("raise"))

    def assert_close(self, actual, expected, tolerance=2e-6):
        """Pytrees with equal shapes, whose errors are within `tolerance` of the largest element."""
        pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
        for position, (got, want) in enumerate(pairs):
            got, want = _widen(got), _widen(want)
            self.assertEqual(got.shape, want.shape, f"leaf {position}")
            bound = tolerance * np.abs(want).max(initial=0)
            np.testing.assert_allclose(got, want, 0, bound, False, f"leaf {position}")

    def assert_equal(self, actual, expected):
        """Equal shapes and values."""
        self.assert_close(np.asarray(actual), np.asarray(expected), tolerance=0)


def _widen(array):
    return np.asarray(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64)


@contextlib.contextmanager
def all_optimizations():
    """Compiles as a user's process does, whatever conftest.py has turned off."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def run_python(*arguments, **environment):
    """Runs Python in the repository's root, with `support` on its path."""
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def data_file(name):
    """A file of real data. Skips the test if JSPARSE_DATA is not set."""
    if not (folder := os.environ.get("JSPARSE_DATA")):
        raise unittest.SkipTest("set JSPARSE_DATA to a folder of real data")
    return Path(folder, name)
