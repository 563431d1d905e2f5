"""The arguments that several commands share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from demitasse.errors import BadValue
from demitasse.ir.dtypes import FLOAT32, NumPyArray, as_dtype, is_float, real
from demitasse.ir.source import SourceGraph, blaming, listing
from demitasse.ir.spec import Spec
from demitasse.runtime.allocator import room_for
from demitasse.runtime.model import check_fits

ModelPath = Annotated[
    Path, Argument(help="An ONNX file, a Caffe2 predict net, or a folder that holds either.")
]
Inputs = Annotated[
    list[str] | None,
    Argument(help="Files of .npy, .npz or images, each as FILE or NAME=FILE.", show_default=False),
]
Init = Annotated[Path | None, Option(help="The init net, if it is not beside the predict net.")]
Fetch = Annotated[
    list[str] | None, Option(metavar="NAME", help="A value to give in place of the outputs.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Shapes = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]1,3,224,224[:DTYPE]", help="An input's shape, where it is left open."),
]


def named(text: str, names: Collection[str]) -> tuple[str | None, str]:
    """Splits NAME=VALUE. Either may hold an equals sign."""
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, text[len(name) + 1 :]
    return None, text


def no_such_input(name: str, graph: SourceGraph) -> BadValue:
    return BadValue(f"{graph.source} has no input {name!r}: it takes {listing(graph.inputs)}")


def next_input(graph: SourceGraph, taken: Collection[str], text: str) -> str:
    for name in graph.inputs:
        if name not in taken:
            return name
    raise BadValue(f"no input is left for {text!r}: {graph.source} takes {listing(graph.inputs)}")


def specs_of(graph: SourceGraph, shapes: Sequence[str]) -> dict[str, Spec]:
    """Those given, and otherwise those declared, with 1 for a batch that is left open."""
    pairs, specs = [named(text, graph.inputs) for text in shapes], dict[str, Spec]()
    for name, text in sorted(pairs, key=lambda pair: pair[0] is None):
        if "=" in text:
            raise no_such_input(text.rpartition("=")[0], graph)
        name, (sizes, _, kind) = name or next_input(graph, specs, text), text.partition(":")
        if not all(size.isdecimal() and len(size) < 19 for size in sizes.split(",") if sizes):
            raise BadValue(f"--shape is {text!r}, but must be like 1,3,224,224 or 8:int64")
        declared = graph.inputs[name]
        dtype = (
            real(as_dtype(kind, "--shape"), "--shape")
            if kind
            else (declared or Spec((), FLOAT32)).dtype
        )
        specs[name] = Spec([int(size) for size in sizes.split(",") if sizes], dtype)
        with blaming(lambda: graph.source):
            check_fits(name, specs[name].shape, dtype, declared)
    for name, spec in graph.inputs.items():
        if spec and name not in specs:
            is_open = spec.shape[:1] == (None,)
            specs[name] = Spec((1, *spec.shape[1:]), spec.dtype) if is_open else spec
    return specs


def made_up(name: str, spec: Any) -> NumPyArray:
    if spec is None or None in spec.shape:
        raise BadValue(f"the shape of the input {name!r} is open: give a file for it, or --shape")
    with blaming(lambda: f"the input {name!r}"):
        room_for([(spec.shape, np.dtype(float))])
    if not is_float(spec.dtype):
        return np.full(spec.shape, "" if spec.dtype.hasobject else 0, spec.dtype)
    return np.asarray(np.random.default_rng(0).random(spec.shape, np.float32), spec.dtype)
