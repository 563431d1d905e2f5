"""`Blob`: a place in a workspace for a tensor or any other object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import devices, saved_blobs, tensors
from demitasse.caffe2.runtime.errors import NetError
from demitasse.cuda.arrays import DeviceArray, on_host
from demitasse.errors import Error
from demitasse.ir.dtypes import FLOAT32

T = TypeVar("T")


class Blob:
    """A tensor in it is row-major, in native byte order or on a GPU. Only its aliases share it."""

    __slots__ = ("is_shared", "name", "value", "writes")

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.value: Any = None
        #: It is an alias or has one, so its memory is kept for as long as the size allows.
        self.is_shared = False
        #: It grows whenever the blob is fed or is an operator's output, even in place.
        self.writes = 0

    def store(self, value: Any) -> None:
        self.writes += 1
        if self.is_shared:
            old = self.value
            if self.is_tensor() and type(value) in (np.ndarray, DeviceArray):
                self.is_shared = (old.size, old.dtype) == (value.size, value.dtype)
            else:
                self.is_shared = False
            if self.is_shared:
                kept = old.reshape(value.shape)
                kept[...], value = devices.moved(value, devices.device_of(kept)), kept
        self.value = value

    def is_tensor(self) -> bool:
        return type(self.value) in (np.ndarray, DeviceArray)

    def holding(self, kind: type[T], wanted: str) -> T:
        """Its object, which must be of a kind."""
        if not isinstance(self.value, kind):
            raise NetError(f"the blob {self.name!r} is {self.describe()}, but must be {wanted}")
        return self.value

    def truth(self) -> bool:
        if not self.is_tensor() or self.value.size != 1 or self.value.dtype != bool:
            held = self.describe()
            raise NetError(f"the blob {self.name!r} is {held}, but a condition is one bool")
        return bool(self.on_host().item())

    def tensor(self) -> Tensor:
        """Its memory may then be changed from outside, as through an alias."""
        self.is_shared = self.is_tensor()
        return Tensor(self)

    def on_host(self) -> Any:
        """What it holds, or a copy if that is on a GPU."""
        return on_host(self.value)

    def describe(self) -> str:
        if not self.is_tensor():
            return "empty" if self.value is None else f"a {type(self.value).__name__}"
        kind = "string" if self.value.dtype.hasobject else self.value.dtype
        return f"{kind} {self.value.shape}"

    def feed(self, value: Any, device_option: Any = None) -> bool:
        """Store a copy of an array, a `TensorProto` or a string."""
        try:
            if isinstance(value, str | bytes):
                value = tensors.as_bytes(value)
            elif isinstance(value, caffe2_pb2.TensorProto):
                value = tensors.from_proto(value)
            else:
                value = tensors.owned(value, "the value")
            if device_option is not None:
                value = devices.moved(value, devices.device_for(device_option))
            self.store(value)
        except Error as error:
            raise NetError(f"cannot feed the blob {self.name!r}: {error}") from None
        return True

    def fetch(self) -> Any:
        """A copy of a tensor, the bytes of a string, or else a description in bytes."""
        if self.is_tensor():
            return self.value.copy() if type(self.value) is np.ndarray else self.on_host()
        is_text = isinstance(self.value, bytes)
        return self.value if is_text else f"{self.name}, {self.describe()}".encode()

    def serialize(self, name: str) -> bytes:
        try:
            return bytes(saved_blobs.to_message(name, self.on_host()).SerializeToString())
        except Error:
            held = self.describe()
            raise NetError(f"cannot serialize the blob {name!r}, which is {held}") from None

    def deserialize(self, serialized: bytes) -> None:
        try:
            self.store(saved_blobs.from_message(caffe2_pb2.BlobProto.FromString(serialized)))
        except (DecodeError, Error, ValueError) as error:
            raise NetError(f"cannot deserialize the blob {self.name!r}: {error}") from None


class Tensor:
    """A blob as the tensor that it holds, or is to hold."""

    def __init__(self, blob: Blob) -> None:
        self._blob = blob

    @property
    def data(self) -> Any:
        """The array itself, so that writing to it changes the blob."""
        return self._blob.holding(np.ndarray, "a tensor on the CPU, as from reshape or feed")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._blob.value.shape) if self._blob.is_tensor() else (0,)

    def feed(self, value: Any) -> None:
        self._blob.feed(value)

    def fetch(self) -> Any:
        return self._blob.fetch()

    def reshape(self, shape: Sequence[int]) -> None:
        """The dtype stays, and is float32 at first. So do the values, if there are as many."""
        old = self._blob.on_host() if self._blob.is_tensor() else np.empty(0, FLOAT32)
        new = np.full(tuple(shape), b"" if old.dtype.hasobject else 0, old.dtype)
        self._blob.store(old.reshape(new.shape) if old.size == new.size else new)

    def init(self, dims: Sequence[int], caffe_type: int) -> None:
        """Zeros of a `DataType`."""
        if (dtype := tensors.dtype_for(caffe_type, "caffe_type")).hasobject:
            raise NetError("a tensor of strings must be fed")
        self._blob.store(np.zeros(tuple(dims), dtype))
