"""Optimizers that update a parameter and its state in place, from a dense or sparse gradient."""

from types import NoneType

from demitasse.eager.front import publish
from demitasse.ops import optim as _definitions

__all__ = ["adagrad", "adam", "rowwise_adagrad", "sgd"]

sgd = publish(_definitions.sgd, NoneType, __name__)
adagrad = publish(_definitions.adagrad, NoneType, __name__)
rowwise_adagrad = publish(_definitions.rowwise_adagrad, NoneType, __name__)
adam = publish(_definitions.adam, NoneType, __name__)
