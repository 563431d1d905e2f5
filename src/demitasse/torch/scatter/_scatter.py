"""`scatter` and its spellings: an index in any order, along any axis."""

from __future__ import annotations

from torch import Tensor

from demitasse.ir.arguments import choice
from demitasse.torch.checks import checked
from demitasse.torch.portable import portable
from demitasse.torch.scatter._groups import by_index
from demitasse.torch.scatter._reductions import REDUCERS, extreme, reduced


@portable
def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the elements of `src` that share an index along `dim`.

    Args:
        src: The values.
        index: The group of each. If 1-D it lies along `dim`, otherwise along the leading axes.
        dim: The axis to reduce.
        out: A tensor to hold the result. Its old contents take part.
        dim_size: The number of groups. By default that of `out`, or the largest index plus one.
        reduce: sum (or add), mul, mean, min or max. An empty group gives 0, or 1 for mul.
    """
    if type(reduce) is not str or reduce not in REDUCERS:
        checked("scatter", choice, reduce, "reduce", REDUCERS)
    return reduced(by_index("scatter", src, index, dim, out, dim_size), reduce, out, "floor")


@portable
def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The sum of each group. See `scatter`."""
    return reduced(by_index("scatter", src, index, dim, out, dim_size), "sum", out, "floor")


@portable
def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The product of each group. See `scatter`."""
    return reduced(by_index("scatter", src, index, dim, out, dim_size), "mul", out, "floor")


@portable
def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """The mean of each group, rounded down for integers. See `scatter`."""
    return reduced(by_index("scatter", src, index, dim, out, dim_size), "mean", out, "floor")


@portable
def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The least of each group and its position along `dim`, or 0 and `src.size(dim)`."""
    return extreme(by_index("scatter_min", src, index, dim, out, dim_size), "min", out)


@portable
def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The largest of each group and its position along `dim`, or 0 and `src.size(dim)`."""
    return extreme(by_index("scatter_max", src, index, dim, out, dim_size), "max", out)


scatter_add = scatter_sum
