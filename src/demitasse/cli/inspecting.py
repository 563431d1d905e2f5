"""`demitasse inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from demitasse.cli import files, options
from demitasse.cli.drawing import drawing
from demitasse.cli.terminal import as_data, described, progress, say, say_json, say_table
from demitasse.loading import read_graph
from demitasse.runtime import inspection


def inspect(
    model: options.ModelPath,
    init: options.Init = None,
    shape: options.Shapes = None,
    dot: Annotated[Path | None, Option(help="Write a drawing in Graphviz's language.")] = None,
    as_json: options.Json = False,
) -> None:
    """List a model's nodes with their shapes, FLOPs and parameters, and what is unsupported."""
    with progress("Loading"):
        graph = read_graph(model, init)
        files.check_target(dot, graph.files)
        specs = options.specs_of(graph, shape or [])
        facts = [x for x in inspection.inspect(graph, specs) if x.node.inputs or x.node.outputs]
    inputs = {name: specs.get(name) for name in graph.inputs}
    made = {n: x for each in facts for n, x in zip(each.node.outputs, each.outputs, strict=True)}
    outputs = {name: made.get(name) or spec for name, spec in graph.outputs.items()}
    flops, is_whole = sum(x.flops or 0 for x in facts), all(x.flops is not None for x in facts)
    held, unsupported = sum(x.nbytes for x in graph.weights.values()), graph.unsupported()
    if dot:
        with files.replacing(dot) as file:
            file.write(drawing(inputs, facts, outputs).encode())
    if as_json:
        nodes = [
            {
                "name": node.label,
                "operator": node.kind,
                "inputs": [name for name in node.inputs if name],
                "outputs": {n: as_data(x) for n, x in zip(node.outputs, results, strict=True) if n},
                "flops": work,
                "parameter_bytes": size,
            }
            for node, results, work, size in facts
        ]
        ends = {"inputs": inputs, "outputs": outputs}
        summary = {key: {n: as_data(x) for n, x in side.items()} for key, side in ends.items()}
        totals = {"flops": flops if is_whole else None, "parameter_bytes": held}
        say_json({**summary, **totals, "unsupported": unsupported, "nodes": nodes})
        return
    rows = [
        [
            node.label,
            node.kind,
            " ".join(map(described, results)),
            "?" if work is None else f"{work:,}",
            f"{size:,}" * bool(size),
        ]
        for node, results, work, size in facts
    ]
    say_table([["Node", "Operator", "Result", "FLOPs", "Parameter bytes"], *rows], "<<<>>")
    say("", *(f"Input {name}: {described(spec)}" for name, spec in inputs.items()))
    say(*(f"Output {name}: {described(spec)}" for name, spec in outputs.items()))
    cost = "at least " * (not is_whole) + f"{flops:,} FLOPs"
    say(f"{len(facts):,} nodes, {cost}, {held:,} parameter bytes")
    if any(spec is None or None in spec.shape for spec in inputs.values()):
        say("Give --shape for each open input to see every shape.")
    if unsupported:
        say("Unsupported: " + ", ".join(f"{kind} ({count})" for kind, count in unsupported.items()))
