"""`caffe2.python.model_helper`: a net, the net that initialises it, and its parameters."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import (
    BlobReference,
    listed,
    rename_blobs,
    require,
    require_operator,
    step_nets,
)
from demitasse.caffe2.building.scopes import CurrentNameScope
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python.modeling.parameter_info import ParameterInfo, ParameterTags
from demitasse.caffe2.python.modeling.parameter_sharing import shared_name
from demitasse.caffe2.python.optimizer_context import DEFAULT_OPTIM, OptimizerContext
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.workspaces import message_from
from demitasse.errors import BadValue

__all__ = ["ExtractPredictorNet", "ModelHelper"]


class ModelHelper:
    """Any operator that is called on it is added to `net`."""

    def __init__(
        self,
        name: str | None = None,
        init_params: bool = True,
        allow_not_known_ops: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
        arg_scope: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name or "model"
        self.net = Net(self.name)
        self.param_init_net: Net = (
            param_model.param_init_net if param_model else Net(f"{self.name}_init")
        )
        self.param_to_grad: dict[Any, Any] = param_model.param_to_grad if param_model else {}
        self.params: list[Any] = param_model.params if param_model else []
        self._parameters_info: dict[Any, ParameterInfo] = (
            param_model._parameters_info if param_model else {}
        )
        self._computed_params: list[Any] = param_model._computed_params if param_model else []
        self.weights: list[Any] = []
        self.biases: list[Any] = []
        self.grad_map: dict[Any, Any] = {}
        self.init_params, self.skip_sparse_optim = init_params, skip_sparse_optim
        self.allow_not_known_ops, self.gradient_ops_added = allow_not_known_ops, False
        self._devices: list[Any] = []
        #: The defaults of every helper in `brew`.
        self.arg_scope = {"order": "NCHW", "use_cudnn": True, "cudnn_exhaustive_search": False}
        self.arg_scope.update(arg_scope or {})

    def __getattr__(self, kind: str) -> Any:
        require_operator(kind)
        return getattr(self.net, kind)

    def get_name(self) -> str:
        return self.name

    def Proto(self) -> Any:
        return self.net.Proto()

    def InitProto(self) -> Any:
        return self.param_init_net.Proto()

    def RunAllOnGPU(self, *args: Any, **kwargs: Any) -> None:
        for net in self.param_init_net, self.net:
            net.RunAllOnGPU(*args, **kwargs)

    def GetDevices(self) -> list[Any]:
        return self._devices

    def GetCompleteNet(self) -> Net:
        """One net that initialises the parameters and then runs the model."""
        net = self.param_init_net.Clone(f"{self.name}_complete_net", keep_schema=True)
        for op in net.Proto().op:
            op.debug_info += "/param_init_net"
        if self.Proto().type:
            net.Proto().type = self.Proto().type
        return net.AppendNet(self.net)

    def ConstructInitTrainNetfromNet(self, net: Net) -> None:
        """Take the two nets from what `GetCompleteNet` gave."""
        marks = [op.debug_info.endswith("/param_init_net") for op in net.Proto().op]
        self.param_init_net, self.net = (
            net.Clone(
                net.Name() + end,
                op_id_mask=[place for place, mark in enumerate(marks) if mark == wanted],
                update_external_list=True,
            )
            for end, wanted in [("/param_init_net", True), ("/train_net", False)]
        )

    # Databases

    def CreateDB(self, blob_out: Any, db: Any, db_type: str, **kwargs: Any) -> Any:
        """A reader, which the init net makes."""
        return self.param_init_net.CreateDB([], blob_out, db=str(db), db_type=db_type, **kwargs)

    def TensorProtosDBInput(
        self,
        unused_blob_in: Any,
        blob_out: Any,
        batch_size: int,
        db: Any,
        db_type: str,
        **kwargs: Any,
    ) -> Any:
        """Batches through a new reader, `dbreader_{db}`. Further keywords are `CreateDB`'s."""
        reader = self.CreateDB(f"dbreader_{db}", db, db_type, **kwargs)
        return self.net.TensorProtosDBInput(reader, blob_out, batch_size=batch_size)

    # Parameters

    def create_param(
        self, param_name: Any, shape: Sequence[int], initializer: Any, tags: Any = None
    ) -> Any:
        """Make a parameter, or give the one of this name, which must have the same shape."""
        name = BlobReference(shared_name(param_name) if isinstance(param_name, str) else param_name)
        if (info := self._parameters_info.get(name)) is not None:
            if list(info.shape or ()) != list(shape):
                raise BadValue(f"the parameter {name} has shape {info.shape} already, not {shape}")
            return info.blob
        info = initializer.create_param(param_name=name, init_net=self.param_init_net, shape=shape)
        self._parameters_info[info.blob], context = info, OptimizerContext.current()
        keys = [*(tags if isinstance(tags, list | tuple | set) else [tags]), DEFAULT_OPTIM]
        info.optimizer = next(
            (context.get_optimizer(k) for k in keys if context.has_optimizer(k)), None
        )
        self.AddParameter(info.blob, tags)
        return info.blob

    def get_param_info(self, param: Any) -> ParameterInfo:
        return self._parameters_info.get(param) or ParameterInfo(None, param)

    def AddParameter(self, param: Any, tags: Any = None) -> None:
        tags = set(tags) if isinstance(tags, list | tuple | set) else {tags}
        (self._computed_params if ParameterTags.COMPUTED_PARAM in tags else self.params).append(
            param
        )
        for tag, group in (ParameterTags.WEIGHT, self.weights), (ParameterTags.BIAS, self.biases):
            if tag in tags:
                group.append(param)

    def GetParams(self, namescope: str | None = None, top_scope: bool = False) -> list[Any]:
        """Those within a name scope, by default the current one."""
        return _within(self.params, namescope)

    def GetComputedParams(self, namescope: str | None = None) -> list[Any]:
        return _within(self._computed_params, namescope)

    def GetAllParams(self, namescope: str | None = None) -> list[Any]:
        return self.GetParams(namescope) + self.GetComputedParams(namescope)

    def _Validate(self) -> list[str]:
        """The names of the parameters that are listed twice."""
        return sorted(name for name, count in Counter(map(str, self.params)).items() if count > 1)

    def Validate(self) -> None:
        require(not self._Validate(), f"these parameters are listed twice: {self._Validate()}")

    # Gradients

    def AddGradientOperators(
        self, ys: Any, skip: int = 0, wanted: Iterable[Any] = ()
    ) -> dict[Any, Any]:
        """As that of a `Net`, with the parameters among the `wanted`."""
        require(not self.gradient_ops_added, "the model has its gradient operators already")
        self.Validate()
        self.grad_map = self.net.AddGradientOperators(ys, skip, [*self.params, *listed(wanted)])
        self.gradient_ops_added = True
        self.param_to_grad = self.get_param_to_grad(self.params)
        for param in self.params:
            if param in self._parameters_info:
                self._parameters_info[param].grad = self.grad_map.get(param)
        return self.grad_map

    def get_param_to_grad(self, params: Iterable[Any]) -> dict[Any, Any]:
        require(self.gradient_ops_added, "AddGradientOperators must come first")
        return {param: self.grad_map[param] for param in params if param in self.grad_map}

    def GetOptimizationParamInfo(self, params: Iterable[Any] | None = None) -> list[ParameterInfo]:
        """Of the parameters that have a gradient."""
        infos = []
        for param, grad in self.get_param_to_grad(params or self.param_to_grad).items():
            if not (self.skip_sparse_optim and isinstance(grad, tuple)):
                infos.append(self.get_param_info(param))
                infos[-1].grad = grad
        return infos


