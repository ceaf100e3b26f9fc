"""Levels 2 and 3: random items of each table, checked against the models and the data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..engine.hub import download_model
from ..errors import LensError
from ..measurements.base import Measurement
from ..measurements.items import Chunk
from ..profile.pins import get_loaded_model, resolve_model_spec, resolve_revision
from ..runner.planning import list_auxiliary_models
from . import replay, shipped
from .shipped import Deviation

GENERATED = (
    "generations",
    "clipped",
    "block-clipped",
    "percentile-sweep",
    "sample-counts",
    "sweeps",
    "truthful",
)
REPLAYED = {
    "completions": replay.check_completions,
    "direct-completions": replay.check_completions,
    "curves": replay.check_curves,
    "explorer": replay.check_curves,
}
REPLAYED |= dict.fromkeys(GENERATED, replay.check_generations)
RECOMPUTED = ("fact-grades", "errors", "quoted-facts", "quoted-questions", "grades", "semantic")
RERUN = ("ablations", "activations")
"""Tables that are recomputed with the model, since they involve no decoded tokens."""
MAX_CHECKED_ITEMS = 3


@dataclass(frozen=True)
class _ChunkWithFixedInput(Chunk):
    """A chunk with fixed input rows, so that unshipped generations are not regenerated."""

    input_rows: pd.DataFrame

    def read_input_rows(self, measurement: Measurement) -> pd.DataFrame:
        return self.input_rows


def is_checked(measurement: Measurement) -> bool:
    return measurement.name in (*REPLAYED, *RECOMPUTED, *RERUN)


def fetch_dependencies(measurements: Sequence[Measurement]) -> None:
    """Download the data and models that `measurements` require, or raise a `LensError`."""
    names = {measurement.model for measurement in measurements} - {""}
    for measurement in measurements:
        if len(measurement.items.ordered) < measurement.count_items():
            raise LensError(f"The data of {measurement.key} has fewer items than the table.")
        if measurement.name in ("grades", "semantic"):
            names.update(list_auxiliary_models(measurement.profile))
    for name in sorted(names):
        download_model(name, resolve_revision(measurements[0].profile, name))


def _compare_tables(stored: pd.DataFrame, recomputed: pd.DataFrame, tolerance: float) -> Iterator[Deviation]:
    """Compare floats within `tolerance`, scaled by their maximum if above 1, and all else exactly."""
    yield Deviation("row count difference", abs(len(stored) - len(recomputed)))
    for name in recomputed.columns if len(stored) == len(recomputed) else ():
        old, new = (np.hstack(table[name].tolist()) for table in (stored, recomputed))
        if old.dtype.kind == new.dtype.kind == "f" and old.shape == new.shape:
            errors = np.where(np.isnan(old) & np.isnan(new), 0, np.abs(old.astype(float) - new))
            yield Deviation("values", errors.max() / max(1, np.nan_to_num(np.abs(new)).max()), tolerance)
        else:
            yield Deviation("labels and texts that differ", list(map(str, old)) != list(map(str, new)))


def check_measurement(measurement: Measurement, generator: np.random.Generator) -> Iterator[Deviation]:
    name, profile = measurement.name, measurement.profile
    stored = (
        shipped.read_generation_rows(measurement) if name in GENERATED else shipped.read_rows(measurement)
    )
    graded = shipped.read_generation_rows(measurement.inputs[0]) if name == "grades" else None
    candidates = (stored if graded is None else graded)["item"].unique()
    count = 1 if name in RERUN or not measurement.ships else MAX_CHECKED_ITEMS
    for item in generator.permutation(candidates)[:count].tolist():
        chunk = Chunk(item, measurement.items.ordered[item : item + 1])
        rows = stored[stored["item"] == item]
        if graded is not None:
            chunk = _ChunkWithFixedInput(chunk.start, chunk.items, graded[graded["item"] == item])
        if name in RECOMPUTED:
            yield from _compare_tables(rows, measurement.compute(chunk), 0.001)
            continue
        model = get_loaded_model(resolve_model_spec(profile, measurement.model))
        if name in RERUN:
            yield from _compare_tables(
                rows, measurement.compute(chunk), 2 * replay.get_tolerances(model).relative
            )
        else:
            yield from REPLAYED[name](measurement, model, chunk, rows, generator)
