"""The runtime's exception and its log."""

from __future__ import annotations

import logging

from demitasse.errors import Error

log = logging.getLogger("demitasse.caffe2")


class NetError(Error, RuntimeError):
    """A net, an operator or a blob cannot be used as asked."""
