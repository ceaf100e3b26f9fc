"""Beyond both papers: readings of the answers, and the held-out predictions of detectors fitted on them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..detectors.registry import BUILT_IN, score
from ..generation import gram_matrix
from ..measurements.base import Measurement
from ..measurements.generation_rows import (
    drop_skipped_rows,
    read_generations,
    serialize_reading,
    stack_readings,
)
from ..measurements.generations import measure_generations
from ..measurements.items import Chunk
from ..measurements.questions import encode_question, get_default_sampling
from ..profile.pins import get_loaded_model, resolve_model_spec
from ..profile.schema import Profile, Run
from ..utils.hashing import compute_digest
from . import inside, known_facts
lazy from ..detectors import fitted
lazy from ..methods.readings import compute_readings
lazy from ..methods.sampler import generate

LABEL_COUNTS = (25, 50, 100, 200, 400, 800, 1600, 3200, 6400)
"""The training set sizes of the learning curve."""
DRAWS = 3
"""The number of random training sets of each size."""

type Split = tuple[ArrayLike, ArrayLike | None]


def is_development(groups: pd.Series) -> pd.Series:
    """Assign groups to the development half, on which every design choice was made, by their hash.

    Args:
        groups: Ids of passages, questions or facts.

    Returns:
        A boolean mask. False is the test half.
    """
    return groups.map(lambda group: int(compute_digest("half", group), 16) % 2 == 0).astype(bool)


def measure_readings(generations: Measurement) -> Measurement:
    """A row per answer, with the `curves` and `states` of its `Reading`, flattened. They do not ship."""
    profile, settings = generations.profile, generations.settings

    def compute(chunk: Chunk) -> pd.DataFrame:
        model = get_loaded_model(settings["model"])
        table = drop_skipped_rows(chunk.read_input_rows(generations))
        prompts = [encode_question(profile, model, settings["set"], chunk[item]) for item in table["item"]]
        answers = [generation.answer.token_ids for generation in read_generations(table)]
        rows = map(serialize_reading, compute_readings(model, prompts, answers))
        return table[inside.KEYS].join(pd.DataFrame(rows, columns=["curves", "states"]))

    return Measurement(profile, "readings", 1, {}, compute, generations.items, [generations], ships=False)


def _extract_features(answers: pd.DataFrame) -> dict[str, np.ndarray]:
    readings = stack_readings(answers) if "curves" in answers else (None, None)
    return fitted.extract_features(list(answers["generation"]), *readings)


def predict_splits(
    answers: pd.DataFrame, features: fitted.Features, groups: Sequence[str], splits: Iterable[Split]
) -> np.ndarray:
    """Fit a detector on each split's training rows, and predict its test rows.

    Args:
        answers: A row per answer, with the columns `wrong` and `group`.
        features: An array [answer, feature] per feature group.
        groups: The feature groups to fit on.
        splits: Pairs (train, test) of masks or row indices. A test of None cross-validates within train.

    Returns:
        The probability of error [answer]. It is NaN in rows that no split predicts, and a split
        with too few right or wrong training answers predicts none.
    """
    wrong, passages = answers["wrong"].to_numpy(), answers["group"].to_numpy()
    probabilities = np.full(len(answers), np.nan)
    for train, test in splits:
        train = np.asarray(train)
        if not fitted.has_minimum_class_counts(wrong[train], passages[train]):
            continue
        training_set = fitted.select_feature_rows(features, train, groups), wrong[train], passages[train]
        if test is None:
            probabilities[train] = fitted.predict_held_out(*training_set)
        else:
            test, stack = np.asarray(test), fitted.Stack.fit(*training_set)
            probabilities[test] = stack(fitted.select_feature_rows(features, test))
    return probabilities


def predict_experiments(table: pd.DataFrame, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """Run the experiments with fitted detectors. No fit sees a label of the test half.

    Args:
        table: A row per answer, with `generation`, `curves`, `states`, `wrong`, `group`, `set`
            and `development`.
        seed: Seeds the training sets of the learning curve.

    Yields:
        Each experiment's name, and its result from `predict_splits`.
    """
    features, all_groups = _extract_features(table), fitted.GROUPS
    predict = partial(predict_splits, table, features)
    development, test = table["development"], ~table["development"]
    held_out, cross_validation = (development, test), (development, None)

    # The two detectors, and their feature ablations.
    yield "fitted", predict(all_groups, [held_out, cross_validation])
    yield "one pass", predict(fitted.ONE_PASS, [held_out, cross_validation])
    for group in all_groups:
        yield f"only {group}", predict([group], [held_out])
        yield f"without {group}", predict([other for other in all_groups if other != group], [held_out])

    # Transfer: train on the other data sets, or only on the one that is evaluated.
    set_masks = [table["set"] == name for name in table["set"].unique()]
    leave_one_set_out = [(development & ~in_set, test & in_set) for in_set in set_masks]
    within_set = [(development & in_set, rows) for in_set in set_masks for rows in (test & in_set, None)]
    yield "other sets", predict(all_groups, leave_one_set_out)
    yield "own set", predict(all_groups, within_set)

    # The learning curve, on nested random training sets.
    for draw in range(DRAWS):
        order = np.random.default_rng([seed, draw]).permutation(np.flatnonzero(development))
        for count in LABEL_COUNTS:
            if count < len(order):
                yield f"labels={count} draw={draw}", predict(all_groups, [(order[:count], test)])

    # The probe's depth is a hyperparameter, so it is compared within the development half.
    states = stack_readings(table)[1]
    for depth in range(states.shape[1]):
        variant = features | {"probe": states[:, depth].astype(np.float64)}
        yield f"probe depth={depth}", predict_splits(table, variant, all_groups, [cross_validation])


def _get_run(profile: Profile) -> Run:
    return profile.inside.runs[0].at_most(profile.better.questions_n)


def _read_answers(profile: Profile) -> pd.DataFrame:
    run = _get_run(profile)
    table = pd.concat(inside.read_set(profile, run, name).assign(set=name) for name in profile.inside.sets)
    return table.assign(development=is_development(table["group"])).reset_index(drop=True)


def _list_readings(profile: Profile) -> list[Measurement]:
    run = _get_run(profile)
    return [measure_readings(measure_generations(profile, run, name)) for name in profile.inside.sets]


def _join_readings(answers: pd.DataFrame, readings: Sequence[Measurement]) -> pd.DataFrame:
    table = pd.concat(
        measurement.read_rows(0, measurement.count_items()).assign(set=measurement.inputs[0].settings["set"])
        for measurement in readings
    )
    return answers.merge(table, on=["set", *inside.KEYS], validate="1:1")


def measure_predictions(profile: Profile) -> Measurement:
    """A row per question of the main model's sets, with a column per experiment of `predict_experiments`."""
    readings = _list_readings(profile)

    def compute(chunk: Chunk) -> pd.DataFrame:
        table = _join_readings(_read_answers(profile), readings)
        experiments = predict_experiments(table, profile.seed)
        columns = {name: probabilities.astype(np.float16) for name, probabilities in experiments}
        return table[["set", "id"]].assign(**columns)

    inputs = [*readings, *(inside.measure_grades(measurement.inputs[0]) for measurement in readings)]
    settings, rules = {"n": _get_run(profile).n}, inside.list_detector_rules(predict_experiments)
    return Measurement(
        profile, "predictions", 1, settings, compute, inputs=inputs, reads_all=True, rules=rules
    )


