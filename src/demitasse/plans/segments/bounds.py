"""Plans that check lengths, offsets and ids, and turn each into offsets."""

from __future__ import annotations

from typing import Any

from demitasse.errors import BadValue, Error
from demitasse.ir.dtypes import counting
from demitasse.ir.ragged import IndexBounds, Ragged
from demitasse.jit.compiler import Buffer
from demitasse.jit.sizes import maximum
from demitasse.jit.types import I64
from demitasse.kernels.cpu import indices, sort
from demitasse.kernels.cpu.tasks import Offsets
from demitasse.plans import integers
from demitasse.plans.integers import Linked
from demitasse.plans.plan import Plan, Reader, Tensor


def offsets_of(
    plan: Plan, ragged: Ragged, bounds: Tensor, checked: Tensor, out: Buffer | None = None
) -> Offsets:
    """The offsets of any grouping but ids."""
    kind, count, rows = ragged.grouping.kind, ragged.segments, ragged.rows
    if kind == "segments":
        return Offsets(count, checked.buffer)
    if kind not in ("lengths", "offsets"):
        return Offsets(count, None, rows // maximum(count, 1))
    out = out or plan.scratch(counting(rows), count + 1)
    source, parts = integers.flat(plan, bounds), integers.cut(bounds.size)

    def fault(position: int, read: Reader) -> Error | None:
        word = _fault_of_lengths if kind == "lengths" else _fault_of_offsets
        return word(ragged, position, read(bounds))

    if kind == "offsets":
        plan.launch(indices.check_offsets, parts.tasks, parts, source, rows, out, faults=[fault])
    else:
        totals = plan.scratch(I64, parts.tasks)
        plan.launch(indices.total_lengths, parts.tasks - 1, parts, source, rows, totals)
        plan.launch(
            indices.sum_lengths, parts.tasks, parts, source, rows, totals, out, faults=[fault]
        )
    return Offsets(count, out)


def _fault_of_lengths(ragged: Ragged, position: int, lengths: Any) -> Error:
    if lengths.size and lengths.min() < 0:
        first = int((lengths < 0).argmax())
        return BadValue(f"lengths[{first}] is {lengths[first]}, but lengths cannot be negative")
    total = sum(lengths.tolist())
    rule = "that does not fit in 64 bits" if total > I64.highest else ragged.size_text
    return BadValue(f"lengths add up to {total}, but {rule}")


def _fault_of_offsets(ragged: Ragged, position: int, offsets: Any) -> Error:
    value = offsets[position]
    if position == 0 and value != 0:
        rule = "offsets must start at 0"
    elif (falls := offsets[1:] < offsets[:-1]).any():
        position = int(falls.argmax()) + 1
        value, before = offsets[position], offsets[position - 1]
        rule = f"offsets[{position - 1}] is {before} and offsets cannot fall"
    elif value > ragged.rows:
        rule = ragged.size_text
    else:
        rule = f"offsets must end at the row count and {ragged.size_text}"
        rule += " (for the starts alone, use Segments.from_starts)"
    return BadValue(f"offsets[{position}] is {value}, but {rule}")


def limits_of(plan: Plan, ragged: Ragged, lengths: Tensor) -> Buffer:
    """The checked `lengths` of a reduction over whole axes."""
    linked = Linked.of(plan, IndexBounds("lengths", ragged.rows + 1, None, ""), lengths, "")

    def fault(position: int, read: Reader) -> Error:
        name, value = integers.entry("lengths", lengths, position, read)
        return BadValue(f"{name} is {value}, but must be from 0 to the axis size, {ragged.rows}")

    parts = integers.cut(lengths.size)
    plan.launch(indices.check_lookup, parts.tasks, parts, linked.lookup, faults=[fault])
    return linked.buffer


def try_as_sorted(plan: Plan, ids: Linked, offsets: Buffer) -> Buffer:
    """Check the ids and fill `offsets`, unless they are out of order: then set the flag given."""
    unsorted, parts = plan.flag(), integers.cut(ids.tensor.size)
    keys = sort.Keys(ids.lookup, unchecked=True)
    plan.launch(
        sort.bound_sorted, parts.tasks, parts, keys, offsets, unsorted, faults=[ids.first_fault]
    )
    return unsorted
