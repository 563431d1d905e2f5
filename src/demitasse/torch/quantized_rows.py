"""`demitasse.torch.QuantizedRows`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from demitasse.ir.containers import Packing
from demitasse.ops.calls import Call
from demitasse.ops.reductions import embedding_bag
from demitasse.torch.library import binding_of, invoke

_BAG = binding_of(embedding_bag)


class QuantizedRows(NamedTuple):
    """A table quantized row by row, to use as `data` or `table`. It reads as float32.

    It is `demitasse.QuantizedRows` with a tensor for its bytes, which a module can keep as a
    buffer. Each call checks that the three fields agree.
    """

    data: Tensor
    bits: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        """That of the table it stands for."""
        return self.data.shape[0], self.width

    def dequantize(self) -> Tensor:
        """The whole table as float32."""
        rows = torch.arange(self.data.shape[0], device=self.data.device)
        call = Call(_BAG, {"reduce": "sum"}, ["table", "indices"], Packing(self.bits, self.width))
        return invoke(call, [self.data, rows[:, None]])[0]


QuantizedRows.__module__ = "demitasse.torch"
