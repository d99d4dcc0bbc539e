"""Problems for the CPU's planned products, and a way to see which plans a product has made.

The cost model in csrc/cpu/plans/method.h picks the kernels. If a change to it leaves a problem on
another kernel than its test is meant for, that test fails: give it a problem that gets there.
"""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import uuid
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._formats.pattern import StaticPattern
from jsparse._native import libraries
from jsparse._native.backends import current_backend
from jsparse._primitives.products.bind import bind_sddmm, bind_spmm
from jsparse._primitives.products.static_index import StaticInfo
from jsparse._primitives.sorting.column_order import with_column_order

OPS = ("spmm", "spmm^T", "sddmm")


class Counts(NamedTuple):
    held: int  # static patterns
    bitmasks: int
    tilings: int
    column_runs: int


def library():
    own = current_backend()
    return libraries.DEFAULTS["cpu"] if isinstance(own, str) else own


def counts():
    array = (ctypes.c_int64 * len(Counts._fields))()
    library().handle.jsparse_count_plans(array)
    return Counts(*array)


@contextlib.contextmanager
def counting():
    """Gives a dictionary, which afterwards holds how many plans of each kind were made, if any."""
    made, before = {}, counts()
    yield made
    for kernel, old, new in zip(("masked", "tiled", "runs"), before[1:], counts()[1:], strict=True):
        if new > old:
            made[kernel] = new - old


METHODS = ("indexed", "tiled", "masked", "masked_narrow", "runs", "scattered")


@contextlib.contextmanager
def methods_taken():
    """Gives a set, which afterwards holds the methods of the spmm calls that had a choice."""

    def count():
        array = (ctypes.c_int64 * len(METHODS))()
        library().handle.jsparse_count_methods(array)
        return list(array)

    taken, before = set(), count()
    yield taken
    taken |= {name for name, old, new in zip(METHODS, before, count(), strict=True) if new > old}


class Product(NamedTuple):
    """An op, and whether each of its dense arrays is stored with its features last."""

    op: str
    first_last: bool
    second_last: bool


def products(ops=OPS, layouts=((False, False), (False, True), (True, False), (True, True))):
    return [Product(op, *layout) for op, layout in itertools.product(ops, layouts)]


