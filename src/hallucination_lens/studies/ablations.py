"""Jiang et al., Figure 7: ablation effects on pairs of a correct and a wrong prompt, by type of position."""

from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from ..datasets.items import SUBJECT, Fact
from ..measurements.base import Measurement
from ..measurements.items import Chunk
from ..profile.pins import get_loaded_model, resolve_model_spec
from ..profile.schema import Profile, Run
from .known_facts import build_fact_items, list_tracked_tokens, measure_grades, select_known_prompts
lazy from ..engine.model import Model
lazy from ..methods.ablation import MODULES, scan_ablations


def find_subject_span(model: Model, fact: Fact, template: int) -> range:
    """Return the token positions of the subject's first mention, or an empty range if there is none."""
    prompt = fact.prompts[template]
    start = fact.templates[template].find(SUBJECT)
    start = prompt.find(fact.subject) if start < 0 else start
    offsets = model.tokenizer(prompt, return_offsets_mapping=True)["offset_mapping"]
    positions = [
        index
        for index, (left, right) in enumerate(offsets)
        if left < start + len(fact.subject) and right > start
    ]
    return range(positions[0], positions[-1] + 1) if start >= 0 and positions else range(0)


def position_groups(subject: range, length: int) -> dict[str, list[int]]:
    """Group a prompt's token positions. Position 0 is an attention sink, so it is a separate group.

    Args:
        subject: The positions of the subject's tokens. Must not be empty.
        length: The prompt's token count.

    Returns:
        The positions of each named group. A group can be empty.
    """
    return {
        "Position 0": [0],
        "First subject token": [subject[0]],
        "Subject (mean)": list(subject),
        "Last subject token": [subject[-1]],
        "Later tokens (mean)": list(range(subject.stop, length - 1)),
        "Last token": [length - 1],
    }


def _scan_prompt(model: Model, fact: Fact, row: Any) -> list[dict[str, Any]]:
    # One scan serves Fail. and Hal., unless a space token precedes the true answer.
    tracked = [entry for entry in list_tracked_tokens(model, fact, row) if entry[0] in ("suc", "fail", "hal")]
    rows = []
    for tokens, same_input in groupby(tracked, key=itemgetter(1)):
        readings, _, targets = zip(*same_input, strict=True)
        groups = position_groups(find_subject_span(model, fact, row.template), len(tokens))
        effects = scan_ablations(model, tokens, targets, sorted(set().union(*groups.values())))
        rows += [
            {"item": row.item, "id": row.id, "reading": reading, "module": module, "positions": group}
            | {"effect": by_site[:, positions].mean(axis=1).astype(np.float16)}
            for reading, by_module in zip(readings, effects, strict=True)
            for module, by_site in zip(MODULES, by_module, strict=True)
            for group, positions in groups.items()
            if positions
        ]
    return rows


def ablations(profile: Profile, run: Run) -> Measurement:
    """Measure ablation effects on one pair of prompts per known fact.

    The pair is the fact's first correct and first wrong prompt with no subject at position 0.

    Args:
        profile: The profile.
        run: The model and the number of items.

    Returns:
        A row per pair, `reading`, `module` and group of `positions`, with `effect` [L], the probability lost.
    """
    model_spec, graded = resolve_model_spec(profile, run.model), measure_grades(profile, run)

    def compute(chunk: Chunk) -> pd.DataFrame:
        model, rows = get_loaded_model(model_spec), []
        for item, prompts in select_known_prompts(chunk, graded).groupby("item"):
            starts = [
                find_subject_span(model, chunk[item], template).start for template in prompts["template"]
            ]
            pair = prompts[np.array(starts) > 0].drop_duplicates("verdict")
            if len(pair) == 2:
                for row in pair.itertuples():
                    rows += _scan_prompt(model, chunk[item], row)
        return pd.DataFrame(rows)

    items = build_fact_items(profile, profile.ablation.chunk, run.n)
    return Measurement(profile, "ablations", 1, {}, compute, items, [graded])
