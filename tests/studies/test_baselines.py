"""The comparison of all detectors, against `hl.score` and the fitted detector's own readings."""

import numpy as np
import pytest
from factories import build_small_profile

import hallucination_lens as hl
from hallucination_lens.detectors import OPTIONAL_DETECTORS, fitted
from hallucination_lens.measurements.generation_rows import stack_readings
from hallucination_lens.measurements.questions import encode_question
from hallucination_lens.studies import baselines, better


@pytest.mark.slow
def test_one_pass_equals_each_detector_alone(tmp_path, get_tiny_model_directory, load_model_pair):
    questions = "question,label\n" + "".join(f"Item {index}?,{index % 2}\n" for index in range(14))
    name = build_small_profile(tmp_path, get_tiny_model_directory("llama"), questions).name
    profile, model = hl.load_profile(name, inside={"grader": "labels"}), load_model_pair("llama")[0]
    table, features = baselines.read_scores(profile), baselines.measure_features(profile, "Mine")
    items = [features.items.ordered[item] for item in table["item"]]
    assert table.mismatch.tolist() == [int(question.text[5:-1]) % 2 == 0 for question in items]
    prompts = [encode_question(profile, model, "Mine", question) for question in items]
    arguments = {"model": model, "prompts": prompts, "wrong": table.mismatch, "groups": table.group}
    for detector in OPTIONAL_DETECTORS:
        expected = hl.score(table.generation, [detector], **arguments)[detector]
        np.testing.assert_allclose(table[detector], expected, atol=5e-3)
    readings = stack_readings(better.measure_readings(features.inputs[0]).read())
    for actual, expected in zip(stack_readings(features.read()), readings, strict=True):
        np.testing.assert_allclose(actual, expected, atol=5e-3)
    expected = fitted.predict_held_out(
        fitted.extract_features(list(table.generation), *readings),
        table.mismatch.to_numpy(),
        table.group.factorize()[0],
    )
    np.testing.assert_allclose(table.fitted, expected, atol=5e-3)
