"""What a user's function is given in place of arrays, when `vjp` or `infer` traces it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from demitasse import ir
from demitasse.errors import BadIndex, BadType, BadValue, Error, brief
from demitasse.ir.arguments import integer, result_dtype
from demitasse.ir.containers import StandIn, map_arrays
from demitasse.ir.dtypes import DType, dtype_of, inexact, is_float, working
from demitasse.ir.interpreter import using
from demitasse.ir.numbers import kind_of
from demitasse.ir.primitive import Array, ArrayLike, ArrayOrNumber
from demitasse.ir.spec import Spec
from demitasse.ir.values import Value
from demitasse.kernels.formula import Formula
from demitasse.ops.elementwise import common_dtype, parameter, pointwise
from demitasse.ops.fingerprints import fingerprint
from demitasse.ops.linear import matmul
from demitasse.ops.registry import op
from demitasse.runtime.arrays import as_array

OTHER_TRACE = (
    "a traced array belongs to another call, as when one is kept or vjp is nested: "
    "for second derivatives, use vjp(pullback, grad_out)"
)
#: An array that is no argument is copied where it is used, unless it has more bytes than this.
_MOST_COPIED = 1 << 24


class Input(NamedTuple):
    name: str
    value: Value
    #: What a run reads.
    array: Any


class Trace(NamedTuple):
    """Of a user's function."""

    result: Any
    inputs: list[Input]
    #: The inputs that have gradients.
    arguments: dict[str, Value]
    #: Each parameter as it was given, with the names of those inputs and None for all else.
    forms: dict[str, Any]


class _Inputs(dict[Any, tuple[Input, Any]]):
    """Of one trace. Each has the user's own array beside it, so that no other gets its `id`."""


def input_for(array: Any, name: str) -> Value:
    """A new input of the current trace, for an array or a `Spec`."""
    tracer = ir.tracer()
    if isinstance(array, Spec) and (None in array.shape or not tracer.is_abstract):
        if not tracer.is_abstract:
            raise BadType(f"{name} is a Spec, but must be an array")
        raise BadValue(f"{name} has shape {array.shape}, but every size of an input must be known")
    return tracer.input(array.shape, array.dtype, None if tracer.is_abstract else lambda: array)


def _taken(array: Any, name: str) -> Value:
    """The function may go on to refill the array, though nothing reads it until that returns."""
    tracer = ir.tracer()
    inputs, is_read = tracer.memo(_Inputs), not tracer.is_abstract and isinstance(array, np.ndarray)
    with using(None):
        key = id(array), is_read and fingerprint(array)
    if key not in inputs:
        kept = array.copy() if is_read and array.nbytes <= _MOST_COPIED else array
        inputs[key] = Input(name, input_for(kept, name), kept), array
    return inputs[key][0].value


def _check_unchanged(inputs: _Inputs) -> None:
    for (_, before), ((name, _, kept), array) in inputs.items():
        if before and kept is array and fingerprint(array) != before:
            raise BadValue(
                f"the function changes an array of shape {array.shape} after using it as {name}, "
                "but one so large is not copied: use a new array"
            )


_ARITHMETIC = {
    "+": Formula.__add__,
    "-": Formula.__sub__,
    "*": Formula.__mul__,
    "/": Formula.__truediv__,
}
_SIGNS = {np.add: "+", np.subtract: "-", np.multiply: "*", np.divide: "/", np.matmul: "@"}


@op(public=False)
def _arithmetic(sign: str, left: ArrayOrNumber, right: ArrayOrNumber) -> Array:
    given = {"the left operand": left, "the right operand": right}
    arrays = {name: x for name, x in given.items() if kind_of(x) not in (int, float)}
    dtype = common_dtype(arrays)
    dtype = inexact(dtype) if sign == "/" or float in map(kind_of, (left, right)) else dtype
    exact = dtype_of(working(dtype))
    operands = {name: parameter(x, name, exact) for name, x in given.items()}
    return pointwise(_ARITHMETIC[sign], operands, dtype)


@op(public=False)
def _converted(x: ArrayLike, dtype: DType) -> Array:
    return pointwise(lambda x: x, {"x": x}, dtype)


