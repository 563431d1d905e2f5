"""The `Front` for NumPy, and the public functions that it makes of definitions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from demitasse.eager import arrays, execution
from demitasse.eager.quantized_rows import QuantizedRows
from demitasse.eager.sparse_rows import SparseRows
from demitasse.errors import Error
from demitasse.ir.containers import Packing
from demitasse.ir.primitive import Array, Arrays, Front, Primitive

P = ParamSpec("P")
R = TypeVar("R")


class NumPyFront:
    array = staticmethod(arrays.as_array)
    integers = staticmethod(arrays.as_integers)
    apply = staticmethod(execution.run)
    update = staticmethod(execution.update)

    def count(self, op: Primitive, inputs: Arrays) -> int | None:
        return int(execution.run(op, inputs)[0])

    def values(self, array: Array) -> list[int] | None:
        return list(array.tolist())

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return array.reshape(shape)

    def narrow(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return array[(slice(None),) * axis + (slice(start, stop),)]

    def first(self, array: Array, count: Array, more: int = 0) -> Array:
        return array[: int(count) + more]

    def sparse_rows(self, indices: Array, values: Array, shape: Sequence[int]) -> Any:
        return SparseRows._trusted(indices, values, tuple(shape))

    def packed_table(self, array: Array, packing: Packing) -> Any:
        return QuantizedRows(array, packing.bits, width=packing.width)


NUMPY: Front = NumPyFront()
#: By identity: a wrapper of a public function copies its attributes, but may compute anything.
DEFINITIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def publish(
    definition: Callable[Concatenate[Front, P], Any], returns: type[R], module: str = "demitasse"
) -> Callable[P, R]:
    """A definition as a function of NumPy arrays, whose errors carry its name."""

    @functools.wraps(definition)
    def function(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return definition(NUMPY, *args, **kwargs)
        except Error as error:
            error.operator = definition.__name__
            raise

    signature = inspect.signature(definition)
    public: Any = function
    public.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    public.__module__ = module
    DEFINITIONS[function] = definition
    return function
