"""Plans for the stable sort of positions by id."""

from __future__ import annotations

from typing import NamedTuple

from demitasse.ir.dtypes import counting
from demitasse.jit.compiler import Buffer
from demitasse.jit.sizes import exceeds, maximum, minimum, pin
from demitasse.jit.types import I64, U8
from demitasse.kernels.cpu import sort
from demitasse.kernels.cpu.tasks import Partition
from demitasse.kernels.cpu.walk import Lookup
from demitasse.plans import integers
from demitasse.plans.integers import Linked
from demitasse.plans.plan import TASK_ELEMENTS, Plan

#: Each bucket is a stream of writes. Over 512 outrun the cache, and pay only in a lone pass.
_MOST_BITS, _MOST_BUCKETS = 9, 2048


class _Scheme(NamedTuple):
    passes: int
    bits: int
    buckets: int
    parts: Partition
    table: Buffer
    #: 1 if the entries outgrow the cache.
    is_large: int

    @classmethod
    def of(cls, plan: Plan, ids: Linked) -> _Scheme:
        count, bound = ids.tensor.size, ids.link.bound
        passes, bits, buckets = 1, _MOST_BUCKETS.bit_length(), bound + 1
        if buckets > _MOST_BUCKETS:
            most = minimum(maximum(count.bit_length() - 2, 6), _MOST_BITS)
            passes = pin((bound.bit_length() + most - 1) // most)
            bits = (bound.bit_length() + passes - 1) // passes
            buckets = 1 << bits
        # Parts with few entries to a bucket would write to each other's cache lines.
        least = maximum(16 * buckets, 1 << (14 if plan.threads < 8 else 11))
        tasks = minimum(maximum(count // least, 1), 64)
        tasks -= tasks % plan.threads * exceeds(tasks, plan.threads)
        parts = Partition.of(count, (count + tasks - 1) // tasks)
        cached = plan.target.l2_bytes // (counting(bound).size + counting(count).size)
        table = plan.scratch(counting(count), parts.tasks * buckets)
        return cls(passes, bits, buckets, parts, table, exceeds(count, cached))

    def place(self, plan: Plan, ids: Linked, keys: sort.Keys, number: int) -> sort.Digit:
        """The first half of a pass."""
        digit = sort.Digit(number * self.bits, (1 << self.bits) - 1, self.buckets, self.table)
        parts = self.parts
        plan.launch(sort.count_digits, parts.tasks, parts, keys, digit, faults=[ids.fault])
        plan.launch(sort.place_digits, 1, parts.tasks, digit)
        return digit

    def move_singly(
        self, plan: Plan, keys: sort.Keys, digit: sort.Digit, *outs: Buffer | None
    ) -> None:
        parts = self.parts
        plan.launch(sort.move_singly, parts.tasks, parts, keys, digit, *outs, self.is_large)

    def run(self, plan: Plan, ids: Linked, order: Buffer, veto: Lookup | None = None) -> sort.Keys:
        count, bound, parts = ids.tensor.size, ids.link.bound, self.parts
        # Passes alternate between two pairs of arrays, and end in the first.
        pairs = [(plan.scratch(counting(bound), count), order)]
        if self.passes > 1:
            pairs.append((plan.scratch(counting(bound), count), plan.scratch(order.type, count)))
        keys, positions = sort.Keys(ids.lookup, True, veto), None
        for number in range(self.passes):
            digit = self.place(plan, ids, keys, number)
            moved = pairs[(self.passes - 1 - number) % 2]
            if self.passes == 1:
                self.move_singly(plan, keys, digit, *moved)
            else:
                queues = plan.private(U8, sort.queue_bytes(self.buckets, moved))
                arguments = parts, keys, digit, positions, moved, queues
                plan.launch(sort.move_in_runs, parts.tasks, *arguments)
            keys, positions = sort.Keys(Lookup("", moved[0], bound, None)), moved[1]
        return keys


def _room_for_order(plan: Plan, ids: Linked) -> Buffer:
    return plan.scratch(counting(ids.tensor.size), ids.tensor.size)


def sort_positions(
    plan: Plan, ids: Linked, order: Buffer | None = None, veto: Lookup | None = None
) -> tuple[sort.Keys, Buffer]:
    """Check the ids and sort their positions: gives the sorted keys and the order."""
    order = order or _room_for_order(plan, ids)
    return _Scheme.of(plan, ids).run(plan, ids, order, veto), order


def sort_into_segments(
    plan: Plan, ids: Linked, offsets: Buffer, order: Buffer | None = None
) -> Buffer:
    """Check the ids, fill `offsets`, and give the order."""
    scheme, order = _Scheme.of(plan, ids), order or _room_for_order(plan, ids)
    if scheme.passes == 1 and ids.tensor.size:
        digit = scheme.place(plan, ids, keys := sort.Keys(ids.lookup, True), 0)
        plan.launch(sort.bound_buckets, 1, digit, ids.link.bound, offsets)
        scheme.move_singly(plan, keys, digit, None, order)
    else:
        keys, parts = scheme.run(plan, ids, order), integers.cut(ids.tensor.size)
        plan.launch(sort.bound_sorted, parts.tasks, parts, keys, offsets, None)
    return order


def count_distinct(plan: Plan, keys: sort.Keys, total: int) -> tuple[Partition, Buffer]:
    """Parts of sorted keys, and for each but the last, how many distinct ones start in it."""
    shares = plan.threads if plan.threads > 2 else 1  # Two would not repay the second pass.
    each = maximum(-(-total // shares), TASK_ELEMENTS // 4)
    parts = Partition(total, each, maximum(-(-total // each), 1))
    counts = plan.scratch(I64, parts.tasks)
    plan.launch(sort.count_distinct, parts.tasks - 1, parts, keys, counts)
    return parts, counts
