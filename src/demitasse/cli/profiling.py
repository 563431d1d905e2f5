"""`demitasse profile`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from demitasse.cli import dtypes, files, images, options, terminal
from demitasse.loading import read_graph
from demitasse.runtime import profiling
from demitasse.runtime.model import Model


def _totals(kinds: Sequence[str], timings: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """For each kind of step, the slowest first."""
    totals: dict[str, dict[str, Any]] = {}
    for kind, timing in zip(kinds, timings, strict=True):
        total = totals.setdefault(kind, {"steps": 0, "seconds": 0.0, "flops": 0})
        total["steps"] += 1
        total["seconds"] += timing.seconds
        total["flops"] += timing.flops
    return dict(sorted(totals.items(), key=lambda pair: -pair[1]["seconds"]))


def _cells(step: dict[str, Any], total: float) -> list[str]:
    seconds = step["seconds"]
    return [
        f"{seconds * 1e3:.3f}",
        f"{seconds / total:.1%}",
        f"{step['flops'] / seconds / 1e9:.1f}",
    ]


def profile(
    model: options.ModelPath,
    inputs: options.Inputs = None,
    init: options.Init = None,
    shape: options.Shapes = None,
    fetch: options.Fetch = None,
    runs: Annotated[int, Option(min=1, help="How many runs to take the median of.")] = 20,
    trace: Annotated[Path | None, Option(help="Write a trace for Chrome or Perfetto.")] = None,
    as_json: options.Json = False,
) -> None:
    """Time each node or fused group, and total them by operator. Missing inputs are made up."""
    with terminal.progress("Loading") as track:
        net = Model(graph := read_graph(model, init), track)
        arrays, _, sources = files.read_inputs(graph, inputs or [], images.Coding())
        files.check_target(trace, [*graph.files, *sources])
        specs = options.specs_of(graph, shape or [])
        arrays |= {x: options.made_up(x, specs.get(x)) for x in graph.inputs if x not in arrays}
        timings, whole = profiling.profile(
            net, dtypes.fitted(graph, arrays, fetch), fetch or None, runs
        )
    steps: list[dict[str, Any]] = [
        {
            "nodes": [node.label for node in nodes],
            "operators": [node.kind for node in nodes],
            "seconds": seconds,
            "flops": flops,
        }
        for nodes, flops, seconds in timings
    ]
    names = [("+".join(x["operators"]) or "(copy)", "".join(x["nodes"][:1])) for x in steps]
    if trace:
        starts = itertools.accumulate([each.seconds * 1e6 for each in timings], initial=0)
        events = [
            {"name": kind, "ph": "X", "ts": start, "dur": step["seconds"] * 1e6, "args": step}
            | {"pid": 0, "tid": 0}
            for (kind, _), step, start in zip(names, steps, starts, strict=False)
        ]
        with files.replacing(trace) as file:
            file.write(json.dumps({"traceEvents": events}).encode())
    flops, total = sum(x.flops for x in timings), sum(x.seconds for x in timings)
    totals = _totals([kind for kind, _ in names], timings)
    if as_json:
        terminal.say_json({"seconds": whole, "flops": flops, "steps": steps, "totals": totals})
        return
    rows = [[name, kind, *_cells(x, total)] for (kind, name), x in zip(names, steps, strict=True)]
    terminal.say_table([["Node", "Operators", "ms", "Share", "GFLOP/s"], *rows], "<<>>>")
    rows = [[kind, str(x["steps"]), *_cells(x, total)] for kind, x in totals.items()]
    terminal.say("")
    terminal.say_table([["Operators", "Steps", "ms", "Share", "GFLOP/s"], *rows], "<>>>>")
    terminal.say(
        "", f"A whole run takes {whole * 1e3:.3f} ms, at {flops / whole / 1e9:.1f} GFLOP/s."
    )