class TracedArray(StandIn):
    """It has a shape and a dtype, but no values yet. Operators take it as they take an array."""

    __slots__ = ("_is_shared",)

    def shared(self) -> TracedArray:
        """Note that in NumPy, a write to it would show in another array."""
        self._is_shared = True
        return self

    def _assign(self, result: TracedArray) -> TracedArray:
        if hasattr(self, "_is_shared"):
            rule = "write x = x + y, not x += y"
            raise BadValue(f"an argument, a view or an array with views cannot be changed: {rule}")
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise BadValue(f"{self!r} cannot hold {result!r}")
        self._value = (result if result.dtype == self.dtype else result.astype(self.dtype))._value
        return self

    def _value_of(self, array: Any, name: str) -> Value:
        if not isinstance(array, StandIn):
            with using(self._tracer):
                return _taken(array, name)
        if array._tracer is not self._tracer or self._tracer.graph.scope.is_closed:
            raise BadValue(OTHER_TRACE)
        value: Value = array._value
        return value

    def _viewed(self, view: Callable[[Value], Value]) -> TracedArray:
        with using(self._tracer):
            return TracedArray(self._tracer, view(self._value_of(self.shared(), "it"))).shared()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._value.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self._value.dtype
        return dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise BadType("an array of shape () has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"TracedArray({self.shape}, {self.dtype.name!r})"

    def _unreadable(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BadType(f"{self!r} has no values yet, so only Demitasse's operators can take it")

    __array__ = __bool__ = __float__ = __int__ = __eq__ = __ne__ = _unreadable
    __lt__ = __le__ = __gt__ = __ge__ = __setitem__ = _unreadable

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """This is how NumPy does `array + self` and the like."""
        if method != "__call__" or options or ufunc not in _SIGNS:
            self._unreadable()
        return matmul(*inputs) if ufunc is np.matmul else _arithmetic(_SIGNS[ufunc], *inputs)

    def __add__(self, other: Any) -> Any:
        return _arithmetic("+", self, other)

    def __radd__(self, other: Any) -> Any:
        return _arithmetic("+", other, self)

    def __sub__(self, other: Any) -> Any:
        return _arithmetic("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _arithmetic("-", other, self)

    def __mul__(self, other: Any) -> Any:
        return _arithmetic("*", self, other)

    def __rmul__(self, other: Any) -> Any:
        return _arithmetic("*", other, self)

    def __truediv__(self, other: Any) -> Any:
        return _arithmetic("/", self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return _arithmetic("/", other, self)

    def __iadd__(self, other: Any) -> Any:
        return self._assign(self + other)

    def __isub__(self, other: Any) -> Any:
        return self._assign(self - other)

    def __imul__(self, other: Any) -> Any:
        return self._assign(self * other)

    def __itruediv__(self, other: Any) -> Any:
        return self._assign(self / other)

    def __imatmul__(self, other: Any) -> Any:
        return self._assign(self @ other)

    def __neg__(self) -> Any:
        return self * -1

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def astype(self, dtype: Any) -> Any:
        return _converted(self, result_dtype(dtype))

    def reshape(self, *shape: Any) -> TracedArray:
        given = shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape
        sizes = [integer(n, "a size", -1) for n in given]
        if sizes.count(-1) == 1 and (known := -math.prod(sizes)):
            sizes[sizes.index(-1)] = self.size // known
        if math.prod(sizes) != self.size or -1 in sizes:
            raise BadValue(f"an array of shape {self.shape} cannot take the shape {tuple(sizes)}")
        return self._viewed(lambda x: ir.reshape(x, sizes))

    def transpose(self, *axes: Any) -> TracedArray:
        given = axes[0] if len(axes) == 1 and np.iterable(axes[0]) else axes
        order = [n + self.ndim * (n < 0) for n in (integer(x, "an axis") for x in given)]
        return self._viewed(lambda x: x.permuted(order or range(self.ndim)[::-1]))

    @property
    def T(self) -> TracedArray:
        return self.transpose()

    def __getitem__(self, key: Any) -> TracedArray:
        return self._viewed(lambda x: _indexed(x, key if isinstance(key, tuple) else (key,)))


def _indexed(x: Value, key: Sequence[Any]) -> Value:
    """As NumPy's basic indexing."""
    spare, axis = x.ndim - sum(part is not None and part is not ... for part in key), 0
    if spare < 0 or sum(part is ... for part in key) > 1:
        raise BadIndex(f"the index {brief(key)} does not fit an array of shape {x.shape}")
    for part in key:
        if part is ...:
            axis += spare
        elif part is None:
            x, axis = ir.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])), axis + 1
        elif isinstance(part, slice):
            start, stop = (
                n if n is None else integer(n, "a slice") for n in (part.start, part.stop)
            )
            if not (step := integer(1 if part.step is None else part.step, "a step")):
                raise BadValue("the step of a slice cannot be 0")
            x, axis = x.sliced(axis, slice(start, stop, step)), axis + 1
        else:
            x = x.picked(axis, integer(part, "an index (for an array of them, use dm.gather)"))
    return x


def call(
    caller: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Trace:
    """Trace a user's function.

    Arrays of floats among its arguments are traced, also in lists, tuples and dicts. Others stay as
    they are, and become inputs when an operator takes them, as do the arrays that it closes over.
    """
    try:
        return _call(function, args, kwargs)
    except Error as error:
        error.operator = error.operator or caller
        raise


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
    tracer, arguments, forms = ir.tracer(), dict[str, Value](), dict[str, Any]()
    inputs = tracer.memo(_Inputs)

    def stand_in(name: str, given: Any) -> tuple[Any, Any]:
        if isinstance(given, dict | list | tuple) and not _is_array(given) and _has_array(given):
            keys = list(given) if isinstance(given, dict) else range(len(given))
            parts, names = zip(*[stand_in(f"{name}[{k!r}]", given[k]) for k in keys], strict=True)
            if not any(names):
                return given, None
            return like(given, parts), like(given, names)
        if not (_is_array(given) or (isinstance(given, list) and _has_float(given))):
            return given, None
        if isinstance(given, StandIn) and not tracer.is_abstract:
            raise BadValue(OTHER_TRACE)
        is_abstract = isinstance(given, Spec | StandIn)
        array = given if is_abstract else as_array(given, name).view()
        if not (is_float(array.dtype) or is_abstract):
            return given, None
        arguments[name] = value = input_for(array, name)
        inputs[name, None] = Input(name, value, array), array
        return TracedArray(tracer, value).shared(), name

    def argument(name: str, given: Any) -> Any:
        traced, forms[name] = stand_in(name, given)
        return traced

    bound = inspect.signature(function).bind(*args, **kwargs)
    for name, given in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            bound.arguments[name] = {key: argument(key, each) for key, each in given.items()}
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            pairs = [stand_in(f"{name}[{n}]", x) for n, x in enumerate(given)]
            bound.arguments[name], forms[name] = [x for x, _ in pairs], [x for _, x in pairs]
        else:
            bound.arguments[name] = argument(name, given)
    with using(None):
        result = function(*bound.args, **bound.kwargs)
    any_array = TracedArray(tracer, None)

    def unwrapped(part: Any) -> Value:
        if not isinstance(part, StandIn | np.ndarray):
            raise BadType(f"the function gives {brief(part)}, but must give arrays")
        return any_array._value_of(part, "the result")

    result = map_arrays(unwrapped, result, object)
    tracer.graph.scope.is_closed = True
    with using(None):
        _check_unchanged(inputs)
    return Trace(result, [each for each, _ in inputs.values()], arguments, forms)


def like(container: Any, parts: Sequence[Any]) -> Any:
    if isinstance(container, dict):
        return dict(zip(container, parts, strict=True))
    return container._make(parts) if hasattr(container, "_make") else list(parts)


def _leaves(given: Any) -> Iterator[Any]:
    if isinstance(given, dict | list | tuple) and not _is_array(given):
        for part in given.values() if isinstance(given, dict) else given:
            yield from _leaves(part)
    else:
        yield given


def _has_array(given: Any) -> bool:
    return any(map(_is_array, _leaves(given)))


def _has_float(given: Any) -> bool:
    return any(isinstance(leaf, float | np.floating) for leaf in _leaves(given))


def _is_array(given: Any) -> bool:
    return isinstance(given, np.ndarray | Spec | StandIn) or hasattr(given, "__dlpack__")
