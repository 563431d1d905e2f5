"""The operators' signatures as type checkers should see them, for NumPy, PyTorch and JAX."""

import re
import textwrap

#: For each library: its imports, and the types of its arrays, dtypes, tables and gradients.
LIBRARIES = {
    "numpy": (
        "from demitasse.ops.quantized_rows import QuantizedRows",
        {"Array": "npt.NDArray[Any]", "DTypeLike": "npt.DTypeLike"},
    ),
    "torch": (
        "import torch\nfrom demitasse.ops import quantized_rows\n"
        "from demitasse.torch.quantized_rows import QuantizedRows",
        {
            "Array": "torch.Tensor",
            "DTypeLike": "torch.dtype | npt.DTypeLike",
            "Table": "_ArrayLike | QuantizedRows | quantized_rows.QuantizedRows",
        },
    ),
    "jax": (
        "import jax\nfrom demitasse.ops.quantized_rows import QuantizedRows",
        {"Array": "jax.Array", "DTypeLike": "jax.typing.DTypeLike"},
    ),
}
#: What a caller may pass for each annotation.
TYPES = {
    **dict.fromkeys(["ArrayLike", "Indices", "ArrayOrNumber"], "_ArrayLike"),
    **dict.fromkeys(["int", "Count", "Ordinal"], "SupportsIndex"),
    **dict.fromkeys(["PerAxis", "Counts"], "_PerAxis"),
    "Table": "_ArrayLike | QuantizedRows",
    "Gradient": "_ArrayLike | SparseRows",
    "SortedSegments": "Segments",
    "Padding": "PaddingName | _PerAxis | Sequence[_PerAxis]",
    "Margins": "_PerAxis | Sequence[_PerAxis]",
    "Factors": "SupportsFloat | Sequence[SupportsFloat]",
    "float": "SupportsFloat",
    "bool": "bool | np.bool_",
    **{word: word for word in ["None", "QuantizedRows", "Sequence", "list", "str", "tuple"]},
}
HEAD = """# `make generate` writes this file.
from collections.abc import Sequence
from typing import Any, Literal, Protocol, SupportsFloat, SupportsIndex, TypeAlias, overload

import numpy as np
import numpy.typing as npt
{}
from demitasse.ir.geometry import PaddingName
from demitasse.ops.sorted_segments import Segments
from demitasse.ops.sparse_rows import SparseRows

class _DLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_ArrayLike: TypeAlias = npt.ArrayLike | _DLPack | Sequence[_ArrayLike]
_PerAxis: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
"""


def imported(module, names):
    """As ruff would write it."""
    if len(line := f"from {module} import {', '.join(names)}") <= 100:
        return line
    return "\n".join([f"from {module} import (", *[f"    {name}," for name in names], ")"])


def filled(start, parts, end):
    """A call or a signature, with lines that break only between its parts."""
    text = start + ", ".join(part.replace(" ", "\0") for part in parts) + end.replace(" ", "\0")
    options = {"break_long_words": False, "break_on_hyphens": False, "subsequent_indent": "    "}
    return textwrap.fill(text, 100, **options).replace("\0", " ")


def literal(choices):
    return f"Literal{[*choices]}".replace("'", '"')


def stub(library, definitions, classes=()):
    imports, own = LIBRARIES[library]
    imports += "\n" + imported("demitasse.torch.optimizers", classes) if classes else ""
    types, aliases, lines = TYPES | own, {}, []

    def translated(text):
        return re.sub(r"\w+", lambda word: types[word[0]], text)

    for each in definitions:
        parameters = {}
        for name, parameter in each.signature.parameters.items():
            if choices := each.choices(name):
                alias = aliases.setdefault(literal(choices), f"_{each.name}_{name}")
                text = alias + " | None" * parameter.annotation.endswith(" | None")
            else:
                text = translated(parameter.annotation)
            if parameter.kind is parameter.KEYWORD_ONLY:
                parameters["*"] = "*"
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            parameters[name] = f"{name}: {text}{default}".replace("'", '"')
        if library == "jax":
            parameters.pop("out", None)
        forms = [(parameters, translated(each.returns))]
        if flag := each.traits.more_results_if:
            fewer, more = map(translated, each.returns.split(" | "))
            forms[:0] = [
                (parameters | {flag: f"{flag}: Literal[False] = False"}, fewer),
                (parameters | {flag: f"{flag}: Literal[True]"}, more),
            ]
        for form, returns in forms:
            lines += ["@overload"] * bool(flag)
            lines.append(filled(f"def {each.name}(", form.values(), f") -> {returns}: ..."))
    head = [f"{alias}: TypeAlias = {text}" for text, alias in aliases.items()]
    public = [*classes, *[each.name for each in definitions]]
    names = filled("__all__ = [", [f'"{name}"' for name in public], "]")
    return "\n".join([HEAD.format(imports), *head, "", *lines, "", names, ""])
