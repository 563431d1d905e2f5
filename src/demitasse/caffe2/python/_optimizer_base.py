"""`Optimizer`: the learning rate, the names and the state that all optimizers have."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from demitasse.caffe2.building.references import BlobReference, DeviceOption, references
from demitasse.caffe2.building.scopes import CurrentDeviceScope
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python.modeling.parameter_info import ParameterInfo
from demitasse.caffe2.python.utils import BuildUniqueMutexIter
from demitasse.caffe2.runtime.backward import GradientSlice
from demitasse.errors import BadValue

instance_count: dict[str, int] = defaultdict(int)


class AuxOptimizerParams(NamedTuple):
    local: list[Any]
    shared: list[Any]


def device_constant(init_net: Any, name: str, value: float) -> Any:
    """One number, under a name of the current device's own."""
    device = CurrentDeviceScope() or DeviceOption(caffe2_pb2.CPU)
    full = f"{name}_{device.device_type}_{device.device_id}{device.node_name}"
    return init_net.ConstantFill([], full, shape=[1], value=float(value))


class Optimizer:
    """Calling it adds the update of one parameter. A subclass defines `_run`."""

    #: The attribute that holds the learning rate.
    _rate = "alpha"
    policy, lars, sparse_dedup_aggregator = "fixed", None, None

    def __init__(self) -> None:
        self._aux_params = AuxOptimizerParams([], [])
        self._instance_num = instance_count[type(self).__name__]
        instance_count[type(self).__name__] += 1
        self._lr_multiplier: Any = None
        self.init_kwargs: dict[str, Any] = {}

    def _keep(self, arguments: dict[str, Any]) -> None:
        """A constructor's arguments become attributes. Its `kwargs` are for the policy."""
        self.init_kwargs = arguments.get("kwargs", {})
        if self.init_kwargs.pop("weight_decay", None):
            raise BadValue(f"{type(self).__name__} has no weight_decay: call add_weight_decay")
        vars(self).update({k: v for k, v in arguments.items() if k not in _NO_ARGUMENTS})

    if TYPE_CHECKING:  # `_keep` sets the attributes.

        def __getattr__(self, name: str) -> Any: ...

    def __call__(self, net: Any, param_init_net: Any, param: Any, grad: Any = None) -> None:
        if grad is not None:
            param = ParameterInfo(None, BlobReference(param), grad=grad)
        elif getattr(param, "grad", None) is None:
            raise BadValue(f"the parameter {param} has no gradient")
        if (rate := getattr(self, self._rate, 1)) < 0:
            raise BadValue(f"the learning rate is {rate}, but must not be negative")
        if rate:
            self._run(net, param_init_net, param)

    def _run(self, net: Any, param_init_net: Any, param_info: Any) -> None:
        raise NotImplementedError("an optimizer must define _run")

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NO_ATTRIBUTES}

    def get_cpu_blob_name(self, base_str: str, node_name: str = "") -> str:
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_cpu"

    def get_gpu_blob_name(self, base_str: str, gpu_id: int, node_name: str) -> str:
        return self.get_cpu_blob_name(base_str, node_name).removesuffix("cpu") + f"gpu{gpu_id}"

    def make_unique_blob_name(self, base_str: str) -> str:
        device = CurrentDeviceScope() or DeviceOption(caffe2_pb2.CPU)
        if device.device_type in (caffe2_pb2.CUDA, caffe2_pb2.HIP):
            return self.get_gpu_blob_name(base_str, device.device_id, device.node_name)
        return self.get_cpu_blob_name(base_str, device.node_name)

    def build_lr(
        self,
        net: Any,
        param_init_net: Any,
        base_learning_rate: float,
        learning_rate_blob: Any = None,
        policy: str = "fixed",
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """The blob of the negated learning rate, and that of the iteration."""
        name = self.make_unique_blob_name
        (lr,) = references(learning_rate_blob or name("lr"), net)
        iteration = BuildUniqueMutexIter(param_init_net, net, iter_val=iter_val)
        if not net.BlobIsDefined(lr):
            base = -float(base_learning_rate)
            net.LearningRate([iteration], lr, base_lr=base, policy=policy, **kwargs)
        if self._lr_multiplier is not None:
            factor = net.CopyFromCPUInput(self._lr_multiplier, name("lr_multiplier"))
            lr = net.Mul([lr, factor], name("scaled_lr"), broadcast=1)
        return lr, iteration

    def add_lr_multiplier(self, lr_multiplier: Any) -> None:
        self._lr_multiplier = lr_multiplier

    @staticmethod
    def dedup(net: Any, sparse_dedup_aggregator: str | None, grad: GradientSlice) -> Any:
        if not sparse_dedup_aggregator:
            return grad
        return net.DeduplicateGradientSlices(grad, aggregator=sparse_dedup_aggregator)

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        """The blobs that it has made: each parameter's own, and those that they share."""
        return self._aux_params

    def scale_learning_rate(self, scale: float) -> None:
        setattr(self, self._rate, getattr(self, self._rate) * scale)

    def create_lars_inputs(
        self, param_init_net: Any, weight_decay: float, trust: float, lr_max: float
    ) -> tuple[Any, ...]:
        given = {"weight_decay": weight_decay, "trust": trust, "lr_max": lr_max}
        fill = param_init_net.ConstantFill
        return tuple([fill([], name, shape=[1], value=value) for name, value in given.items()])

    # For subclasses

    def _lr(self, net: Any, init_net: Any, info: Any, sign: int = 1) -> tuple[Any, Any]:
        """`build_lr`, with the factor of LARS for a dense gradient."""
        factor = None
        if self.lars is not None and not isinstance(info.grad, GradientSlice):
            bounds = self.create_lars_inputs(init_net, 0.0, 1.0, float(np.finfo(np.float32).max))
            name = self.make_unique_blob_name(f"{info.blob}_lars")
            factor = net.Lars([info.blob, info.grad, *bounds], name, offset=self.lars, lr_min=0.0)
        rate = sign * getattr(self, self._rate)
        lr, iteration = self.build_lr(net, init_net, rate, policy=self.policy, **self.init_kwargs)
        if factor is not None:
            lr = net.Mul([lr, factor], self.make_unique_blob_name("local_scaled_lr"), broadcast=1)
        return lr, iteration

    def _state(self, init_net: Any, param: Any, suffix: str, **filling: Any) -> Any:
        """Zeros like the parameter, unless `filling` says otherwise."""
        like = filling.pop("like", [] if "shape" in filling else [param])
        blob = init_net.ConstantFill(like, param + suffix, **{"value": 0.0} | filling)
        self._aux_params.local.append(blob)
        return blob

    def _row_state(self, init_net: Any, param: Any, suffix: str, **filling: Any) -> Any:
        shape = init_net.Shape(param, param + "_shape")
        rows = init_net.Slice(shape, param + "_numrows", starts=[0], ends=[1])
        return self._state(init_net, param, suffix, like=[rows], input_as_shape=1, **filling)

    def _gradient(self, net: Any, info: Any) -> list[Any]:
        """Its indices and values, or if it is dense just itself."""
        if isinstance(info.grad, GradientSlice):
            return list(self.dedup(net, self.sparse_dedup_aggregator, info.grad))
        return [info.grad]


_NO_ATTRIBUTES = ("_instance_num", "_inferred")
_NO_ARGUMENTS = ("self", "kwargs", "__class__")
