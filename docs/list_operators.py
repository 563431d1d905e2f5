"""Writes caffe2-operators.md from the operators' schemas."""

import inspect
from collections import defaultdict
from pathlib import Path

import numpy as np

from demitasse.caffe2.building.references import CreateOperator
from demitasse.caffe2.operators import FAMILIES
from demitasse.caffe2.runtime.backward import gradient_of
from demitasse.caffe2.runtime.nodes import NetOperator
from demitasse.caffe2.runtime.schema import Argument, OperatorContext, schemas
from demitasse.caffe2.runtime.workspaces import Workspace
from tests.formats.caffe2.caffe2_cases import CASES

PAGE = Path(__file__).with_name("caffe2-operators.md")
HEAD = """# Caffe2 operators

`docs/list_operators.py` writes this page from the schemas. After a blob, `?` means optional and
`...` a list; `d` before a name means its gradient. An argument without a value must be given.

† On a [GPU](cuda.md#caffe2-nets), some or all of its calls do work on the CPU, and warn once. The
others run on the device, but for files, counters, logs and strings.
"""


def shown(argument):
    if argument.required:
        return argument.name
    default = argument.default
    return (
        f"{argument.name}={default:.3g}"
        if isinstance(default, float)
        else f"{argument.name}={default!r}"
    )


def row(names, schema, groups, marked):
    arguments = []
    for each in schema.keyword_kinds.values():
        if isinstance(each, Argument):
            arguments.append(f"`{shown(each)}`")
        elif members := schema.members(each):
            groups[each.__name__] = members
            arguments.append(f"*{each.__name__}*")
    blobs = " → ".join(", ".join(ports.spelling) for ports in (schema.inputs, schema.outputs))
    doc = " ".join(schema.doc.split()).replace("|", r"\|")
    names = [name + "†" * (name in marked) for name in names]
    return f"| {', '.join(names)} | `{blobs.strip()}` | {', '.join(arguments)} | {doc} |"


def on_the_cpu():
    """The operators of which a GPU would leave work to the CPU, found by tracing sample calls."""
    found = {"Unique"}  # For anything but ids, which its sample has.

    def note(op, blobs):
        """Gives the outputs. Strings are left out, as they are always the CPU's."""
        node, workspace = NetOperator(op), Workspace()
        if node.schema.runner is None:
            tracer, outputs = node.trace([blobs[name] for name in op.input])
            has_strings = any(x.dtype.hasobject for x in tracer.graph.slots)
            if node.needs_the_cpu(tracer.graph, outputs) and not has_strings:
                found.add(op.type)
        for name in op.input:
            workspace.feed_blob(name, blobs[name])
        workspace.run_operator(op)
        return {name: workspace.fetch_blob(name) for name in op.output}

    for case in CASES.values():
        op = CreateOperator(case.kind, case.names, case.outputs, **case.arguments)
        blobs = dict(zip(case.names, map(np.array, case.inputs), strict=True))
        blobs |= note(op, blobs)
        if case.losses:
            given = [f"d{y}" if n in case.losses else None for n, y in enumerate(case.outputs)]
            blobs |= {f"d{y}": blobs[y] for y in case.outputs}
            for step in gradient_of(op, given)[0]:
                blobs |= note(step, blobs)
    for name, schema in schemas().items():  # Random numbers are NumPy's.
        if schema.family.endswith("fillers") and OperatorContext in schema.keyword_kinds.values():
            found.add(name)
        if schema.is_collective and schema.inputs.least:
            found.add(name)
    return found


def text():
    lines, marked = [HEAD], on_the_cpu()
    for family in FAMILIES:
        title, _, about = inspect.getdoc(family).partition("\n\n")
        alike, groups = defaultdict(list), {}
        for name, schema in sorted(schemas().items()):
            if schema.family == family.__name__:
                alike[schema.definition].append(name)
        rows = [row(names, schemas()[names[0]], groups, marked) for names in alike.values()]
        lines += [f"## {title}\n", *[f"{about}\n"] * bool(about)]
        lines += ["| Operator | Blobs | Arguments | What it does |", "|---|---|---|---|", *rows, ""]
        lines += [f"*{k}* stands for `{'`, `'.join(map(shown, v))}`.\n" for k, v in groups.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
