"""`dm.vjp` and `dm.infer`: an operator's definition, run on another front."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from demitasse.eager.front import NUMPY
from demitasse.errors import BadType, BadValue, speaking_as
from demitasse.ops.dtypes import is_float, real
from demitasse.ops.inference import Inference, Reckoner
from demitasse.ops.operator import Array, ArrayLike, Front
from demitasse.ops.tape import Tape


def vjp(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Pullback]:
    """Call an operator, and give its result with a function that computes its gradients.

    >>> out, pullback = dm.vjp(dm.segment_reduce, [1.0, 2, 3], "mean", lengths=[2, 1])
    >>> pullback([1.0, 1])
    {'data': array([0.5, 0.5, 1. ])}

    A pullback can be differentiated in turn, for second derivatives: the result of
    `vjp(pullback, grad_out)` is the dict of gradients, and its pullback takes a dict like it.
    """
    if isinstance(op, Pullback):
        tape = Tape(NUMPY, op._tape)
        result = op._pull(tape, *args, **kwargs)
        return result, Pullback(op._operator, tape, result)
    tape, definition = Tape(NUMPY), _definition(op, "vjp")
    with speaking_as(op.__name__):
        result = definition(tape, *args, **kwargs)
    return result, Pullback(op.__name__, tape, result)


def infer(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Inference:
    """The shapes and the cost of a call, without making it. A `Spec` may stand for any array.

    >>> table, indices = dm.Spec((100, 16), "float32"), dm.Spec((3, 5), "int32")
    >>> found = dm.infer(dm.embedding_bag, table, indices, "sum")
    >>> found.outputs, found.flops, found.bytes_read
    ([Spec((3, 16), 'float32')], 240, 1020)
    """
    reckoner, definition = Reckoner(NUMPY), _definition(op, "infer")
    with speaking_as(op.__name__):
        return reckoner.inference(definition(reckoner, *args, **kwargs))


def _definition(op: Any, caller: str) -> Callable[..., Any]:
    definition: Callable[..., Any] | None = getattr(op, "_definition", None)
    if definition is None:
        raise BadType(f"{caller}: op is {op!r}, but must be an operator such as dm.segment_reduce")
    return definition


class Pullback:
    """Turns the gradient of a result into those of the arguments, by parameter name.

    It reads the arguments when it is called, so call it before you update them.
    """

    def __init__(self, operator: str, tape: Tape, result: Any) -> None:
        self._operator, self._tape = operator, tape
        self._result = dict(result) if isinstance(result, dict) else result

    def __call__(self, grad_out: ArrayLike, wrt: Iterable[str] | None = None) -> dict[str, Any]:
        """`wrt` names the arguments to compute gradients for: by default, all floating ones."""
        return self._pull(NUMPY, grad_out, wrt)

    def _pull(
        self, front: Front, grad_out: Any, wrt: Iterable[str] | None = None
    ) -> dict[str, Any]:
        with speaking_as(self._operator):
            if wrt is not None and not isinstance(wrt, Iterable):
                raise BadType(f"wrt is {wrt!r}, but must be a list of names")
            known = list(self._tape.arguments)
            names = known if wrt is None else [wrt] if isinstance(wrt, str) else list(wrt)
            for name in names:
                if name not in known:
                    raise BadValue(
                        f"wrt names {name!r}, but the arguments with a gradient are: "
                        f"{', '.join(known) or 'none'}"
                    )
            return self._tape.backward(front, self._seeds(front, grad_out), names)

    def _seeds(self, front: Front, grad_out: Any) -> list[tuple[Array, Array]]:
        result = self._result
        if isinstance(result, dict):
            if not isinstance(grad_out, Mapping) or not set(grad_out) <= set(result):
                raise BadType(f"grad_out must be a dict with keys among: {', '.join(result)}")
            return [_seed(front, result[k], g, f"grad_out[{k!r}]") for k, g in grad_out.items()]
        results = result if isinstance(result, tuple) else [result]
        floats = [r for r in results if hasattr(r, "dtype") and is_float(r.dtype)]
        if len(floats) < 2:
            return [_seed(front, each, grad_out, "grad_out") for each in floats]
        if not isinstance(grad_out, tuple | list) or len(grad_out) != len(floats):
            raise BadValue(f"grad_out must be a tuple of {len(floats)} arrays, one for each result")
        pairs = enumerate(zip(floats, grad_out, strict=True))
        return [_seed(front, each, grad, f"grad_out[{i}]") for i, (each, grad) in pairs]


def _seed(front: Front, result: Array, grad: Any, name: str) -> tuple[Array, Array]:
    grad = front.array(grad, name)
    real(grad.dtype, name)
    if grad.shape != result.shape:
        raise BadValue(f"{name} has shape {grad.shape}, but the result has shape {result.shape}")
    return result, grad
