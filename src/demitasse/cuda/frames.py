"""The back end for a GPU. A slot holds an array on either side, and crosses when it must."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from demitasse.cuda import execution
from demitasse.cuda.arrays import DeviceArray, on_host
from demitasse.cuda.lowerings import FINDINGS
from demitasse.cuda.placement import runs_on_host
from demitasse.cuda.tensors import TO_TORCH, bits, upload, wrap
from demitasse.ir.control import Scan
from demitasse.ir.nodes import Copy, Empty, Node, Require
from demitasse.ir.values import Value
from demitasse.runtime.evaluator import EVALUATOR
from demitasse.runtime.frames import Frame, run_on_host


def on_device(array: Any, device: torch.device) -> DeviceArray:
    """An array from anywhere."""
    if type(array) is DeviceArray and array.tensor.device == device:
        return array
    with execution.allocating([(array.shape, array.dtype)], device):
        return wrap(
            array.tensor.to(device) if type(array) is DeviceArray else upload(array, device)
        )


def zeros(shape: tuple[int, ...], dtype: Any, device: torch.device) -> DeviceArray:
    with execution.allocating([(shape, dtype)], device):
        return wrap(torch.zeros(shape, dtype=TO_TORCH[dtype], device=device))


def viewed(whole: DeviceArray, shape: Any, strides: Any, first: int) -> DeviceArray:
    """In elements. Nodes share their views, and so what they have noted of indices."""
    tensor, key = whole.tensor, ("view", shape, strides, first)
    if not first and shape == whole.shape and strides == tensor.stride():
        return whole
    if (found := whole.notes.get(key)) is None:
        backward = [axis for axis, stride in enumerate(strides) if stride < 0]
        first += sum(strides[axis] * (shape[axis] - 1) for axis in backward)
        first = 0 if 0 in shape else int(tensor.storage_offset()) + first
        view = tensor.as_strided(shape, [*map(abs, strides)], first)
        view = bits(view).flip(backward).view(view.dtype) if backward else view
        found = whole.notes[key] = DeviceArray(view, whole.dtype, None if backward else whole.call)
    return found


def backend(device: torch.device, constants: dict[int, Any]) -> Callable[[], Frame]:
    return partial(DeviceFrame, device, constants, {})


class DeviceFrame(Frame):
    """Each result is left where it was made."""

    def __init__(
        self, device: torch.device, constants: dict[int, Any], uploaded: dict[int, Any]
    ) -> None:
        """`uploaded` has the tensors of the constants that earlier runs needed on the device."""
        super().__init__(constants)
        self._device, self._constants, self._uploaded = device, constants, uploaded
        #: The slots that have been needed on the device, as they are there.
        self._moved = {slot: wrap(tensor) for slot, tensor in dict(uploaded).items()}

    def __delitem__(self, slot: int) -> None:
        super().__delitem__(slot)
        self._moved.pop(slot, None)

    def _view(self, value: Value) -> DeviceArray:
        if (slot := value.slot) not in self._moved:
            self._moved[slot] = on_device(self[slot], self._device)
            if slot in self._constants:
                self._uploaded[slot] = self._moved[slot].tensor
        if not value.is_view and value.shape == self._moved[slot].shape:
            return self._moved[slot]
        size = value.dtype.itemsize
        strides = tuple([stride // size for stride in value.elements[-1]])
        return viewed(self._moved[slot], tuple(value.shape), strides, value.offset // size)

    def run(self, node: Node) -> Sequence[int]:
        if runs_on_host(node) or isinstance(node.primitive, Require):
            return self._run_on_host(node)
        inputs: list[Any] = [x and self._view(x) for x in node.inputs]
        outputs: list[Any]
        if isinstance(node.primitive, Copy):
            with execution.allocating([(inputs[0].shape, inputs[0].dtype)], self._device):
                outputs = [inputs[0].copy()]
        elif isinstance(node.primitive, Empty):
            outputs = [zeros(y.shape, y.dtype, self._device) for y in node.outputs]
        elif find := FINDINGS.get(type(node.primitive)):
            (y,) = node.outputs
            outputs = [np.full(y.shape, find(node.primitive, inputs), y.dtype)]
        elif type(node.primitive) is Scan:
            outputs = self._scan(node.primitive, inputs)
        else:
            outputs = execution.run(node.primitive, inputs, self._device)
        for number, value in enumerate(node.outputs):
            if node.in_place and outputs:
                self._view(value)[...] = outputs[number]
            self[value.slot] = self._moved[value.slot] if node.in_place else outputs[number]
            if node.in_place:
                self[value.slot].notes.clear()
        return ()

    def _scan(self, scan: Scan, inputs: Sequence[DeviceArray]) -> list[DeviceArray]:
        """Each turn has a frame of its own."""
        inputs = [x if x.tensor.is_contiguous() else x.copy() for x in inputs]
        (state, scanned, captured), body = scan.parts(inputs), scan.body
        specs: Sequence[Any] = scan.shapes(inputs)[scan.carried :]
        stacks = [zeros(spec.shape, spec.dtype, self._device) for spec in specs]
        for turn in range(scan.count):
            frame, given = DeviceFrame(self._device, {}, {}), [x[turn] for x in scanned]
            frame.update(
                zip([x.slot for x in body.inputs], [*state, *given, *captured], strict=True)
            )
            for node in body.nodes:
                frame.run(node)
            results = list(map(frame._view, body.outputs))
            state = [x if x.tensor.is_contiguous() else x.copy() for x in results[: scan.carried]]
            for stack, result in zip(stacks, results[scan.carried :], strict=True):
                stack[turn] = result
        return [*(x.copy() for x in state), *stacks]

    def _run_on_host(self, node: Node) -> Sequence[int]:
        slots, inputs = {}, list[Any]()
        for x in node.inputs:
            if x and type(self[x.slot]) is DeviceArray:  # Only the view, and so in no strides.
                x, array = Value.filling(-1 - len(inputs), x.shape, x.dtype), self._view(x)
                slots[x.slot] = on_host(array)
            elif x:
                slots[x.slot] = self[x.slot]
            inputs.append(x)
        node, sizes = node._replace(inputs=inputs), ()
        if node.has_kernel:
            EVALUATOR.run(node, slots)
        else:
            sizes = run_on_host(node, slots)  # type: ignore[assignment]
        self.update({value.slot: slots[value.slot] for value in node.outputs})
        return sizes

    def result(self, value: Value) -> Any:
        array = self[value.slot]
        return array if array.shape == value.shape else array.reshape(value.shape)
