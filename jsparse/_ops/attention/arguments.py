"""Checks attention's arguments, and gives each the axes that the primitives take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jsparse._common import checks, host, index_checks, scalar_checks
from jsparse._common.index_checks import INT32_MAX
from jsparse._formats.equality import have_same_slots
from jsparse._formats.matrix import SparseMatrix
from jsparse._formats.pattern import Pattern, check_pattern
from jsparse._primitives.attention.operands import LARGEST_OFFSET

_OP = "attention"


class SharedKey(NamedTuple):
    """A dropout key with which all sequences and heads drop the same weights, as Flax's do."""

    key: jax.Array


class Blocks(NamedTuple):
    """A mask or a bias on the pattern."""

    values: list[jax.Array]  # for all heads, or for each
    matches: list[jax.Array]  # for each traced pattern, whether it is the attention's


def check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    got = "q {}, k {} and v {}".format(*map(checks.describe, (q, k, v)))
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (q, k, v)):
        raise TypeError(
            f"{_OP}: expected real floating-point arrays, got {got}. "
            f"{checks.how_to_make_float(q, k, v)}"
        )
    if min(q.ndim, k.ndim, v.ndim) < 3:
        fix = " For one head, add an axis with x[..., None, :]." * (q.ndim == k.ndim == v.ndim == 2)
        raise ValueError(
            f"{_OP}: expected arrays of [batch, length, heads, dim], or without the batch, got "
            f"{got}.{fix}"
        )
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"{_OP}: k and v must have the same shape but for their dim, got {got}.")
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        raise ValueError(
            f"{_OP}: q and k must have the same batch and dim, as [batch, length, heads, dim], got "
            f"{got}."
        )
    heads, key_heads = q.shape[-2], k.shape[-2]
    if heads % key_heads if key_heads else heads:
        raise ValueError(
            f"{_OP}: the {heads} query heads must be a multiple of the {key_heads} key heads, got "
            f"{got}. The layout is [batch, length, heads, dim]."
        )


