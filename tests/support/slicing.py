"""Programs that tempt XLA's GPU compiler to give a kernel slices of larger buffers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jsparse
from jsparse import RowSparse, optim

from support.matrices import normal

_DENSE = normal(64, 64) * (normal(64, 64, seed=1) > 0) / 8
_IDS = np.arange(64, dtype=np.int32).reshape(32, 2) % 48


class Program(NamedTuple):
    function: Any
    argument: np.ndarray
    reference: Any  # the same in NumPy


def _sparse():
    return jsparse.CSR.from_dense(_DENSE)


def _replaced(array, where, part):
    array = np.array(array)
    array[where] = part
    return array


def _in_place(h):
    h = jnp.tanh(h)
    return h.at[:64].set(_sparse() @ h[:64])


def _flat_parameters(p):
    blocks = jsparse.BSR(
        p[3:1027].reshape(4, 16, 16), jsparse.Pattern.from_mask(np.eye(4), (16, 16))
    )
    return blocks @ _DENSE


def _one_of_the_tables(tables):
    opt = optim.sgd(0.5)
    table, _ = opt.step(tables[1], RowSparse(_IDS, _DENSE[:32]), opt.init(tables[1]))
    return tables.at[1].set(table)


def _stepped_table(tables):
    tables = np.array(tables)
    np.subtract.at(tables[1], _IDS, 0.5 * _DENSE[:32, None])
    return tables


def _in_a_loop(h):
    return jax.lax.fori_loop(0, len(h), lambda i, h: h.at[i].set(_sparse() @ h[i]), h)


def _in_a_scan(h):
    return jax.lax.scan(lambda _, x: (None, _sparse() @ x), None, h)[1]


PROGRAMS = {
    "result_over_its_operand": Program(
        _in_place,
        normal(256, 64),
        lambda h: _replaced(np.tanh(h), slice(64), _DENSE @ np.tanh(h[:64])),
    ),
    "operand_at_byte_4": Program(lambda v: _sparse() @ v[1:], normal(65), lambda v: _DENSE @ v[1:]),
    "result_at_byte_4": Program(
        lambda v: jnp.tanh(v).at[1:].set(_sparse() @ jnp.sin(v[:64])),
        normal(65),
        lambda v: _replaced(np.tanh(v), slice(1, None), _DENSE @ np.sin(v[:64])),
    ),
    "values_at_byte_12": Program(
        _flat_parameters,
        normal(2000),
        lambda p: (p[3:1027].reshape(4, 16, 16) @ _DENSE.reshape(4, 16, 64)).reshape(64, 64),
    ),
    "table_within_a_stack": Program(_one_of_the_tables, normal(3, 64, 64), _stepped_table),
    "fori_loop": Program(_in_a_loop, normal(3, 64, 64), lambda h: _DENSE @ h),
    "scan": Program(_in_a_scan, normal(3, 64, 64), lambda h: _DENSE @ h),
}


def stacked(arguments):
    """Abstract arguments for `on_slices`."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((3, *x.shape), x.dtype), arguments)


def on_slices(function):
    """Applies `function` to slices of stacks, and stacks its results: plainly and in both loops."""

    def run(*stacks):
        def write(i, results):
            new = function(*jax.tree.map(lambda stack: stack[i], stacks))
            return jax.tree.map(lambda stack, own: stack.at[i].set(own), results, new)

        scanned = jax.lax.scan(lambda _, own: (None, function(*own)), None, stacks)[1]
        return write(1, jax.lax.fori_loop(0, 2, write, scanned))

    return run
