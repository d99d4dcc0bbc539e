"""Settings for all tests. This file also puts tests/ on the path, for `support`."""

import os

import jax

# Tests run in several processes, which must share a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Host devices for the sharding tests. XLA's thread pool gets at least as many threads.
jax.config.update("jax_num_cpu_devices", 4)
# Compiling is most of a test's time. This skips LLVM's passes over XLA's own loops, and changes
# neither our kernels nor the program's graph. The examples and `.ci/installs` keep them.
if "JAX_DISABLE_MOST_OPTIMIZATIONS" not in os.environ:
    jax.config.update("jax_disable_most_optimizations", True)
