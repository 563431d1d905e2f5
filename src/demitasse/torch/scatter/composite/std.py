"""The names of `torch_scatter.composite.std`."""

from demitasse.torch.scatter._composite import scatter_std

__all__ = ["scatter_std"]
