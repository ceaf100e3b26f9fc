"""Whole studies, run as users run them."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import SMALL_MODEL
from factories import QUESTIONS, build_small_profile

import hallucination_lens as hl
from hallucination_lens import detectors
from hallucination_lens.measurements.generations import measure_generations
from hallucination_lens.studies import (
    ablations,
    baselines,
    direct_answers,
    inside,
    known_facts,
    second_model,
    sweeps,
)
from hallucination_lens.studies.catalogue import list_measurements

EXPECTED = Path(__file__).with_name("expected_tables.json")


def compute_checksum(column):
    """One number that changes when a column does."""

    def sum_magnitudes(value):
        if isinstance(value, np.ndarray):
            return sum(map(sum_magnitudes, value))
        return len(value) if isinstance(value, str) else 0 if pd.isna(value) else abs(float(value))

    return float(f"{sum(map(sum_magnitudes, column)):.5g}")


@pytest.mark.slow
def test_results_change_only_with_their_key(tmp_path):
    """After raising a version, run this with UPDATE_EXPECTED=1. A key that is on file keeps its numbers."""
    profile = build_small_profile(tmp_path, SMALL_MODEL)
    measurements = [measurement for measurement in list_measurements(profile) if measurement.name != "cost"]
    actual = {
        m.key: {name: compute_checksum(column) for name, column in m.read().items()} for m in measurements
    }
    expected = json.loads(EXPECTED.read_bytes())
    if os.environ.get("UPDATE_EXPECTED"):
        expected = {key: expected.get(key, numbers) for key, numbers in actual.items()}
        EXPECTED.write_text(json.dumps(expected, indent=1) + "\n")
    assert actual.keys() == expected.keys()
    for key, numbers in actual.items():
        assert numbers == pytest.approx(expected[key], rel=5e-3), f"{key} changed, but not its version"
    assert len(ablations.ablations(profile, profile.ablation.runs[0]).read()) > 0


@pytest.mark.slow
def test_overlong_items_are_stored_as_skipped(tmp_path, get_tiny_model_directory):
    too_long = "".join(f"Who?,Ida,{'Ida has a goat. ' * 80}{turn}\n" for turn in range(9))
    profile = build_small_profile(tmp_path, get_tiny_model_directory("gpt2"), QUESTIONS + too_long)
    run = profile.inside.runs[0]
    table = measure_generations(profile, run, "Mine").read()
    assert table.skipped.str.contains("reads at most 1024").sum() == 9
    assert table.groupby(table["item"] // 2).skipped.count().max() == 2, "one chunk is skipped whole"
    scores = inside.read_set(profile, run, "Mine")
    assert len(scores) == 4
    assert scores.eigenscore.notna().all()
    assert baselines.read_scores(profile).rauq.notna().tolist() == [True] * 4


@pytest.mark.slow
def test_read_curves_raises_if_no_fact_is_known(tmp_path, get_tiny_model_directory):
    profile = build_small_profile(tmp_path, get_tiny_model_directory("opt"))
    run = profile.known_facts.runs[0]
    assert known_facts.read_prompts(profile, run).verdict.tolist() == ["wrong"] * 4
    with pytest.raises(hl.LensError, match="no fact with both"):
        known_facts.read_curves(profile, run)
    assert ablations.ablations(profile, run).read().empty
    assert direct_answers.measure_probe(profile).read().empty


@pytest.mark.slow
def test_custom_detector_scores_cached_sweeps_without_generation(
    tmp_path, get_tiny_model_directory, monkeypatch
):
    profile = build_small_profile(tmp_path, get_tiny_model_directory("llama"))
    measurement = sweeps.sample_counts(profile, profile.sweeps.runs[0])
    inside.read_scores(measurement)

    def sample_count(generation):
        return len(generation.samples)

    monkeypatch.setitem(detectors.DETECTORS, "sample_count", sample_count)
    monkeypatch.setattr("hallucination_lens.measurements.generations.get_loaded_model", None)
    table = inside.read_scores(measurement)
    assert dict(zip(table.arm, table.sample_count, strict=True)) == {"samples=2": 2, "samples=6": 6}


@pytest.mark.slow
def test_custom_detector_is_omitted_for_missing_unshipped_generations(monkeypatch):
    monkeypatch.setitem(detectors.DETECTORS, "letters", lambda generation: len(generation.answer.text))
    monkeypatch.setattr("hallucination_lens.measurements.generations.get_loaded_model", None)
    profile = hl.load_profile("book", device="cpu")
    table = inside.read_set(profile, profile.inside.runs[0], "NQ")
    assert table.letters.equals(table.answer.str.len().astype(float))
    with pytest.warns(UserWarning, match="--unshipped"):
        assert "letters" not in inside.read_scores(sweeps.sample_counts(profile, profile.sweeps.runs[0]))


@pytest.mark.slow
def test_labels_grader_determines_both_auroc_labels_without_references(tmp_path, get_tiny_model_directory):
    name = build_small_profile(
        tmp_path, get_tiny_model_directory("llama"), "question,label\nWho?,right\nWhat?,0\n"
    ).name
    profile = hl.load_profile(name, inside={"grader": "labels"})
    table = inside.read_set(profile, profile.inside.runs[0], "Mine").set_index("id")
    rows = table.loc[[hl.Question("Who?").id, hl.Question("What?").id]]
    assert rows.wrong.tolist() == rows.dissimilar.tolist() == [False, True]


@pytest.mark.slow
def test_tracked_tokens_come_from_generated_ids(load_model_pair):
    model, _ = load_model_pair("smol")
    fact = hl.Fact("Peru", "capital", "Lima", ("The capital of {subject} is",))
    prompt, generated = model.encode(fact.prompts[0]), model.encode(" the city of Lima")
    row = pd.Series({"template": 0, "token_ids": np.array(generated), "content_step": 1})

    def decode_tracked_tokens(**fields):
        tracked_tokens = known_facts.list_tracked_tokens(model, fact, pd.Series({**row, **fields}))
        return {
            name: (model.decode(tokens[len(prompt) :]), model.decode_token(token))
            for name, tokens, token in tracked_tokens
        }

    common = {"first": ("", " the"), "content": (" the", " city")}
    assert decode_tracked_tokens(verdict="correct", answer_step=3) == common | {
        "suc": (" the city of", " Lima")
    }
    assert decode_tracked_tokens(verdict="wrong", answer_step=np.nan) == common | {
        "hal": ("", " the"),
        "fail": ("", " Lima"),
    }


@pytest.mark.slow
def test_position_groups_follow_the_subject_span(load_model_pair):
    model, _ = load_model_pair("smol")
    fact = hl.Fact("New Zealand", "capital", "Wellington", ("So {subject} is run from", "{subject} has"))
    groups = ablations.position_groups(ablations.find_subject_span(model, fact, 0), 6)
    assert list(groups.values()) == [[0], [1], [1, 2], [2], [3, 4], [5]]
    assert ablations.find_subject_span(model, fact, 1).start == 0


@pytest.mark.slow
def test_cost_times_every_step_on_the_prompts_that_fit(tmp_path, get_tiny_model_directory):
    questions = f"question,answer\nWho?,Ida\n{'word ' * 400}?,x\n"
    name = build_small_profile(tmp_path, get_tiny_model_directory("gpt2"), questions).name
    table = second_model.cost(hl.load_profile(name, semantic={"cost_n": 2})).read()
    assert set(table.questions) == {1}
    assert set(table.step.value_counts()) == {second_model.REPEATS}
    assert {"greedy", "sampling", "sentsar", *detectors.BUILT_IN} < set(table.step)
    seconds = pd.Series({"greedy": 1, "sampling": 10, "energy": 2, "eigenscore": 3})
    assert second_model.add_generation_seconds(seconds, "energy") == 3
    assert second_model.add_generation_seconds(seconds, "eigenscore") == 13


def test_split_by_word_class_separates_content_and_function_words():
    curves = pd.DataFrame(
        [
            (" Lima", "correct", True, False, False),
            (" Quito", "wrong", False, True, True),
            (" the", "correct", False, False, True),
            (" the", "wrong", False, True, True),
        ],
        columns=["token", "verdict", "suc", "hal", "first"],
    )
    masks = known_facts.split_by_word_class(curves)
    assert list(masks) == [("suc", "content"), ("hal", "content"), ("suc", "function"), ("hal", "function")]
    np.testing.assert_array_equal(list(masks.values()), np.eye(4, dtype=bool))
