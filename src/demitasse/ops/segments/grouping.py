"""The ways of saying which rows belong together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from demitasse.errors import BadType, BadValue, brief
from demitasse.jit.types import I64
from demitasse.kernels.cpu import indices
from demitasse.ops import integers
from demitasse.ops.arguments import integer, plural
from demitasse.ops.containers import SortedSegments
from demitasse.ops.dtypes import INT64, require_integers
from demitasse.ops.integers import Link
from demitasse.ops.operator import Arrays, Front, Movement
from demitasse.ops.plan import Plan, Tensor, contiguous_strides
from demitasse.ops.spec import Shaped, Spec

Kind: TypeAlias = Literal["lengths", "offsets", "ids", "segments", "even", "whole", "padded"]


class Grouping(NamedTuple):
    """How segments are given. It goes with three arrays: `bounds`, `offsets` and `order`.

    - `lengths`, `offsets`, `ids`: `bounds` is the caller's array of that name.
    - `segments`: `offsets` is checked. Unless the rows are in order, `order` sorts them and
      `bounds` holds their ids.
    - `even`: `count` segments of one length.
    - `whole`: one segment, and the result has no axis for it. `bounds`, if given, has the
      number of rows that count for each element of the result.
    - `padded`: the same, with a number for each item of the first axis.
    """

    kind: Kind
    #: The number of segments, where the caller or the values of `ids` tell it.
    count: int | None = None  # type: ignore[assignment]
    ignore_id: int | None = None
    #: The number of rows that `segments` was made for.
    rows: int | None = None

    @property
    def is_whole(self) -> bool:
        return self.kind in ("whole", "padded")

    def segments(self, bounds: Shaped | None) -> int | None:
        """Check `bounds` on its own, and give the number of segments."""
        if bounds is None or self.kind == "segments":
            return 1 if self.is_whole else self.count
        require_integers(bounds.dtype, "lengths" if self.is_whole else self.kind)
        if self.is_whole:
            return 1
        if len(bounds.shape) != 1:
            raise BadValue(f"{self.kind} has shape {bounds.shape}, but must be 1-D")
        if self.kind == "ids":
            return self.count
        count = bounds.shape[0] - int(self.kind == "offsets")
        if count < 0:
            raise BadValue("offsets is empty, but must have one entry more than there are segments")
        if self.count not in (None, count):
            given = plural(count, "segment")
            raise BadValue(f"num_segments is {self.count}, but {self.kind} describes {given}")
        return count

    def known_rows(self, bounds: Shaped | None) -> int | None:
        """The number of rows, where no value need be read for it."""
        return bounds.shape[0] if self.kind == "ids" and bounds is not None else self.rows


WHOLE, _LENGTHS, _OFFSETS = Grouping("whole"), Grouping("lengths"), Grouping("offsets")


def group(
    front: Front,
    lengths: Any,
    offsets: Any,
    ids: Any,
    segments: Any,
    num_segments: Any,
    ignore_id: Any,
    default_count: int | None = None,
) -> tuple[Grouping, tuple[Any, Any, Any]]:
    """Sort the public arguments for segments into a grouping and its three arrays."""
    if (lengths is None) + (offsets is None) + (ids is None) + (segments is None) != 3:
        ways = {"lengths": lengths, "offsets": offsets, "ids": ids, "segments": segments}
        given = " and ".join(name for name, value in ways.items() if value is not None)
        raise BadValue(f"give exactly one of {', '.join(ways)}, not {given or 'none'}")
    count = None if num_segments is None else integer(num_segments, "num_segments", 0)
    if ids is not None:
        ignore = None if ignore_id is None else integer(ignore_id, "ignore_id")
        ids = front.integers(ids, "ids")
        if count is None and (count := default_count) is None:
            largest = front.count(LargestId(ignore), (ids,))
            count = None if largest is None else largest + 1
        return Grouping("ids", count, ignore), (ids, None, None)
    if ignore_id is not None:
        raise BadValue(f"ignore_id is {brief(ignore_id)}, but goes only with ids")
    if lengths is not None:
        grouping = _LENGTHS if count is None else Grouping("lengths", count)
        return grouping, (front.integers(lengths, "lengths"), None, None)
    if offsets is not None:
        grouping = _OFFSETS if count is None else Grouping("offsets", count)
        return grouping, (front.integers(offsets, "offsets"), None, None)
    if not isinstance(segments, SortedSegments):
        raise BadType(f"segments is a {type(segments).__name__}, but must be a dm.Segments")
    held = len(segments._offsets) - 1
    if count not in (None, held):
        raise BadValue(f"num_segments is {count}, but segments holds {plural(held, 'segment')}")
    grouping = Grouping("segments", held, -1 if segments._ignored else None, segments._rows)
    starts = front.integers(segments._offsets, "segments")
    if segments._order is None:
        return grouping, (None, starts, None)
    ids, order = (front.integers(array, "segments") for array in (segments._ids, segments._order))
    return grouping, (ids, starts, order)


class Ragged(NamedTuple):
    """Rows in segments. It goes with the three arrays of its grouping, then one for each link."""

    #: The shape of all the rows together, as if they had been gathered.
    shape: tuple[int, ...]
    #: The axes that count rows: `span` of them, from `axis` on.
    axis: int
    span: int
    grouping: Grouping
    links: tuple[Link, ...] = ()
    #: The argument that sets the number of rows.
    subject: str = "data"
    #: The rule for the ids, where they are another argument in disguise.
    ids_as: Link | None = None

    @classmethod
    def checked(
        cls,
        shape: tuple[int, ...],
        axis: int,
        span: int,
        grouping: Grouping,
        bounds: Shaped | None,
        links: tuple[Link, ...] = (),
        subject: str = "data",
    ) -> Ragged:
        grouping = grouping._replace(count=grouping.segments(bounds))
        ragged = cls(shape, axis, span, grouping, links, subject)
        if grouping.is_whole and bounds is not None:
            ragged._check_limits(bounds.shape)
        elif (rows := grouping.known_rows(bounds)) is not None and rows != ragged.rows:
            raise BadValue(f"{grouping.kind} is for {plural(rows, 'row')}, but {ragged.size_text}")
        return ragged

    def _check_limits(self, shape: tuple[int, ...]) -> None:
        if self.span != 1:
            raise BadValue(f"num_dims is {self.span}, but must be 1 when lengths is given")
        padded = self.grouping.kind == "padded"
        wanted = self.kept[:1] if padded else self.kept
        if shape not in (wanted, (math.prod(wanted),)):
            each = "item of the batch" if padded else "element of the result"
            raise BadValue(
                f"lengths has shape {shape}, but needs an entry for each {each}: {wanted}"
            )

    @property
    def size_text(self) -> str:
        rows = plural(self.rows, "entry", "entries") if self.links else plural(self.rows, "row")
        return f"{self.subject} has {rows}"

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[self.axis : self.axis + self.span]

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @property
    def kept(self) -> tuple[int, ...]:
        return self.shape[: self.axis] + self.shape[self.axis + self.span :]

    @property
    def segments(self) -> int:
        if self.grouping.count is None:
            raise BadValue("num_segments must be given where the values of ids cannot be read")
        return self.grouping.count

    @property
    def is_mostly_empty(self) -> bool:
        """There are so many segments that whatever is kept for each would outweigh the rows."""
        return (self.grouping.count or 0) > 2 * self.rows + 1024

    @property
    def reduced_shape(self) -> tuple[Any, ...]:
        """The shape of a result with a row for each segment."""
        return self.with_rows(() if self.grouping.is_whole else (self.grouping.count,))

    def with_rows(self, rows: Sequence[Any]) -> tuple[Any, ...]:
        return (*self.shape[: self.axis], *rows, *self.shape[self.axis + self.span :])

    def split_strides(
        self, shape: Sequence[int], strides: Sequence[int], by_segment: bool
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """An array's strides over the kept axes and over the rows; 0 where it is broadcast."""
        steps = tuple([0 if n == 1 else step for n, step in zip(shape, strides, strict=True)])
        if by_segment and self.grouping.is_whole:
            return steps, (0,) * self.span
        if len(steps) != len(self.shape):  # One entry for each row.
            return (0,) * len(self.kept), contiguous_strides(self.row_shape, steps[0])
        stop = self.axis + self.span
        return steps[: self.axis] + steps[stop:], steps[self.axis : stop]

    @property
    def id_link(self) -> Link:
        if self.ids_as is not None:
            return self.ids_as
        count = self.segments
        reason = f"there {'is' if count == 1 else 'are'} {plural(count, 'segment')}"
        return Link("ids", count, self.grouping.ignore_id, reason)


@dataclass(frozen=True)
class LargestId(Movement):
    """The largest id that is not ignored, or -1."""

    ignore_id: int | None

    def shapes(self, inputs: Arrays) -> Sequence[Spec]:
        Grouping("ids").segments(inputs[0])
        return [Spec((), INT64)]

    def plan(self, plan: Plan, inputs: Arrays, outputs: Sequence[Tensor]) -> None:
        ids, parts = integers.flat(plan, inputs[0]), integers.cut(inputs[0].size)
        each = plan.scratch(I64, parts.tasks) if parts.tasks > 1 else outputs[0].buffer
        plan.launch(indices.largest_ids, parts.tasks, parts, ids, self.ignore_id, each)
        plan.launch(indices.largest_of, int(parts.tasks > 1), each, parts.tasks, outputs[0].buffer)
