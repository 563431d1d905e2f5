"""Gradients within a trace, for operators that are themselves gradients."""

from demitasse.passes.autodiff import vjp

__all__ = ["vjp"]
