"""A graph in Graphviz's language. Names appear only inside quoted labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from demitasse.cli.terminal import described, plain
from demitasse.ir.spec import Spec
from demitasse.runtime.inspection import Facts

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def _label(*lines: str) -> str:
    return 'label="' + "\\n".join(plain(line).translate(_ESCAPES) for line in lines) + '"'


def drawing(
    inputs: Mapping[str, Spec | None], facts: Sequence[Facts], outputs: Mapping[str, Spec | None]
) -> str:
    """Weights are left out, and unsupported operators are red."""
    lines, sources = ["node [shape=box, style=rounded]"], dict[str, tuple[int, Spec | None]]()

    def add(style: str, reads: Sequence[str], writes: Mapping[str, Spec | None]) -> None:
        lines.append(f"n{(number := len(lines))} [{style}]")
        for source, spec in (sources[name] for name in reads if name and name in sources):
            lines.append(f"n{source} -> n{number} [{_label(described(spec) * bool(spec))}]")
        sources.update({name: (number, spec) for name, spec in writes.items()})

    for name, spec in inputs.items():
        add(f"{_label(name)}, shape=ellipse", [], {name: spec})
    for node, specs, _, _ in facts:
        style = _label(node.kind, node.label) + ", color=red" * (node.define is None)
        add(style, node.inputs, dict(zip(node.outputs, specs, strict=True)))
    for name in outputs:
        add(f"{_label(name)}, shape=ellipse", [name], {})
    return "digraph model {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"
