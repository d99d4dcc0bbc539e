"""Adagrad, with the options of Caffe2's."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jsparse._primitives.rule import Coefficients
from jsparse.optim._optimizer import Field, Optimizer, build
from jsparse.optim._settings import as_number, as_schedule


class AdagradState(NamedTuple):
    """Checkpoints store these names. Each tree has an array for every trained leaf."""

    step: Any  # int32: the steps taken
    accumulator: Any
    row_count: Any = None  # with counter_halflife
    last_seen: Any = None  # likewise


def _coefficients(
    op: str, eps: Any, decay: Any, weight_decay: Any, counter_halflife: Any
) -> Coefficients:
    halflife = 1.0 if counter_halflife is None else counter_halflife
    return Coefficients(
        learning_rate=None,
        coupled_decay=as_number(op, "weight_decay", weight_decay, "at least 0"),
        second_decay=as_number(op, "decay", decay, "in [0, 1]"),
        eps=as_number(op, "eps", eps, "at least 0"),
        halflife=as_number(op, "counter_halflife", halflife, "positive"),
    )


def adagrad(
    learning_rate: Any,
    *,
    eps: Any = 1e-10,
    initial_accumulator: Any = 0.0,
    decay: Any = 1.0,
    weight_decay: Any = 0.0,
    row_wise: bool = False,
    counter_halflife: Any = None,
    state_dtype: Any = jnp.float32,
) -> Optimizer:
    """Adagrad. For each row that the gradient touches:

        g = grad + weight_decay * w
        h = decay * h + g**2
        w = w - learning_rate * g / (sqrt(h) + eps)

    Args:
      learning_rate: a positive number, or a schedule: a function of the steps taken.
      eps: added outside the root. Where the divisor is 0, so is the update.
      initial_accumulator: where `h` starts.
      decay: the share of `h` that a step keeps.
      weight_decay: an L2 penalty.
      row_wise: keep one `h` per row, from the mean of `g**2`. For a sparse matrix, one per block.
      counter_halflife: lets rare rows catch up on the weight decay that they missed. Each row
        counts the steps that touch it, and the count halves in this many steps. A row with a
        count then uses `weight_decay * counter_halflife / count`.
      state_dtype: the dtype of `h`: float32, bfloat16 or float16. float64 parameters use their own.

    Example:
      >>> opt = jsparse.optim.adagrad(0.5)
      >>> table = jnp.ones((3, 1))
      >>> grad = jsparse.RowSparse([2], jnp.array([[4.0]]))
      >>> table, state = opt.step(table, grad, opt.init(table))
      >>> print(table.ravel())
      [1.  1.  0.5]
    """
    op = "adagrad"
    rate = as_schedule(op, learning_rate)
    fixed = _coefficients(op, eps, decay, weight_decay, counter_halflife)
    initial = as_number(op, "initial_accumulator", initial_accumulator, "at least 0")
    fields = [Field("accumulator", "second", row_wise, initial)]
    if counter_halflife is not None:
        fields += [Field(name, name, per_row=True) for name in ("row_count", "last_seen")]
    return build(
        op, AdagradState, fields, lambda step: fixed._replace(learning_rate=rate(step)), state_dtype
    )
