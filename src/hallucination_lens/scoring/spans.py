"""Token-level scores of responses, fitting a span probe, and the `spans` column of scored answers."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from ..datasets.items import Question
from ..datasets.loader import load_span_training_set
from ..datasets.spans import LabelledResponse, read_labelled_responses
from ..engine.hub import find_revision
from ..errors import LensError
from ..measurements.base import Measurement
from ..measurements.items import Chunk, Items
from ..profile.pins import get_loaded_model, get_model_instance, resolve_model_spec, resolve_revision
from ..profile.schema import Profile
from ..utils.hashing import compute_digest
from ..utils.table_reader import Table, is_blank
from .answers import get_main_run
lazy from ..detectors.span_probe import (
    SpanProbe,
    check_training_set,
    describe_missing_probe,
    find_shipped_probe,
    select_layers,
)
lazy from ..engine.model import Model, Prompt
lazy from ..engine.targets import encode_continuation
lazy from ..methods.token_readings import encode_plain_question, read_labelled_tokens, read_tokens

TOKEN_COLUMNS = ("response", "token", "token_id", "start", "end", "log_prob", "entropy", "probability")


def score_tokens(
    model: Model,
    prompts: Sequence[Prompt | Question],
    responses: Sequence[str],
    probe: SpanProbe | None = None,
) -> pd.DataFrame:
    """Teacher-force each response after its prompt, and score each of its tokens.

    Args:
        model: A loaded model. It need not be the one that wrote the responses.
        prompts: Texts or token ids, which are used as they are, or `Question` objects, which get the
            prompt that probes are fitted with: the question in the model's chat template.
        responses: One text for each prompt.
        probe: A span probe. Default: the one that ships for `model`. If there is none, a warning says how
            to fit one, and `probability` and `is_doubtful` are missing values.

    Returns:
        A row per token, in order: the index of its `response`; its text `token`, which is
        `response[start:end]`; `token_id`; `log_prob`; the `entropy` of the distribution that predicted it,
        in nats; the `probability` that it is hallucinated; and `is_doubtful`, if that exceeds the probe's
        threshold. Tokens that split one character share its range.

    Raises:
        LensError: If a response is empty or too long, or `probe` was fitted for another model.
    """
    model = model.get_snapshot()
    revision = model.revision
    if probe:
        probe.check_model(model.name, revision)
    elif not (probe := find_shipped_probe(revision)):
        warnings.warn(describe_missing_probe(model.name), stacklevel=2)
    if not isinstance(prompts, str):  # `read_tokens` rejects one string
        prompts = [encode_plain_question(model, p) if isinstance(p, Question) else p for p in prompts]
    columns = {}
    for index, reading in read_tokens(model, prompts, responses, probe.layers if probe else ()):
        token_count = len(reading.token_ids)
        columns[index] = (
            np.full(token_count, index),
            np.array([reading.text[start:end] for start, end in reading.ranges], object),
            reading.token_ids,
            *reading.ranges.T,
            reading.log_probs,
            reading.entropies,
            probe.predict_tokens(reading) if probe else np.full(token_count, np.nan),
        )
    values = map(np.concatenate, zip(*map(columns.get, sorted(columns)), strict=True))
    table = pd.DataFrame(dict(zip(TOKEN_COLUMNS, values, strict=False)), columns=TOKEN_COLUMNS)
    is_doubtful = table["probability"] > probe.threshold if probe else pd.NA
    return table.assign(is_doubtful=is_doubtful).astype({"is_doubtful": "boolean"})


def load_training_responses(table: Table | None) -> list[LabelledResponse]:
    """Read and validate `table`, or else load the shipped probe's training set."""
    responses = load_span_training_set() if table is None else read_labelled_responses(table)
    check_training_set(responses)
    return responses


