"""Choosing a probe's design, on simulated states."""

import numpy as np
from sklearn.metrics import roc_auc_score

from hallucination_lens.detectors.state_probe import (
    Design,
    TrainingSet,
    list_answer_designs,
    list_question_designs,
)

MEAN_AT_FIVE_SIXTHS = 5


def simulate_answers(count=300):
    """Only the mean state at 5/6 of the depth depends on the label."""
    random = np.random.default_rng(0)
    states, wrong = random.normal(size=(count, 9, 20)), random.random(count) < 0.5
    states[:, MEAN_AT_FIVE_SIXTHS, :4] += wrong[:, None]
    return TrainingSet(states, random.normal(size=(count, 3)), wrong, np.arange(count))


def test_selection_finds_the_informative_states():
    answers = simulate_answers()
    design = answers.select_design(answers.cross_validate(list_answer_designs()))
    assert design.depths == ("5/6",)
    assert MEAN_AT_FIVE_SIXTHS in design.state_rows


def test_kernel_cross_validation_approximates_the_detectors_own():
    answers, design = simulate_answers(), Design(("last", "mean"), ("5/6",), 0.5)
    approximate, exact = answers.cross_validate([design])[design], answers.predict_held_out(design)
    assert roc_auc_score(answers.wrong, exact) > 0.85
    assert np.abs(approximate - exact).mean() < 0.03


def test_question_designs_see_nothing_of_the_answer():
    answers = simulate_answers()
    answers.likelihood[:, 0] = answers.wrong
    design = answers.select_design(answers.cross_validate(list_question_designs()))
    assert roc_auc_score(answers.wrong, answers.predict_held_out(design)) < 0.6
