"""Times each library in a process of its own, in alternating rounds.

A suite is a package with a `cases(seed, full)` function and a module for each library. Such a
module has `ways(case)`, which gives that library's ways of doing the work: for each name, a
function of a repeat number that does it once and returns a tuple of results. If the package has
`prepare(case)`, that runs first, and gives the case that the libraries get.
"""

import importlib
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

OURS = "demitasse"
ROUNDS = 7
ROUND_SECONDS = 0.03
#: Of the norm of a difference, beside that of a peer's result. A case may have its own.
TOLERANCE = 2e-3
#: A process counts as idle once it uses less than a tenth of a core for this long.
IDLE_SECONDS = 0.004


class Timing(NamedTuple):
    way: str
    seconds: float


def sample(result):
    """The same few thousand values from a result, whichever library gave it."""
    if hasattr(result, "coalesce") and result.is_sparse:
        result = result.coalesce()
        rows, values, shape = result.indices()[0].numpy(), result.values().numpy(), result.shape
    elif hasattr(result, "to_dense") and not hasattr(result, "detach"):
        rows, values, shape = result.indices, result.values, result.shape
    else:
        dense = np.asarray(result.detach() if hasattr(result, "detach") else result)
        return dense.reshape(len(dense), -1)[:: max(len(dense) // 499, 1)][:, :64].copy()
    step = max(shape[0] // 499, 1)
    dense = np.zeros((-(-shape[0] // step), math.prod(shape[1:])), values.dtype)
    dense[rows[rows % step == 0] // step] = values.reshape(len(rows), -1)[rows % step == 0]
    return dense[:, :64]


def _time(function, repeats, seconds):
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        function(next(repeats))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _reply(connection, answer):
    """Wait until this library's threads stop spinning, so that they cannot slow the next."""
    for _ in range(250):
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - before < IDLE_SECONDS / 10:
            break
    connection.send(answer)


def _serve(module, connection):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None
    library, repeats, best = importlib.import_module(module), iter(range(1, 1 << 62)), None
    while (request := connection.recv()) is not None:
        if callable(request):
            _reply(connection, request(library))
            continue
        if request == "time":
            _reply(connection, _time(best, repeats, ROUND_SECONDS))
            continue
        best = None
        ways = library.ways(request)
        if not ways:
            connection.send(None)
            continue
        samples = {name: [sample(r) for r in way(0)] for name, way in ways.items()}
        # The better of two trials, so that a burst of other load cannot rule a way out.
        trials = [{n: _time(w, repeats, ROUND_SECONDS) for n, w in ways.items()} for _ in range(2)]
        times = {name: min(trial[name] for trial in trials) for name in ways}
        name = min(times, key=times.get)
        best = ways[name]
        del ways
        _reply(connection, (name, times[name], samples[name]))


class Contest:
    def __init__(self, suite, libraries, pythons):
        """`pythons` has the interpreter of any library that cannot run in this one."""
        self._suite, self._pythons, self._connections = suite, pythons, {}
        for library in libraries:
            self.start(library, library)

    def start(self, name, library):
        """A new process for a library, in place of any that has this name."""
        if name in self._connections:
            self._connections[name].send(None)
        context, module = multiprocessing.get_context("spawn"), f"{self._suite}.with_{library}"
        self._connections[name], theirs = context.Pipe()
        if library in self._pythons:
            command = [self._pythons[library], "-m", __name__, module, str(theirs.fileno())]
            subprocess.Popen(command, pass_fds=[theirs.fileno()])
        else:
            context.Process(target=_serve, args=(module, theirs), daemon=True).start()
        theirs.close()

    def ask(self, name, request):
        """A request that is a function is called in that process, on its library's module."""
        self._connections[name].send(request)
        return self._connections[name].recv()

    def run(self, case):
        """Each library's best way and its median time. Raises if the results differ."""
        ready = {name: self.ask(name, case) for name in self._connections}
        ready = {name: answer for name, answer in ready.items() if answer is not None}
        for name, (way, _, samples) in ready.items():
            for theirs, ours in zip(samples, ready[OURS][2], strict=True):
                check_agreement(
                    ours, theirs, f"{case}: {name}'s {way}", getattr(case, "tolerance", TOLERANCE)
                )
        # A peer far behind another cannot become the fastest, and would take most of the time.
        fastest = min((answer[1] for name, answer in ready.items() if name != OURS), default=0)
        close = [name for name, answer in ready.items() if name == OURS or answer[1] < 3 * fastest]
        rounds = [{name: self.ask(name, "time") for name in close} for _ in range(ROUNDS)]
        return {
            name: Timing(ready[name][0], statistics.median(each[name] for each in rounds))
            for name in close
        }

    def close(self):
        for connection in self._connections.values():
            connection.send(None)


def check_agreement(ours, theirs, what, tolerance=TOLERANCE):
    """Peers differ over empty segments, giving -inf or NaN, so only finite values count."""
    finite = np.isfinite(theirs)
    error = np.linalg.norm(ours[finite] - theirs[finite])
    if not error <= tolerance * np.linalg.norm(theirs[finite]) or finite.mean() < 0.5:
        raise AssertionError(f"{what} disagrees with ours by {error} in norm")


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