def read_features(profile: Profile) -> dict[str, np.ndarray]:
    """Read the features of the rows of `read_predictions`, in the same order.

    Args:
        profile: The profile. With `allow_large_runs`, missing readings are computed.

    Returns:
        An array [answer, feature] per feature group. Readings do not ship, so "lens" and "probe" are
        present only if the readings are cached or `profile.allow_large_runs` is true.
    """
    answers, readings = _read_answers(profile), _list_readings(profile)
    if profile.allow_large_runs or not any(measurement.list_missing_chunks() for measurement in readings):
        answers = _join_readings(answers, readings)
    return _extract_features(answers)


def read_predictions(profile: Profile) -> pd.DataFrame:
    """Read the stored results of `predict_experiments`.

    Args:
        profile: The profile.

    Returns:
        The main model's rows of `inside.read_set` for every set, with `set`, `development`, and a column
        of probabilities per experiment. A development row's probability comes from cross-validation.
    """
    predictions = measure_predictions(profile).read().drop(columns="item")
    predictions = predictions.astype(dict.fromkeys(predictions.columns[2:], np.float64))
    return _read_answers(profile).merge(predictions, on=["set", "id"], validate="1:1")


def sampled_facts(profile: Profile) -> Measurement:
    """Measure the built-in detectors on the main model's known facts.

    Args:
        profile: The profile.

    Returns:
        A row per prompt of the test half, and a column per detector. An answer ends with its sentence,
        or after `profile.known_facts.max_new_tokens` tokens.
    """
    run = profile.known_facts.runs[0].at_most(profile.better.n)
    model_spec, graded = resolve_model_spec(profile, run.model), known_facts.measure_grades(profile, run)
    max_new_tokens = profile.known_facts.max_new_tokens
    sampling = replace(get_default_sampling(profile), max_new_tokens=max_new_tokens, stop=("\n", ". "))

    def compute(chunk: Chunk) -> pd.DataFrame:
        table = known_facts.select_known_prompts(chunk, graded)
        table = table[~is_development(table["item"])].reset_index(drop=True)
        prompts = [chunk[row.item].prompts[row.template] for row in table.itertuples()]
        generations = generate(get_loaded_model(model_spec), prompts, sampling, ids=list(table["id"]))
        return table[inside.KEYS].join(score(generations, BUILT_IN).astype(np.float32))

    settings = {"sampling": sampling, "detectors": BUILT_IN}
    rules = inside.list_detector_rules(gram_matrix)
    return Measurement(profile, "sampled-facts", 1, settings, compute, graded.items, [graded], rules=rules)
