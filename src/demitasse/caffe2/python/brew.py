"""`caffe2.python.brew`: layers, each a function of a model.

A helper's keywords come from the model's `arg_scope`, then from any `arg_scope` block that names
it, then from the call.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from demitasse.caffe2.building.references import DeviceOption
from demitasse.caffe2.building.scopes import CurrentNameScope
from demitasse.caffe2.building.spelling import offering
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import _control_helpers, _layers
from demitasse.caffe2.python.model_helper import ModelHelper
from demitasse.caffe2.runtime.errors import NetError, lacking
from demitasse.errors import BadType, BadValue

Helper = Callable[..., Any]


class _Scope(threading.local):
    def __init__(self) -> None:
        self.defaults: dict[str, dict[str, Any]] = {}


_scope = _Scope()
_registry: dict[str, Helper] = {}


@contextmanager
def arg_scope(single_helper_or_list: Any, **kwargs: Any) -> Iterator[None]:
    """Give some helpers default keywords."""
    given, outer = single_helper_or_list, _scope.defaults
    helpers = given if isinstance(given, list | tuple) else [given]
    if not all(map(callable, helpers)):
        raise BadType("arg_scope: give a helper, or a list of helpers")
    _scope.defaults = outer | {h.__name__: outer.get(h.__name__, {}) | kwargs for h in helpers}
    try:
        yield
    finally:
        _scope.defaults = outer


def Register(helper: Helper) -> None:
    """Make a function of a model a helper, under its own name."""
    name, parameters = helper.__name__, inspect.signature(helper).parameters
    if name in _registry:
        raise AttributeError(f"brew has a helper called {name} already")
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())

    @functools.wraps(helper)
    def scoped(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        if not isinstance(model, ModelHelper):
            raise NetError(f"brew.{name} takes a ModelHelper first, not a {type(model).__name__}")
        defaults = {k: v for k, v in model.arg_scope.items() if takes_any or k in parameters}
        defaults |= _scope.defaults.get(name, {})
        with offering(defaults.keys() - kwargs.keys()):
            return helper(*args, **defaults | kwargs)

    _registry[name] = scoped


def has_helper(helper_or_helper_name: Any) -> bool:
    return getattr(helper_or_helper_name, "__name__", helper_or_helper_name) in _registry


def __getattr__(name: str) -> Helper:
    if name not in _registry:
        lacking("brew", name)
    return _registry[name]


def _named(name: str, helper: Helper) -> None:
    helper.__name__ = name
    Register(helper)


def _register_plain(name: str, kind: str, hints: bool = False, hidden: str = "") -> None:
    """A helper for one operator, which may take `hints` for cuDNN or have a `hidden` output."""

    def helper(model: Any, blob_in: Any, blob_out: Any = None, **kwargs: Any) -> Any:
        if hints and kwargs.pop("use_cudnn", False) and kind != "LRN":
            kwargs["engine"] = "CUDNN"
        if kind == "Concat" and "axis" in kwargs:
            kwargs.pop("order", None)
        if kind == "Dropout" and "is_test" not in kwargs:
            raise BadValue("brew.dropout: is_test must be given")
        add = getattr(model.net, kind)
        if hidden:
            return add(blob_in, [blob_out, "_" + blob_out + hidden], **kwargs)[0]
        return add(blob_in, blob_out, **kwargs)

    helper.__doc__ = f"`{kind}`."
    _named(name, helper)


def _iter(model: Any, blob_out: Any, **kwargs: Any) -> Any:
    """A counter of the net's runs."""
    kwargs.pop("device_option", None)
    start = {"shape": [1], "value": 0, "dtype": caffe2_pb2.TensorProto.INT64}
    model.param_init_net.ConstantFill(
        [], blob_out, **start, device_option=DeviceOption(caffe2_pb2.CPU), **kwargs
    )
    return model.net.Iter(blob_out, blob_out, **kwargs)


def _accuracy(
    model: Any, blob_in: Any, blob_out: Any, top_k: int | None = None, **kwargs: Any
) -> Any:
    """`Accuracy`."""
    return model.net.Accuracy(blob_in, blob_out, top_k=top_k, **_layers.without_hints(kwargs))


def _db_input(model: Any, blobs_out: Any, batch_size: int, db: Any, db_type: str) -> Any:
    """Batches of the tensors in a database."""
    return model.TensorProtosDBInput([], blobs_out, batch_size, db, db_type)


def _image_input(
    model: Any,
    blob_in: Any,
    blob_out: Any,
    order: str = "NCHW",
    use_gpu_transform: bool = False,
    **kwargs: Any,
) -> Any:
    """`ImageInput` from a reader, with the images in this order."""
    if "is_test" not in kwargs:
        raise BadValue("brew.image_input: is_test must be given")
    if order != "NCHW":
        return model.net.ImageInput(blob_in, blob_out, **kwargs)
    if use_gpu_transform:
        return model.net.ImageInput(blob_in, blob_out, **kwargs, use_gpu_transform=1)
    images, *labels = model.net.ImageInput(
        blob_in, [blob_out[0] + "_nhwc", *blob_out[1:]], **kwargs
    )
    return model.net.NHWC2NCHW(images, blob_out[0]), *labels


def _add_weight_decay(model: Any, weight_decay: float) -> None:
    """Add `weight_decay` times each weight of the current name scope to its gradient."""
    if weight_decay <= 0:
        return
    rate = model.param_init_net.ConstantFill([], "wd", shape=[1], value=weight_decay)
    one = model.param_init_net.ConstantFill([], "ONE", shape=[1], value=1.0)
    scope = CurrentNameScope()
    for weight in (each for each in model.weights if str(each).startswith(scope)):
        grad = model.param_to_grad[weight]
        model.net.WeightedSum([grad, one, weight, rate], grad)


for _name, _kind in {
    "relu": "Relu",
    "tanh": "Tanh",
    "softmax": "Softmax",
    "max_pool": "MaxPool",
    "average_pool": "AveragePool",
    "transpose": "Transpose",
}.items():
    _register_plain(_name, _kind, hints=True)
for _name, _kind in {
    "sum": "Sum",
    "sub": "Sub",
    "reduce_sum": "ReduceSum",
    "arg_min": "ArgMin",
    "mat_mul": "MatMul",
    "batch_mat_mul": "BatchMatMul",
    "fused_8bit_rowwise_quantized_to_float": "Fused8BitRowwiseQuantizedToFloat",
}.items():
    _register_plain(_name, _kind)
_register_plain("dropout", "Dropout", True, "_mask")
_register_plain("lrn", "LRN", True, "_scale")
_register_plain("concat", "Concat", hidden="_concat_dims")
_register_plain("depth_concat", "Concat", hidden="_concat_dims")
for _helper in _iter, _accuracy, _db_input, _image_input, _add_weight_decay:
    _named(_helper.__name__[1:], _helper)
for _name in (
    *("fc", "conv", "conv_nd", "group_conv", "conv_transpose", "spatial_bn", "instance_norm"),
    *("spatial_gn", "layer_norm", "prelu", "elementwise_linear"),
):
    Register(getattr(_layers, _name))
Register(_control_helpers.cond)
Register(_control_helpers.loop)
