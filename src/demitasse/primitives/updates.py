"""`InplaceUpdate`: arrays replaced in place by formulas, as in an optimizer's step or a scatter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from demitasse.errors import BadValue
from demitasse.ir.arguments import plural
from demitasse.ir.dtypes import real, require_integers
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.ragged import HAS_ROWS, IndexBounds
from demitasse.ir.spec import Cost, Spec, bytes_of, total
from demitasse.kernels.cpu.operands import POSITION, SEGMENT
from demitasse.kernels.cpu.update import TABLE
from demitasse.kernels.formula import Formula
from demitasse.plans.integers import Linked
from demitasse.plans.plan import Plan, Tensor
from demitasse.plans.updates import revise_rows


@dataclass(frozen=True)
class InplaceUpdate(Movement):
    """Inputs: an array for each name, the indices, and the segment of each position."""

    formulas: tuple[Formula, ...]
    names: tuple[str, ...]
    #: How many of the targets the indices choose rows of.
    tables: int

    def places(self, inputs: Arrays) -> list[str]:
        places = [TABLE] * self.tables + [POSITION] * (len(self.names) - self.tables)
        if inputs[-1] is not None:
            places[len(self.formulas)] = SEGMENT
        return places

    def positions(self, inputs: Arrays) -> int:
        shape: Sequence[int] = inputs[0].shape[:1] if inputs[-2] is None else inputs[-2].shape
        return math.prod(shape)

    def link(self, name: str, inputs: Arrays) -> IndexBounds:
        """The rule for the indices or the segments."""
        number = 0 if name == "indices" else len(self.formulas)
        return IndexBounds(name, inputs[number].shape[0], None, self.names[number] + HAS_ROWS)

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        (rows, width), positions = inputs[0].shape, self.positions(inputs)
        for name, array in ("indices", inputs[-2]), ("segments", inputs[-1]):
            if array is not None:
                require_integers(array.dtype, name)
                if math.prod(array.shape) != positions:
                    raise BadValue(f"{name} has shape {array.shape}, but needs {positions} entries")
        for name, array, place in zip(self.names, inputs, self.places(inputs), strict=False):
            real(array.dtype, name)
            if place == POSITION and not array.shape:
                continue
            count = {TABLE: rows, POSITION: positions, SEGMENT: array.shape[0]}[place]
            if array.shape not in ((count, width), (count, 1)):
                wanted = f"{plural(count, 'row')} of {plural(width, 'element')}"
                raise BadValue(f"{name} has shape {array.shape}, but needs {wanted}")
        return [Spec(array.shape, array.dtype) for array in inputs[: len(self.formulas)]]

    def cost(self, inputs: Arrays) -> Cost:
        count, positions = len(self.formulas), self.positions(inputs)
        touched = bytes_of(*(Spec((positions, a.shape[1]), a.dtype) for a in inputs[:count]))
        steps = set[Formula]().union(*(formula.steps() for formula in self.formulas))
        flops = len(steps) * positions * inputs[0].shape[1]
        return Cost(flops, total(touched, bytes_of(*inputs[count:])), touched, bytes_of(inputs[0]))

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        *tensors, indices, segments = inputs

        def checked(name: str, tensor: Tensor) -> Linked:
            linked = Linked.of(plan, self.link(name, inputs), tensor)
            linked.check(plan)
            return linked

        revise_rows(
            plan,
            self.formulas,
            list(zip(tensors, self.places(inputs), strict=True)),
            (self.positions(inputs), inputs[0].shape[1]),
            indices and checked("indices", indices).lookup,
            segments and checked("segments", segments).buffer,
            may_repeat=True,
        )
