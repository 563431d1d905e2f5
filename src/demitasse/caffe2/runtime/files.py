"""Caffe2 nets as they are found on disk: binary or text, under any names."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.lowering import lower, with_weights
from demitasse.errors import BadValue, Error
from demitasse.ir.source import SourceGraph, listing
from demitasse.runtime.files import File, decoded, read_bytes, size_of


def read_net(path: File) -> Any:
    """It may have no operators, as an init net may. Such a net may be an empty file."""
    if not size_of(path, may_be_empty=True):
        return caffe2_pb2.NetDef()
    data, problem = read_bytes(path), "it is damaged, cut off or of another kind"
    with suppress(DecodeError, UnicodeError):
        net = caffe2_pb2.NetDef.FromString(data)
        if net.op and all(op.type for op in net.op):
            return net
        net.DiscardUnknownFields()
        if not net.op and net.ByteSize() == len(data):
            return net
    try:
        return text_format.Parse(text := decoded(data), caffe2_pb2.NetDef())
    except BadValue as error:
        problem += f". If it is text, {error}"
    except RecursionError:
        problem = "it is nested too deeply"
    except (text_format.ParseError, ValueError) as error:
        if text[:200].replace("\n", "").replace("\r", "").replace("\t", "").isprintable():
            problem = f"as text it is cut off or wrong at {str(error)[:200]!r}"
    raise BadValue(f"{path} is neither an ONNX model nor a Caffe2 net: {problem}")


def _require_operators(net: Any, path: File) -> None:
    if not net.op:
        size_of(path)
        raise BadValue(f"{path} is neither an ONNX model nor a predict net: it has no operators")


def _ports(op: Any) -> tuple[Sequence[str], Sequence[str]]:
    """A fault in its bodies is told later, and only if its net is the one to be loaded."""
    with suppress(Error):
        return subnets.ports(op)
    return op.input, op.output


def _is_init(net: Any) -> bool:
    """It reads nothing that it has not made."""
    made: set[str] = set()
    for inputs, outputs in map(_ports, net.op):
        if not made.issuperset(inputs):
            return False
        made.update(outputs)
    return True


def _paired(net: Any, path: File, init: Any, init_path: File | None) -> SourceGraph:
    graph = lower(net, str(path), init, str(init_path))
    stored = "caffe2", net.SerializePartialToString(), [*graph.inputs], graph.weights
    return graph._replace(
        files=[x for x in (path, init_path) if isinstance(x, Path)], stored=stored
    )


def restored(source: str, data: bytes, inputs: Sequence[str], weights: Any) -> SourceGraph:
    """From what a graph has `stored`. Its init net is not run again, as that may draw at random."""
    return with_weights(caffe2_pb2.NetDef.FromString(data), source, inputs, weights)


def read_pair(path: File, init_path: File | None, neighbours: Sequence[Path]) -> SourceGraph:
    """Unless the init net is named, it is the one among the neighbours that fills this net."""
    _require_operators(net := read_net(path), path)
    init = None if init_path is None else read_net(init_path)
    if _is_init(net) and all("Fill" in op.type for op in net.op):
        hint = "the two are swapped" if init and not _is_init(init) else "name the predict net"
        raise BadValue(f"{path} only fills blobs, so it is an init net: {hint}")
    if init_path is not None or not isinstance(path, Path):
        return _paired(net, path, init, init_path)
    nets, damaged = _read_all([each for each in neighbours if each != path])
    return _with_its_init(net, path, nets, damaged)


def read_folder(
    folder: Path, paths: Sequence[Path], init_path: File | None, expected: Sequence[Path]
) -> SourceGraph:
    """Only of the `expected` files is it a fault not to be a net."""
    nets, damaged = _read_all(paths)
    damaged = {path: error for path, error in damaged.items() if path in expected}
    predicting = [path for path, net in nets.items() if not _is_init(net)]
    # A net is often there in both forms.
    distinct = {nets[path].SerializePartialToString(): path for path in predicting[::-1]}
    predicting = list(distinct.values())
    if not predicting and damaged:
        raise next(iter(damaged.values()))
    for path in () if predicting else reversed(expected):
        _require_operators(nets[path], path)
    if len(predicting) != 1:
        names = listing(sorted(path.name for path in predicting))
        raise BadValue(f"{folder} must hold one predict net or ONNX model, but holds {names}")
    (path,) = predicting
    if init_path is not None:
        return _paired(nets[path], path, read_net(init_path), init_path)
    return _with_its_init(nets[path], path, nets, damaged)


def _read_all(paths: Sequence[Path]) -> tuple[dict[Path, Any], dict[Path, Error]]:
    nets, damaged = {}, {}
    for path in paths:
        try:
            nets[path] = read_net(path)
        except Error as error:
            damaged[path] = error
    return nets, damaged


def _with_its_init(
    net: Any, path: Path, nets: dict[Path, Any], damaged: dict[Path, Error]
) -> SourceGraph:
    read = {name for op in net.op for name in _ports(op)[0]}
    fitting = [
        each
        for each, init in nets.items()
        if _is_init(init) and any(not read.isdisjoint(_ports(op)[1]) for op in init.op)
    ]
    empty = [each for each, init in nets.items() if not init.op]
    twin = path.stem.replace("predict", "init")
    twins = [each for each in [*fitting, *damaged, *empty] if each.stem == twin]
    if len(twins) > 1:
        twins = [each for each in twins if each.suffix == path.suffix]
    choices = twins or fitting or list(damaged)[:1]
    if len(choices) > 1:
        names = listing([each.name for each in choices])
        raise BadValue(f"{path} has several init nets beside it, so one must be named: {names}")
    if choices and choices[0] in damaged:
        raise damaged[choices[0]]
    return _paired(net, path, *((nets[choices[0]], choices[0]) if choices else (None, None)))
