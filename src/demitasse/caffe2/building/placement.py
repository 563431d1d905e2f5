"""On which devices an operator wants its blobs, and the copies that bring them there.

This runtime takes inputs from any device. The copies are for nets that are to run in Caffe2 too,
and spare a transfer where several operators read one blob.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import require
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime import devices
from demitasse.caffe2.runtime.schema import schemas
from demitasse.caffe2.runtime.workspaces import message_from


def device_option_equal(
    opt1: Any, opt2: Any, ignore_node_name: bool = True, ignore_random_seed: bool = True
) -> bool:
    def facts(device: Any) -> tuple[Any, ...]:
        return (
            device.device_type,
            device.device_type and device.device_id,
            ignore_node_name or device.node_name,
            ignore_random_seed or device.random_seed,
        )

    return bool(facts(opt1) == facts(opt2) if opt1 and opt2 else opt1 == opt2)


def InferOpBlobDevices(op: Any) -> tuple[list[Any], list[Any]]:
    """The device of each input and of each output."""
    read, written = list[int](), list[int]()
    if op.device_option.device_type and (schema := schemas().get(op.type)):
        schema.check_arity(op)
        read = devices.kept_on_the_cpu(schema.inputs, len(op.input))
        read += [0] * (op.type in ("CopyCPUToGPU", "CopyFromCPUInput"))
        written = devices.kept_on_the_cpu(schema.outputs, len(op.output))

    def options(count: int, on_the_cpu: list[int]) -> list[Any]:
        cpu, own = caffe2_pb2.DeviceOption(), op.device_option
        return [message_from(type(cpu), cpu if n in on_the_cpu else own) for n in range(count)]

    return options(len(op.input), read), options(len(op.output), written)


def InferOpBlobDevicesAsDict(op: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    read, written = InferOpBlobDevices(op)
    return dict(zip(op.input, read, strict=True)), dict(zip(op.output, written, strict=True))


def InferBlobDevices(net: Net) -> dict[str, Any]:
    """The device of the last operator to write each blob."""
    ops = net.Proto().op
    return {name: device for op in ops for name, device in InferOpBlobDevicesAsDict(op)[1].items()}


def _copy(name: str, source: Any, target: Any) -> Any:
    kind = "Copy" if source.device_type else "CopyCPUToGPU"
    kind, end = (kind, f"gpu_{target.device_id}") if target.device_type else ("CopyGPUToCPU", "cpu")
    option = target if target.device_type else source
    return caffe2_pb2.OperatorDef(
        type=kind, input=[name], output=[f"{name}_{end}"], device_option=option
    )


def InjectCrossDeviceCopies(
    net: Net,
    blob_to_device: dict[str, Any] | None = None,
    blob_remap: dict[Any, str] | None = None,
    placeHolderOps: Iterable[str] | None = None,
) -> tuple[Net, dict[str, Any]]:
    """A net with those copies, and where each blob then is.

    A blob that `blob_to_device` lacks is on the net's device. `blob_remap` collects the copies, so
    that later nets can use them. An operator that is not known wants its blobs on its own device.
    """
    places = {} if blob_to_device is None else blob_to_device
    copies = {} if blob_remap is None else blob_remap
    new, old = net.Clone(f"{net.Name()}_cross_device", op_id_mask=[]), net.Proto()
    for given in old.op:
        op = message_from(caffe2_pb2.OperatorDef, given)
        if old.HasField("device_option") and not op.HasField("device_option"):
            op.device_option.CopyFrom(old.device_option)
        wanted, made = InferOpBlobDevices(op)
        for number, (name, device) in enumerate(zip(given.input, wanted, strict=True)):
            if device_option_equal(place := places.setdefault(name, old.device_option), device):
                continue
            copy = _copy(name, place, device)
            op.input[number] = there = copy.output[0]
            if (name, there) not in copies:
                copies[name, there], places[there] = there, device
                new.extend_ops([copy])
            elif not new.BlobIsDefined(there):
                new.AddExternalInput(there)
        moved = dict(zip(given.input, op.input, strict=True))
        for number, (name, device) in enumerate(zip(given.output, made, strict=True)):
            stale = [key for key in copies if key[0] == name and key[1] != moved.get(name)]
            for key in stale:
                del copies[key]
            op.output[number] = own = moved.get(name, name)
            is_kept = device_option_equal(places.setdefault(own, device), device)
            require(is_kept, f"{op.type} writes {name!r}, which is on another device")
        new.extend_ops([op])
        # An update in place of a copy must reach the blob too.
        for name in [x for x in given.output if moved.get(x, x) != x]:
            (back := _copy(moved[name], places[moved[name]], places[name])).output[0] = name
            new.extend_ops([back])
    return new, places


def InjectDeviceCopiesAmongNets(
    nets: Iterable[Net], blob_to_device_init: dict[str, Any] | None = None
) -> tuple[list[Net], dict[str, Any]]:
    """For nets in the order in which they run."""
    places, copies = dict(blob_to_device_init or {}), dict[Any, str]()
    return [InjectCrossDeviceCopies(net, places, copies)[0] for net in nets], places


def InjectDeviceCopiesAmongNetsWithoutB2D(
    nets: Iterable[Net], blob_to_device_init: dict[str, Any] | None = None
) -> list[Net]:
    return InjectDeviceCopiesAmongNets(nets, blob_to_device_init)[0]
