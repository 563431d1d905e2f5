"""The names of `torch_scatter.utils`. TorchScript compiles this as it stands."""

from torch import Tensor

__all__ = ["broadcast"]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` in the shape of `other`: along `dim` if it is 1-D, otherwise along the leading axes."""
    before = (dim + other.dim() if dim < 0 else dim) if src.dim() == 1 else 0
    for axis in range(max(other.dim() - src.dim(), before)):
        src = src.unsqueeze(0 if axis < before else -1)
    return src.expand_as(other)
