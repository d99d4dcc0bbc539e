"""The rules of spmm: a sparse matrix times a dense one."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jsparse._common.dtypes import accumulator_dtype, allows_tf32
from jsparse._native import compat
from jsparse._native.backends import Kernel
from jsparse._native.compat import LoweringContext, Zero, is_undefined_primal
from jsparse._primitives import batching, chunks, dims
from jsparse._primitives.index import INDEX_ARITY, close, coordinates, reopen
from jsparse._primitives.operands import check_dtypes, split_operands
from jsparse._primitives.primitive import kernel_or_portable
from jsparse._primitives.products import open_slots
from jsparse._primitives.products.bind import (
    Gating,
    bind_sddmm,
    bind_spmm,
    dense_labels,
    features_and_width,
    spmm_p,
)
from jsparse._primitives.products.complex_products import (
    has_product_dtype,
    lower_spmm,
    real_or_complex,
)
from jsparse._primitives.products.row_marks import emit_with_marks
from jsparse._primitives.products.static_index import StaticInfo
from jsparse._primitives.products.stencil import StencilRuns
from jsparse._sharding.shards import ShardingRule

_CORE_RANKS = (1,) * INDEX_ARITY + (3, 2)


def _abstract_eval(
    *avals: Any, transpose: bool, x_features_last: bool, y_features_last: bool, **_: Any
) -> Any:
    index, values, x = split_operands(avals)
    check_dtypes("spmm", index, values.dtype, x.dtype)
    capacity, block_rows, block_cols = values.shape[-3:]
    shape = (index.rows * block_rows, index.columns * block_cols)
    y_features, x_features = reversed(shape) if transpose else shape
    features, width = features_and_width(x, x_features_last)
    if capacity != index.capacity or features.size != x_features:
        raise ValueError(
            f"spmm: values {values.shape} and a dense operand {x.shape} do not fit a matrix of "
            f"shape {shape} and capacity {index.capacity}."
        )
    core = [width, dims.Dim(y_features)] if y_features_last else [dims.Dim(y_features), width]
    return dims.result_aval(avals, dims.broadcast_batch("spmm", avals, _CORE_RANKS) + core, x.dtype)


def _jvp_values(dvalues: jax.Array, *operands: Any, gated: Gating, **params: Any) -> jax.Array:
    index, _, x = split_operands(operands)
    return bind_spmm(reopen(index) if gated == "index" else index, dvalues, x, **params)


def _jvp_dense(dx: jax.Array, *operands: Any, **params: Any) -> jax.Array:
    index, values, _ = split_operands(operands)
    return bind_spmm(index, values, dx, **params)


def _transpose(
    dy: Any,
    *operands: Any,
    transpose: bool,
    x_features_last: bool,
    y_features_last: bool,
    stencil_runs: StencilRuns | None,
    gated: Gating,
    **params: Any,
) -> list[Any]:
    index, values, x = split_operands(operands)
    dvalues = dx = None
    if isinstance(dy, Zero):
        pass
    elif is_undefined_primal(x):
        dx = bind_spmm(
            index,
            values,
            dy,
            transpose=not transpose,
            x_features_last=y_features_last,
            y_features_last=x_features_last,
            stencil_runs=stencil_runs,
            gated=gated,
            **params,
        )
        dx = dims.as_cotangent(dx, x.aval)
    else:
        sides = [(dy, y_features_last), (x, x_features_last)]
        (a, a_features_last), (b, b_features_last) = reversed(sides) if transpose else sides
        # The kernel sums over the axes that share one matrix, so no stack of gradients is built.
        matrix_batch = jnp.broadcast_shapes(values.aval.shape[:-3], index.indptr.shape[:-1])
        dvalues = bind_sddmm(
            reopen(index) if gated == "index" else index,
            a,
            b,
            block_shape=values.aval.shape[-2:],
            a_features_last=a_features_last,
            b_features_last=b_features_last,
            summed=dims.shared_axes(matrix_batch, dy.shape[:-2]),
            dtype=values.aval.dtype,
            **params,
        )
        dvalues = dims.as_cotangent(dvalues, values.aval)
    return [None] * INDEX_ARITY + [dvalues, dx]


def _batch(operands: Any, mapped: Any, **params: Any) -> tuple[jax.Array, int]:
    operands, mapped = batching.map_together(operands, mapped, INDEX_ARITY)
    operands = batching.lead_with_mapped_axis(operands, mapped, _CORE_RANKS)
    return bind_spmm(*split_operands(operands), **params), 0


def _sharding(*_: Any, x_features_last: bool, y_features_last: bool, **__: Any) -> ShardingRule:
    x, y = map(dense_labels, (x_features_last, y_features_last))
    return ShardingRule([*"." * INDEX_ARITY, "...", x], [y])


def _portable_single(
    *operands: jax.Array,
    transpose: bool,
    x_features_last: bool,
    y_features_last: bool,
    precision: jax.lax.Precision,
    gated: Gating,
) -> jax.Array:
    index, values, x = split_operands(operands)
    if gated == "values":
        index = close(index, open_slots.is_zero(values))
    rows, cols = coordinates(index)
    y_blocks = index.rows
    if transpose:
        rows, cols, values, y_blocks = cols, rows, values.mT, index.columns
    _, block_rows, block_cols = values.shape
    dtype, wide = x.dtype, accumulator_dtype(x.dtype)
    x = chunks.as_blocks(x, block_cols, x_features_last)
    width = x.shape[-1]

    def terms_of(rows: jax.Array, cols: jax.Array, blocks: jax.Array) -> Any:
        blocks, gathered = (
            blocks.astype(dtype).astype(wide),
            chunks.take_blocks(x, cols).astype(wide),
        )
        if block_cols == 1:
            return (rows,), blocks * gathered
        return (rows,), jnp.matmul(blocks, gathered, precision=precision)

    def add_chunk(y: jax.Array, *chunk: jax.Array) -> Any:
        rows, terms = terms_of(*chunk)
        return y.at[rows].add(terms, mode="drop", wrap_negative_indices=False), None

    size = chunks.chunk_size(y_blocks * block_rows + x.shape[0] * block_cols, values.shape[1:])
    y = jnp.zeros((y_blocks, block_rows, width), wide)
    y, _ = chunks.scan_chunks(add_chunk, y, (rows, cols, values), size)
    indptr, *_ = index.walked(transpose)
    y = chunks.redo_long_rows(y, indptr, index.capacity, terms_of, (rows, cols, values), size)
    y = y.reshape(y_blocks * block_rows, width).astype(dtype)
    return y.T if y_features_last else y


def _portable(
    *operands: jax.Array,
    stencil_runs: StencilRuns | None,
    static_info: StaticInfo | None,
    **params: Any,
) -> jax.Array:
    return batching.map_batch_axes(
        functools.partial(_portable_single, **params), operands, _CORE_RANKS
    )


def _native(
    kernel: Kernel,
    ctx: LoweringContext,
    *operands: Any,
    transpose: bool,
    precision: jax.lax.Precision,
    stencil_runs: StencilRuns | None,
    gated: Gating,
    static_info: StaticInfo | None,
    **layouts: Any,
) -> Any:
    index, values, x = split_operands(operands)
    index_avals, values_aval, x_aval = split_operands(ctx.avals_in)
    if values_aval.dtype != x_aval.dtype:
        rounded = values_aval.update(dtype=x_aval.dtype)
        step = compat.retyped(ctx, [values_aval], [rounded])
        (values,) = compat.lower(step, lambda wide: wide.astype(x_aval.dtype), values)
        values_aval = rounded
    matrix = [*index.walked(transpose), values]
    matrix_avals = [*index_avals.walked(transpose), values_aval]
    attributes = {"transpose": transpose, "allow_tf32": allows_tf32(precision), **layouts}
    if gated == "values":
        matrix, matrix_avals = open_slots.lower_closing(ctx, matrix, matrix_avals, transpose)
    if kernel.library.has_cuda_kernels:
        indptr = None
        if gated:  # these kernels would multiply the closed slots' zeros
            matrix, matrix_avals = open_slots.lower_compaction(ctx, matrix, matrix_avals, transpose)
        elif static_info:
            indptr = static_info.column_indptr if transpose else static_info.indptr
        return emit_with_marks(
            kernel, ctx, [*matrix, x], [*matrix_avals, x_aval], indptr, **attributes
        )
    hints, hint_avals = [], []
    if stencil_runs and not transpose:
        hints = [*map(compat.ir_constant, stencil_runs.arrays)]
        hint_avals = [*map(jax.typeof, stencil_runs.arrays)]
    if not gated and values_aval.shape[-2:] == (1, 1):
        # A static pattern's arrays are constants, which take time to compile.
        if transpose and (not static_info or _is_narrow(x_aval, index_avals.rows)):
            hints = [index.indptr, index.indices]
            hint_avals = [index_avals.indptr, index_avals.indices]
        if static_info:
            kernel, attributes["pattern_digest"] = kernel.variant("planned"), static_info.digest
        elif transpose:
            kernel = kernel.variant("transposed")
    operands_avals = [*matrix_avals, x_aval, *hint_avals]
    return kernel.emit(ctx, [*matrix, x, *hints], operands_avals, **attributes)


def _is_narrow(x_aval: Any, features: int) -> bool:
    """Whether `x` may have so few columns that the CPU walks the pattern as it is stored."""
    return not isinstance(x_aval.size, int) or x_aval.size <= 16 * features


spmm_p.define(
    abstract_eval=_abstract_eval,
    jvp=[*[None] * INDEX_ARITY, _jvp_values, _jvp_dense],
    transpose=_transpose,
    batch=_batch,
    sharding=_sharding,
    lowerings=kernel_or_portable(
        "spmm", _portable, real_or_complex(_native, lower_spmm), has_product_dtype
    ),
)
