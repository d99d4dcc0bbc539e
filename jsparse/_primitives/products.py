"""Declares the two product primitives, whose rules are written in terms of each other.

With S the sparse matrix of `values`, and dense operands seen as [features, width]:

    spmm(S, x)   = S x  (or S^T x)       d/dS: sddmm(dy, x)     d/dx: spmm(S^T, dy)
    sddmm(a, b)  = a b^T on the pattern  d/da: spmm(dS, b)      d/db: spmm(dS^T, a)

A dense operand whose `features_last` flag is set is stored [width, features] instead. That is how
`x @ S` and every gradient get by without moving data.

Values are [capacity, block rows, block columns]. They may be float32 beside half-precision dense
operands: spmm then rounds them first, and their gradient is not rounded.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jsparse._native.backends import NATIVE_DTYPES, Backend
from jsparse._primitives.axes import Axis, axes_of, new_primitive, vary_together
from jsparse._primitives.index import INDEX_ARITY, Index
from jsparse._primitives.row_marks import HostOffsets, host_offsets_of
from jsparse._primitives.stencil import StencilRuns

# How a product knows which slots of a gated matrix to skip: `index.close` has hidden them, or
# their values are zero.
Gating = Literal["index", "values"] | None

spmm_p = new_primitive("spmm")
sddmm_p = new_primitive("sddmm")

# Values of JAX's `default_matmul_precision`. The others need more bits than tf32 has.
_TF32 = ("high", "tensorfloat32", "TF32_TF32_F32")
_LESS_THAN_TF32 = (
    *("default", "bfloat16", "F16_F16_F16", "F16_F16_F32", "BF16_BF16_BF16", "BF16_BF16_F32"),
    *(f"ANY_F8_ANY_F8_{sums}{fast}" for sums in ("F32", "ANY") for fast in ("", "_FAST_ACCUM")),
)


def bind_spmm(
    index: Index,
    values: jax.Array,
    x: jax.Array,
    *,
    transpose: bool,
    x_features_last: bool,
    y_features_last: bool,
    precision: jax.lax.Precision,
    backend: Backend,
    stencil_runs: StencilRuns | None = None,
    gated: Gating = None,
    host_offsets: HostOffsets | None = None,
) -> jax.Array:
    """y = S x, or S^T x with `transpose`. It has the dtype of x.

    `stencil_runs` and `host_offsets` must be those of this very index. They change only the speed.

    With `gated`, some slots whose values are zero are skipped. They still count as entries: only
    their tangents, which need not be zero, cost anything. The search for zeros is left to the
    lowering, since `values` may be a tangent, in which the program must stay linear.
    """
    return spmm_p.bind(
        *vary_together(*index, values, x),
        transpose=transpose,
        x_features_last=x_features_last,
        y_features_last=y_features_last,
        precision=precision,
        backend=backend,
        stencil_runs=stencil_runs,
        gated=gated,
        host_offsets=host_offsets or host_offsets_of(index),
    )


def bind_sddmm(
    index: Index,
    a: jax.Array,
    b: jax.Array,
    *,
    block_shape: tuple[int, int],
    a_features_last: bool,
    b_features_last: bool,
    summed: tuple[int, ...] = (),
    dtype: Any,
    precision: jax.lax.Precision,
    backend: Backend,
    host_offsets: HostOffsets | None = None,
) -> jax.Array:
    """The values of a b^T on the pattern, with zeros for padding.

    `summed` lists batch axes to add up and leave with size 1, counting the last batch axis as -1.
    Both dense operands must have them, and the pattern must not.
    """
    return sddmm_p.bind(
        *vary_together(*index, a, b),
        block_shape=block_shape,
        a_features_last=a_features_last,
        b_features_last=b_features_last,
        summed=summed,
        dtype=jnp.dtype(dtype),
        precision=precision,
        backend=backend,
        host_offsets=host_offsets or host_offsets_of(index),
    )


def split_operands(operands: Sequence[Any]) -> tuple[Index, Any, Any]:
    first, second = operands[INDEX_ARITY:]
    return Index(*operands[:INDEX_ARITY]), first, second


def features_and_width(aval: Any, features_last: bool) -> tuple[Axis, Axis]:
    outer, inner = axes_of(aval)[-2:]
    return (inner, outer) if features_last else (outer, inner)


def dense_axes(features_last: bool) -> str:
    """A dense operand in an `Axes`: its width can be cut, and its features cannot."""
    return "w." if features_last else ".w"


def check_dtypes(op: str, index: Index, values: Any, dense: Any) -> None:
    if any(array.dtype != jnp.int32 for array in index):
        raise TypeError(
            f"{op}: a pattern's arrays must be int32, got {[str(a.dtype) for a in index]}. Was it "
            "passed through an optimizer or a cast? Take it out first, with jsparse.split."
        )
    if values not in (dense, accumulator_dtype(dense)):
        raise TypeError(f"{op}: values of {values} do not go with dense operands of {dense}.")


def accumulator_dtype(dtype: Any) -> Any:
    """The dtype in which sums of `dtype` are formed."""
    if dtype == jnp.bool_:
        return jnp.dtype("int32")
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32:
        return jnp.dtype("float32")
    return jnp.dtype(dtype)


def has_native_dtype(*avals: Any) -> bool:
    return avals[-1].dtype in NATIVE_DTYPES


def default_precision() -> jax.lax.Precision:
    """Full precision, unless JAX's `default_matmul_precision` setting asks for tf32 or less."""
    setting = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if setting in _LESS_THAN_TF32:
        return jax.lax.Precision.DEFAULT
    return jax.lax.Precision.HIGH if setting in _TF32 else jax.lax.Precision.HIGHEST


def allows_tf32(precision: jax.lax.Precision) -> bool:
    return precision != jax.lax.Precision.HIGHEST


def align_index(
    operands: Sequence[Any], mapped: Sequence[int | None]
) -> tuple[list[Any], list[int | None]]:
    """Under `vmap`, maps all of the index arrays if it maps any: they share their batch axes."""
    arrays, axes = list(operands), list(mapped)
    some = next((i for i in range(INDEX_ARITY) if axes[i] is not None), None)
    if some is not None:
        size = arrays[some].shape[axes[some]]
        for i in range(INDEX_ARITY):
            if axes[i] is None:
                arrays[i], axes[i] = jax.lax.broadcast(arrays[i], (size,)), 0
    return arrays, axes
