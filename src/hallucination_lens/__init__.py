"""Look inside a language model while it hallucinates.

Imports are lazy, so that importing the package and reading results load no torch.
"""

lazy from .datasets.items import Fact, Question
lazy from .datasets.readers import read_facts, read_questions
lazy from .detectors.builtin import eigenscore
lazy from .detectors.fitted import FittedDetector
lazy from .detectors.registry import detector, score
lazy from .detectors.span_probe import SpanProbe
lazy from .engine.loading import load_model
lazy from .engine.model import Model
lazy from .errors import LensError
lazy from .generation import Answer, Embedding, Generation, Reading, Sampling
lazy from .grading.graders import is_correct
lazy from .methods.ablation import ablation_effects
lazy from .methods.lens import Curves, lens_curves
lazy from .methods.sampler import generate
lazy from .methods.tuned_lens import TunedLens, train_tuned_lens
lazy from .profile.loader import load_profile
lazy from .profile.schema import Profile
lazy from .scoring.pipeline import fit_detector, score_questions
lazy from .scoring.spans import fit_span_probe, score_tokens

__all__ = [
    "Answer",
    "Curves",
    "Embedding",
    "Fact",
    "FittedDetector",
    "Generation",
    "LensError",
    "Model",
    "Profile",
    "Question",
    "Reading",
    "Sampling",
    "SpanProbe",
    "TunedLens",
    "ablation_effects",
    "detector",
    "eigenscore",
    "fit_detector",
    "fit_span_probe",
    "generate",
    "is_correct",
    "lens_curves",
    "load_model",
    "load_profile",
    "read_facts",
    "read_questions",
    "score",
    "score_questions",
    "score_tokens",
    "train_tuned_lens",
]
