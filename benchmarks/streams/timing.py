"""Times each stream whole. Every way of every library runs every request once, a round at a time.

A second process of ours gives the time at fixed sizes. In each round it starts afresh, and runs as
many requests as the others do, but all of one size.
"""

import gc
import math
import re
import statistics
import time
from collections import defaultdict
from functools import partial

import numpy as np

import demitasse as dm
from benchmarks import chart, streams
from benchmarks.harness import OURS, ROUNDS, TOLERANCE, Contest, Timing, check_agreement, sample

FIXED, FIXED_WARM_UP = "fixed", 3
#: In a library's process, the calls of each way.
_calls = {}


def _begin(case, library):
    _calls.clear()
    _calls.update(library.ways(case))
    if _calls:
        gc.collect()
        _run(slice(case.warm_up), library)
    return bool(_calls)


def _run(part, library):
    """For each way, the time of each request and a sample of the last one's results."""
    found = {}
    for way, calls in _calls.items():
        marks = [time.perf_counter()]
        for call in calls[part]:
            results = call()
            marks.append(time.perf_counter())
        # A sample is of the start of each row, which would be a corner of a batch of one.
        samples = [sample(x.reshape(-1) if len(x.shape) > 2 else x) for x in results]
        found[way] = np.diff(marks), samples
    return found


def _counts(library):
    return np.array(library.counts())


def _typical(sizes):
    """For each round, the size nearest in work to the mean of one equal part of `sizes`."""
    parts = np.array_split(sorted(sizes, key=math.prod), ROUNDS)
    chosen = [part[abs(part.prod(1) - part.prod(1).mean()).argmin()] for part in parts]
    return [tuple(size.tolist()) for size in chosen]


def race(contest, case, libraries, after=lambda number: None):
    """The times of each way's requests. `after` is given -1, and then each round's number."""
    ready = [name for name in libraries if contest.ask(name, partial(_begin, case))]
    times, count = defaultdict(list), (len(case.sizes) - case.warm_up) // ROUNDS
    after(-1)
    for number in range(ROUNDS):
        start = case.warm_up + number * count
        found = {
            name: contest.ask(name, partial(_run, slice(start, start + count))) for name in ready
        }
        ((_, results),) = found[OURS].values()
        for name, ways in found.items():
            for way, (seconds, samples) in ways.items():
                times[name, way].extend(seconds)
                for ours, theirs in zip(results, samples, strict=True):
                    tolerance = getattr(case, "tolerance", TOLERANCE)
                    check_agreement(ours, theirs, f"{case}: {name}'s {way}", tolerance)
        after(number)
    return times


def means(contest, case, libraries):
    """As `Contest.run`, for a stream."""
    times = race(contest, case, libraries)
    return {name: Timing(way, statistics.mean(each)) for (name, way), each in times.items()}


def measure(contest, case):
    """The times of each way's requests, our times at fixed sizes, and our counts."""
    for name in OURS, FIXED:  # An earlier case's kernels would hide those that this one loads.
        contest.start(name, OURS)
    sizes, before, fixed = _typical(case.sizes[case.warm_up :]), [], []
    count = (len(case.sizes) - case.warm_up) // ROUNDS

    def after(number):
        if number < 0:
            before.extend(contest.ask(OURS, _counts))
            return
        same = (sizes[number],) * (FIXED_WARM_UP + count)
        contest.ask(FIXED, partial(_begin, case._replace(sizes=same, warm_up=FIXED_WARM_UP)))
        fixed.extend(contest.ask(FIXED, partial(_run, slice(FIXED_WARM_UP, None)))[OURS][0])

    times = race(contest, case, (OURS, *streams.PEERS), after)
    return times, fixed, contest.ask(OURS, _counts) - before


def run(options):
    from benchmarks.streams import nets  # Which imports PyTorch, as our own process must not.

    print(
        f"{dm.cpu_target()}, {dm.get_num_threads()} threads. Counts are from after the warm-up.\n"
    )
    print(
        "| New sizes at every request | ms a request | Speed over peer | Time over fixed sizes"
        f" | Slowest over median | Kernels | Traces | Plans | Peer |\n|---|{'--:|' * 7}---|"
    )
    contest, ratios = Contest(streams.__name__, streams.PEERS, {}), {}
    for case in streams.cases(options.seed):
        if not re.search(options.only, str(case)):
            continue
        try:
            times, fixed, counts = measure(contest, nets.prepare(case))
        except nets.Unavailable as reason:
            print(f"| {case} is skipped: {str(reason).splitlines()[0]} |")
            continue
        ours, ratio, peer = times.pop((OURS, OURS)), "", ""
        if times:
            fastest = min(times, key=lambda way: sum(times[way]))
            ratios[case.name] = sum(times[fastest]) / sum(ours)
            ratio, peer = f"{ratios[case.name]:.2f}x", ": ".join(fastest)
        cells = [case, f"{np.mean(ours) * 1e3:.3f}", ratio, f"{sum(ours) / sum(fixed):.2f}"]
        cells += [f"{max(ours) / np.median(ours):.1f}", *counts, peer]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    contest.close()
    if headlines := [ratios[name] for name in streams.HEADLINES if name in ratios]:
        which = f"{len(headlines)} of the {len(streams.HEADLINES)} main cases"
        print(f"\nGeometric mean of {which}: {statistics.geometric_mean(headlines):.2f}x")
    if not options.only:
        chart.redraw({name: [ratio] for name, ratio in ratios.items()})
