"""docs/api.md, from signatures and docstrings."""

import inspect
import re
import textwrap
from collections import defaultdict

from tools.stubs import filled

HEAD = """# API reference

`make generate` writes this page from the docstrings. [PyTorch](torch.md) and [JAX](jax.md) have the
operators under the same names. [Arrays](arrays.md) has the rules that they all share.

```python
>>> import numpy as np, demitasse as dm
```"""
_AS_IN = re.compile(r"As in `(\w+)`\.")


def paragraphs(thing):
    return inspect.cleandoc(thing.__doc__ or "").split("\n\n")


def entries(thing):
    """Of `Args`, the text for each `a` or `a, b`. That for `...` says who describes the rest."""
    text = next((each for each in paragraphs(thing) if each.startswith("Args:")), "")
    parts = [" ".join(each.split()) for each in re.split(r"\n    (?! )", text)[1:]]
    return dict(each.split(": ", 1) for each in parts)


def describers(name, things):
    """For each parameter of a function, the function whose `Args` describe it, or None."""
    found = entries(things[name])
    others = describers(_AS_IN.fullmatch(found["..."])[1], things) if "..." in found else {}
    own = {each: name for key in found for each in key.split(", ")}
    return {each: (others | own).get(each) for each in inspect.signature(things[name]).parameters}


def link(name, things):
    return f"[`{name}`](#{title(things[name]).replace('.', '').lower()})"


def title(thing):
    return f"{thing.__module__.endswith('.optim') * 'optim.'}{thing.__name__}"


def call(name, function, skip=0):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()][skip:]
    text = str(inspect.Signature(bare)).replace("'", '"')
    return filled(f"{name}(", text[1:-1].split(", "), ")")


def table(name, things):
    rows = {key.replace(", ", "`, `"): text for key, text in entries(things[name]).items()}
    if rows.pop("...", None):
        shared = defaultdict(list)
        for parameter, describer in describers(name, things).items():
            shared[describer].append(parameter)
        for describer in [each for each in shared if each not in (name, None)]:
            rows["`, `".join(shared[describer])] = f"As in {link(describer, things)}."
    lines = [f"| `{key}` | {text.replace('|', '&#124;')} |" for key, text in rows.items()]
    return "\n".join(["| Argument | Meaning |", "|---|---|", *lines])


def members(cls):
    for name, member in vars(cls).items():
        function = getattr(member, "__func__", member)
        if isinstance(member, property):
            yield name, member
        elif inspect.isfunction(function) and (name == "__call__" or name[0] != "_"):
            yield " ".join(call(name, function, skip=1).split()), function


def section(name, things, made_elsewhere):
    thing = things[name]
    parts = [f"### {title(thing)}"]
    if name not in made_elsewhere:
        parts.append(f"```python\n{call(f'dm.{title(thing)}', thing)}\n```")
    for text in paragraphs(thing):
        if text.startswith(">>>"):
            text = f"```python\n{text}\n```"
        elif text.startswith("Args:"):
            text = table(name, things)
        elif text.startswith("Returns:"):
            text = textwrap.fill(" ".join(["**Returns:**", *text.split()[1:]]), 100)
        parts.append(text)
    if inspect.isclass(thing) and (found := dict(members(thing))):
        lines = [f"| `{key}` | {' '.join(paragraphs(x)[0].split())} |" for key, x in found.items()]
        parts.append("\n".join(["| Member | Meaning |", "|---|---|", *lines]))
    return "\n\n".join(parts)


def public_things(dm):
    names = [name for name in dm.__all__ if name != "optim"]
    return {n: getattr(dm, n) for n in names} | {n: getattr(dm.optim, n) for n in dm.optim.__all__}


def page(dm, definitions):
    things, families = public_things(dm), defaultdict(list)
    for each in sorted(definitions, key=lambda each: each.function.__module__):
        families[f"Operators: {each.function.__module__.rpartition('.')[2]}"].append(each.name)
    for name in sorted(things.keys() - {each.name for each in definitions}):
        families["Classes" if inspect.isclass(things[name]) else "Functions"].append(name)
    made_elsewhere = "Error", "Model", "Pullback", "Segments"
    index, parts = ["| Family | Names |", "|---|---|"], []
    for family, names in families.items():
        index.append(f"| {family} | {', '.join(link(name, things) for name in names)} |")
        parts += f"## {family}", *[section(name, things, made_elsewhere) for name in names]
    return "\n\n".join([HEAD, "\n".join(index), *parts]) + "\n"
