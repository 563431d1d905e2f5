"""`caffe2.python.cnn`: the older model class, which has the helpers of `brew` as methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from demitasse.caffe2.building.references import DeviceOption
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import brew
from demitasse.caffe2.python.model_helper import ModelHelper
from demitasse.ir.arguments import choice

__all__ = ["CNNModelHelper"]


def _helper(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(brew, name)(self, *args, **kwargs)


class CNNModelHelper(ModelHelper):
    def __init__(
        self,
        order: str = "NCHW",
        name: str | None = None,
        use_cudnn: bool = True,
        cudnn_exhaustive_search: bool = False,
        ws_nbytes_limit: int | None = None,
        init_params: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
    ) -> None:
        self.order, self.use_cudnn = choice(order, "order", ("NCHW", "NHWC")), use_cudnn
        self.cudnn_exhaustive_search, self.ws_nbytes_limit = (
            cudnn_exhaustive_search,
            ws_nbytes_limit,
        )
        defaults = {k: v for k, v in vars(self).items() if v is not None}
        super().__init__(name or "CNN", init_params, True, skip_sparse_optim, param_model, defaults)

    Conv, ConvNd, GroupConv = map(_helper, ("conv", "conv_nd", "group_conv"))
    ConvTranspose, FC, Dropout, LRN = map(_helper, ("conv_transpose", "fc", "dropout", "lrn"))
    Softmax, SpatialBN, InstanceNorm = map(_helper, ("softmax", "spatial_bn", "instance_norm"))
    Relu, PRelu, Concat, DepthConcat = map(_helper, ("relu", "prelu", "concat", "depth_concat"))
    Sum, Transpose, Iter, Accuracy = map(_helper, ("sum", "transpose", "iter", "accuracy"))
    MaxPool, AveragePool = map(_helper, ("max_pool", "average_pool"))
    AddWeightDecay, ImageInput, SpatialGN = map(
        _helper, ("add_weight_decay", "image_input", "spatial_gn")
    )

    XavierInit = property(lambda self: ("XavierFill", {}))
    MSRAInit = property(lambda self: ("MSRAFill", {}))
    ZeroInit = property(lambda self: ("ConstantFill", {}))
    CPU = property(lambda self: DeviceOption(caffe2_pb2.CPU))
    GPU = property(lambda self: DeviceOption(caffe2_pb2.CUDA))

    def ConstantInit(self, value: float) -> tuple[str, dict[str, float]]:
        return "ConstantFill", {"value": value}
