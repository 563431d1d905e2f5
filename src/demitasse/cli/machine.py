"""`demitasse info` and `demitasse cache clear`."""

from __future__ import annotations

from demitasse import __version__
from demitasse.cli import options, terminal
from demitasse.jit import cache
from demitasse.jit.pool import get_num_threads
from demitasse.jit.target import cpu_target

_NOWHERE = "no folder, as neither HOME nor DEMITASSE_CACHE_DIR is set"


def info(as_json: options.Json = False) -> None:
    """Show the CPU target, the number of threads and the kernel cache."""
    sizes, folder = cache.entries(), cache.directory()
    held = {"folder": folder and str(folder), "entries": len(sizes), "bytes": sum(sizes.values())}
    facts = {"version": __version__, "cpu_target": cpu_target(), "threads": get_num_threads()}
    if as_json:
        terminal.say_json({**facts, "cache": held})
        return
    values = [
        *map(str, facts.values()),
        f"{folder or _NOWHERE} ({len(sizes):,} entries, {held['bytes']:,} bytes)",
    ]
    rows = zip(["Version", "CPU target", "Threads", "Cache"], values, strict=True)
    terminal.say_table(list(rows), "<<")


def clear(as_json: options.Json = False) -> None:
    """Delete the compiled kernels. Other files in their folder stay."""
    refusals = []
    for path in (sizes := cache.entries()):
        try:
            path.unlink(missing_ok=True)
        except OSError as error:  # As on Windows, while another process reads it.
            refusals.append(error)
    if refusals:
        raise OSError(f"{len(refusals):,} of {len(sizes):,} entries remain: {refusals[0]}")
    if as_json:
        terminal.say_json({"entries": len(sizes), "bytes": sum(sizes.values())})
    else:
        terminal.say(f"Deleted {len(sizes):,} entries from {cache.directory() or _NOWHERE}")
