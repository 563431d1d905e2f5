"""`@op`: an operator is a function of values. Called on arrays, it is compiled and run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin, overload

import numpy as np

from demitasse.errors import BadType, BadValue, Error
from demitasse.ir.containers import StandIn, map_arrays
from demitasse.ir.dtypes import is_float
from demitasse.ir.interpreter import active, using
from demitasse.ir.primitive import check_out
from demitasse.ir.spec import Spec
from demitasse.ir.tracer import Tracer
from demitasse.ops.arguments import KINDS, LISTED, SINGLE, Arguments, Kind, Traced
from demitasse.ops.forms import Forms
from demitasse.runtime.arrays import check_writable, overlaps
from demitasse.runtime.compiler import Compiler, Define
from demitasse.runtime.evaluator import CALLS
from demitasse.runtime.requests import Request

F = TypeVar("F", bound=Callable[..., Any])


class Traits(NamedTuple):
    """The fields of `@op`: what annotations cannot say."""

    #: Only a public operator is exported, documented and bound to PyTorch and JAX.
    public: bool = True
    module: str = "demitasse"
    #: If the return type is a union, the flag that chooses its second half.
    more_results_if: str | None = None
    #: Under PyTorch's autocast, its floats take the narrow dtype, or float32. By default, neither.
    autocast: Literal["narrow", "float32"] | None = None
    #: How `vmap` over the first array alone can be one call: the first axis of that array and of
    #: the results counts independent samples, or all axes but `axis` do.
    batching: Literal["first", "axis"] | None = None
    #: The results are images in the `layout` of `x`, and so keep PyTorch's memory format.
    keeps_format: bool = False
    #: What a `weight_layout` of None means.
    weight_layout: str = "OIK"


class Definition:
    """An operator's own function, with its parameters sorted by their annotations."""

    def __init__(self, function: Callable[..., Any], traits: Traits) -> None:
        self.function, self.name, self.traits = function, function.__name__, traits
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self.positional = tuple([p.name for p in parameters if p.kind is not p.KEYWORD_ONLY])
        #: The annotation of each parameter, as text.
        self.types = texts = {p.name: p.annotation.removesuffix(" | None") for p in parameters}
        self.returns: str = self.signature.return_annotation
        self.kinds = {name: KINDS[text] for name, text in texts.items() if text in KINDS}
        self.arrays = tuple([name for name, kind in self.kinds.items() if kind in SINGLE])
        self.lists = tuple([name for name, kind in self.kinds.items() if kind in LISTED])
        #: The arrays that it updates in place.
        self.targets = [n for n, kind in self.kinds.items() if kind is Kind.WRITTEN and n != "out"]

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All arguments by name. The function itself refuses unknown and missing ones."""
        # The compiler of PyTorch 2.9 takes `strict=False` for True.
        arguments = dict(zip(self.positional, args))  # noqa: B905
        arguments.update(kwargs)
        if len(arguments) != len(args) + len(kwargs):
            self.signature.bind(*args, **kwargs)
        return arguments

    def choices(self, name: str) -> tuple[Any, ...]:
        """Those of a parameter whose type is a `Literal`."""
        hint = eval(self.types[name], self.function.__globals__)
        return get_args(hint) if get_origin(hint) is Literal else ()

    def packed(self, results: Sequence[Any]) -> Any:
        """A binding's results, as the function gives its own."""
        if self.returns == "list[Array]":
            return list(results)
        return results[0] if len(results) == 1 else tuple(results)

    def describe(self, public: Any, package: str) -> None:
        """Give a binding's function this one's name, signature and docstring."""
        public.__name__ = public.__qualname__ = self.name
        public.__module__ = self.traits.module.replace("demitasse", package)
        public.__signature__, public.__doc__ = self.signature, self.function.__doc__
        # Tracebacks name a function by its code, and compilers key their caches by it.
        public.__code__ = public.__code__.replace(co_name=self.name)

    def has_gradient(self, name: str, array: Any) -> bool:
        """For an argument, or an entry of one."""
        kind = self.kinds.get(name.partition("[")[0])
        return kind in (Kind.ARRAY, Kind.ARRAYS, Kind.ARRAY_OR_NUMBER) and is_float(array.dtype)

    def key(self, arguments: Arguments) -> Any:
        return (self.function, *arguments.parts) if arguments.is_keyed else None

    def traced(self, arguments: Arguments, *sorts: Sequence[Any]) -> Any:
        given = arguments.joined(*sorts)
        result = self.function(**given)
        return result if given.get("out") is None else None

    def function_of(self, rest: dict[str, Any], names: Sequence[str], _: Any) -> tuple[Any, Define]:
        """For a compiler: a call on arrays of these names, and otherwise like `rest`."""
        arguments = Arguments(self.kinds, rest)
        arguments.parts += names
        return self.key(arguments), functools.partial(self.traced, arguments)

    def run(self, arguments: Arguments, runner: Runner) -> Any:
        """The result, or None if it is written to `out`."""
        if self.targets or "out" in arguments.parts:
            return self._write(arguments, runner)
        return runner.call(self, arguments)

    def _write(self, arguments: Arguments, runner: Runner) -> Any:
        """No kernel may write to memory that it reads."""
        names, arrays, memory = arguments.names(), arguments.arrays, runner.memory
        written = {n: memory(x, n) for n, x in zip(names, arrays, strict=True) if n in self.targets}
        if "out" in names:
            out, others = (
                arrays[names.index("out")],
                [memory(x) for x, n in zip(arrays, names, strict=True) if n != "out"],
            )
            check_writable(place := memory(out, "out"), "out")
            if overlaps(place, others):
                given = {name: x for name, x in arguments.given.items() if name != "out"}
                result = runner.call(self, Arguments(self.kinds, given, arguments.kept))
                check_out(out, Spec(result.shape, result.dtype))
                out[...] = result
                return None
        for number, (name, array) in enumerate(written.items()):
            check_writable(array, name)
            for other, earlier in [*written.items()][:number]:
                if np.may_share_memory(array, earlier) and np.shares_memory(array, earlier):
                    raise BadValue(f"{name} shares memory with {other}, but each must have its own")
        for number, name in enumerate(names if written else ()):
            place = None if name in written else memory(arrays[number])
            if place is not None and overlaps(place, [*written.values()]):
                arrays[number] = arrays[number].copy()
        return runner.call(self, arguments)


