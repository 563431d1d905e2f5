"""`demitasse.optim` on tensors, and `torch.optim.Optimizer` classes over it."""

# `make generate` writes the rest.
from demitasse.ops import optim
from demitasse.torch.optimizers import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad, SparseAdam
from demitasse.torch.steps import bind

adagrad = bind(optim.adagrad)
adam = bind(optim.adam)
rowwise_adagrad = bind(optim.rowwise_adagrad)
sgd = bind(optim.sgd)

__all__ = [
    "SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad", "SparseAdam", "adagrad", "adam",
    "rowwise_adagrad", "sgd",
]  # fmt: skip
