"""`demitasse compile`."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from typer import Option

from demitasse.cli import dtypes, files, images, options, terminal
from demitasse.errors import BadValue, Error
from demitasse.ir.source import SourceGraph, listing
from demitasse.ir.spec import Spec
from demitasse.jit import cache, compiler
from demitasse.loading import read_graph
from demitasse.runtime.model import Model

#: The sizes of an open first axis, and of any other, unless they are given.
_BATCHES, _LENGTHS = range(1, 9), range(1, 513)
#: It stops once so many trials in a row need no new kernel, or after the most.
_QUIET_TRIALS, _MOST_TRIALS = 12, 200
#: Paddle writes the second for every open axis.
_NAMELESS = None, "?"


def _axes(graph: SourceGraph, name: str) -> list[list[str]]:
    """For each axis of an input, the numbers and the names whose sum it is."""
    if graph.inputs[name] is None or name not in graph.axes:
        raise BadValue(f"the input {name!r} has no declared shape: give a file for it")
    return [
        [term.strip() for term in str(f"axis{place}" if axis in _NAMELESS else axis).split("+")]
        for place, axis in enumerate(graph.axes[name])
    ]


def _ranges(axes: Mapping[str, list[list[str]]], given: Sequence[str]) -> dict[str, range]:
    ranges: dict[str, range] = {}
    for each in axes.values():
        for place, terms in enumerate(each):
            for term in (x for x in terms if not x.isdecimal()):
                ranges.setdefault(term, _LENGTHS if place else _BATCHES)
    for text in given:
        name, rest = options.named(text, ranges)
        if name is None:
            raise BadValue(f"--size is {text!r}, but the open axes are {listing(ranges)}")
        ends = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", rest)
        if not (ends and (sizes := range(int(ends[1]), int(ends[2] or ends[1]) + 1))):
            raise BadValue(f"--size is {text!r}, but must be like {name}=1:128")
        ranges[name] = sizes
    return ranges


def _drawn(rng: random.Random, sizes: range) -> int:
    """Small sizes come more often, as they differ more in their kernels."""
    return sizes[int((len(sizes) + 1) ** rng.random()) - 1]


def compile(
    model: options.ModelPath,
    inputs: options.Inputs = None,
    init: options.Init = None,
    size: Annotated[
        list[str] | None, Option(metavar="AXIS=LEAST:MOST", help="The sizes of an open axis.")
    ] = None,
    fetch: options.Fetch = None,
    as_json: options.Json = False,
) -> None:
    """Fill the kernel cache, by running a model at many sizes. Missing inputs are made up."""
    if (folder := cache.directory()) is None:
        raise BadValue("there is no cache to fill: set DEMITASSE_CACHE_DIR")
    before, graph, rng = len(cache.entries()), read_graph(model, init), random.Random(0)
    arrays = dtypes.fitted(graph, files.read_inputs(graph, inputs or [], images.Coding())[0], fetch)
    axes = {name: _axes(graph, name) for name in graph.inputs if name not in arrays}
    ranges = _ranges(axes, size or [])

    def request(sizes: Mapping[str, int]) -> dict[str, Any]:
        found = dict(arrays)
        for name, each in axes.items():
            shape = [sum(sizes[x] if x in sizes else int(x) for x in terms) for terms in each]
            found[name] = options.made_up(name, Spec(shape, graph.inputs[name].dtype))  # type: ignore[union-attr]
        return found

    trials, quiet, failures = 0, 0, list[Error]()
    varies = any(len(each) > 1 for each in ranges.values())
    with terminal.progress("Compiling") as track:
        for _ in track(range(_MOST_TRIALS if varies else 1), "Compiling"):
            # A process compiles for the sizes of its first request, and then for those that change.
            first = {name: _drawn(rng, each) for name, each in ranges.items()}
            if not (trials or failures):
                first = {name: each[-1] for name, each in ranges.items()}
            later = {x: _drawn(rng, ranges[x]) if rng.random() < 0.7 else first[x] for x in first}
            loaded, net = compiler.load.cache_info().misses, Model(graph)
            try:
                for sizes in first, later:
                    net.run(request(sizes), fetch or None)
            except Error as error:  # Not every size suits every model.
                failures.append(error)
                continue
            trials, quiet = trials + 1, (quiet + 1) * (compiler.load.cache_info().misses == loaded)
            if quiet == _QUIET_TRIALS:
                break
    if not trials:
        raise failures[-1]
    added = len(cache.entries()) - before
    if as_json:
        terminal.say_json({"added": added, "trials": trials, "refused": len(failures)})
        return
    refused = f" It refused {len(failures)} more." * bool(failures)
    terminal.say(f"Added {added} kernels to {folder}, in {trials} trials of the model.{refused}")
