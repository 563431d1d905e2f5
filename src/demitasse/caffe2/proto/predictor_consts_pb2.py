"""The names within an exported predictor, as the defaults of a message."""

from demitasse.caffe2.proto._schema import message_class, more_messages

_NAMES = """
    META_NET_DEF PREDICTOR_DBREADER PARAMETERS_BLOB_TYPE INPUTS_BLOB_TYPE OUTPUTS_BLOB_TYPE
    GLOBAL_INIT_NET_TYPE PREDICT_INIT_NET_TYPE PREDICT_NET_TYPE SINGLE_PREDICTOR MULTI_PREDICTOR
    TRAIN_INIT_PLAN_TYPE TRAIN_PLAN_TYPE SHAPE_INFO_BLOB DEFERRED_BLOB_READER"""
#: Each of the others stands for itself.
_VALUES = {
    "META_NET_DEF": "!!META_NET_DEF",
    "PREDICTOR_DBREADER": "!!PREDICTOR_DBREADER",
    "DEFERRED_BLOB_READER": "__DEFERRED_BLOB_READER__",
}
_FIELDS = [f"{n} string {x}={_VALUES.get(x, x)}" for n, x in enumerate(_NAMES.split(), 1)]

DESCRIPTOR = more_messages("predictor_consts", {"PredictorConsts": ";".join(_FIELDS)})
PredictorConsts = message_class("PredictorConsts", __name__)
