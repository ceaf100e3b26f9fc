"""The span probe and its baselines, fitted on one set of labelled responses and tested on another."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np
import pandas as pd

from ..datasets.loader import get_dataset_version, load_span_training_set
from ..datasets.sources import SOURCES, read_records
from ..datasets.spans import LabelledResponse, TokenReading, load_synthetic_responses, merge_spans
from ..measurements.base import Measurement
from ..measurements.items import Chunk, Items
from ..profile.pins import get_loaded_model, resolve_model_spec
from ..profile.schema import Profile
from ..utils.hashing import compute_digest
lazy from ..detectors import span_features, span_probe
lazy from ..methods.token_readings import read_labelled_tokens

MUSHROOM = ("mushroom-validation", "mushroom-test")
SHIPPED_PROBE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
OFFLINE_SIZES = (40, 20)  # training and test responses, both synthetic
CHUNK_SIZE = 25
MAX_QUOTED_LENGTH = 200
QUOTED_COUNT = 3
BASELINES: dict[str, Callable[[TokenReading], np.ndarray]] = {
    "word_class": lambda reading: span_features.compute_word_classes(reading),
    "likelihood": lambda reading: np.column_stack([reading.log_probs, reading.entropies]),
}


def uses_mushroom(profile: Profile) -> bool:
    """Return whether the study uses Mu-SHROOM. It does if the profile downloads a public question set.

    Args:
        profile: The profile.
    """
    return bool(profile.inside.runs) and any(
        profile.sets[name].source in SOURCES for name in profile.inside.sets
    )


def _build_items(profile: Profile) -> tuple[Items, int]:
    """Return the training responses followed by the test responses, and the number of the latter."""
    synthetic = load_synthetic_responses()
    version = compute_digest([(item.id, item.spans) for item in synthetic])
    if not uses_mushroom(profile):
        return Items(
            f"{version}:{OFFLINE_SIZES}", lambda: synthetic[: sum(OFFLINE_SIZES)], CHUNK_SIZE
        ), OFFLINE_SIZES[1]
    validation, test = (SOURCES[name] for name in MUSHROOM)
    items = Items(
        "+".join([version, *map(get_dataset_version, MUSHROOM)]),
        lambda: [*load_span_training_set(), *read_records(test)],
        CHUNK_SIZE,
        expected_count=validation.record_count + len(synthetic) + test.record_count,
    )
    return items, test.record_count


def _measure_readings(profile: Profile, items: Items) -> Measurement:
    spec = resolve_model_spec(profile, profile.inside.runs[0].model)
    if spec.name == SHIPPED_PROBE_MODEL:  # so that the study repeats that probe's fit
        spec = spec.model_copy(update={"dtype": "float32"})

    def compute(chunk: Chunk) -> pd.DataFrame:
        model = get_loaded_model(spec)
        readings = read_labelled_tokens(model, chunk.items, span_probe.select_layers(model.layers))
        return pd.DataFrame(
            asdict(reading)
            | {"item": item, "ranges": reading.ranges.ravel(), "states": reading.states.ravel()}
            for item, reading in enumerate(readings, chunk.start)
        )

    settings = {"model": spec}
    return Measurement(profile, "token-readings", 1, settings, compute, items, ships=False)


def _parse_reading(row: dict[str, np.ndarray]) -> TokenReading:
    matrices = {name: row[name].reshape(len(row["token_ids"]), -1) for name in ("ranges", "states")}
    return TokenReading(**row | matrices)  # type: ignore[arg-type]


def _select_examples(table: pd.DataFrame, responses: Sequence[LabelledResponse]) -> pd.Series:
    """Among short responses, label those with the highest, the median and the lowest IoU."""
    is_short = [len(item.response) <= MAX_QUOTED_LENGTH for item in responses]
    order = table[is_short].sort_values("probe_iou", kind="stable").index
    starts = {"best": len(order) - QUOTED_COUNT, "median": (len(order) - QUOTED_COUNT) // 2, "worst": 0}
    return pd.Series(
        {index: name for name, start in starts.items() for index in order[start : start + QUOTED_COUNT]}
    )


def _evaluate_detectors(
    readings: list[TokenReading], responses: Sequence[LabelledResponse], test_count: int
) -> pd.DataFrame:
    training = readings[:-test_count], responses[:-test_count]
    probe = span_probe.SpanProbe.fit(*training, model="", revision="", layers=[])
    baselines = {
        name: span_probe.TokenClassifier.fit(list(map(extract, training[0])), *training)
        for name, extract in BASELINES.items()
    }
    rows, quotations = [], []
    for reading, item in zip(readings[-test_count:], responses[-test_count:], strict=True):
        probabilities = probe.predict_tokens(reading)
        predictions = {
            "everything": (np.ones(len(probabilities)), 0.5),
            "probe": (probabilities, probe.threshold),
        }
        for name, classifier in baselines.items():
            predictions[name] = classifier.predict(reading, BASELINES[name](reading)), classifier.threshold
        row = {"id": item.id, "length": len(item.response), "threshold": probe.threshold}
        row |= {
            "probabilities": probabilities.astype(np.float32),
            "labels": reading.average_characters(item.labels).astype(np.float32),
        }
        for name, (values, threshold) in predictions.items():
            row[f"{name}_iou"], row[f"{name}_rho"] = span_probe.compute_span_metrics(
                reading, values, threshold, item.labels
            )
        rows.append(row)
        quotations.append(
            {
                "question": item.question.text,
                "answer": item.response,
                "spans": json.dumps(probe.find_spans(reading)),
                "labelled_spans": json.dumps(merge_spans(item.response, item.labels, 0.5)),
            }
        )
    table = pd.DataFrame(rows)
    examples = _select_examples(table, responses[-test_count:])
    return table.assign(example=examples).join(pd.DataFrame(quotations).loc[examples.index])


def measure_span_scores(profile: Profile) -> Measurement:
    """Fit a span probe and its baselines for the main model, and score them on held-out responses.

    Args:
        profile: The profile. Unless `uses_mushroom`, 40 synthetic responses train and 20 test.

    Returns:
        A row per test response, with `NAME_iou` and `NAME_rho` for `probe`, `word_class`, `likelihood` and
        `everything`; its `length`; the probe's `threshold`; and `probabilities` and `labels` [token]. Nine
        rows have an `example` of "best", "median" or "worst", with `question`, `answer`, `spans` and
        `labelled_spans`.
    """
    items, test_count = _build_items(profile)
    readings = _measure_readings(profile, items)

    def compute(chunk: Chunk) -> pd.DataFrame:
        rows = readings.read_rows(0, len(items.ordered)).drop(columns="item").to_dict("records")
        return _evaluate_detectors(list(map(_parse_reading, rows)), items.ordered, test_count)

    return Measurement(
        profile, "span-scores", 1, {"n": test_count}, compute, inputs=[readings], reads_all=True
    )
