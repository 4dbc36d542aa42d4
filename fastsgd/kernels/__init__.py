"""Compiled epochs of stochastic gradient descent on a linear model.

The estimators run on these same loops. The serial ones can also be called from
inside an ``@njit`` function.
"""

from fastsgd._sgd.shuffle import shuffled_order
from fastsgd._sgd.state import State
from fastsgd.kernels._arguments import prepare
from fastsgd.kernels._public import full_batch_step, minibatch_epoch, parallel_epoch, sgd_epoch

__all__ = [
    "State",
    "full_batch_step",
    "minibatch_epoch",
    "parallel_epoch",
    "prepare",
    "sgd_epoch",
    "shuffled_order",
]
