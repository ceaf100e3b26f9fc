"""How many sampled tokens an intervention changes, among arms that share their random numbers."""

from collections.abc import Sequence
from itertools import zip_longest

import pandas as pd

from ..generation import Answer
from ..measurements.base import Measurement
from ..measurements.generation_rows import drop_skipped_rows, read_generations
from ..measurements.generations import DEFAULT_ARM
from ..measurements.items import Chunk
from .inside import KEYS


def count_token_changes(controls: Sequence[Answer], samples: Sequence[Answer]) -> dict[str, int]:
    """Compare each sample with its control, up to and including their first different token.

    Later tokens follow different prefixes, so they are not compared. A stop counts as a token.
    """
    compared_count = changed_count = 0
    for pair in zip(controls, samples, strict=True):
        control, sample = ([*answer.token_ids, *["stop"] * answer.finished] for answer in pair)
        is_changed = [first != second for first, second in zip_longest(control, sample)]
        compared_count += is_changed.index(True) + 1 if any(is_changed) else len(is_changed)
        changed_count += any(is_changed)
    return {"samples": len(samples), "compared_tokens": compared_count, "changed_tokens": changed_count}


def measure_token_changes(generations: Measurement) -> Measurement:
    """Measure how many tokens of each arm's samples differ from those of the default arm.

    Args:
        generations: A measurement whose arms share their random numbers, such as that of
            `clipped.measure_percentile_sweep`.

    Returns:
        A row per question and arm, with the counts `samples`, `compared_tokens` and `changed_tokens`.
        A sample is compared up to its first changed token, so `changed_tokens` also counts changed samples.
    """

    def compute(chunk: Chunk) -> pd.DataFrame:
        table = drop_skipped_rows(chunk.read_input_rows(generations)).assign(generation=read_generations)
        table = table.reindex(columns=[*KEYS, "arm", "generation"])
        controls = table[table["arm"] == DEFAULT_ARM].set_index("item")["generation"]
        counts = [
            count_token_changes(controls[row.item].samples, row.generation.samples)
            for row in table.itertuples()
        ]
        return table.drop(columns="generation").join(pd.DataFrame(counts))

    return Measurement(generations.profile, "token-changes", 1, {}, compute, generations.items, [generations])
