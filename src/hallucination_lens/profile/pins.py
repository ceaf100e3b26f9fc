"""Resolving a profile's model revisions, dtypes and dataset versions, from the cache where possible."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, field_serializer

from ..datasets import loader as datasets
from ..engine.hub import find_revision, matches_revision
from ..errors import LensError
from ..store import (
    get_cached_results_directory,
    get_shipped_results_directory,
    read_versioned_json,
    write_versioned_json,
)
from ..utils.hashing import compute_digest
from ..utils.paths import get_cache_directory
from .plugins import PluginFunction, find_function
from .schema import Pin, Profile
lazy from ..engine import loading
lazy from ..engine.model import Model


class ModelSpec(BaseModel, frozen=True):
    """A model's identity in result keys. `device`, `device_map` and `instance` are excluded from them."""

    name: str
    revision: str
    dtype: str
    hooks: dict[str, PluginFunction] = Field({}, exclude_if=lambda hooks: not hooks)
    device: str = Field("auto", exclude=True)
    device_map: str | None = Field(None, exclude=True)
    instance: Any = Field(None, exclude=True)
    """The user's `Model`, which is used in place of loading `name`."""

    @field_serializer("hooks")
    def _serialize_hooks(self, hooks: dict[str, PluginFunction]) -> dict[str, str]:
        return {point: function.version for point, function in hooks.items()}


def get_cached_value(key: list[str], compute: Callable[[], str], force_refresh: bool = False) -> str:
    """Return the cached value for `key`. Call `compute` if there is none or `force_refresh` is true."""
    path = get_cache_directory() / "resolved" / f"{compute_digest(key)}.json"
    cached = read_versioned_json(path)["answer"] if path.is_file() else None
    value = compute() if force_refresh or cached is None else cached
    if value != cached:
        write_versioned_json(path, {"question": key, "answer": value})
    return str(value)


def _find_key_revision(name: str) -> str:
    """Return the revision for result keys: the current one, or a format 1 equivalent that is in use."""
    current_revision = find_revision(name)

    def find_stored_revision() -> str:
        pattern = re.compile(re.escape(json.dumps(name)) + r',\s*(?:"revision": )?"([0-9a-f]{16})"')
        manifests = [
            *get_cached_results_directory().glob("*/manifest.json"),
            *get_shipped_results_directory().glob("*/manifest.json"),
        ]
        manifests.sort(key=lambda manifest: manifest.stat().st_mtime_ns, reverse=True)
        texts = (manifest.read_text("utf-8", "replace") for manifest in manifests)
        stored = dict.fromkeys(revision for text in texts for revision in pattern.findall(text))
        return next((r for r in stored if matches_revision(name, current_revision, r)), current_revision)

    if not Path(name).is_dir():
        return current_revision
    return get_cached_value(["key revision", name, current_revision], find_stored_revision)


def get_model_instance(profile: Profile, name: str) -> Model | None:
    """Return the user's `Model`, if `profile` has one of that name."""
    return profile._model if profile._model and profile._model.name == name else None


def resolve_revision(profile: Profile, name: str) -> str:
    if instance := get_model_instance(profile, name):
        return instance.compute_revision()
    revision = profile.pins.get(name, Pin()).revision
    return revision or get_cached_value(
        ["revision", name], lambda: _find_key_revision(name), Path(name).is_dir()
    )


def resolve_model_spec(profile: Profile, name: str) -> ModelSpec:
    revision = resolve_revision(profile, name)
    device = None if profile.slurm.gpus else profile.device  # jobs run on other hardware than the login node

    dtype: str = profile.pins.get(name, Pin()).dtype
    if instance := get_model_instance(profile, name):
        dtype = str(instance.dtype).removeprefix("torch.")
    elif dtype == "auto":
        dtype = get_cached_value(
            ["dtype", name, revision, str(device)], lambda: loading.find_dtype(name, revision, device)
        )
    hooks = {point: find_function(function, profile.plugins) for point, function in profile.hooks.items()}
    return ModelSpec(
        name=name,
        revision=revision,
        dtype=dtype,
        hooks=hooks,
        device=profile.device,
        device_map=profile.device_map,
        instance=instance,
    )


def count_layers(profile: Profile, name: str) -> int:
    """Return the model's number of blocks, without loading its weights."""
    if instance := get_model_instance(profile, name):
        return instance.layers
    return int(loading.load_config(name, resolve_revision(profile, name)).get_text_config().num_hidden_layers)


def resolve_dataset_version(source: str) -> str:
    if source in datasets.ALL_SETS:
        return datasets.get_dataset_version(source)
    return get_cached_value(
        ["edition", source], lambda: datasets.get_dataset_version(source), Path(source).is_file()
    )


@lru_cache(maxsize=1)
def _get_model_slot(*arguments: str | None) -> list[Model]:
    return []


def get_loaded_model(spec: ModelSpec) -> Model:
    """Return the model of `spec`. At most one is cached, and it is released before the next loads."""
    hooks = {point: function.call for point, function in spec.hooks.items()}
    if spec.instance:
        model: Model = spec.instance.get_snapshot()
        if model.compute_revision() != spec.revision:
            raise LensError(
                f"{spec.name} changed after this table was defined. Repeat the call that defines it."
            )
        return model.with_hooks(hooks)
    arguments = spec.name, spec.dtype, spec.device, spec.revision, spec.device_map
    if not (slot := _get_model_slot(*arguments)):
        slot.append(loading.load_checkpoint(*arguments))
    return slot[0].with_hooks(hooks)


def load_live_model(profile: Profile) -> Model:
    """Load the small model that notebooks run interactively, without the profile's hooks.

    Args:
        profile: Its `live_model` names the model; its `pins` and `device` apply.

    Returns:
        The model. Repeated calls reuse its weights until another model is loaded.

    Raises:
        LensError: If the model cannot be found or loaded.
    """
    name = profile.live_model
    return get_model_instance(profile, name) or get_loaded_model(
        resolve_model_spec(profile, name)
    ).with_hooks({})
