"""Primitives on ragged rows."""
