"""Scoring a table of questions: read it, generate answers, grade and score them, and summarise."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..datasets.items import Question
from ..datasets.readers import QuestionTable, read_question_table
from ..errors import LensError
from ..grading.graders import select_gradable
from ..measurements.generation_rows import (
    deserialize_generation,
    drop_skipped_rows,
    read_generations,
    stack_readings,
)
from ..profile.model_selection import ModelArgument, build_scoring_profile
from ..profile.plugins import find_grader
from ..profile.schema import Profile
from ..utils.table_reader import Table
from .answer_cache import read_answers
from .answer_styles import STYLE_COLUMN, resolve_profile
from .answers import get_detector_settings, get_main_run, measure_answers
from .detection import needs_samples, run_detectors, select_detectors
from .output import append_input_columns, summarize_scores
from .responses import REASONING_COLUMN, list_answered_questions
from .spans import describe_spans, find_answer_spans, resolve_span_probe
lazy from ..detectors.abstention import decide_abstentions, describe_decisions, describe_threshold
lazy from ..detectors.fitted import (
    MIN_GROUPS_PER_CLASS,
    Features,
    FittedDetector,
    check_class_counts,
    check_error_rate,
    extract_features,
    extract_state_features,
)
lazy from ..detectors.span_probe import SpanProbe
lazy from ..engine.model import Model

DEFAULT_ERROR_RATE = 0.1
_BATCH_ROWS = 2000


def _ignores_responses(columns: Mapping[str, str] | None) -> bool:
    return (columns or {}).get("response") == ""


def _read_input(
    table: Table, grader: str, columns: Mapping[str, str] | None, encoding: str | None
) -> QuestionTable:
    """Read the table once, and print which column each field came from."""
    source = read_question_table(table, columns, encoding)
    print(*source.describe(reads_labels=grader == "labels"), sep="\n", file=sys.stderr)
    if _ignores_responses(columns) and grader == "labels":
        raise LensError(
            "grader='labels' cannot grade new answers with the labels of ignored responses. "
            "Score the file with another grader, and label that output."
        )
    return source


def _list_questions(source: QuestionTable, profile: Profile) -> list[Question]:
    if "response" not in source.headers:
        return source.questions
    return list_answered_questions(source, is_reasoning=profile.answer_style == "reasoning")


def _extract_features(rows: pd.DataFrame, state_groups: Sequence[str] = ()) -> Features:
    curves, states = stack_readings(rows)
    state_features = {group: extract_state_features(states, group) for group in state_groups}
    return extract_features(read_generations(rows), curves, states) | state_features


def _has_gradable_questions(profile: Profile, questions: Sequence[Question]) -> bool:
    """Return whether any question can be graded. Raise LensError if none can, and a grader was chosen."""
    grader = profile.scoring_grader
    is_default = grader == "match" and profile.inside.grader != grader
    return bool(select_gradable(grader, questions, min_count=0 if is_default else 1))


def _grade_answers(profile: Profile, questions: Sequence[Question], rows: pd.DataFrame) -> pd.Series:
    """Return a verdict per row, or NA if there is none or the row's reasoning was cut off."""
    grade, by_id = find_grader(profile.scoring_grader, profile.plugins).call, {q.id: q for q in questions}

    def grade_row(row: Any) -> Any:
        answer, question = deserialize_generation(row).answer, by_id[row.id]
        if answer.reasoning_cut_off:
            return None
        # A label judges the answer of a supplied response, without its trace.
        return grade(answer.text, replace(question, response=question.response and answer.text))

    return pd.Series(list(map(grade_row, rows.itertuples())), dtype="boolean")


def _check_training_size(grader: str, questions: Sequence[Question]) -> None:
    """Raise LensError if no outcome of generation could give enough right and wrong answers."""
    groups = np.array([question.group for question in questions])
    if grader == "labels":
        grade = find_grader(grader, []).call
        check_class_counts(np.array([not grade(q.response or "", q) for q in questions]), groups)
    elif len(questions) < 2 * MIN_GROUPS_PER_CLASS or len(set(groups)) < MIN_GROUPS_PER_CLASS:
        raise LensError(
            f"Fitting needs {2 * MIN_GROUPS_PER_CLASS} or more gradable questions, on "
            f"{MIN_GROUPS_PER_CLASS} or more passages if they have any. "
            f"The table has {len(questions):,}, in {len(set(groups)):,} groups."
        )


