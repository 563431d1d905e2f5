"""Which arrays a gradient reads the values of, found by running its rules on shapes alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse.ir.containers import Packing
from demitasse.ir.dtypes import is_float
from demitasse.ir.primitive import Array, Arrays, Front, Primitive
from demitasse.ir.spec import Spec
from demitasse.ops.inference import Reckoner, packed
from demitasse.ops.tape import Tape


class Reading(Reckoner):
    """Computes nothing, and notes each array that an operator takes, itself or through a view.

    Sizes that depend on values are made up, since no rule chooses its operands by them.
    """

    def __init__(self, front: Front) -> None:
        super().__init__(front)
        #: By identity.
        self.read: dict[int, Array] = {}
        #: By identity: each view, which is kept so that no other can take that over, and its base.
        self._views: dict[int, tuple[Array, Array]] = {}

    def _base(self, array: Array) -> Array:
        return self._views.get(id(array), (None, array))[1]

    def _viewing(self, array: Array, view: Array) -> Array:
        self._views[id(view)] = view, self._base(array)
        return view

    def _note(self, arrays: Arrays) -> None:
        self.read |= {id(base): base for base in map(self._base, arrays) if base is not None}

    def apply(self, op: Primitive, inputs: Arrays, out: Any = None) -> Sequence[Array]:
        self._note(inputs)
        return op.shapes(inputs)

    def count(self, op: Primitive, inputs: Arrays) -> int | None:
        self._note(inputs)
        return 1

    def values(self, array: Array) -> list[int] | None:
        self._note([array])
        return [*range(array.shape[0])]

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return self._viewing(array, super().reshape(array, shape))

    def narrow(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return self._viewing(array, super().narrow(array, axis, start, stop))

    def first(self, array: Array, count: Array, more: int = 0) -> Array:
        self._note([count])
        return self._viewing(array, Spec([1 + more], array.dtype))

    def packed_table(self, array: Array, packing: Packing) -> Any:
        return packed(array, packing)


def arrays_read(front: Front, tape: Tape, results: Arrays, names: Sequence[str]) -> list[Array]:
    """Those of a tape's arrays whose values the gradients of the named arguments depend on.

    They are as the tape has them: arguments, views of arguments, and results on the way. `front`
    is the one that it recorded, and only takes in the rules' constants.
    """
    reading, held = Reading(front), tape.outline([])[1]
    seeds = [(x, Spec(x.shape, x.dtype)) for x in results if is_float(x.dtype)]
    tape.backward(reading, seeds, names)
    return [array for array in held if id(array) in reading.read]
