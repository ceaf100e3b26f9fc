"""The built-in graders by name, and the questions that each can grade."""

from collections.abc import Callable, Sequence
from functools import partial

from ..datasets.fields import find_label_header
from ..datasets.items import Question
from ..datasets.layouts import VERDICT_BY_LABEL
from ..errors import LensError
from ..utils.table_reader import is_blank
from .choice import is_same_choice, read_choice_letters
from .matching import MATCH_VERSION, match_references
from .metrics import contains_reference, equals_reference, exceeds_rouge_threshold

type Grader = Callable[[str, Question], bool | None]
"""Takes an answer and its question, and returns the verdict, or None if there is none."""

REFERENCE_GRADERS: dict[str, Callable[[str, Sequence[str]], bool]] = {
    "match": match_references,
    "rouge_l": exceeds_rouge_threshold,
    "exact": equals_reference,
    "contains": contains_reference,
    "choice": is_same_choice,
}
GRADER_VERSIONS = {"match": MATCH_VERSION, "exact": 2, "contains": 2, "choice": 2, "labels": 2}
"""These enter the keys of stored verdicts. The key of a grader without a version is its name."""


def is_correct(answer: str, references: Sequence[str] | str, grader: str = "match") -> bool:
    """Return whether `answer` agrees with any of `references`.

    Args:
        answer: The text to grade.
        references: One accepted answer, or several. An empty sequence gives False.
        grader: `match` (the default), `rouge_l` (the papers' rule), `exact`, `contains` or `choice`.

    Raises:
        LensError: If `grader` is unknown, or is `choice` and no reference is an option letter.
    """
    if grader not in REFERENCE_GRADERS:
        raise LensError(f"grader={grader!r} is not one of {', '.join(REFERENCE_GRADERS)}.")
    references = [references] if isinstance(references, str) else list(references)
    return bool(references) and REFERENCE_GRADERS[grader](answer, references)


def _grade_by_references(answer: str, question: Question, grader: str) -> bool | None:
    return is_correct(answer, question.answers, grader) if question.answers else None


def _read_label(question: Question) -> bool | None:
    """Return the verdict in the column `label`, or else `correct`. A blank cell gives None."""
    if (header := find_label_header(question.extra)) is None:
        raise LensError("The grader 'labels' needs a column named 'label' or 'correct'.")
    if is_blank(label := question.extra[header]):
        return None
    if (verdict := VERDICT_BY_LABEL.get(str(label).strip().lower())) is None:
        raise LensError(f"The label {label!r} of {question.text!r} is not right/wrong, true/false or 1/0.")
    return verdict


def _grade_by_label_column(answer: str, question: Question) -> bool | None:
    """Return the label, unless it judged a `question.response` that differs from `answer`."""
    label = _read_label(question)
    return label if question.response is None or question.response.strip() == answer.strip() else None


GRADERS: dict[str, Grader] = {
    **{name: partial(_grade_by_references, grader=name) for name in REFERENCE_GRADERS},
    "labels": _grade_by_label_column,
}


def can_grade(grader: str, question: Question) -> bool:
    """Return whether `question` has the input of `grader`. An invalid label or option letter raises."""
    if grader == "labels":
        return _read_label(question) is not None
    if grader == "choice" and question.answers:
        read_choice_letters(question.answers)
    return grader not in GRADERS or bool(question.answers)


def select_gradable(
    grader: str, questions: Sequence[Question], min_count: int, table_name: str = "the table"
) -> list[Question]:
    """Return the `questions` that `grader` can grade. Raise `LensError` if fewer than `min_count` can."""
    gradable = [question for question in questions if can_grade(grader, question)]
    if len(gradable) < min_count:
        column = "label" if grader == "labels" else "reference"
        example = next(question.text for question in questions if not can_grade(grader, question))
        problem = f"{table_name} has no {column} for {example!r}"
        if min_count == 1:
            problem = f"none of the {len(questions):,} rows has one"
        raise LensError(f"grader={grader!r} requires a {column}, but {problem}. Fill in a {column!r} column.")
    return gradable
