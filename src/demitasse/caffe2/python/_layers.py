"""The helpers of `brew` that make parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from demitasse.caffe2.python.modeling.initializers import ExternalInitializer, update_initializer
from demitasse.caffe2.python.modeling.parameter_info import ParameterTags
from demitasse.errors import BadValue

_XAVIER: Any = ("XavierFill", {})
_ZEROS: Any = ("ConstantFill", {})
_WEIGHT, _BIAS, _COMPUTED = ParameterTags.WEIGHT, ParameterTags.BIAS, ParameterTags.COMPUTED_PARAM


def _filled(value: float) -> Any:
    return "ConstantFill", {"value": value}


def _parameter(
    model: Any, name: Any, shape: Sequence[int], tag: Any, filler: Any, kind: Any = None
) -> Any:
    """`kind` is a class of initializer, or an initializer."""
    if not model.init_params:
        kind = ExternalInitializer()
    elif kind is None or isinstance(kind, type):
        kind = update_initializer(kind, filler, None)
    return model.create_param(name, list(shape), kind, tag)


def fc(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    weight_init: Any = None,
    bias_init: Any = None,
    WeightInitializer: Any = None,
    BiasInitializer: Any = None,
    enable_tensor_core: bool = False,
    float16_compute: bool = False,
    **kwargs: Any,
) -> Any:
    """`FC`, with parameters `{blob_out}_w` and `{blob_out}_b`. `freeze_bias` trains no bias."""
    out = blob_out or model.net.NextName()
    w = _parameter(
        model, out + "_w", [dim_out, dim_in], _WEIGHT, weight_init or _XAVIER, WeightInitializer
    )
    tags = [_BIAS, _COMPUTED] if kwargs.get("freeze_bias") else _BIAS
    b = _parameter(model, out + "_b", [dim_out], tags, bias_init or _ZEROS, BiasInitializer)
    return model.net.FC([blob_in, w, b], out, **kwargs)


def without_hints(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Less the keywords that every model gives every helper."""
    usual = "order", "use_cudnn", "cudnn_exhaustive_search", "ws_nbytes_limit"
    return {name: value for name, value in kwargs.items() if name not in usual}


