"""The directory of a profile's claims, and those in which earlier releases saved them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..profile.schema import Profile
from ..utils.hashing import compute_digest

_LEGACY_OPTIONAL_KEYS = re.findall(
    r"\w+",
    """revision dtype n history examples example_passage variants_n grader samples temperature top_k top_p
    max_new_tokens seed stop entailment bertscore bertscore_layer questions_n chat use template arguments
    end_of_turn instruction plugins hooks device device_map slurm partition account gpus cpus memory_gb
    minutes chunks_per_job jobs_at_once""",
)
"""The profile keys that had a default in the first release, which hashed their defaults too."""
_RAISED_SIZES = {("semantic", "n"): (300, 2000), ("inside", "variants_n"): (500, 2000)}
"""For each size that the `book` profile has raised, its value in the first release and now."""
_ADDED_MODELS = {"HuggingFaceTB/SmolLM2-1.7B"}
"""The models that the `book` profile has added to `pins` and `inside.runs` since the first release."""


def get_claims_directory(root: Path, profile: Profile) -> Path:
    return root / "claims" / compute_digest(profile.dump_study_settings())


def _restore_defaults(explicit: Any, complete: Any) -> Any:
    """Return the profile dump `complete`, without later releases' keys that `explicit` lacks."""
    if isinstance(complete, list) and explicit:
        return list(map(_restore_defaults, explicit, complete, strict=True))
    if not isinstance(complete, dict):
        return complete
    keys = complete.keys() & {*explicit, *_LEGACY_OPTIONAL_KEYS}
    return {key: _restore_defaults(explicit.get(key, {}), complete[key]) for key in keys}


def _get_legacy_directory(root: Path, profile: Profile) -> Path:
    """Return the directory in which the first release saved the claims of `profile`."""
    excluded = {"scoring_grader", "allow_large_runs"}
    explicit = profile.model_dump(mode="json", exclude=excluded, exclude_defaults=True)
    return root / "claims" / compute_digest(_restore_defaults(explicit, profile.model_dump(mode="json")))


def _revert_inherited_settings(profile: Profile) -> Profile:
    """Return `profile` as the first release loaded it, before the `book` profile's runs were extended."""
    given_keys, settings = profile._given_keys, profile.model_dump()
    for (section, key), (legacy_size, current_size) in _RAISED_SIZES.items():
        # The key `n` of a profile can lower an inherited size.
        if (
            f"{section}.{key}" not in given_keys
            and legacy_size < (settings[section][key] or 0) <= current_size
        ):
            settings[section][key] = legacy_size
    if "inside.runs" not in given_keys:
        runs = settings["inside"]["runs"]
        runs[1:] = [run for run in runs[1:] if run["model"] not in _ADDED_MODELS]
    for model in _ADDED_MODELS:
        pin = settings["pins"].pop(model, {})
        if given_fields := {key: value for key, value in pin.items() if f"pins.{model}.{key}" in given_keys}:
            settings["pins"][model] = given_fields
    return profile.model_validate(settings)


def list_claims_directories(roots: Sequence[Path], profile: Profile) -> list[Path]:
    """List the directories under `roots` that can hold the claims of `profile`, in rising precedence."""
    return [
        get_directory(root, version)
        for version in (_revert_inherited_settings(profile), profile)
        for root in roots
        for get_directory in (_get_legacy_directory, get_claims_directory)
    ]
