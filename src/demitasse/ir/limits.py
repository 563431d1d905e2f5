"""Limits on what a small file may ask for."""

from __future__ import annotations

from demitasse.errors import BadValue, TooLarge
from demitasse.ir.nodes import Node
from demitasse.ir.values import Value
from demitasse.jit.sizes import maximum

MOST_AXES, MOST_STEPS, MOST_NESTING = 32, 100_000, 16
#: For the arrays that follow from a file alone, beyond a few times the bytes that it holds.
MOST_DECLARED_BYTES = 4 << 30
#: For the work on constants alone, beyond some for each byte that the file holds.
MOST_CONSTANT_FLOPS = 10**11
#: Any one array may pass the limit on bytes by so many times those of the inputs and weights.
_MOST_GROWTH = 4096


class Budget:
    """What is left to one trace of a model."""

    def __init__(self, held_bytes: int, fed_bytes: int) -> None:
        self.held_bytes, self.fed_bytes = held_bytes, fed_bytes
        self._room, self._steps = MOST_DECLARED_BYTES + 4 * held_bytes, 0
        self._largest = MOST_DECLARED_BYTES + _MOST_GROWTH * (held_bytes + fed_bytes)
        self._flops = MOST_CONSTANT_FLOPS + 1000 * held_bytes

    def count_work(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise TooLarge(f"the model takes more than the limit of {MOST_STEPS:,} steps")

    def declare(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            limit = f"{MOST_DECLARED_BYTES >> 30} GiB"
            raise TooLarge(
                f"its constants would take {size:,} bytes more, past the limit of {limit}"
            )

    def check_size(self, size: int) -> None:
        if size > self._largest:
            text, limit = f"{size:,} bytes", f"{MOST_DECLARED_BYTES >> 30} GiB"
            raise TooLarge(f"a result of {text} from so little is past the limit of {limit}")

    def charge(self, node: Node, is_fixed: bool) -> None:
        self.count_work()
        for output in node.outputs:
            check_axes(output)
            self.check_size(output.nbytes)
            if is_fixed:
                self.declare(output.nbytes)
        self._flops -= (node.cost().flops or 0) if is_fixed else 0
        if self._flops < 0:
            raise TooLarge(
                f"its constants take more than the limit of {MOST_CONSTANT_FLOPS:,} FLOPs"
            )


def most_turns(budget: Budget | None) -> int:
    """Of one loop. So the size of an input can ask for any number."""
    return maximum(MOST_STEPS, budget.fed_bytes if budget else 0)


def check_axes(value: object) -> None:
    if isinstance(value, Value) and value.ndim > MOST_AXES:
        raise BadValue(f"an array has {value.ndim} axes, but the limit is {MOST_AXES}")


def endless() -> TooLarge:
    """For a loop that has taken its `most_turns`."""
    return TooLarge(
        f"the loop takes more than the limit of {MOST_STEPS:,} steps, "
        "and more than one for each byte of the inputs"
    )
