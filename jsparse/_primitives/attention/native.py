"""Emits the calls of attention's kernels, whose handlers are in csrc/ffi/attention.cc."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jsparse._common.dtypes import allows_tf32
from jsparse._native import compat
from jsparse._native.backends import Kernel
from jsparse._native.compat import LoweringContext
from jsparse._primitives.attention.operands import (
    INDEX,
    SAVED,
    Operands,
    Settings,
    result_aval,
    saved_names,
)

# The order in which each version of the targets takes the operands that a call has.
_FIRST_VERSION = (*INDEX[:4], "key_lengths", "q", "k", "v", *SAVED[:2], "dout")
_SECOND_VERSION = (
    *("key_lengths", "limits", "q", "k", "v", *SAVED[:2], "dout", *INDEX[:2]),
    *("query_segments", "key_segments", "mask", "bias", "slopes", "seeds", *INDEX[2:]),
    "remainders",
)
# The handler's `AttentionOption`, from the lowest bit up.
_OPTIONS = ("indptr", "key_segments", "mask", "bias", "slopes", "seeds", "remainders")


def _option_bits(names: Iterable[str]) -> np.int64:
    return np.int64(sum(1 << _OPTIONS.index(name) for name in set(names) if name in _OPTIONS))


def _attributes(avals: Operands, settings: Settings) -> dict[str, Any]:
    block_rows, block_cols = settings.block_shape or (0, 0)
    attributes = {
        "block_rows": np.int64(block_rows),
        "block_cols": np.int64(block_cols),
        "columns": np.int64(avals["column_indptr"].shape[-1] - 1 if settings.block_shape else 0),
        "scale": np.float64(settings.scale),
        "causal": settings.causal,
        "allow_tf32": allows_tf32(settings.precision),
    }
    if "limits" not in avals:
        return attributes
    return attributes | {
        "soft_cap": np.float64(settings.soft_cap),
        "dropout_rate": np.float64(settings.dropout_rate),
        "given": _option_bits([*avals, *saved_names(settings)]),
    }


def emit(
    kernel: Kernel,
    ctx: LoweringContext,
    *operands: Any,
    names: Sequence[str],
    settings: Settings,
    wanted: Sequence[str] | None = None,
) -> list[Any]:
    """The forward kernel, or if any gradients are `wanted`, the gradient's."""
    values, avals = (dict(zip(names, own, strict=True)) for own in (operands, ctx.avals_in))
    attributes, results = _attributes(avals, settings), list(ctx.avals_out)
    version = _SECOND_VERSION if "limits" in names else _FIRST_VERSION
    # Only the gradient walks the column order.
    order = [name for name in version if name in names and (wanted or name not in INDEX[2:])]
    if "limits" in names:
        kernel = kernel._replace(op=f"{kernel.op}_v2")
        attributes |= {"wanted": _option_bits(wanted)} if wanted else {}
    sums_slopes = "slopes" in (wanted or ())
    if sums_slopes:  # the kernel gives a term for each query
        results[-1] = result_aval("log_sum", avals)
    emitted = kernel.emit(
        compat.retyped(ctx, avals_out=results),
        [values[name] for name in order],
        [avals[name] for name in order],
        **attributes,
    )
    if sums_slopes:
        last = compat.retyped(ctx, results[-1:], ctx.avals_out[-1:])
        emitted[-1:] = compat.lower(last, lambda terms: terms.sum(-1), emitted[-1])
    return emitted
