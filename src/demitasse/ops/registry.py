"""`@op`: an operator is a function of values. Called on arrays, it is compiled and run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from demitasse.errors import BadType, BadValue, Error
from demitasse.ir.containers import StandIn, map_arrays
from demitasse.ir.dtypes import is_float
from demitasse.ir.interpreter import active, using
from demitasse.ir.primitive import check_out
from demitasse.ir.spec import Spec
from demitasse.ir.tracer import Tracer
from demitasse.ops.arguments import KINDS, LISTED, SINGLE, Arguments, Kind, Traced
from demitasse.runtime.arrays import check_writable, overlaps
from demitasse.runtime.compiler import Compiler, Request
from demitasse.runtime.evaluator import CALLS

F = TypeVar("F", bound=Callable[..., Any])


class Definition:
    """An operator's own function, with its parameters sorted by their annotations."""

    def __init__(self, function: Callable[..., Any], is_public: bool = False) -> None:
        self.function, self.name, self.is_public = function, function.__name__, is_public
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self.positional = tuple([p.name for p in parameters if p.kind is not p.KEYWORD_ONLY])
        texts = {p.name: p.annotation.removesuffix(" | None") for p in parameters}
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

    def describe(self, public: Any, module: str) -> None:
        """Give a binding's function this one's name and signature."""
        public.__name__ = public.__qualname__ = self.name
        public.__module__, public.__signature__ = module, self.signature
        summary = (self.function.__doc__ or "").partition("\n")[0]
        public.__doc__ = f"{summary}\n\nThe arguments are those of `demitasse.{self.name}`."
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
        return Request(arrays, arguments.sizes, arguments.numbers).describe(arrays)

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
def op(*, public: bool = True, module: str = "demitasse") -> Callable[[F], F]: ...
def op(function: Any = None, /, *, public: bool = True, module: str = "demitasse") -> Any:
    """Register an operator. Called within a trace, it adds its nodes to that."""
    if function is None:
        return functools.partial(op, public=public, module=module)
    definition = Definition(function, public)

    @functools.wraps(function)
    def operator(*args: Any, **kwargs: Any) -> Any:
        if type(active()) is Tracer:
            return function(*args, **kwargs)
        given = definition.named(args, kwargs)
        try:
            try:
                result = definition.run(Arguments(definition.kinds, given), NUMPY)
            except Traced as found:
                return _in_a_users_trace(definition, given, found.args[0])
        except Error as error:
            error.operator = definition.name if public else None
            raise
        return given.get("out") if result is None else result

    operator.__module__ = module if public else function.__module__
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
