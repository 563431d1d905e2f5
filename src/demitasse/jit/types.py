"""Element types and vector forms of the kernel language."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from llvmlite import ir

from demitasse.errors import BadType


@dataclass(frozen=True, eq=False, repr=False)
class Type:
    """The type of one lane. Each exists once, so types compare by identity."""

    name: str
    kind: Literal["float", "int", "uint", "bool"]
    size: int

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_half(self) -> bool:
        """Halves exist only in memory: loads widen them to float32 and stores round."""
        return self.is_float and self.size == 2

    @property
    def lowest(self) -> float:
        if self.is_float:
            return -np.inf
        return -(1 << self.bits - 1) if self.kind == "int" else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return np.inf
        return 1 if self is BOOL else (1 << self.bits - (self.kind == "int")) - 1

    def llvm(self, lanes: int = 1) -> ir.Type:
        if self.is_float:
            lane = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[self.size]()
        else:
            lane = ir.IntType(1 if self is BOOL else self.bits)
        return lane if lanes == 1 else ir.VectorType(lane, lanes)


BOOL = Type("bool", "bool", 1)
I8, I16, I32, I64 = (Type(f"int{8 * size}", "int", size) for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (Type(f"uint{8 * size}", "uint", size) for size in (1, 2, 4, 8))
F16, F32, F64 = (Type(f"float{8 * size}", "float", size) for size in (2, 4, 8))
BF16 = Type("bfloat16", "float", 2)

SIGNED = {t.size: t for t in (I8, I16, I32, I64)}
UNSIGNED = {t.size: t for t in (U8, U16, U32, U64)}
BY_NAME = {t.name: t for t in (BOOL, *SIGNED.values(), *UNSIGNED.values(), F16, BF16, F32, F64)}


@cache
def type_of(dtype: np.dtype[Any]) -> Type:
    """The lane type that holds a NumPy dtype, whatever its byte order."""
    if dtype.name not in BY_NAME:
        raise BadType(f"an argument has dtype {dtype}, but must hold real numbers")
    return BY_NAME[dtype.name]


class VectorShape(NamedTuple):
    """How a value lies in registers: `parts` vectors of `lanes` lanes each."""

    lanes: int = 1
    parts: int = 1

    @property
    def size(self) -> int:
        return self.lanes * self.parts


SCALAR = VectorShape()
