"""Runs a part's trials in a child process, and outlives its crashes and hangs."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from stress import ROOT

_SECONDS_TO_START = 120


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    #: The number and the story of each failed trial, by where it failed.
    failures: dict = field(default_factory=lambda: defaultdict(list))


def supervise(module, seed, trials, seconds, limit):
    """Begin trials for so many seconds, and at least one. Each may take `limit` seconds."""
    report, deadline = Report(), time.time() + seconds
    while trials:
        with tempfile.TemporaryDirectory(prefix="demitasse-stress-") as folder:
            job = [module, seed, trials.start, trials.stop, deadline]
            lost = _follow(job, folder, limit, report)
        if lost is None or time.time() > deadline:
            break
        trials = range(lost + 1, trials.stop)
    return report


def _follow(job, folder, limit, report):
    """Gives the number of the trial that the child was lost in, if any."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, "-m", "stress.child", json.dumps(job)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path, "TMPDIR": folder},
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as child,
    ):
        number, doing, ending = None, "", None
        try:
            events = _events(child.stdout)
            while event := events.get(timeout=_SECONDS_TO_START if number is None else limit):
                match event:
                    case ["trial", number]:
                        doing = ""
                    case ["doing", doing]:
                        pass
                    case ["count", what, times]:
                        report.counts[what] += times
                    case ["failed", place, story]:
                        report.failures[place].append((number, f"{doing}\n{story}".strip()))
            if status := child.wait(limit):
                ending = f"died of {signal.Signals(-status).name}" if status < 0 else "exited"
        except (queue.Empty, subprocess.TimeoutExpired):
            ending = f"hung for {limit} s"
            child.send_signal(signal.SIGABRT)  # It then writes where each thread stands.
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        if ending is None:
            return None
        log.seek(0)
        story = log.read().partition("Extension modules")[0][-4000:]
        report.failures[ending, number].append((number or 0, f"{doing}\n{story}It {ending}."))
        return number


def _events(pipe):
    """A queue of what the child says, and then None."""
    events = queue.SimpleQueue()

    def read():
        with suppress(ValueError):
            for line in pipe:
                events.put(json.loads(line))
        events.put(None)

    threading.Thread(target=read, daemon=True).start()
    return events
