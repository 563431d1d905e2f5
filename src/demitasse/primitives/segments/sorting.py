"""Operators on the description of segments alone. None has a gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from demitasse import ir
from demitasse.errors import BadValue, Error
from demitasse.ir.dtypes import INT64, counting, dtype_of, require_integers
from demitasse.ir.primitive import Array, Arrays, Movement
from demitasse.ir.ragged import Grouping, IndexBounds, Ragged
from demitasse.ir.spec import Spec
from demitasse.jit.types import I64
from demitasse.kernels.cpu import indices, sort
from demitasse.kernels.cpu.tasks import Partition
from demitasse.plans import integers
from demitasse.plans.integers import Linked
from demitasse.plans.plan import Plan, Reader, Tensor
from demitasse.plans.segments import bounds, radix


@dataclass(frozen=True)
class CheckRange(Movement):
    """Checks its one input against a link, and has no outputs."""

    link: IndexBounds

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        require_integers(inputs[0].dtype, self.link.name)
        return []

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        Linked.of(plan, self.link, inputs[0]).check(plan)


@dataclass(frozen=True)
class LargestId(Movement):
    """The largest id that is not ignored, or -1."""

    ignore_id: int | None

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        Grouping("ids").segments(inputs[0])
        return [Spec((), INT64)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        ids, parts = integers.flat(plan, inputs[0]), integers.cut(inputs[0].size)
        each, whole = plan.scratch(I64, parts.tasks), Partition(parts.tasks, parts.tasks, 1)
        plan.launch(indices.largest_ids, parts.tasks, parts, ids, self.ignore_id, each)
        plan.launch(indices.largest_ids, 1, whole, each, self.ignore_id, outputs[0].buffer)


@dataclass(frozen=True)
class MakeOffsets(Movement):
    """Checked offsets, from lengths or offsets."""

    ragged: Ragged

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(self.ragged.segments + 1, dtype_of(counting(self.ragged.rows)))]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        bounds.offsets_of(plan, self.ragged, inputs[0], inputs[0], outputs[0].buffer)


@dataclass(frozen=True)
class SortIds(Movement):
    """Offsets and order, from ids."""

    ragged: Ragged

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        dtype = dtype_of(counting(self.ragged.rows))
        return [Spec(self.ragged.segments + 1, dtype), Spec(self.ragged.rows, dtype)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        ids = Linked.of(plan, self.ragged.id_link, inputs[0])
        radix.sort_into_segments(plan, ids, *(output.buffer for output in outputs))


@dataclass(frozen=True)
class LabelRows(Movement):
    """The id of each row, from the `bounds` and `offsets` of rows that are in order."""

    ragged: Ragged
    #: Give each row's place in its segment instead.
    within: bool = False

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        ragged = self.ragged
        most = ragged.rows if self.within else ragged.segments
        return [Spec(ragged.rows, dtype_of(counting(most)))]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        offsets, parts = (
            bounds.offsets_of(plan, self.ragged, *inputs),
            integers.cut(self.ragged.rows),
        )
        plan.launch(indices.label_rows, parts.tasks, parts, offsets, outputs[0].buffer, self.within)


@dataclass(frozen=True)
class DistinctRows(Movement):
    """Groups positions by index, with a segment only for each index that occurs.

    Inputs: the indices, and optionally ids whose ignored positions are left out. Outputs: the
    distinct indices, their offsets (both longer than need be), the order, and their number.
    """

    link: IndexBounds
    id_link: IndexBounds

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        count = math.prod(inputs[0].shape)
        dtype = dtype_of(counting(count))
        return [Spec(count + 1, INT64), Spec(count + 1, dtype), Spec(count, dtype), Spec((), INT64)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        rows, ids = inputs
        distinct, offsets, order, count = (output.buffer for output in outputs)
        veto = None if ids is None else Linked.of(plan, self.id_link, ids).lookup
        keys, _ = radix.sort_positions(plan, Linked.of(plan, self.link, rows), order, veto)
        parts, counts = radix.count_distinct(plan, keys, rows.size)
        plan.launch(sort.bound_distinct, parts.tasks, parts, keys, counts, distinct, offsets, count)


@dataclass(frozen=True)
class CloseGaps(Movement):
    """Ids renumbered from 0 with none left out, so all below their count. Ignored ones are -1."""

    id_link: IndexBounds

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        return [Spec(inputs[0].shape, dtype_of(counting(inputs[0].shape[0])))]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        keys, order = radix.sort_positions(plan, Linked.of(plan, self.id_link, inputs[0]))
        parts, counts = radix.count_distinct(plan, keys, inputs[0].size)
        plan.launch(sort.rank_keys, parts.tasks, parts, keys, counts, order, outputs[0].buffer)


def labels_of(ragged: Ragged, structure: Arrays) -> Array:
    """The id of each row."""
    if structure[0] is not None and ragged.grouping.kind in ("ids", "segments"):
        return structure[0]
    return ir.apply(LabelRows(ragged._replace(links=())), structure[:2])[0]


def without_gaps(ragged: Ragged, ids: Array) -> tuple[Grouping, Arrays]:
    """A grouping of the same rows, and its arrays, with no more segments than there are rows."""
    ignored = None if ragged.grouping.ignore_id is None else -1
    (ranks,) = ir.apply(CloseGaps(ragged.id_link), (ids,))
    return Grouping("ids", ragged.rows, ignored), (ranks, None, None)


@dataclass(frozen=True)
class LastRun(Movement):
    """The last of ids that must start at 0 and rise with no gaps, or -1 if there are none."""

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        Grouping("ids").segments(inputs[0])
        return [Spec((), INT64)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        def fault(position: int, read: Reader) -> Error | None:
            ids, rule = read(inputs[0]).tolist(), "ids must start at 0 and rise by at most 1"
            for i in range(position, len(ids)):
                if ids[i] not in ((ids[i - 1], ids[i - 1] + 1) if i else (0,)):
                    return BadValue(f"ids[{i}] is {ids[i]}, but {rule}")
            return None

        ids, parts = integers.flat(plan, inputs[0]), integers.cut(inputs[0].size)
        plan.launch(indices.check_runs, parts.tasks, parts, ids, outputs[0].buffer, faults=[fault])


@dataclass(frozen=True)
class CountRows(Movement):
    """The number of rows that lengths or offsets claim. Whoever uses it checks them."""

    grouping: Grouping

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        self.grouping.segments(inputs[0])
        return [Spec((), INT64)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        given, count = integers.flat(plan, inputs[0]), inputs[0].size
        if self.grouping.kind == "offsets":
            given, count = given.bytes_on((count - 1) * given.type.size), 1
        plan.launch(indices.claimed_rows, 1, given, count, outputs[0].buffer)
