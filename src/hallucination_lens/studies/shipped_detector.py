"""The detector that ships: greedy answers under the defaults of `score`, and a probe fitted on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..datasets.items import Question
from ..detectors.registry import GREEDY_ONLY, score
from ..grading.metrics import ROUGE_THRESHOLD, SIMILARITY_THRESHOLD
from ..measurements.base import Measurement
from ..measurements.generation_rows import drop_skipped_rows, read_generations, stack_readings
from ..measurements.generations import DEFAULT_ARM, DecodedArms, measure_generations
from ..measurements.items import Chunk
from ..measurements.questions import build_question_items, get_default_sampling
from ..profile.schema import Profile
from . import inside
from .better import DRAWS, LABEL_COUNTS, is_development
lazy from ..detectors import fitted
lazy from ..detectors.state_probe import Design, TrainingSet, list_answer_designs, list_question_designs
lazy from ..engine.model import Model
lazy from ..methods.sampler import generate

QUESTION_COUNTS = {"development": 600, "test": 400}
"""The most questions of each set, in each half."""
OTHER_LABELS = ("low_rouge_l", "dissimilar", "inexact")


def measure_answers(profile: Profile, set_name: str, half: str) -> Measurement:
    """A row per question of one half of a set: the greedy answer with its states. They do not ship."""
    run = profile.inside.runs[0].at_most(QUESTION_COUNTS[half])
    items = build_question_items(profile, set_name, run.n)

    def load_questions() -> list[Question]:
        is_selected = is_development(pd.Series([q.group for q in items.ordered])) == (half == "development")
        return [question for question, selected in zip(items.ordered, is_selected, strict=True) if selected]

    study = profile.inside.model_copy(update={"grader": profile.scoring_grader})
    profile = profile.model_copy(update={"chat": profile.chat.apply_scoring_default(), "inside": study})
    sampling = replace(get_default_sampling(profile), samples=0)

    def decode(model: Model, prompts: Sequence[list[int]], ids: Sequence[str]) -> DecodedArms:
        generations = generate(model, prompts, sampling, ids=ids, read="states")
        return enumerate({DEFAULT_ARM: generation} for generation in generations)

    half_items = replace(items, version=f"{items.version} {half}", load=load_questions)
    return measure_generations(
        profile, run, set_name, "state-answers", decode, sampling=sampling, items=half_items
    )


def list_answers(profile: Profile) -> list[Measurement]:
    return [measure_answers(profile, name, half) for half in QUESTION_COUNTS for name in profile.inside.sets]


def _measure_grades(answers: Measurement) -> Measurement:
    return replace(inside.measure_grades(answers), name="state-grades", ships=False)


def _read_answers(profile: Profile) -> tuple[pd.DataFrame, TrainingSet]:
    """Return a row per graded answer with its labels and baselines, and the same rows' features."""
    tables = []
    for answers in list_answers(profile):
        if count := answers.count_items():
            rows = drop_skipped_rows(answers.read_rows(0, count)).assign(set=answers.settings["set"])
            tables.append(rows.merge(_measure_grades(answers).read_rows(0, count), on=inside.KEYS))
    rows = pd.concat(tables).dropna(subset="correct").reset_index(drop=True)
    generations = read_generations(rows)
    table = rows[["set", "id", "group", "answer", "finished"]].assign(
        development=is_development(rows["group"]),
        wrong=~rows["correct"].astype(bool),
        low_rouge_l=rows["rouge_l"] <= ROUGE_THRESHOLD,
        dissimilar=rows["similarity"] <= SIMILARITY_THRESHOLD,
        inexact=~rows["exact"],
    )
    features = stack_readings(rows)[1], fitted.extract_features(generations)["likelihood"]
    data = TrainingSet(*features, table["wrong"].to_numpy(), table["group"].to_numpy())
    return table.join(score(generations, GREEDY_ONLY).astype(np.float32)), data


