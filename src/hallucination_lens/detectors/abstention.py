"""Selective prediction: abstaining above a threshold on the probability of error, and its summaries."""

import numpy as np
import pandas as pd

from ..stats import Bootstrap
from .fitted import FittedDetector


def decide_abstentions(detector: FittedDetector, probabilities: pd.Series, error_rate: float) -> pd.Series:
    """Return "answer" or "abstain" per row. NaN, or an unreachable `error_rate`, gives "abstain"."""
    threshold = detector.find_threshold(error_rate)
    is_answered = probabilities <= (-np.inf if threshold is None else threshold)
    return is_answered.map({True: "answer", False: "abstain"})


def describe_threshold(detector: FittedDetector, error_rate: float) -> str:
    """Describe the threshold for `error_rate`, with its coverage and error rate on the held-out rows."""
    probabilities, wrong = detector.held_out
    held_out_rows = f"the detector's {len(wrong):,} held-out rows"
    if (threshold := detector.find_threshold(error_rate)) is None:
        rates = (rate / 100 for rate in range(1, 100))
        lowest_rate = next((r for r in rates if detector.find_threshold(r) is not None), 1)
        return (
            f"An error rate of {100 * error_rate:g}% cannot be reached on {held_out_rows}, "
            f"so it abstains on everything. The lowest that they support is {lowest_rate:.0%}."
        )
    is_answered = probabilities <= threshold
    return (
        f"For an error rate of {100 * error_rate:g}%, it answers up to a probability of {threshold:.3f}. "
        f"That was {is_answered.mean():.0%} of {held_out_rows}, with {wrong[is_answered].mean():.1%} wrong."
    )


def describe_fit(detector: FittedDetector, error_rate: float) -> str:
    """Describe the class counts, the held-out AUROC and the threshold for `error_rate`."""
    probabilities, wrong = detector.held_out
    auroc = Bootstrap(range(len(wrong))).auroc(probabilities, wrong).drop_zero_width_interval()
    class_counts = f"Fitted on {len(wrong):,} answers, {wrong.sum():,} of them wrong."
    return f"{class_counts} Held-out AUROC: {auroc}.\n{describe_threshold(detector, error_rate)}"


def describe_decisions(decisions: pd.Series, correct: pd.Series | None, passages: pd.Series) -> str:
    """Describe the coverage of `decisions`, and the error rate among the graded answers that they keep."""
    is_answered = decisions == "answer"
    text = f"Here it answers {is_answered.sum():,} of {len(is_answered):,}."
    if correct is not None and (graded := is_answered & correct.notna()).any():
        errors = 100 * Bootstrap(passages[graded]).mean(~correct[graded].astype(bool))
        errors = errors.drop_zero_width_interval()
        text += f" The error rate reached is {errors} percent, on {graded.sum():,} graded answers."
    return text
