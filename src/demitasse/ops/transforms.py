"""`dm.vjp` and `dm.infer`, of an operator or of any function that is built from operators."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from demitasse.errors import BadType, BadValue, brief, error_context
from demitasse.ir.containers import PackedTable, Sparse, arrays_in, map_arrays
from demitasse.ir.dtypes import NumPyArray, is_float
from demitasse.ir.interpreter import using
from demitasse.ir.nodes import Node
from demitasse.ir.primitive import ArrayLike
from demitasse.ir.tracer import Tracer
from demitasse.ir.values import Value
from demitasse.ops import traced
from demitasse.ops.arguments import Arguments, Traced
from demitasse.ops.calls import seed
from demitasse.ops.fingerprints import fingerprint
from demitasse.ops.recordings import Read, Recording, Replayed
from demitasse.ops.registry import NUMPY, Definition, definition_of
from demitasse.ops.sparse_rows import SparseRows
from demitasse.passes import autodiff
from demitasse.runtime.arrays import as_array, check_writable, overlaps
from demitasse.runtime.compiler import Compiler
from demitasse.runtime.evaluator import CALLS, EVALUATOR
from demitasse.runtime.requests import Request

_FUNCTIONS = Compiler(EVALUATOR, most_keys=256)


def vjp(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
    """Call a function, and give its result with another that computes its gradients.

    >>> out, pullback = dm.vjp(dm.segment_reduce, [1.0, 2, 3], "mean", lengths=[2, 1])
    >>> pullback([1.0, 1])
    {'data': array([0.5, 0.5, 1. ])}

    `op` is an operator, or any function that is built from operators:

    >>> out, pullback = dm.vjp(lambda x, w: dm.softmax(x @ w)[:, 0], [[1.0, 2]], np.eye(2))
    >>> pullback([1.0])["x"].round(3)
    array([[ 0.197, -0.197]])

    A pullback can be differentiated in turn, for second derivatives: the result of
    `vjp(pullback, grad_out)` is the dict of gradients, and its pullback takes a dict like it.
    """
    if isinstance(op, Pullback):
        return op._differentiated(*args, **kwargs)
    if (definition := definition_of(op, "vjp")) is None:
        return _of_a_function(op, args, kwargs)
    with error_context(definition.name):
        try:
            arguments = Arguments(definition.kinds, definition.named(args, kwargs))
        except Traced:
            raise BadValue(traced.OTHER_TRACE) from None
        arrays, out = arguments.arrays, arguments.given.get("out")
        if out is not None:
            others = [x for x, name in zip(arrays, arguments.names(), strict=True) if name != "out"]
            check_writable(out, "out")
            if overlaps(out, others):
                raise BadValue("out overlaps an argument, but the pullback will need that as it is")
        key, define = definition.key(arguments), partial(_forward, definition, arguments)
        result, *more = CALLS.call(key and (vjp, key), NUMPY.request(arrays, arguments), define)
    if out is not None:
        result, arrays = out, others
    return result, Pullback(definition.name, CALLS, arrays, *more)


def _forward(definition: Definition, arguments: Arguments, *sorts: Sequence[Any]) -> Any:
    named = list(zip(arguments.names(), sorts[0], strict=True))
    with autodiff.recording() as nodes:
        result = definition.function(**arguments.joined(*sorts))
    order = [*definition.signature.parameters]
    floats = [(name, x) for name, x in named if definition.has_gradient(name, x)]
    floats.sort(key=lambda pair: order.index(_parameter(pair[0])))
    inputs = [(name, x) for name, x in named if name != "out"]
    kept = _kept(Replayed(nodes, dict(floats), result), inputs)
    return None if len(inputs) < len(named) else result, *kept


def _kept(
    forward: Replayed, inputs: Sequence[tuple[str, Value]], forms: Mapping[str, Any] = {}
) -> tuple[Any, ...]:
    """What a pullback needs: the names of the inputs, a recording, the residuals and the sizes."""
    recording = Recording(forward.nodes, [x for _, x in inputs], forward.arguments, forward.result)
    names = _Names([name for name, _ in inputs], forms)
    return names, recording, recording.keep_residuals(), recording.symbols


class _Names(list[str]):
    """Those of the arrays that a pullback holds. The compiler hands it back as it is."""

    def __init__(self, names: Iterable[str], forms: Mapping[str, Any]) -> None:
        super().__init__(names)
        self.forms = forms
        #: For the gradients of some arguments, what the caller could change that they read.
        self.watched: dict[tuple[str, ...], list[Read]] = {}

    def nested(self, parameter: str, grads: Mapping[str, Any]) -> Any:
        """The gradients of its arrays, in lists and dicts as those were given."""
        if parameter in grads:
            return grads[parameter]
        form = self.forms.get(parameter)
        form = form or [x for x in dict.fromkeys(self) if _parameter(x) == parameter]
        return map_arrays(grads.get, form, str)


def _of_a_function(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Pullback]:
    """It may depend on anything, so it is traced at every call. Equal traces are compiled once."""
    tracer = Tracer(EVALUATOR)
    with using(tracer), autodiff.recording() as nodes:
        result, inputs, arguments, forms = traced.call("vjp", function, args, kwargs)
    names, values, arrays = zip(*inputs, strict=True) if inputs else ((), (), ())
    with using(tracer):
        first = Recording(nodes, values, arguments, result)

    def define(values: Sequence[Value], *_: Any) -> Any:
        forward = first.replay(values, (), checks=True)
        return forward.result, *_kept(forward, list(zip(names, values, strict=True)), forms)

    key, name = (first.key(), *names, repr(forms)), getattr(function, "__name__", "vjp")
    with error_context(name):
        result, *more = _FUNCTIONS.call(key, Request(arrays).describe(arrays), define)
    return result, Pullback(name, _FUNCTIONS, arrays, *more)


def _parameter(name: str) -> str:
    """That of an argument, or of one array in a list such as `arrays[2]`."""
    return name.partition("[")[0]


class Pullback:
    """Turns the gradient of a result into those of the arguments, by parameter name.

    It keeps no copies of the arguments, and raises if one that a gradient needs has changed.
    """

    __module__ = "demitasse"

    def __init__(
        self,
        name: str,
        compiler: Compiler,
        arrays: Sequence[NumPyArray],
        names: _Names,
        recording: Recording,
        residuals: Sequence[NumPyArray],
        sizes: Sequence[int],
        *,
        seen: Mapping[int, bytes] | None = None,
    ) -> None:
        self._name, self._compiler, self._names = name, compiler, names
        self._recording, self._sizes = recording, sizes
        # Views of its own, whose shapes no one can set.
        self._held = [*[x.view() for x in arrays], *residuals]
        #: By number, the fingerprints of the arrays that the caller can reach and a gradient reads.
        self._seen = dict(seen or {})
        for each in self._watched(recording.reads):
            if each.array not in self._seen:
                self._seen[each.array] = self._fingerprint(each)

    def __call__(self, grad_out: ArrayLike, wrt: Iterable[str] | None = None) -> dict[str, Any]:
        """`wrt` names the arguments to compute gradients for: by default, all floating ones."""
        with error_context(self._name):
            key, request, define = self._backward(grad_out, wrt)
            grads = self._compiler.call(key, request, lambda *sorts: define(*sorts).result)
        return {name: _with_sparse_rows(grad) for name, grad in grads.items()}

    def _differentiated(self, grad_out: Any, wrt: Any = None) -> tuple[Any, Pullback]:
        with error_context(self._name):
            key, request, backward = self._backward(grad_out, wrt, again=True)
            names = [*self._names, *[""] * (len(self._held) - len(self._names)), *key[-1]]

            def define(values: Sequence[Value], *sorts: Any) -> Any:
                forward = backward(values, *sorts)
                inputs = list(zip(names, values, strict=True))
                return forward.result, *_kept(forward, inputs, self._names.forms)

            result, *more = self._compiler.call((vjp, key), request, define)
        return result, Pullback(self._name, self._compiler, request.arrays, *more, seen=self._seen)

    def _watched(self, names: Iterable[str]) -> list[Read]:
        known, key = self._names.watched, tuple(names)
        if key not in known:
            reads = {each: None for name in key for each in self._recording.reads[name]}
            found = [each for each in reads if self._names[each.array] not in ("", "segments")]
            # Tables go last, since other indices make them look changed too.
            known[key] = sorted(found, key=lambda each: each.indices is not None)
        return known[key]

    def _fingerprint(self, read: Read) -> bytes:
        indices = None if read.indices is None else self._held[read.indices]
        return fingerprint(self._held[read.array], indices, read.axis)

    def _backward(self, grad_out: Any, wrt: Any, again: bool = False) -> tuple[Any, Request, Any]:
        recording, held, listed = self._recording, len(self._held), self._names
        names = self._wanted(wrt)
        wanted = [each for each in recording.arguments if wrt is None or _parameter(each) in names]
        places, labels, grads = _seeds(recording.result, grad_out)
        for each in self._watched(wanted):
            if self._fingerprint(each) != self._seen[each.array]:
                raise BadValue(
                    f"{self._names[each.array]} has changed since the call, but this gradient "
                    "needs it as it was: call the pullback first, or give vjp a copy"
                )

        def define(values: Sequence[Value], sizes: Sequence[int], _: Any) -> Replayed:
            nodes, arguments, result = recording.replay(values[:held], sizes)
            results, given = arrays_in(result), values[held:]
            seeds = [
                (results[n], seed(results[n], x, label))
                for n, x, label in zip(places, given, labels, strict=True)
            ]
            with autodiff.recording() if again else nullcontext(list[Node]()) as more:
                found = autodiff.gradients(nodes, seeds, [arguments[name] for name in wanted])
            by_name = dict(zip(wanted, found, strict=True))
            result = {name: listed.nested(name, by_name) for name in names}
            arguments |= {n: x for n, x in zip(labels, given, strict=True) if is_float(x.dtype)}
            return Replayed([*nodes, *more], arguments, result)

        arrays = [*self._held, *grads]
        key: Hashable = recording, (*names,), (*places,), (*labels,)
        return key, Request(arrays, self._sizes).describe(arrays), define

    def _wanted(self, wrt: Any) -> list[str]:
        known = list(dict.fromkeys(map(_parameter, self._recording.arguments)))
        if wrt is None:
            return known
        if not isinstance(wrt, Iterable):
            raise BadType(f"wrt is {brief(wrt)}, but must be a list of names")
        names = [wrt] if isinstance(wrt, str) else list(wrt)
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise BadValue(
                    f"wrt names {brief(name)}, but the arguments with a gradient are: "
                    f"{', '.join(known) or 'none'}"
                )
        return names


def _with_sparse_rows(grad: Any) -> Any:
    if type(grad) is Sparse:
        return SparseRows._of(*grad)
    if isinstance(grad, dict):
        return {name: _with_sparse_rows(part) for name, part in grad.items()}
    if isinstance(grad, list | tuple):
        return traced.like(grad, [*map(_with_sparse_rows, grad)])
    return grad


def _seeds(result: Any, grad_out: Any) -> tuple[Sequence[int], Sequence[str], Sequence[Any]]:
    """For each gradient that is given: its result's number, its name and its array."""
    if type(result) is Value:
        return (0,), ("grad_out",), (as_array(grad_out, "grad_out"),)
    numbers = {id(x): number for number, x in enumerate(arrays_in(result))}
    given = _pairs(result, grad_out, "grad_out")
    return (
        [numbers[id(x)] for x, _, _ in given],
        [name for _, _, name in given],
        [as_array(grad, name) for _, grad, name in given],
    )


def _pairs(result: Any, grad: Any, name: str) -> list[tuple[Value, Any, str]]:
    """The gradient of a tuple leaves its integers out, and is bare if that leaves one array."""
    if isinstance(result, PackedTable):
        raise BadValue("quantized rows have no gradient")
    if isinstance(result, dict):
        if not isinstance(grad, Mapping) or not set(grad) <= set(result):
            raise BadType(f"{name} must be a dict with keys among: {', '.join(map(str, result))}")
        return [x for k, g in grad.items() for x in _pairs(result[k], g, f"{name}[{k!r}]")]
    if isinstance(result, tuple):
        floats = [x for x in result if type(x) is not Value or is_float(x.dtype)] or [*result[:1]]
        return _pairs(floats[0] if len(result) > len(floats) == 1 else floats, grad, name)
    if isinstance(result, list):
        if not isinstance(grad, tuple | list) or len(grad) != len(result):
            raise BadValue(f"{name} must be a list of {len(result)} arrays, one for each result")
        pairs = [(r, grad[i], f"{name}[{i}]") for i, r in enumerate(result) if r is not None]
        return [each for pair in pairs for each in _pairs(*pair)]
    return [(result, grad, name)]
