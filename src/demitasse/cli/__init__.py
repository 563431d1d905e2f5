"""The `demitasse` command."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated, Any

import typer

from demitasse import __version__
from demitasse.cli import compiling, inspecting, machine, profiling, running
from demitasse.cli.terminal import complain, say
from demitasse.errors import Error

_PLAIN: dict[str, Any] = {
    "no_args_is_help": True,
    "add_completion": False,
    "rich_markup_mode": None,
}
_app = typer.Typer(pretty_exceptions_enable=False, **_PLAIN)
for _command in running.run, inspecting.inspect, profiling.profile, compiling.compile, machine.info:
    _app.command()(_command)
_app.add_typer(
    _cache := typer.Typer(help="Manage the compiled kernels on disk.", **_PLAIN), name="cache"
)
_cache.command()(machine.clear)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        say(f"demitasse {__version__}")
        raise typer.Exit


@_app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Run Caffe2 and ONNX models."""


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0, with 1 for bad input, or with 2 for bad usage."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        try:
            _app(arguments, prog_name="demitasse")
        except (Error, OSError, MemoryError) as error:
            complain(f"error: {str(error) or 'out of memory'}")
            sys.exit(1)
