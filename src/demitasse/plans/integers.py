"""Arrays of indices, ids and lengths: how a plan reads them, and words their faults."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from demitasse.errors import BadIndex, Error
from demitasse.ir.ragged import IndexBounds
from demitasse.ir.strides import collapse
from demitasse.jit.compiler import Buffer
from demitasse.jit.sizes import maximum
from demitasse.jit.types import I32, I64
from demitasse.kernels.cpu import indices
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.walk import Lookup
from demitasse.plans.plan import TASK_ELEMENTS, Plan, Reader, Tensor


def cut(count: int) -> Partition:
    """Tasks for a light pass over integers: always one at least, and never very many."""
    each = maximum(TASK_ELEMENTS, (count + 255) // 256)
    return Partition(count, each, maximum((count + each - 1) // each, 1))


def flat(plan: Plan, tensor: Tensor) -> Buffer:
    """Integers as consecutive, native int32 or int64: a copy, unless they are so already."""
    buffer = tensor.buffer
    sizes, (strides,) = collapse(tensor.shape, [tensor.strides])
    if buffer.type in (I32, I64) and not buffer.swapped and strides in ([], [buffer.type.size]):
        return buffer
    copy, parts = plan.scratch(I64, tensor.size), cut(tensor.size)
    plan.launch(
        indices.widen_integers, parts.tasks, parts, buffer, tuple(sizes), tuple(strides), copy
    )
    return copy


def entry(name: str, tensor: Tensor, position: int, read: Reader) -> tuple[str, int]:
    """The name and the value of one element, such as `indices[2, 5]`."""
    where = np.unravel_index(position, tensor.shape)
    return f"{name}[{', '.join(map(str, where))}]" if where else name, int(read(tensor)[where])


class Linked(NamedTuple):
    """Such an array in a plan."""

    link: IndexBounds
    tensor: Tensor
    buffer: Buffer
    #: Its name among the places of a kernel's operands.
    place: str

    @classmethod
    def of(cls, plan: Plan, link: IndexBounds, tensor: Tensor, place: str = "") -> Linked:
        return cls(link, tensor, flat(plan, tensor), place)

    @property
    def lookup(self) -> Lookup:
        return Lookup(self.place, self.buffer, self.link.bound, self.link.skip)

    def check(self, plan: Plan) -> None:
        parts = cut(self.tensor.size)
        plan.launch(indices.check_lookup, parts.tasks, parts, self.lookup, faults=[self.fault])

    def fault(self, position: int, read: Reader) -> Error | None:
        link = self.link
        name, value = entry(link.name, self.tensor, position, read)
        if value == link.skip or 0 <= value < link.bound:
            return None
        rule = f"{link.name} cannot be negative" if value < 0 and not link.wrapped else link.rule
        return BadIndex(f"{name} is {value}, but {rule}")

    def first_fault(self, position: int, read: Reader) -> Error | None:
        """For kernels that may stop early, and so miss a fault before the one they report."""
        values = read(self.tensor).reshape(-1)[: position + 1].tolist()
        bound, skip = self.link.bound, self.link.skip
        bad = (i for i, value in enumerate(values) if value != skip and not 0 <= value < bound)
        return self.fault(next(bad, position), read)
