"""The nets that operators hold, and which blobs an operator with such nets reads and writes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from demitasse.caffe2.runtime.arguments import converted, make_argument, value_of
from demitasse.errors import BadType, BadValue

#: The arguments that hold the bodies of each control operator, in the order in which they run.
_BODIES = {"If": ("then_net", "else_net"), "While": ("cond_net", "loop_net"), "Do": ("net",)}
#: The operators that make what only control operators have a use for.
STACKS = ("CreateScope", "CreateTape")


def held_nets(op: Any) -> list[Any]:
    """Those of any operator, whatever it does with them."""
    return [net for x in op.arg for net in [*[x.n] * x.HasField("n"), *x.nets]]


def is_control(op: Any) -> bool:
    """Caffe2's gradient of `Do` is another `Do`, which reads what the first left in its scope."""
    return op.type in _BODIES and not (op.type == "Do" and op.is_gradient_op)


def within(op: Any) -> list[Any]:
    """It, and the operators in its bodies."""
    nets = held_nets(op) if op.type in _BODIES else ()
    return [op, *(inner for net in nets for each in net.op for inner in within(each))]


def kinds(op: Any) -> list[str]:
    return [each.type for each in within(op)]


def bodies(op: Any) -> dict[str, Any]:
    """The operator's own messages, by the names of their arguments."""
    given = {each.name: each for each in op.arg}
    names = [name for name in _BODIES[op.type] if name in given]
    for name in names:
        if not given[name].HasField("n"):
            raise BadType(f"{name} must be a net")
    if needed := {"then_net", "loop_net", "net"}.intersection(_BODIES[op.type]).difference(names):
        raise BadValue(f"the argument {needed.pop()} must be given")
    return {name: given[name].n for name in names}


def bindings(op: Any) -> dict[str, str]:
    """The outer blob for each name that the net of a `Do` shares."""
    given = {each.name: value_of(each) for each in op.arg}
    names = converted("inner_blobs", "Strings", given.get("inner_blobs", ())) or ()
    places = converted("outer_blobs_idx", "Ints", given.get("outer_blobs_idx", ())) or ()
    outer = [*op.input[:-1], *op.output[:-1]]
    if len(names) != len(places) or not all(0 <= place < len(outer) for place in places):
        raise BadValue(
            f"outer_blobs_idx must hold a number below {len(outer)} for each of inner_blobs"
        )
    found = {name: outer[place] for name, place in zip(names, places, strict=True)}
    if len(set(found.values())) < len(names):
        raise BadValue("inner_blobs and outer_blobs_idx must pair blobs one to one")
    return found


def bind(op: Any, names: Mapping[str, str]) -> None:
    """Set the `bindings` of a `Do`."""
    outer = [*op.input[:-1], *op.output[:-1]]
    for each in [x for x in op.arg if x.name in ("inner_blobs", "outer_blobs_idx")]:
        op.arg.remove(each)
    op.arg.append(make_argument("inner_blobs", list(names)))
    op.arg.append(make_argument("outer_blobs_idx", list(map(outer.index, names.values()))))


class Uses(NamedTuple):
    #: The blobs that may be read before they are written, and those that may be written.
    reads: Sequence[str]
    writes: Sequence[str]
    #: Those that every run writes.
    certain: Collection[str]

    @property
    def sources(self) -> list[str]:
        """The blobs whose earlier values count: those that are read, or may be left as they are."""
        return _distinct(self.reads, [x for x in self.writes if x not in self.certain])


def _distinct(*lists: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


def _in_turn(parts: Iterable[Uses]) -> Uses:
    reads, writes, certain = list[str](), list[str](), set[str]()
    for part in parts:
        reads += [name for name in part.reads if name not in certain]
        writes += part.writes
        certain.update(part.certain)
    return Uses(_distinct(reads), _distinct(writes), certain)


def uses_of(ops: Iterable[Any]) -> Uses:
    return _in_turn(uses(op) for op in ops if op.type != "AppendToTape")


def uses(op: Any) -> Uses:
    """A control operator need not list what its bodies use. Scopes and tapes are left out."""
    if not is_control(op):
        return Uses(op.input, op.output, op.output)
    parts = {name: uses_of(net.op) for name, net in bodies(op).items()}
    if op.type == "Do":
        names = bindings(op)
        return Uses(*([names[x] for x in group if x in names] for group in parts["net"]))
    nothing, test = Uses((), (), ()), Uses(op.input[:1], (), ())
    if op.type == "While":
        return _in_turn(
            [parts.get("cond_net", nothing), test, parts["loop_net"]._replace(certain=())]
        )
    yes, no = parts["then_net"], parts.get("else_net", nothing)
    reads, writes = _distinct(test.reads, yes.reads, no.reads), _distinct(yes.writes, no.writes)
    return Uses(reads, writes, set(yes.certain).intersection(no.certain))


def ports(op: Any) -> tuple[list[str], list[str]]:
    """Its inputs and its outputs, with those that only its bodies name."""
    found = uses(op)
    return _distinct(op.input, found.reads), _distinct(op.output, found.writes)


def results(op: Any) -> list[str]:
    """The outputs that may be tensors. If it lists none, those that its bodies leave unread."""
    if not is_control(op):
        return [] if op.type in STACKS else [*op.output]
    writes = uses(op).writes
    if (listed := [name for name in op.output if name in writes]) or op.type == "Do":
        return listed
    unread = _distinct(*(left_unread(net.op) for net in bodies(op).values()))
    return [name for name in unread if name not in op.input[:1]]


def left_unread(ops: Iterable[Any]) -> list[str]:
    """The results that no operator reads after they are last written."""
    unread: dict[str, None] = {}
    for op in ops:
        if op.type != "AppendToTape":
            for name in ports(op)[0]:
                unread.pop(name, None)
            unread.update(dict.fromkeys(results(op)))
    return list(unread)


def boundary(ops: Iterable[Any]) -> tuple[list[str], set[str]]:
    """The blobs that operators read before writing them, and those that they write."""
    needed: dict[str, None] = {}
    written: set[str] = set()
    for inputs, outputs in map(ports, ops):
        needed.update(dict.fromkeys(name for name in inputs if name not in written))
        written.update(outputs)
    return list(needed), written