def _engine(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with the hints for cuDNN as an operator takes them."""
    uses, searches = kwargs.pop("use_cudnn", False), kwargs.pop("cudnn_exhaustive_search", False)
    limit = kwargs.pop("ws_nbytes_limit", None)
    if "engine" in kwargs and uses != (kwargs["engine"] == "CUDNN"):
        raise BadValue(f"use_cudnn is {uses}, but engine is {kwargs['engine']!r}")
    hints = {"engine": "CUDNN", "exhaustive_search": searches, "ws_nbytes_limit": limit or None}
    return kwargs | hints if uses else kwargs


def _convolution(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    channels: tuple[int, int],
    kernel: Sequence[int],
    weight_init: Any = None,
    bias_init: Any = None,
    WeightInitializer: Any = None,
    BiasInitializer: Any = None,
    group: int = 1,
    transform_inputs: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> tuple[list[Any], Any, dict[str, Any]]:
    """The inputs, the output and the arguments."""
    arguments, out = _engine(kwargs), blob_out or model.net.NextName()
    dim_in, dim_out = channels
    shape = (
        [dim_out, dim_in // group, *kernel]
        if order == "NCHW"
        else [dim_out, *kernel, dim_in // group]
    )
    inputs = [
        blob_in,
        _parameter(model, out + "_w", shape, _WEIGHT, weight_init or _XAVIER, WeightInitializer),
    ]
    if not arguments.pop("no_bias", False):
        inputs.append(
            _parameter(model, out + "_b", [dim_out], _BIAS, bias_init or _ZEROS, BiasInitializer)
        )
    if transform_inputs is not None:
        transform_inputs(model, out, inputs)
    return inputs, out, {"order": order, **arguments, "group": None if group == 1 else group}


def conv(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A 2-D `Conv`, with parameters as `fc` has them. `kernel` is one size or a pair."""
    is_pair = isinstance(kernel, list | tuple)
    if is_pair and len(kernel) != 2:
        raise BadValue(f"conv: kernel is {kernel}, but must be one size or two; see conv_nd")
    sizes = (
        dict(zip(["kernel_h", "kernel_w"], kernel, strict=True)) if is_pair else {"kernel": kernel}
    )
    both = kernel if is_pair else [kernel] * 2
    inputs, out, more = _convolution(
        model, blob_in, blob_out, (dim_in, dim_out), both, *args, **kwargs
    )
    return model.net.Conv(inputs, out, **sizes, **more)


def conv_nd(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`conv`, with a size in `kernel` for each spatial axis."""
    sizes = list(kernel) if isinstance(kernel, list | tuple) else [kernel]
    inputs, out, more = _convolution(
        model, blob_in, blob_out, (dim_in, dim_out), sizes, *args, **kwargs
    )
    return model.net.Conv(inputs, out, kernels=sizes, **more)


def group_conv(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    kernel: Any,
    weight_init: Any = None,
    bias_init: Any = None,
    group: int = 1,
    **kwargs: Any,
) -> Any:
    """`conv`."""
    return conv(
        model,
        blob_in,
        blob_out,
        dim_in,
        dim_out,
        kernel,
        weight_init,
        bias_init,
        group=group,
        **kwargs,
    )


def conv_transpose(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    dim_out: int,
    kernel: int,
    weight_init: Any = None,
    bias_init: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """A 2-D `ConvTranspose`, with parameters as `fc` has them."""
    arguments, out = _engine(kwargs), blob_out or model.net.NextName()
    shape = (
        [dim_in, dim_out, kernel, kernel] if order == "NCHW" else [dim_in, kernel, kernel, dim_out]
    )
    w = _parameter(model, out + "_w", shape, _WEIGHT, weight_init or _XAVIER)
    inputs = [blob_in, w]
    if not arguments.pop("no_bias", False):
        inputs.append(_parameter(model, out + "_b", [dim_out], _BIAS, bias_init or _ZEROS))
    return model.net.ConvTranspose(inputs, out, kernel=kernel, order=order, **arguments)


def spatial_bn(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: Any = None,
    BiasInitializer: Any = None,
    RunningMeanInitializer: Any = None,
    RunningVarianceInitializer: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """`SpatialBN`, with parameters that end in `_s` and `_b`, statistics in `_rm` and `_riv`."""
    out = blob_out or model.net.NextName()
    parameters = [
        _parameter(model, out + suffix, [dim_in], tag, _filled(value), kind)
        for suffix, tag, value, kind in [
            ("_s", _WEIGHT, init_scale, ScaleInitializer),
            ("_b", _BIAS, init_bias, BiasInitializer),
            ("_rm", _COMPUTED, 0.0, RunningMeanInitializer),
            ("_riv", _COMPUTED, 1.0, RunningVarianceInitializer),
        ]
    ]
    if kwargs.get("is_test"):
        return model.net.SpatialBN([blob_in, *parameters], [out], order=order, **kwargs)
    outputs = [out, *parameters[2:], out + "_sm", out + "_siv"]
    return model.net.SpatialBN([blob_in, *parameters], outputs, order=order, **kwargs)[0]


def spatial_gn(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: Any = None,
    BiasInitializer: Any = None,
    RunningMeanInitializer: Any = None,
    RunningVarianceInitializer: Any = None,
    order: str = "NCHW",
    **kwargs: Any,
) -> Any:
    """`GroupNorm`, with parameters that end in `_s` and `_b`. It keeps no running statistics."""
    out = blob_out or model.net.NextName()
    scale = _parameter(model, out + "_s", [dim_in], _WEIGHT, _filled(init_scale), ScaleInitializer)
    bias = _parameter(model, out + "_b", [dim_in], _BIAS, _filled(init_bias), BiasInitializer)
    outputs, layout = [out, out + "_mean", out + "_std"], None if order == "NCHW" else order
    return model.net.GroupNorm([blob_in, scale, bias], outputs, order=layout, **kwargs)[0]


def instance_norm(
    model: Any, blob_in: Any, blob_out: Any, dim_in: int, order: str = "NCHW", **kwargs: Any
) -> Any:
    """`InstanceNorm`, with parameters that end in `_s` and `_b`."""
    out = blob_out or model.net.NextName()
    scale = _parameter(model, out + "_s", [dim_in], _WEIGHT, _filled(1.0))
    inputs = [blob_in, scale, _parameter(model, out + "_b", [dim_in], _BIAS, _filled(0.0))]
    if kwargs.get("is_test"):
        return model.net.InstanceNorm(inputs, [out], order=order, **kwargs)
    return model.net.InstanceNorm(inputs, [out, out + "_sm", out + "_siv"], order=order, **kwargs)[
        0
    ]


def layer_norm(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim_in: Any,
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> Any:
    """`LayerNorm`, with parameters that end in `_scale` and `_bias`. Gives all three outputs."""
    shape = [dim_in] if isinstance(dim_in, int) else dim_in
    scale = _parameter(model, f"{blob_out}_scale", shape, _WEIGHT, _filled(initial_scale))
    bias = _parameter(model, f"{blob_out}_bias", shape, _BIAS, _filled(initial_bias))
    outputs = [blob_out, blob_out + "_mean", blob_out + "_std"]
    arguments = {"axis": axis, "epsilon": epsilon, "elementwise_affine": True}
    return model.net.LayerNorm([blob_in, scale, bias], outputs, **arguments)


def prelu(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    num_channels: int = 1,
    slope_init: Any = None,
    **kwargs: Any,
) -> Any:
    """`PRelu`, with the parameter `{blob_out}_slope`."""
    slope = _parameter(
        model, blob_out + "_slope", [num_channels], None, slope_init or _filled(0.25)
    )
    order = kwargs.get("order", "NCHW")
    arguments = without_hints(kwargs) | {"order": None if order == "NCHW" else order}
    return model.net.PRelu([blob_in, slope], [blob_out], **arguments)


def elementwise_linear(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    dim: int,
    weight_init: Any = None,
    bias_init: Any = None,
    **kwargs: Any,
) -> Any:
    """`ElementwiseLinear`, with parameters as `fc` has them."""
    out = blob_out or model.net.NextName()
    w = _parameter(model, out + "_w", [dim], _WEIGHT, weight_init or _filled(1.0))
    b = _parameter(model, out + "_b", [dim], _BIAS, bias_init or _filled(0.0))
    return model.net.ElementwiseLinear([blob_in, w, b], out, **kwargs)
