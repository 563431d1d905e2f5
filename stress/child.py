"""The process in which a part runs. It tells the supervisor of each trial before it begins.

A part is a module with a function `trial(rng, log)`, which raises if it finds a fault.
"""

import faulthandler
import importlib
import json
import logging
import os
import resource
import sys
import time
import traceback
import warnings

import numpy as np

import demitasse.caffe2


class Log:
    """Takes standard output for itself."""

    def __init__(self):
        self._pipe = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
        os.dup2(2, 1)

    def say(self, *event):
        print(json.dumps(event), file=self._pipe)

    def doing(self, what):
        """Words to go with any failure from now on, even a crash."""
        self.say("doing", what[:2000])

    def count(self, what, times=1):
        self.say("count", what, times)


def main(module, seed, first, end, deadline):
    log = Log()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.disable(logging.WARNING)
    demitasse.caffe2.install()
    part = importlib.import_module(module)
    warnings.simplefilter("error", RuntimeWarning)
    for number in range(first, end):
        log.say("trial", number)
        try:
            part.trial(np.random.default_rng([seed, number, *module.encode()]), log)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{type(error).__name__} {last.filename}:{last.lineno}"
            place += str(error)[:12] * isinstance(error, AssertionError)
            log.say("failed", place, traceback.format_exc(-5)[-4000:])
        if time.time() > deadline:
            break


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
