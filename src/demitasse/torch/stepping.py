"""What the optimizer classes share: one call takes the step of many parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from demitasse.errors import BadValue
from demitasse.ir.arguments import bounded
from demitasse.ops.calls import Call
from demitasse.ops.optim import descend_together
from demitasse.ops.registry import Definition, Traits
from demitasse.runtime.arrays import check_distinct
from demitasse.torch import devices, state
from demitasse.torch.checks import named

Group: TypeAlias = dict[str, Any]

_DESCEND = Definition(descend_together, Traits(public=False))
#: A call takes at most so many parameters, all of one kind. So whichever of them have gradients,
#: few graphs are traced.
_MOST_TOGETHER = 16
_NAMES = [f"arrays[{number}]" for number in range(6 * _MOST_TOGETHER)]


def number(value: Any) -> Any:
    """PyTorch lets a setting be a tensor."""
    return value.item() if isinstance(value, Tensor) else value


class Rule(NamedTuple):
    name: str
    #: The keys of the state that it updates.
    keys: tuple[str, ...]


class Stepper(torch.optim.Optimizer):
    """A subclass gives the rule, its settings and its first state. A later base gives the rest."""

    #: What the state's step count starts as, if it has one.
    _zero: Callable[[], Any] | None = staticmethod(lambda: torch.zeros([], device="cpu").float())

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("fused", None)  # `GradScaler` would leave the unscaling to such a step.
        super().__init__(*args, **kwargs)

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _settings(self, group: Group, step: int) -> Sequence[float]:
        """The learning rate, and those of the rule. Without a count, `step` is 1 or 2."""
        raise NotImplementedError

    def _initial(self, group: Group, param: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(param, dtype=dtype)

    def _gradient(self, group: Group, grad: Tensor) -> Tensor:
        return grad

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Gives what the closure does."""
        if torch.compiler.is_dynamo_compiling():
            return state.outside_graph(Stepper._step, self, closure)
        return self._step(closure)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would round the state of a half-precision parameter to its dtype."""
        given = [state_dict]
        hook = self.register_load_state_dict_pre_hook(lambda _, final: given.append(final))
        with hook:
            super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, given[-1]["param_groups"], strict=True):
            for param, place in zip(group["params"], saved["params"], strict=True):
                kept = given[-1]["state"].get(place, {}) if param.itemsize < 4 else {}
                for key, value in kept.items():
                    if key != "step" and isinstance(value, Tensor):
                        self.state[param][key] = value.to(param.device, torch.float32)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                named(type(self).__name__, self._step_group, group)
        return loss

    def _step_group(self, group: Group) -> None:
        if group.get("differentiable"):
            raise BadValue("differentiable is True, but a step in place has no gradient")
        params = [param for param in group["params"] if param.grad is not None]
        # One that is listed twice takes two steps, as in PyTorch, and each counts.
        for some in [params] if len({*map(id, params)}) == len(params) else zip(params):
            self._step_distinct(group, some)

    def _step_distinct(self, group: Group, params: Sequence[Tensor]) -> None:
        rule, batches = self._rule(group), defaultdict[Any, list[list[Tensor]]](list)
        for param in params:
            step, arrays = self._operands(group, rule, param)
            batches[step, len(arrays), param.dtype, param.ndim, param.device].append(arrays)
        for (step, *_), batch in batches.items():
            for start in range(0, len(batch), _MOST_TOGETHER):
                self._descend(group, rule, step, batch[start : start + _MOST_TOGETHER])

    def _operands(self, group: Group, rule: Rule, param: Any) -> tuple[int, list[Tensor]]:
        """The number of its next step; and it, its state, its gradient and any rows of that."""
        _check_writable(param, "a parameter")
        kept, arrays = self.state[param] if rule.keys else {}, [param]
        step = int(kept.get("step", any(kept.get(key) is not None for key in rule.keys))) + 1
        dtype = torch.float32 if param.itemsize < 4 else param.dtype
        for key in rule.keys:
            if (tensor := kept.get(key)) is None:
                tensor = kept[key] = self._initial(group, param, dtype)
            elif tensor.is_sparse or tensor.dtype != dtype:
                tensor = kept[key] = tensor.to_dense().to(dtype)
            _check_writable(tensor, key)
            arrays.append(tensor)
        if self._zero is not None and "step" not in kept:
            kept["step"], step = self._zero(), 1
        grad = self._gradient(group, param.grad)
        if not grad.is_sparse:
            return step, [*arrays, grad]
        if grad.sparse_dim() != 1:
            raise BadValue(f"grad has {grad.sparse_dim()} sparse axes, but only its first may be")
        rows, values = state.entries_of(grad)
        # Autograd drops the mark of a gradient whose rows are sorted and distinct.
        if not (grad.is_coalesced() or (rows[1:] > rows[:-1]).all()):
            rows, values = state.entries_of(grad.coalesce())
        return step, [*arrays, values, rows]

    def _descend(self, group: Group, rule: Rule, step: int, batch: list[list[Tensor]]) -> None:
        rate, *more = self._settings(group, step)
        decay = bounded(number(group.get("weight_decay", 0)), "weight_decay", 0)
        params, tensors = [x[0] for x in batch], [x for arrays in batch for x in arrays]
        options = {
            "settings": np.array([bounded(rate, "lr"), decay, *more], np.float64),
            # A number has no rows.
            "rule": rule.name if params[0].ndim else rule.name.removeprefix("rowwise_"),
            "names": ("param", *rule.keys),
            "is_sparse": len(batch[0]) == len(rule.keys) + 3,
            "decays": decay != 0,
            "ascends": bool(group.get("maximize")),
            "decouples": bool(group.get("decoupled_weight_decay")),
        }
        if not params[0].is_meta:
            devices.compute(Call(_DESCEND, options, _NAMES[: len(tensors)]), tensors)
        torch.autograd.graph.increment_version(params)
        for kept in map(self.state.get, params) if self._zero else ():
            count = kept["step"]  # type: ignore[index]
            kept["step"] = count.fill_(step) if isinstance(count, Tensor) else step  # type: ignore[index]


def _check_writable(tensor: Tensor, name: str) -> None:
    if tensor.is_neg():
        raise BadValue(f"{name} is a lazily negated view, but must be writable")
    if tensor.layout is torch.strided and not tensor.is_contiguous():
        check_distinct(tensor.shape, tensor.stride(), 1, name)
