"""Which dtypes operators take, and which they compute in."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from demitasse.errors import BadType, brief
from demitasse.jit import llvm
from demitasse.jit.types import BY_NAME, F32, F64, I32, I64, U64, Type, type_of

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


DType: TypeAlias = "np.dtype[Any]"

FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT64 = (
    np.dtype(name) for name in ("float32", "float64", "int32", "int64", "uint8", "uint64")
)
#: A model may store these, each in a byte of its own. No kernel reads them.
NIBBLES = {"int4": np.dtype("int8"), "uint4": UINT8}


@cache
def _from_ml_dtypes(name: str) -> DType:
    with llvm.lock:
        import ml_dtypes
    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


def as_dtype(dtype: DTypeLike, name: str) -> DType:
    if isinstance(dtype, str) and dtype in ("bfloat16", *NIBBLES):
        return _from_ml_dtypes(dtype)
    with suppress(TypeError, ValueError, SyntaxError):
        if dtype is not None:
            return np.dtype(dtype)
    raise BadType(f"{name} is {brief(dtype)}, which is not a NumPy dtype")


@cache
def _is_real(dtype: DType) -> bool:
    return dtype.name in BY_NAME


def real(dtype: DType, name: str) -> DType:
    """The dtype in native byte order, if it is one that kernels can read."""
    if not _is_real(dtype):
        raise BadType(
            f"{name} has dtype {dtype}, but must be float16, bfloat16, float32, float64, "
            "an integer or bool"
        )
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_float(dtype: DType) -> bool:
    return _is_real(dtype) and type_of(dtype).is_float


def floating(dtype: DType, name: str) -> DType:
    if not is_float(dtype):
        raise BadType(f"{name} has dtype {dtype}, but must be floating-point")
    return real(dtype, name)


def require_integers(dtype: DType, name: str) -> None:
    if dtype.kind not in "iu":
        raise BadType(f"{name} has dtype {dtype}, but must hold integers")


def inexact(dtype: DType) -> DType:
    """The dtype of a result that need not be a whole number."""
    return dtype if is_float(dtype) else FLOAT64


def promoted(data: DType, weights: DType) -> DType:
    """Floating data keeps its dtype; other data promotes with the weights as in NumPy."""
    if is_float(data):
        return data
    if weights.name == "bfloat16":  # Which promotes as float16 does.
        return weights if data.itemsize == 1 else np.promote_types(data, np.float16)
    return np.promote_types(data, weights)


def common(*dtypes: DType) -> DType:
    """As NumPy promotes, with bfloat16 beside float16: the two together give float32."""
    others = [dtype for dtype in dtypes if dtype.name != "bfloat16"]
    if len(others) == len(dtypes):
        return np.result_type(*dtypes)
    if all(dtype.itemsize == 1 for dtype in others):
        return as_dtype("bfloat16", "dtype")
    return np.result_type(FLOAT32, *others)


def widened(dtype: DType) -> DType:
    """The dtype of a sum."""
    return dtype if is_float(dtype) else UINT64 if dtype.kind == "u" else INT64


def working(*dtypes: DType) -> Type:
    """The lane type for arithmetic on arrays of these dtypes: never narrower than 32 bits."""
    types = [type_of(dtype) for dtype in dtypes]
    if any(type.is_float for type in types):
        return F64 if F64 in types else F32
    if U64 in types:
        return U64
    return I32 if all(type.highest <= I32.highest for type in types) else I64


def dtype_of(type: Type) -> DType:
    return np.dtype(type.name)


def counting(count: int) -> Type:
    """The narrower integer type that holds 0 to `count`, with room to spare."""
    return I32 if count < I32.highest - 1024 else I64


NumPyArray: TypeAlias = NDArray[Any]
