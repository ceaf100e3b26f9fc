"""Keyed, resumable per-item tables that any caller can use."""

lazy from .base import Measurement
lazy from .generations import measure_generations

__all__ = ["Measurement", "measure_generations"]
