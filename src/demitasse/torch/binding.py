"""The public function that a definition becomes on tensors. `torch.compile` traces all of this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from demitasse.errors import BadType, Error, error_context
from demitasse.ir.arguments import axis_of, integer
from demitasse.ir.containers import Packing
from demitasse.ir.primitive import check_out
from demitasse.ops import quantized_rows, segments
from demitasse.ops.calls import Call
from demitasse.runtime.arrays import as_array
from demitasse.torch import constants, devices, state
from demitasse.torch.checks import checked, named
from demitasse.torch.dtypes import spec_of
from demitasse.torch.library import Binding, binding_of, by_shortcut, invoke
from demitasse.torch.proxies import node_for, refuse_proxy
from demitasse.torch.quantized_rows import QuantizedRows
from demitasse.torch.schemas import LISTS, as_tensor, first_tensor, stacked
from demitasse.torch.scripting import make_scriptable


def bind(public: Callable[..., Any]) -> Callable[..., Any]:
    """A public function of NumPy arrays, as one of tensors."""
    binding = binding_of(public)
    parameters, keeps_format = binding.signature.parameters, binding.traits.keeps_format
    table = binding.arrays[0] if binding.schema.takes_quantized else None
    gives_one, gives_tensors = binding.returns == "Array", binding.returns != "QuantizedRows"

    def function(*args: Any, **kwargs: Any) -> Any:
        if gives_tensors and (results := by_shortcut(binding, args, kwargs)) is not None:
            return results[0] if gives_one else binding.packed(results)
        try:
            arguments = binding.named(args, kwargs)
            out = arguments.pop("out", None) if "out" in parameters else None
            if table and "weights" in arguments and not isinstance(arguments.get(table), Tensor):
                arguments = _with_own_rows(binding, arguments)
            if out is not None:
                return _into(out, binding, arguments)
            results = _channels_last(binding, arguments) if keeps_format else None
            if results is None:
                results = invoke(*separate(binding, arguments))
        except Error:
            if (node := node_for(function, args, kwargs)) is None:
                raise
            return node
        if not gives_tensors:
            width = as_tensor(arguments["table"], "table").shape[1]
            return QuantizedRows(results[0], int(arguments.get("bits", 8)), width)
        return binding.packed(results)

    binding.describe(function, "demitasse.torch")
    if gives_tensors:
        make_scriptable(function, _script_types(binding))
    return function


def _script_types(binding: Binding) -> dict[str, str]:
    """TorchScript has no `Segments`, and no result whose type depends on a flag."""
    types = {}
    for name, parameter in binding.signature.parameters.items():
        if name in binding.lists:
            types[name] = "list[Tensor]"
        elif name in (*binding.arrays, "out") and binding.types[name] != "ArrayOrNumber":
            types[name] = "Tensor" if parameter.default is parameter.empty else "Tensor | None"
        elif name not in ("segments", binding.traits.more_results_if):
            types[name] = "Any"
    return types | {"return": binding.returns.partition(" | ")[0].replace("Array", "Tensor")}


_BROADCAST = binding_of(segments.segment_broadcast)


def separate(binding: Binding, arguments: dict[str, Any]) -> tuple[Call, list[Tensor]]:
    """Take the tensors out of the arguments. Other arrays stay, as constants."""
    names: list[str] = []
    options, tensors, packing = dict(arguments), [], None
    borrowed: list[int] = []  # The numbers of the tensors that lie on the memory of constants.
    for name in binding.arrays:
        if name not in options:
            continue
        value = options[name]
        if not isinstance(value, Tensor):
            if value is None:
                continue
            if type(value) is QuantizedRows:
                if names or not binding.schema.takes_quantized:
                    continue
                borrowed += [] if isinstance(value.data, Tensor) else [0]
                packing, value = Packing(value.bits, value.width), as_tensor(value.data, name)
            elif isinstance(value, LISTS):
                value = named(binding.name, stacked, value, name)
            else:
                refuse_proxy(value, name)
            if not isinstance(value, Tensor):
                continue
        names.append(name)
        tensors.append(value)
        del options[name]
    like = first_tensor(list(arguments.values())) if binding.lists else None
    for name in binding.lists:
        values = options.get(name)
        if isinstance(values, LISTS) and len(values):
            for number, value in enumerate(options.pop(name)):
                names.append(f"{name}[{number}]")
                if not isinstance(value := named(binding.name, stacked, value, names[-1]), Tensor):
                    borrowed.append(len(tensors))
                tensors.append(as_tensor(value, names[-1], like))
    if borrowed and state.may_be_recorded(tensors):
        for number in borrowed:
            tensors[number] = constants.copy_of(tensors[number])
    return Call(binding, options, names, packing), tensors


def _with_own_rows(binding: Binding, arguments: dict[str, Any]) -> dict[str, Any]:
    """The same call on the rows that it gathers, if a gradient will read them from a constant.

    Autograd is given a copy of a constant, and a table may be far larger than the call.
    """
    name, weights = binding.arrays[0], named(binding.name, stacked, arguments["weights"], "weights")
    table: Any = arguments.get(name)
    indices, skip = arguments.get("indices"), arguments.get("padding_idx")
    is_packed = isinstance(table, (QuantizedRows, quantized_rows.QuantizedRows))
    source = table.data if is_packed else table
    if indices is None or isinstance(source, (Tensor, *LISTS)):
        return arguments
    if not (isinstance(weights, Tensor) and state.may_be_recorded([weights])):
        return arguments
    try:
        source = source if torch.compiler.is_dynamo_compiling() else as_array(source, name)
        indices = as_tensor(stacked(indices, "indices"), "indices", weights)
        axis = axis_of(integer(arguments.get("axis", 0), "axis"), source.ndim, name)
        if not state.is_jit_tracing() and indices.numel() > source.shape[axis]:
            return arguments  # Each row once is the lesser.
        given = {"values": source, "ids": indices.reshape(-1), "ignore_id": skip, "axis": axis}
        rows: Any = invoke(*separate(_BROADCAST, given))[0]
    except Error:
        return arguments  # The call as it was made raises the error in its own terms.
    places = torch.arange(indices.numel(), device=indices.device).reshape(indices.shape)
    if skip is not None:
        places = places.masked_fill(indices.long() == skip, -1)
    if is_packed:
        width = table.width if type(table) is QuantizedRows else table.shape[1]
        rows = QuantizedRows(rows, table.bits, width)
    return arguments | {name: rows, "indices": places, "padding_idx": None if skip is None else -1}


def _channels_last(binding: Binding, arguments: dict[str, Any]) -> Sequence[Tensor] | None:
    """If images have PyTorch's channels-last memory format, results that have it too."""
    x = arguments.get("x")
    if not isinstance(x, Tensor) or x.ndim not in (4, 5) or x.is_nested:
        return None
    names = "channels_first", "NCHW" if x.ndim == 4 else "NCDHW"
    if arguments.get("layout", names[0]) not in names or x.layout is not torch.strided:
        return None
    if x.is_contiguous() or x.stride(1) != 1 or (not state.is_jit_tracing() and x.shape[1] == 1):
        return None
    turned = arguments | {"x": x.movedim(1, -1), "layout": "channels_last"}
    if "weight_layout" in binding.types and turned.get("weight_layout") is None:
        turned["weight_layout"] = binding.traits.weight_layout
    try:
        return [result.movedim(-1, 1) for result in invoke(*separate(binding, turned))]
    except Error:
        return None  # The call as it was made raises the error in its own terms.


def _into(out: Any, binding: Binding, arguments: dict[str, Any]) -> Tensor:
    """Write the result to `out`: in place if nothing need record that, otherwise by a copy."""
    if not isinstance(out, Tensor):
        with error_context(binding.name):
            raise BadType(f"out is a {type(out).__name__}, but must be a tensor to write to")
    call, tensors = separate(binding, arguments)
    everything = [*tensors, out]
    if state.can_read(*everything) and not state.needs_autograd(everything) and not out.is_neg():
        call.names = [*call.names, "out"]
        invoke(call, everything)
        torch.autograd.graph.increment_version(out)
        return out
    (result,) = invoke(call, tensors)
    checked(binding.name, _check_fits, out, result)
    return out.copy_(result)


def _check_fits(out: Tensor, result: Tensor) -> None:
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        devices.check_supported(out, "out")
        devices.device_of([result, out], ["the result", "out"])
        check_out(spec_of(out, "out"), spec_of(result, "the result"))  # type: ignore[arg-type]
