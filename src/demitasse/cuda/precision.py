"""cuBLAS under our rules: full precision, and exact integers.

PyTorch's settings for it are the whole process's, and some cannot be put back as they were. So
they are only read, and the operands are widened until no setting can cost precision.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from demitasse.cuda.tensors import TO_NUMPY, working
from demitasse.ir import dtypes
from demitasse.ir.dtypes import DType
from demitasse.jit.types import F32, F64, I64


def product(
    function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, dtype: DType, depth: int
) -> Tensor:
    """A function that sums up to `depth` products by `matrices`, for a result of this dtype."""
    type = dtypes.working(dtype, TO_NUMPY[a.dtype], TO_NUMPY[b.dtype])
    with torch.autocast(a.device.type, enabled=False):
        if not type.is_float:
            return _by_digits(function, a, b, depth)
        if type == F32 and a.dtype == b.dtype and a.dtype in (torch.float16, torch.bfloat16):
            return function(a, b)
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            type = F64
        return function(working(a, type), working(b, type))


def matrices(a: Tensor, b: Tensor) -> Tensor:
    """A batch of matrix products. Those of halves are summed in float32, and stay so."""
    if a.itemsize > 2:
        return torch.bmm(a, b)
    if _widens_halves(a.device):
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(a.float(), b.float())  # TF32 holds any half exactly.


def _widens_halves(device: torch.device) -> bool:
    """Whether cuBLAS can give float32 results of halves."""
    if device.type != "cuda" or torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _by_digits(function: Callable[..., Tensor], a: Tensor, b: Tensor, depth: int) -> Tensor:
    """The libraries have no integers, so these go in digits whose sums float64 holds exactly."""
    size = (53 - depth.bit_length()) // 2

    def digits(x: Tensor) -> list[tuple[int, Tensor]]:
        whole, shifts = working(x, I64), range(0, 8 * x.itemsize, size)
        low = [(shift, whole >> shift & (1 << size) - 1) for shift in shifts[:-1]]
        return [(shift, each.double()) for shift, each in [*low, (shifts[-1], whole >> shifts[-1])]]

    of_b = digits(b)
    terms = (function(x, y).long() << i + j for i, x in digits(a) for j, y in of_b if i + j < 64)
    return sum(terms, start=next(terms))
