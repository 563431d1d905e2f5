"""Runs a suite, prints each case as it is timed, and ends with a table of ratios."""

import argparse
import importlib.util
import os
import re
import statistics
import sys
from collections import defaultdict

import demitasse as dm
from benchmarks import chart, distributed, growth, latency, limits, scaling
from benchmarks.graphs import timing as graphs
from benchmarks.harness import OURS, Contest
from benchmarks.streams import timing

SUITES = ("segments", "windows", "dense", "caffe2", "training", "models", "predictors", "bindings")
SUITES += "tables", "serving"
#: These have no peers.
REPORTS = {"distributed": distributed.report, "latency": latency.report}
REPORTS |= {"growth": growth.report, "scaling": scaling.report}
#: With ours capped, so are the peers. ONNX Runtime has no such setting.
AVX2_PEERS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def run_suite(name, options):
    suite = importlib.import_module(f"benchmarks.{name}")
    variables = getattr(suite, "PYTHONS", {})
    if missing := [variable for variable in variables.values() if variable not in os.environ]:
        print(f"{name} is skipped: it needs {', '.join(missing)} set to a Python with its peer")
        return
    if missing := [x for x in getattr(suite, "MODULES", ()) if not importlib.util.find_spec(x)]:
        print(f"{name} is skipped: it needs {', '.join(missing)}, which `make bench` installs")
        return
    pythons = {library: os.environ[variable] for library, variable in variables.items()}
    cases = [c for c in suite.cases(options.seed, options.full) if re.search(options.only, str(c))]
    print(f"{dm.cpu_target()}, {dm.get_num_threads()} threads\n")
    contest, groups = Contest(suite.__name__, [OURS, *suite.PEERS], pythons), defaultdict(list)
    for case in cases:
        ready = suite.prepare(case) if hasattr(suite, "prepare") else case
        if getattr(case, "warm_up", 0):
            timings = timing.means(contest, ready, [OURS, *suite.PEERS])
        else:
            timings = contest.run(ready)
        ours = timings.pop(OURS).seconds
        peer = min(timings, key=lambda library: timings[library].seconds)
        ratio = timings[peer].seconds / ours
        share = suite.share_of_limit(case, ours)
        line = f"{case!s:72} {ours * 1e3:8.3f} ms {ratio:6.2f}x {share:16}"
        print(f"{line} {peer}: {timings[peer].way}", flush=True)
        groups[case.group].append(ratio)
    contest.close()
    print("\n| Work | Cases | Lowest | Geometric mean | Highest |\n|---|--:|--:|--:|--:|")
    for group, ratios in groups.items():
        figures = min(ratios), statistics.geometric_mean(ratios), max(ratios)
        print(f"| {group} | {len(ratios)} | {' | '.join(f'{x:.2f}x' for x in figures)} |")
    if not (options.only or options.crowded):
        chart.redraw(groups)
    if hasattr(suite, "report") and not options.only:  # Figures that are not ratios to a peer.
        sys.stdout.flush()
        suite.report()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = ["streams", "graphs", *SUITES, *REPORTS]
    parser.add_argument(
        "suites", nargs="*", help=f"all, or any of {', '.join(names)} (default: streams)"
    )
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes of the cases")
    parser.add_argument("--only", default="", help="a regular expression that names must contain")
    parser.add_argument("--full", action="store_true", help="every combination, not half of them")
    crowded = "give half the cores to processes that stream memory (on Linux)"
    parser.add_argument("--crowded", action="store_true", help=crowded)
    options = parser.parse_args()
    if options.crowded:
        limits.crowd()
    os.environ.update(AVX2_PEERS if os.environ.get("DEMITASSE_MAX_ISA") == "avx2" else {})
    for name in names if options.suites == ["all"] else options.suites or ["streams"]:
        if name == "streams":
            timing.run(options)
        elif name == "graphs":
            graphs.run(options)
        elif name in REPORTS:
            REPORTS[name](*[options.only] * (name == "scaling"))
        elif name in SUITES:
            run_suite(name, options)
        else:
            parser.error(f"there is no suite called {name}")


if __name__ == "__main__":
    main()
