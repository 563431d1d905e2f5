"""`Subject`: an operator as the checks see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from demitasse.ir.dtypes import is_float
from demitasse.ops.inference import infer
from demitasse.ops.transforms import vjp


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


@dataclass(frozen=True)
class Subject:
    """Each function takes the inputs in order, and gives one result, or a tuple or list of them.

    Attributes:
        run: Gives the outputs.
        gradient: Takes first a list with each output's gradient, None where there is none. Gives
            for each input an array, a sparse gradient with `indices` and `values`, or None.
        infer: Gives a `Spec` for each output, or None where it cannot tell.
    """

    __module__ = "demitasse.testing"

    run: Callable[..., Any]
    gradient: Callable[..., Any] | None = None
    infer: Callable[..., Any] | None = None

    @classmethod
    def of(cls, op: Callable[..., Any], /, *names: str, **options: Any) -> Subject:
        """One of Demitasse's operators. `names` are the parameters that the inputs go to."""

        def arguments(inputs: Sequence[Any]) -> dict[str, Any]:
            return dict(zip(names, inputs, strict=True)) | options

        def gradient(grads: Sequence[Any], *inputs: Any) -> list[Any]:
            result, pullback = vjp(op, **arguments(inputs))
            pairs = zip(grads, as_list(result), strict=True)
            given = [y * 0 if g is None else g for g, y in pairs if is_float(y.dtype)]
            found = pullback(given if isinstance(result, list) or given[1:] else given[0])
            return [found.get(name) for name in names]

        return cls(
            lambda *inputs: op(**arguments(inputs)),
            gradient,
            lambda *inputs: infer(op, **arguments(inputs)).outputs,
        )
