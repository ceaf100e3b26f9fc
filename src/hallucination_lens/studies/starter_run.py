"""A small run of the main models over the starter set, which can be verified without a data set."""

from ..measurements.base import Measurement
from ..measurements.generations import measure_generations
from ..profile.schema import Profile, QuestionSet
from . import known_facts

SIZE = 20
SETS = {"Starter passages": "starter-passages", "Starter questions": "starter-closed-book"}


def list_starter_measurements(profile: Profile) -> list[Measurement]:
    """Completions, curves and generations, with all other settings as in the profile."""
    overrides = {
        "known_facts": profile.known_facts.model_copy(update={"facts": "starter-facts", "chunk": SIZE}),
        "inside": profile.inside.model_copy(update={"chunk": SIZE}),
        "sets": {name: QuestionSet(source=source) for name, source in SETS.items()},
    }
    starter = profile.model_copy(update=overrides)
    measurements = []
    for run in starter.known_facts.runs[:1]:
        measurements += known_facts.list_curve_measurements(starter, run.at_most(SIZE))
    for run in starter.inside.runs[:1]:
        measurements += [measure_generations(starter, run.at_most(SIZE), name) for name in SETS]
    return measurements
