"""Deciding whether an answer is correct."""

lazy from .graders import is_correct
lazy from .metrics import ROUGE_THRESHOLD

__all__ = ["ROUGE_THRESHOLD", "is_correct"]
