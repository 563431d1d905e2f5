"""Tiles, tasks, packing and scratch for the CPU."""
