"""Runs expressions that the docs print, so that a test fails if either the code or a page errs."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import jsparse.nnx

from support import base

_PAGES = "".join(
    (base.ROOT / f"docs/{name}.md").read_text() for name in ("migrating", "optimizers")
)
_NAMES = {**vars(jsparse), "jax": jax, "jnp": jnp, "np": np, "math": math}


def follow(expression, **values):
    """The value of an expression that the migration tables have, letter for letter."""
    if f"`{expression}`" not in _PAGES:
        raise AssertionError(f"The docs do not have `{expression}`.")
    return eval(expression, _NAMES | values)


def dense(value):
    """Any library's sparse matrix, or anything else, as a NumPy array."""
    for method in ("to_dense", "toarray", "todense"):
        if hasattr(value, method):
            return np.asarray(getattr(value, method)())
    return np.asarray(value)


class TestCase(base.TestCase):
    def check(self, expression, expected, **values):
        """An expression on small arrays is cheaper to compile whole than op by op."""
        result = jax.jit(lambda: follow(expression, **values))()
        self.assert_close(dense(result), dense(expected), 1e-5)


def trained(optimizer, param, grads):
    state, step = optimizer.init(param), jax.jit(optimizer.step)
    for grad in grads:
        param, state = step(param, grad, state)
    return param