@dataclasses.dataclass(frozen=True)
class Problem:
    """A matrix and two dense operands. The second row and column are empty, in all but tiny ones.

    Attributes:
      kernel: "masked" gives sorted and distinct columns. "tiled" gives unsorted and repeated ones,
        with padding among them, for which there is no bitmask. "runs" gives sorted and
        distinct columns, in aligned runs of `run_length`.
      density: entries for each element, which may exceed 1 if they repeat.
      padding: slots after the last row. The values of all padding are NaN.
    """

    kernel: str
    shape: tuple[int, int]
    width: int
    dtype: str = "float32"
    density: float = 0.95
    padding: int = 0
    run_length: int = 1
    seed: int = 0

    def _rng(self, purpose):
        return np.random.default_rng(zlib.crc32(f"{self} {purpose}".encode()))

    @functools.cached_property
    def coordinates(self):
        """Rows and columns, without the padding after the last row."""
        rng = self._rng("pattern")
        if self.kernel != "tiled":
            chosen = rng.random(self.shape) < self.density
            rows, cols = np.nonzero(chosen[:, np.arange(self.shape[1]) // self.run_length])
        else:
            size = int(self.density * np.prod(self.shape))
            rows, cols = np.sort(rng.integers(self.shape[0], size=size)), np.zeros(size, int)
            cols[:] = np.where(rng.random(size) < 0.01, -1, rng.integers(self.shape[1], size=size))
        kept = ((rows != 1) | (self.shape[0] < 8)) & ((cols != 1) | (self.shape[1] < 8))
        return rows[kept], cols[kept]

    @functools.cached_property
    def index(self):
        rows, cols = self.coordinates
        indptr = np.searchsorted(rows, np.arange(self.shape[0] + 1)).astype(np.int32)
        indices = np.pad(cols, (0, self.padding), constant_values=-1).astype(np.int32)
        return with_column_order(indptr, indices, self.shape[1])

    def pattern(self):
        """As `Pattern.static` makes of one that was traced, which may have padding in its rows."""
        return StaticPattern(self.index.indptr, self.index.indices, self.shape, (1, 1))

    def arrays(self):
        """The values, and the operands [rows, width] and [columns, width]."""
        rng = self._rng("arrays")
        values = np.where(self.index.indices < 0, np.nan, rng.standard_normal(self.index.capacity))
        dense = [rng.standard_normal((size, self.width)) for size in self.shape]
        return [array.astype(jnp.dtype(self.dtype)) for array in (values, *dense)]

    def exact(self, values, by_row, by_col):
        """Each op's result in float64. The arrays must be finite, apart from the padding."""
        rows, cols = self.coordinates
        live = np.flatnonzero(cols >= 0)
        values, by_row, by_col = (np.asarray(a, np.float64) for a in (values, by_row, by_col))
        places = rows[live] * self.shape[1] + cols[live]
        matrix = np.bincount(places, values[live], np.prod(self.shape)).reshape(self.shape)
        sampled = np.zeros(len(values))
        sampled[live] = (by_row @ by_col.T).ravel()[places]
        return {"spmm": matrix @ by_col, "spmm^T": matrix.T @ by_row, "sddmm": sampled}

    def mistakes(self, results, arrays):
        """A line for each result that is not a float32 (or float64) sum, rounded once."""
        exact, magnitude = self.exact(*arrays), self.exact(*map(np.abs, arrays))
        wide = np.finfo("float64" if self.dtype == "float64" else "float32")
        for product, result in results.items():
            want, size, own = exact[product.op], magnitude[product.op], jnp.finfo(result.dtype)
            rounding = np.maximum(float(own.eps) / 2 * np.abs(want), float(own.smallest_subnormal))
            bound = np.where(size > 0, rounding + 8 * float(wide.eps) * size, 0)
            if (wrong := np.argwhere(~(np.abs(result.astype(np.float64) - want) <= bound))).size:
                at = tuple(wrong[0].tolist())
                yield f"{self}: {product} gives {result[at]} at {at}, not {want[at]}"


def program(chosen, static, digest=None):
    """A function of an index and a problem's arrays, which returns each product's result.

    Results have their features first. With `static`, each product has a digest of its own unless
    one is given, so that each makes its own plan, from the index of the first call.
    """

    def one(product, index, values, by_row, by_col):
        op, first, second = product
        info = StaticInfo(digest or uuid.uuid4().hex, None, None) if static else None
        common = {"precision": jax.lax.Precision.HIGHEST, "static_info": info}
        if op == "sddmm":
            a, b = by_row[first], by_col[second]
            # Half-precision operands can also give an unrounded result.
            dtype = jnp.promote_types(a.dtype, "float32") if first else a.dtype
            layouts = {"a_features_last": first, "b_features_last": second}
            return bind_sddmm(index, a, b, block_shape=(1, 1), dtype=dtype, **layouts, **common)
        x = (by_col if op == "spmm" else by_row)[first]
        layouts = {"x_features_last": first, "y_features_last": second}
        return bind_spmm(index, values, x, transpose=op == "spmm^T", **layouts, **common)

    compiled = jax.jit(lambda *operands: [one(product, *operands) for product in chosen])

    def run(index, values, *dense):
        with jax.enable_x64():
            both = [(array, np.ascontiguousarray(array.T)) for array in dense]
            results = jax.device_get(compiled(index, values.reshape(-1, 1, 1), *both))
        return {
            own: result.ravel() if own.op == "sddmm" else result.T if own.second_last else result
            for own, result in zip(chosen, results, strict=True)
        }

    return run


# Every instruction set plans these, in every layout, even for a dynamic pattern.
MASKED = Problem("masked", (125, 127), 400)
TILED = Problem("tiled", (37, 40), 1100, density=6)


def step(A, x):
    """Takes A @ x, and the two products of its gradient."""
    y, pull_back = jax.vjp(lambda values, x: A.with_values(values) @ x, A.values, x)
    return y, *pull_back(y)
