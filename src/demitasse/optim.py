"""Optimizers that update a parameter and its state in place, from a dense or sparse gradient."""

# `make generate` writes the rest.
from demitasse.ops.optim import adagrad, adam, rowwise_adagrad, sgd

__all__ = [
    "adagrad", "adam", "rowwise_adagrad", "sgd",
]  # fmt: skip
