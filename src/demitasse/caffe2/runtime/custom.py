"""Operators that users write as NumPy functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.runtime import arguments, devices, tensors
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import OperatorContext, register, schemas
from demitasse.errors import BadValue
from demitasse.ir.spec import Spec
from demitasse.ir.tracer import Unknown
from demitasse.ir.values import Value


def register_operator(
    name: str,
    forward: Callable[..., Any],
    *,
    inputs: Sequence[str] = ("x",),
    outputs: Sequence[str] = ("y",),
    gradient: Callable[..., Any] | None = None,
    shapes: Callable[..., Any] | None = None,
    flops: Callable[..., int] | None = None,
    replace: bool = False,
) -> None:
    """Add an operator that any net can use.

    Every function also gets the operator's arguments as keywords, and gives one result or a tuple.

    Args:
        name: The operator's type.
        forward: From the inputs, as read-only arrays, to the outputs. Its docstring is the doc.
        inputs: Their names.
        outputs: Their names.
        gradient: From the inputs and then each output's gradient (None where there is none) to
            each input's gradient (None for zeros). It becomes the operator `{name}Gradient`.
        shapes: From a `Spec` for each input to one for each output.
        flops: From the same specs to the number of operations.
        replace: Whether an operator of this name may exist already.
    """
    names = [*inputs, *outputs]
    if not name.isidentifier() or not all(map(str.isidentifier, names)):
        raise BadValue(f"register_operator: {name!r} and the names {names} must be identifiers")
    for taken in [name, f"{name}Gradient"][: 1 + bool(gradient)]:
        if taken in schemas() and not replace:
            raise BadValue(f"register_operator: {taken} exists already, and replace is False")
    count = len(inputs)

    def differentiate(backward: Any) -> None:
        if gradient is None:
            raise BadValue("it was registered without a gradient")
        given = [number for number, grad in enumerate(backward.given) if grad is not None]
        read = [*map(backward.input, range(count)), *map(backward.output_gradient, given)]
        written = [backward.input_gradient(number) for number in range(count)]
        backward.emit(f"{name}Gradient", read, written, _given=given)

    doc = forward.__doc__ or "An operator written in Python."
    _register(name, forward, shapes, flops, inputs, outputs, doc=doc, gradient=differentiate)
    if gradient is None:
        return

    def backward(*arrays: Any, _given: Sequence[int] = range(len(outputs)), **options: Any) -> Any:
        grads = dict(zip(_given, arrays[count:], strict=False))
        found = gradient(*arrays[:count], *map(grads.get, range(len(outputs))), **options)
        pairs = zip(_results(found, count), arrays, strict=False)
        return tuple([np.zeros_like(x) if grad is None else grad for grad, x in pairs])

    def like_inputs(*specs: Spec, **options: Any) -> Any:
        return specs[:count]

    slopes = [f"d{each}" for each in inputs]
    _register(f"{name}Gradient", backward, like_inputs, None, [*inputs, "grads..."], slopes)


def _results(found: Any, count: int) -> Sequence[Any]:
    results = found if isinstance(found, tuple) else () if found is None and not count else (found,)
    if len(results) != count:
        raise BadValue(f"a Python function gave {len(results)} results, but must give {count}")
    return results


def _options(proto: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if arguments.is_list(value):
            return list(map(plain, value))
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

    return {each.name: plain(arguments.value_of(each)) for each in proto.arg}


def _register(
    name: str,
    function: Callable[..., Any],
    shapes: Callable[..., Any] | None,
    flops: Callable[..., int] | None,
    inputs: Sequence[str],
    outputs: Sequence[str],
    **more: Any,
) -> None:
    def definition(*values: Value, site: OperatorContext) -> list[Value]:
        if shapes is None:
            raise Unknown
        specs, options = [Spec(value.shape, value.dtype) for value in values], _options(site.proto)
        work = flops(*specs, **options) if flops else 0
        return [
            ir.host(function, values, spec.shape, spec.dtype, work * (number == 0))
            for number, spec in enumerate(_results(shapes(*specs, **options), len(outputs)))
        ]

    def runner(node: NetOperator) -> Callable[[], None]:
        options = _options(node.proto)
        if node.device is not None:
            devices.warn_of_operator(name)

        def run() -> None:
            given = [_read_only(blob.on_host()) for blob in node.inputs]
            try:
                found = function(*given, **options)
            except Exception as error:
                raise node.error(f"{type(error).__name__}: {error}") from error
            results = [_stored(each) for each in _results(found, len(outputs))]
            for blob, result in zip(node.outputs, results, strict=True):
                blob.store(devices.moved(result, node.device))

        return run

    register(name, definition, " ".join(outputs), inputs=" ".join(inputs), runner=runner, **more)


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _stored(result: Any) -> Any:
    """What is not a number, a list or an array stays the object that it is."""
    is_tensor = isinstance(result, int | float | list) or hasattr(result, "__array__")
    return tensors.owned(result, "a result") if is_tensor else result
