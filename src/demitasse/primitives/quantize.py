"""Packing rows, and unpacking them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demitasse.errors import BadValue, Error
from demitasse.ir.containers import Packing
from demitasse.ir.dtypes import FLOAT32, UINT8, real
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.ragged import Grouping, Ragged
from demitasse.ir.spec import Cost, Spec, bytes_of, elements
from demitasse.jit.types import F32
from demitasse.kernels import formula
from demitasse.kernels.cpu import quantize
from demitasse.kernels.cpu.operands import POSITION, Codes, Operand
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans.layout import stride_kind
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Reader, Tensor
from demitasse.primitives.segments.gather_apply import GatherApplyReduce, Source


def dequantizing(rows: int, packing: Packing) -> GatherApplyReduce:
    """The operator whose inputs are packed rows and three absent arrays."""
    ragged = Ragged((rows, packing.width), 0, 1, Grouping("whole", 1))
    sources = (Source(POSITION, packing),)
    return GatherApplyReduce(
        formula.operand(0), sources, ragged, F32, None, Spec(ragged.shape, FLOAT32)
    )


@dataclass(frozen=True)
class Quantize(Movement):
    bits: int
    is_compact: bool = False
    #: Give Caffe2's bytes even for rows of tiny values, which it flattens.
    as_caffe2: bool = False
    #: Narrow the range of a row where that lowers its error.
    searches: bool = False

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        (table,) = inputs
        real(table.dtype, "table")
        if len(table.shape) != 2:
            raise BadValue(f"table has shape {tuple(table.shape)}, but must be 2-D")
        return [
            Spec(
                (table.shape[0], Packing(self.bits, table.shape[1], self.is_compact).row_bytes),
                UINT8,
            )
        ]

    def cost(self, inputs: Arrays) -> Cost:
        return Cost(elements(inputs[0].shape, 4), bytes_of(*inputs), bytes_of(*self.shapes(inputs)))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (table,), (out,) = inputs, outputs
        rows, width = table.shape
        trailer = Packing(self.bits, width, self.is_compact).trailer
        column = stride_kind(table.strides[1], table.buffer)
        operand = Operand(table.buffer, POSITION, (), (table.strides[0],), column)

        def fault(row: int, read: Reader) -> Error:
            values = read(table)[row].astype(np.float64)
            if not (finite := np.isfinite(values)).all():
                first = int(finite.argmin())
                return BadValue(f"table[{row}, {first}] is {values[first]}, but must be finite")
            return BadValue(
                f"table[{row}] runs from {values.min()} to {values.max()}, but with {self.bits} "
                f"bits a row's minimum and step must fit in {trailer.name}"
            )

        cut, codes = (
            Partition.of(rows, TASK_ELEMENTS // (width + 16)),
            Codes(self.bits, aligned=True),
        )
        style = quantize.Style(trailer, self.as_caffe2, self.searches)
        arguments = cut, operand, width, codes, style, out.buffer, out.shape[1]
        plan.launch(quantize.quantize_rows, cut.tasks, *arguments, faults=[fault])
