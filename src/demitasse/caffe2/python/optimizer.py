"""`caffe2.python.optimizer`: adding the updates of all a model's parameters to its net."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from demitasse.caffe2.building.references import BlobReference, DeviceOption
from demitasse.caffe2.building.scopes import DeviceScope, NameScope
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import core, workspace
from demitasse.caffe2.python._optimizer_base import AuxOptimizerParams, Optimizer, instance_count
from demitasse.caffe2.python._optimizers import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    FtrlOptimizer,
    MultiPrecisionSgdOptimizer,
    RmsPropOptimizer,
    SgdOptimizer,
    StormOptimizer,
    WeightDecayBuilder,
    WngradOptimizer,
)
from demitasse.caffe2.python._rare_optimizers import (
    DecayAdagradOptimizer,
    FP16SgdOptimizer,
    GFtrlOptimizer,
    YellowFinOptimizer,
)
from demitasse.caffe2.runtime.backward import GradientSlice
from demitasse.errors import BadValue

__all__ = [
    "AdadeltaOptimizer", "AdagradOptimizer", "AdamOptimizer", "AuxOptimizerParams",
    "DecayAdagradOptimizer", "FP16SgdOptimizer", "FtrlOptimizer", "GFtrlOptimizer",
    "MultiPrecisionSgdOptimizer", "Optimizer", "RmsPropOptimizer", "SgdOptimizer", "StormOptimizer",
    "WeightDecayBuilder", "WngradOptimizer", "YellowFinOptimizer", "add_weight_decay",
    "build_adadelta", "build_adagrad", "build_adam", "build_decay_adagrad", "build_fp16_sgd",
    "build_ftrl", "build_gftrl", "build_multi_precision_sgd", "build_rms_prop", "build_sgd",
    "build_storm", "build_wngrad", "build_yellowfin", "get_lr_injection", "get_param_device",
    "reset_optimizer_instance_count", "set_lr_injection",
]  # fmt: skip

_optimizer_instance_count = instance_count
_INJECTION = "lr_injection"


def reset_optimizer_instance_count() -> None:
    instance_count.clear()


def _get_param_to_device(model: Any) -> dict[str, Any]:
    return core.InferBlobDevices(model.net) | core.InferBlobDevices(model.param_init_net)


def get_param_device(
    param_name: Any,
    grad: Any,
    param_to_device: Mapping[str, Any] | None = None,
    default_device: Any = None,
) -> Any:
    """That of the parameter, or else of its gradient."""
    known, names = param_to_device or {}, [param_name, *core.output_to_list(grad)[::-1]]
    device = next((known[name] for name in map(str, names) if name in known), default_device)
    if device is None:
        raise BadValue(f"the device of {param_name} is not known")
    return device


def get_lr_injection() -> Any:
    """The factor of the learning rate, for optimizers built with `allow_lr_injection`."""
    return workspace.FetchBlob(BlobReference(_INJECTION))


def set_lr_injection(lr_injection_value: float) -> None:
    workspace.FeedBlob(BlobReference(_INJECTION), np.array([lr_injection_value], np.float32))


def _elements(net: Any, info: Any) -> Any:
    """Those of a gradient. The rows of a sparse one that have the same index are added up."""
    if not isinstance(info.grad, GradientSlice):
        return info.grad
    indices = net.FlattenToVec(info.grad.indices)
    row_shape = net.Slice(net.Shape(info.blob), starts=[1], ends=[-1])
    shape, _ = net.Concat([net.Shape(indices), row_shape], 2, axis=0)
    rows, _ = net.Reshape([info.grad.values, shape], 2)
    return net.DeduplicateGradientSlices(GradientSlice(indices, rows)).values


def _clipping(model: Any, infos: Sequence[Any], limit: float, devices: Mapping[str, Any]) -> Any:
    """The factor that brings the norm of all gradients together within a limit."""
    net, squares, limit = model.net, [], min(limit, float(np.finfo(np.float32).max))
    for number, info in enumerate(infos):
        device = get_param_device(info.blob, info.grad, devices, caffe2_pb2.DeviceOption())
        with NameScope("norm_clipped_grad_update"), DeviceScope(device):
            total = net.SumSqrElements(_elements(net, info), f"grad_{number}_squared_sum")
            is_away = core.IsGPUDeviceType(device.device_type)
            squares.append(net.EnsureCPUOutput(total, total + "_cpu") if is_away else total)
    with NameScope("norm_clipped_grad_update"), DeviceScope(DeviceOption(caffe2_pb2.CPU)):
        norm = net.Pow(net.Sum(squares, "grad_squared_full_sum"), "global_norm", exponent=0.5)
        most = model.param_init_net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
        return net.Div([most, net.Max([norm, most], "max_norm")], "norm_ratio")


def _apply(model: Any, info: Any, optimizer: Optimizer, devices: Mapping[str, Any]) -> None:
    with DeviceScope(get_param_device(info.blob, info.grad, devices, caffe2_pb2.DeviceOption())):
        optimizer(model.net, model.param_init_net, info)


def _build(
    model: Any,
    optimizer: Any,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
    parameters: Any = None,
) -> Any:
    model.Validate()
    infos = model.GetOptimizationParamInfo(parameters)
    devices, factor = _get_param_to_device(model), None
    if max_gradient_norm is not None:
        factor = _clipping(model, infos, max_gradient_norm, devices)
    if allow_lr_injection:
        injection = BlobReference(_INJECTION)
        if not model.param_init_net.BlobIsDefined(injection):
            model.param_init_net.ConstantFill([], injection, shape=[1], value=1.0)
        factors = [factor, injection]
        factor = model.net.Mul(factors, "lr_multiplier", broadcast=1) if factor else injection
    optimizer.add_lr_multiplier(factor)
    for info in infos:
        _apply(model, info, info.optimizer or optimizer, devices)
    return optimizer


def add_weight_decay(model: Any, weight_decay: float) -> None:
    """Add a multiple of each weight to its gradient. Biases are left alone."""
    builder, devices = WeightDecayBuilder(weight_decay), _get_param_to_device(model)
    weights = set(model.weights)
    for info in model.GetOptimizationParamInfo():
        if info.blob in weights:
            _apply(model, info, builder, devices)


def _builder(kind: Callable[..., Optimizer]) -> Callable[..., Any]:
    def build(
        model: Any,
        base_learning_rate: float,
        max_gradient_norm: float | None = None,
        allow_lr_injection: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Add this optimizer's updates, and give it. Other keywords are for its class."""
        optimizer = kind(base_learning_rate, **kwargs)
        return _build(model, optimizer, max_gradient_norm, allow_lr_injection)

    return build


