"""The shipped detector: its file, its thresholds, and the study that fits it."""

import numpy as np
import pandas as pd
import pytest
from conftest import SMALL_MODEL

import hallucination_lens as hl
from hallucination_lens.detectors.abstention import decide_abstentions
from hallucination_lens.scoring.answers import get_detector_settings
from hallucination_lens.studies import shipped_detector

NAME = "SmolLM2-1.7B-Instruct"


@pytest.mark.parametrize("path", [NAME, f"data/detectors/{NAME}.json"])
def test_shipped_file_holds_the_chapters_detector(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profile, detector = hl.load_profile("book"), hl.FittedDetector.load(path)
    development = shipped_detector.measure_predictions(profile).read().query("development")
    assert detector.held_out_probabilities == development.detector.tolist()
    assert detector.held_out_wrong == development.wrong.tolist()
    assert detector.settings == get_detector_settings(shipped_detector.list_answers(profile)[0])


def test_a_users_file_is_never_replaced_by_the_shipped_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hl.LensError, match="no such file"):
        hl.FittedDetector.load(f"{NAME}.json")
    hl.FittedDetector.load(NAME).model_copy(update={"settings": {}}).save(NAME)
    assert hl.FittedDetector.load(NAME).settings == {}


def test_shipped_detector_accepts_another_dtype_but_no_other_model():
    detector = hl.FittedDetector.load(NAME)
    detector.check(detector.settings | {"dtype": "float32"})
    with pytest.raises(hl.LensError, match="another model revision"):
        hl.score_questions([{"question": "Who?"}], model=SMALL_MODEL, fitted=detector)


def test_general_detector_never_answers_above_the_error_rate():
    detector, probabilities = hl.FittedDetector.load(NAME), pd.Series([0.01, 0.21])
    assert decide_abstentions(detector, probabilities, 0.2).tolist() == ["answer", "abstain"]
    specific = detector.model_copy(update={"is_general": False})
    assert decide_abstentions(specific, probabilities, 0.2).tolist() == ["answer", "answer"]


@pytest.mark.slow
def test_score_with_default_settings_repeats_the_studys_test_predictions():
    profile = hl.load_profile("starter", inside={"sets": ["Closed-book"]})
    development, test = shipped_detector.list_answers(profile)
    detector = shipped_detector.fit_general_detector(profile, get_detector_settings(development))
    expected = shipped_detector.measure_predictions(profile).read().query("not development")[:6]
    questions = [{"question": question.text} for question in test.items.ordered[:6]]
    scored = hl.score_questions(questions, profile, fitted=detector)
    assert scored.answer.tolist() == expected.answer.tolist()
    assert expected.detector.std() > 0.02
    np.testing.assert_allclose(scored.error_probability, expected.detector, atol=0.005)
