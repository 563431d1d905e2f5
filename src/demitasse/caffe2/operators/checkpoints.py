"""Checkpoints

`db_type` is `minidb` or `lmdb`. Unless `absolute_path` is set, a path starts at the workspace's
folder. `strip_prefix` drops all of a name up to the end of that text.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import saved_blobs
from demitasse.caffe2.runtime.arguments import Strings
from demitasse.caffe2.runtime.backward import stops
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.databases import Database
from demitasse.caffe2.runtime.devices import moved
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.readers import Reader
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import integer
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value

_WHOLE = 2**62
#: The conversions of `printf` that suit an integer.
_CONVERSION = re.compile(r"%([-+ 0]*\d{0,2})l{0,2}[diu]")


class Place(NamedTuple):
    db_type: str = ""
    db: str = ""
    absolute_path: bool = False
    strip_prefix: str = ""

    def at(self, node: NetOperator, name: str) -> Database:
        if not (name and self.db_type):
            raise BadValue(f"the argument {'db_type' if name else 'db'} must be given")
        folder = "" if self.absolute_path else f"{node.workspace.root_folder}/"
        return Database(self.db_type, folder + name)

    def stripped(self, name: str) -> str:
        has_prefix = self.strip_prefix and self.strip_prefix in name
        return name.partition(self.strip_prefix)[2] if has_prefix else name


def reader_in(blob: Blob) -> Reader:
    if not isinstance(blob.value, Reader):
        raise BadType(f"{blob.name!r} must be a reader, as CreateDB makes")
    return blob.value


def _one_each(names: list[str], count: int, what: str) -> list[str]:
    if len(names) != count or len(set(names)) != count or "" in names:
        raise BadValue(f"{what} must be {count} different names, but are {names}")
    return names


def _chunk(name: str, options: Any, size: int) -> int:
    """The first of the options to match the name decides, and else `chunk_size`."""
    usual = saved_blobs.CHUNK
    try:
        for each in caffe2_pb2.SerializationOptions.FromString(options).options:
            if re.fullmatch(each.blob_name_regex or "(?s).*", name):
                return _WHOLE if each.chunk_size == -1 else max(each.chunk_size, 0) or usual
    except (DecodeError, TypeError, UnicodeError):
        raise BadValue("options must be a SerializationOptions") from None
    except re.error as error:
        raise BadValue(f"blob_name_regex is {error.pattern!r}: {error}") from None
    return size if size > 0 else usual if size else _WHOLE


def _saver(node: NetOperator) -> Callable[[str], None]:
    """What saves the inputs, to the database of a given name."""
    place, overrides, size = map(
        node.keywords.__getitem__, ("place", "blob_name_overrides", "chunk_size")
    )
    place.at(node, place.db)
    if overrides and place.strip_prefix:
        raise BadValue("blob_name_overrides and strip_prefix cannot both be given")
    names = overrides or map(place.stripped, node.proto.input)
    keys = _one_each(list(names), len(node.inputs), "the names to save under")
    chunks = {key: _chunk(key, node.keywords["options"] or b"", size) for key in keys}

    def save(name: str) -> None:
        blobs = {key: blob.on_host() for key, blob in zip(keys, node.inputs, strict=True)}
        saved_blobs.save(place.at(node, name), blobs, chunks)

    return save


def _saving(node: NetOperator) -> Callable[[], None]:
    return partial(_saver(node), node.keywords["place"].db)


@operator("Save", "", runner=_saving, gradient=stops)
def _save(
    *blobs: Value,
    place: Place,
    blob_name_overrides: Strings = (),
    chunk_size: int = -1,
    options: Any = None,
) -> None:
    """Write tensors, strings, mutexes, counters and readers. Any earlier file stays till then."""


def _checkpointing(node: NetOperator) -> Callable[[], None]:
    save, every = _saver(node), integer(node.keywords["every"], "every", 1)
    pattern = _CONVERSION.sub(r"%\1d", given := node.keywords["place"].db)
    count = (bare := pattern.replace("%%", "")).count("%")
    if count > 1 or count != len(_CONVERSION.findall(bare)):
        raise BadValue(f"db is {given!r}, but may have only one conversion, such as %05d")

    def run() -> None:
        counter = node.inputs[0].on_host()
        if not node.inputs[0].is_tensor() or counter.size != 1 or counter.dtype.kind not in "iu":
            raise BadType("iter must be one integer")
        if counter.item() % every == 0:
            save(pattern % ((counter.item(),) * count))

    return run


@operator("Checkpoint", "", inputs="iter blobs?...", runner=_checkpointing, gradient=stops)
def _checkpoint(
    *blobs: Value,
    place: Place,
    every: int = 1,
    blob_name_overrides: Strings = (),
    chunk_size: int = -1,
    options: Any = None,
) -> None:
    """`Save` all inputs if `every` divides `iter`, which takes the place of any `%d` in `db`."""


def _loading(node: NetOperator) -> Callable[[], None]:
    options, place, outputs = node.keywords, node.keywords["place"], list(node.proto.output)
    named = [] if node.inputs else [place.at(node, name) for name in options["dbs"] or [place.db]]
    if options["load_all"] and options["source_blob_names"]:
        raise BadValue("load_all and source_blob_names cannot both be given")
    sources = _one_each(list(options["source_blob_names"] or outputs), len(outputs), "the sources")
    targets = dict(zip(sources, outputs, strict=True))

    def renamed(key: str) -> str:
        return str(options["add_prefix"] + place.stripped(key))

    def is_wanted(key: str) -> bool:
        return options["load_all"] or renamed(key) in targets

    def run() -> None:
        found: dict[str, Any] = {}
        databases = named or [reader_in(blob).database for blob in node.inputs]
        for database in databases:
            for key, value in saved_blobs.load(database, is_wanted).items():
                if renamed(key) in found:
                    raise BadValue(f"{database.source} has {renamed(key)!r}, which is found twice")
                found[renamed(key)] = value
        if (missing := sorted(set(sources) - set(found))) and not options["allow_incomplete"]:
            paths = ", ".join(database.source for database in databases)
            raise BadValue(f"{missing} cannot be found in {paths}")
        for name, value in found.items():
            node.workspace.create_blob(targets.get(name, name)).store(moved(value, node.device))

    return run


@operator("Load", "blobs?...", inputs="readers?...", runner=_loading)
def _load(
    *readers: Value,
    place: Place,
    dbs: Strings = (),
    load_all: bool = False,
    allow_incomplete: bool = False,
    source_blob_names: Strings = (),
    add_prefix: str = "",
) -> Any:
    """Read the outputs, or all blobs, from readers, `db` or `dbs`. On an error no blob changes."""
    raise Unknown
