"""Responses whose hallucinated character ranges are labelled: a user's table, Mu-SHROOM, or our own."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from ..errors import LensError
from ..utils.hashing import compute_digest
from ..utils.paths import get_data_directory
from ..utils.table_reader import DELIMITED_SUFFIXES, Table, is_blank, normalize_header, read_table
from ..utils.table_writer import unescape_formula
from .items import Question

_HEADERS = {
    "question": ("question", "prompt", "model_input"),
    "response": ("response", "model_output_text", "answer"),
    "spans": ("spans", "soft_labels", "hard_labels"),
}


class Span(TypedDict):
    """The characters from `start` up to `end`, which is excluded."""

    start: int
    end: int
    probability: float


@dataclass(frozen=True)
class LabelledResponse:
    """A response. A span's probability is the share of labellers who marked it as hallucinated."""

    question: Question
    response: str
    spans: tuple[Span, ...]
    weight: float = 1  # in a fit

    @property
    def id(self) -> str:
        return compute_digest(self.question.id, self.response)

    @property
    def labels(self) -> np.ndarray:
        """[character]: the probability of the span that covers it, or 0."""
        return spread_spans(self.spans, len(self.response))


@dataclass(frozen=True, eq=False)
class TokenReading:
    """One teacher-forced response, `text`, with an array entry for each of its tokens."""

    prompt: str
    text: str
    token_ids: np.ndarray
    ranges: np.ndarray
    """[token, 2]: start and end in `text`. Tokens that split one character share its range."""
    log_probs: np.ndarray
    entropies: np.ndarray
    states: np.ndarray
    """[token, d]: the sum of the selected layers' states, each scaled to unit RMS."""

    def spread_values(self, values: np.ndarray) -> np.ndarray:
        """Return [character]: the value of the token that covers it, or 0."""
        characters = np.zeros(len(self.text))
        for (start, end), value in zip(self.ranges, values, strict=True):
            characters[start:end] = value
        return characters

    def average_characters(self, values: np.ndarray) -> np.ndarray:
        """Return [token]: the mean of `values` [character] over its range."""
        sums, (starts, ends) = np.r_[0, values.cumsum()], self.ranges.T
        return np.asarray((sums[ends] - sums[starts]) / np.maximum(1, ends - starts)).clip(0, 1)


def spread_spans(spans: Iterable[Span], length: int) -> np.ndarray:
    """Return [character]: the largest probability among the `spans` that cover it, or 0."""
    values = np.zeros(length)
    for span in spans:
        covered = values[span["start"] : span["end"]]
        np.maximum(covered, span["probability"], out=covered)
    return values


def merge_spans(text: str, probabilities: np.ndarray, threshold: float) -> list[Span]:
    """Return each run of characters above `threshold`, without outer whitespace, and its mean probability."""
    bounds = np.flatnonzero(np.diff(probabilities > threshold, prepend=False, append=False))
    spans = []
    for start, end in bounds.reshape(-1, 2).tolist():
        start, end = end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
        if start < end:
            spans.append(
                Span(start=start, end=end, probability=round(float(probabilities[start:end].mean()), 4))
            )
    return spans


def _parse_span(value: Any, length: int) -> Span:
    numbers: list[Any]
    if isinstance(value, dict):
        numbers = [value["start"], value["end"], value.get("probability", value.get("prob", 1))]
    else:
        numbers = [] if isinstance(value, str) else [*value, 1]
    start, end, probability = map(float, numbers)  # the table reader keeps JSON numbers as text
    if not (0 <= start <= end <= length and start % 1 == end % 1 == 0 and 0 <= probability <= 1):
        raise ValueError(f"{value} needs integers 0 <= start <= end <= {length}, and a probability in [0, 1]")
    return Span(start=int(start), end=int(end), probability=float(probability))


def parse_spans(cell: Any, length: int) -> tuple[Span, ...]:
    """Validate a list of spans, or its JSON text, against a response of `length` characters."""
    try:
        values = json.loads(cell) if isinstance(cell, str) else cell
        if isinstance(values, dict | str):
            raise TypeError(f"{values!r:.100} is not a list")
        return tuple(_parse_span(value, length) for value in values)
    except (ValueError, TypeError, KeyError) as error:
        raise LensError(
            f"invalid spans ({error}). Expected a list such as "
            '[[0, 5]] or [{"start": 0, "end": 5, "probability": 0.8}].'
        ) from error


def read_labelled_responses(table: Table) -> list[LabelledResponse]:
    """Read the columns `question`, `response` and `spans`, or Mu-SHROOM's, and an optional `context`.

    A row with a blank `spans` cell is unlabelled, and is left out. `[]` labels a response as correct.
    """
    raw = read_table(table, list(_HEADERS.values()))
    columns = {normalize_header(name): cells for name, cells in raw.columns.items()}
    questions, responses, span_cells = (
        next(columns[name] for name in map(normalize_header, headers) if name in columns)
        for headers in _HEADERS.values()
    )
    contexts = columns.get("context", columns.get("passage", [None] * len(questions)))
    labelled, is_escaped = [], "answercutoff" in columns and raw.suffix in DELIMITED_SUFFIXES
    for location, question, response, cell, context in zip(
        raw.locations, questions, responses, span_cells, contexts, strict=True
    ):
        if is_blank(cell):
            continue
        if is_blank(question) or is_blank(response):
            raise LensError(f"{raw.name}, {location}: the question or the response is empty.")
        if not raw.is_typed:  # `score` escapes formulas, which would shift the ranges
            response = unescape_formula(response, is_escaped)
        try:
            spans = parse_spans(cell, len(str(response)))
        except LensError as error:
            raise LensError(f"{raw.name}, {location}: {error}") from error
        context = None if is_blank(context) else str(context)
        labelled.append(LabelledResponse(Question(str(question), context=context), str(response), spans))
    return labelled


def load_synthetic_responses() -> list[LabelledResponse]:
    """Return the project's own responses with planted errors, which a language model wrote and labelled."""
    return read_labelled_responses(get_data_directory() / "labels" / "spans.jsonl")
