"""Queues and counters

Threads may share them. An operator waits while a queue is full or empty, until that is closed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from demitasse.caffe2.runtime import devices
from demitasse.caffe2.runtime.arguments import Strings, is_list
from demitasse.caffe2.runtime.backward import stops
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.queues import BlobsQueue, Counter
from demitasse.caffe2.runtime.schema import OperatorContext, operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import integer
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value


def _each_run(function: Callable[[NetOperator], None], changes: str = "") -> dict[str, Any]:
    """The fields of a schema whose operator is this function of its node."""
    return {"runner": lambda node: partial(function, node), "gradient": stops, "changes": changes}


def _queue(blob: Blob, width: int | None = None) -> BlobsQueue:
    queue = blob.holding(BlobsQueue, "a queue from CreateBlobsQueue")
    if width not in (None, queue.width):
        raise BadValue(f"it has {width} blobs of data, but the queue's records have {queue.width}")
    return queue


def _create(node: NetOperator) -> None:
    sizes = [integer(node.keywords[name], name, 1) for name in ("capacity", "num_blobs")]
    node.outputs[0].store(BlobsQueue(*sizes))


@operator("CreateBlobsQueue", "queue", **_each_run(_create))
def _create_queue(
    *,
    capacity: int = 1,
    num_blobs: int = 1,
    enforce_unique_name: bool = False,
    field_names: Strings = (),
) -> Any:
    """A queue for `capacity` records of `num_blobs` blobs each."""
    raise Unknown


def _put(node: NetOperator, is_safe: bool) -> bool:
    holder, *blobs = node.inputs
    if blobs != node.outputs[: len(node.outputs) - is_safe]:
        raise BadValue(
            "its outputs must be the blobs that it enqueues" + ", and a status" * is_safe
        )
    record = [devices.copied(x.value) if x.is_tensor() else x.value for x in blobs]
    return _queue(holder, len(blobs)).put(record)


def _enqueue(node: NetOperator) -> None:
    if not _put(node, is_safe=False):
        raise BadValue("the queue is closed and full")


@operator("EnqueueBlobs", "blobs...", **_each_run(_enqueue, "queue"))
def _enqueue_blobs(queue: Value, *blobs: Value) -> Any:
    """Add a copy of the blobs as one record. It fails if the queue is closed and full."""
    raise Unknown


def _safe_enqueue(node: NetOperator) -> None:
    node.outputs[-1].store(np.array(not _put(node, is_safe=True)))


@operator("SafeEnqueueBlobs", "outputs...", **_each_run(_safe_enqueue, "queue"))
def _safe_enqueue_blobs(queue: Value, *blobs: Value) -> Any:
    """As `EnqueueBlobs`, but in place of failing it makes one more output true."""
    raise Unknown


def _give(node: NetOperator, record: Sequence[Any]) -> None:
    for blob, value in zip(node.outputs, record, strict=False):
        blob.store(devices.moved(value, node.device))


def _dequeue(node: NetOperator) -> None:
    seconds = node.keywords["timeout_secs"]
    record = _queue(node.inputs[0], len(node.outputs)).get(seconds if seconds > 0 else math.inf)
    if record is None:
        raise BadValue("the queue is closed and empty")
    _give(node, record)


@operator("DequeueBlobs", "blobs...", **_each_run(_dequeue, "queue"))
def _dequeue_blobs(queue: Value, *, timeout_secs: float = 0.0) -> Any:
    """Take the oldest record. It fails if the queue is closed and empty, or after any timeout."""
    raise Unknown


def _joined(parts: Sequence[Any], device: Any) -> Any:
    kinds = {(x.shape[1:], x.dtype) if getattr(x, "ndim", 0) else None for x in parts}
    if None in kinds or len(kinds) > 1:
        raise BadValue("records are joined along their first axis, so must differ in no other way")
    return devices.joined(parts, device)


def _safe_dequeue(node: NetOperator) -> None:
    queue, records = _queue(node.inputs[0], len(node.outputs) - 1), list[Sequence[Any]]()
    count = integer(node.keywords["num_records"], "num_records", 1)
    try:
        while len(records) < count and (record := queue.get()) is not None:
            records.append(record)
        columns = [
            x[0] if count == 1 else _joined(x, node.device) for x in zip(*records, strict=True)
        ]
    except BaseException:
        queue.put_back(records)
        raise
    _give(node, columns)
    node.outputs[-1].store(np.array(not records))


@operator("SafeDequeueBlobs", "outputs...", **_each_run(_safe_dequeue, "queue"))
def _safe_dequeue_blobs(queue: Value, *, num_records: int = 1) -> Any:
    """Take up to `num_records` records, and join them. One more output is true if none is left."""
    raise Unknown


def _sample(node: NetOperator) -> None:
    given, place = node.keywords["weights"], node.keywords["table_idx_blob"]
    weights = np.array((given if is_list(given) else [given]) or [1] * len(node.inputs))
    is_sound = weights.shape == (len(node.inputs),) and weights.dtype.kind in "fi"
    if not (is_sound and weights.min() >= 0 and 0 < weights.sum() < math.inf):
        raise BadValue("weights must hold a number of 0 or more for each queue, and not only zeros")
    if place >= (width := len(node.outputs) - 1):
        raise BadValue(f"table_idx_blob is {place}, but it has {width} blobs of data")
    number = node.keywords["site"].random.choice(len(weights), p=weights / weights.sum())
    record = _queue(node.inputs[number], width).get()
    _give(node, record or ())
    if place >= 0:
        node.outputs[place].store(np.array(number, np.int32))
    node.outputs[-1].store(np.array(record is None))


@operator("WeightedSampleDequeueBlobs", "outputs...", **_each_run(_sample, "queues"))
def _sample_blobs(
    *queues: Value, weights: Any = (), table_idx_blob: int = -1, site: OperatorContext
) -> Any:
    """`SafeDequeueBlobs` from a random queue, whose number replaces output `table_idx_blob`."""
    raise Unknown


@operator("CloseBlobsQueue", "", **_each_run(lambda x: _queue(x.inputs[0]).close(), "queue"))
def _close_queue(queue: Value) -> Any:
    """Wake all that wait for the queue. Its records can still be taken."""
    raise Unknown


def _start(node: NetOperator) -> None:
    node.outputs[0].store(Counter(integer(node.keywords["init_count"], "init_count", 0)))


@operator("CreateCounter", "counter", **_each_run(_start))
def _create_counter(*, init_count: int = 0) -> Any:
    """A count that threads can change safely."""
    raise Unknown


def _counting(step: Callable[..., tuple[int, Any]]) -> dict[str, Any]:
    """`step` takes the count and the arguments. It gives the next count, and the result."""

    def run(node: NetOperator) -> None:
        counter = node.inputs[0].holding(Counter, "a counter from CreateCounter")
        with counter.lock:
            counter.count, result = step(counter.count, **node.keywords)
        for blob in node.outputs:
            blob.store(np.array(result, bool if type(result) is bool else np.int64))

    return _each_run(run, "counter")


@operator("CountUp", **_counting(lambda count: (count + 1, count)))
def _count_up(counter: Value) -> Any:
    """Add 1, and give the count before that."""
    raise Unknown


@operator("CountDown", **_counting(lambda count: (count - 1, count <= 0)))
def _count_down(counter: Value) -> Any:
    """Subtract 1, and give whether the count had run out before that."""
    raise Unknown


@operator("CheckCounterDone", **_counting(lambda count: (count, count <= 0)))
def _counter_done(counter: Value) -> Any:
    """Whether the count has run out."""
    raise Unknown


@operator("RetrieveCount", **_counting(lambda count: (count, count)))
def _retrieve_count(counter: Value) -> Any:
    """The count."""
    raise Unknown


@operator("ResetCounter", "y?", **_counting(lambda count, init_count: (init_count, count)))
def _reset_counter(counter: Value, *, init_count: int = 0) -> Any:
    """Set the count, and give what it was."""
    raise Unknown
