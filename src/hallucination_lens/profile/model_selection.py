"""Selecting the model of a profile: a name, a directory, or a user's `Model`."""

import os
from pathlib import Path

from ..errors import LensError
from ..utils.files import expand_path
from .schema import STUDIES, Profile
lazy from ..engine.model import Model
lazy from .loader import load_profile

type ModelArgument = Model | str | Path


def _check_instance(profile: Profile, model: object) -> None:
    if not isinstance(model, Model):
        raise LensError(
            f"Expected a name, a directory or an hl.Model, but got a {type(model).__name__}. "
            "For a network in memory, pass hl.load_model(network, tokenizer=tokenizer)."
        )
    if model.hooks:
        raise LensError(
            "The model has hooks from with_hooks, which no cache key can cover. Define them in a plugin, "
            "and set the profile's plugins and hooks."
        )
    has_pin = any(key.startswith(f"pins.{model.name}.") for key in profile._given_keys)
    if has_pin or profile.device_map or profile.device not in ("auto", str(model.device), model.device.type):
        raise LensError(f"pins, device and device_map do not apply to {model.name}, which is already loaded.")


def select_model(profile: Profile, model: ModelArgument) -> Profile:
    """Return `profile` with `model` as the only model of every study."""
    if isinstance(model, str | Path):
        path, instance = expand_path(model), None
        name = str(path.resolve() if os.path.isdir(path) else model)
    else:
        _check_instance(profile, model)
        name, instance = model.name, model
    studies = {study: getattr(profile, study) for study in STUDIES}
    for study, section in studies.items():
        runs = [run.model_copy(update={"model": name}) for run in section.runs[:1]]
        studies[study] = section.model_copy(update={"runs": runs})
    selected = profile.model_copy(update=studies | {"live_model": name})
    selected._model = instance
    return selected


def build_scoring_profile(profile: Profile | ModelArgument | None, model: ModelArgument | None) -> Profile:
    """Return the profile for the arguments of `score_questions`. A model alone gets the book's settings."""
    if isinstance(profile, Profile):
        return profile if model is None else select_model(profile, model)
    if isinstance(profile, str | Path):
        raise LensError(f"profile is {profile!r}. Pass hl.load_profile(NAME), or name a model with model=.")
    if (profile is None) == (model is None):
        raise LensError("Pass a profile from hl.load_profile, one model, or both.")
    return load_profile("book", model=model if profile is None else profile)
