"""Arithmetic, and nothing else: no checks of shapes, no choice of kernel."""
