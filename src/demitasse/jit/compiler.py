"""From a kernel's Python function and its arguments to loaded code.

What a kernel is specialised on follows from the types of its arguments:

- `int` or `Size`, `float` and `Buffer` are passed at run time, and the kernel sees an int64, a
  float64 and a `Pointer`. So no kernel can be specialised on a row count by accident.
- Tuples, named or not, are taken apart by the same rule.
- Anything else (`bool`, `str`, `None`, a frozen dataclass) is fixed at compile time. It must
  be hashable, and its `repr` must say all about it, as that keys the disk cache.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any, TypeAlias

from llvmlite import ir

from demitasse.jit import code, llvm
from demitasse.jit.builder import Kernel
from demitasse.jit.memory import Pointer
from demitasse.jit.sizes import Size
from demitasse.jit.target import Target
from demitasse.jit.types import F64, Type
from demitasse.jit.values import Int

KernelFunction: TypeAlias = Callable[..., None]


class Buffer(Pointer):
    """A pointer whose address is known only when a plan runs: a slot, and bytes past it."""

    __slots__ = ("offset", "slot")

    def __init__(self, slot: int, offset: int, type: Type, swapped: bool = False) -> None:
        self.slot = slot
        self.offset = offset
        self.type = type
        self.swapped = swapped

    def cast(self, type: Type) -> Buffer:
        return Buffer(self.slot, self.offset, type, self.swapped)

    def bytes_on(self, offset: Int) -> Buffer:
        if not isinstance(offset, int | Size):
            raise TypeError("a buffer is a pointer only as an argument of a kernel")
        return Buffer(self.slot, self.offset + offset, self.type, self.swapped)


def separate(argument: Any, words: list[int]) -> Any:
    """Give the fixed part of an argument, and append a slot and an offset for each word.

    Slot 0 always holds 0, so a number is an offset from it.
    """
    kind = type(argument)
    if kind is int or kind is Size:
        words += 0, argument
        return int
    if kind is Buffer:
        words += argument.slot, argument.offset
        return Buffer, argument.type, argument.swapped
    if kind is float:
        words += 0, *struct.unpack("q", struct.pack("d", argument))
        return float
    if isinstance(argument, tuple):
        return (kind, *[separate(item, words) for item in argument])
    return argument


def _bind(k: Kernel, fixed: Any, places: Iterator[int]) -> Any:
    """The inverse of `separate`, with the words read from the kernel's argument block."""
    if fixed is int or fixed is float:
        word = k.arguments[next(places)]
        return word if fixed is int else word.view(F64)
    if not isinstance(fixed, tuple):
        return fixed
    kind, *items = fixed
    if kind is Buffer:
        return k.pointer(k.arguments[next(places)], *items)
    return tuple.__new__(kind, [_bind(k, item, places) for item in items])


@dataclass(frozen=True)
class Variant:
    """One specialisation of a kernel."""

    function: KernelFunction
    fixed: tuple[Any, ...]
    target: Target

    def source(self) -> str:
        """Its LLVM IR."""
        module = ir.Module()
        k = Kernel(module, self.target, self.function.__name__)
        self.function(k, *_bind(k, self.fixed, count()))
        k.close()
        return str(module)

    def assembly(self) -> str:
        return llvm.emit_assembly(self.source(), self.target)


@lru_cache(maxsize=1024)
def load(variant: Variant) -> code.Code:
    function = variant.function
    ours = function.__module__.startswith(("demitasse.kernels.", "demitasse.jit."))
    # The cache knows our own source. Any other kernel is known only by what it emits.
    name = f"{function.__module__}.{function.__name__}{variant.fixed}" if ours else variant.source()
    # Code that uses no dot product of bytes serves the CPUs that have one and those that lack it.
    uses_dots = getattr(function, "uses_dots", False)
    target = variant.target if uses_dots else variant.target.without_dots()
    return code.build(name, variant.source, [function.__name__], target)
