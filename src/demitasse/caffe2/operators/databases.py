"""Databases

`db_type` is `minidb` or `lmdb`. [Data and model files](caffe2-data.md) describes their records.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from demitasse.caffe2.operators.checkpoints import Place, reader_in
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import tensors
from demitasse.caffe2.runtime.backward import stops
from demitasse.caffe2.runtime.databases import Database
from demitasse.caffe2.runtime.devices import moved
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.pictures import Colours, Decoder, Framing, Labels
from demitasse.caffe2.runtime.readers import Order, Reader
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice, integer
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value

_LARGEST_BATCH, _MOST_THREADS = 2**20, 64
_ENTROPY = secrets.randbits(128)


def _creating(node: NetOperator) -> Callable[[], None]:
    options, (blob,), made = node.keywords, node.outputs, list[Reader]()
    # Starting again at every run, such a net would see only its first batch.
    is_read_in_its_net = node.net is not None and any(
        op.type in ("TensorProtosDBInput", "ImageInput") and blob.name in op.input
        for op in node.net.op
    )

    def run() -> None:
        if is_read_in_its_net and made and blob.value is made[0]:
            return
        database = Database(options["db_type"], options["db"])
        reader = Reader(database, options["num_shards"], options["shard_id"])
        with database.reading() as records:
            next(records, None)
        made[:] = [reader]
        blob.store(reader)

    return run


@operator("CreateDB", "reader", runner=_creating, gradient=stops)
def _create(*, db: str, db_type: str = "leveldb", num_shards: int = 1, shard_id: int = 0) -> Any:
    """A reader of every `num_shards`-th record. The path starts at the current folder."""
    raise Unknown


def _looking(node: NetOperator) -> Callable[[], None]:
    options = node.keywords
    place = Place(options["db_type"], absolute_path=options["absolute_path"])
    return lambda: node.outputs[0].store(np.array(place.at(node, options["db_name"]).exists()))


@operator("DBExists", "exists", runner=_looking, gradient=stops)
def _exists(*, db_name: str, db_type: str, absolute_path: bool = False) -> Any:
    """Whether there is a database, at a path as `Load` takes it."""
    raise Unknown


def _batch_size(node: NetOperator, least: int) -> int:
    if (size := integer(node.keywords["batch_size"], "batch_size", least)) > _LARGEST_BATCH:
        raise BadValue(f"batch_size is {size}, but the limit is {_LARGEST_BATCH}")
    return size


def _key(node: NetOperator) -> Hashable:
    """Equal operators, one for each device say, share what their reader has decoded ahead."""
    arguments = sorted(each.SerializePartialToString() for each in node.proto.arg)
    return node.proto.type, len(node.outputs), *arguments


def _store(node: NetOperator, arrays: list[NumPyArray]) -> None:
    for blob, array in zip(node.outputs, arrays, strict=True):
        blob.store(moved(array, node.device))


def _reading_tensors(node: NetOperator) -> Callable[[], None]:
    size, count = _batch_size(node, 0), len(node.outputs)

    def decode(value: bytes, _: object) -> list[NumPyArray]:
        protos = caffe2_pb2.TensorProtos.FromString(value).protos
        if len(protos) != count:
            raise BadValue(f"it has {len(protos)} tensors, for {count} outputs")
        return list(map(tensors.from_proto, protos))

    order = Order(_key(node), size or 1, decode)

    def run() -> None:
        arrays = reader_in(node.inputs[0]).take(order)
        _store(node, arrays if size else [x.reshape(x.shape[1:]) for x in arrays])

    return run


@operator(
    "TensorProtosDBInput", "tensors...", runner=_reading_tensors, gradient=stops, changes="reader"
)
def _tensors(reader: Value, *, batch_size: int = 0) -> Any:
    """The tensors of the next records, along a new first axis; by default, those of one record."""
    raise Unknown


def _reading_images(node: NetOperator) -> Callable[[], None]:
    options, device = node.keywords, node.device_option
    groups = options["framing"], options["colours"], options["labels"]
    decoder = Decoder(*groups, options["is_test"], len(node.outputs) - 2)
    kinds = {"float": np.float32, "float16": np.float16}
    dtype = kinds[choice(options["output_type"].lower(), "output_type", tuple(kinds))]
    axes = (2, 0, 1) if options["use_gpu_transform"] else (0, 1, 2)
    seed = device.random_seed if device.HasField("random_seed") else None

    def decode(value: bytes, use: tuple[int, int]) -> list[NumPyArray]:
        source = [_ENTROPY, os.getpid()] if seed is None else [seed]
        image, *labels = decoder(value, np.random.default_rng([*source, *use]))
        return [np.ascontiguousarray(image.transpose(axes), dtype), *labels]

    threads = min(integer(options["decode_threads"], "decode_threads", 1), _MOST_THREADS)
    order = Order((_key(node), seed), _batch_size(node, 1), decode, threads)
    return lambda: _store(node, reader_in(node.inputs[0]).take(order))


@operator(
    "ImageInput", "images labels more?...", runner=_reading_images, gradient=stops, changes="reader"
)
def _images(
    reader: Value,
    *,
    batch_size: int,
    framing: Framing,
    colours: Colours,
    labels: Labels,
    is_test: bool = False,
    output_type: str = "float",
    use_gpu_transform: bool = False,
    decode_threads: int = 4,
) -> Any:
    """The next images, scaled, cropped and normalized: NHWC, or NCHW with `use_gpu_transform`."""
    raise Unknown
