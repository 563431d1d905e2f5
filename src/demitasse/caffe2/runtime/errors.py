"""The runtime's exception and its log."""

from __future__ import annotations

import logging
from typing import NoReturn

from demitasse.errors import Error

log = logging.getLogger("demitasse.caffe2")


class NetError(Error, RuntimeError):
    """A net, an operator or a blob cannot be used as asked."""


class BrokenRule(NetError, AssertionError):
    """A net is built against a rule that Caffe2 asserts."""


#: The end of any error about something that Caffe2 may have and this runtime lacks.
WHAT_IS_MISSING = "docs/caffe2-compatibility.md says what this runtime lacks"


def lacking(owner: str, name: str) -> NoReturn:
    """For a `__getattr__`."""
    raise AttributeError(f"{owner} has no attribute {name!r} here; {WHAT_IS_MISSING}")
