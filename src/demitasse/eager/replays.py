"""Repeats a `Call` or a pullback from the addresses of its arrays, without running its rules again.

The first call with given options and layouts notes each plan that it launches and where that
plan's inputs come from. For a gradient, working those out takes far longer than a small kernel.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np

from demitasse.eager import execution
from demitasse.eager.arrays import address_of
from demitasse.eager.calls import Call
from demitasse.eager.front import NUMPY
from demitasse.errors import Error
from demitasse.ir.containers import Packing, SortedSegments
from demitasse.ir.primitive import Array, Arrays, Front, Primitive
from demitasse.ops.tape import Tape

#: A replay frees nothing until it ends, so a call that makes more before its last step has none.
_MOST_HELD_BYTES = 8 << 20
_MOST_REPLAYS = 1024
_PLAIN = frozenset([str, int, bool, type(None)])

#: A number among the inputs and then each step's outputs, and an offset in bytes from that array.
#: The number -1 has the address 0, so its offset is that of a constant.
_Place = tuple[int, int]


class _Unrepeatable(Exception):
    pass


class _Step(NamedTuple):
    call: execution.Call
    places: list[_Place]
    #: The integer that it gave, if later steps were planned for that.
    expected: int | None = None


class _Replay(NamedTuple):
    steps: list[_Step]
    #: Each one's number among the steps' outputs, and its shape if that is another.
    results: list[tuple[int, tuple[int, ...] | None]]
    constants: list[Array]

    def run(self, addresses: list[int]) -> list[Array]:
        """From those of the inputs, and then 0."""
        made: list[Array] = []
        for call, places, expected in self.steps:
            given = [addresses[number] + offset for number, offset in places]
            outputs = execution.launch(call, given, _unreadable)
            if expected is not None and int(outputs[0]) != expected:
                raise _Unrepeatable
            addresses[-1:-1] = given[len(places) :]  # To which the launch has added its outputs.
            made += outputs
        return [made[n] if shape is None else made[n].reshape(shape) for n, shape in self.results]


def _unreadable(number: int) -> NoReturn:
    raise _Unrepeatable


_replays: OrderedDict[Hashable, _Replay] = OrderedDict()


def results(
    call: Call, layouts: Sequence[Hashable], addresses: Sequence[int], arrays: Callable[[], Arrays]
) -> Sequence[Any]:
    """`call.results` of NumPy arrays, which `arrays` is asked for only if there is no replay.

    Each layout must settle the shape, strides and dtype of the array at that address.
    """
    held = _arrays_of(call.options["segments"]) if "segments" in call.options else []
    values = call.options.values()
    try:
        options: list[Hashable] = [*map(type, values)]
        options += values if _PLAIN.issuperset(options) else map(_exact, values)
    except _Unrepeatable:
        return call.results(NUMPY, arrays())
    key = call.definition, call.packing, call.wrt, *call.names, *call.options, *options, *layouts
    if (found := _replayed(key, [*addresses, *map(address_or_0, held), 0])) is not None:
        return found
    given = arrays()
    return _recorded(key, [*given, *held], lambda front: call.results(front, given))


def gradients(
    tape: Tape, seeds: Sequence[tuple[Array, Array]], names: Sequence[str]
) -> dict[str, Any]:
    """`tape.backward` on NumPy arrays."""
    names = list(dict.fromkeys(names))
    outline, arrays = tape.outline([*chain(*seeds), *[tape.arguments[name] for name in names]])
    key = outline, len(seeds), *map(layout_of, arrays)
    found: Sequence[Any] | None = _replayed(key, [*map(address_of, arrays), 0])
    if found is None:
        found = _recorded(key, arrays, lambda front: [*tape.backward(front, seeds, names).values()])
    return dict(zip(names, found, strict=True))


def _replayed(key: Hashable, addresses: list[int]) -> list[Array] | None:
    if (replay := _replays.get(key)) is not None:
        try:
            return replay.run(addresses)
        except (_Unrepeatable, Error):
            pass  # The call itself finds its new sizes, or words its error.
    return None


def _recorded(key: Hashable, inputs: Arrays, compute: Callable[[Front], Arrays]) -> Sequence[Any]:
    recorder = _Recorder(inputs)
    found = compute(recorder)
    if (replay := recorder.finish(found)) is not None:
        _replays[key] = replay
        if len(_replays) > _MOST_REPLAYS:
            _replays.popitem(last=False)
    return found


def address_or_0(array: Array | None) -> int:
    return 0 if array is None else address_of(array)


def layout_of(array: Array | None) -> Hashable:
    return None if array is None else (array.shape, array.strides, array.dtype)


def _exact(value: Any) -> Hashable:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    kind: Any = type(value)
    if kind in _PLAIN or isinstance(value, np.dtype):
        return kind, value
    if kind is float:
        return kind, value.hex()
    if (kind is tuple or kind is list) and len(value) <= 8:
        return kind, *map(_exact, value)
    if isinstance(value, SortedSegments):
        return kind, value._rows, value._ignored, *map(layout_of, _arrays_of(value))
    raise _Unrepeatable


def _arrays_of(segments: Any) -> list[Array]:
    is_held = isinstance(segments, SortedSegments)
    return [segments._offsets, segments._order, segments._ids] if is_held else []


class _Recorder:
    """The NumPy front, with notes. It gives up on whatever a replay could not do the same."""

    def __init__(self, inputs: Arrays) -> None:
        self._inputs = len(inputs)
        #: By identity. The array is kept, so that no other can take that over.
        self._places: dict[int, tuple[Array, _Place]] = {id(None): (None, (-1, 0))}
        self._places |= {id(x): (x, (n, 0)) for n, x in enumerate(inputs) if x is not None}
        self._steps: list[_Step] = []
        self._made: list[Array] = []
        self._constants: list[Array] = []
        self._is_repeatable = len(self._places) == 1 + sum([x is not None for x in inputs])

    def _give_up(self) -> None:
        self._is_repeatable = False
        self._places, self._made = {}, []

    def _taken(self, array: Array) -> Array:
        """One that is not known was made from the options and shapes, which a replay shares."""
        if self._is_repeatable and id(array) not in self._places:
            self._constants.append(array)
            self._places[id(array)] = array, (-1, address_of(array))
        return array

    def _viewing(self, array: Array, view: Array) -> Array:
        if id(array) in self._places and np.may_share_memory(array, view):
            number, offset = self._places[id(array)][1]
            self._places[id(view)] = view, (number, offset + address_of(view) - address_of(array))
        else:
            self._give_up()
        return view

    def array(self, value: Any, name: str) -> Array:
        return self._taken(NUMPY.array(value, name))

    def integers(self, value: Any, name: str) -> Array:
        return self._taken(NUMPY.integers(value, name))

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
        is_known = out is None and all([id(x) in self._places for x in inputs])  # noqa: C419
        if not is_known or sum([x.nbytes for x in self._made]) > _MOST_HELD_BYTES:
            self._give_up()
        outputs = NUMPY.apply(op, inputs, out)
        if self._is_repeatable:
            places = [self._places[id(x)][1] for x in inputs]
            self._steps.append(_Step(execution.prepare(op, inputs), places))
            for output in outputs:
                self._places[id(output)] = output, (self._inputs + len(self._made), 0)
                self._made.append(output)
        return outputs

    def count(self, op: Primitive, inputs: Arrays) -> int | None:
        count = int(self.apply(op, inputs)[0])
        if self._is_repeatable:
            self._steps[-1] = self._steps[-1]._replace(expected=count)
        return count

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return self._viewing(array, NUMPY.reshape(array, shape))

    def narrow(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return self._viewing(array, NUMPY.narrow(array, axis, start, stop))

    def packed_table(self, array: Array, packing: Packing) -> Any:
        table = NUMPY.packed_table(array, packing)
        self._viewing(array, table._bytes)
        return table

    def update(self, op: Primitive, inputs: Arrays, names: Sequence[str]) -> None:
        self._give_up()
        NUMPY.update(op, inputs, names)

    def values(self, array: Array) -> list[int] | None:
        self._give_up()
        return NUMPY.values(array)

    def first(self, array: Array, count: Array, more: int = 0) -> Array:
        self._give_up()
        return NUMPY.first(array, count, more)

    def sparse_rows(self, indices: Array, values: Array, shape: Sequence[int]) -> Any:
        self._give_up()
        return NUMPY.sparse_rows(indices, values, shape)

    def finish(self, results: Arrays) -> _Replay | None:
        """A replay, if each result is the whole of an output, in order."""
        found = []
        for result in results:
            number = self._places.get(id(result), (None, (-1, 0)))[1][0] - self._inputs
            if (
                number < 0
                or result.size != self._made[number].size
                or not result.flags.c_contiguous
            ):
                return None
            found.append(
                (number, None if result.shape == self._made[number].shape else result.shape)
            )
        return _Replay(self._steps, found, self._constants) if self._is_repeatable else None
