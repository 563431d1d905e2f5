"""PyTorch's optimizers, with their arguments and state dicts, on our steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from demitasse.errors import error_context
from demitasse.ir.arguments import bounded
from demitasse.ops.optim import adam_settings
from demitasse.torch.stepping import Group, Rule, Stepper, number

_MODULE = "demitasse.torch.optim"


class SGD(Stepper, torch.optim.SGD):
    """`torch.optim.SGD`. With momentum every row moves, so a sparse gradient is made dense."""

    __module__ = _MODULE
    _zero = None

    def _rule(self, group: Group) -> Rule:
        if not group["momentum"]:
            return Rule("sgd", ())
        return Rule("nesterov" if group["nesterov"] else "momentum", ("momentum_buffer",))

    def _settings(self, group: Group, step: int) -> Sequence[float]:
        keep = bounded(number(group["momentum"]), "momentum", 0)
        take = 1 if step == 1 else 1 - bounded(number(group["dampening"]), "dampening")
        return [number(group["lr"]), *([keep, take] if keep else [])]

    def _gradient(self, group: Group, grad: Tensor) -> Tensor:
        return grad.to_dense() if grad.is_sparse and group["momentum"] else grad


class _Adagrad(Stepper):
    def _settings(self, group: Group, step: int) -> Sequence[float]:
        rate = number(group["lr"]) / (1 + (step - 1) * number(group["lr_decay"]))
        return rate, bounded(number(group["eps"]), "eps", 0)


class Adagrad(_Adagrad, torch.optim.Adagrad):
    """`torch.optim.Adagrad`. Weight decay goes with sparse gradients too, on their rows."""

    __module__ = _MODULE

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for param, kept in self.state.items():
            if param.itemsize < 4:  # PyTorch has rounded the first value to the parameter's dtype.
                kept["sum"] = self._initial(self.defaults, param, torch.float32)

    def _rule(self, group: Group) -> Rule:
        return Rule("adagrad", ("sum",))

    def _initial(self, group: Group, param: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.full_like(param, group["initial_accumulator_value"], dtype=dtype)


class RowwiseAdagrad(_Adagrad):
    """`Adagrad` with one `sum` for each row, which gains the row's mean squared gradient."""

    __module__ = _MODULE

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        defaults["initial_accumulator_value"] = initial_accumulator_value
        with error_context("RowwiseAdagrad"):
            for name, value in defaults.items():
                bounded(number(value), name, 0)
        super().__init__(params, defaults | {"maximize": maximize})

    def _rule(self, group: Group) -> Rule:
        return Rule("rowwise_adagrad", ("sum",))

    def _initial(self, group: Group, param: Tensor, dtype: torch.dtype) -> Tensor:
        return param.new_full(param.shape[:1], group["initial_accumulator_value"], dtype=dtype)


class _Adam(Stepper):
    def _rule(self, group: Group) -> Rule:
        if group.get("amsgrad"):
            return Rule("amsgrad", ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
        return Rule("adam", ("exp_avg", "exp_avg_sq"))

    def _settings(self, group: Group, step: int) -> Sequence[float]:
        beta1, beta2 = map(number, group["betas"])
        return number(group["lr"]), *adam_settings(step, beta1, beta2, number(group["eps"]))


class Adam(_Adam, torch.optim.Adam):
    """`torch.optim.Adam`. A sparse gradient moves only its rows, and only their moments decay."""

    __module__ = _MODULE


class AdamW(_Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with sparse gradients as in `Adam`."""

    __module__ = _MODULE


class SparseAdam(_Adam, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, which adds `eps` before it corrects the bias. Takes dense too."""

    __module__ = _MODULE
    _zero = int

    def _settings(self, group: Group, step: int) -> Sequence[float]:
        rate, eps, *more = super()._settings(group, step)
        return rate, eps * math.sqrt(more[-1]), *more