def as_patterns(pattern: Any, q: jax.Array, k: jax.Array) -> Sequence[Pattern]:
    """One pattern, one for each head, or none."""
    if pattern is None:
        return []
    if isinstance(pattern, jax.Array | np.ndarray):
        raise TypeError(
            f"{_OP}: pattern must be a Pattern, got {checks.describe(pattern)}. Pass a bias or a "
            "mask by name, or make a pattern with Pattern.from_mask."
        )
    patterns = pattern if isinstance(pattern, list | tuple) else [pattern]
    for own in patterns:
        check_pattern(_OP, own)
    if patterns is pattern and (len(patterns) != q.shape[-2] or not patterns):
        raise ValueError(
            f"{_OP}: got {len(patterns)} patterns for {q.shape[-2]} heads. Pass one for each "
            "query head, or a single Pattern for all."
        )
    first = patterns[0]
    for head, own in enumerate(patterns):
        if (own.shape, own.block_shape) != (first.shape, first.block_shape):
            raise ValueError(
                f"{_OP}: the heads' patterns must have one shape and block shape, but head 0 has "
                f"{first} and head {head} has {own}."
            )
    lengths = q.shape[-3], k.shape[-3]
    if first.shape[0] < lengths[0] or first.shape[1] < lengths[1]:
        rows, cols = (-(-n // side) for n, side in zip(lengths, first.block_shape, strict=True))
        height, width = first.block_shape
        raise ValueError(
            f"{_OP}: a pattern of shape {first.shape} does not cover {lengths[0]} queries and "
            f"{lengths[1]} keys. It needs a shape of at least {(rows * height, cols * width)}: a "
            f"mask of {(rows, cols)} blocks of {first.block_shape}."
        )
    return patterns


def _broadcastable(name: str, x: Any, shape: tuple[Any, ...], axes: str) -> Any:
    """`x` with as many axes as `shape`. Without a batch, `jax.nn` takes one of size 1."""
    sizes = zip(reversed(x.shape), reversed((1,) * x.ndim + shape), strict=False)
    if any(own != 1 and own != full for own, full in sizes):
        raise ValueError(f"{_OP}: {name} must broadcast to {axes}, here {shape}, got {x.shape}.")
    padded = (1,) * len(shape) + x.shape
    return x.reshape(padded[len(padded) - len(shape) :])


def as_lengths(name: str, value: Any, x: jax.Array) -> jax.Array:
    """A concrete length out of range is an error. A traced one acts as the nearest in range."""
    lengths = index_checks.as_indices(_OP, name, value, ndim=None)
    batch, limit = x.shape[:-3], x.shape[-3]
    if lengths.shape != batch and (batch or lengths.shape != (1,)):  # JAX wants [1] for no batch
        raise ValueError(
            f"{_OP}: {name} must have shape {batch}, one per sequence, got {lengths.shape}."
        )
    if not checks.is_traced(lengths):
        hint = f"The sequences have room for {limit}."
        index_checks.check_range(_OP, name, np.atleast_1d(lengths), limit + 1, hint)
    return index_checks.saturate_to_int32(lengths.reshape(batch))


def _per_sequence(name: str, value: Any, q: jax.Array) -> Any:
    if jax.export.is_symbolic_dim(value):
        value = jnp.asarray(value)
    integers = index_checks.as_indices(_OP, name, value, ndim=None)
    return _broadcastable(name, integers, q.shape[:-3], "[batch]")


def as_offset(value: Any, q: jax.Array, lengths: Any, patterns: Sequence[Pattern]) -> Any:
    """None stands for zeros. `lengths` are the queries', if given."""
    offset = _per_sequence("q_offset", value, q)
    if not checks.is_traced(offset):
        if not offset.any():
            return None
        if max(-int(offset.min()), int(offset.max())) > LARGEST_OFFSET:
            raise ValueError(f"{_OP}: q_offset must be within 2**30 of 0, got {offset.tolist()}.")
    offset = index_checks.saturate_to_int32(offset)
    if patterns:
        _check_rows(offset, lengths, q.shape[-3], patterns[0])
    return offset


def _check_rows(offset: jax.Array, lengths: Any, queries: Any, pattern: Pattern) -> None:
    """The pattern's rows are positions. A query at a traced one that it lacks sees nothing."""
    rows, lengths = pattern.shape[0], queries if lengths is None else lengths
    if checks.is_traced(offset, lengths) or jax.export.is_symbolic_dim(queries):
        lengths = jnp.minimum(lengths, queries)
        for position in (offset, offset + lengths - 1):
            index_checks.report_to_checkify(jnp.where(lengths > 0, position, 0), rows)
        return
    starts, counts = np.broadcast_arrays(np.asarray(offset, np.int64), np.asarray(lengths))
    if not counts.any():
        return
    first, end = starts[counts > 0].min(), (starts + counts)[counts > 0].max()
    if first < 0 or end > rows:
        raise ValueError(
            f"{_OP}: q_offset puts the queries at positions {first} to {end - 1}, but the pattern "
            f"has rows for 0 to {rows - 1}. Its rows are positions in the whole sequence."
        )


def as_window(value: Any, q: jax.Array, is_causal: bool) -> tuple[list[jax.Array], int | None]:
    """The keys before and after a query's position, and how many that makes, unless traced."""
    name = "local_window_size"
    is_pair = isinstance(value, tuple | list)
    if len(value) != 2 if is_pair else np.ndim(value):
        raise ValueError(
            f"{_OP}: {name} must be a number of tokens, or a tuple (before, after), got "
            f"{value if is_pair else checks.describe(value)}."
        )
    pair = value if is_pair else (value, value)
    if any(isinstance(own, float) and own == np.inf for own in pair):
        raise TypeError(f"{_OP}: {name} must be integers. For no limit, pass the length.")
    sides = [_per_sequence(name, own, q) for own in pair]
    size = None
    if not checks.is_traced(*sides):
        before, after = (np.clip(own.astype(object), -INT32_MAX, INT32_MAX) for own in sides)
        sizes = np.asarray(before + (np.minimum(after, 0) if is_causal else after) + 1)
        if (sizes < 1).any():
            raise ValueError(
                f"{_OP}: a {name} of {value} holds no key. A query sees the keys from `before` "
                "tokens before it to `after` tokens after it. For no limit, pass the length."
            )
        size = int(sizes.max(initial=1))
    return list(map(index_checks.saturate_to_int32, sides)), size


def as_segments(value: Any, q: jax.Array, k: jax.Array) -> list[jax.Array]:
    """The queries' ids and the keys'."""
    # Nested lists may also be the ids of a batch of two.
    least_rank = 1 if isinstance(value, tuple) else q.ndim - 2
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if is_pair and all(_as_ids(own).ndim >= least_rank for own in value):
        pair = list(map(_as_ids, value))
    elif q.shape[-3] == k.shape[-3]:
        pair = [_as_ids(value)] * 2
    else:
        raise ValueError(
            f"{_OP}: there are {q.shape[-3]} queries and {k.shape[-3]} keys, so segment_ids must "
            "be a tuple of the queries' ids and the keys' ids."
        )
    for ids, x, side in zip(pair, (q, k), ("queries", "keys"), strict=True):
        if ids.shape[-1:] != x.shape[-3:-2]:
            raise ValueError(
                f"{_OP}: segment_ids must be [batch, length], with an id for each of the "
                f"{x.shape[-3]} {side}, got {checks.describe(ids)}."
            )
    return [
        host.to_device(_broadcastable("segment_ids", ids, x.shape[:-2], "[batch, length]"))
        for ids, x in zip(pair, (q, k), strict=True)
    ]


def _as_ids(value: Any) -> Any:
    ids = checks.as_host_or_traced(_OP, "segment_ids", value)
    ids = ids.astype(np.int32) if ids.dtype == jnp.bool_ else ids  # tokens, and padding
    ids = index_checks.as_indices(_OP, "segment_ids", ids, ndim=None)
    narrow = ids.astype(np.int32)  # which keeps any two ids of 32 bits apart
    if ids.dtype.itemsize > 4 and not checks.is_traced(ids) and (narrow != ids).any():
        raise ValueError(
            f"{_OP}: segment_ids span {ids.min()} to {ids.max()}, which does not fit int32. "
            "Renumber them with np.unique(ids, return_inverse=True)."
        )
    return narrow


def as_mask_or_bias(
    name: str, value: Any, q: jax.Array, k: jax.Array, patterns: Sequence[Pattern]
) -> jax.Array | Blocks:
    matrices = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(own, SparseMatrix) for own in matrices):
        if matrices is value and len(matrices) != q.shape[-2]:
            raise ValueError(
                f"{_OP}: {name} has {len(matrices)} matrices for {q.shape[-2]} heads. Pass one for "
                "each query head, or a single matrix for all."
            )
        return _as_blocks(name, matrices, patterns)
    array = checks.as_data(_OP, name, value)
    _check_dtype(name, array)
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
    return host.to_device(_broadcastable(name, array, shape, "[batch, heads, queries, keys]"))


def _check_dtype(name: str, array: Any) -> None:
    got = checks.describe(array)
    if name == "mask" and array.dtype != jnp.bool_:
        raise TypeError(
            f"{_OP}: mask must be boolean, with True for what is seen, got {got}. For ones and "
            "zeros, convert it with .astype(bool). Pass an additive mask as bias."
        )
    if name != "mask" and array.dtype.kind in "bc":
        fix = " Pass booleans as mask." * (array.dtype == jnp.bool_ and name == "bias")
        raise TypeError(f"{_OP}: {name} must be real numbers, got {got}.{fix}")


def _as_blocks(name: str, matrices: Sequence[Any], patterns: Sequence[Pattern]) -> Blocks:
    if not all(isinstance(own, SparseMatrix) for own in matrices):
        raise TypeError(f"{_OP}: {name} mixes sparse matrices with other things. Use one kind.")
    if not patterns:
        raise ValueError(
            f"{_OP}: {name} is a sparse matrix, so the call needs its pattern. Pass "
            f"pattern={name}.pattern to attend to its blocks alone, or {name}.to_dense()."
        )
    matches: list[Any] = []
    for head in range(max(len(matrices), len(patterns))):
        own, pattern = matrices[head % len(matrices)].pattern, patterns[head % len(patterns)]
        sizes = [(x.shape, x.block_shape, x.capacity) for x in (own, pattern)]
        same = sizes[0] == sizes[1] and have_same_slots(own, pattern)
        if checks.is_traced(same):
            matches.append(same)
        elif not same:
            raise ValueError(
                f"{_OP}: {name} must have the very slots of the pattern, but it is on {own} and "
                f"the attention on {pattern}. Make it with jsparse.BSR(values, pattern)."
            )
    values = [own._blocks(_OP) for own in matrices]
    for own in values:
        _check_dtype(name, own)
    return Blocks(values, matches)


def as_slopes(value: Any, q: jax.Array) -> jax.Array:
    slopes = checks.as_data(_OP, "alibi_slopes", value)
    _check_dtype("alibi_slopes", slopes)
    shape = (*q.shape[:-3], q.shape[-2])
    return host.to_device(_broadcastable("alibi_slopes", slopes, shape, "[batch, heads]"))


def as_static_number(name: str, value: Any, allowed: scalar_checks.Range) -> float:
    if checks.is_traced(value):
        raise TypeError(
            f"{_OP}: {name} must be a Python number, but it is traced. Under jax.jit, make it a "
            "static argument."
        )
    return scalar_checks.as_number(_OP, name, value, allowed)


def as_dropout_key(value: Any, rate: float) -> jax.Array | SharedKey | None:
    """None if nothing is dropped."""
    if value is None and rate:
        raise ValueError(
            f"{_OP}: a dropout_rate of {rate} needs a dropout_key. To drop nothing, as in "
            "evaluation, pass dropout_rate=0."
        )
    if value is not None and not isinstance(value, SharedKey):
        value = scalar_checks.as_key(_OP, value)
    return value if rate else None
