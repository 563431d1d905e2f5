"""Checkpoints

`db_type` must be `minidb`. Unless `absolute_path` is set, a path starts at the workspace's folder.
`strip_prefix` drops all of a name up to the end of that text.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import minidb
from demitasse.caffe2.runtime.arguments import Strings
from demitasse.caffe2.runtime.backward import stops
from demitasse.caffe2.runtime.devices import moved
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value

_WHOLE = 2**62


class Place(NamedTuple):
    db_type: str
    db: str = ""
    absolute_path: bool = False
    strip_prefix: str = ""

    def path(self, node: NetOperator, name: str) -> Path:
        choice(self.db_type, "db_type", ("minidb",))
        if not name:
            raise BadValue("the argument db must be given")
        return Path(name if self.absolute_path else f"{node.workspace.root_folder}/{name}")

    def stripped(self, name: str) -> str:
        has_prefix = self.strip_prefix and self.strip_prefix in name
        return name.partition(self.strip_prefix)[2] if has_prefix else name


def _one_each(names: list[str], count: int, what: str) -> list[str]:
    if len(names) != count or len(set(names)) != count or "" in names:
        raise BadValue(f"{what} must be {count} different names, but are {names}")
    return names


def _chunk(name: str, options: Any, size: int) -> int:
    """The first of the options to match the name decides, and else `chunk_size`."""
    try:
        for each in caffe2_pb2.SerializationOptions.FromString(options).options:
            if re.fullmatch(each.blob_name_regex or "(?s).*", name):
                return _WHOLE if each.chunk_size == -1 else max(each.chunk_size, 0) or minidb.CHUNK
    except (DecodeError, TypeError, UnicodeError):
        raise BadValue("options must be a SerializationOptions") from None
    except re.error as error:
        raise BadValue(f"blob_name_regex is {error.pattern!r}: {error}") from None
    return size if size > 0 else minidb.CHUNK if size else _WHOLE


def _saving(node: NetOperator) -> Callable[[], None]:
    place, overrides, size = map(
        node.keywords.__getitem__, ("place", "blob_name_overrides", "chunk_size")
    )
    path, names = place.path(node, place.db), overrides or map(place.stripped, node.proto.input)
    keys = _one_each(list(names), len(node.inputs), "the names to save under")
    chunks = {key: _chunk(key, node.keywords["options"] or b"", size) for key in keys}
    return lambda: minidb.save(
        path, {key: blob.on_host() for key, blob in zip(keys, node.inputs, strict=True)}, chunks
    )


@operator("Save", "", runner=_saving, gradient=stops)
def _save(
    *blobs: Value,
    place: Place,
    blob_name_overrides: Strings = (),
    chunk_size: int = -1,
    options: Any = None,
) -> None:
    """Write tensors, strings and mutexes. An earlier file stays whole until this one is."""


def _loading(node: NetOperator) -> Callable[[], None]:
    options, place, outputs = node.keywords, node.keywords["place"], list(node.proto.output)
    paths = [place.path(node, name) for name in options["dbs"] or [place.db]]
    if options["load_all"] and options["source_blob_names"]:
        raise BadValue("load_all and source_blob_names cannot both be given")
    sources = _one_each(list(options["source_blob_names"] or outputs), len(outputs), "the sources")
    targets = dict(zip(sources, outputs, strict=True))

    def renamed(key: str) -> str:
        return str(options["add_prefix"] + place.stripped(key))

    def run() -> None:
        found: dict[str, Any] = {}
        for path in paths:
            blobs = minidb.load(path, lambda key: options["load_all"] or renamed(key) in targets)
            for key, value in blobs.items():
                if renamed(key) in found:
                    raise BadValue(f"{path} has {renamed(key)!r}, which is found twice")
                found[renamed(key)] = value
        if (missing := sorted(set(sources) - set(found))) and not options["allow_incomplete"]:
            raise BadValue(f"{missing} cannot be found in {', '.join(map(str, paths))}")
        for name, value in found.items():
            node.workspace.create_blob(targets.get(name, name)).store(moved(value, node.device))

    return run


@operator("Load", "blobs?...", runner=_loading)
def _load(
    *,
    place: Place,
    dbs: Strings = (),
    load_all: bool = False,
    allow_incomplete: bool = False,
    source_blob_names: Strings = (),
    add_prefix: str = "",
) -> Any:
    """Read the outputs, or all blobs, from `db` or `dbs`. If anything is wrong, no blob changes."""
    raise Unknown
