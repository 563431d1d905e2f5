"""Where arrays lie, and running a call on them at once. NumPy reads JAX's memory in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from demitasse.errors import BadValue, error_context
from demitasse.ops.calls import Call


@jax.tree_util.register_static
@dataclass(frozen=True)
class Unread:
    """Stands for an argument whose values a gradient does not read, so that it need not be kept."""

    shape: tuple[int, ...]
    dtype: Any
    #: The explicit mesh axes of each of its own.
    layout: tuple[Any, ...]
    #: Its sharding, if it was committed to its devices.
    home: Any
    #: What stands in each place, or None for NaN.
    value: float | None

    @classmethod
    def of(cls, array: Any, batch_rank: int, value: float | None = None) -> Unread:
        """For one sample of it."""
        is_placed = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        home = array.sharding if is_placed and array.committed and not batch_rank else None
        layout = tuple(jax.typeof(array).sharding.spec)[batch_rank:]
        return cls(array.shape[batch_rank:], array.dtype, layout, home, value)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        blank = np.nan if self.value is None else self.value
        return np.broadcast_to(np.array(blank, self.dtype), self.shape)


def check_supported(call: Call, name: str, platform: str) -> None:
    if platform != "cpu":
        with error_context(call.definition.name):
            raise BadValue(f"{name} is on {platform}, but must be in the CPU's memory")


def compute(call: Call, arrays: Sequence[Any]) -> list[Any]:
    found = homes(call, arrays)
    return placed(call, call.results([None if x is None else np.asarray(x) for x in arrays]), found)


def homes(call: Call, arrays: Sequence[Any]) -> dict[str, Any]:
    """The shardings of the arrays that are committed to their devices."""
    found = {}
    for name, array in zip(call.names, arrays, strict=True):
        if isinstance(array, jax.Array):
            for device in array.devices():
                check_supported(call, name, device.platform)
            if array.committed:
                found[name] = array.sharding
        elif isinstance(array, Unread) and array.home is not None:
            found[name] = array.home
    return found


def placed(call: Call, values: Sequence[Any], homes: dict[str, Any]) -> list[Any]:
    """A gradient lies as its argument does. Any other result is whole on the inputs' devices."""
    if not homes:
        return [jax.device_put(value, may_alias=True) for value in values]
    whole = _replicated(next(iter(homes.values())))
    names = call.wrt[-1] if call.wrt else [""] * len(values)
    with jax.ensure_compile_time_eval():  # A trace may close over all the inputs.
        return [
            jax.device_put(value, homes.get(name, whole), may_alias=True)
            for value, name in zip(values, names, strict=True)
        ]


def _replicated(sharding: Any) -> Any:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding if sharding.is_fully_replicated else None
