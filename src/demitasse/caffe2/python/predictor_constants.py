"""`caffe2.python.predictor_constants`: the names within an exported predictor."""

from demitasse.caffe2.proto.predictor_consts_pb2 import PredictorConsts

predictor_constants = PredictorConsts()
