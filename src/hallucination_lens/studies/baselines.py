"""Detectors from later work, and the fitted detector, on the same stored answers of the main model."""

from typing import Any

import numpy as np
import pandas as pd
lazy import torch

from ..detectors.declaration import DeclaredDetector, DetectorInput
from ..detectors.inputs import stream_inputs
from ..detectors.optional import OPTIONAL_DETECTORS, P_TRUE_FOLLOW_UP
from ..measurements.base import Measurement
from ..measurements.generation_rows import (
    drop_skipped_rows,
    read_generations,
    serialize_reading,
    stack_readings,
)
from ..measurements.generations import measure_generations
from ..measurements.items import Chunk
from ..measurements.questions import encode_question
from ..profile.pins import get_loaded_model
from ..profile.plugins import find_grader
from ..profile.schema import Profile, Run
from . import inside
lazy from ..detectors import fitted
lazy from ..detectors.cross_validation import cross_validate
lazy from ..engine.cpu_linear import build_linear_overrides
lazy from ..methods.attention import find_shared_prefix
lazy from ..methods.readings import build_reading

QUESTION_COUNT = 1000
"""The most questions of each set."""


def _get_run(profile: Profile) -> Run:
    return profile.inside.runs[0].at_most(QUESTION_COUNT)


def _list_sets(profile: Profile) -> list[str]:
    return list(profile.inside.sets[-2:])


def _extract_reading(generation: DetectorInput) -> dict[str, Any]:
    assert generation.model
    layers = [np.vstack([generation.prompt_states[i], rows]) for i, rows in generation.hidden_states.items()]
    model, residual = generation.model, torch.from_numpy(np.stack(layers, axis=1))
    linears = build_linear_overrides(model.onednn_linears)
    return serialize_reading(build_reading(model, residual, list(generation.answer.token_ids), linears))


def measure_features(profile: Profile, set_name: str) -> Measurement:
    """A row per answer, from one pass: its reading, and each optional detector's value. They do not ship."""
    generations = measure_generations(profile, _get_run(profile), set_name)
    detectors = OPTIONAL_DETECTORS | {"reading": DeclaredDetector(_extract_reading, layers="all", model=True)}

    def compute(chunk: Chunk) -> pd.DataFrame:
        model = get_loaded_model(generations.settings["model"])
        table = drop_skipped_rows(chunk.read_input_rows(generations))
        prompts = [encode_question(profile, model, set_name, chunk[item]) for item in table["item"]]
        prefix_length, follow_up_length = (
            len(find_shared_prefix(prompts)),
            len(model.encode(P_TRUE_FOLLOW_UP)),
        )
        rows = [
            {"question_tokens": len(prompt) - prefix_length, "follow_up_tokens": follow_up_length}
            for prompt in prompts
        ]
        for index, name, argument in stream_inputs(detectors, read_generations(table), prompts, model):
            value = detectors[name](argument)
            rows[index] |= value if name == "reading" else {name: value}
        return table[inside.KEYS].join(pd.DataFrame(rows))

    settings = {"detectors": list(OPTIONAL_DETECTORS), "follow_up": P_TRUE_FOLLOW_UP}
    return Measurement(
        profile, "baseline-features", 1, settings, compute, generations.items, [generations], ships=False
    )


def _cross_validate_detectors(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the out-of-fold scores of each detector with a fit. All have the same folds and labels."""
    wrong, groups = table["mismatch"].to_numpy(bool), pd.factorize(table["group"])[0]
    if not fitted.has_minimum_class_counts(wrong, groups):
        return {}
    scores = {
        name: cross_validate(name, detector.fit, table[name].to_list(), table["mismatch"], groups)
        for name, detector in OPTIONAL_DETECTORS.items()
        if detector.fit
    }
    features = fitted.extract_features(read_generations(table), *stack_readings(table))
    for name, feature_groups in {"fitted": fitted.GROUPS, "one pass": fitted.ONE_PASS}.items():
        scores[name] = fitted.predict_held_out({key: features[key] for key in feature_groups}, wrong, groups)
    return scores


def measure_scores(profile: Profile) -> Measurement:
    """A row per graded answer, with the columns that `read_scores` adds."""
    inputs = [measure_features(profile, name) for name in _list_sets(profile)]
    grader = find_grader(profile.scoring_grader, profile.plugins)

    def read_answers(features: Measurement) -> pd.DataFrame:
        generations, count = features.inputs[0], features.count_items()
        table = generations.read_rows(0, count).merge(features.read_rows(0, count), on=inside.KEYS)
        questions = generations.items.ordered
        correct = [grader.call(row.answer, questions[row.item]) for row in table.itertuples()]
        return table.assign(set=generations.settings["set"], mismatch=~pd.array(correct, dtype="boolean"))

    def compute(chunk: Chunk) -> pd.DataFrame:
        table = pd.concat(map(read_answers, inputs)).dropna(subset="mismatch").reset_index(drop=True)
        scores = {name: table[name] for name, detector in OPTIONAL_DETECTORS.items() if not detector.fit}
        scores |= _cross_validate_detectors(table)
        columns = table[["set", "id", "mismatch", "question_tokens", "follow_up_tokens"]]
        return columns.astype({"mismatch": bool}).join(pd.DataFrame(scores).astype(np.float32))

    settings = {"n": _get_run(profile).n, "grader": grader.version}
    return Measurement(profile, "baseline-scores", 1, settings, compute, inputs=inputs, reads_all=True)


def read_scores(profile: Profile) -> pd.DataFrame:
    """Read every detector's scores on the same answers.

    Args:
        profile: The profile. Its main model's first `QUESTION_COUNT` questions are read, from each of
            the last two of `inside.sets`.

    Returns:
        The rows of `inside.read_set`, with `set`, a column per optional detector, and `mismatch`: whether the
        grader of `score` rejects the answer. `lapeigvals`, `fitted` and `one pass` are cross-validated on
        those labels, and are absent if there are too few. `question_tokens` counts the prompt's tokens after
        the prefix that its chunk shares, and `follow_up_tokens` those that P(True) appends.
    """
    scores, run = measure_scores(profile).read().drop(columns="item"), _get_run(profile)
    answers = pd.concat(inside.read_set(profile, run, name).assign(set=name) for name in _list_sets(profile))
    # A plugin's detector can have the name of an optional one.
    answers = answers.drop(columns=list(OPTIONAL_DETECTORS), errors="ignore")
    return answers.merge(scores, on=["set", "id"], validate="1:1")
