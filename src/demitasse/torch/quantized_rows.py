"""`demitasse.torch.QuantizedRows`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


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
        from demitasse.torch.functions import embedding_bag

        rows = torch.arange(self.data.shape[0], device=self.data.device)
        return embedding_bag(self, rows[:, None], "sum")


QuantizedRows.__module__ = "demitasse.torch"
