"""The names of `torch_scatter.composite.logsumexp`."""

from demitasse.torch.scatter._composite import scatter_logsumexp

__all__ = ["scatter_logsumexp"]
