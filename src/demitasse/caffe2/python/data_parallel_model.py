"""`caffe2.python.data_parallel_model`: a copy of a model on each device, for a part of the batch.

Arguments that only tune Caffe2's transports, such as `use_nccl` and the timeouts, are ignored.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import BlobReference, listed, require
from demitasse.caffe2.building.scopes import CurrentDeviceScope
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python import _block_momentum, memonger, model_helper, workspace
from demitasse.caffe2.python._combined_norms import combined_backward, combined_forward
from demitasse.caffe2.python._replicas import Replicas, replicas_of
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.workspaces import message_from
from demitasse.errors import BadValue

__all__ = [
    "AddBlobSync", "AddDistributedBlobSync", "ConvertNetForDevice", "CreateNet",
    "ExtractPredictorNet", "FinalizeAfterCheckpoint", "GetCheckpointParams",
    "GetLearningRateBlobNames", "OptimizeGradientMemory", "Parallelize", "Parallelize_BMUF",
    "Parallelize_CPU", "Parallelize_CPU_BMUF", "Parallelize_GPU", "Parallelize_GPU_BMUF",
    "Parallelize_iDeep", "RunInitNet", "RunNet", "RunWarmup", "Synchronize", "stripBlobName",
]  # fmt: skip

Builder = Callable[..., Any]

# Building


def Parallelize(
    model_helper_obj: Any,
    input_builder_fun: Builder,
    forward_pass_builder_fun: Builder,
    param_update_builder_fun: Builder | None = None,
    optimizer_builder_fun: Builder | None = None,
    post_sync_builder_fun: Builder | None = None,
    pre_grad_net_transformer_fun: Builder | None = None,
    net_transformer_fun: Builder | None = None,
    devices: Iterable[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    net_type: str = "dag",
    broadcast_computed_params: bool = True,
    optimize_gradient_memory: bool = False,
    dynamic_memory_management: bool = False,
    blobs_to_keep: Iterable[Any] | None = None,
    use_nccl: bool = False,
    max_concurrent_distributed_ops: int = 16,
    cpu_device: bool = False,
    ideep: bool = False,
    num_threads_per_device: int = 4,
    shared_model: bool = False,
    combine_spatial_bn: bool = False,
    barrier_net_timeout_sec: float = 300,
) -> None:
    """Build a replica for each device, under `gpu_0/` or `cpu_0/` and so on, and sum the gradients.

    Args:
        model_helper_obj: The model. Parameters that it has already are not replicated.
        input_builder_fun: Given the model, adds a replica's input.
        forward_pass_builder_fun: Given the model and a factor for its losses, gives those.
        param_update_builder_fun: Given the model, adds a replica's updates.
        optimizer_builder_fun: Adds the updates of all at once. With neither, nothing is trained.
        post_sync_builder_fun: Adds to a replica's init net, after the first values are made alike.
        pre_grad_net_transformer_fun: Given the model, after the forward passes.
        net_transformer_fun: Given the model, the number of devices, their prefix and their type,
            after the backward passes.
        devices: By default all GPUs, or one for each thread.
        rendezvous: In an MPI job, its size and this rank as `num_shards` and `shard_id`.
        broadcast_computed_params: Whether a rank's replicas all take the first's statistics.
        optimize_gradient_memory: Whether to call `OptimizeGradientMemory`.
        dynamic_memory_management: Whether to free each blob after its use, but for the losses,
            the parameters' gradients and `blobs_to_keep`.
        shared_model: Whether all of a rank's replicas use the first one's parameters.
        combine_spatial_bn: Whether to normalize by all of a rank's batches, which are of one size.
    """
    if param_update_builder_fun and optimizer_builder_fun:
        raise BadValue("give param_update_builder_fun or optimizer_builder_fun, but not both")
    model, trains = model_helper_obj, bool(param_update_builder_fun or optimizer_builder_fun)
    replicas = Replicas(model, devices, cpu_device or ideep, rendezvous)
    losses = replicas.build(
        input_builder_fun, forward_pass_builder_fun, net_type, num_threads_per_device
    )
    if pre_grad_net_transformer_fun:
        pre_grad_net_transformer_fun(model)
    seeds = replicas.add_gradients(losses) if trains else []
    if combine_spatial_bn and replicas.devices[1:]:
        _combine_norms(model.net.Proto(), replicas.scopes, seeds)
    if net_transformer_fun:
        net_transformer_fun(model, len(replicas.devices), model._device_prefix, model._device_type)
    if shared_model:
        replicas.share_parameters()
    if not trains:
        params = set(model.GetAllParams(""))
        groups = [group for group in replicas.initialized() if group[0] in params]
        replicas.broadcast(model.param_init_net, groups)
        return
    for name in replicas.short(model.GetComputedParams("")) if broadcast_computed_params else ():
        replicas.spread(model.net, replicas.group(name))
    replicas.reduce_gradients()
    if param_update_builder_fun:
        replicas.each(param_update_builder_fun)
    elif optimizer_builder_fun:
        model._optimizer = optimizer_builder_fun(model)
    replicas.broadcast(model.param_init_net, replicas.initialized())
    if post_sync_builder_fun:
        replicas.each(post_sync_builder_fun)
    if optimize_gradient_memory:
        OptimizeGradientMemory(model, {}, blobs_to_keep or (), False)
    if dynamic_memory_management:
        kept = _kept(replicas, blobs_to_keep or ())
        model.net.Proto().CopyFrom(memonger.release_blobs_when_used(model.net, kept))


Parallelize_GPU = partial(Parallelize, cpu_device=False)
Parallelize_CPU = Parallelize_iDeep = partial(Parallelize, cpu_device=True)


def _combine_norms(proto: Any, scopes: Sequence[str], seeds: Sequence[Any]) -> None:
    """The backward pass starts after the last of `seeds` is made."""
    ops = message_from(caffe2_pb2.NetDef, proto).op
    ends = (n + 1 for n, op in enumerate(ops) if seeds and str(seeds[-1]) in op.output)
    end = next(ends, len(ops))
    combined = combined_forward(ops[:end], scopes) + combined_backward(ops[end:], scopes)
    del proto.op[:]
    proto.op.extend(combined)


def Parallelize_BMUF(
    model_helper_obj: Any,
    input_builder_fun: Builder,
    forward_pass_builder_fun: Builder,
    param_update_builder_fun: Builder,
    block_learning_rate: float = 1.0,
    block_momentum: float | None = None,
    devices: Iterable[int] | None = None,
    rendezvous: Mapping[str, Any] | None = None,
    net_type: str = "dag",
    master_device: int | None = None,
    use_nccl: bool = False,
    nesterov: bool = False,
    optimize_gradient_memory: bool = False,
    reset_momentum_sgd: bool = False,
    warmup_iterations: int | None = None,
    max_concurrent_distributed_ops: int = 4,
    add_blobs_to_sync: Iterable[Any] | None = None,
    num_threads_per_device: int = 4,
    cpu_device: bool = False,
    barrier_net_timeout_sec: float = 300,
) -> None:
    """As `Parallelize`, but the replicas train apart for all the iterations of one `RunNet`.

    Then they move by their mean change, with `block_momentum`: by default 1 - 1/replicas.
    """
    model = model_helper_obj
    replicas = Replicas(model, devices, cpu_device, rendezvous)
    if master_device not in (None, replicas.devices[0]):
        raise BadValue(f"master_device is {master_device}, but must be the first of devices")
    losses = replicas.build(
        input_builder_fun, forward_pass_builder_fun, net_type, num_threads_per_device
    )
    replicas.add_gradients(losses)
    replicas.each(param_update_builder_fun)
    replicas.broadcast(model.param_init_net, replicas.initialized())
    momentum = 1 - 1 / replicas.count if block_momentum is None else block_momentum
    init, net = _block_momentum.filtering_nets(
        replicas, float(block_learning_rate), float(momentum), nesterov
    )
    model._global_model_init_net, model._global_model_param_updates_net = init, net
    replicas.init_nets.append(init)
    replicas.closing_nets.append(net)
    AddBlobSync(model, add_blobs_to_sync or (), net)
    if reset_momentum_sgd:
        _block_momentum.forget_momenta(model, net)
    if warmup_iterations is not None:
        replicas.warmup = warmup_iterations, _block_momentum.restarting_net(replicas)
    if optimize_gradient_memory:
        OptimizeGradientMemory(model, {}, (), False)


Parallelize_GPU_BMUF = partial(Parallelize_BMUF, cpu_device=False)
Parallelize_CPU_BMUF = partial(Parallelize_BMUF, cpu_device=True)


def AddBlobSync(model: Any, blobs: Iterable[Any], net: Any = None) -> None:
    """At each run, give all replicas the first one's value of these, named without the scope."""
    replicas = replicas_of(model)
    replicas.broadcast(net or model.net, map(replicas.group, listed(blobs)))


