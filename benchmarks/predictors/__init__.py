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
    """In full, also against a net that is rewritten for Caffe2's oneDNN device."""
    for variant in ["", "IDEEP"][: 1 + full]:
        yield from (case._replace(variant=variant) for case in models.cases(seed, full=False))