class Runner:
    """Calls operators on NumPy arrays. One for another device is a subclass."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler

    def request(self, arrays: Sequence[Any], arguments: Arguments) -> Request:
        arguments.arrays = arrays
        return arguments.describe(arrays)

    def memory(self, array: Any, name: str | None = None) -> Any:
        """A NumPy array that lies where this one does, or None. One to write to has a name."""
        return array

    def call(self, definition: Definition, arguments: Arguments) -> Any:
        define = functools.partial(definition.traced, arguments)
        request = self.request(arguments.arrays, arguments)
        return self.compiler.call(definition.key(arguments), request, define)


class _Rehearsal(Runner):
    def call(self, definition: Definition, arguments: Arguments) -> Any:
        define = functools.partial(definition.traced, arguments)
        request = self.request(arguments.arrays, arguments)
        return self.compiler.prepare(definition.key(arguments), request, define)


NUMPY = Runner(CALLS)
#: By identity: a wrapper of an operator copies its attributes, but may compute anything.
DEFINITIONS: dict[Callable[..., Any], Definition] = {}


@overload
def op(function: F, /) -> F: ...
@overload
def op(**fields: Any) -> Callable[[F], F]: ...
def op(function: Any = None, /, **fields: Any) -> Any:
    """Register an operator, with any `Traits`. Called within a trace, it adds its nodes to that."""
    if function is None:
        return functools.partial(op, **fields)
    traits = Traits(**fields)
    definition = Definition(function, traits)
    kinds = definition.kinds
    forms = Forms(kinds, definition.named, [np.ndarray], definition.function_of)

    @functools.wraps(function)
    def operator(*args: Any, **kwargs: Any) -> Any:
        if type(active()) is Tracer:
            return function(*args, **kwargs)
        try:
            if found := forms.find(args, kwargs):
                (key, define), arrays, sizes, numbers = found
                return CALLS.call(key, Request(arrays, sizes, numbers).describe(arrays), define)
            given = definition.named(args, kwargs)
            try:
                result = definition.run(Arguments(kinds, given), NUMPY)
            except Traced as traced:
                return _in_a_users_trace(definition, given, traced.args[0])
        except Error as error:
            error.operator = definition.name if traits.public else None
            raise
        return given.get("out") if result is None else result

    operator.__module__ = traits.module if traits.public else function.__module__
    DEFINITIONS[operator] = definition
    return operator


def prepared(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """A call that is checked, planned and compiled, so that only its values can yet be refused."""
    definition = DEFINITIONS[operator]
    arguments = Arguments(definition.kinds, definition.named(args, kwargs))
    return definition.run(arguments, _Rehearsal(CALLS))  # type: ignore[no-any-return]


def definition_of(op: Any, caller: str) -> Definition | None:
    """None for a function that is no operator."""
    if not callable(op):
        raise BadType(f"{caller}: op is {op!r}, but must be an operator or a function of operators")
    return DEFINITIONS.get(op) if inspect.isfunction(op) else None


def _in_a_users_trace(definition: Definition, given: dict[str, Any], like: StandIn) -> Any:
    if definition.targets or given.get("out") is not None:
        raise BadValue("a function that is being traced cannot write to an array")
    arguments = Arguments(definition.kinds, given, (StandIn, Spec))
    values = list(map(like._value_of, arguments.arrays, arguments.names()))
    with using(like._tracer):
        result = definition.traced(arguments, values, arguments.sizes, arguments.numbers)
    return map_arrays(lambda value: type(like)(like._tracer, value), result)