def _run_experiments(table: pd.DataFrame, data: TrainingSet, seed: int) -> Iterator[tuple[str, Any, Any]]:
    """Yield a column's name, a mask of rows, and their values. No fit or choice sees a test label."""
    development, test = table["development"].to_numpy(), ~table["development"].to_numpy()
    training = data.select_rows(development)
    candidates = training.cross_validate(list_answer_designs())
    design = training.select_design(candidates)
    yield from ((f"candidate: {name}", development, values) for name, values in candidates.items())
    yield "design", slice(None), str(design)
    yield "detector", development, training.predict_held_out(design)

    def predict(
        name: str, design: Design, train: np.ndarray, rows: np.ndarray, labels: str = "wrong"
    ) -> Iterator[Any]:
        subset = replace(data, wrong=table[labels].to_numpy()).select_rows(train)
        if rows.any() and subset.is_sufficient:
            yield name, rows, subset.fit_stack(design)(data.select_rows(rows).extract_features(design))

    yield from predict("detector", design, development, test)
    yield from predict("likelihood alone", Design(), development, test)
    question_design = training.select_design(training.cross_validate(list_question_designs()))
    yield from predict("question alone", question_design, development, test)

    for labels in OTHER_LABELS:
        yield from predict(f"fitted to {labels}", design, development, test, labels)

    for name in table["set"].unique():
        in_set = (table["set"] == name).to_numpy()
        yield from predict(f"fitted on {name}", design, development & in_set, test)
        if (others := data.select_rows(development & ~in_set)).is_sufficient:
            other_design = others.select_design(others.cross_validate(list_answer_designs()))
            yield from predict("other sets", other_design, development & ~in_set, test & in_set)

    for draw in range(DRAWS):
        order = np.random.default_rng([seed, draw]).permutation(np.flatnonzero(development))
        for count in (count for count in LABEL_COUNTS if count < len(order)):
            yield from predict(f"labels={count} draw={draw}", design, order[:count], test)


def measure_predictions(profile: Profile) -> Measurement:
    """Measure a probe's probabilities of error, on greedy answers under the defaults of `score`.

    Args:
        profile: The profile. Its main model answers up to `QUESTION_COUNTS` questions of each set.

    Returns:
        A row per graded answer, with `set`, `group`, `development` and the detectors that need no samples.
        The labels are `wrong`, from the grader of `score`, and `low_rouge_l`, `dissimilar` and `inexact`.
        With enough labels to fit on, `design` names the chosen design, and these columns hold probabilities:
        `detector`, which is cross-validated on development rows; `candidate: DESIGN` on those rows; and on
        test rows `likelihood alone`, `question alone`, `fitted to LABELS`, `fitted on SET`, `other sets` and
        `labels=N draw=I`.
    """
    answers = list_answers(profile)

    def compute(chunk: Chunk) -> pd.DataFrame:
        table, data = _read_answers(profile)
        columns: dict[str, np.ndarray] = {}
        if data.select_rows(table["development"].to_numpy()).is_sufficient:
            for name, rows, values in _run_experiments(table, data, profile.seed):
                dtype = {"design": object, "detector": np.float64}.get(name, np.float16)
                columns.setdefault(name, np.full(len(table), np.nan, dtype))[rows] = values
        return table.join(pd.DataFrame(columns, index=table.index))

    inputs, settings = [*answers, *map(_measure_grades, answers)], {"n": [table.items.n for table in answers]}
    return Measurement(profile, "detector-predictions", 1, settings, compute, inputs=inputs, reads_all=True)


def fit_general_detector(profile: Profile, settings: dict[str, Any]) -> fitted.FittedDetector:
    """Return the detector behind the column `detector` of `measure_predictions`, valid for `settings`."""
    (table, data), predictions = _read_answers(profile), measure_predictions(profile).read()
    development = table["development"].to_numpy()
    (design,) = (design for design in list_answer_designs() if str(design) == predictions["design"][0])
    return fitted.FittedDetector(
        settings=settings,
        stack=data.select_rows(development).fit_stack(design),
        held_out_probabilities=predictions["detector"][development].tolist(),
        held_out_wrong=table["wrong"][development].tolist(),
        is_general=True,
    )
