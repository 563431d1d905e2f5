"""Blockwise model-update filtering: replicas train apart, and then move by their mean change."""

from __future__ import annotations

from typing import Any

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import BlobReference
from demitasse.caffe2.building.scopes import DeviceScope
from demitasse.caffe2.python._replicas import Replicas


def filtering_nets(
    replicas: Replicas, rate: float, momentum: float, is_nesterov: bool
) -> tuple[Net, Net]:
    """The net that makes the state, and the one that ends a block.

    A parameter's value at the start of a block is in `_g`, its velocity in `_v`, and the velocity
    before that in `_prev`.
    """
    init, net = Net("global_model_init"), Net("global_model")
    for group in map(replicas.group, replicas.short(replicas.model.params)):
        replicas.add_up(net, group)
        with DeviceScope(replicas.options[0]):
            w = group[0]
            velocity, start = init.ConstantFill(w, w + "_v", value=0.0), init.Copy(w, w + "_g")
            change = net.Sub([net.Scale(w, w, scale=1.0 / replicas.count), start], w)
            terms = [
                net.Scale(velocity, velocity, scale=momentum),
                net.Scale(change, w, scale=rate),
            ]
            net.Add([start, net.Add(terms, velocity)], start)
            if is_nesterov:
                before = init.ConstantFill(w, w + "_prev", value=0.0)
                gain = net.Scale(net.Sub([velocity, before], before), before, scale=momentum)
                net.Sub([start, gain], start)
                net.Copy(velocity, before)
            net.Copy(start, w)
        replicas.spread(net, group)
    return init, net


def restarting_net(replicas: Replicas) -> Net:
    """It starts a block from the first replica's parameters."""
    net = Net("warmup_broadcast")
    groups = list(map(replicas.group, replicas.short(replicas.model.params)))
    replicas.broadcast(net, groups)
    for first, *_ in groups:
        net.Copy(first, first + "_g", device_option=replicas.options[0])
    return net


def forget_momenta(model: Any, net: Net) -> None:
    for op in model.net.Proto().op:
        if op.type.endswith("MomentumSGDUpdate"):
            moment = BlobReference(op.input[1])
            net.ConstantFill(moment, moment, value=0.0, device_option=op.device_option)
