"""Serializing a generation to a compact table row, and deserializing it."""

import json
from typing import Any

import numpy as np
import pandas as pd

from ..generation import Answer, Generation, Reading

_TRACE_FIELDS = ("reasoning", "reasoning_cut_off", "reasoning_token_ids")


def serialize_reading(reading: Reading) -> dict[str, Any]:
    return {
        "curves": reading.curves.astype(np.float32).ravel(),
        "states": list(reading.states.astype(np.float16)),
    }


def stack_readings(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the curves [answer, point] and states [answer, depth, d] of a table of readings."""
    return np.stack(table["curves"].to_list()), np.array([list(states) for states in table["states"]])


def serialize_generation(generation: Generation) -> dict[str, Any]:
    """Return a row with the distinct answers, greedy first, and the distinct samples' Gram matrix."""
    answers = [generation.answer, *generation.samples]
    answer_by_key = {_get_answer_key(answer): answer for answer in reversed(answers)}
    index_by_key = {key: index for index, key in enumerate(dict.fromkeys(map(_get_answer_key, answers)))}
    unique_answers = [answer_by_key[key] for key in index_by_key]
    samples = np.array([index_by_key[_get_answer_key(sample)] for sample in generation.samples], np.int16)
    first_indices = np.unique(samples, return_index=True)[1]
    row = {
        "answer": generation.answer.text,
        "finished": generation.answer.finished,
        "texts": [answer.text for answer in unique_answers[1:]],
        "ended": np.array([answer.finished for answer in unique_answers[1:]], bool),
        "token_ids": [np.array(answer.token_ids, np.int32) for answer in unique_answers],
        "log_probs": [np.array(answer.log_probs, np.float16) for answer in unique_answers],
        "energies": np.array([answer.energy for answer in unique_answers], np.float32),
        "top_log_probs": np.array([answer.top_log_prob for answer in answers], np.float16),
        "samples": samples,
        "gram": generation.gram[np.ix_(first_indices, first_indices)][
            np.tril_indices(len(first_indices))
        ].astype(np.float32),
        "width": generation.width,
    }
    if any(answer.reasoning is not None for answer in unique_answers):
        row["traces"] = [json.dumps([getattr(a, name) for name in _TRACE_FIELDS]) for a in unique_answers]
    return row | (serialize_reading(generation.reading) if generation.reading else {})


def _get_answer_key(answer: Answer) -> tuple[Any, ...]:
    return answer.token_ids, answer.log_probs, answer.text, answer.finished, answer.reasoning


def _deserialize_trace(row: Any, index: int) -> tuple[str | None, bool, tuple[int, ...]]:
    """Return the `_TRACE_FIELDS` of a distinct answer. Only a row with a trace has a value in `traces`."""
    if not isinstance(traces := getattr(row, "traces", None), np.ndarray | list):
        return None, False, ()
    text, is_cut_off, token_ids = json.loads(traces[index])
    return text, is_cut_off, tuple(token_ids)


def deserialize_generation(row: Any) -> Generation:
    fields = zip(
        [row.answer, *row.texts], row.token_ids, row.log_probs, [row.finished, *row.ended], strict=True
    )
    unique_answers = [
        (text, tuple(ids.tolist()), tuple(log_probs.tolist()), bool(finished))
        for text, ids, log_probs, finished in fields
    ]
    energies, samples = row.energies.tolist(), row.samples.tolist()
    answer, *sample_answers = (
        Answer(*unique_answers[index], energies[index], top, *_deserialize_trace(row, index))
        for index, top in zip([0, *samples], row.top_log_probs.tolist(), strict=True)
    )
    order = np.unique(row.samples, return_inverse=True)[1]
    high, low = np.maximum.outer(order, order), np.minimum.outer(order, order)
    return Generation(
        answer, tuple(sample_answers), row.gram[high * (high + 1) // 2 + low].astype(np.float64), row.width
    )


def read_generations(table: pd.DataFrame) -> list[Generation]:
    """Deserialize every row of a generations table that has no skipped rows."""
    return [deserialize_generation(row) for row in table.itertuples()]


def drop_skipped_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of a generations table whose `skipped` column is empty."""
    return table[table["skipped"].isna()].reset_index(drop=True)
