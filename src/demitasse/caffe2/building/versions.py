"""Which value of each blob every operator of a list reads and writes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import subnets

#: A blob's name, and the number of one of the values that it holds in turn.
Version: TypeAlias = tuple[str, int]


def _declared(op: Any) -> Any:
    """For a control operator, one that lists all that its bodies use or may leave as it is."""
    if not subnets.is_control(op):
        return op
    (copy := caffe2_pb2.OperatorDef()).CopyFrom(op)
    uses = subnets.uses(op)
    copy.input[:], copy.output[:] = uses.sources, uses.writes
    return copy


class Versions:
    def __init__(self, operators: Iterable[Any]) -> None:
        self.originals = list(operators)
        self.operators = list(map(_declared, self.originals))
        #: For each operator, the versions that it reads, and those that it writes.
        self.versions: list[tuple[dict[str, int], dict[str, int]]] = []
        self.latest: dict[str, int] = {}
        self.first_reader: dict[Version, int] = {}
        #: The first operator to overwrite each version that does not last, by any name.
        self.overwriter: dict[Version, int] = {}
        aliases: dict[str, set[str]] = {}
        for number, op in enumerate(self.operators):
            read = {name: self.latest.setdefault(name, 0) for name in op.input}
            written = {name: self.latest.get(name, -1) + 1 for name in op.output}
            for version in read.items():
                self.first_reader.setdefault(version, number)
            for name in written:
                if op.type == "Alias":
                    aliases.pop(name, set()).discard(name)
                for each in aliases.get(name, {name} if name in self.latest else ()):
                    self.overwriter.setdefault((each, self.latest[each]), number)
            if op.type == "Alias" and op.input:
                group = aliases.setdefault(op.input[0], {op.input[0]})
                group.update(written)
                aliases.update(dict.fromkeys(written, group))
            self.latest.update(written)
            self.versions.append((read, written))
