"""How long each step of a compiled model takes."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from demitasse.errors import BadValue
from demitasse.ir.nodes import GuardFailure
from demitasse.ir.source import SourceNode, blaming
from demitasse.runtime.model import Model


class Timing(NamedTuple):
    #: Those that were fused into it. A copy that a pass has added has none.
    nodes: Sequence[SourceNode]
    flops: int
    seconds: float


def profile(
    model: Model, inputs: Mapping[str, Any], outputs: Sequence[str] | None, runs: int
) -> tuple[list[Timing], float]:
    """The median time of the steps of each node, called one by one, and that of a usual run."""
    model.run(inputs, outputs)
    (_, request, define), wholes, parts = model._call(inputs, outputs), [], []
    with blaming(lambda: model._graph.source):
        executable = model._compiler.build(request, define, apart=True)[1].executable
    marks: list[float] = []
    for _ in model._track(range(runs), "Timing"):
        start = time.perf_counter()
        model.run(inputs, outputs)
        marks[:] = [time.perf_counter()]
        wholes.append(marks[0] - start)
        try:
            executable.run_stages(
                request,
                lambda _: marks.append(time.perf_counter()),
            )
        except GuardFailure:
            raise BadValue(f"{model._graph.source} takes other steps in each run") from None
        parts.append([end - begin for begin, end in itertools.pairwise(marks)])
    timings: dict[Any, Timing] = {}
    for stage, times in zip(executable.stages, zip(*parts, strict=True), strict=True):
        if not stage.nodes:
            continue
        step = stage.nodes[0]  # A block is one stage, and its first node has its cost.
        known = timings.get(key := tuple(map(id, step.origin)), Timing(step.origin, 0, 0))
        flops, seconds = step.cost().flops or 0, statistics.median(times)
        timings[key] = Timing(step.origin, known.flops + flops, known.seconds + seconds)
    return list(timings.values()), statistics.median(wholes)
