"""Writes caffe2-operators.md from the operators' schemas."""

import inspect
from collections import defaultdict
from pathlib import Path

from demitasse.caffe2.operators import FAMILIES
from demitasse.caffe2.runtime.schema import Argument, schemas

PAGE = Path(__file__).with_name("caffe2-operators.md")
HEAD = """# Caffe2 operators

`docs/list_operators.py` writes this page from the schemas. After a blob, `?` means optional and
`...` a list; `d` before a name means its gradient. An argument without a value must be given.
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


def row(names, schema, groups):
    arguments = []
    for each in schema.keyword_kinds.values():
        if isinstance(each, Argument):
            arguments.append(f"`{shown(each)}`")
        elif members := schema.members(each):
            groups[each.__name__] = members
            arguments.append(f"*{each.__name__}*")
    blobs = " → ".join(", ".join(ports.spelling) for ports in (schema.inputs, schema.outputs))
    doc = " ".join(schema.doc.split()).replace("|", r"\|")
    return f"| {', '.join(names)} | `{blobs.strip()}` | {', '.join(arguments)} | {doc} |"


def text():
    lines = [HEAD]
    for family in FAMILIES:
        title, _, about = inspect.getdoc(family).partition("\n\n")
        alike, groups = defaultdict(list), {}
        for name, schema in sorted(schemas().items()):
            if schema.family == family.__name__:
                alike[schema.definition].append(name)
        rows = [row(names, schemas()[names[0]], groups) for names in alike.values()]
        lines += [f"## {title}\n", *[f"{about}\n"] * bool(about)]
        lines += ["| Operator | Blobs | Arguments | What it does |", "|---|---|---|---|", *rows, ""]
        lines += [f"*{k}* stands for `{'`, `'.join(map(shown, v))}`.\n" for k, v in groups.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
