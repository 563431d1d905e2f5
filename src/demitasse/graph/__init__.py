"""Computations of several operators, worked out once from shapes and then replayed."""
