"""`dm.vjp` and `dm.infer`: an operator's definition, run on another front."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from demitasse.eager import execution, replays
from demitasse.eager.arrays import NumPyArray, as_array, as_integers
from demitasse.eager.calls import seed
from demitasse.eager.front import DEFINITIONS, NUMPY, NumPyFront
from demitasse.eager.watch import Watch
from demitasse.errors import BadType, BadValue, brief, error_context
from demitasse.ir.containers import PackedTable
from demitasse.ir.dtypes import is_float
from demitasse.ir.primitive import Array, ArrayLike, Arrays, Front, Primitive
from demitasse.ops.inference import Inference, Reckoner
from demitasse.ops.tape import Tape


def vjp(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
    """Call an operator, and give its result with a function that computes its gradients.

    >>> out, pullback = dm.vjp(dm.segment_reduce, [1.0, 2, 3], "mean", lengths=[2, 1])
    >>> pullback([1.0, 1])
    {'data': array([0.5, 0.5, 1. ])}

    A pullback can be differentiated in turn, for second derivatives: the result of
    `vjp(pullback, grad_out)` is the dict of gradients, and its pullback takes a dict like it.
    """
    front = _KeepsArguments()
    if isinstance(op, Pullback):
        result = op._pull(tape := Tape(front, op._tape), *args, **kwargs)
        return result, Pullback(op._operator, tape, result, front.taken, op._watch)
    tape, definition = Tape(front), _definition(op, "vjp")
    with error_context(op.__name__):
        result = definition(tape, *args, **kwargs)
    return result, Pullback(op, tape, result, front.taken)


def infer(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Inference:
    """The shapes and the cost of a call, without making it. A `Spec` may stand for any array.

    >>> table, indices = dm.Spec((100, 16), "float32"), dm.Spec((3, 5), "int32")
    >>> found = dm.infer(dm.embedding_bag, table, indices, "sum")
    >>> found.outputs, found.flops, found.bytes_read
    ([Spec((3, 16), 'float32')], 240, 1020)
    """
    reckoner, definition = Reckoner(NUMPY), _definition(op, "infer")
    with error_context(op.__name__):
        return reckoner.inference(definition(reckoner, *args, **kwargs))


def _definition(op: Any, caller: str) -> Callable[..., Any]:
    if not inspect.isfunction(op) or op not in DEFINITIONS:
        raise BadType(f"{caller}: op is {op!r}, but must be an operator such as dm.segment_reduce")
    return DEFINITIONS[op]


class _KeepsArguments(NumPyFront):
    def __init__(self) -> None:
        #: The arrays that the caller can still write to, by name.
        self.taken: dict[str, NumPyArray] = {}

    def array(self, value: Any, name: str) -> NumPyArray:
        array = self.taken[name] = as_array(value, name)
        return array

    def integers(self, value: Any, name: str) -> NumPyArray:
        array = as_integers(value, name)
        if name != "segments":  # Those own their arrays.
            self.taken[name] = array
        return array

    @staticmethod
    def apply(op: Primitive, inputs: Arrays, out: Any = None, updates: bool = False) -> list[Any]:
        if isinstance(out, np.ndarray) and execution.overlaps(out, inputs):
            raise BadValue("out overlaps an argument, but the pullback will need that as it is")
        return execution.run(op, inputs, out)


def _parameter(name: str) -> str:
    """That of an argument, or of one array in a list such as `arrays[2]`."""
    return name.partition("[")[0]


def _arrays_in(result: Any) -> list[NumPyArray]:
    if isinstance(result, np.ndarray):
        return [result]
    parts = result.values() if isinstance(result, dict) else result
    return [x for part in parts for x in _arrays_in(part)] if isinstance(parts, Iterable) else []


class Pullback:
    """Turns the gradient of a result into those of the arguments, by parameter name.

    It keeps no copies of the arguments, and raises if one that a gradient needs has changed.
    """

    __module__ = "demitasse"

    def __init__(
        self,
        operator: Callable[..., Any],
        tape: Tape,
        result: Any,
        taken: dict[str, NumPyArray],
        earlier: Watch | None = None,
    ) -> None:
        self._operator, self._tape = operator, tape
        self._result = result.copy() if isinstance(result, dict | list) else result
        self._watch = Watch(tape, _arrays_in(result), taken, earlier)

    def __call__(self, grad_out: ArrayLike, wrt: Iterable[str] | None = None) -> dict[str, Any]:
        """`wrt` names the arguments to compute gradients for: by default, all floating ones."""
        return self._pull(NUMPY, grad_out, wrt)

    def _pull(
        self, front: Front, grad_out: Any, wrt: Iterable[str] | None = None
    ) -> dict[str, Any]:
        with error_context(self._operator.__name__):
            if wrt is not None and not isinstance(wrt, Iterable):
                raise BadType(f"wrt is {brief(wrt)}, but must be a list of names")
            given, order = self._tape.arguments, DEFINITIONS[self._operator].__code__.co_varnames
            present = dict.fromkeys(map(_parameter, given))
            known = [name for name in dict.fromkeys([*order, *present]) if name in present]
            names = known if wrt is None else [wrt] if isinstance(wrt, str) else list(wrt)
            for name in names:
                if not isinstance(name, str) or name not in known:
                    raise BadValue(
                        f"wrt names {brief(name)}, but the arguments with a gradient are: "
                        f"{', '.join(known) or 'none'}"
                    )
            wanted = [each for name in names for each in given if _parameter(each) == name]
            seeds = self._seeds(front, grad_out)
            self._watch.check(wanted)
            if front is NUMPY:
                grads = replays.gradients(self._tape, seeds, wanted)
            else:
                grads = self._tape.backward(front, seeds, wanted)
        lists = self._tape.lists
        return {
            name: grads[name] if name in grads else [grads.get(each) for each in lists[name]]
            for name in names
        }

    def _seeds(self, front: Front, grad_out: Any) -> list[tuple[Array, Array]]:
        result = self._result
        if isinstance(result, dict):
            if not isinstance(grad_out, Mapping) or not set(grad_out) <= set(result):
                raise BadType(f"grad_out must be a dict with keys among: {', '.join(result)}")
            pairs = [(result[k], g, f"grad_out[{k!r}]") for k, g in grad_out.items()]
            return [seed for pair in pairs for seed in _seeds(front, *pair)]
        if isinstance(result, tuple):
            result = [each for each in result if is_float(each.dtype)] or [result[0]]
            result = result if len(result) > 1 else result[0]
        if isinstance(result, PackedTable):
            raise BadValue("quantized rows have no gradient")
        return _seeds(front, result, grad_out, "grad_out")


def _seeds(front: Front, result: Any, grad: Any, name: str) -> list[tuple[Array, Array]]:
    if isinstance(result, list):
        if not isinstance(grad, tuple | list) or len(grad) != len(result):
            raise BadValue(f"{name} must be a list of {len(result)} arrays, one for each result")
        pairs = [(r, grad[i], f"{name}[{i}]") for i, r in enumerate(result) if r is not None]
        return [seed for pair in pairs for seed in _seeds(front, *pair)]
    return [(result, seed(front, result, grad, name))]
