"""`python -m jsparse`: says what is installed, and checks the native kernels on each device."""

import platform
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
import scipy

import jsparse
from jsparse._native.availability import local_devices, usable_library
from jsparse._native.libraries import DEFAULTS, LibraryError

_DTYPES = ("float32", "float64", "bfloat16", "float16")
# (block size, width): one of each kind of kernel.
_SIZES = ((1, 1), (1, 37), (16, 2), (16, 40))
_RESULTS = ("A @ x", "y @ A", "the gradient of A", "the gradient of x", "the gradient of y")


@jax.jit
def _products(A: Any, x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """Both operand orders and their gradients, which between them use both ops and layouts."""
    results, pullback = jax.vjp(lambda A, x, y: (A @ x, y @ A), A, x, y)
    return jax.tree.leaves((results, pullback((y.T, x.T))))


def _run(operands: Any, dtype: str, device: Any) -> list[jax.Array]:
    with jax.enable_x64(dtype == "float64"):
        cast = jax.tree.map(lambda leaf: np.asarray(leaf, jnp.dtype(dtype)), operands)
        return _products(*jax.device_put(cast, device))


def _mismatches(device: Any) -> Iterator[str]:
    random = np.random.default_rng(0)
    for block, width in _SIZES:
        mask = random.random((96 // block, 64 // block)) < 0.3
        pattern = jsparse.Pattern.from_mask(mask, (block, block))
        shapes = (pattern.capacity, block, block), (64, width), (width, 96)
        # Sums of these are exact in every dtype, so the results must be equal.
        values, x, y = (random.integers(-1, 2, shape) for shape in shapes)
        operands = jsparse.BSR(values, pattern), x, y
        with jsparse.backend("portable"):
            portable = _run(operands, "float32", device)
        for dtype in _DTYPES:
            native = _run(operands, dtype, device)
            for name, got, expected in zip(_RESULTS, native, portable, strict=True):
                if not np.array_equal(got, expected):
                    yield f"{name} differs in {dtype}, with blocks of {block} and width {width}"


def main() -> int:
    """Prints the report. Returns 1 if a present device's kernels are wrong or missing."""
    print(
        f"jsparse {jsparse.__version__} on Python {platform.python_version()}, {platform.machine()}"
    )
    print(
        f"jax {jax.__version__}, jaxlib {jaxlib.version.__version__}, numpy {np.__version__}, "
        f"scipy {scipy.__version__}"
    )
    failed = False
    for name in DEFAULTS:
        devices, library = local_devices(name), usable_library(name)
        if isinstance(library, LibraryError):
            print(f"{name}: no native kernels{'' if devices else ', and no device'}. {library}")
            failed |= bool(devices)
            continue
        print(f"{name}: native kernels ({library.name}){'' if devices else ', but no device'}")
        for device in devices:
            try:
                problems = list(_mismatches(device))
            except jax.errors.JaxRuntimeError as error:
                problems = [str(error)]
            print(f"  {device}: {'MISMATCH' if problems else 'native and portable agree'}")
            for problem in problems:
                print(f"    {problem}")
            failed |= bool(problems)
    covered = [device for name in DEFAULTS for device in local_devices(name)]
    for device in jax.local_devices():
        if device not in covered:
            print(f"{device}: portable lowering")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
