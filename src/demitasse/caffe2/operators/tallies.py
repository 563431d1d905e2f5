"""Running totals

All but `Histogram` keep something from one run to the next.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import flattened
from demitasse.caffe2.operators.features import edges_passed
from demitasse.caffe2.operators.schedules import held
from demitasse.caffe2.runtime import devices, tensors
from demitasse.caffe2.runtime.backward import stops
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import operator
from demitasse.caffe2.runtime.tallies import GLOBAL, StatRegistry
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import bounded, integer
from demitasse.ir.dtypes import INT64, NumPyArray, floating
from demitasse.ir.primitive import Array, ArrayLike
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.kernels.formula import Formula
from demitasse.ops.arithmetic import axpy
from demitasse.ops.elementwise import exact_dtype, parameter, pointwise
from demitasse.ops.movement import concatenate, full
from demitasse.ops.reductions import segment_reduce
from demitasse.ops.registry import op


def _tensor(blob: Blob, name: str) -> NumPyArray:
    if not blob.is_tensor():
        raise BadType(f"{name} must be a tensor")
    array: NumPyArray = blob.on_host()
    return array


def _store(node: NetOperator, *arrays: NumPyArray) -> None:
    for blob, array in zip(node.outputs, arrays, strict=False):
        blob.store(devices.moved(array, node.device))


def _accumulating(node: NetOperator) -> Callable[[], None]:
    def run() -> None:
        x, (total,) = _tensor(node.inputs[0], "x"), node.outputs
        floating(x.dtype, "x")
        fits = total.is_tensor() and (total.value.shape, total.value.dtype) == (x.shape, x.dtype)
        _store(node, axpy(node.keywords["gamma"], total.on_host(), x) if fits else x.copy())

    return run


@operator("Accumulate", runner=_accumulating)
def _accumulate(x: Value, *, gamma: float = 1.0) -> Value:
    """`y = x + gamma * y`. An old `y` of another shape or dtype counts as zeros."""
    return x


def _counts(bins: Value, count: int) -> Any:
    return segment_reduce(full(ir.constant(1, INT64), bins.shape), ids=bins, num_segments=count)


@operator("Histogram", "count", gradient=stops)
def _histogram(*xs: Value, bin_edges: Any) -> Any:
    """How many values lie from each edge up to the next. Those outside the edges are left out."""
    bins = [edges_passed(flattened(x), bin_edges, "bin_edges", with_equal=True) for x in xs]
    count = integer(len(bin_edges), "the number of bin_edges", 2)
    return ir.narrow(_counts(concatenate(bins, 0), count + 1), 0, 1, count)


@op(public=False)
def _even_histogram(x: ArrayLike, low: float, high: float, count: int) -> Array:
    def bucket(x: Formula, low: Formula, high: Formula, n: Formula) -> Formula:
        inside = f.minimum(f.floor((x - low) / ((high - low) / n)) + 1, n)
        return f.where(f.greater(low, x), 0, f.where(f.greater(high, x), inside, n + 1))

    values, numbers = ir.array(x, "x"), {"low": low, "high": high, "count": count}
    terms = {name: parameter(each, name, exact_dtype(values)) for name, each in numbers.items()}
    return _counts(pointwise(bucket, {"x": flattened(values)} | terms, INT64), count + 2)


def _tallying(node: NetOperator) -> Callable[[], None]:
    low, high, count = node.keywords.values()
    if not bounded(low, "lower_bound") < bounded(high, "upper_bound"):
        raise BadValue(f"lower_bound is {low}, but must be below upper_bound, {high}")
    total = np.zeros(integer(count, "num_buckets", 1) + 2, INT64)

    def run() -> None:
        current = _even_histogram(_tensor(node.inputs[0], "x"), low, high, count)
        _store(node, current, np.add(total, current, out=total).copy())

    return run


@operator("AccumulateHistogram", "current total", runner=_tallying, gradient=stops)
def _running_histogram(
    x: Value, *, lower_bound: float = 0.0, upper_bound: float = 1.0, num_buckets: int = 1
) -> list[Value]:
    """Counts in even buckets, with one more at each end: of `x`, and of all runs so far."""
    return [ir.placeholder([integer(num_buckets, "num_buckets", 1) + 2], INT64)] * 2


def _collecting(node: NetOperator) -> Callable[[], None]:
    room = integer(node.keywords["num_to_collect"], "num_to_collect", 1)
    window, cursor, source = node.inputs[:3]

    def run() -> None:
        with held(node.inputs[3:4]):
            x, place = _tensor(source, "x"), _tensor(cursor, "place")
            visits = [_tensor(blob, "count") for blob in node.inputs[4:]]
            if not x.ndim or any(n.size != 1 or n.dtype.kind != "i" for n in [place, *visits]):
                raise BadValue("x must have rows, and place and count each be one integer")
            old = window.on_host() if window.is_tensor() and window.value.size else x[:0]
            if (old.ndim, old.shape[1:], old.dtype) != (x.ndim, x.shape[1:], x.dtype):
                raise BadValue("the rows of x must have the shape and dtype of those in window")
            if not 0 <= (start := place.item()) <= len(old) <= room or start == room:
                raise BadValue(f"place is {start}, but window has {len(old)} of {room} rows")
            if (rows := min(max(len(old), start + len(x)), room)) > len(old):
                old = np.concatenate([old, x[: rows - len(old)]])
            old[(start + np.arange(len(x))[-room:]) % room] = x[-room:]
            place = np.full_like(place, (start + len(x)) % room)
            _store(node, old, place, *(np.asarray(n + len(x), n.dtype) for n in visits))

    return run


@operator(
    "LastNWindowCollector",
    "window place count?",
    inputs="window place x mutex? count?",
    in_place="window place count",
    runner=_collecting,
    gradient=stops,
)
def _collect(*inputs: Value, num_to_collect: int) -> Any:
    """Write the rows of `x` into a ring from `place` on, and add their number to `count`."""
    raise Unknown


def _registry(blob: Blob) -> StatRegistry:
    if not isinstance(blob.value, StatRegistry):
        raise BadType("registry must come from StatRegistryCreate")
    return blob.value


def _creating(node: NetOperator) -> Callable[[], None]:
    return lambda: node.outputs[0].store(StatRegistry())


@operator("StatRegistryCreate", "registry", runner=_creating)
def _create() -> Any:
    """Named counts, apart from those of the process, which the others use by default."""
    raise Unknown


def _updating(node: NetOperator) -> Callable[[], None]:
    def run() -> None:
        registry = _registry(node.inputs[2]) if node.inputs[2:] else GLOBAL
        keys, amounts = map(_tensor, node.inputs, ("keys", "amounts"))
        if not keys.dtype.hasobject or amounts.dtype.kind != "i" or keys.size != amounts.size:
            raise BadType("keys must be strings, and amounts as many integers")
        for key, amount in zip(keys.flat, amounts.ravel().tolist(), strict=True):
            registry.add(key, amount)

    return run


@operator("StatRegistryUpdate", "", runner=_updating, gradient=stops)
def _update(keys: Value, amounts: Value, registry: Value | None = None) -> None:
    """Add to named counts."""


def _exporting(node: NetOperator) -> Callable[[], None]:
    def run() -> None:
        counts = (_registry(node.inputs[0]) if node.inputs else GLOBAL).export(
            node.keywords["reset"]
        )
        keys, times = tensors.strings([*counts], (len(counts),)), [time.time_ns()] * len(counts)
        _store(node, keys, np.array([*counts.values()], INT64), np.array(times, INT64))

    return run


@operator("StatRegistryExport", "keys amounts times", runner=_exporting, gradient=stops)
def _export(registry: Value | None = None, *, reset: bool = True) -> Any:
    """The named counts, with the time in nanoseconds. The process counts each `AtomicIter`."""
    raise Unknown