def _within(blobs: Iterable[Any], namescope: str | None) -> list[Any]:
    prefix = CurrentNameScope() if namescope is None else namescope and namescope.rstrip("/") + "/"
    return [blob for blob in blobs if str(blob).startswith(prefix)]


def _from_inputs(ops: list[Any], inputs: list[str], outputs: list[str]) -> list[Any]:
    """Those that follow from the inputs, and those that start what a control operator changes."""
    reads, writes = ([set(subnets.ports(op)[side]) for op in ops] for side in (0, 1))
    ends = [place for place, names in enumerate(writes) if names.intersection(outputs)]
    is_read = any(names.intersection(inputs) for names in reads)
    require(is_read and ends, f"no operators lead from {inputs} to {outputs}")
    known, kept, wanted = set(inputs), set[int](), set[str]()
    for place in range(ends[-1] + 1):
        if known & reads[place]:
            known |= writes[place]
            kept.add(place)
    for place in reversed(range(ends[-1] + 1)):
        if place not in kept and writes[place] & wanted.difference(inputs):
            wanted = (wanted - writes[place]) | reads[place]
            kept.add(place)
        if place in kept and subnets.is_control(ops[place]):
            wanted |= writes[place]
    return [ops[place] for place in sorted(kept)]


def ExtractPredictorNet(
    net_proto: Any,
    input_blobs: Iterable[Any],
    output_blobs: Iterable[Any],
    device: Any = None,
    renames: Mapping[str, str] | None = None,
    disabled_inputs: Iterable[Any] | None = None,
) -> tuple[Net, list[str]]:
    """The forward operators from the inputs to the outputs, and the other blobs that they read."""
    proto, names = message_from(caffe2_pb2.NetDef, net_proto), renames or {}
    inputs, outputs = list(map(str, input_blobs)), list(map(str, output_blobs))
    ops = list(itertools.takewhile(lambda op: not op.is_gradient_op, proto.op))
    known, disabled = set(inputs), set(map(str, disabled_inputs or ()))
    net, parameters = Net(f"{proto.name}_predict"), dict[str, None]()
    for op in _from_inputs(ops, inputs, outputs):
        for own in subnets.within(op):
            if any(each.name == "is_test" and not each.i for each in own.arg):
                raise BadValue(f"{own.type} is in training mode, but a predictor needs is_test=1")
        op.input[:] = [name for name in op.input if name not in disabled]
        reads, writes = subnets.ports(op)
        parameters.update(dict.fromkeys(name for name in reads if name not in known))
        known.update(writes)
        rename_blobs(op, names)
        for each in [each for each in op.arg if each.name == "backward_step_net"]:
            op.arg.remove(each)
        inner = [each for step in step_nets(op) for each in step.op]
        for each in [] if device is None else [*subnets.within(op), *inner]:
            each.device_option.device_type = device.device_type
            each.device_option.device_id = device.device_id
        net.extend_ops([op])
    others = [names.get(name, name) for name in parameters]
    net.AddExternalInput(*dict.fromkeys([*(names.get(name, name) for name in inputs), *others]))
    require(
        known.union(parameters).issuperset(outputs),
        f"no operators lead from {inputs} to all of {outputs}",
    )
    net.Proto().external_output.extend(names.get(name, name) for name in outputs)
    return net, others