def fit_detector(
    table: Table,
    profile: Profile | Model | None = None,
    one_pass: bool = False,
    *,
    model: ModelArgument | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
) -> FittedDetector:
    """Fit a detector on the graded answers: the table's responses, or else the model's own.

    Args:
        table: Questions, as in `read_questions`, with references or labels, and optional responses.
        profile: Selects the model, answer style, layer, prompts, sampling and grader. Default: the book's.
        one_pass: Whether to draw no samples, both now and when the detector is used. Default: False.
        model: A `Model`, a hub name or a directory, in place of the profile's main model.
        columns: Maps fields to column headers, as in `read_questions`. Default: detected.
        encoding: The file's encoding. Default: detected.

    Returns:
        The detector, for `score_questions` with the same settings.

    Raises:
        LensError: If the table or a setting is invalid, or there are too few right or wrong answers.
    """
    profile = build_scoring_profile(profile, model)
    grader = profile.scoring_grader
    source = _read_input(table, grader, columns, encoding)
    profile = resolve_profile(profile, source, one_pass or not profile.inside.sampling.samples)
    questions = select_gradable(grader, _list_questions(source, profile), min_count=1)
    _check_training_size(grader, questions)
    measurement = measure_answers(profile, questions, read=True)
    rows = drop_skipped_rows(read_answers(measurement, questions))
    correct = _grade_answers(profile, questions, rows).dropna()
    if correct.empty:
        raise LensError("No answer could be graded, so there is nothing to fit on.")
    rows, settings = rows.loc[correct.index], get_detector_settings(measurement)
    return FittedDetector.fit(
        _extract_features(rows), ~correct.to_numpy(bool), rows["group"].to_numpy(), settings
    )


def _score_rows(
    rows: pd.DataFrame, detector_scores: pd.DataFrame, fitted: FittedDetector | None, has_reasoning: bool
) -> pd.DataFrame:
    """Score answered rows in batches, to bound memory. No rows still give every column."""
    tables = []
    for start in range(0, len(rows) or 1, _BATCH_ROWS):
        batch = rows[start : start + _BATCH_ROWS]
        scores = detector_scores.loc[batch.index].copy()
        scores["answer_cut_off"] = ~batch["finished"].astype("boolean")
        if fitted:
            scores["error_probability"] = (
                fitted.stack(_extract_features(batch, fitted.state_groups)) if len(batch) else np.nan
            )
        if has_reasoning:
            generations = read_generations(batch)
            is_cut_off = [generation.answer.reasoning_cut_off for generation in generations]
            scores.loc[is_cut_off, scores.columns.drop("answer_cut_off")] = np.nan  # they describe the trace
            scores[REASONING_COLUMN] = [generation.answer.reasoning for generation in generations]
            scores["reasoning_cut_off"] = pd.array(is_cut_off, "boolean")
        tables.append(scores)
    return pd.concat(tables)


