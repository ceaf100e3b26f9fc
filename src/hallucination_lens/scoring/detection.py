"""Selecting the detectors of a scoring run, and supplying the inputs that they declare."""

from collections.abc import Sequence

import pandas as pd

from ..datasets.items import Question
from ..detectors.registry import BUILT_IN, get_declarations, score
from ..errors import LensError
from ..measurements.base import Measurement
from ..measurements.generation_rows import deserialize_generation
from ..measurements.questions import encode_question
from ..profile.pins import count_layers, get_loaded_model
from ..profile.schema import Profile
from .answers import SET_NAME, get_main_run
lazy from ..detectors.fitted import check_class_counts

_SAMPLE_KEYS = {"layer", *(f"inside.sampling.{key}" for key in ("samples", "temperature", "top_k", "top_p"))}


def select_detectors(
    profile: Profile, names: Sequence[str] | None, one_pass: bool, is_graded: bool
) -> tuple[list[str], list[str]]:
    """Return the detectors to run, and a summary line for each custom one that is left out by default."""
    selected, omissions = [], []
    for name, declared in get_declarations(names).items():
        if declared.fit and not is_graded:
            reason = "needs graded answers for its fit step, but no row can be graded"
        elif one_pass and declared.samples:
            reason = "needs samples, but --samples 0 or a one-pass detector draws none"
        elif one_pass and declared.samples is None and names is None:  # it may read samples
            omissions.append(f"Left out, since one pass draws no samples: {name}. --scores can name it.")
            continue
        else:
            selected.append(name)
            for parameter in ("layers", "attention") if declared.layers or declared.attention else ():
                declared.resolve_layers(parameter, count_layers(profile, get_main_run(profile).model))
            continue
        if names is not None:
            raise LensError(f"The detector {name!r} {reason}.")
        if name not in BUILT_IN:
            omissions.append(f"Left out: {name}. It {reason}.")
    return selected, omissions


def needs_samples(profile: Profile, names: Sequence[str]) -> bool:
    """Return whether a detector may read samples, or the user configured them."""
    declarations = get_declarations(names).values()
    return bool(profile._given_keys & _SAMPLE_KEYS) or any(d.samples is not False for d in declarations)


def run_detectors(
    measurement: Measurement,
    questions: Sequence[Question],
    rows: pd.DataFrame,
    names: Sequence[str],
    correct: pd.Series | None,
) -> tuple[pd.DataFrame, list[str]]:
    """Return the scores of the answered `rows`, and a summary line for each detector with a fit step."""
    declarations, by_id = get_declarations(names), {question.id: question for question in questions}
    row_questions, lines, labels = [by_id[row_id] for row_id in rows["id"]], [], {}
    if correct is not None and (fitted_names := [name for name in names if declarations[name].fit]):
        # Unlike `Question.group`, this keeps the repeats of a closed-book question in one fold.
        groups = pd.Series([question.context or question.text for question in row_questions], dtype=object)
        try:
            check_class_counts(~correct.dropna().to_numpy(bool), groups[correct.notna()].to_numpy())
            labels = {"wrong": ~correct, "groups": groups}
            lines.append(f"Cross-validated by passage: {', '.join(fitted_names)}.")
        except LensError as error:  # the other scores are still of use
            names = [name for name in names if name not in fitted_names]
            lines.append(f"Left out: {', '.join(fitted_names)}. {error}")
    model = prompts = None
    if any(declarations[name].needs_prompts for name in names):
        model = get_loaded_model(measurement.settings["model"])
        prompts = (encode_question(measurement.profile, model, SET_NAME, q) for q in row_questions)
    generations = map(deserialize_generation, rows.itertuples())
    scores = score(generations, names, model=model, prompts=prompts, **labels)
    return scores.reindex(range(len(rows))), lines
