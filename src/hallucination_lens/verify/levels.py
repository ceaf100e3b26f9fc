"""Running one verification level, and logging its outcome."""

from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np

from ..errors import LensError
from ..measurements.base import Measurement
from ..measurements.validity import compute_dependency_digests
from ..profile.schema import Profile
from ..store import get_shipped_results_directory
from ..studies.catalogue import list_measurements
from ..studies.starter_run import list_starter_measurements
from . import offline
from .shipped import Deviation
lazy from . import with_models

type Outcome = Literal["passed", "FAILED", "skipped"]
type LogFunction = Callable[[str], None]
TITLES = {
    1: "file hashes, and scores from the stored generations",
    2: "random items of each table, against the models and the data",
    3: "the same for a small run over the starter set, against the main model alone",
}


def _log_deviations(results: Iterable[tuple[Measurement, Iterable[Deviation]]], log: LogFunction) -> bool:
    """Log each table's largest deviation per quantity, omitting zero counts. Return whether all pass."""
    has_passed = True
    for table, deviations in results:
        ordered = sorted(
            deviations, key=lambda deviation: (not deviation.is_within_tolerance, deviation.value)
        )
        worst = {deviation.quantity: deviation for deviation in ordered}
        name = f"{table.name} {table.label}".strip()
        if failed := [deviation for deviation in worst.values() if not deviation.is_within_tolerance]:
            log(f"  FAILED {name}: {', '.join(map(str, failed))}, in {table.key}")
            has_passed = False
        elif measured := sorted(str(deviation) for deviation in worst.values() if deviation.tolerance):
            log(f"  ok {name}: {', '.join(measured)}")
    return has_passed


def run_level(profile: Profile, level: int, seed: int, log: LogFunction) -> Outcome:
    """Check the level's file hashes, then its values. It is skipped if a model or dataset is unavailable."""
    if not get_shipped_results_directory().is_dir():
        raise LensError(
            f"There are no results in {get_shipped_results_directory()}. "
            "They come with a checkout of the book."
        )
    starter_tables = list_starter_measurements(profile)
    measurements = starter_tables if level == 3 else list_measurements(profile)
    stored = [measurement for measurement in measurements if measurement.ships]
    if not _log_deviations(((table, offline.check_files(table)) for table in stored), log):
        return "FAILED"
    file_count = sum(len(table.list_chunk_indices()) for table in stored)
    log(f"  ok the {file_count:,} files of {len(stored)} tables")
    if level == 1:
        return "passed" if _log_deviations(offline.check_scores(profile, measurements), log) else "FAILED"

    excluded_keys = {measurement.key for measurement in starter_tables} if level == 2 else set()
    checked = [
        table for table in measurements if with_models.is_checked(table) and table.key not in excluded_keys
    ]
    try:
        with_models.fetch_dependencies(checked)
    except LensError as error:
        log(f"  {error}")
        return "skipped"
    generator, by_model = np.random.default_rng(seed), sorted(checked, key=lambda table: table.model)
    results = ((table, with_models.check_measurement(table, generator)) for table in by_model)
    has_passed = _log_deviations(results, log)
    unchecked = [
        table.name for table in stored if not with_models.is_checked(table) and table.name != "scores"
    ]
    log(f"  Only hashed: {', '.join(dict.fromkeys(['curves of the tuned lens', *unchecked]))}.")
    return "passed" if has_passed else "FAILED"


def record_rules(profile: Profile) -> int:
    """Record the current rule digests in shipped tables that only a model can recompute. Return their count.

    Levels 1 and 2 run these tables' rules on stored values, so call this only after both have passed.
    """
    names = ("generations", "scores", "sampled-facts", "activations")
    tables = [table for table in list_measurements(profile) if table.name in names]
    for table in tables:
        table.shipped_directory.record_digests(compute_dependency_digests(table), overwrite=True)
    return len(tables)
