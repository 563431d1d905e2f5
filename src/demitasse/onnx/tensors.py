"""Arrays and specs from ONNX's messages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from demitasse.errors import BadIndex, BadType, BadValue, TooLarge, brief
from demitasse.ir.dtypes import NIBBLES, UINT8, DType, NumPyArray, as_dtype
from demitasse.ir.limits import MOST_AXES
from demitasse.ir.source import Container
from demitasse.ir.spec import Spec
from demitasse.onnx.standard import TensorProto
from demitasse.runtime.files import is_beside, size_of

#: From ONNX's names to NumPy's.
TYPE_NAMES = {"float": "float32", "double": "float64", "string": "object"} | {
    name: name
    for name in ["float16", "bfloat16", "bool", *NIBBLES]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}
_FIELDS = {"float32": "float", "float64": "double", "int64": "int64"}
_FIELDS |= {"uint32": "uint64", "uint64": "uint64"}
#: The key of external data that is in memory, which pickles hold. Small tensors stay put.
_HELD, _SMALL = "held", 1024
_MOST_SPARSE = 4 << 30
FLOAT_CODES = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16


def type_name(code: int) -> str:
    known = TensorProto.DataType
    return str(known.Name(code) if code in known.values() else code).lower()


def dtype_from(code: int) -> DType:
    if (name := type_name(code)) not in TYPE_NAMES:
        raise BadType(f"the element type {name} is not supported")
    return as_dtype(TYPE_NAMES[name], "dtype")


def _innermost(type: Any) -> Any:
    type = type.optional_type.elem_type if type.HasField("optional_type") else type
    return type.sequence_type.elem_type if type.HasField("sequence_type") else type


def container_from(info: Any) -> Container:
    if _innermost(info.type).WhichOneof("value") not in ("tensor_type", None):
        raise BadType("only tensors, and sequences and optionals of those, are supported")
    is_optional = info.type.HasField("optional_type")
    held = info.type.optional_type.elem_type if is_optional else info.type
    return Container(held.HasField("sequence_type"), is_optional)


def spec_from(info: Any) -> Spec | None:
    """None unless it declares a tensor's element type and rank."""
    tensor = _innermost(info.type).tensor_type
    dtype = dtype_from(tensor.elem_type) if tensor.elem_type else None
    if dtype is None or not tensor.HasField("shape"):
        return None
    sizes = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    return Spec([size if size >= 0 else None for size in sizes], dtype)


def axes_from(info: Any) -> tuple[int | str | None, ...]:
    return tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else readable(dim.dim_param) or None
        for dim in info.type.tensor_type.shape.dim
    )


