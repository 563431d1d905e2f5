"""Recording what a lowering does, as a function that replays it for other tensors and sizes.

The lowering runs on stand-ins whose sizes are `Size`s. So its tiles and launches are worked out
once, and hold wherever its guards do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from demitasse.cuda.arrays import DeviceArray
from demitasse.cuda.execution import check_room
from demitasse.cuda.frames import viewed
from demitasse.cuda.launches import Count, Variants, check_programs, mapped, values_of
from demitasse.cuda.lowerings import LOWERINGS, Job
from demitasse.cuda.scripts import Name, Script
from demitasse.cuda.tensors import TO_TORCH
from demitasse.ir.nodes import Node
from demitasse.ir.strides import contiguous_strides
from demitasse.ir.values import Value
from demitasse.jit.sizes import varies


class NeedsTensors(Exception):
    """At these sizes, the lowering must run on real tensors."""


class _Tensor(Name):
    """Its text gives a tensor that starts where it does, which is all that a kernel sees."""

    def __init__(
        self, text: str, shape: Any, strides: Any, dtype: torch.dtype, is_own: bool = True
    ) -> None:
        self.text, self.shape, self._strides, self.dtype = text, shape, strides, dtype
        #: It starts its own memory, and so is aligned.
        self.is_own = is_own

    def stride(self) -> tuple[int, ...]:
        return tuple(self._strides)

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


class _Array(Name):
    """A `DeviceArray` for a value, whose slot's array has this name."""

    def __init__(self, script: Script, slot: str, value: Value) -> None:
        size = value.dtype.itemsize
        strides, first = tuple([x // size for x in value.strides]), value.offset // size
        self.shape, self.dtype = tuple(value.shape), value.dtype
        if any(stride < 0 for stride in strides):
            raise NeedsTensors
        layout = ", ".join(map(script.text, (self.shape, strides, first)))
        self.text = f"{script.constant(viewed)}({slot}, {layout})"
        start = self.text if varies(first) or first else slot
        self.tensor = _Tensor(f"{start}.tensor", self.shape, strides, TO_TORCH[self.dtype], False)
        if not value.is_view:
            self.text = f"({slot} if {slot}.shape == {script.text(self.shape)} else {self.text})"


class Recorder(Job):
    def __init__(self, script: Script, device: torch.device, fuses: bool, directly: str) -> None:
        """`directly` is the expression that runs the node on real tensors instead."""
        super().__init__(device, ())
        self._script, self.fuses, self._directly = script, fuses, directly
        self._shapes: Sequence[Any] = ()

    def record(self, node: Node, slots: dict[int, str], shapes: Sequence[Any]) -> None:
        """`slots` names the arrays of its inputs. Those of its outputs get these shapes."""
        if any(value.size == 0 for value in node.values):
            raise NeedsTensors
        script, self.specs, self._shapes = self._script, node.outputs, shapes
        check_room([(x.shape, x.dtype) for x in node.outputs], self.device)
        inputs = [x and _Array(script, slots[x.slot], x) for x in node.inputs]
        results: Any = LOWERINGS[type(node.primitive)](node.primitive, inputs, self)
        pairs = zip(results, node.outputs, strict=True)
        outputs = [self.call(DeviceArray, tensor, value.dtype).text for tensor, value in pairs]
        if self.source is not None:
            script.line(f"{outputs[0]}.notes['source'] = {self.source.text}")
        script.line(f"return {', '.join(outputs)},")

    def _allocated(self, shape: Sequence[int], dtype: torch.dtype) -> str:
        script = self._script
        sizes = ", ".join(map(script.text, shape)) or "()"  # PyTorch parses these sooner unpacked.
        like = torch.empty(0, dtype=dtype, device=self.device)
        return script.let(f"{script.constant(like.new_empty)}({sizes})")

    def empty(self, number: int = 0) -> Any:
        shape, dtype = self.specs[number].shape, TO_TORCH[self.specs[number].dtype]
        name = self._allocated(self._shapes[number], dtype)
        return _Tensor(name, shape, contiguous_strides(shape, 1), dtype)

    def scratch(self, size: int, dtype: torch.dtype) -> Any:
        return _Tensor(self._allocated([size], dtype), (size,), (1,), dtype)

    def launch(self, kernel: Any, programs: int, *arguments: Any) -> None:
        check_programs(programs)
        script, key = self._script, list[str]()

        def note_assumptions(x: Any) -> None:
            if type(x) is Count:
                bool(x.example)  # Its guard fixes the width.
            elif varies(x):
                key.append("{0} & 15 == 0, {0} == 1, {0} >> 31 > 0".format(script.text(x)))
            elif type(x) is Name:
                key.append(f"{x.text}.dtype")
            elif type(x) is _Tensor and not x.is_own:
                key.append(f"{x.text}.data_ptr() & 15 == 0")

        mapped(note_assumptions, arguments)
        variants = Variants(kernel, arguments)
        get, add = script.constant(variants.get), script.constant(variants.add)
        values = script.let(script.text(values_of(arguments), keeps_classes=False))
        found = f"({get}(key := ({', '.join(key)})) or {add}(key, {values}))"
        script.line(f"{found}[{script.text(programs)}, 1, 1](*{values})")

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        given = ", ".join(map(self._script.text, arguments))
        return Name(self._script.let(f"{self._script.constant(function)}({given})"))

    def view(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return _Tensor(self.call(function, *arguments).text, (), (), torch.uint8, is_own=False)

    def holds(self, test: Callable[..., bool], *arguments: Any) -> bool:
        self._script.line(f"if not {self.call(test, *arguments).text}: return {self._directly}")
        return True

    def cases(self, condition: Any) -> Iterator[bool]:
        if not isinstance(condition, Name):
            yield condition
            return
        with self._script.block(f"if not {condition.text}"):
            yield False
        with self._script.block("else"):
            yield True

    def require_tensors(self) -> None:
        raise NeedsTensors
