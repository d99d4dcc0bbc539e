"""Bounds on each CUDA op's scratch memory, for symbolic shapes, which cannot be rehearsed.

Each op's function follows its calls of `device.take` in csrc/cuda, and rounds up. It is given the
abstract values of the handler's operands and results, and its attributes. JAX evaluates a symbolic
size in 32 bits, so the functions count packs of 16 bytes, and divide before they multiply.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jsparse._native.compat import ShapedArray
from jsparse._native.compat import unsimplified_min_dim as min_dim

_PACK_BYTES = 16
# A small product is cut finer, until it fills the card. This covers its partial sums and any gaps.
_SPARE_PACKS = (4 << 20) // _PACK_BYTES
# 16 GB of partial sums. A larger constant would overflow, however small the symbolic sizes were.
_MOST_PACKS = 1 << 30
# As in csrc/cuda.
_BLOCKS_TO_FILL, _TILE_LENGTH, _READS_TO_REPAY_COPY = 512, 128, 8
_SHORTEST_FULL_SPAN, _PACKS_PER_SPAN_AND_PANEL = 504, 128


def _packs(count: Any, element_bytes: int) -> Any:
    return count // (_PACK_BYTES // element_bytes) + 1


def _times(factors: Sequence[Any], most: Any) -> Any:
    """The lesser of `most` and the factors' product, which itself may not fit 32 bits."""
    product = 1
    for factor in factors:
        product = 0 if factor == 0 else min_dim(product, most // factor + 1) * factor
    return min_dim(product, most)


def _sum_bytes(aval: Any) -> int:
    return max(aval.dtype.itemsize, 4)


def _array_packs(shape: Sequence[Any], element_bytes: int) -> Any:
    """Up to `_MOST_PACKS`."""
    symbolic = list(filter(jax.export.is_symbolic_dim, shape))
    known = math.prod(size for size in shape if not jax.export.is_symbolic_dim(size))
    first, *rest = *symbolic, known
    return _times((_packs(first, element_bytes), *rest), _MOST_PACKS)


def _has_whole_packs(width: Any, dtype: Any) -> bool:
    """A symbolic size equals a number only if it always does."""
    return bool(width % (_PACK_BYTES // dtype.itemsize) == 0)


def _staged(dense: Any, features_last: bool, rows_read: tuple[Any, Any] | None = None) -> Any:
    """The copy of a dense operand. `rows_read` is the number of CSR products and their capacity."""
    *batch, features, width = dense.shape
    if features_last:
        features, width = width, features
    if not features_last and _has_whole_packs(width, dense.dtype):
        return 0
    rows = math.prod(batch) * features
    if not batch and width == 1:
        return 0
    # A stack of vectors is folded into one matrix, which has its features last.
    may_fold = batch and (jax.export.is_symbolic_dim(width) or width == 1)
    if rows_read and not (features_last or may_fold):  # rows that are seldom read are not staged
        products, capacity = rows_read
        rows = _times((products, capacity // _READS_TO_REPAY_COPY + 1), rows)
    return rows * _packs(width, dense.dtype.itemsize)


def _product(
    offsets: Any, values_shape: Sequence[Any], x: Any, y: Any, x_last: bool, y_last: bool
) -> Any:
    """`offsets` is the length of indptr, and the blocks of `values_shape` are not transposed."""
    *_, capacity, height, depth = values_shape
    products, width = math.prod(y.shape[:-2]), y.shape[-2 if y_last else -1]
    is_csr = (height, depth) == (1, 1)
    staged = _staged(x, x_last, (products, capacity) if is_csr and not y_last else None)
    staged += _staged(y, y_last)

    # A span has two partial sums for each column, and there are up to twice as many lanes.
    spans = height * ((capacity * depth + offsets) // _SHORTEST_FULL_SPAN + 1)
    per_span = 4 * (_packs(width, _sum_bytes(x)) + 1)
    # Products take turns rather than keep more sums than their operands have elements.
    budget = 0
    for shape in (values_shape, x.shape, y.shape):
        budget += min_dim(_array_packs(shape, _sum_bytes(x)), _MOST_PACKS - budget)
    sums = per_span * _times((products, spans), budget // per_span + 1)
    sums += spans * min_dim(per_span, _PACKS_PER_SPAN_AND_PANEL)  # one turn may exceed the budget
    if height % 8 == 0 and depth % 8 == 0 and x.dtype.itemsize <= 4:  # the pieces of long rows
        tiles = _packs(2 * _BLOCKS_TO_FILL * _TILE_LENGTH * min(height, _TILE_LENGTH), 4)
        sums = min_dim(budget, tiles) + 4 * products * spans
    return staged + sums + products * spans


def _spmm(
    operands: Sequence[Any], y: Any, *, x_features_last: bool, y_features_last: bool, **others: Any
) -> Any:
    indptr, _, _, values, x = operands[:5]
    *rest, height, depth = values.shape
    shape = (*rest, depth, height) if others["transpose"] else values.shape
    return _product(indptr.shape[-1], shape, x, y, x_features_last, y_features_last)


def _bag_sum(operands: Sequence[Any], pooled: Any) -> Any:
    _, ids, weights, table = operands
    offsets, values_shape = pooled.shape[-2] + 1, (*weights.shape[:-1], ids.shape[-1], 1, 1)
    even_offsets = math.prod(ids.shape[:-1]) * _packs(offsets, 4)
    return even_offsets + _product(offsets, values_shape, table, pooled, False, False)


def _sddmm(
    operands: Sequence[Any], values: Any, *, a_features_last: bool, b_features_last: bool, **_: Any
) -> Any:
    _indptr, indices, a, b = operands
    *batch, capacity, height, depth = values.shape
    rows_read = None
    if (height, depth) == (1, 1) and not a_features_last:
        # An axis that is summed has size 1 in the result.
        sizes = itertools.zip_longest(batch[::-1], a.shape[-3::-1], fillvalue=1)
        rows_read = math.prod(given if own == 1 else own for own, given in sizes), capacity
    staged = _staged(a, a_features_last) + _staged(b, b_features_last, rows_read)
    # A sum is split only until the card is full, and tiles keep a flag for every four results.
    parts = 2 * _packs(_BLOCKS_TO_FILL * _TILE_LENGTH * min(height, _TILE_LENGTH), 4)
    return staged + parts + math.prod(indices.shape[:-1]) * (capacity // 512 + 1)


def _folded_spans(indices: Any, result: Any) -> Any:
    """How many partial results segmented_reduce.h keeps."""
    spans = math.prod(result.shape[:-2]) * (indices.shape[-1] // 64) * result.shape[-1]
    return min_dim(spans, result.size + indices.shape[-1])


def _row_max(operands: Sequence[Any], y: Any, _argmax_slots: Any) -> Any:
    return _folded_spans(operands[1], y) * _sum_bytes(y) // 4


def _argmax_scatter_add(operands: Sequence[Any], out: Any, *, dense: bool) -> Any:
    return _packs(_folded_spans(operands[1], out), _sum_bytes(out)) if dense else 0


def _update_rows(operands: Sequence[Any], *_: Any) -> Any:
    sources, _weights, values = operands[7:10]
    return sources.size // 31 * _packs(values.shape[-1], values.dtype.itemsize)


def _padded_rows(*arrays: Any) -> Any:
    """The copies of those whose rows are not whole packs."""
    return sum(
        math.prod(x.shape[:-1]) * _packs(x.shape[-1], x.dtype.itemsize)
        for x in arrays
        if not _has_whole_packs(x.shape[-1], x.dtype)
    )


def _attention(operands: Sequence[Any], *_: Any, **__: Any) -> Any:
    return _padded_rows(*operands[-3:])


def _attention_gradient(operands: Sequence[Any], *_: Any, **__: Any) -> Any:
    *qkv_and_out, log_sum, dout = operands[-6:]
    return _padded_rows(*qkv_and_out, dout) + log_sum.size


def _attention_v2(operands: Sequence[Any], *_: Any, **__: Any) -> Any:
    # Rows are split only until the card is full: under twice its warps, with 16 queries each.
    parts = 2 * 4 * _BLOCKS_TO_FILL * 16 * _packs(128 + 4, 4)
    return _padded_rows(*operands[2:5]) + parts


def _attention_gradient_v2(operands: Sequence[Any], *_: Any, **__: Any) -> Any:
    *qkv_and_out, log_sum, dout = operands[2:8]
    return _padded_rows(*qkv_and_out, dout) + log_sum.size


def _ragged(operands: Sequence[Any], *_: Any, **__: Any) -> Any:
    return _padded_rows(*operands[1:])


def _clean_offsets(operands: Sequence[Any], clean: Any, **_: Any) -> Any:
    return _packs(clean.size // 512, 4)


_BOUNDS: dict[str, Callable[..., Any]] = {
    "attention": _attention,
    "attention_gradient": _attention_gradient,
    "attention_gradient_v2": _attention_gradient_v2,
    "attention_v2": _attention_v2,
    "bag_sum": _bag_sum,
    "clean_offsets": _clean_offsets,
    "argmax_scatter_add": _argmax_scatter_add,
    "ragged_dot": _ragged,
    "ragged_outer": _ragged,
    "row_max": _row_max,
    "sddmm": _sddmm,
    "spgemm": lambda *_, **__: 0,
    "spmm": _spmm,
    "update_rows": _update_rows,
}


def of_size(*shape: Any) -> Any:
    """The abstract value of scratch."""
    return ShapedArray(shape, np.dtype("uint8"))


def upper_bound(
    op: str, operands: Sequence[Any], results: Sequence[Any], attributes: Mapping[str, Any]
) -> Any:
    """Scratch that is enough for this call, whatever its symbolic sizes turn out to be."""
    return of_size(_BOUNDS[op](operands, *results, **attributes) + _SPARE_PACKS, _PACK_BYTES)
