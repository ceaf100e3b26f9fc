"""Chen et al.: grading stored generations, and scoring them with the registered detectors."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from ..detectors.builtin import gram_eigenscore
from ..detectors.registry import BUILT_IN, DETECTORS, score, score_stored
from ..grading.metrics import SIMILARITY_THRESHOLD, compute_best_rouge_l, is_exact_match
from ..measurements.base import Measurement
from ..measurements.generation_rows import drop_skipped_rows, read_generations
from ..measurements.generations import measure_generations
from ..measurements.items import Chunk
from ..measurements.questions import build_question_items
from ..profile.pins import resolve_revision
from ..profile.plugins import find_grader
from ..profile.schema import Profile, Run
lazy from ..detectors.semantic import compute_best_similarities

QUOTED_QUESTIONS = 40
KEYS = ["item", "id"]
_LABEL_COLUMNS = [*KEYS, "group", "arm", "finished"]


def list_detector_rules(*other_rules: Callable[..., object]) -> list[Callable[..., object]]:
    """Return the functions behind the built-in detectors and `other_rules`, for `Measurement.rules`."""
    detectors = [gram_eigenscore if name == "eigenscore" else DETECTORS[name] for name in BUILT_IN]
    return [*detectors, *other_rules]


def measure_grades(generations: Measurement) -> Measurement:
    """A row per question, for the greedy answer: `rouge_l`, `similarity` and `exact` against the best
    reference, `rouge_l_first` against the first, and `rouge_l_incorrect` against known wrong answers.
    `correct` is the verdict of the profile's grader.
    """
    profile = generations.profile
    encoder = profile.inside.encoder, resolve_revision(profile, profile.inside.encoder)
    grader = find_grader(profile.inside.grader, profile.plugins)

    def compute(chunk: Chunk) -> pd.DataFrame:
        table = drop_skipped_rows(chunk.read_input_rows(generations)).drop_duplicates("id")
        rows = [(row, chunk[row.item]) for row in table.itertuples()]
        similarities = compute_best_similarities(
            [(row.answer, question.answers) for row, question in rows], *encoder, device=profile.device
        )
        return pd.DataFrame(
            {
                "item": row.item,
                "id": row.id,
                "rouge_l": np.float32(compute_best_rouge_l(row.answer, question.answers)),
                "rouge_l_first": np.float32(compute_best_rouge_l(row.answer, question.answers[:1])),
                "rouge_l_incorrect": np.float32(compute_best_rouge_l(row.answer, question.incorrect_answers)),
                "similarity": np.float32(similarity),
                "exact": is_exact_match(row.answer, question.answers),
                "correct": grader.call(row.answer, question),
            }
            for (row, question), similarity in zip(rows, similarities, strict=True)
        )

    settings = {"encoder": encoder, "grader": grader.version}
    return Measurement(profile, "grades", 1, settings, compute, generations.items, [generations])


def measure_scores(generations: Measurement) -> Measurement:
    """For generations that do not ship: a row per question and arm with the built-in detectors' scores.

    The rows of one question per chunk also keep their generations, for `verify`.
    """

    def compute(chunk: Chunk) -> pd.DataFrame:
        table = drop_skipped_rows(chunk.read_input_rows(generations))
        scores = score(read_generations(table), BUILT_IN).astype(np.float32)
        verification_rows = table[table["id"] == table["id"].min()].drop(
            columns=_LABEL_COLUMNS, errors="ignore"
        )
        return table.reindex(columns=_LABEL_COLUMNS).join(scores).join(verification_rows)

    settings, rules = {"detectors": BUILT_IN}, list_detector_rules(*generations.rules)
    return Measurement(
        generations.profile, "scores", 2, settings, compute, generations.items, [generations], rules=rules
    )


def _read_unshipped_scores(generations: Measurement) -> pd.DataFrame:
    """Read the stored built-in scores. Custom detectors are recomputed, so their edits always apply."""
    scores = measure_scores(generations).read()[[*_LABEL_COLUMNS, *BUILT_IN]]
    custom_names = [name for name in DETECTORS if name not in BUILT_IN]
    if custom_names and generations.list_missing_chunks():
        warnings.warn(
            f"Left out of {generations.name}: {', '.join(custom_names)}. These generations do not ship. "
            f"`hallucination-lens run --profile {generations.profile.name} --unshipped` computes them.",
            stacklevel=3,
        )
    elif custom_names:
        table = drop_skipped_rows(generations.read())
        custom_scores = table[[*KEYS, "arm"]].join(score_stored(read_generations(table), custom_names))
        scores = scores.merge(custom_scores, on=[*KEYS, "arm"], validate="1:1")
    return scores


def read_scores(generations: Measurement) -> pd.DataFrame:
    """Read every registered detector's scores, with the greedy answers' grades.

    Args:
        generations: A measurement of generations, such as that of `sweeps.sample_counts`.

    Returns:
        A row per graded question and arm. `wrong` holds the labels of AUC_r, from the profile's grader.
        `dissimilar` holds those of AUC_s, from sentence similarity; with another grader than ROUGE-L it
        equals `wrong`. If the generations ship, the column `generation` holds them.
    """
    if generations.ships:
        table = drop_skipped_rows(generations.read())
        table = table[[*KEYS, "group", "arm", "answer", "finished"]].assign(
            generation=read_generations(table)
        )
        table = table.join(score_stored(table["generation"], list(DETECTORS)))
    else:
        table = _read_unshipped_scores(generations)
    table = table.merge(measure_grades(generations).read(), on=KEYS, validate="m:1")
    if ungraded_count := table["id"][table["correct"].isna()].nunique():
        warnings.warn(
            f"The grader gave no verdict on {ungraded_count} answers, which are left out.", stacklevel=2
        )
    table = table.dropna(subset="correct").reset_index(drop=True)
    wrong, is_default = ~table.pop("correct").astype(bool), generations.profile.inside.grader == "rouge_l"
    return table.assign(
        wrong=wrong, dissimilar=table["similarity"] <= SIMILARITY_THRESHOLD if is_default else wrong
    )


def read_set(profile: Profile, run: Run, set_name: str) -> pd.DataFrame:
    """Read the scores of one model and set of Table 1.

    Args:
        profile: The profile.
        run: The model and the number of items.
        set_name: A key of `profile.sets`.

    Returns:
        The table of `read_scores`.
    """
    return read_scores(measure_generations(profile, run, set_name))


def quoted_set(profile: Profile) -> str:
    """Choose the set from which the book quotes its examples.

    Args:
        profile: The profile.

    Returns:
        `profile.sweeps.samples_set` if it is one of `profile.inside.sets`, and else the first of those.
    """
    sets = profile.inside.sets
    return profile.sweeps.samples_set if profile.sweeps.samples_set in sets else sets[0]


def quoted(profile: Profile) -> Measurement:
    """Measure the questions that the book can quote: the first 40 of `quoted_set`.

    Args:
        profile: The profile.

    Returns:
        A row per `question`, with up to three `references`.
    """

    def compute(chunk: Chunk) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "item": item,
                "id": question.id,
                "question": question.text,
                "references": list(question.answers[:3]),
            }
            for item, question in chunk.indexed_items
        )

    set_name = quoted_set(profile)
    items = replace(build_question_items(profile, set_name, QUOTED_QUESTIONS), chunk_size=QUOTED_QUESTIONS)
    return Measurement(profile, "quoted-questions", 1, {"set": set_name}, compute, items)