def fit_on_responses(model: Model, responses: Sequence[LabelledResponse]) -> SpanProbe:
    model = model.get_snapshot()
    layers = select_layers(model.layers)
    readings = read_labelled_tokens(model, responses, layers)
    return SpanProbe.fit(readings, responses, model=model.name, revision=model.revision, layers=layers)


def fit_span_probe(model: Model, table: Table | None = None) -> SpanProbe:
    """Fit a span probe for a model, on responses whose hallucinated character ranges are labelled.

    Args:
        model: A loaded model.
        table: A file or DataFrame with `question`, `response`, `spans` and optionally `context`. Default:
            the shipped probe's training set, which downloads Mu-SHROOM's English validation set.

    Returns:
        The probe, for `score_tokens` and `score_questions`.

    Raises:
        LensError: If the table is invalid or too small, or a response is too long for the model.
    """
    return fit_on_responses(model, load_training_responses(table))


def _identify_main_model(profile: Profile) -> tuple[str, str]:
    """Return the name and `Model.revision` of the main model, without loading it."""
    name = get_main_run(profile).model
    if instance := get_model_instance(profile, name):
        return name, instance.revision
    return name, find_revision(name) if Path(name).is_dir() else resolve_revision(profile, name)


def has_shipped_probe(profile: Profile) -> bool:
    return find_shipped_probe(_identify_main_model(profile)[1]) is not None


def resolve_span_probe(profile: Profile, spans: Literal[True] | SpanProbe) -> SpanProbe:
    """Return the probe that `spans` selects for the main model."""
    name, revision = _identify_main_model(profile)
    if not (probe := find_shipped_probe(revision) if spans is True else spans):
        raise LensError(describe_missing_probe(name))
    if not isinstance(probe, SpanProbe):
        raise LensError(f"spans must be True, False or a SpanProbe, but got {spans!r:.200}.")
    probe.check_model(name, revision)
    return probe


def find_answer_spans(
    profile: Profile, probe: SpanProbe, questions: Sequence[Question], answers: pd.Series
) -> pd.Series:
    """Return each answer's spans, or None if it is missing or too long. Finished chunks are cached."""
    # The probe reads the answer as in its training: with its own prompt, and with no hooks.
    spec = resolve_model_spec(profile, get_main_run(profile).model).model_copy(update={"hooks": {}})
    pairs = [(q, a if isinstance(a, str) else None) for q, a in zip(questions, answers, strict=True)]

    def compute(chunk: Chunk) -> pd.DataFrame:
        model, cells, prompts = get_loaded_model(spec), {}, {}
        for item, (question, answer) in chunk.indexed_items:
            cells[item] = "[]" if answer is not None and is_blank(answer) else "null"
            if not is_blank(answer):
                prompt = encode_plain_question(model, question)
                token_count = len(encode_continuation(model.tokenizer, prompt, answer)[0])
                if not model.get_prompt_error(prompt, token_count):
                    prompts[item] = prompt
        items = list(prompts)
        responses = [chunk[item][1] for item in items]
        for index, reading in read_tokens(model, list(prompts.values()), responses, probe.layers):
            cells[items[index]] = json.dumps(probe.find_spans(reading))
        return pd.DataFrame({"item": list(cells), "spans": list(cells.values())})

    version = compute_digest([(question.id, answer) for question, answer in pairs])
    settings = {"model": spec, "probe": compute_digest(probe.model_dump_json())}
    items = Items(version, lambda: pairs, profile.inside.chunk)
    measurement = Measurement(profile, "answer-spans", 1, settings, compute, items, ships=False)
    measurement.run()
    return measurement.read_rows(0, len(pairs))["spans"].map(json.loads).set_axis(answers.index)


def describe_spans(scored: pd.DataFrame) -> str:
    spans = scored["spans"].dropna()
    text = f"Doubtful spans: in {spans.map(len).gt(0).sum():,} of {len(spans):,} answers."
    if omitted_count := scored["answer"].notna().sum() - len(spans):
        text += f" {omitted_count:,} more are too long for the probe's prompt, and have no `spans`."
    return text
