"""Maps 64-bit ids to the rows of a table, on the host."""

from typing import SupportsIndex

import numpy as np

from jsparse._common import checks, index_checks, scalar_checks
from jsparse._common.types import ArrayLike


def hash_ids(ids: ArrayLike, num_rows: SupportsIndex) -> np.ndarray:
    """Maps 64-bit ids to the rows of a table, on the host.

    Call it before the ids reach JAX, which truncates them to 32 bits unless `jax_enable_x64` is
    set. The hash is SplitMix64, and it will never change, because a trained table depends on it.
    With `z` the id as an unsigned 64-bit number, and arithmetic modulo 2^64:

        z = z + 0x9E3779B97F4A7C15
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
        z = (z ^ (z >> 27)) * 0x94D049BB133111EB
        row = (z ^ (z >> 31)) % num_rows

    The id -1 is padding, and stays -1. So does 2^64 - 1, which has the same bits. Every other id
    gets a row, negative ones too. Different ids may get the same row.

    Args:
      ids: a NumPy array or a list of integers, of any shape and any integer dtype.
      num_rows: the number of rows in the table.

    Returns:
      An int32 NumPy array with the shape of `ids`.

    Example:
      >>> print(jsparse.hash_ids([0, 2**40, -1], 1000))
      [535 641  -1]

    References:
      Steele et al., "Fast Splittable Pseudorandom Number Generators", 2014.
    """
    op = "hash_ids"
    bits = _as_bits(op, ids)
    num_rows = scalar_checks.as_size(op, "num_rows", num_rows, minimum=1)
    if num_rows >= index_checks.INT32_MAX:
        raise ValueError(f"{op}: {num_rows} rows do not fit 32-bit indices. Use a smaller table.")
    z = bits.ravel() + np.uint64(0x9E3779B97F4A7C15)  # NumPy warns if a scalar overflows
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    rows = ((z ^ (z >> np.uint64(31))) % np.uint64(num_rows)).astype(np.int32).reshape(bits.shape)
    rows[bits == np.uint64(2**64 - 1)] = -1
    return rows


def _as_bits(op: str, ids: ArrayLike) -> np.ndarray:
    """Returns the ids as uint64, with negative ones in two's complement."""
    if isinstance(ids, int | list | tuple):
        # NumPy would round a list to floats if only some of its integers fit int64.
        exact = np.array(ids, object)
        if all(type(one) is int or isinstance(one, np.integer) for one in exact.flat):
            if wide := [one for one in map(int, exact.flat) if not -(2**63) <= one < 2**64]:
                raise ValueError(f"{op}: ids must fit 64 bits, got {wide[0]}. Take it % 2**64.")
            bits = [int(one) % 2**64 for one in exact.flat]
            return np.array(bits, np.uint64).reshape(exact.shape)
    array = index_checks.as_indices(op, "ids", ids, ndim=None)
    if checks.is_traced(array):
        raise TypeError(
            f"{op}: ids is traced, so jit may already have cut it to 32 bits. Hash the ids on the "
            "host, and pass the rows into jit."
        )
    return np.asarray(array).astype(np.uint64)
