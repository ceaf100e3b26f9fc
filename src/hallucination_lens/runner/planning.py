"""Planning a run: a profile's models and datasets, and its missing work."""

from collections.abc import Iterator, Sequence

import pandas as pd

from ..datasets import loader as datasets
from ..engine.hub import download_model
from ..errors import LensError
from ..measurements.base import Measurement
from ..measurements.cost import count_missing_work
from ..profile.pins import resolve_model_spec, resolve_revision
from ..profile.schema import STUDIES, Pin, Profile
from ..studies.lenses import SAMPLED
from ..studies.spans import MUSHROOM, uses_mushroom


def list_language_models(profile: Profile) -> list[str]:
    models = [run.model for study in STUDIES for run in getattr(profile, study).runs]
    return list(dict.fromkeys([*models, profile.live_model]))


def list_auxiliary_models(profile: Profile) -> list[str]:
    names = profile.inside.encoder, profile.semantic.entailment, profile.semantic.bertscore
    return [name for name in names if name and profile.inside.runs]


def list_datasets(profile: Profile) -> list[str]:
    lens = profile.tuned_lens
    sources = [profile.sets[name].source for name in profile.sets_in_use]
    if profile.known_facts.runs or profile.ablation.runs:
        sources += [profile.known_facts.facts, lens.text, lens.held_out_text]
    sources += MUSHROOM if uses_mushroom(profile) else ()
    return [source for source in dict.fromkeys(sources) if source != SAMPLED]


def fetch_dependencies(profile: Profile) -> Iterator[str]:
    """Download all models and data, and record their revisions. Yields each name before its download."""
    for source in list_datasets(profile):
        yield source
        datasets.fetch(source)
    for name in [*list_language_models(profile), *list_auxiliary_models(profile)]:
        yield name
        download_model(name, resolve_revision(profile, name))
    for name in list_language_models(profile):
        resolve_model_spec(profile, name)


def pin_unreachable_models(profile: Profile) -> tuple[Profile, list[str]]:
    """Pin each unresolvable model to a placeholder revision. Return that profile and the error messages."""
    pins, errors = dict(profile.pins), []
    for name in [*list_language_models(profile), *list_auxiliary_models(profile)]:
        try:
            resolve_revision(profile, name)
        except LensError as error:
            pins[name] = Pin(revision="unknown", dtype="float32")
            errors.append(str(error))
    return profile.model_copy(update={"pins": pins}), errors


def list_missing_work(measurements: Sequence[Measurement]) -> pd.DataFrame:
    """Return a row per incomplete table, with its missing chunk and item counts."""
    rows = [
        (table.key, table.label, *count_missing_work(table, table.count_items())) for table in measurements
    ]
    return pd.DataFrame([row for row in rows if row[2]], columns=["table", "of", "chunks", "items"])
