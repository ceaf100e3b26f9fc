"""Extracting values from a model, or intervening in it."""

lazy from .clipping import compute_percentile_bounds
lazy from .sampler import Arm, DecodedPrompt, decode_arms

__all__ = ["Arm", "DecodedPrompt", "compute_percentile_bounds", "decode_arms"]
