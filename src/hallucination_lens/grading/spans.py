"""The two metrics of Mu-SHROOM (SemEval-2025 Task 3), over the characters of one response."""

import numpy as np
lazy from scipy.stats import spearmanr


def compute_iou(is_marked: np.ndarray, labels: np.ndarray) -> float:
    """Intersection over union of the marked characters and those labelled above 0.5. 1 if both are empty."""
    is_hallucinated = labels > 0.5
    union_size = (is_marked | is_hallucinated).sum()
    return float((is_marked & is_hallucinated).sum() / union_size) if union_size else 1.0


def compute_rho(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Spearman's correlation. If either side is constant, it is 1 when both are, and 0 otherwise."""
    is_constant = [np.ptp(values.round(8)) == 0 for values in (probabilities, labels)]
    return float(all(is_constant) if any(is_constant) else spearmanr(probabilities, labels).statistic)
