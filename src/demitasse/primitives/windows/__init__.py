"""Primitives on the windows of images."""
