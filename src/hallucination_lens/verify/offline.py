"""Level 1: file hashes, and scores recomputed from the stored generations."""

from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.metrics import roc_auc_score

from ..claims.records import LEAD, read_claims
from ..detectors.registry import BUILT_IN, score
from ..measurements.base import Measurement
from ..measurements.generation_rows import read_generations
from ..measurements.generations import measure_generations
from ..profile.schema import Profile, Run
from ..studies import inside
from . import shipped
from .shipped import Deviation


def check_files(measurement: Measurement) -> Iterator[Deviation]:
    """Check that each chunk exists, matches its hash, and was computed from its inputs' shipped chunks."""
    directory, indices = measurement.shipped_directory, measurement.list_chunk_indices()
    manifest, intact_chunks = directory.read_manifest(), directory.read_chunks(indices)
    yield Deviation("chunks missing or altered", len(indices) - len(intact_chunks))
    differing = [name for name, value in measurement.description.items() if manifest.get(name) != value]
    yield Deviation("settings that differ from the profile", len(differing))
    hashes = {
        f"{name}/{index}": record["sha256"]
        for source in measurement.inputs
        for index, record in source.shipped_directory.read_manifest()["chunks"].items()
        for name in (source.name, source.key)
    }
    input_hashes = [pair for chunk in intact_chunks.values() for pair in chunk.record["inputs"].items()]
    changed = [name for name, prefix in input_hashes if not hashes.get(name, prefix).startswith(prefix)]
    yield Deviation("inputs changed", len(changed))


def _check_retained_scores(generations: Measurement) -> Deviation:
    table = shipped.read_generation_rows(generations)
    recomputed, stored = score(read_generations(table), BUILT_IN).to_numpy(), table[list(BUILT_IN)].to_numpy()
    relative_error = np.max(np.abs(recomputed - stored) / np.maximum(1, np.abs(recomputed)))
    return Deviation("scores of the retained generations", relative_error, 1e-5)


def _check_auroc_differences(profile: Profile, run: Run, tables: list[Measurement]) -> Deviation:
    """Recompute the scoreboard's AUROC differences from EigenScore with scikit-learn."""
    aurocs = []
    for generations in tables:
        table = shipped.read_generation_rows(generations).merge(
            shipped.read_rows(inside.measure_grades(generations)), on=inside.KEYS
        )
        scores, wrong = score(read_generations(table), BUILT_IN), ~table["correct"].astype(bool)
        aurocs.append([100 * roc_auc_score(wrong, scores[name]) for name in BUILT_IN])
    mean = dict(zip(BUILT_IN, np.mean(aurocs, axis=0), strict=True))
    claims = read_claims(profile, shipped_only=True)
    errors = [
        abs(mean["eigenscore"] - mean[claim.key.removeprefix(LEAD)] - claim.value)
        for claim in claims.itertuples()
        if claim.model == run.model and claim.key.startswith(LEAD)
    ]
    quantity = "with the other sets, the scoreboard's differences in AUROC"
    return Deviation(quantity, np.max(errors) if errors else np.nan, 0.01)


def check_scores(
    profile: Profile, measurements: Sequence[Measurement]
) -> Iterator[tuple[Measurement, list[Deviation]]]:
    """Yield tables of generations, with the deviations of the scores that are recomputed from them."""
    for table in measurements:
        if table.name == "scores":
            yield table.inputs[0], [_check_retained_scores(table.inputs[0])]
    for run in profile.inside.runs:
        tables = [measure_generations(profile, run, name) for name in profile.inside.sets]
        yield tables[0], [_check_auroc_differences(profile, run, tables)]