def _with_parameters(kind: Callable[..., Optimizer]) -> Callable[..., Any]:
    def build(
        model: Any,
        base_learning_rate: float,
        parameters: Any = None,
        max_gradient_norm: float | None = None,
        allow_lr_injection: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As `build_sgd`, for all the parameters or for those listed."""
        optimizer = kind(base_learning_rate, **kwargs)
        return _build(model, optimizer, max_gradient_norm, allow_lr_injection, parameters)

    return build


build_sgd = _builder(SgdOptimizer)
build_multi_precision_sgd = _builder(MultiPrecisionSgdOptimizer)
build_adam = _builder(AdamOptimizer)
build_rms_prop = _builder(RmsPropOptimizer)
build_fp16_sgd = _builder(FP16SgdOptimizer)
build_decay_adagrad = _builder(DecayAdagradOptimizer)
build_adagrad = _with_parameters(AdagradOptimizer)
build_wngrad = _with_parameters(WngradOptimizer)
build_storm = _with_parameters(StormOptimizer)
build_adadelta = _with_parameters(AdadeltaOptimizer)


def build_ftrl(model: Any, engine: str = "SIMD", **kwargs: Any) -> Any:
    return _build(model, FtrlOptimizer(engine=engine, **kwargs))


def build_gftrl(model: Any, engine: str = "", **kwargs: Any) -> Any:
    return _build(model, GFtrlOptimizer(engine=engine, **kwargs))


def build_yellowfin(model: Any, base_learning_rate: float = 0.1, **kwargs: Any) -> Any:
    return _build(model, YellowFinOptimizer(base_learning_rate, **kwargs))
