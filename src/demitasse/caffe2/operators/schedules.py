"""Iterations and learning rates

The policies of `LearningRate` are [in the manual](caffe2-training.md#learning-rates).
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import holding
from demitasse.caffe2.runtime import arguments, tallies
from demitasse.caffe2.runtime.backward import stops
from demitasse.caffe2.runtime.blobs import Blob
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import OperatorContext, operator
from demitasse.errors import BadType, BadValue
from demitasse.ir.arguments import choice
from demitasse.ir.dtypes import require_integers
from demitasse.ir.values import Value

#: From an iteration to the factor of the base rate.
Policy = Callable[[int], Any]


def held(mutexes: Sequence[Blob]) -> contextlib.AbstractContextManager[Any]:
    """The lock of an optional input."""
    if mutexes and not isinstance(mutexes[0].value, type(threading.Lock())):
        raise BadType("mutex must come from CreateMutex")
    return mutexes[0].value if mutexes else contextlib.nullcontext()


def _counting(node: NetOperator) -> Callable[[], None]:
    (counter,), mutexes = node.outputs, node.inputs[:-1]
    key = f"atomic_iter/stats/{counter.name}/num_iter".encode()

    def run() -> None:
        with held(mutexes):
            if counter.value is None and not node.inputs:
                counter.store(np.zeros(1, np.int64))
            if (
                not counter.is_tensor()
                or counter.value.size != 1
                or counter.value.dtype != np.int64
            ):
                raise BadType("iter must be one int64")
            counter.value = counter.on_host()
            if not 0 <= (count := counter.value.item()) < 2**63 - 1:
                raise BadValue(f"iter is {count}, which is negative or would overflow")
            counter.value.fill(count + 1)
        if mutexes:
            tallies.GLOBAL.add(key, 1)

    return run


@operator("Iter", "iter", in_place="iter", runner=_counting, gradient=stops)
def _iter(iter: Value | None = None) -> Value:
    """Add 1 to an int64."""
    return iter or ir.placeholder([1], "int64")


@operator("AtomicIter", "iter", in_place="iter", runner=_counting, gradient=stops)
def _atomic_iter(mutex: Value, iter: Value) -> Value:
    """`Iter`, under a lock."""
    return iter


class _Settings:
    """The arguments whose names start with a prefix. One without a default must be given."""

    def __init__(self, proto: Any, prefix: str = "") -> None:
        self.proto, self.prefix = proto, prefix

    def get(self, name: str, kind: str, default: Any = None) -> Any:
        name = self.prefix + name
        for each in self.proto.arg:
            if each.name == name:
                default = arguments.converted(name, kind, arguments.value_of(each))
        if default is None:
            raise BadValue(f"the argument {name} must be given")
        return default

    def number(self, name: str, default: float | None = None) -> Any:
        """NumPy's, so that a division by 0 or an overflow gives what it does in C."""
        return np.float64(self.get(name, "float", default))

    def count(self, name: str, default: int | None = None, least: int = 0) -> int:
        if (value := self.get(name, "int", default)) < least:
            raise BadValue(f"{self.prefix}{name} is {value}, but must be {least} or more")
        return int(value)


