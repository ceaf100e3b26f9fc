"""Loading a profile: inheritance, path resolution, and the shorthand keys that set every study."""

import os
import tomllib
from collections.abc import Iterator, Set
from functools import partial, reduce
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from ..errors import LensError
from ..utils.files import expand_path
from ..utils.paths import get_data_directory
from .model_selection import select_model
from .plugins import find_function, find_grader, load_plugins
from .schema import FACT_STUDIES, QUESTION_STUDIES, SEED_ERROR, STUDIES, Profile

type Content = dict[str, Any]
_PATH_KEYS = {"source", "facts", "questions", "text", "held_out_text", "plugins", "more_plugins", "template"}
_AUXILIARY_MODEL_KEYS = {"encoder", "entailment", "bertscore"}
_MODEL_KEYS = {"model", "live_model", *_AUXILIARY_MODEL_KEYS}
_Name = Annotated[str, Field(min_length=1)]


class ShorthandKeys(BaseModel):
    model: _Name | None = None
    n: PositiveInt | None = None
    questions: _Name | Annotated[list[_Name], Field(min_length=1)] | None = None
    facts: _Name | None = None
    more_plugins: list[str] = []


class _Layer(NamedTuple):
    """The keys of one profile file, or the keyword arguments of `load_profile`, with resolved paths."""

    content: Content
    is_shipped: bool = False