def readable(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def text_from(data: bytes, name: str) -> str:
    try:
        return data.decode()
    except UnicodeError:
        raise BadValue(f"{name} is {brief(data)}, but must be UTF-8") from None


def _whole_number(entries: dict[str, Any], key: str, default: int) -> int:
    try:
        return int(entries.get(key, default))
    except ValueError:
        raise BadValue(f"its {key} is {brief(entries[key])}, but must be an integer") from None


def _listed(tensor: Any, dtype: DType) -> NumPyArray:
    """Narrow integers, and the bits of halves, are listed as wider ones."""
    if dtype.hasobject:
        return np.array([text_from(each, "a string") for each in tensor.string_data], object)
    field = _FIELDS.get(dtype.name, "int32")
    values = np.array(getattr(tensor, f"{field}_data"), TYPE_NAMES[field])
    is_half = dtype.name.endswith("float16")
    return values.astype(np.uint16).view(dtype) if is_half else values.astype(dtype, copy=False)


def _shape_of(tensor: Any) -> tuple[int, ...]:
    shape = tuple(tensor.dims)
    if len(shape) > MOST_AXES or min(shape, default=0) < 0:
        raise BadValue(f"a shape has up to {MOST_AXES} sizes, none negative: not {shape[:40]}")
    return shape


def _place_of(tensor: Any) -> int | None:
    """Among the arrays that are held in memory."""
    entries = tensor.external_data if tensor.data_location == TensorProto.EXTERNAL else ()
    return next(
        (_whole_number({_HELD: x.value}, _HELD, 0) for x in entries if x.key == _HELD), None
    )


class TensorReader:
    """External data comes from the folder of the model's file, if it has one.

    Or it is `held` in memory, by a model whose tensors `take_out` has emptied.
    """

    def __init__(self, model: Path | None = None, held: Sequence[NumPyArray] = ()) -> None:
        self._model, self._held, self._spelt_out = model, held, 0
        self._large: list[tuple[Any, NumPyArray]] = []
        self._raw: dict[int, tuple[Any, NumPyArray]] = {}
        self._external: dict[tuple[Path, int, int], NumPyArray] = {}
        #: How many bytes of each file no tensor has claimed.
        self._left: dict[Path, int] = {}

    @property
    def files(self) -> list[Path]:
        return [self._model, *self._left] if self._model else []

    def supply(self, tensors: Sequence[Any], raw_data: Sequence[NumPyArray | None]) -> None:
        """That of some tensors, which was read apart from them."""
        pairs = zip(tensors, raw_data, strict=True)
        self._raw = {id(tensor): (tensor, data) for tensor, data in pairs if data is not None}

    def take_out(self) -> list[NumPyArray]:
        """Empty the large tensors that were read, so that the model need not hold them twice."""
        held: list[NumPyArray] = []
        for tensor, array in self._large:
            if _place_of(tensor) is None:  # A function's tensors are read at each call.
                for field in tensor.DESCRIPTOR.fields_by_name:
                    if field.endswith("_data"):
                        tensor.ClearField(field)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key=_HELD, value=str(len(held)))
                held.append(array)
        return held

    def __call__(self, tensor: Any) -> NumPyArray:
        if (place := _place_of(tensor)) is not None:
            if not 0 <= place < len(self._held):
                raise BadValue("its data is not in the model")
            return self._held[place]
        array = self._array(tensor)
        is_apart = tensor.data_location == TensorProto.EXTERNAL or id(tensor) in self._raw
        if array.nbytes > _SMALL or is_apart:
            self._large.append((tensor, array))
        return array

    def dense(self, sparse: Any) -> NumPyArray:
        """Its indices count through the whole array, or have a column for each axis."""
        values, indices, shape = self(sparse.values), self(sparse.indices), _shape_of(sparse)
        self._spelt_out += math.prod(shape) * values.dtype.itemsize
        if self._spelt_out > _MOST_SPARSE:
            raise TooLarge(f"the sparse tensors stand for over {_MOST_SPARSE >> 30} GiB")
        shapes = (values.size,), (values.size, len(shape))
        if values.ndim != 1 or indices.shape not in shapes or indices.dtype != np.int64:
            raise BadValue(f"{values.size:,} values cannot have indices of shape {indices.shape}")
        array = (
            np.full(shape, "", object) if values.dtype.hasobject else np.zeros(shape, values.dtype)
        )
        bounds = array.size if indices.ndim == 1 else shape
        if ((indices < 0) | (indices >= bounds)).any():
            raise BadIndex(f"it has an index outside its shape {shape}")
        places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
        array.reshape(-1)[places] = values
        return array

    def _array(self, tensor: Any) -> NumPyArray:
        dtype, shape = dtype_from(tensor.data_type), _shape_of(tensor)
        is_packed, count = dtype.name in NIBBLES, math.prod(shape)
        size = (count + 1) // 2 if is_packed else count * dtype.itemsize
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._read(tensor, size)
        elif id(tensor) in self._raw:
            data = self._raw[id(tensor)][1]
        elif tensor.HasField("raw_data"):
            data = np.frombuffer(tensor.raw_data, np.uint8)
        elif is_packed:
            data = _listed(tensor, UINT8)
        else:
            if (listed := _listed(tensor, dtype)).size != math.prod(shape):
                raise BadValue(f"it holds {listed.size:,} values, but is declared as {shape}")
            return listed.reshape(shape)
        if dtype.hasobject:
            raise BadValue("strings cannot be stored as raw data")
        if data.size != size:
            raise BadValue(f"it holds {data.size:,} bytes, but is declared as {dtype} {shape}")
        if is_packed:
            data = np.stack([data & 15, data >> 4], 1).ravel()[:count]
        array: NumPyArray = data != 0 if dtype.kind == "b" else data.view(dtype)
        return (array if np.little_endian else array.byteswap()).reshape(shape)

    def _read(self, tensor: Any, size: int) -> NumPyArray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if self._model is None:
            raise BadValue("its data is external, so the model must be loaded from its file")
        location, offset = entries.get("location", ""), _whole_number(entries, "offset", 0)
        if isinstance(location, bytes):  # As protobuf gives a string that is not UTF-8.
            location = text_from(location, "the location of its data")
        path = self._model.parent / location
        if "\0" in location or Path(location).anchor or not is_beside(path, self._model):
            raise BadValue(f"its data is at {location!r}, outside the folder of the model")
        held = size_of(path) if size else offset
        if (length := _whole_number(entries, "length", size)) != size:
            raise BadValue(f"it holds {length:,} bytes, but its shape takes {size:,}")
        if not 0 <= offset <= held - size:
            raise BadValue(f"{path} is cut off: it lacks the {size:,} bytes from {offset:,} on")
        if not size:
            return np.empty(0, np.uint8)
        if (key := (path := path.resolve(), offset, size)) not in self._external:
            self._left[path] = self._left.get(path, 2 * held) - size
            if self._left[path] < 0:
                raise TooLarge(f"the tensors in {path} overlap, and take over twice its size")
            self._external[key] = np.fromfile(path, np.uint8, size, offset=offset)
        return self._external[key]
