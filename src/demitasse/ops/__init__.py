"""The library: documented functions, each a few primitives."""
