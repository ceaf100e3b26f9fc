"""The measurement of a user's answers, generated or supplied, and the settings that identify it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ..datasets.items import Question
from ..engine.hub import find_revision
from ..errors import LensError
from ..generation import Embedding
from ..measurements.base import Measurement
from ..measurements.generations import DEFAULT_ARM, DecodedArms, measure_generations
from ..measurements.items import Items
from ..measurements.questions import get_default_sampling
from ..profile.pins import count_layers
from ..profile.schema import Profile, QuestionSet, Run
from .responses import AnsweredQuestion, build_continuation, find_skip_reason
lazy from ..engine.model import Model
lazy from ..methods import sampler

SET_NAME = "questions"
_NAME_PREFIXES = {False: "", True: "read-", "states": "state-"}


def get_main_run(profile: Profile) -> Run:
    if not profile.inside.runs:
        raise LensError(f"The profile {profile.name} has no model under inside.runs.")
    return profile.inside.runs[0]


def check_layer(profile: Profile) -> None:
    """Raise LensError if `profile.layer` exceeds the main model's layer count. No weights are loaded."""
    name = get_main_run(profile).model
    if profile.layer is not None and profile.layer > (layer_count := count_layers(profile, name)):
        raise LensError(
            f"layer={profile.layer} (--layer) is out of range: {name} takes a layer from 0 to {layer_count}."
        )


def measure_answers(
    profile: Profile, questions: Sequence[Question], read: bool | Literal["states"]
) -> Measurement:
    """Return the measurement of answers, with no items: `read_answers` supplies the missing ones."""
    profile = profile.model_copy(update={"sets": {SET_NAME: QuestionSet(source=SET_NAME)}})
    sampling, embedding = get_default_sampling(profile), Embedding(profile.layer)
    answered = {question.id: question for question in questions if isinstance(question, AnsweredQuestion)}

    def decode(model: Model, prompts: Sequence[list[int]], ids: Sequence[str]) -> DecodedArms:
        responses = None
        if answered:
            pairs = zip(prompts, ids, strict=True)
            responses = [build_continuation(model, prompt, answered[row_id]) for prompt, row_id in pairs]
            ids = [answered[row_id].question.id for row_id in ids]
        generations = sampler.generate(
            model, prompts, sampling, embedding=embedding, ids=ids, read=read, responses=responses
        )
        return enumerate({DEFAULT_ARM: generation} for generation in generations)

    sample_length = sampling.max_new_tokens if sampling.samples else 0
    return measure_generations(
        profile,
        get_main_run(profile),
        SET_NAME,
        _NAME_PREFIXES[read] + ("responses" if answered else "answers"),
        decode,
        {} if profile.layer is None else {"layer": profile.layer},
        items=Items(),
        find_skip_reason=partial(find_skip_reason, sample_length=sample_length) if answered else None,
    )


def get_detector_settings(measurement: Measurement) -> dict[str, Any]:
    """Return what a fitted detector depends on. A model is identified by its revision, not its path."""
    settings = measurement.description["settings"]
    model, sampling = settings["model"], settings["sampling"]
    name, revision = model["name"], model["revision"]
    if Path(name).is_dir() and not measurement.settings["model"].instance:
        revision = find_revision(name)  # the key may hold a format 1 revision
    return {
        "model revision": revision,
        "dtype": model["dtype"],
        "hook": model.get("hooks"),
        "prompt": settings["prompts"],
        "chat set-up": settings.get("chat"),
        "answer style": settings.get("answer style", "short"),
        "layer": settings.get("layer"),
    } | {key: value for key, value in sampling.items() if key != "seed"}
