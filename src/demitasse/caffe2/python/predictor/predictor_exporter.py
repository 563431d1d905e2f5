"""`caffe2.python.predictor.predictor_exporter`: a trained model as one database.

That holds the parameters, and a `MetaNetDef` with three nets: one loads the parameters, one makes
the inputs and outputs, and one predicts.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from demitasse.caffe2.building.net import Net
from demitasse.caffe2.building.references import BlobReference, CreateOperator, require
from demitasse.caffe2.building.scopes import CurrentDeviceScope
from demitasse.caffe2.proto import caffe2_pb2, metanet_pb2
from demitasse.caffe2.python import workspace
from demitasse.caffe2.python.predictor import predictor_py_utils as utils
from demitasse.caffe2.python.predictor_constants import predictor_constants as constants
from demitasse.caffe2.runtime import subnets
from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.workspaces import Workspace
from demitasse.errors import BadType

_META, _READER = BlobReference(constants.META_NET_DEF), BlobReference(constants.PREDICTOR_DBREADER)


class _Fields(NamedTuple):
    predict_net: Any
    parameters: list[str]
    inputs: list[str]
    outputs: list[str]
    shapes: dict[str, Any]
    name: str = ""
    extra_init_net: Any = None
    global_init_net: Any = None
    net_type: str | None = None
    num_workers: int | None = None
    trainer_prefix: str | None = None


def _key(kind: str, is_for_training: bool = False) -> Callable[[Any], str]:
    def key(meta: Any) -> str:
        prefix = f"{meta.trainer_prefix}_" if is_for_training and meta.trainer_prefix else ""
        return prefix + utils.get_comp_name(kind, meta.name)

    return key


class PredictorExportMeta(_Fields):
    """What to export. A `name` ends each key, so that one `MetaNetDef` can hold several models.

    `global_init_net` runs after the parameters are loaded, and `extra_init_net` after the inputs
    and outputs are made.
    """

    def __new__(
        cls,
        predict_net: Any,
        parameters: Iterable[Any],
        inputs: Iterable[Any],
        outputs: Iterable[Any],
        shapes: Mapping[Any, Any] | None = None,
        *more: Any,
        **keywords: Any,
    ) -> PredictorExportMeta:
        proto = predict_net.Proto() if hasattr(predict_net, "Proto") else predict_net
        if not isinstance(proto, caffe2_pb2.NetDef | caffe2_pb2.PlanDef):
            raise BadType(f"predict_net is a {type(proto).__name__}, but must be a net")
        learnt = list(dict.fromkeys(map(str, parameters)))
        read, written = list(map(str, inputs)), list(map(str, outputs))
        twice = [name for name, count in Counter(read).items() if count > 1]
        require(not twice, f"these inputs are listed twice: {twice}")
        both = sorted(set(learnt).intersection(read + written))
        require(not both, f"these parameters are also inputs or outputs: {both}")
        sizes = {str(name): shape for name, shape in (shapes or {}).items()}
        return super().__new__(cls, proto, learnt, read, written, sizes, *more, **keywords)

    inputs_name = _key(constants.INPUTS_BLOB_TYPE)
    outputs_name = _key(constants.OUTPUTS_BLOB_TYPE)
    parameters_name = _key(constants.PARAMETERS_BLOB_TYPE)
    global_init_name = _key(constants.GLOBAL_INIT_NET_TYPE)
    predict_init_name = _key(constants.PREDICT_INIT_NET_TYPE)
    predict_net_name = _key(constants.PREDICT_NET_TYPE)
    train_init_plan_name = _key(constants.TRAIN_INIT_PLAN_TYPE, True)
    train_plan_name = _key(constants.TRAIN_PLAN_TYPE, True)


def get_predictor_exporter_helper(submodelNetName: str) -> PredictorExportMeta:
    """An empty one, to ask for the keys of the model with this name."""
    return PredictorExportMeta(caffe2_pb2.NetDef(), [], [], [], name=submodelNetName)


def _loading_net(meta: PredictorExportMeta) -> Any:
    net = Net("global-init")
    net.Load([_READER], list(map(BlobReference, meta.parameters)))
    net.Proto().external_output.extend(meta.parameters)
    if meta.global_init_net is not None:
        net.AppendNet(meta.global_init_net)
    return net.Proto()


def get_meta_net_def(predictor_export_meta: Any, ws: Any = None, db_type: Any = None) -> Any:
    meta, whole = predictor_export_meta, metanet_pb2.MetaNetDef()
    making = utils.create_predict_init_net(ws or Workspace.current, meta)
    utils.AddNet(whole, meta.predict_init_name(), making)
    utils.AddNet(whole, meta.global_init_name(), _loading_net(meta))
    utils.AddNet(whole, meta.predict_net_name(), utils.create_predict_net(meta))
    for entry in whole.nets[:2]:
        utils.AddModelIdArg(whole, entry.value)
    utils.AddBlobs(whole, meta.parameters_name(), meta.parameters)
    utils.AddBlobs(whole, meta.inputs_name(), meta.inputs)
    utils.AddBlobs(whole, meta.outputs_name(), meta.outputs)
    return whole


def set_model_info(meta_net_def: Any, project_str: str, model_class_str: str, version: Any) -> None:
    info = meta_net_def.modelInfo
    info.project, info.modelClass, info.version = project_str, model_class_str, str(version)


def _run(kind: str, inputs: Any, outputs: Any, **arguments: Any) -> None:
    on_the_cpu = caffe2_pb2.DeviceOption()
    op = CreateOperator(kind, inputs, outputs, device_option=on_the_cpu, **arguments)
    workspace.RunOperatorOnce(op)


def save_to_db(
    db_type: str, db_destination: Any, predictor_export_meta: Any, use_ideep: bool = False
) -> None:
    """With the values that the parameters have in the current workspace."""
    workspace.FeedBlob(_META, get_meta_net_def(predictor_export_meta).SerializeToString())
    blobs = [_META, *map(BlobReference, predictor_export_meta.parameters)]
    _run("Save", blobs, [], db=os.fspath(db_destination), db_type=db_type, absolute_path=True)


def load_from_db(filename: Any, db_type: str, device_option: Any = None) -> Any:
    """The `MetaNetDef`, with its nets on this device or that of the scope. None is run yet."""
    _run("CreateDB", [], [_READER], db=os.fspath(filename), db_type=db_type)
    _run("Load", [_READER], [_META])
    try:
        whole = metanet_pb2.MetaNetDef.FromString(workspace.FetchBlob(_META))
    except (DecodeError, TypeError, ValueError):
        raise NetError(f"the record {str(_META)!r} of {filename} is damaged") from None
    device = CurrentDeviceScope() if device_option is None else device_option
    for entry in whole.nets if device is not None else ():
        for op in (each for outer in entry.value.op for each in subnets.within(outer)):
            op.device_option.CopyFrom(device)
    return whole


def prepare_prediction_net(filename: Any, db_type: str, device_option: Any = None) -> Net:
    """Load a model into the current workspace, and give its net, which has been created."""
    nets = utils.to_first_match_dict(load_from_db(filename, db_type, device_option).nets)
    keys = constants.GLOBAL_INIT_NET_TYPE, constants.PREDICT_INIT_NET_TYPE
    for key in *keys, constants.PREDICT_NET_TYPE:
        require(key in nets, f"the record {str(_META)!r} of {filename} has no {key}: {[*nets]}")
    for key in keys:
        workspace.RunNetOnce(nets[key])
    workspace.CreateNet(net := Net(nets[constants.PREDICT_NET_TYPE]))
    return net
