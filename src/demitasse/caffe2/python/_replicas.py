"""`Replicas`: the copies of a model on several devices and ranks, and what keeps them alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from demitasse.caffe2.building.references import BlobReference, DeviceOption, rename_blobs, require
from demitasse.caffe2.building.scopes import (
    CurrentDeviceScope,
    CurrentNameScope,
    DeviceScope,
    NameScope,
)
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.backward import GradientSlice
from demitasse.caffe2.runtime.schema import schemas
from demitasse.cuda import presence
from demitasse.errors import BadValue
from demitasse.ir.arguments import integer
from demitasse.jit.pool import get_num_threads

#: The blobs that stand for one another, in the order of the devices. The first may be alone.
Group = Sequence[BlobReference]


class Replicas:
    """Each has a name scope, such as `gpu_0`. A *short* name is one without that."""

    def __init__(
        self,
        model: Any,
        devices: Iterable[int] | None,
        is_on_cpu: bool,
        rendezvous: Mapping[str, Any] | None,
    ) -> None:
        outer = CurrentDeviceScope()
        is_outside = not CurrentNameScope() and (not outer or outer.device_type == caffe2_pb2.CPU)
        require(is_outside, "a model is parallelized outside any name scope, and any GPU's scope")
        require("_replicas" not in vars(model), "the model is parallelized already")
        if devices is None:
            devices = range(get_num_threads() if is_on_cpu else max(presence.device_count(), 1))
        self.model, self.devices = model, [integer(each, "a device", 0) for each in devices]
        if not self.devices or len(set(self.devices)) < len(self.devices):
            raise BadValue(f"devices is {self.devices}, but must be one or more different numbers")
        kind, word = (caffe2_pb2.CPU, "cpu") if is_on_cpu else (caffe2_pb2.CUDA, "gpu")
        self.options = [DeviceOption(kind, device) for device in self.devices]
        self.scopes = [f"{word}_{device}" for device in self.devices]
        self.ranks = integer(rendezvous["num_shards"], "num_shards", 1) if rendezvous else 1
        self.count, self.is_shared = len(self.devices) * self.ranks, False
        self.world: Any = None
        if rendezvous and self.ranks > 1:
            self.world = model.param_init_net.MPICreateCommonWorld(
                [], f"{model.net}_world", size=self.ranks, rank=rendezvous["shard_id"]
            )
        #: What `RunInitNet` runs; and what `RunNet` runs after its iterations.
        self.init_nets, self.closing_nets = [model.param_init_net], list[Any]()
        #: The number of iterations of `RunWarmup`, and the net that follows them.
        self.warmup: tuple[int, Any] | None = None
        model._replicas, model._devices, model._rendezvous = self, self.devices, rendezvous
        model._device_type, model._device_prefix = kind, word

    @contextmanager
    def within(self, number: int) -> Iterator[None]:
        with DeviceScope(self.options[number]), NameScope(self.scopes[number]):
            yield

    def each(self, function: Callable[..., Any], *more: Any) -> list[Any]:
        """Call a function of the model in the scopes of each replica."""
        results = []
        for number in range(len(self.devices)):
            with self.within(number):
                results.append(function(self.model, *more))
        return results

    # Names

    def group(self, short: Any) -> Group:
        return [BlobReference(f"{scope}/{short}") for scope in self.scopes]

    def short(self, blobs: Iterable[Any]) -> list[str]:
        """Of those that are the first replica's, each once."""
        prefix, names = f"{self.scopes[0]}/", dict.fromkeys(map(str, blobs))
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def parameters(self) -> list[str]:
        return self.short([*self.model.params, *self.model.GetComputedParams("")])

    def initialized(self) -> list[Group]:
        """The tensors that the init net makes for the first replica, with any of the others."""
        ops, params = self.model.param_init_net.Proto().op, set(self.parameters())
        made = {name for op in ops for name in op.output}
        filled = [y for op in ops if _makes_tensors(op) for y in op.output]
        names = dict.fromkeys([*self.short(filled), *sorted(params.intersection(self.short(made)))])
        if self.is_shared:  # The others have only their running statistics to keep alike.
            made.intersection_update(map(str, self.model.GetComputedParams("")))
        return [g if made.issuperset(g[1:]) else g[:1] for g in map(self.group, names)]

    def state(self) -> list[Group]:
        """All that training goes on from."""
        own = set(self.model.GetAllParams(""))
        groups = [[x for x in self.group(name) if x in own] for name in self.parameters()]
        ops = self.model.net.Proto().op
        counters = [op.output[0] for op in ops if op.type in ("Iter", "AtomicIter")]
        groups += [[BlobReference(x)] for x in counters if x.split("/")[0] not in self.scopes]
        return list({group[0]: group for group in [*groups, *self.initialized()]}.values())

    # Building

    def build(self, add_input: Any, add_forward: Any, net_type: str, workers: int) -> list[Any]:
        """Add the forward passes, and give the losses of each."""

        def add(model: Any) -> list[Any]:
            add_input(model)
            return list(add_forward(model, 1.0 / self.count) or ())

        proto = self.model.net.Proto()
        proto.type, proto.num_workers = net_type, workers * len(self.devices)
        losses = self.each(add)
        self.model._losses_by_gpu = dict(zip(self.devices, losses, strict=True))
        self.model.Validate()
        own = set(self.model.GetAllParams(""))
        for name in [str(x).partition("/")[2] for x in own if str(x).split("/")[0] in self.scopes]:
            if not own.issuperset(self.group(name)):
                raise BadValue(f"only some of the devices have the parameter {name}")
        return losses

    def add_gradients(self, losses: Sequence[Sequence[Any]]) -> list[Any]:
        """Gives the blobs of ones that they start from."""
        seeds = {}
        for option, own in zip(self.options, losses, strict=True):
            for loss in own:
                if not isinstance(loss, BlobReference):
                    raise BadValue(f"a loss is {loss!r}, but must be what an operator gave")
                fill = self.model.net.ConstantFill
                seeds[loss] = fill(loss, loss + "_grad", value=1.0, device_option=option)
        self.model.AddGradientOperators(seeds)
        return list(seeds.values())

    def share_parameters(self) -> None:
        """Have all read the first one's. Gradients stay apart, in `grad_map`."""
        model, self.is_shared = self.model, True
        groups = map(self.group, self.short(model.params))
        names = {str(other): first for first, *rest in groups for other in rest}
        init, proto = model.param_init_net.Proto(), model.net.Proto()
        for place in reversed(range(len(init.op))):
            if init.op[place].output and names.keys() >= set(init.op[place].output):
                del init.op[place]
        for op in [*init.op, *proto.op]:
            rename_blobs(op, names)
        proto.external_input[:] = [name for name in proto.external_input if name not in names]
        for blobs in model.params, model.weights, model.biases:
            blobs[:] = [blob for blob in blobs if blob not in names]
        for name in names:
            model.param_to_grad.pop(name, None)

    # Exchanges

    def spread(self, net: Any, group: Group) -> None:
        """Copy the first to the others."""
        for blob, option in zip(group[1:], self.options[1:], strict=False):
            net.Copy(group[0], blob, device_option=option)

    def across(self, net: Any, kind: str, blob: Any, **arguments: Any) -> None:
        """An MPI operator in place, if there are several ranks."""
        if self.world is not None:
            is_own = str(blob).split("/")[0] in self.scopes
            device = self.options[0] if is_own else None
            getattr(net, kind)([self.world, blob], blob, device_option=device, **arguments)

    def broadcast(self, net: Any, groups: Iterable[Group]) -> None:
        """From the first replica of the first rank."""
        for group in groups:
            self.across(net, "MPIBroadcast", group[0], root=0)
            self.spread(net, group)

    def add_up(self, net: Any, group: Group) -> None:
        """The first becomes the sum over all devices and ranks."""
        if group[1:]:
            net.Sum(group, group[0], device_option=self.options[0])
        self.across(net, "MPIAllreduce", group[0])

    def reduce_gradients(self) -> None:
        """Give each replica the gradient of all the losses together."""
        model, dense = self.model, dict[Any, list[Any]]()
        for name in reversed(self.short(model.params)):
            params = self.group(name)
            grads = [model.grad_map.get(param) for param in params]
            if len(set(map(type, grads))) > 1:
                raise BadValue(f"the gradients of {name} differ in kind among the devices")
            if isinstance(grads[0], GradientSlice):
                self._join(params[: 1 if self.is_shared else None], grads)
            elif grads[0] is not None:
                dense[grads[0]] = grads
        # Last and once each, as one blob may be the gradient of several, or a sparse one's values.
        for grads in dense.values():
            self.add_up(model.net, grads)
            self.spread(model.net, () if self.is_shared else grads)

    def _join(self, params: Group, grads: Sequence[GradientSlice]) -> None:
        """All rows of a sparse gradient, in new blobs, as its indices are the model's input."""
        if self.count == 1:
            return
        net, wholes = self.model.net, []
        for part, blobs in zip(GradientSlice._fields, zip(*grads, strict=True), strict=True):
            wholes.append(group := [param + f"_grad_all_{part}" for param in params])
            names = [group[0], group[0] + "_sizes"]
            net.Concat(blobs, names, axis=0, device_option=self.options[0])
            self.across(net, "MPIAllgather", group[0], ragged=True)
            self.spread(net, group)
        for param, *whole in zip(params, *wholes, strict=True):
            self.model.param_to_grad[param] = self.model.grad_map[param] = GradientSlice(*whole)
            self.model.get_param_info(param).grad = GradientSlice(*whole)


def _makes_tensors(op: Any) -> bool:
    """As one that makes a reader, a mutex or a queue does not."""
    return op.type in schemas() and schemas()[op.type].runner is None


def replicas_of(model: Any) -> Replicas:
    require("_replicas" in vars(model), "the model must first be parallelized")
    replicas: Replicas = model._replicas
    return replicas
