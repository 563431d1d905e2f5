"""`demitasse run`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from demitasse.cli import dtypes, files, images, options, pictures, terminal
from demitasse.errors import BadValue
from demitasse.ir.dtypes import NumPyArray
from demitasse.ir.source import listing
from demitasse.loading import read_graph
from demitasse.runtime.model import Model

_SHOWN_VALUES = 8


def run(
    model: options.ModelPath,
    inputs: options.Inputs = None,
    init: options.Init = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write an .npz, an .npy or an image.")
    ] = None,
    fetch: options.Fetch = None,
    top: Annotated[int | None, Option(min=1, help="Print so many best classes.")] = None,
    labels: Annotated[Path | None, Option(help="The names of the classes, one to a line.")] = None,
    size: Annotated[
        str | None, Option(metavar="W[xH]", help="Scale and crop images. By default as declared.")
    ] = None,
    mean: Annotated[str, Option(help="Taken from pixels of 0 to 255. One, or A,B,C.")] = "0",
    scale: Annotated[str, Option(help="Then multiplies them. Fractions work: 1/255.")] = "1",
    channels: Annotated[str | None, Option(help="rgb, bgr, rgba, bgra or gray.")] = None,
    layout: Annotated[str | None, Option(help="nchw or nhwc.")] = None,
    background: Annotated[
        str | None, Option(metavar="COLOUR", help="Shows through transparency. By default white.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a model on arrays or images."""
    suffix = output.suffix.lower() if output else ".npz"
    if suffix not in (".npz", ".npy", *pictures.FORMATS):
        raise BadValue(f"{output} must end in .npz, .npy or that of an image, such as .png")
    names = files.read_labels(labels) if labels else None
    with terminal.progress("Loading") as track:
        net = Model(graph := read_graph(model, init), track)
        coding = images.Coding(size, mean, scale, channels, layout, background)
        arrays, coding, sources = files.read_inputs(graph, inputs or [], coding)
        files.check_target(output, [*graph.files, labels, *sources])
        if suffix != ".npz" and len(wanted := fetch or graph.outputs) != 1:
            raise BadValue(f"{output} holds one array: choose among {listing(wanted)} with --fetch")
        results = net.run(dtypes.fitted(graph, arrays, fetch), fetch or None)
    if others := [name for name, x in results.items() if not isinstance(x, np.ndarray)]:
        raise BadValue(f"the output {listing(others)} is not a tensor: --fetch those that are")
    count = top or (5 if labels else 0)
    best = {name: _best(name, x, count, names) for name, x in results.items() if count}
    if output:
        with files.replacing(output) as file:
            if suffix == ".npz":
                files.write_arrays(file, results)
            elif suffix == ".npy":
                np.save(file, files.storable(*results.values()), allow_pickle=False)
            else:
                coding.write(next(iter(results.values())), file, suffix)
    if as_json:
        entries: dict[str, Any] = {name: terminal.as_data(x) for name, x in results.items()}
        for name, entry in entries.items():
            if count or not output:
                entry |= (
                    {"top": best[name]} if count else {"values": _listed(results[name].tolist())}
                )
        terminal.say_json({"outputs": entries})
        return
    for name, array in results.items():
        shown = " ".join(map(str, array.flat[:_SHOWN_VALUES])) + " ..." * (
            array.size > _SHOWN_VALUES
        )
        terminal.say(
            f"{name}: {terminal.described(array)}" + f"  {shown}" * (not (count or output))
        )
        for number, classes in enumerate(best.get(name, [])):
            terminal.say(*[f"item {number}"] * (len(best[name]) > 1))
            rows = [["", str(x["index"]), _score(x["score"]), x["label"] or ""] for x in classes]
            terminal.say_table(rows, "<>><")


def _score(score: Any) -> str:
    return score if isinstance(score, str) else f"{score:.4g}"


def _listed(values: Any) -> Any:
    """JSON has no NaN, infinity or bytes, so those are strings."""
    if isinstance(values, list):
        return list(map(_listed, values))
    if isinstance(values, bytes):
        return values.decode(errors="backslashreplace")
    return str(values) if isinstance(values, float) and not math.isfinite(values) else values


def _best(name: str, array: NumPyArray, count: int, names: Sequence[str] | None) -> list[list[Any]]:
    """For each item of the batch."""
    if array.dtype.hasobject or not array.size or sum(size > 1 for size in array.shape[1:]) > 1:
        raise BadValue(
            f"the output {name!r} is {terminal.described(array)}, not a score for each class"
        )
    scores = array.astype(float).reshape(len(array) if array.ndim > 1 else 1, -1)
    if names is not None and len(names) != scores.shape[1]:
        raise BadValue(
            f"--labels has {len(names)} lines, but {name!r} has {scores.shape[1]} classes"
        )
    return [
        [
            {"index": n, "score": _listed(float(row[n])), "label": names[n] if names else None}
            for n in np.argsort(-row, kind="stable")[:count].tolist()
        ]
        for row in scores
    ]
