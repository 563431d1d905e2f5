"""`Script`: a Python function in the making, whose sizes are those of one scope."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from demitasse.jit.sizes import OPERATIONS, Scope, Size, stage_of

_SPELLINGS = {"divide": "{} // {}", "multiply": "{} * {}"}


class Name:
    """An expression of a script. An attribute of it, or a comparison, is another."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __getattr__(self, attribute: str) -> Any:
        return Name(f"{self.text}.{attribute}")

    def __gt__(self, other: int) -> Any:
        return Name(f"{self.text} > {other}")


class Script:
    """Atom number `n` of the scope is the variable `an`."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._depth = scope, 1
        #: Text, or the depth, stage and failure of guards that are written when all are known.
        self._lines: list[str | tuple[int, int, str]] = []
        self._globals: dict[str, Any] = {"new": tuple.__new__}
        self._atoms: set[int] = set()

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        self.line("pass")
        yield
        self._depth -= 1

    def let(self, text: str) -> str:
        self.line(f"{(name := f'v{len(self._lines)}')} = {text}")
        return name

    def guards(self, stage: int, failure: str) -> None:
        """Work out the atoms of a stage here, and test its guards."""
        self._lines.append((self._depth, stage, failure))

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        self._globals[name := f"c{len(self._globals)}"] = value
        return name

    def text(self, tree: Any, keeps_classes: bool = True) -> str:
        """For nested tuples of sizes, names and constants."""
        return self._varying(tree, keeps_classes) or self.constant(tree)

    def _varying(self, tree: Any, keeps_classes: bool) -> str | None:
        if isinstance(tree, Name):
            return tree.text
        if type(tree) is Size:
            return self._polynomial(tree)
        found = [self._varying(x, keeps_classes) for x in tree] if isinstance(tree, tuple) else []
        if not any(found):
            return None
        parts = [text or self.constant(x) for text, x in zip(found, tree, strict=True)]
        text = f"({', '.join(parts)},)"
        is_named = keeps_classes and type(tree) is not tuple
        return f"new({self.constant(type(tree))}, {text})" if is_named else text

    def _polynomial(self, size: Size) -> str:
        terms = []
        for monomial, factor in size.terms:
            self._atoms.update(monomial)
            factors = [str(factor)] * (factor != 1 or not monomial) + [f"a{n}" for n in monomial]
            terms.append(" * ".join(factors))
        return f"({' + '.join(terms)})"

    def _tests(self) -> dict[int, list[str]]:
        tests: dict[int, list[str]] = {}
        for guard in self._scope.guards.values():
            size, found = self.text(guard.size), tests.setdefault(stage_of(guard.size), [])
            found += [f"{size} < {guard.low}"] * (type(guard.low) is int)
            found += [f"{size} > {guard.high}"] * (type(guard.high) is int)
            found += [f"{size} == {hole}" for hole in guard.holes]
        return tests

    def _definitions(self) -> dict[int, list[str]]:
        """From the last atom to the first, as each may need earlier ones."""
        definitions: dict[int, list[str]] = {}
        for number, (operation, a, b, _, stage) in reversed([*enumerate(self._scope.atoms)]):
            if number in self._atoms and operation in OPERATIONS:
                form = (
                    _SPELLINGS.get(operation) or self.constant(OPERATIONS[operation]) + "({}, {})"
                )
                text = form.format(self.text(a), self.text(b))
                definitions.setdefault(stage, []).insert(0, f"a{number} = {text}")
        return definitions

    def function(self, name: str, parameters: list[str]) -> Callable[..., Any]:
        tests, definitions = self._tests(), self._definitions()
        lines = [f"def {name}({', '.join(parameters)}):"]
        for line in self._lines:
            if isinstance(line, str):
                lines.append(line)
                continue
            (depth, stage, failure), head = line, list[str]()
            if stage in definitions:
                head += "try:", *[f"    {each}" for each in definitions[stage]]
                head.append(f"except (ArithmeticError, ValueError): {failure}")
            if tests.get(stage):
                head.append(f"if {' or '.join(tests[stage])}: {failure}")
            lines += ["    " * depth + each for each in head]
        exec(compile("\n".join(lines), f"<demitasse {name}>", "exec"), self._globals)
        function: Callable[..., Any] = self._globals.pop(name)
        return function
