"""Files that commit b21a48a wrote, in format 1, open with the same values.

`fixtures/format_1/write_fixtures.py` wrote them. Never regenerate them: migrate the reader instead.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import SMALL_MODEL

import hallucination_lens as hl
from hallucination_lens.claims.records import read_claims
from hallucination_lens.engine.executor import Executor
from hallucination_lens.profile.schema import Run
from hallucination_lens.store import get_shipped_results_directory
from hallucination_lens.studies.catalogue import list_measurements

FIXTURES = Path(__file__).with_name("fixtures") / "format_1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())
LABELLED = pd.DataFrame({"question": [f"Q{index}?" for index in range(12)], "label": ["right", "wrong"] * 6})


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    """The copy of `cache/` is the test's cache directory."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def forbid_generation(monkeypatch):
    monkeypatch.setattr(Executor, "run_batch", lambda *_: pytest.fail("A cached answer was generated again."))


def assert_table_matches(table, expected, tolerance):
    expected = pd.DataFrame(expected)
    pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False, atol=tolerance)


def test_tuned_lens_gives_the_released_curve():
    lens = hl.TunedLens.load("lens.safetensors")
    curves = hl.lens_curves(hl.load_model("model"), ["Hello"], [65], lens=lens)
    np.testing.assert_allclose(curves.log_probability[0], EXPECTED["lens_log_probability"], atol=1e-4)


def test_fitted_detector_gives_the_released_probabilities_on_new_generations():
    shutil.rmtree("cache")
    profile = hl.load_profile(model="model", inside={"grader": "labels"})
    scored = hl.score_questions(LABELLED, profile, fitted=hl.FittedDetector.load("detector.json"))
    columns = ("answer", "error_probability", "decision")
    assert_table_matches(scored, {name: EXPECTED["local_model"][name] for name in columns}, 0.01)


def test_cached_answers_of_a_local_model_are_reused(forbid_generation):
    profile = hl.load_profile(inside={"grader": "labels"})
    inside = profile.inside.model_copy(update={"runs": [Run(model="model")]})  # the key has the relative name
    profile = profile.model_copy(update={"inside": inside})
    scored = hl.score_questions(LABELLED, profile, fitted=hl.FittedDetector.load("detector.json"))
    assert_table_matches(scored, EXPECTED["local_model"], 1e-6)


def test_cached_answers_of_a_hub_model_are_reused(forbid_generation):
    scored = hl.score_questions("questions.csv", hl.load_profile(model=SMALL_MODEL))
    assert_table_matches(scored, EXPECTED["hub_model"], 1e-6)


def test_saved_claims_keep_their_values():
    claims, expected = read_claims(hl.load_profile("starter")), pd.DataFrame(EXPECTED["claims"])
    assert claims[expected.columns].to_dict("records") == EXPECTED["claims"]


def test_book_profile_keys_equal_the_shipped_directories():
    profile = hl.load_profile("book")
    directories = {
        manifest.parent.name for manifest in get_shipped_results_directory().glob("*/manifest.json")
    }
    assert {measurement.key for measurement in list_measurements(profile) if measurement.ships} == directories
    assert len(directories) == 101
    assert len(read_claims(profile, shipped_only=True)) == 296
