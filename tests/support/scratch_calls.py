"""Random calls of the CUDA handlers, as abstract values, for checks of their scratch memory."""

import math
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_DTYPES = ("float32", "float64", "bfloat16")
_BLOCKS = ((1, 1), (1, 1), (1, 1), (5, 3), (4, 32), (8, 8), (16, 32), (128, 128), (256, 128))
# Larger arrays than this fit on no card.
_MOST_ELEMENTS = 1 << 33


class Call(NamedTuple):
    op: str
    operands: list
    results: list
    attributes: dict

    def to_json(self):
        arrays = ([[a.dtype.name, *a.shape] for a in own] for own in (self.operands, self.results))
        return [self.op, *arrays, self.attributes]

    @classmethod
    def from_json(cls, op, operands, results, attributes):
        return cls(op, *([array(*a) for a in own] for own in (operands, results)), attributes)


def array(dtype, *shape):
    with jax.enable_x64():
        return jax.core.ShapedArray(shape, jnp.dtype(dtype))


def _size(rng, most):
    """Every order of magnitude is as likely, and a third are whole packs."""
    size = int(math.exp(rng.uniform(0, math.log(most))))
    return 8 * -(-size // 8) if rng.random() < 1 / 3 else size


def _dense(dtype, batch, features, width, last):
    return array(dtype, *batch, *((width, features) if last else (features, width)))


def product(op, dtype, block, rows, cols, entries, width, last=(False, False), batches=((),) * 4):
    """`batches` are those of the pattern, the values, and the operands by row and by column."""
    of_pattern, of_values, of_rows, of_cols = batches
    index = [array("int32", *of_pattern, size) for size in (rows + 1, entries)]
    by_row = _dense(dtype, of_rows, rows * block[0], width, last[0])
    by_col = _dense(dtype, of_cols, cols * block[1], width, last[1])
    values = array(dtype, *of_values, entries, *block)
    if op == "sddmm":
        attributes = {"a_features_last": last[0], "b_features_last": last[1], "allow_tf32": True}
        return Call(op, [*index, by_row, by_col], [values], attributes)
    attributes = {"x_features_last": last[1], "y_features_last": last[0], "allow_tf32": True}
    return Call(op, [*index, index[1], values, by_col], [by_row], attributes | {"transpose": False})


def _product(rng, op, block=None, may_be_last=True):
    block = block or rng.choice(_BLOCKS)
    batch = rng.choice([(), (), (_size(rng, 300),)])
    of_pattern, first, second = (rng.choice([(), batch]) for _ in range(3))
    if op == "sddmm":  # without the batch, the result is its sum
        batches = (of_pattern, of_pattern or first, batch, second if first else batch)
    else:
        batches = (of_pattern, first, batch, second)
    sizes = (_size(rng, most) for most in (3e6, 3e7, 3e7, rng.choice([9, 300, 40_000])))
    last = [may_be_last and rng.random() < 0.3 for _ in range(2)]
    call = product(op, rng.choice(_DTYPES), block, *sizes, last, batches)
    call.attributes["allow_tf32"] = rng.random() < 0.5
    if op == "spmm" and rng.random() < 0.5:
        values = call.operands[3]
        call.operands[3] = array(values.dtype, *values.shape[:-2], *block[::-1])
        call.attributes["transpose"] = True
    return call


def _row_max(rng):
    _, (indptr, indices, _, values, x), (y,), _ = _product(rng, "spmm", (1, 1), False)
    return Call("row_max", [indptr, indices, values, x], [y, array("int32", *y.shape)], {})


def _bag_sum(rng):
    _, (offsets, ids, _, values, table), (pooled,), _ = _product(rng, "spmm", (1, 1), False)
    weights = array(values.dtype, *rng.choice([(0,), values.shape[:-2]]))
    if rng.random() < 0.5:
        offsets = array("int32", 0)
        ids = array("int32", *ids.shape[:-1], pooled.shape[-2] * _size(rng, 600))
        weights = array(values.dtype, 0)
    return Call("bag_sum", [offsets, ids, weights, table], [pooled], {})


def _argmax_scatter_add(rng):
    dtype, batch = rng.choice(_DTYPES[:2]), rng.choice([(), (_size(rng, 30),)])
    rows, cols, entries, width = (_size(rng, most) for most in (3e6, 3e6, 3e7, 3000))
    index = [array("int32", size) for size in (cols + 1, entries, entries)]
    given = [array(own, *batch, rows, width) for own in ("int32", dtype)]
    result = array(dtype, *batch, cols, width)
    return Call("argmax_scatter_add", [*index, *given], [result], {"dense": True})


def _spgemm(rng):
    side, entries = _size(rng, 3e6), _size(rng, 3e7)
    index = [array("int32", size) for size in (side + 1, entries, entries)]
    blocks = array(rng.choice(_DTYPES[:2]), entries, *[rng.choice((1, 4))] * 2)
    flags = dict.fromkeys(("out_transposed", "left_transposed", "right_transposed"), False)
    attributes = {
        "depth": np.int64(side),
        "cols": np.int64(side),
        "right_by_columns": True,
        **flags,
    }
    return Call("spgemm", [*index, *index, blocks, *index, blocks], [blocks], attributes)


def _update_rows(rng):
    dtype, batch = rng.choice(_DTYPES[:2]), rng.choice([(), (_size(rng, 30),)])
    rows, touched, entries, bags, dim = (_size(rng, most) for most in (3e7, 3e6, 3e7, 3e6, 3000))

    def own(dtype, *shape):
        return array(dtype, *batch, *shape)

    variables = [own(dtype, rows, dim), *[own(dtype, 0)] * 3, own("int32", 0)]
    gradient = [own("int32", size) for size in (touched, touched + 1, entries)]
    gradient += [own(dtype, entries), own(dtype, bags, dim)]
    scalars = [own(dtype, 13), own("int32"), own("uint32", 0)]
    return Call("update_rows", [*variables, *gradient, *scalars], variables, {})


def attention(op, dtype, batch, length, heads, dim):
    x = array(dtype, batch, length, heads, dim)
    log_sum = array(np.float64 if dtype == "float64" else np.float32, batch, heads, length)
    index = [array("int32", 1, size) for size in (2, 1)]
    attributes = {"block_rows": length, "block_cols": length, "columns": 1, "scale": 1.0}
    attributes |= {"causal": False, "allow_tf32": False}
    inputs = [array("int32", batch), x, x, x]
    if op == "attention":
        return Call(op, [*index, *inputs], [x, log_sum], attributes)
    if op.endswith("_v2"):
        attributes |= {"soft_cap": 0.0, "dropout_rate": 0.0, "given": 0}
        inputs.insert(1, array("int32", batch, 4))
        if op == "attention_gradient_v2":
            return Call(op, [*inputs, x, log_sum, x], [x] * 3, attributes | {"wanted": 0})
        inputs[2] = q = array(dtype, batch, length % 20 + 1, heads, dim)  # few enough to be split
        return Call(op, inputs, [q, array(log_sum.dtype, batch, heads, q.shape[1])], attributes)
    return Call(op, [*index, *index, *inputs, x, log_sum, x], [x] * 3, attributes)


def _attention(rng, op):
    return attention(op, rng.choice(_DTYPES), *(_size(rng, most) for most in (60, 1e5, 30, 300)))


def _ragged(rng, op):
    dtype, batch = rng.choice(_DTYPES), _size(rng, 5)
    rows, groups, k, n = (_size(rng, most) for most in (1e5, 100, 3000, 3000))
    offsets, x, y = array("int32", groups + 1), *(array(dtype, batch, rows, own) for own in (k, n))
    weights = array(dtype, groups, k, n)
    if op == "ragged_outer":
        return Call(op, [offsets, x, y], [weights], {"allow_tf32": False})
    return Call(op, [offsets, x, weights], [y], {"allow_tf32": False, "transposed": False})


def _clean_offsets(rng):
    offsets = array("int32", _size(rng, 3000), _size(rng, 3e7))
    return Call("clean_offsets", [offsets], [offsets], {"limit": 9})


MAKERS = {
    "argmax_scatter_add": _argmax_scatter_add,
    "attention": lambda rng: _attention(rng, "attention"),
    "attention_gradient": lambda rng: _attention(rng, "attention_gradient"),
    "attention_gradient_v2": lambda rng: _attention(rng, "attention_gradient_v2"),
    "attention_v2": lambda rng: _attention(rng, "attention_v2"),
    "bag_sum": _bag_sum,
    "clean_offsets": _clean_offsets,
    "ragged_dot": lambda rng: _ragged(rng, "ragged_dot"),
    "ragged_outer": lambda rng: _ragged(rng, "ragged_outer"),
    "row_max": _row_max,
    "sddmm": lambda rng: _product(rng, "sddmm"),
    "spgemm": _spgemm,
    "spmm": lambda rng: _product(rng, "spmm"),
    "update_rows": _update_rows,
}


def random_calls(op, count, seed=0):
    rng = random.Random(seed)
    while count:
        call = MAKERS[op](rng)
        limits = {"int32": 2**31 - 1}
        arrays = (*call.operands, *call.results)
        if all(a.size < limits.get(a.dtype.name, _MOST_ELEMENTS) for a in arrays):
            count -= 1
            yield call
