"""The ways of giving a parameter its first value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from demitasse.caffe2.building.references import BlobReference, references
from demitasse.caffe2.proto.caffe2_pb2 import TensorProto
from demitasse.caffe2.python.modeling.parameter_info import ParameterInfo
from demitasse.errors import BadValue


class Initializer:
    """By a filler, with its arguments."""

    def __init__(self, operator_name: str | None = None, **kwargs: Any) -> None:
        self.operator_name, self.operator_kwargs = operator_name, kwargs

    def update(self, operator_name: str, kwargs: Mapping[str, Any]) -> None:
        if self.operator_name is not None:
            raise BadValue(f"the initializer has a filler already: {self.operator_name}")
        self.operator_name, self.operator_kwargs = operator_name, dict(kwargs)

    def _filled(self, name: Any, init_net: Any, shape: Sequence[int]) -> Any:
        return getattr(init_net, str(self.operator_name))(
            [], name, shape=shape, **self.operator_kwargs
        )

    def create_param(self, param_name: Any, init_net: Any, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(None, self._filled(param_name, init_net, shape), shape=shape)


class ExternalInitializer:
    """By whoever feeds it."""

    def create_param(self, param_name: Any, init_net: Any, shape: Sequence[int]) -> ParameterInfo:
        return ParameterInfo(None, BlobReference(references(param_name)[0], init_net), shape=shape)


class PseudoFP16Initializer(Initializer):
    """In float16, beside a copy in float32."""

    def create_param(self, param_name: Any, init_net: Any, shape: Sequence[int]) -> ParameterInfo:
        exact = self._filled(param_name + "_fp32", init_net, shape)
        param = init_net.FloatToHalf(exact, param_name)
        return ParameterInfo(None, param, shape=shape, blob_copy={TensorProto.FLOAT: exact})


class ReversePseudoFP16Initializer(Initializer):
    """In float32, beside a copy in float16."""

    def create_param(self, param_name: Any, init_net: Any, shape: Sequence[int]) -> ParameterInfo:
        param = self._filled(param_name, init_net, shape)
        half = init_net.FloatToHalf(param, param_name + "_fp16")
        return ParameterInfo(None, param, shape=shape, blob_copy={TensorProto.FLOAT16: half})


def update_initializer(
    initializer_class: Any, operator_name_and_kwargs: Any, default_operator_name_and_kwargs: Any
) -> Any:
    """An initializer of a class, by default `Initializer`, for a filler or else the default one."""
    name, arguments = operator_name_and_kwargs or default_operator_name_and_kwargs
    return (initializer_class or Initializer)(name, **arguments)
