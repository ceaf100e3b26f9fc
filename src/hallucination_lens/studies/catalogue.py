"""Every measurement that the book reads under a profile."""

from collections.abc import Iterator
from math import inf

from ..measurements.base import Measurement
from ..measurements.generations import measure_generations
from ..profile.loader import is_book_profile
from ..profile.schema import Profile
from . import (
    ablations,
    baselines,
    better,
    clipped,
    direct_answers,
    explorer,
    inside,
    known_facts,
    lenses,
    second_model,
    shipped_detector,
    spans,
    sweeps,
)
from .starter_run import list_starter_measurements
from .token_changes import measure_token_changes


def _list_fact_measurements(profile: Profile) -> Iterator[Measurement]:
    if profile.known_facts.runs:
        yield known_facts.quoted(profile)
    # The chapter on ablations also reads its model's curves.
    for run in [*profile.known_facts.runs, *profile.ablation.runs]:
        yield from known_facts.list_curve_measurements(profile, run)
        if run in profile.known_facts.runs:
            yield lenses.held_out_kl(profile, run.model)
            yield known_facts.errors(profile, run)
    if profile.known_facts.runs:
        yield explorer.explored(profile)
        yield better.sampled_facts(profile)
        yield from known_facts.list_curve_measurements(profile, direct_answers.get_run(profile), direct=True)
        yield direct_answers.measure_probe(profile)
    for run in profile.ablation.runs:
        yield ablations.ablations(profile, run)


def _list_percentile_sweeps(profile: Profile) -> list[Measurement]:
    study = profile.clipping
    set_names = study.sets if study.runs and study.percentiles else []
    return [clipped.measure_percentile_sweep(profile, name) for name in set_names]


def _list_generation_measurements(profile: Profile) -> Iterator[Measurement]:
    study, clipping = profile.inside, profile.clipping
    for run in study.runs:
        yield from (measure_generations(profile, run, name) for name in study.sets)
        if run is study.runs[0]:
            yield from (
                measure_generations(profile, run.at_most(study.variants_n), name) for name in study.variants
            )
            yield measure_generations(profile, run, profile.semantic.set)
    for run in clipping.runs:
        yield from (clipped.clipped(profile, run, name) for name in clipping.sets)
        if run is clipping.runs[0]:
            yield clipped.block_clipped(profile, run, clipping.sets[-1])
    yield from _list_percentile_sweeps(profile)
    for run in profile.sweeps.runs:
        yield sweeps.sample_counts(profile, run)
        yield sweeps.settings_and_layers(profile, run)
    for run in profile.truthful.runs:
        yield from (sweeps.truthful(profile, run, shots) for shots in profile.truthful.shots)


def list_measurements(profile: Profile) -> list[Measurement]:
    """List the measurements of `profile` in dependency order, each key once."""
    measurements = list(_list_fact_measurements(profile))
    for generations in _list_generation_measurements(profile):
        measurements += [generations, inside.measure_grades(generations)]
        if not generations.ships:
            measurements.append(inside.measure_scores(generations))
    measurements += map(measure_token_changes, _list_percentile_sweeps(profile))
    measurements += [clipped.activations(profile, run) for run in profile.clipping.runs[:1]]
    if profile.inside.runs:
        for predictions in (
            better.measure_predictions(profile),
            shipped_detector.measure_predictions(profile),
            baselines.measure_scores(profile),
        ):
            measurements += [*predictions.inputs, predictions]
        measurements += [
            inside.quoted(profile),
            second_model.semantic_scores(profile),
            second_model.cost(profile),
            *(span_scores := spans.measure_span_scores(profile)).inputs,
            span_scores,
        ]
    if is_book_profile(profile):
        measurements += list_starter_measurements(profile)
    # A table that two studies share is needed at the larger of their sizes.
    by_size = sorted(measurements, key=lambda measurement: measurement.items.n or inf)
    largest = {measurement.key: measurement for measurement in by_size}
    return [largest[key] for key in dict.fromkeys(measurement.key for measurement in measurements)]
