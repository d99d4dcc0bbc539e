"""Seeded tensor trains, and their tables and gradients by NumPy in float64."""

import math

import numpy as np

from support import tables
from support.matrices import normal

ROW_FACTORS, DIM_FACTORS, RANKS = (7, 9, 11, 5), (3, 4, 5, 7), (13, 12, 7)


def random_cores(rows, dims, ranks, seed=0):
    shapes = zip(rows, (1, *ranks), dims, (*ranks, 1), strict=True)
    return [normal(*shape, seed=seed) / np.float32(shape[1] ** 0.5) for shape in shapes]


def cut(count):
    """The first `count` cores' worth of the factors above."""
    return random_cores(ROW_FACTORS[:count], DIM_FACTORS[:count], RANKS[: count - 1])


def _terms(cores):
    """Operands for `np.einsum`, and the table's axes: all row digits, then all column digits."""
    d = len(cores)
    terms = [(np.float64(c), [t, 2 * d + t, d + t, 2 * d + t + 1]) for t, c in enumerate(cores)]
    return terms, list(range(2 * d))


def _einsum(terms, result):
    return np.einsum(*(part for term in terms for part in term), result, optimize=("greedy", 1e8))


def full(cores, rows=None):
    return _einsum(*_terms(cores)).reshape(math.prod(map(len, cores)), -1)[:rows]


def core_gradients(cores, dtable):
    terms, axes = _terms(cores)
    padded = np.zeros((math.prod(map(len, cores)), dtable.shape[1]))
    padded[: len(dtable)] = dtable
    padded = padded.reshape([core.shape[axis] for axis in (0, 2) for core in cores])
    outer = [(padded, axes), (np.ones(1), terms[0][1][1:2]), (np.ones(1), terms[-1][1][3:])]
    return [_einsum(outer + terms[:t] + terms[t + 1 :], own) for t, (_, own) in enumerate(terms)]


def pool(cores, rows, bags, mode, dy):
    """The lookup, and the gradients of the cores and the weights, through the full table."""
    pooled, dtable, dweights = tables.pool(full(cores, rows), bags, mode, dy)
    return pooled, core_gradients(cores, dtable), dweights
