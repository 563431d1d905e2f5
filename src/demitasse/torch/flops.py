"""`FlopCounterMode` counts a call, or a derivative of it, by the cost rules of its primitives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from demitasse.ir.spec import Spec
from demitasse.ops.calls import Call
from demitasse.torch import state
from demitasse.torch.dtypes import numpy_dtype

Decode = Callable[[Any, dict[str, Any]], tuple[Call, list[Any]]]


def register(op: Any, decode: Decode) -> None:
    def count(*args: Any, out_val: Any = None, **kwargs: Any) -> int:
        call, tensors = decode(args, kwargs)
        call.options = {name: state.example(value) for name, value in call.options.items()}
        return call.flops([*map(_described, tensors, call.names)])

    register_flop_formula(op.overloadpacket, get_raw=True)(count)


def _described(tensor: Tensor | None, name: str) -> Any:
    """Integers may decide a size, so their values are given if they are at hand."""
    if tensor is None:
        return None
    if tensor.dtype in (torch.int32, torch.int64) and state.has_values(tensor):
        return tensor.numpy(force=True)
    return Spec(state.example(tensor.shape), numpy_dtype(tensor.dtype, name))
