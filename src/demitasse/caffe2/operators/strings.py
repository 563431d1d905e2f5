"""Strings

Lengths count bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from demitasse import ir
from demitasse.caffe2.operators.common import matrix, with_rank
from demitasse.caffe2.runtime import tensors
from demitasse.caffe2.runtime.backward import stops
from demitasse.caffe2.runtime.schema import operator
from demitasse.errors import BadType
from demitasse.ir.arguments import axis_of, integer
from demitasse.ir.dtypes import NumPyArray, is_float
from demitasse.ir.values import Value


def _each(function: Callable[[bytes], Any], x: Value, dtype: Any) -> Value:
    if not x.dtype.hasobject:
        raise BadType(f"x has dtype {x.dtype}, but must hold strings")
    return ir.host(
        lambda x: np.array([*map(function, x.flat)], dtype).reshape(x.shape), [x], x.shape, dtype
    )


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@operator("StringPrefix", gradient=stops)
def _prefix(x: Value, *, length: int = 3) -> Value:
    """The start of each string."""
    integer(length, "length", 0)
    return _each(lambda each: each[:length], x, object)


@operator("StringSuffix", gradient=stops)
def _suffix(x: Value, *, length: int = 3) -> Value:
    """The end of each string."""
    integer(length, "length", 0)
    return _each(lambda each: each[max(len(each) - length, 0) :], x, object)


@operator("StringStartsWith", gradient=stops)
def _starts(x: Value, *, prefix: str = "") -> Value:
    """Whether each string starts so."""
    return _each(lambda each: each.startswith(_bytes(prefix)), x, bool)


@operator("StringEndsWith", gradient=stops)
def _ends(x: Value, *, suffix: str = "") -> Value:
    """Whether each string ends so."""
    return _each(lambda each: each.endswith(_bytes(suffix)), x, bool)


@operator("StringEquals", gradient=stops)
def _equals(x: Value, *, text: str = "") -> Value:
    """Whether each string is this text."""
    return _each(_bytes(text).__eq__, x, bool)


@operator("StringJoin", gradient=stops)
def _join(x: Value, *, delimiter: str = ",", axis: int = 0) -> Value:
    """A string for each row, or for `axis=1` each column. The delimiter follows every element."""
    with_rank(x, "x", 1, 2)
    style = b"%s%s" if x.dtype.hasobject else b"%g%s" if is_float(x.dtype) else b"%d%s"
    rows, end = matrix(x).permuted([1, 0] if axis_of(axis, 2, "x") else [0, 1]), _bytes(delimiter)

    def joined(rows: NumPyArray) -> NumPyArray:
        lines = [b"".join(style % (each, end) for each in row) for row in rows.tolist()]
        return tensors.strings(lines, (len(lines),))

    return ir.host(joined, [rows], rows.shape[:1], object)
