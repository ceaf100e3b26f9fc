"""Clipping at several percentiles, and the count of the tokens that it changes."""

import pandas as pd
import pytest
from factories import build_small_profile

import hallucination_lens as hl
from hallucination_lens.generation import Answer
from hallucination_lens.measurements.generation_rows import read_generations
from hallucination_lens.profile.schema import Clipping
from hallucination_lens.studies import clipped
from hallucination_lens.studies.catalogue import list_measurements
from hallucination_lens.studies.token_changes import count_token_changes, measure_token_changes


def build_answer(token_ids, finished=True):
    return Answer("", token_ids, (0.0,) * len(token_ids), finished, 0.0, 0.0)


@pytest.mark.parametrize(
    ("control", "sample", "expected"),
    [
        (build_answer((1, 2)), build_answer((1, 2)), (3, 0)),
        (build_answer((1, 2), finished=False), build_answer((1, 2), finished=False), (2, 0)),
        (build_answer((1, 2, 3)), build_answer((4, 2, 3)), (1, 1)),
        (build_answer((1, 2, 3)), build_answer((1, 5, 6, 7)), (2, 1)),
        (build_answer((1, 2)), build_answer((1, 2, 3), finished=False), (3, 1)),
    ],
)
def test_tokens_are_compared_up_to_the_first_change(control, sample, expected):
    counts = count_token_changes([control] * 2, [sample] * 2)
    assert counts == {"samples": 2, "compared_tokens": 2 * expected[0], "changed_tokens": 2 * expected[1]}


@pytest.mark.slow
def test_sweep_equals_the_memory_bank_arm_at_the_same_percentile(tmp_path, get_tiny_model_directory):
    name = build_small_profile(tmp_path, get_tiny_model_directory("llama")).name
    profile = hl.load_profile(name, clipping={"percentile": 40, "percentiles": [1, 40]})
    sweep = clipped.measure_percentile_sweep(profile, "Mine")
    table = pd.concat([sweep.read(), clipped.clipped(profile, profile.clipping.runs[0], "Mine").read()])
    tokens = {
        arm: [sample.token_ids for generation in read_generations(rows) for sample in generation.samples]
        for arm, rows in table.drop_duplicates(["arm", "id"]).groupby("arm")
    }
    assert tokens["percentile=40"] == tokens["memory bank"] != tokens["percentile=1"]
    changed_counts = measure_token_changes(sweep).read().groupby("arm").changed_tokens.sum()
    assert changed_counts.to_dict() == {
        arm: sum(first != second for first, second in zip(tokens["default"], tokens[arm], strict=True))
        for arm in ("default", "percentile=1", "percentile=40")
    }


def test_default_percentiles_have_the_key_of_the_same_explicit_values():
    profile = hl.load_profile("starter")
    clipping = Clipping(**profile.clipping.model_dump(exclude={"percentiles"}))
    default = profile.model_copy(update={"clipping": clipping})
    assert len({clipped.measure_percentile_sweep(p, "Closed-book").key for p in (profile, default)}) == 1


def test_empty_percentiles_disable_the_sweep():
    def list_names(**changes):
        return {measurement.name for measurement in list_measurements(hl.load_profile("starter", **changes))}

    assert list_names() - list_names(clipping={"percentiles": []}) == {"percentile-sweep", "token-changes"}
