"""Writes what follows from the registry of operators: exports, stubs, schemas and docs/api.md.

With `--check` it writes nothing, and fails if any of them is stale.
"""

import ast
import importlib
import importlib.util
import pkgutil
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from tools import reference, stubs

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "src/demitasse"
SCHEMAS = ROOT / "tests/torch_schemas.txt"
MARK = "# `make generate` writes the rest.\n"
STEPS = "Optimizers that update a parameter and its state in place, from a dense or sparse gradient"
ON_TENSORS = "`demitasse.optim` on tensors, and `torch.optim.Optimizer` classes over it"
OPTIMIZERS = ["SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad", "SparseAdam"]


def public_definitions():
    """Without the package's own `__init__`, whose exports may be stale."""
    sys.path.insert(0, str(PACKAGE.parent))
    sys.modules["demitasse"] = importlib.util.module_from_spec(
        importlib.util.find_spec("demitasse")
    )
    for module in pkgutil.walk_packages([str(PACKAGE / "ops")], "demitasse.ops."):
        if module.name != "demitasse.ops.public":
            importlib.import_module(module.name)
    found = sys.modules["demitasse.ops.registry"].DEFINITIONS.values()
    return sorted([each for each in found if each.traits.public], key=lambda each: each.name)


def listed(names):
    text = " ".join(f'"{name}",' for name in sorted(names, key=lambda x: (not x.isupper(), x)))
    return f"__all__ = [\n{textwrap.indent(textwrap.fill(text, 96), '    ')}\n]  # fmt: skip\n"


def exports(summary, definitions):
    modules = defaultdict(list)
    for each in definitions:
        modules[each.function.__module__].append(each.name)
    lines = [stubs.imported(module, names) for module, names in sorted(modules.items())]
    body = "\n".join(lines)
    return f'"""{summary}."""\n\n{MARK}{body}\n\n{listed(each.name for each in definitions)}'


def bound(summary, binder, source, definitions, classes=()):
    imports = [f"from demitasse.{binder} import bind", f"from demitasse.ops import {source}"]
    imports += [stubs.imported("demitasse.torch.optimizers", classes)] if classes else []
    lines = [f"{each.name} = bind({source}.{each.name})" for each in definitions]
    body = "\n".join([*sorted(imports), "", *lines])
    names = [*classes, *[each.name for each in definitions]]
    return f'"""{summary}."""\n\n{MARK}{body}\n\n{listed(names)}'


def package(path, definitions):
    """Its `__all__` has what it imports by name, and the operators."""
    head = (PACKAGE / path).read_text(encoding="utf-8").partition(MARK)[0]
    imports = [node for node in ast.parse(head).body if isinstance(node, ast.ImportFrom)]
    names = [alias.name for node in imports for alias in node.names if alias.name != "*"]
    return head + MARK + listed([*names, *[each.name for each in definitions]])


def sources(definitions):
    steps = [each for each in definitions if each.traits.module == "demitasse.optim"]
    functions = [each for each in definitions if each not in steps]
    # Quantized rows are no array of JAX's.
    on_jax = [each for each in functions if each.returns != "QuantizedRows"]
    every = "Every public operator"
    return {
        "ops/public.py": exports(every, functions),
        "ops/public.pyi": stubs.stub("numpy", functions),
        "optim.py": exports(STEPS, steps),
        "optim.pyi": stubs.stub("numpy", steps),
        "__init__.py": package("__init__.py", functions),
        "torch/functions.py": bound(f"{every}, on tensors", "torch.binding", "public", functions),
        "torch/functions.pyi": stubs.stub("torch", functions),
        "torch/optim.py": bound(ON_TENSORS, "torch.steps", "optim", steps, OPTIMIZERS),
        "torch/optim.pyi": stubs.stub("torch", steps, OPTIMIZERS),
        "torch/__init__.py": package("torch/__init__.py", functions),
        "jax/functions.py": bound("The operators, on JAX arrays", "jax.binding", "public", on_jax),
        "jax/functions.pyi": stubs.stub("jax", on_jax),
        "jax/__init__.py": package("jax/__init__.py", on_jax),
    }


def schemas(definitions):
    """Lines are only added, since exported programs rely on those that are there."""
    lines = re.findall("^demitasse::.*", SCHEMAS.read_text(encoding="utf-8"), re.MULTILINE)
    known = {line.partition("(")[0].removeprefix("demitasse::") for line in lines}
    for name in {each.name for each in definitions} - known:
        importlib.import_module("demitasse.torch")
        lines.append(str(getattr(sys.modules["torch"].ops.demitasse, name).default._schema))
    return "".join(f"{line}\n" for line in sorted(lines))


def main(is_check):
    def write(path, text):
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            if is_check:
                sys.exit(f"{path.relative_to(ROOT)} is stale: run `make generate`")
            path.write_text(text, encoding="utf-8", newline="\n")
            print("wrote", path.relative_to(ROOT))

    definitions = public_definitions()
    for name, text in sources(definitions).items():
        write(PACKAGE / name, text)
    demitasse = sys.modules["demitasse"]
    demitasse.__spec__.loader.exec_module(demitasse)
    write(ROOT / "docs/api.md", reference.page(demitasse, definitions))
    write(SCHEMAS, schemas(definitions))


if __name__ == "__main__":
    main("--check" in sys.argv)