def _merge_settings(base: Content, changes: Content) -> Content:
    return base | {
        key: _merge_settings(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }


def _resolve_paths(value: Any, directory: Path, key: str = "") -> Any:
    """Make existing paths absolute, so that they are independent of the working directory."""
    if isinstance(value, dict) and key not in ("arguments", "options"):
        if key == "pins":
            return {_resolve_paths(model, directory, "model"): pin for model, pin in value.items()}
        return {name: _resolve_paths(child, directory, name) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [_resolve_paths(child, directory, key) for child in value]
    if key not in _PATH_KEYS | _MODEL_KEYS or not isinstance(value, str | Path) or not value:
        return value
    path = directory / expand_path(value)
    exists = os.path.isdir if key in _MODEL_KEYS else os.path.isfile
    return str(path.resolve()) if exists(path) else str(value)


def _select_user_data(base: Content, questions: list[str], facts: str | None) -> Content:
    """Replace all datasets by `questions` and `facts`, and disable the studies that have no data."""
    sets = {Path(source).stem: {"source": source} for source in questions}
    if len(sets) < len(questions):
        raise LensError(f"The files of `questions` need different names: {', '.join(questions)}.")
    disabled_studies = [
        "truthful",
        *(() if questions else QUESTION_STUDIES),
        *(() if facts else FACT_STUDIES),
    ]
    base = _merge_settings(base, {study: {"runs": []} for study in disabled_studies})
    if facts:
        base = _merge_settings(base, {"known_facts": {"facts": facts}})
    if questions:
        first_set, calibration_source = (
            next(iter(sets)),
            "starter-truthful" if "starter-closed-book" in questions else None,
        )
        changes = {
            "sets": sets | {"Calibration": {"source": calibration_source or "starter-closed-book"}},
            "inside": {"sets": list(sets), "variants": []},
            "clipping": {"sets": [first_set], "calibration": ["Calibration"]},
            "sweeps": {"samples_set": first_set, "settings_set": first_set},
            "semantic": {"set": first_set},
        }
        base = _merge_settings(base, changes)
    return base


def _select_model(base: Content, model: str) -> Content:
    runs = {study: {"runs": [run | {"model": model} for run in base[study]["runs"][:1]]} for study in STUDIES}
    return _merge_settings(base, runs | {"live_model": model})


def _limit_sizes(content: Content, n: int) -> Content:
    """Limit every item count and chunk size to `n`, and scale the tuned lens's training with it."""
    limits = dict.fromkeys(("n", "chunk", "block_n", "cost_n"), n) | {"tokens": 100 * n, "steps": 1 + n // 5}
    content = Profile.model_validate(content).model_dump()
    for study in (*STUDIES, "semantic", "better", "tuned_lens"):
        for table in (content[study], *content[study].get("runs", ())):
            table |= {key: min(table[key] or limit, limit) for key, limit in limits.items() if key in table}
    return content


def _get_setting(content: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        content = content.get(key) if isinstance(content, dict) else None
    return content


def _list_dotted_keys(content: Content, prefix: str = "") -> Iterator[str]:
    for key, value in content.items():
        yield from _list_dotted_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]


def _check_changes(changes: Content, merged: Content) -> None:
    """Reject a key of `changes` that would have no effect in `merged`."""
    get_override, get_merged = partial(_get_setting, changes), partial(_get_setting, merged)
    errors = {
        SEED_ERROR: get_override("inside.sampling.seed") not in (None, merged["seed"]),
        "chat.template and chat.arguments have no effect with chat.use = false": (
            (get_override("chat.template") or get_override("chat.arguments"))
            and get_merged("chat.use") is False
        ),
        "device has no effect with device_map. Set only one of them": (
            get_override("device") not in (None, "auto") and get_merged("device_map")
        ),
    }
    for prompt_format in ("closed_book_prompt", "passage_prompt"):
        is_unused = get_override(f"{prompt_format}.example_passage") and not get_merged(
            f"{prompt_format}.examples"
        )
        errors[f"{prompt_format}.example_passage has no effect without {prompt_format}.examples"] = is_unused
    for key, studies in (("facts", FACT_STUDIES), ("questions", tuple(QUESTION_STUDIES))):
        message = f"{key} has no effect, since {studies[0]}.runs is empty. Set facts and questions together"
        errors[message] = get_override(key) and not any(get_merged(f"{study}.runs") for study in studies)
    if message := next((message for message, is_error in errors.items() if is_error), ""):
        raise ValueError(message)


def _find_values(value: Any, keys: Set[str], key: str = "") -> Iterator[Any]:
    """Yield the values of `keys` at any depth."""
    if isinstance(value, dict):
        yield from (item for name, child in value.items() for item in _find_values(child, keys, name))
    elif isinstance(value, list):
        yield from (item for child in value for item in _find_values(child, keys))
    elif key in keys:
        yield value


def _check_pins(profile: Profile, layers: list[_Layer]) -> None:
    """Reject a pin that cannot apply. A pin stays valid if a later layer replaces its model."""
    contents = [profile.model_dump(), *(layer.content for layer in layers)]
    known = {*_find_values(contents, _MODEL_KEYS), *layers[0].content["pins"]}
    language_models = set(_find_values(contents, _MODEL_KEYS - _AUXILIARY_MODEL_KEYS))
    auxiliary_models = set(_find_values(contents, _AUXILIARY_MODEL_KEYS)) - language_models
    for name, pin in profile.pins.items():
        if name not in known:
            raise ValueError(f"pins has an entry for {name!r}, but no setting names that model")
        if pin.revision and os.path.isdir(name):
            raise ValueError(f"pins sets a revision for the directory {name}, whose revision is its content")
        if pin.dtype != "auto" and name in auxiliary_models:
            raise ValueError(f"pins sets a dtype for {name}, but dtype applies only to language models")


def _apply_overrides(base: Content, layer: _Layer) -> Content:
    changes = layer.content
    shorthand = ShorthandKeys.model_validate(changes)
    if shorthand.questions or shorthand.facts:
        questions = (
            [shorthand.questions] if isinstance(shorthand.questions, str) else shorthand.questions or []
        )
        base = _select_user_data(base, questions, shorthand.facts)
    if (
        isinstance(prompt_format := changes.get("closed_book_prompt"), dict)
        and "instruction" in prompt_format
    ):
        base = _merge_settings(
            base, {"chat": {"instruction": prompt_format["instruction"]}}
        )  # also for chats
    if (grader := _get_setting(changes, "inside.grader")) and not layer.is_shipped:
        base = base | {"scoring_grader": grader}
    if shorthand.model:
        base = _select_model(base, shorthand.model)
    content = _merge_settings(
        base, {key: value for key, value in changes.items() if key not in ShorthandKeys.model_fields}
    )
    _check_changes(changes, content)
    if shorthand.more_plugins:
        content["plugins"] = [*content.get("plugins", []), *shorthand.more_plugins]
    return _limit_sizes(content, shorthand.n) if shorthand.n else content


def _read_layers(name: str, directory: Path, visited: tuple[Path, ...] = ()) -> list[_Layer]:
    """Return the layers of a profile, from `book` to the named file."""
    shipped = {path.stem: path for path in sorted((get_data_directory() / "profiles").glob("*.toml"))}
    path = shipped.get(name) or (directory / expand_path(name)).resolve()
    if not path.is_file():
        raise LensError(f"The profile {name!r} is neither a file nor one of {', '.join(shipped)}.")
    if path in visited:
        raise LensError(f"The profile {path} extends itself.")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise LensError(f"The profile {path} is not TOML in UTF-8: {error}") from error
    if not content:
        raise LensError(f"The profile {path} is empty.")
    if "name" in content:
        raise LensError(f"The profile {path} sets name, but a profile's name is its path. Remove that key.")
    content["name"] = name
    if path == shipped["book"]:
        return [_Layer(content, is_shipped=True)]
    base = _read_layers(str(content.pop("extends", "book")), path.parent, (*visited, path))
    return [*base, _Layer(_resolve_paths(content, path.parent), is_shipped=path in shipped.values())]


def load_profile(name: str | Path | None = None, **changes: Any) -> Profile:
    """Load a profile, validate it, and load its plugins.

    Args:
        name: "book", "paper", "starter", or the path of a TOML file. The default is the environment
            variable `HALLUCINATION_LENS_PROFILE`, or else "book".
        **changes: Keys of a profile file that override it, such as `model="gpt2"`, `n=50` or
            `questions="mine.csv"`. `model` can also be a `Model`.

    Returns:
        An immutable `Profile`.

    Raises:
        LensError: If the file is missing or malformed, a setting is invalid or has no effect, or a
            plugin, grader or hook cannot be loaded.
    """
    if not isinstance(changes.get("model"), str | Path | None):
        model = changes.pop("model")
        return select_model(load_profile(name, **changes), model)
    name = str(name or os.environ.get("HALLUCINATION_LENS_PROFILE") or "book")
    layers = [*_read_layers(name, Path.cwd()), _Layer(_resolve_paths(changes, Path.cwd()))]
    try:
        profile = Profile.model_validate(reduce(_apply_overrides, layers[1:], layers[0].content))
        _check_pins(profile, layers)
    except ValidationError as error:
        messages = [
            f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}".lstrip(": ") for detail in error.errors()
        ]
        raise LensError(
            f"The settings of the profile {name} are not valid. " + "; ".join(messages)
        ) from error
    except ValueError as error:
        raise LensError(f"The settings of the profile {name} are not valid: {error}.") from error
    user_contents = (layer.content for layer in layers if not layer.is_shipped)
    profile._given_keys = frozenset(key for content in user_contents for key in _list_dotted_keys(content))
    load_plugins(profile.plugins)
    find_grader(profile.scoring_grader, profile.plugins)
    find_grader(profile.inside.grader, profile.plugins)
    for function in profile.hooks.values():
        find_function(function, profile.plugins)
    return profile


def is_book_profile(profile: Profile) -> bool:
    """Return whether the studies of `profile` are those of the `book` profile, whose tables ship."""
    return profile.dump_study_settings() == load_profile("book").dump_study_settings()
