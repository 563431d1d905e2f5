"""Compiling and running graphs."""

from demitasse.runtime.cache import counters

__all__ = ["counters"]
