"""Checks of the arguments that are not arrays. Each gives a value that is safe to key a plan."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast

import numpy as np

from demitasse.errors import BadIndex, BadType, BadValue, brief
from demitasse.ir.dtypes import DType, as_dtype, is_float, real
from demitasse.ir.numbers import kind_of
from demitasse.ir.spec import Symbolic
from demitasse.jit.sizes import varies

R = TypeVar("R")

_LIMIT = 1 << 63


def integer(value: Any, name: str, least: int = -_LIMIT) -> int:
    if type(value) is not int:
        if isinstance(value, Symbolic) and not varies(value):
            return cast(int, value)
        try:
            if isinstance(value, bool | np.bool_):
                raise TypeError
            value = value if varies(value) or kind_of(value) is int else operator.index(value)
        except TypeError:
            raise BadType(f"{name} is {brief(value)}, but must be an integer") from None
    if not least <= value < _LIMIT:
        rule = f"be at least {least}" if -_LIMIT <= value < least else "fit in 64 bits, signed"
        raise BadValue(f"{name} is {brief(value)}, but must {rule}")
    return value  # type: ignore[no-any-return]


def per_axis(value: Any, name: str, rank: int, least: int) -> tuple[int, ...]:
    """From one integer for all spatial axes, or a list or tuple of one for each."""
    if not isinstance(value, tuple | list):
        return (integer(value, name, least),) * rank
    if len(value) != rank:
        axes = plural(rank, "spatial axis", "spatial axes")
        raise BadValue(f"{name} is {brief(value)}, but must be one integer or one each for {axes}")
    return tuple([integer(each, name, least) for each in value])


def arrays_of(take: Callable[[Any, str], R], values: Any, name: str) -> dict[str, R]:
    """The arrays of a list, by names such as `arrays[2]`."""
    if not isinstance(values, tuple | list):
        raise BadType(f"{name} is a {type(values).__name__}, but must be a list of arrays")
    if not values:
        raise BadValue(f"{name} is empty, but must hold an array")
    return {f"{name}[{i}]": take(value, f"{name}[{i}]") for i, value in enumerate(values)}


def scalar(value: Any, name: str) -> int | float:
    """A Python number from one of NumPy's or Python's."""
    if kind_of(value) in (int, float):
        return cast(float, value)
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        if is_float(value.dtype):
            return float(value)
        value = value.item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise BadType(f"{name} is {brief(value)}, but must be a real number")


def bounded(value: Any, name: str, least: float = -np.inf, below: float = np.inf) -> float:
    """A finite number from `least` up to, but not including, `below`."""
    number = scalar(value, name)
    if not (least <= number < below and abs(number) <= 1.7976931348623157e308):
        rules = ["finite"] if below == np.inf else [f"below {below}"]
        rules += [f"at least {least}"] if least > -np.inf else []
        raise BadValue(f"{name} is {brief(number)}, but must be {' and '.join(reversed(rules))}")
    return number * 1.0


def choice(value: Any, name: str, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    kind = BadValue if isinstance(value, str) else BadType
    raise kind(f"{name} is {brief(value)}, but must be one of {', '.join(choices)}")


def flag(value: Any, name: str) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise BadType(f"{name} is {brief(value)}, but must be True or False")


def result_dtype(value: Any) -> DType:
    return real(as_dtype(value, "dtype"), "the result")


def axis_of(axis: int, rank: int, name: str) -> int:
    if not -rank <= axis < rank:
        raise BadIndex(f"axis is {axis}, but {name} has {plural(rank, 'axis', 'axes')}")
    return axis % rank


def plural(count: int | None, one: str, many: str = "") -> str:
    number = str(count)  # Comparing the text asks nothing of a symbolic size.
    return f"{number} {one if number == '1' else many or one + 's'}"
