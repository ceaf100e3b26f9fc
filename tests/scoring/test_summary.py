"""The summaries that `score` prints."""

import numpy as np
import pandas as pd

import hallucination_lens as hl
from hallucination_lens.detectors.abstention import describe_decisions, describe_fit
from hallucination_lens.scoring.output import summarize_scores

NO_INTERVAL = "[no interval: the resamples do not vary]"
GROUPS = pd.Series(range(40))
IS_CORRECT = GROUPS < 20


def summarize(correct):
    scored = pd.DataFrame({"answer": "a", "answer_cut_off": False, "correct": correct, "energy": GROUPS})
    return " ".join(" ".join(summarize_scores(scored, GROUPS)).split())


def test_constant_accuracy_and_perfect_auroc_have_no_interval():
    assert f"Right: 100.0 {NO_INTERVAL}" in summarize(True)
    summary = summarize(IS_CORRECT)
    assert f"energy 100.0 {NO_INTERVAL}" in summary
    assert summary.count(NO_INTERVAL) == 1


def test_a_perfect_fitted_detector_has_no_interval():
    wrong = ~IS_CORRECT.to_numpy()
    detector = hl.FittedDetector.fit({"likelihood": wrong[:, None].astype(float)}, wrong, np.arange(40), {})
    assert f"AUROC: 100.0 {NO_INTERVAL}" in describe_fit(detector, 0.2)
    decisions = IS_CORRECT.map({True: "answer", False: "abstain"})
    assert f"is 0.0 {NO_INTERVAL}" in describe_decisions(decisions, IS_CORRECT, GROUPS)
