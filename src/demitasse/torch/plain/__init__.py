"""Each operator in PyTorch's own, which both ONNX exporters can translate.

A function here has an operator's name and takes its arguments, checked and with their defaults.
Sizes may be symbolic or traced, so none of them is compared, and none that is divided is negative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from demitasse.cuda.tensors import TO_TORCH
from demitasse.errors import BadValue, error_context
from demitasse.ir.containers import PackedTable
from demitasse.ops.arguments import Kind
from demitasse.ops.calls import Call
from demitasse.torch import devices, state
from demitasse.torch.dtypes import numpy_options
from demitasse.torch.plain import dense, recurrent, resampling, segments, windows
from demitasse.torch.schemas import as_tensor, described, first_tensor

_MODULES = dense, recurrent, resampling, segments, windows


def results_of(call: Call, tensors: Sequence[Any]) -> list[Tensor]:
    name = call.definition.name
    function = next(filter(None, [getattr(module, name, None) for module in _MODULES]), None)
    with error_context(name):
        if function is None or call.wrt:
            raise BadValue(f"{'its derivative' if call.wrt else 'it'} cannot be exported to ONNX")
        with state.without_tracer():
            dtypes = _dtypes(call, tensors)
        results = function(**_widened(call, _arguments(call, tensors), dtypes[0]))
    results = [results] if isinstance(results, Tensor) else results
    return [x.to(dtype) for x, dtype in zip(results, dtypes, strict=True)]


def _arguments(call: Call, tensors: Sequence[Any]) -> dict[str, Any]:
    """With tensors for all arrays, and floats for quantized rows."""
    definition, given, like = call.definition, call.arguments(tensors), first_tensor(tensors)
    if (grouped := given.pop("segments", None)) is not None:
        given |= described(grouped, given)
    first, packing = definition.positional[0], call.packing
    if isinstance(table := given[first], PackedTable):
        given[first], packing = table._bytes, table._packing
    for name in definition.arrays:
        is_number = definition.kinds[name] is Kind.ARRAY_OR_NUMBER
        if not isinstance(given.get(name), int | float | None if is_number else type(None)):
            given[name] = as_tensor(given[name], name, like)
    if packing is not None:
        given[first] = segments.Packed(given[first], packing)
    return given


def _dtypes(call: Call, tensors: Sequence[Any]) -> list[torch.dtype]:
    """Those of the results. Finding them checks the call."""
    options = dict(call.options)
    if (grouped := options.pop("segments", None)) is not None:
        options |= described(grouped, call.arguments(tensors))
    more = [name for name in call.definition.arrays if isinstance(options.get(name), Tensor)]
    tensors = [*tensors, *map(options.pop, more)]
    checked = Call(call.definition, numpy_options(options), [*call.names, *more], call.packing)
    return [TO_TORCH[spec.dtype] for spec in devices.specs_of(checked, tensors)]


def _widened(call: Call, arguments: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """Halves are computed in float32, and indices are int64."""
    definition = call.definition
    if dtype.is_floating_point:
        dtype = torch.promote_types(dtype, torch.float32)

    def widened(name: str, x: Any) -> Any:
        if name in definition.lists and isinstance(x, list):
            return [widened(name, each) for each in x]
        if not (isinstance(x, Tensor) and name in (*definition.arrays, *definition.lists)):
            return x
        if definition.kinds[name] in (Kind.INDICES, Kind.LIST_OF_INDICES):
            return x.long()
        if x.is_floating_point():
            return x.to(torch.promote_types(torch.promote_types(x.dtype, dtype), torch.float32))
        if (definition.name, name) == ("attention", "mask"):
            return x
        return x.long() if (definition.name, name) == ("cross_entropy", "targets") else x.to(dtype)

    parameters = definition.signature.parameters
    defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
    return {name: widened(name, x) for name, x in (defaults | arguments).items()}
