"""The three steps of a reduction whose rows have several owners.

`Deal` cuts bags into a share for each owner, `PartialReduce` reduces shares as far as their
reducer's summary, and `Merge` finishes each bag from the summaries of its shares.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from demitasse import ir
from demitasse.ir.dtypes import INT64, DType, counting, dtype_of
from demitasse.ir.primitive import Arrays, Movement
from demitasse.ir.ragged import Ragged
from demitasse.ir.spec import Spec
from demitasse.jit.sizes import maximum, minimum
from demitasse.jit.types import I64, Type
from demitasse.kernels import formula as f
from demitasse.kernels.cpu import shards
from demitasse.kernels.cpu.evaluate import Summand
from demitasse.kernels.cpu.reducers import Reducer
from demitasse.kernels.cpu.summaries import Field
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.formula import Formula
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Tensor
from demitasse.plans.segments import schedules
from demitasse.plans.segments.walks import Walker
from demitasse.primitives.segments.gather_apply import SegmentFormulas


@dataclass(frozen=True)
class Deal(Movement):
    """Inputs: the arrays of `ragged`, whose one link is the indices.

    Outputs: each owner's number of indices and of shares, then the arrays of `shards.Dealt`, of
    which the 1-D ones are longer than need be. No dtype that travels depends on the batch.
    """

    ragged: Ragged
    owners: int
    gives_positions: bool

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        count, bags, owners = self.ragged.rows, self.ragged.segments, self.owners
        row = dtype_of(counting(self.ragged.links[0].bound // owners))
        shares, place = minimum(count, bags * owners), dtype_of(counting(count))
        dealt = [Spec(count, row), *[Spec(shares, INT64)] * 2, Spec((bags, owners), place)]
        return [Spec((owners, 2), INT64), *dealt, *[Spec(count, place)] * self.gives_positions]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        count, bags, owners = self.ragged.rows, self.ragged.segments, self.owners
        totals, *buffers = (output.buffer for output in outputs)
        walker, dealt = Walker(plan, self.ragged, inputs), shards.Dealt(*buffers)
        if walker.ids is not None:  # The rows of an ignored id are never visited.
            walker.check_links()
        cut = Partition.of(
            bags, maximum(TASK_ELEMENTS * bags // (count + bags * owners + 1), bags // 256)
        )
        tallies, indices = plan.scratch(I64, 2 * cut.tasks * owners), walker.links[0].lookup
        for ordering in filter(None, walker.orderings()):
            given = shards.Bags(cut, *ordering, indices, shards.Owners(owners))
            faults = walker.faults
            plan.launch(shards.count_shares, cut.tasks, given, dealt.shares, tallies, faults=faults)
            plan.launch(shards.place_shares, 1, cut.tasks, owners, tallies, totals)
            plan.launch(shards.deal_indices, cut.tasks, given, tallies, count, dealt, faults=faults)


@dataclass(frozen=True)
class PartialReduce(Movement):
    """Inputs: one array for each place, then the arrays of `ragged`. Outputs: the fields."""

    formula: Formula
    #: That of a weighted mean.
    weight: Formula | None
    places: tuple[str, ...]
    ragged: Ragged
    type: Type
    reducer: Reducer

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        shape, dtype = self.ragged.reduced_shape, dtype_of(self.type)
        kinds = {
            "value": Spec(shape, dtype),
            "position": Spec(shape, INT64),
            "weight": Spec((shape[0], 1), dtype),
        }
        return [kinds[role] for role in self.reducer.fields]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        if outputs:
            walker = Walker(plan, self.ragged, inputs[len(self.places) :])
            operands = dict(enumerate(map(walker.operand, inputs, self.places)))
            formula, weight = self.formula.replace(operands), self.weight
            summand = Summand(
                (formula,), self.type, walker.position_type, weight and weight.replace(operands)
            )
            schedules.summarise_rows(walker, self.reducer, summand, outputs)


@dataclass(frozen=True)
class Merge(Movement):
    """Inputs, all row-major: the shares of each bag, their lengths, and the fields."""

    reducer: Reducer
    width: int
    dtype: DType
    #: An integer, or a float in hexadecimal, so that equal operators mean equal bits.
    fill: int | str = 0

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec((inputs[0].shape[0], self.width), self.dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        (shares, lengths, *tensors), reducer = inputs, self.reducer
        pairs = zip(tensors, reducer.fields, strict=True)
        fields = tuple([Field(tensor.buffer, role != "weight") for tensor, role in pairs])
        partials = shards.Partials(fields, lengths.buffer, self.width)
        bags, owners = shares.shape
        cut = Partition.of(bags, TASK_ELEMENTS // (self.width * owners))
        fill = float.fromhex(self.fill) if isinstance(self.fill, str) else self.fill
        arguments = cut, shares.buffer, owners, partials, reducer, fill, outputs[0].buffer
        plan.launch(shards.merge_shares, cut.tasks, *arguments)


class ShareTerms(SegmentFormulas):
    """Terms whose segments are an owner's shares."""

    def summarise(
        self, formula: Formula, reducer: Reducer, weight: Formula | None = None
    ) -> tuple[Arrays, int]:
        """The fields of each share's summary, and the width of the result that they are for."""
        used, ragged = sorted(formula.operands()), self._narrowed(formula)
        numbers = {old: f.operand(new) for new, old in enumerate(used)}
        formulas = formula.replace(numbers), weight and weight.replace(numbers)
        places = tuple([self._sources[number].place for number in used])
        op = PartialReduce(*formulas, places, ragged, self._type, reducer)
        inputs = [*(self._arrays[number] for number in used), *self._structure]
        return ir.apply(op, inputs), ragged.shape[1]
