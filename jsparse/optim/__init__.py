"""Optimizers whose step costs the rows that a gradient touches.

Each is a pair of pure functions over any pytree of arrays and sparse matrices:

    state = opt.init(params)
    params, state = opt.step(params, grads, state, key=None)
"""

from jsparse.optim._adagrad import AdagradState, adagrad
from jsparse.optim._optimizer import Optimizer

__all__ = ["AdagradState", "Optimizer", "adagrad"]
