"""Kernels for CPUs, written in the language of `demitasse.jit`."""
