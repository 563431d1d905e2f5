"""`caffe2.python.predictor.predictor_py_utils`: the parts of a `MetaNetDef`, by key."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import BlobReference, require
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.python.predictor_constants import predictor_constants


def create_predict_net(predictor_export_meta: Any) -> Any:
    """The exported operators, with the inputs and then the parameters as external inputs."""
    meta, given = predictor_export_meta, predictor_export_meta.predict_net
    proto = caffe2_pb2.NetDef(
        name=given.name or "predict",
        op=given.op,
        arg=given.arg,
        partition_info=given.partition_info,
        type=meta.net_type,
        num_workers=meta.num_workers,
        external_input=[*meta.inputs, *meta.parameters],
        external_output=meta.outputs,
    )
    return Net(proto, inplace=True).Proto()


def create_predict_init_net(ws: Any, predictor_export_meta: Any) -> Any:
    """It fills the inputs and outputs with zeros, of their `shapes` or else of those in `ws`."""
    meta, net = predictor_export_meta, Net("predict-init")
    for name in (names := list(dict.fromkeys([*meta.inputs, *meta.outputs]))):
        if (shape := meta.shapes.get(name)) is None:
            known = ws.has_blob(name) and ws.blob(name).is_tensor()
            require(known, f"{name!r} is no tensor of the workspace, so give its shape in shapes")
            shape = ws.blob(name).value.shape
        net.ConstantFill([], BlobReference(name), shape=list(shape), value=0.0)
    net.Proto().external_input.extend(names)
    if meta.extra_init_net is not None:
        net.AppendNet(meta.extra_init_net)
    return net.Proto()


def get_comp_name(string: str, name: str) -> str:
    return f"{string}_{name}" if name else string


def to_first_match_dict(kv_list: Iterable[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in kv_list:
        found.setdefault(entry.key, entry.value)
    return found


def GetNet(meta_net_def: Any, key: str) -> Any:
    """The `NetDef`, or None."""
    return to_first_match_dict(meta_net_def.nets).get(key)


def GetPlan(meta_net_def: Any, key: str) -> Any:
    return to_first_match_dict(meta_net_def.plans).get(key)


GetNetOriginal, GetPlanOriginal = GetNet, GetPlan


def GetBlobs(meta_net_def: Any, key: str) -> Any:
    return to_first_match_dict(meta_net_def.blobs).get(key, [])


def GetBlobsByTypePrefix(meta_net_def: Any, blob_type_prefix: str) -> list[str]:
    lists = [each.value for each in meta_net_def.blobs if each.key.startswith(blob_type_prefix)]
    return list(dict.fromkeys(name for names in lists for name in names))


def GetApplicationSpecificInfoDict(meta_net_def: Any) -> dict[str, str]:
    return to_first_match_dict(meta_net_def.applicationSpecificInfo)


def GetApplicationSpecificInfo(meta_net_def: Any, key: str) -> str | None:
    return GetApplicationSpecificInfoDict(meta_net_def).get(key)


def AddBlobs(meta_net_def: Any, blob_name: str, blob_def: Iterable[Any]) -> None:
    names = to_first_match_dict(meta_net_def.blobs).get(blob_name)
    if names is None:
        names = meta_net_def.blobs.add(key=blob_name).value
    names.extend(map(str, blob_def))


def ReplaceBlobs(meta_net_def: Any, blob_name: str, blob_def: Iterable[Any]) -> None:
    lists = to_first_match_dict(meta_net_def.blobs)
    require(blob_name in lists, f"there are no blobs under the key {blob_name!r}")
    lists[blob_name][:] = list(map(str, blob_def))


def AddNet(meta_net_def: Any, net_name: str, net_def: Any) -> None:
    meta_net_def.nets.add(key=net_name, value=net_def)


def AddPlan(meta_net_def: Any, plan_name: str, plan_def: Any) -> None:
    meta_net_def.plans.add(key=plan_name, value=plan_def)


def GetBlobsOrder(meta_net_def: Any) -> Any:
    return meta_net_def.blobsOrder


def SetBlobsOrder(meta_net_def: Any, blobs_order: Iterable[Any]) -> None:
    meta_net_def.blobsOrder.extend(map(str, blobs_order))


def SetPreLoadBlobs(meta_net_def: Any, pre_load_blobs: Iterable[Any]) -> None:
    meta_net_def.preLoadBlobs.extend(map(str, pre_load_blobs))


def SetRequestOnlyEmbeddings(meta_net_def: Any, request_only_embeddings: Iterable[Any]) -> None:
    meta_net_def.requestOnlyEmbeddings.extend(map(str, request_only_embeddings))


def GetArgumentByName(net_def: Any, arg_name: str) -> Any:
    return next((each for each in net_def.arg if each.name == arg_name), None)


def AddModelIdArg(meta_net_def: Any, net_def: Any) -> None:
    """Give a net the `model_id` of the predict net, if that has one."""
    predict_net = GetNet(meta_net_def, predictor_constants.PREDICT_NET_TYPE)
    given = None if predict_net is None else GetArgumentByName(predict_net, "model_id")
    if given is not None:
        (GetArgumentByName(net_def, "model_id") or net_def.arg.add()).CopyFrom(given)
