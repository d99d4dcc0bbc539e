"""attention: scaled dot-product attention that skips what is masked."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import jax

from jsparse._common import checks, scalar_checks
from jsparse._common.types import ArrayLike, PrecisionLike, Scalar
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import Pattern
from jsparse._ops.attention import arguments
from jsparse._ops.attention.attend import Options, attend
from jsparse._primitives.attention.operands import Settings

_OP = "attention"

Patterns = Pattern | Sequence[Pattern] | None
MaskOrBias = ArrayLike | SparseMatrix | Sequence[SparseMatrix] | None


class AttentionOptions(TypedDict, total=False):
    """The keyword arguments of `attention` that do not change the type of its result."""

    scale: Scalar | None
    is_causal: bool
    key_value_seq_lengths: ArrayLike | None
    query_seq_lengths: ArrayLike | None
    precision: PrecisionLike
    local_window_size: ArrayLike | None
    segment_ids: ArrayLike | None
    q_offset: ArrayLike
    mask: MaskOrBias
    bias: MaskOrBias
    alibi_slopes: ArrayLike | None
    logits_soft_cap: float | None
    dropout_rate: float
    dropout_key: jax.Array | None


@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    pattern: Patterns = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[AttentionOptions],
) -> jax.Array: ...


@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    pattern: Patterns = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    pattern: Patterns = None,
    *,
    return_residual: bool,
    **options: Unpack[AttentionOptions],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    pattern: Patterns = None,
    *,
    scale: Scalar | None = None,
    is_causal: bool = False,
    key_value_seq_lengths: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    precision: PrecisionLike = None,
    local_window_size: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    q_offset: ArrayLike = 0,
    mask: MaskOrBias = None,
    bias: MaskOrBias = None,
    alibi_slopes: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    return_residual: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Computes `jax.nn.dot_product_attention`, and does no work for the keys that are masked.

    The query at position `i` gives key `j` the score `soft_cap(scale * q.k) + bias - slope *
    |i - j|`. It sees that key if the pattern, `is_causal`, the window, the segments, the lengths
    and the mask all allow it. Neither the forward pass nor the gradient stores the scores. Forward
    mode and second derivatives store those of the pattern's blocks, or of the window's.

    Args:
      q: the queries, [batch, queries, heads, dim]. There may be any number of batch axes, or none.
      k: the keys, [batch, keys, key heads, dim]. If there are fewer key heads than heads, each key
        head serves a group of neighbouring heads. A key that no query sees may hold NaN.
      v: the values, [batch, keys, key heads, value dim].
      pattern: which keys (columns) the query at each position (row) may see; or a list with one
        pattern for each head, all of one shape and block shape. A pattern may be larger than the
        sequences, whose lengths need not be multiples of the block. A block that is stored twice
        counts twice. None allows every key.
      scale: a real scalar, by default `dim ** -0.5`. It may be traced, and has a gradient.
      is_causal: whether the query at position `i` sees only keys 0 to `i`.
      key_value_seq_lengths: integers [batch]. Keys and values past these lengths are ignored.
      query_seq_lengths: integers [batch]. Queries past these lengths are ignored, and give zeros.
      precision: as for `spmm`.
      local_window_size: `(before, after)`, so that the query at position `i` sees keys `i - before`
        to `i + after`; or one number for both. They may be traced.
      segment_ids: integers [batch, length]. A query sees only the keys that have its id. If the
        queries and the keys are different tokens, pass a tuple with the ids of each.
      q_offset: the position of query 0, for all sequences or [batch]. It may be traced.
      mask: booleans that broadcast to [batch, heads, queries, keys], True for what is seen. Or a
        boolean `BSR` on the pattern, or a list of those with one for each head.
      bias: real numbers, in any of the forms of `mask`. It has a gradient.
      alibi_slopes: the slope of each head, [heads] or [batch, heads]. It has a gradient.
      logits_soft_cap: a positive number `c`, for which `soft_cap(x)` is `c * tanh(x / c)`.
      dropout_rate: the chance that a weight is set to zero. The others are scaled up to match.
      dropout_key: a PRNG key. Whether a weight is dropped depends only on it, the sequence, the
        head and the two positions.
      return_residual: whether to return the log-sum-exp of each query's scores too.

    Returns:
      An array of [batch, queries, heads, value dim]. A query that sees no key gets zeros, and zero
      gradients. With `return_residual`, a pair of that array and the log-sum-exp, which is [batch,
      queries, heads]. As in `jax.nn`, it has the same dtype and no gradient.

    Example:
      >>> q = k = jnp.zeros((1, 4, 1, 1))
      >>> v = jnp.arange(4.0).reshape(1, 4, 1, 1)
      >>> print(jsparse.attention(q, k, v, is_causal=True, local_window_size=1).ravel())
      [0.  0.5 1.5 2.5]
      >>> print(jsparse.attention(q, k, v, segment_ids=jnp.array([[7, 7, 7, 8]])).ravel())
      [1. 1. 1. 3.]
      >>> print(jsparse.attention(q[:, :1], k, v, is_causal=True, q_offset=2).ravel())
      [1.]

    References:
      Child et al., "Generating Long Sequences with Sparse Transformers", 2019.

      Dao et al., "FlashAttention: Fast and Memory-Efficient Exact Attention with IO-Awareness",
      2022.

      Press et al., "Train Short, Test Long: Attention with Linear Biases Enables Input Length
      Extrapolation", 2022.
    """
    q, k, v = (checks.as_array(_OP, name, x) for name, x in zip("qkv", (q, k, v), strict=True))
    arguments.check_operands(q, k, v)
    patterns = arguments.as_patterns(pattern, q, k)
    is_causal = scalar_checks.as_flag(_OP, "is_causal", is_causal)
    return_residual = scalar_checks.as_flag(_OP, "return_residual", return_residual)
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    scale = scalar_checks.as_number(_OP, "scale", scale, "finite")
    is_traced = checks.is_traced(scale)
    window, window_size = None, None
    if local_window_size is not None:
        window, window_size = arguments.as_window(local_window_size, q, is_causal)
    soft_cap = 0.0
    if logits_soft_cap is not None:
        soft_cap = arguments.as_static_number("logits_soft_cap", logits_soft_cap, "positive")
    dropout_rate = arguments.as_static_number("dropout_rate", dropout_rate, "in [0, 1)")

    def named(check: Callable[..., Any], name: str, value: Any, *context: Any) -> Any:
        return None if value is None else check(name, value, *context)

    query_lengths = named(arguments.as_lengths, "query_seq_lengths", query_seq_lengths, q)
    options = Options(
        indexes=[own._index(_OP) for own in patterns],
        traced_scale=scale if is_traced else None,
        key_lengths=named(arguments.as_lengths, "key_value_seq_lengths", key_value_seq_lengths, k),
        query_lengths=query_lengths,
        offset=arguments.as_offset(q_offset, q, query_lengths, patterns),
        window=window,
        segments=None if segment_ids is None else arguments.as_segments(segment_ids, q, k),
        mask=named(arguments.as_mask_or_bias, "mask", mask, q, k, patterns),
        bias=named(arguments.as_mask_or_bias, "bias", bias, q, k, patterns),
        slopes=None if alibi_slopes is None else arguments.as_slopes(alibi_slopes, q),
        dropout_key=arguments.as_dropout_key(dropout_key, dropout_rate),
    )
    settings = Settings(
        scale=1.0 if is_traced else scale,
        causal=is_causal,
        precision=scalar_checks.as_precision(_OP, precision),
        block_shape=patterns[0].block_shape if patterns else None,
        window=window_size,
        has_offset=options.offset is not None,
        soft_cap=soft_cap,
        dropout_rate=dropout_rate,
        exact_log_sum=return_residual or bias is not None or alibi_slopes is not None,
    )
    return attend(q, k, v, options, settings=settings, return_residual=return_residual)
