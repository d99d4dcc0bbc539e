"""Settings for all tests. This file also puts tests/ on the path, for `support`.

`pytest` and `make test-all` run every test. `make test` leaves out the slow ones, which are:

- those marked `@pytest.mark.slow`, because they start processes or take seconds;
- all but a sample of the cases of a parameterized test marked `@pytest.mark.sweep`;
- the cases of `backends.on_each` on slower instruction sets, and most on the portable lowering.

On a parameterized test, a mark goes below the decorator that gives the parameters.
"""

import collections
import math
import os

import jax
import pytest

# Tests run in several processes, which must share a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Host devices for the sharding tests. XLA's thread pool gets at least as many threads.
jax.config.update("jax_num_cpu_devices", 4)
# Compiling is most of a test's time. This skips LLVM's passes over XLA's own loops, and changes
# neither our kernels nor the program's graph. The examples and `.ci/installs` keep them.
if "JAX_DISABLE_MOST_OPTIMIZATIONS" not in os.environ:
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Marks as slow the cases of each sweep that are not in its sample, counting by name."""
    counts = collections.Counter()
    for item in items:
        if sweeps := [mark.kwargs for mark in item.iter_markers("sweep")]:
            stride = max(sweep.get("stride", math.inf) for sweep in sweeps)
            # The cases of a parameterized test all wrap the same function.
            test = item.parent, getattr(item.function, "__wrapped__", item.function)
            if counts[test] % stride and counts[test] >= sweeps[0].get("first", 1):
                item.add_marker(pytest.mark.slow)
            counts[test] += 1
