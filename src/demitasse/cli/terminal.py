"""Text for people and for scripts. No name from a file can pass as markup or steer a terminal."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import Progress

from demitasse.ir.spec import Spec
from demitasse.runtime.staging import Tracker


def plain(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _write(stream: Any, lines: Iterable[str]) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(plain(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def say(*lines: str) -> None:
    _write(sys.stdout, lines)


def complain(message: str) -> None:
    _write(sys.stderr, message.split("\n"))


def say_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def say_table(rows: Sequence[Sequence[str]], sides: str) -> None:
    """`sides` has < or > for each column. Nothing is wrapped or cut, so lines can be searched."""
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [min(max(map(cell_len, column)), 48) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = zip(row, gaps, sides, strict=True)
        say(
            "  ".join(
                cell + gap if side == "<" else gap + cell for cell, gap, side in cells
            ).rstrip()
        )


def described(spec: Any) -> str:
    if spec is None:
        return "?"
    return f"{spec.dtype.name}[{','.join('?' if n is None else str(n) for n in spec.shape)}]"


def as_data(spec: Spec | Any) -> dict[str, Any] | None:
    return None if spec is None else {"shape": list(spec.shape), "dtype": spec.dtype.name}


@contextmanager
def progress(first: str) -> Iterator[Tracker]:
    """A bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bars:
        task = bars.add_task(first, total=None)

        def track(items: Sequence[Any], doing: str) -> Iterator[Any]:
            for done, item in enumerate(items):
                bars.update(task, description=doing, total=len(items), completed=done)
                yield item

        yield track