def _step(s: _Settings) -> Policy:
    gamma, size = s.number("gamma"), s.count("stepsize", least=1)
    return lambda i: gamma ** float(i // size)


def _exp(s: _Settings) -> Policy:
    gamma = s.number("gamma")
    return lambda i: gamma ** float(i)


def _inv(s: _Settings) -> Policy:
    gamma, power = s.number("gamma"), s.number("power")
    return lambda i: (1 + gamma * i) ** -power


def _poly(s: _Settings) -> Policy:
    last, power = s.count("max_iter", least=1), s.number("power")
    return lambda i: (1 - i / last) ** power


def _alter(s: _Settings) -> Policy:
    on, off = s.count("active_period"), s.count("inactive_period")
    starts_on = s.get("active_first", "bool", True)
    if not on + off:
        raise BadValue("active_period and inactive_period must not both be 0")
    return lambda i: i % (on + off) < on if starts_on else i % (on + off) >= off


def _ramp(start: Any, count: int) -> Policy:
    return lambda i: start + (1 - start) * i / count if i < count else 1


def _hill(s: _Settings) -> Policy:
    count, end = s.count("num_iter", least=1), s.number("end_multiplier", 0)
    up, down = _ramp(s.number("start_multiplier", 0), count), _inv(s)
    return lambda i: up(i) if i < count else max(down(i - count), end)


def _slope(s: _Settings) -> Policy:
    first, high, low = s.count("num_iter_1"), s.number("multiplier_1"), s.number("multiplier_2")
    span = s.count("num_iter_2", least=first + 1) - first
    return lambda i: high if i < first else max(high + (low - high) * (i - first) / span, low)


def _gate(s: _Settings) -> Policy:
    count, factors = s.count("num_iter", 0), [s.number(f"multiplier_{n}", 1) for n in "12"]
    return lambda i: factors[i >= count]


def _constant_warmup(s: _Settings) -> Policy:
    count, factor = s.count("num_iter", 0), s.number("multiplier", 0.5)
    return lambda i: factor if i < count else 1


def _piece_warmup(s: _Settings) -> Policy:
    ends, factors = [s.count(f"n{n}", 0) for n in "12"], [s.number(f"m{n}", 0.5) for n in "123"]
    return lambda i: factors[0 if i < ends[0] else 1 if i < ends[1] else 2]


def _warmups(s: _Settings) -> tuple[Policy, int]:
    """A constant and then a ramp, and how long the two last."""
    start = s.number("start_warmup_multiplier", 0.1)
    level, rise = (s.count(f"{kind}_warmup_num_iter", 10**7) for kind in ("constant", "linear"))
    ramp = _ramp(start, rise)
    return lambda i: start if i < level else ramp(i - level), level + rise


def _cyclical(s: _Settings, prefix: str = "", size_name: str = "stepsize") -> Policy:
    top = abs(s.number(f"{prefix}max_lr", 0.05 if prefix else 0.005))
    top /= abs(_Settings(s.proto).number("base_lr"))
    size = s.count(size_name, 10**6 if prefix else None, least=1)
    decay = s.number(f"{prefix}decay", 1)

    def policy(i: int) -> Any:
        cycle, place = divmod(i, 2 * size)
        return 1 + (top - 1) * (1 - abs(place / size - 1)) * decay ** float(cycle)

    return policy


def _cosine(s: _Settings, prefix: str = "") -> Policy:
    high, low = s.number(f"{prefix}max_lr", 0.5), s.number(f"{prefix}min_lr", 0.1)
    period, growth = s.count(f"{prefix}period", 50, least=1), s.number(f"{prefix}t_mult", 1)
    shrink = s.number(f"{prefix}lr_shrink", 0.99)

    def policy(i: int) -> Any:
        cycle, start = float(i // period), i - i % period
        if growth != 1:
            cycle = np.floor(np.log(1 - i / period * (1 - growth)) / np.log(growth))
            start = period * (1 - growth**cycle) / (1 - growth)
        wave = np.cos(math.pi * (i - start) / (period * growth**cycle))
        return shrink**cycle * (low + (high - low) * (1 + wave) / 2)

    return policy


def _after_warmups(s: _Settings, then: Policy) -> Policy:
    warm, count = _warmups(s)
    return lambda i: warm(i) if i < count else then(i - count)


def _composite(s: _Settings) -> Policy:
    if s.prefix:
        raise BadValue("a composite policy cannot be part of another")
    counts = s.get("sub_policy_num_iters", "Ints")
    if min(counts, default=0) < 1:
        raise BadValue("sub_policy_num_iters must list numbers from 1 up")
    parts = [_Settings(s.proto, f"sub_policy_{number}_") for number in range(len(counts))]
    policies, scales = list(map(_policy, parts)), [part.number("lr_scale", 1) for part in parts]
    ends = list(itertools.accumulate(counts[:-1]))
    return lambda i: policies[n := bisect.bisect_left(ends, i)](i) * scales[n]


_POLICIES: dict[str, Callable[[_Settings], Policy]] = {
    "fixed": lambda s: lambda i: 1,
    "step": _step,
    "exp": _exp,
    "inv": _inv,
    "poly": _poly,
    "alter": _alter,
    "hill": _hill,
    "slope": _slope,
    "gate": _gate,
    "linearWarmup": lambda s: _ramp(s.number("start_multiplier", 0), s.count("num_iter", 0)),
    "constantWarmup": _constant_warmup,
    "pieceWarmup": _piece_warmup,
    "constantThenLinearWarmup": lambda s: _warmups(s)[0],
    "cyclical": _cyclical,
    "cosine": _cosine,
    "compositeCyclical": lambda s: _after_warmups(
        s, _cyclical(s, "cyclical_", "cyclical_step_size")
    ),
    "compositeCosine": lambda s: _after_warmups(s, _cosine(s, "cosine_")),
    "composite": _composite,
}


def _policy(s: _Settings) -> Policy:
    return _POLICIES[choice(s.get("policy", "str"), "policy", tuple(_POLICIES))](s)


@operator("LearningRate", "lr", gradient=stops)
def _learning_rate(iter: Value, *, base_lr: float, policy: str, site: OperatorContext) -> Value:
    """`base_lr` times the policy's factor at this iteration, with shape ()."""
    require_integers(iter.dtype, "iter")
    with np.errstate(all="ignore"):
        factor = _policy(_Settings(site.proto))
    count = holding(iter, iter.shape if iter.size == 1 else (), "iter")
    return ir.host(lambda i: base_lr * factor(i.item()), [count], (), "float32")
