"""Summaries"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from demitasse import ir
from demitasse.caffe2.proto import caffe2_pb2
from demitasse.caffe2.runtime.errors import NetError
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import operator
from demitasse.caffe2.runtime.workspaces import Workspace
from demitasse.errors import BadValue
from demitasse.ir.dtypes import floating
from demitasse.ir.values import Value
from demitasse.kernels import formula as f
from demitasse.ops.axes import reduce_axes, summed
from demitasse.ops.elementwise import parameter, pointwise
from demitasse.ops.movement import concatenate


def _summarizing(node: NetOperator) -> Callable[[], None]:
    """The statistics are wanted even with no output, so a twin that has one works them out."""
    proto = caffe2_pb2.OperatorDef(type="Summarize", input=["x"], output=["y"])
    proto.device_option.CopyFrom(node.device_option)
    twin, scratch, runs = NetOperator(proto), Workspace(), itertools.count()
    twin.schema = replace(twin.schema, runner=None)
    (blob,), given, found = node.inputs, scratch.create_blob("x"), scratch.create_blob("y")
    compute = twin.bind(scratch, is_brief=True)
    path = Path(node.workspace.root_folder, quote(blob.name, safe="") + ".summary")

    def run() -> None:
        given.value = blob.value
        try:
            compute()
        except NetError as error:  # Its words, without the twin's blobs.
            raise BadValue(str(error).splitlines()[0].removeprefix("Summarize: ")) from None
        finally:
            given.value = None
        if node.keywords["to_file"]:
            try:
                with path.open("a" if next(runs) else "w", encoding="utf-8") as file:
                    print(*(f"{x:g}" for x in found.on_host().tolist()), file=file)
            except OSError as error:
                raise BadValue(f"cannot write to {path}: {error.strerror}") from None
        for output in node.outputs:
            output.store(found.value)

    return run


@operator("Summarize", "y?", runner=_summarizing)
def _summarize(x: Value, *, to_file: bool = False) -> Any:
    """The least, greatest, mean and sample deviation. `to_file` adds them to `{blob}.summary`."""
    dtype, row = floating(x.dtype, "x"), ir.reshape(x, (1, x.size))
    if x.size == 0:
        raise BadValue("x is empty, so has no statistics")
    least, most, mean = (reduce_axes(row, name, [1]) for name in ("min", "max", "mean"))
    terms = {"x": row, "mean": mean, "count": parameter(x.size, "the size", dtype)}
    variance = summed(
        lambda x, mean, count: (x - mean) * (x - mean) / f.maximum(count - 1, 1), terms, (1,), dtype
    )
    deviation = pointwise(lambda x: f.sqrt(x), {"x": variance}, dtype)
    return concatenate([ir.reshape(each, (1,)) for each in (least, most, mean, deviation)], 0)
