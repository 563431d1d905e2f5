"""`demitasse.optim`, on tensors."""

# `make generate` writes the rest.
from demitasse.ops import optim
from demitasse.torch.steps import bind

adagrad = bind(optim.adagrad)
adam = bind(optim.adam)
rowwise_adagrad = bind(optim.rowwise_adagrad)
sgd = bind(optim.sgd)

__all__ = [
    "adagrad", "adam", "rowwise_adagrad", "sgd",
]  # fmt: skip
