"""Exporting models for prediction."""
