"""Draws the README's chart. A run of a whole suite replaces its bars, and keeps the others."""

import math
import statistics
from pathlib import Path
from xml.etree import ElementTree

from benchmarks import streams

FILE = Path(__file__).parent.parent / "docs" / "speed.svg"
#: For each group of cases that has a bar, its label.
BARS = {
    "GCN, graph: install()": "GCN step, install()",
    "GAT, graph: install()": "GAT step, install()",
    "TransformerConv, graph: back end": "TransformerConv step, compiled",
    "GraphSAGE, samples: back end": "GraphSAGE step, compiled",
    "GIN, molecules: back end": "GIN step, compiled",
    "tables, batch 2000": "26 tables, lookup and update",
    streams.BAGS: "New sizes: embedding bags",
    streams.MOLECULES: "New sizes: sum, molecules",
    streams.SAMPLED: "New sizes: sum, sampled graph",
    streams.SOFTMAX: "New sizes: softmax, molecules",
    streams.CONVOLUTION: "New sizes: convolution",
    streams.PRODUCT: "New sizes: matrix product",
    streams.MINILM: "New sizes: MiniLM",
    streams.RESNET: "New sizes: ResNet-18",
    streams.LSTM: "New sizes: LSTM",
    "bag sum": "Embedding bags, sum",
    "bag max": "Embedding bags, max",
    "sorted sum": "Sorted segments, sum",
    "unsorted sum": "Unsorted segments, sum",
    "softmax": "Segment softmax",
    "3x3, stride 1, 64 channels or more, batch 8": "3x3 convolution",
    "other convolution": "Other convolution",
    "pooling and upsampling": "Pooling and upsampling",
    "matmul": "Matrix product",
    "top_k": "Top-k",
    "ResNet-18, batch 1": "ResNet-18",
    "ResNet-50, batch 1": "ResNet-50",
    "MobileNetV2, batch 1": "MobileNetV2",
}
_LEFT, _TOP, _ROW, _DOUBLING, _TICKS = 230, 56, 22, 80, (0.5, 1, 2, 4, 8, 16)


def _place(ratio):
    return round(_LEFT + _DOUBLING * math.log2(min(max(ratio, 0.5), 16) / 0.5), 1)


def redraw(groups):
    """`groups` has the ratios of each group's cases."""
    drawn = ElementTree.parse(FILE).getroot() if FILE.exists() else []
    figures = {x.get("data-group"): x.get("data-ratios") for x in drawn if x.get("data-group")}
    for group in BARS.keys() & groups.keys():
        ratios = min(groups[group]), statistics.geometric_mean(groups[group])
        figures[group] = " ".join(f"{ratio:.2f}" for ratio in ratios)
    rows = [group for group in BARS if group in figures]
    bottom, width = _TOP + _ROW * len(rows), _place(16) + 50
    style = "font: 13px sans-serif; fill: #222"
    size = {"width": f"{width:g}", "height": str(bottom + 28)}
    svg = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg", style=style)

    def add(tag, text=None, **values):
        named = {name.replace("_", "-"): str(value) for name, value in values.items()}
        ElementTree.SubElement(svg, tag, named).text = text

    add("rect", **size, fill="white")
    add("text", "Speed beside the fastest peer", x=8, y=20, font_weight="bold")
    add("text", "A bar is the geometric mean of its cases, and a dot the lowest.", x=8, y=38)
    for tick in _TICKS:
        x, colour = _place(tick), "#222" if tick == 1 else "#ddd"
        add("line", x1=x, x2=x, y1=_TOP - 4, y2=bottom, stroke=colour)
        add("text", f"{tick}x", x=x, y=bottom + 18, text_anchor="middle")
    for number, group in enumerate(rows):
        (lowest, mean), y = map(float, figures[group].split()), _TOP + _ROW * number
        start, stop = sorted([_place(1), _place(mean)])
        data = {"data_group": group, "data_ratios": figures[group]}
        colour = "#b5773a" if mean >= 1 else "#c0392b"
        add("rect", x=start, y=y + 2, width=round(stop - start, 1), height=14, fill=colour, **data)
        add("circle", cx=_place(lowest), cy=y + 9, r=3)
        add("text", BARS[group], x=_LEFT - 8, y=y + 14, text_anchor="end")
        add("text", f"{mean:.1f}x", x=stop + 8, y=y + 14)
    ElementTree.indent(svg)
    FILE.write_text(ElementTree.tostring(svg, "unicode") + "\n", encoding="utf-8")
