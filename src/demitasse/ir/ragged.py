"""The ways of saying which rows belong together."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from demitasse.errors import BadValue
from demitasse.ir.arguments import plural
from demitasse.ir.dtypes import require_integers
from demitasse.ir.spec import Shaped
from demitasse.ir.strides import contiguous_strides


class IndexBounds(NamedTuple):
    """The rule for an array of indices or ids."""

    name: str
    bound: int
    skip: int | None
    #: What sets the bound, as in "data has {bound} {row|rows}". `{last}` is one less.
    reason: str
    #: Those that count from the end have been made positive, so any other is too far back.
    wrapped: bool = False

    @property
    def rule(self) -> str:
        """The reason in words."""
        text = re.sub(r"{(\w+)\|(\w+)}", r"\1" if self.bound == 1 else r"\2", self.reason)
        return text.replace("{bound}", str(self.bound)).replace("{last}", str(self.bound - 1))


#: The end of the usual reason, which starts with the name of an array.
HAS_ROWS = " has {bound} {row|rows}"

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


WHOLE, LENGTHS, OFFSETS = Grouping("whole"), Grouping("lengths"), Grouping("offsets")


class Ragged(NamedTuple):
    """Rows in segments. It goes with the three arrays of its grouping, then one for each link."""

    #: The shape of all the rows together, as if they had been gathered.
    shape: tuple[int, ...]
    #: The axes that count rows: `span` of them, from `axis` on.
    axis: int
    span: int
    grouping: Grouping
    links: tuple[IndexBounds, ...] = ()
    #: The argument that sets the number of rows.
    subject: str = "data"
    #: The rule for the ids, where they are another argument in disguise.
    ids_as: IndexBounds | None = None

    @classmethod
    def checked(
        cls,
        shape: tuple[int, ...],
        axis: int,
        span: int,
        grouping: Grouping,
        bounds: Shaped | None,
        links: tuple[IndexBounds, ...] = (),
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
    def id_link(self) -> IndexBounds:
        if self.ids_as is not None:
            return self.ids_as
        reason = "there {is|are} {bound} {segment|segments}"
        return IndexBounds("ids", self.segments, self.grouping.ignore_id, reason)
