"""The names of `torch_scatter.composite`."""

from demitasse.torch.scatter._composite import (
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
)
from demitasse.torch.scatter.composite import logsumexp, softmax, std

__all__ = [
    "logsumexp",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_softmax",
    "scatter_std",
    "softmax",
    "std",
]
