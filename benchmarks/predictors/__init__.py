"""The same models as Caffe2 nets, against the real Caffe2, whose Python 3.9 imports this too."""

from benchmarks import models
from benchmarks.models import share_of_limit

__all__ = ["share_of_limit"]

PEERS = ("caffe2",)
PYTHONS = {"caffe2": "CAFFE2_PYTHON"}


def prepare(case):
    from benchmarks.predictors.conversion import convert

    convert(case := models.prepare(case))
    return case


def cases(seed, full):
    return models.cases(seed, full=False)
