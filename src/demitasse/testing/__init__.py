"""Checks for any operator: its values, its gradient and its shape rule.

The Hypothesis strategies are in `demitasse.testing.strategies`, which needs the `testing` extra.
"""

from demitasse.testing.checks import check_agreement, check_gradient, check_reference
from demitasse.testing.subjects import Subject

__all__ = ["Subject", "check_agreement", "check_gradient", "check_reference"]
