"""Holds the contest, and prints its tables."""

import os
import re
import statistics
import sys
import tempfile
from functools import partial
from unittest import mock

import demitasse as dm
from benchmarks import chart, graphs
from benchmarks.harness import ROUNDS, Contest, check_agreement

CONTENDERS = {"eager": "eager", "CSR": "csr", "Inductor": "inductor"}
CONTENDERS |= {"install()": "install", "back end": "backend"}
RIVALS = {"install()": ("eager", "CSR"), "back end": ("eager", "CSR", "Inductor")}
STEPS_A_ROUND = {"graph": 2, "samples": 6, "molecules": 24}


def run(options):
    cases = [case for case in graphs.cases(options.seed) if re.search(options.only, str(case))]
    caches = "empty" if options.full else "as earlier runs left them"
    print(f"{dm.cpu_target()}, {dm.get_num_threads()} threads, compilers' caches {caches}")
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        contest = Contest(graphs.__name__, [], {})
        for name, module in CONTENDERS.items():
            if options.full:
                for variable in "DEMITASSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
                    os.environ[variable] = os.path.join(folder, module, variable)
            contest.start(name, module)
        ratios = _report(contest, cases)
        contest.close()
    if not options.only:
        chart.redraw(ratios)


def _report(contest, cases):
    from benchmarks.graphs import steps

    reasons = {name: contest.ask(name, steps.absence) for name in CONTENDERS}
    names = [name for name, reason in reasons.items() if reason is None]
    for name in reasons.keys() - names:
        print(f"{name} is skipped: {reasons[name]}")
    ours, firsts, groups = [name for name in names if name in RIVALS], {}, {}
    _heading("Step, ms", [*names, *[f"{name}, ratio" for name in ours]])
    for case in cases:
        found = {name: contest.ask(name, partial(steps.first_step, case)) for name in names}
        for name, (_, samples) in found.items():
            for expected, given in zip(found["eager"][1], samples, strict=True):
                check_agreement(given, expected, f"{case}: eager PyG, beside {name},")
        firsts[case] = [f"{seconds:.2f}" for seconds, _ in found.values()]
        count, rounds = STEPS_A_ROUND[case.data], []
        for turn in range(1 + ROUNDS):  # The first only warms up.
            request = partial(
                steps.mean_step, case, range(1 + turn * count, 1 + (turn + 1) * count)
            )
            rounds.append({name: contest.ask(name, request) for name in names})
        times = {name: statistics.median(each[name] for each in rounds[1:]) for name in names}
        ratios = [min(times[x] for x in RIVALS[name] if x in times) / times[name] for name in ours]
        _row(case, [*[f"{x * 1e3:.1f}" for x in times.values()], *[f"{x:.2f}x" for x in ratios]])
        groups |= {f"{case}: {name}": [x] for name, x in zip(ours, ratios, strict=True)}
    _heading("First step, s", names)
    for case, figures in firsts.items():
        _row(case, figures)
    for case in cases:
        if case.model == "GAT" and sys.platform == "linux":
            _heading("Peak memory, MB", names)
            for name in names:
                contest.start(name, CONTENDERS[name])
            request = partial(steps.peak_megabytes, case)
            _row(case, [f"{contest.ask(name, request):.0f}" for name in names])
    return groups


def _heading(title, columns):
    print()
    _row(title, columns)
    print(f"|---|{'--:|' * len(columns)}")


def _row(first, cells):
    print(f"| {first} | {' | '.join(cells)} |", flush=True)
