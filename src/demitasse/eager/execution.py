"""Running an operator on NumPy arrays: look its plan up, allocate, and replay."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from demitasse.eager.arrays import NumPyArray, address_of
from demitasse.errors import BadType, BadValue, TooLarge
from demitasse.ir.dtypes import UINT8, DType
from demitasse.ir.primitive import Primitive, check_out
from demitasse.ir.strides import contiguous_strides
from demitasse.jit import target
from demitasse.jit.machine import Halt, Machine
from demitasse.jit.program import ALIGNMENT
from demitasse.plans.plan import Plan

Inputs = Sequence[NumPyArray | None]

_allocate = np.empty
_ALIGNED_BYTES = 1 << 17


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


class Call(NamedTuple):
    plan: Plan
    #: The shape and dtype of each output that a run must allocate.
    fresh: list[tuple[tuple[int, ...], DType]]
    memory_bytes: int
    #: The outputs are so large that they should start on a cache line.
    aligns: bool


_KEPT_BYTES = 64 << 20
_idle: deque[Machine] = deque(maxlen=4)


def run_plan(plan: Plan, addresses: Sequence[int]) -> Halt | None:
    try:
        machine = _idle.pop()
    except IndexError:
        machine = Machine(lambda size: allocate_aligned((size,), UINT8))
    halt = machine.run_alone(plan, addresses)
    if machine.largest < _KEPT_BYTES:
        _idle.append(machine)
    return halt


@lru_cache(maxsize=1024)
def _prepare(kind: type, op: Primitive, out: Any, updates: bool, *layouts: Any) -> Call:
    """`kind` keys the cache too, since named tuples of different classes can be equal."""
    inputs = [layout and _Layout(*layout) for layout in layouts]
    specs = op.shapes(inputs)
    if out:
        check_out(out := _Layout(*out), specs[0])
    fresh: list[Any] = [] if out or updates else [(spec.shape, spec.dtype) for spec in specs]
    outputs = [out] if out else [_Layout(s, contiguous_strides(s, d.itemsize), d) for s, d in fresh]
    needed = room_for(fresh)
    plan = Plan(target.host(), len(inputs) + len(outputs), keeps_outputs=bool(out or updates))
    tensors = [each and plan.tensor(slot, *each) for slot, each in enumerate(inputs + outputs)]
    try:
        op.plan(
            plan,
            tensors[: len(inputs)],
            tensors[: len(specs)] if updates else tensors[len(inputs) :],
        )
    except (OverflowError, MemoryError):  # Of a size in an argument block, or of a table.
        raise _too_large(fresh, plan.scratch_bytes) from None
    if needed + (scratch := plan.scratch_bytes + plan.private_bytes) > _memory():
        raise _too_large(fresh, scratch)
    # Compiling can be interrupted, so none of it may come between writes to the caller's arrays.
    plan.finish(None if plan.keeps_outputs else op.cost(inputs).flops or 0)
    return Call(plan, fresh, plan.scratch_bytes, needed >= _ALIGNED_BYTES)


def room_for(fresh: Sequence[tuple[tuple[int, ...], DType]], most: int | None = None) -> int:
    """The bytes in new arrays of these shapes and dtypes, or an error if they cannot fit."""
    for shape, dtype in fresh:
        # NumPy too counts a size of 0 as 1 when it checks a shape.
        if math.prod(size or 1 for size in shape) * dtype.itemsize >= 1 << 62:
            raise _too_large(fresh, 0)
    needed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in fresh)
    if needed > (most or _memory()):
        raise _too_large(fresh, 0)
    return needed


def allocate_aligned(shape: tuple[int, ...], dtype: DType) -> NumPyArray:
    """NumPy aligns to 16 bytes, at which every store of a wide vector would touch two lines."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def run(op: Primitive, inputs: Inputs, out: Any = None, updates: bool = False) -> list[NumPyArray]:
    if out is not None:
        check_writable(out, "out")
        if overlaps(out, inputs):
            check_out(out, op.shapes(inputs)[0])
            out[...] = run(op, inputs)[0]
            return [out]
    key: list[Any] = [
        type(op),
        op,
        out is not None and (out.shape, out.strides, out.dtype),
        updates,
    ]
    addresses = []
    for array in inputs:
        if array is None:
            key.append(None)
            addresses.append(0)
        else:
            key.append((array.shape, array.strides, array.dtype))
            addresses.append(address_of(array))
    return launch(_prepare(*key), addresses, inputs.__getitem__, out)


