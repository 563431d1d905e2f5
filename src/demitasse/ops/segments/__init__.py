"""Operators on rows that are grouped into segments."""