def AddDistributedBlobSync(model: Any, blobs: Iterable[Any]) -> None:
    """At each run, sum these blobs over the ranks."""
    for blob in listed(blobs):
        replicas_of(model).across(model.net, "MPIAllreduce", BlobReference(blob))


def ConvertNetForDevice(net: Net, device: Any = None) -> Net:
    """A copy that is on a device, by default the current one, with its blobs in that scope."""
    device = CurrentDeviceScope() if device is None else device
    require(device is not None, "ConvertNetForDevice needs a device, or a device scope")
    scope = f"{'cpu' if device.device_type == caffe2_pb2.CPU else 'gpu'}_{device.device_id}"
    copy = net.Clone(net.Name(), {name: f"{scope}/{name}" for name in net.UsedBlobNames()})
    for op in (each for outer in copy.Proto().op for each in subnets.within(outer)):
        op.device_option.CopyFrom(device)
    return copy


def stripBlobName(param: Any) -> str:
    """The name without its first scope."""
    if isinstance(param, tuple):
        return ":".join(map(stripBlobName, param))
    return str(param).split("/", 1)[-1]


# Memory


def _kept(replicas: Replicas, blobs: Iterable[Any]) -> list[Any]:
    """Some blobs, named with or without their scopes, and those that a program is sure to want."""
    model, blobs = replicas.model, listed(blobs)
    losses = [loss for own in model._losses_by_gpu.values() for loss in own]
    scoped = [each for blob in blobs for each in replicas.group(blob)]
    rates = GetLearningRateBlobNames(model)
    return [*blobs, *scoped, *losses, *model.param_to_grad.values(), *rates]