def prepare(op: Primitive, inputs: Sequence[Any], updates: bool = False) -> Call:
    """For inputs that have a `shape`, `strides` and `dtype`, and need have no values yet."""
    layouts = [None if x is None else (x.shape, x.strides, x.dtype) for x in inputs]
    key: list[Any] = [type(op), op, False, updates, *layouts]
    return _prepare(*key)


def launch(
    call: Call,
    addresses: list[int],
    read: Callable[[int], Any],
    out: Any = None,
    allocate: Callable[[tuple[int, ...], DType], NumPyArray] | None = None,
) -> list[NumPyArray]:
    """`read` gives an input by its number, to word an error with.

    `allocate` makes large arrays, which must start on a cache line.
    """
    plan, fresh, needed, aligns = call
    outputs = [] if out is None else [out]
    try:
        for shape, dtype in fresh:
            outputs.append((allocate or allocate_aligned if aligns else _allocate)(shape, dtype))
        addresses += map(address_of, outputs)
        halt = run_plan(plan, addresses)
    except MemoryError:
        raise _too_large(fresh, needed) from None
    if halt:
        raise plan.explain(
            halt.step, halt.position, lambda tensor: read(plan.slot_of(tensor.buffer))
        )
    return outputs


def update(op: Primitive, inputs: Sequence[Any], names: Sequence[str]) -> None:
    targets = inputs[: len(names)]
    for number, (name, array) in enumerate(zip(names, targets, strict=True)):
        check_writable(array, name)
        for other, earlier in zip(names, targets[:number], strict=False):
            if np.may_share_memory(array, earlier) and np.shares_memory(array, earlier):
                raise BadValue(f"{name} shares memory with {other}, but each must have its own")

    def apart(array: NumPyArray | None) -> NumPyArray | None:
        return array.copy() if array is not None and overlaps(array, targets) else array

    run(op, [*targets, *map(apart, inputs[len(names) :])], updates=True)


def overlaps(array: NumPyArray, others: Inputs) -> bool:
    return any(other is not None and np.may_share_memory(array, other) for other in others)


def check_writable(array: Any, name: str) -> None:
    if not isinstance(array, np.ndarray):
        raise BadType(f"{name} is a {type(array).__name__}, but must be a NumPy array to write to")
    flags = array.flags
    if not (flags.c_contiguous or array.size == 0):
        check_distinct(array.shape, array.strides, array.itemsize, name)
    if not flags.writeable:
        raise BadValue(f"{name} is read-only, but must be writable")


def check_distinct(shape: Sequence[int], strides: Sequence[int], itemsize: int, name: str) -> None:
    reach = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < reach:
            raise BadValue(f"{name} has strides {strides}, so its elements may overlap")
        reach += stride * (size - 1)


def _too_large(fresh: Sequence[tuple[tuple[int, ...], DType]], scratch: int) -> TooLarge:
    needed = scratch + sum(math.prod(shape) * dtype.itemsize for shape, dtype in fresh)
    result = f"a result of shape {fresh[0][0]}" if fresh else "the call"
    size = f"it needs {needed / 2**30:,.1f} GiB" if needed else "its sizes overflow"
    return TooLarge(f"{result} is too large for memory: {size}")


@cache
def _memory() -> int:
    """The most memory that this process could fill without being killed.

    Systems that overcommit grant more than that, so a failed allocation cannot be relied on.
    """
    limits = [1 << 62]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limit for limit in limits if limit > 0)
