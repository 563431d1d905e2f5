"""Utilities"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from demitasse.caffe2.runtime.backward import Backward, GradientSlice, passes, stops
from demitasse.caffe2.runtime.errors import log
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import integer
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value

_OPPOSITES = {"CopyCPUToGPU": "CopyGPUToCPU", "CopyGPUToCPU": "CopyCPUToGPU"}


def _copy_gradient(backward: Backward) -> None:
    if isinstance(grad := backward.given[0], tuple):
        backward.found[0] = GradientSlice(*grad)
    elif backward.op.type in _OPPOSITES:
        backward.emit(_OPPOSITES[backward.op.type], [backward.output_gradient()], "dx")
    else:
        read = [backward.output_gradient(), backward.input(0, shape_only=True)]
        backward.emit("CopyOnDeviceLike", read, "dx")


@operator("Copy CopyFromCPUInput CopyCPUToGPU", gradient=_copy_gradient)
def _copy(x: Value) -> Value:
    """A copy of `x`, on the operator's device."""
    return x


@operator("EnsureCPUOutput CopyGPUToCPU", "cpu", gradient=_copy_gradient)
def _copy_to_cpu(x: Value) -> Value:
    """A copy of `x` in the CPU's memory."""
    return x


@operator("CopyOnDeviceLike", gradient=_copy_gradient)
def _copy_like(x: Value, like: Value) -> Value:
    """A copy of `x`, on the operator's device, where `like` is too."""
    return x


@operator("StopGradient", gradient=stops)
def _stop(x: Value) -> Value:
    """`x`, through which no gradient passes."""
    return x


def _zeros(backward: Backward) -> None:
    backward.emit("ConstantFill", "x", "dx", inherits=False, value=0.0)


@operator("ZeroGradient", "", gradient=_zeros)
def _zero(x: Value) -> None:
    """Does nothing, but gives `x` a gradient of zeros even if no loss depends on it."""


def _aliasing(node: NetOperator) -> Callable[[], None]:
    (source,), (target,) = node.inputs, node.outputs

    def run() -> None:
        if not source.is_tensor():
            raise BadType("x must be a tensor")
        target.value, source.is_shared, target.is_shared = source.value, True, True

    return run


@operator("Alias", gradient=passes, runner=_aliasing)
def _alias(x: Value) -> Value:
    """Another name for the memory of `x`, until either takes another size or dtype."""
    return x


def _printing(node: NetOperator) -> Callable[[], None]:
    (blob,), options, runs = node.inputs, node.keywords, itertools.count()
    every, limit = integer(options["every_n"], "every_n", 1), integer(options["limit"], "limit", 0)
    # A blob's name is text, and must not choose the folder.
    path = Path(node.workspace.root_folder, quote(blob.name, safe="") + ".log")

    def run() -> None:
        if (number := next(runs)) % every:
            return
        values = blob.on_host().ravel()[: limit or 1000].tolist() if blob.is_tensor() else []
        line = f"{blob.name}, {blob.describe()}: {', '.join(map(repr, values))}"
        if not options["to_file"]:
            log.info("%s", line)
            return
        try:
            with path.open("a" if number else "w", encoding="utf-8") as file:
                print(line, file=file)
        except OSError as error:
            raise BadValue(f"cannot write to {path}: {error.strerror}") from None

    return run


@operator("Print", "", gradient=stops, runner=_printing)
def _print(x: Value, *, to_file: bool = False, limit: int = 0, every_n: int = 1) -> None:
    """Log the first values (1,000 by default) at level INFO, or write them to `{blob}.log`."""


def _making_mutex(node: NetOperator) -> Callable[[], None]:
    return lambda: node.outputs[0].store(threading.Lock())


@operator("CreateMutex", "mutex", runner=_making_mutex)
def _mutex() -> Any:
    """A lock, for operators that update a blob from several threads."""
    raise Unknown