def _build_output(source: QuestionTable, answers: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Return a row per question: its text, its row of `results`, and the reason if it was skipped."""
    output = pd.DataFrame({"question": [q.text for q in source.questions], "id": answers["id"]})
    output = output.merge(results, how="left", validate="1:1").drop(columns="id")
    if len(results) < len(answers):
        subject = "" if "response" in source.headers else "The prompt "  # a response's reason names its own
        output["skipped"] = subject + answers["skipped"] + "."
    return output


def score_questions(
    table: Table,
    profile: Profile | Model | None = None,
    detectors: Sequence[str] | None = None,
    fitted: FittedDetector | None = None,
    error_rate: float = DEFAULT_ERROR_RATE,
    *,
    model: ModelArgument | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    spans: bool | SpanProbe = False,
) -> pd.DataFrame:
    """Score how likely each answer is wrong: the table's response, or else the main model's own answer.

    Results are cached per question and response, so a later call computes only the missing ones.

    Args:
        table: Questions, as in `read_questions`. References, passages and responses are optional.
        profile: Selects the model, answer style, layer, prompts, sampling and grader. Default: the book's.
        detectors: Detector names. Default: all that can run, except `detectors.OPTIONAL_DETECTORS`.
            Samples are drawn only if one needs them.
        fitted: A fitted detector, which adds the columns `error_probability` and `decision`.
        error_rate: With `fitted`, the target among the answers that are kept. Default: 0.1.
        model: A `Model`, a hub name or a directory, in place of the profile's main model.
        columns: Maps fields to column headers, as in `read_questions`. Default: detected.
        encoding: The file's encoding. Default: detected.
        spans: True for the model's shipped span probe, or a `SpanProbe`. It adds the column `spans`: lists
            of `start`, `end` and `probability`, for the doubtful characters of `answer`.

    Returns:
        A row per question, in order, with `question`, `answer`, a column per detector, `answer_cut_off`
        and the table's other columns. `correct` is added if any row can be graded, `skipped` if a row
        cannot run, `reasoning` and `reasoning_cut_off` if there are traces, and `answer_style` unless it
        is "short". `attrs["summary"]` holds a text summary.

    Raises:
        LensError: If the table, a setting or a detector name is invalid, `fitted` was fitted with
            other settings, or `spans` selects no probe for the model.
    """
    profile = build_scoring_profile(profile, model)
    probe = resolve_span_probe(profile, spans) if spans else None
    one_pass = not profile.inside.sampling.samples or (fitted is not None and fitted.is_one_pass)
    if fitted:
        check_error_rate(error_rate)
    elif error_rate != DEFAULT_ERROR_RATE:
        raise LensError(f"error_rate={error_rate} requires a fitted detector, but fitted is None.")
    source = _read_input(table, profile.scoring_grader, columns, encoding)
    is_graded = _has_gradable_questions(profile, source.questions)
    detector_names, omissions = select_detectors(profile, detectors, one_pass, is_graded)
    unsampled = None
    if not (one_pass or fitted or needs_samples(profile, detector_names)):
        unsampled = resolve_profile(profile, source, one_pass=True)
    profile = resolve_profile(profile, source, one_pass, fitted.settings if fitted else None)
    questions = _list_questions(source, profile)
    measurement = measure_answers(
        profile, questions, "states" if fitted and fitted.state_groups else bool(fitted)
    )
    if fitted:
        fitted.check(get_detector_settings(measurement), get_main_run(profile).model)

    substitute = measure_answers(unsampled, questions, read=False) if unsampled else None
    answers = read_answers(measurement, questions, substitute)
    rows = drop_skipped_rows(answers).reindex(columns=answers.columns.union(["answer", "finished"]))
    results = rows[["id", "answer"]].copy()
    if is_graded:
        results["correct"] = _grade_answers(profile, questions, rows)
    has_reasoning = profile.answer_style == "reasoning" or ("traces" in rows and rows["traces"].notna().any())
    scores, notes = run_detectors(measurement, questions, rows, detector_names, results.get("correct"))
    output = _build_output(source, answers, results.join(_score_rows(rows, scores, fitted, has_reasoning)))
    if profile.answer_style != "short":
        output[STYLE_COLUMN] = profile.answer_style

    lines = summarize_scores(output, answers["group"], profile.scoring_grader)
    lines += omissions + notes
    if fitted:
        output["decision"] = decide_abstentions(fitted, output["error_probability"], error_rate)
        lines.append(describe_threshold(fitted, error_rate))
        lines.append(describe_decisions(output["decision"], output.get("correct"), answers["group"]))
    if probe:
        output["spans"] = find_answer_spans(profile, probe, questions, output["answer"])
        lines.append(describe_spans(output))
    output = append_input_columns(output, source, has_stale_labels=_ignores_responses(columns))
    output.attrs["summary"] = "\n".join(lines)
    return output