def OptimizeGradientMemory(
    model: Any, input_shapes: Any, excluded_blobs: Iterable[Any], recycle_activations: bool
) -> None:
    """`memonger.share_grad_blobs` for each replica."""
    kept = _kept(replicas := replicas_of(model), excluded_blobs)
    for scope in replicas.scopes:
        shared = memonger.share_grad_blobs(model.net, (), (), scope, kept, recycle_activations)
        model.net.Proto().CopyFrom(shared)


# Running


def CreateNet(model: Any, overwrite: bool = False) -> None:
    for net in model.net, *replicas_of(model).closing_nets:
        workspace.CreateNet(net, overwrite)


def RunInitNet(model: Any) -> None:
    """Also creates the nets for `RunNet`."""
    for net in replicas_of(model).init_nets:
        workspace.RunNetOnce(net)
    CreateNet(model)


def RunNet(model: Any, num_iterations: int) -> None:
    closing = replicas_of(model).closing_nets
    workspace.RunNet(model.net, num_iterations)
    for net in closing:
        workspace.RunNet(net)


def RunWarmup(model: Any) -> None:
    """Train apart for `warmup_iterations`, and then go on from the first replica."""
    if (warmup := replicas_of(model).warmup) is None:
        raise BadValue("the model was not given warmup_iterations")
    workspace.RunNet(model.net, warmup[0])
    workspace.RunNetOnce(warmup[1])


def Synchronize(model: Any, timeout_sec: float = 300) -> None:
    """Wait for the other ranks."""
    if (replicas := replicas_of(model)).world is not None:
        net = Net("barrier")
        replicas.across(net, "MPIAllreduce", net.ConstantFill([], replicas.world + "_barrier"))
        workspace.RunNetOnce(net)


# Checkpoints


def GetCheckpointParams(model: Any) -> set[BlobReference]:
    """The first replica's parameters, statistics and optimizer's state, and the iteration."""
    return {group[0] for group in replicas_of(model).state()}


def FinalizeAfterCheckpoint(
    model: Any, blobs: Iterable[Any] | None = None, cpu_mode: bool = False
) -> None:
    """Give all replicas what the first one, on rank 0, has loaded: some blobs, or its state."""
    groups = (replicas := replicas_of(model)).state()
    if blobs is not None:
        known = {str(group[0]): group for group in groups}
        names = sorted(map(str, listed(blobs)))  # A set's order would differ among the ranks.
        own = {x: replicas.group(x.partition("/")[2]) for x in names}
        groups = [known.get(x) or (own[x] if x in own[x] else [BlobReference(x)]) for x in names]
    replicas.broadcast(net := Net("checkpoint_sync_net"), groups)
    workspace.RunNetOnce(net)
    if replicas.closing_nets:
        workspace.RunNetOnce(_block_momentum.restarting_net(replicas))


def GetLearningRateBlobNames(model: Any) -> list[str]:
    return [op.output[0] for op in model.net.Proto().op if op.type == "LearningRate"]


def ExtractPredictorNet(
    model: Any, inputs: Iterable[Any], outputs: Iterable[Any], device: Any
) -> tuple[Net, list[str]]:
    """The first replica's forward net and its parameters. Inputs and outputs have no scope."""
    scope = replicas_of(model).scopes[0]
    given, made = ({f"{scope}/{x}": str(x) for x in listed(each)} for each in (inputs, outputs))
    return model_helper.ExtractPredictorNet(model.net.Proto(), given, made, device, given | made)
