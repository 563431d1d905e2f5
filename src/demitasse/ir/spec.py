"""Descriptions of arrays and of work, for rules that compute nothing."""

from __future__ import annotations

import math
import operator
from abc import ABC
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from demitasse.errors import BadType, BadValue, brief
from demitasse.ir.dtypes import DType, as_dtype
from demitasse.jit.sizes import Size

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Shaped(Protocol):
    """All that a shape or cost rule may know of an input."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...


class Symbolic(ABC):  # noqa: B024
    """A tracer's size, which stands for many. Its binding registers the class.

    Shape rules may compute with one and compare it. Hashing it fails, and `int` pins it to a value.
    """


@dataclass(frozen=True, init=False, repr=False)
class Spec:
    """The shape and dtype of an array. A size is `None` where it depends on values."""

    __module__ = "demitasse"

    shape: tuple[int | None, ...]
    dtype: DType

    def __init__(self, shape: int | Iterable[int | None], dtype: DTypeLike) -> None:
        try:
            given = shape if isinstance(shape, Iterable) else [shape]
            sizes = tuple([size if type(size) is int else _size(size) for size in given])
        except TypeError:
            raise BadType(
                f"Spec: shape is {brief(shape)}, but must hold integers or None"
            ) from None
        if any(type(size) is int and size < 0 for size in sizes):
            raise BadValue(f"Spec: shape is {brief(sizes)}, but sizes cannot be negative")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype, "Spec: dtype"))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"


Symbolic.register(Size)


def _size(size: Any) -> Any:
    return size if size is None or isinstance(size, Symbolic) else operator.index(size)


class Cost(NamedTuple):
    """The least work that an operator must do; `None` where that depends on values."""

    flops: int | None = 0
    bytes_read: int | None = 0
    bytes_written: int | None = 0
    param_bytes: int | None = 0


def elements(shape: Iterable[int | None], times: int = 1) -> int | None:
    sizes: list[Any] = list(shape)
    return None if None in sizes else times * math.prod(sizes)


def total(*amounts: Any) -> int | None:
    return None if None in amounts else sum(amounts)


def bytes_of(*arrays: Any) -> int | None:
    """The size of some arrays or specs together. Absent ones count for nothing."""
    return total(*(elements(a.shape, a.dtype.itemsize) for a in arrays if a is not None))
