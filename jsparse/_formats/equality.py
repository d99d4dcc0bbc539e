"""Compares matrices by the entries that they store, and patterns by their slots."""

import hashlib
from typing import Any

import jax
import numpy as np

from jsparse._common import checks, host
from jsparse._formats.pattern import Pattern


def content_digest(matrix: Any) -> str | None:
    """The same for any order of slots and any padding. None unless it is one concrete matrix."""
    if matrix._content_digest:
        return matrix._content_digest
    stored, transposed = matrix._untransposed()
    if not isinstance(stored.pattern, Pattern):
        return None
    leaves = [stored.values, *jax.tree.leaves(stored.pattern)]
    if not all(map(host.is_readable, leaves)):
        return None
    try:
        values = np.asarray(stored._checked_values("=="))
    except (TypeError, ValueError):  # a stack, or a tangent without its indices
        return None
    rows, cols = stored.pattern._coordinates("==")
    blocks = values.reshape(-1, *stored.pattern.block_shape)
    if transposed:
        rows, cols, blocks = cols, rows, blocks.swapaxes(1, 2)
    live = cols >= 0
    # Adding zero turns -0.0 into 0.0. Big-endian positions make the records sort by row.
    fields = rows.astype(">i4"), cols.astype(">i4"), blocks + np.zeros((), blocks.dtype)
    as_bytes = [np.ascontiguousarray(own).reshape(len(own), -1).view(np.uint8) for own in fields]
    records = np.concatenate(as_bytes, axis=1)[live]
    ordered = np.sort(records.view(f"S{records.shape[1]}").ravel(), kind="stable")
    kind = type(matrix).__name__, matrix.shape, blocks.shape[1:], blocks.dtype.name
    digest = hashlib.sha256(repr(kind).encode() + ordered.tobytes()).hexdigest()
    if all(isinstance(leaf, jax.Array) for leaf in leaves):  # NumPy's arrays may change
        matrix._content_digest = digest
    return digest


def are_equal(first: Any, second: Any) -> bool:
    digests = content_digest(first), content_digest(second)
    if all(digests):
        return digests[0] == digests[1]
    pairs = zip((first, second), digests, strict=True)
    unknown = [own._untransposed()[0] for own, digest in pairs if not digest]
    leaves = jax.tree.leaves(unknown)
    if checks.is_traced(*leaves):
        raise TypeError(
            "==: a matrix is traced, so its entries are not known yet. Compare matrices outside "
            "jit, grad and vmap, or use jnp.array_equal(A.to_dense(), B.to_dense())."
        )
    if any(isinstance(leaf, np.ndarray | jax.Array) for leaf in leaves):
        raise TypeError(
            f"==: cannot read the entries of {unknown[0]!r}. It must be a single matrix, with "
            "arrays that this process holds and has not donated."
        )
    return False  # a tree of shapes or shardings has no entries, and equals only itself


def have_same_slots(first: Pattern, second: Pattern) -> bool | np.bool_ | jax.Array:
    """For patterns of one size. The answer is traced if their indices are."""
    if not first.is_dynamic and not second.is_dynamic:
        return first == second
    pairs = ((first.indptr, second.indptr), (first.indices, second.indices))
    if all(mine is theirs for mine, theirs in pairs):
        return True
    xp, *arrays = host.numpy_or_jax(*pairs[0], *pairs[1])
    return xp.array_equal(*arrays[:2]) & xp.array_equal(*arrays[2:])
