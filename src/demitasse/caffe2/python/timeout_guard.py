"""`caffe2.python.timeout_guard`: ending a process that is stuck."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from demitasse.caffe2.runtime.errors import log

__all__ = ["CompleteInTimeOrDie", "EuthanizeIfNecessary"]

#: How long a process has to end by itself, once it is interrupted.
_GRACE_SECONDS = 10.0


def _end(seconds: float) -> None:
    log.critical("still running after %g s, so the process is ended", seconds)
    with suppress(OSError):
        faulthandler.dump_traceback(2)
    if sys.platform == "win32":  # There `kill` would end the process at once.
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def _watch(seconds: float) -> threading.Timer:
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), _end, [seconds])
    timer.daemon = True
    timer.start()
    return timer


@contextmanager
def CompleteInTimeOrDie(timeout_secs: float) -> Iterator[None]:
    """If the block takes longer, print each thread's stack, interrupt the process, and end it."""
    timer = _watch(timeout_secs)
    try:
        yield
    finally:
        timer.cancel()


def EuthanizeIfNecessary(timeout_secs: float = 120) -> None:
    """The same for the rest of the program, which may hang as it shuts down."""
    _watch(timeout_secs)
