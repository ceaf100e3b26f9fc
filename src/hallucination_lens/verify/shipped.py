"""Reading only the shipped results, so that cached chunks cannot mask a fault."""

from typing import NamedTuple

import pandas as pd

from ..measurements.base import Measurement
from ..measurements.generation_rows import drop_skipped_rows
from ..store import deserialize_chunks
from ..studies.inside import measure_scores


class Deviation(NamedTuple):
    """The difference between a stored quantity and its recomputation, with its tolerance."""

    quantity: str
    value: float
    tolerance: float = 0

    @property
    def is_within_tolerance(self) -> bool:
        return bool(self.value <= self.tolerance)  # NaN fails

    def __str__(self) -> str:
        return f"{self.quantity} {self.value:.2g} (tolerance {self.tolerance:.2g})"


def read_rows(measurement: Measurement) -> pd.DataFrame:
    chunks = measurement.shipped_directory.read_chunks(measurement.list_chunk_indices())
    table = deserialize_chunks([chunk.content for chunk in chunks.values()])
    return table[table["item"] < measurement.count_items()].reset_index(drop=True)


def read_generation_rows(measurement: Measurement) -> pd.DataFrame:
    """Return all shipped generations, or for an unshipped table those retained with its scores."""
    if measurement.ships:
        return drop_skipped_rows(read_rows(measurement))
    return read_rows(measure_scores(measurement)).dropna(subset="answer").reset_index(drop=True)
