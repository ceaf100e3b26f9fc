"""Commands that work on a profile's results."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from ..errors import LensError
from .options import Plugins, ProfileName, load_selected_profile
lazy from ..claims import records as claims
lazy from ..detectors.fitted import get_shipped_detector_directory
lazy from ..measurements.base import Measurement
lazy from ..profile.schema import Profile
lazy from ..runner import executors, planning, pruning
lazy from ..scoring.answers import get_detector_settings
lazy from ..studies import shipped_detector
lazy from ..studies.catalogue import list_measurements


def _select_measurements(profile: Profile, prefixes: list[str] | None, unshipped: bool) -> list[Measurement]:
    """Return the measurements whose key has one of `prefixes`, or by default those that ship."""
    measurements = list_measurements(profile)
    if not prefixes:
        return [measurement for measurement in measurements if measurement.ships or unshipped]
    for prefix in prefixes:
        if not any(measurement.key.startswith(prefix) for measurement in measurements):
            names = ", ".join(dict.fromkeys(measurement.name for measurement in measurements))
            raise LensError(f"No table's name starts with {prefix!r}. The tables are: {names}.")
    return [measurement for measurement in measurements if measurement.key.startswith(tuple(prefixes))]


def run(
    profile: ProfileName = None,
    only: Annotated[list[str] | None, Option(help="Only tables whose name has this prefix.")] = None,
    unshipped: Annotated[
        bool, Option(help="Also the generations behind tables that ship as scores.")
    ] = False,
    plugin: Plugins = None,
    workers: Annotated[int, Option(min=1, help="Local processes. GPUs are assigned round-robin.")] = 1,
    slurm: Annotated[
        bool, Option("--slurm", help="Submit job arrays, as the profile's slurm table says.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List what is missing, and compute nothing.")] = False,
) -> None:
    """Compute the tables that a profile is missing. Stop it at any time: the next run resumes."""
    if slurm and workers > 1:
        raise LensError("Choose either --slurm or --workers.")
    selected_profile = load_selected_profile(profile, plugin)
    if dry_run:
        selected_profile, unreachable = planning.pin_unreachable_models(selected_profile)
    measurements = _select_measurements(selected_profile, only, unshipped)
    if dry_run:
        missing = planning.list_missing_work(measurements)
        if len(missing):
            echo(missing.to_string(index=False))
        echo(f"Missing: {len(missing)} of {len(measurements)} tables, {missing['chunks'].sum():,} chunks.")
        if unreachable:
            raise LensError("\n".join(unreachable))
        return
    if slurm or workers > 1:
        with (
            executors.start_cluster_executor(selected_profile)
            if slurm
            else executors.start_local_workers(selected_profile, workers) as runner
        ):
            executors.run_in_stages(measurements, runner)
    else:
        for measurement in measurements:
            measurement.run()
    echo(f"Finished tables: {len(measurements)}.")


def fetch(profile: ProfileName = None, plugin: Plugins = None) -> None:
    """Download the models and data of a profile, so that it can run with no network."""
    for name in planning.fetch_dependencies(load_selected_profile(profile, plugin)):
        echo(name)
    echo("All here. Set HF_HUB_OFFLINE=1 where there is no network.")


def _ship_detector(book: Profile) -> None:
    """Write the main model's detector, if the states that it is fitted on are in the cache."""
    answers = shipped_detector.list_answers(book)
    if not any(measurement.list_missing_chunks() for measurement in answers):
        path = get_shipped_detector_directory() / f"{Path(answers[0].model).name}.json"
        shipped_detector.fit_general_detector(book, get_detector_settings(answers[0])).save(path)
        echo(f"Wrote {path}.")


def ship(
    prune: Annotated[
        bool, Option("--prune", help="Delete the superseded files that this command lists.")
    ] = False,
) -> None:
    """Copy the book profile's chunks and saved claims to data/results, and list superseded files."""
    book = load_selected_profile("book", None)
    tables = [measurement for measurement in list_measurements(book) if measurement.ships]
    for table in tables:
        table.ship()
    missing_count = sum(bool(table.list_missing_chunks()) for table in tables)
    echo(f"Shipped in full: {len(tables) - missing_count} of {len(tables)} tables.")
    if missing_count:
        echo("Compute the others with `hallucination-lens run --profile book`.")
    _ship_detector(book)
    if stale := claims.ship_claims(book):
        echo(f"Stale claims were not shipped. Run these chapters again: {', '.join(stale)}.")
    superseded = [
        *pruning.find_superseded_tables({table.key for table in tables}),
        *claims.find_superseded_claims(book),
    ]
    for directory, file_count in Counter(path.parent for path in superseded).items():
        echo(f"Superseded: {directory} ({file_count} files)")
    if prune:
        pruning.delete_files(superseded)
        echo(f"Deleted {len(superseded):,} files.")
    elif superseded:
        echo(
            f"Nothing was deleted. `hallucination-lens ship --prune` deletes these {len(superseded):,} files."
        )
