"""Answer styles: the default prompt, length and stop strings of short, sentence and reasoning answers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast, get_args

from ..datasets.prompts import PromptFormat
from ..datasets.readers import QuestionTable
from ..errors import LensError
from ..generation import Sampling
from ..profile.schema import AnswerStyle, Profile
from .answers import get_main_run
from .chat_validation import check_chat_settings, load_tokenizer

STYLE_COLUMN = "answer_style"
MAX_NEW_TOKENS = {"sentence": 256, "reasoning": 2048}


def _read_table_style(source: QuestionTable) -> AnswerStyle:
    """Return the style with which `score` wrote `source`. Only the output of `short` has no column for it."""
    styles = {question.extra.get(STYLE_COLUMN) or "short" for question in source.questions}
    if len(styles) > 1 or not styles <= set(get_args(AnswerStyle)):
        raise LensError(
            f"The column {STYLE_COLUMN!r} must hold one answer style, but has {sorted(map(str, styles))}. "
            "Choose one with --answer-style (answer_style)."
        )
    return cast(AnswerStyle, styles.pop())


def _select_answer_style(
    profile: Profile, source: QuestionTable, fitted_style: AnswerStyle | None
) -> AnswerStyle:
    """Return the profile's style, or else the first that the settings, `source` or the detector imply."""
    is_thinking, has_responses = profile.chat.arguments.get("enable_thinking"), "response" in source.headers
    if style := profile.answer_style:
        if is_thinking is not None and bool(is_thinking) != (style == "reasoning"):
            raise LensError(
                f"answer_style={style!r} (--answer-style) conflicts with the chat argument "
                f"enable_thinking={is_thinking}. Remove the argument: 'reasoning' sets it."
            )
        return style
    if is_thinking:
        return "reasoning"
    if source.was_scored and has_responses:
        return _read_table_style(source)
    return fitted_style or ("sentence" if has_responses else "short")


def apply_answer_style(profile: Profile, style: AnswerStyle, model_name: str) -> Profile:
    """Return `profile` with the defaults of `style`, for each setting that the user did not give."""
    chat = profile.chat.apply_scoring_default()
    profile = profile.model_copy(update={"answer_style": style, "chat": chat})
    if style == "short":
        return profile

    def replace_defaults[T: (PromptFormat, Sampling)](value: T, section: str, **defaults: Any) -> T:
        keys = (key for key in defaults if f"{section}.{key}" not in profile._given_keys)
        return replace(value, **{key: defaults[key] for key in keys})

    formats = {
        name: replace_defaults(getattr(profile, name), name, instruction="", examples=())
        for name in ("closed_book_prompt", "passage_prompt")
    }
    has_template = chat.use and (chat.template or load_tokenizer(profile, model_name).chat_template)
    # Without a chat template there is no end of turn, so an answer still ends with its line.
    sampling = profile.inside.sampling
    stop, length = () if has_template else sampling.stop, MAX_NEW_TOKENS[style]
    sampling = replace_defaults(sampling, "inside.sampling", max_new_tokens=length, stop=stop)
    if "chat.instruction" not in profile._given_keys:
        chat = chat.model_copy(update={"instruction": formats["closed_book_prompt"].instruction})
    if style == "reasoning" and has_template:
        chat = chat.model_copy(update={"arguments": chat.arguments | {"enable_thinking": True}})
    inside = profile.inside.model_copy(update={"sampling": sampling})
    return profile.model_copy(update=formats | {"inside": inside, "chat": chat})


def resolve_profile(
    profile: Profile, source: QuestionTable, one_pass: bool, fitted_settings: Mapping[str, Any] | None = None
) -> Profile:
    """Return the settings that score `source`. A fitted detector supplies the default style and layer."""
    model_name, sampling = get_main_run(profile).model, profile.inside.sampling
    check_chat_settings(profile, model_name)
    if one_pass and profile.layer is not None:
        raise LensError(
            f"layer={profile.layer} (--layer) selects the samples' embedding, but none are drawn."
        )
    layer, fitted_style = profile.layer, None
    if fitted_settings is not None:
        layer = fitted_settings.get("layer") if layer is None else layer
        fitted_style = fitted_settings.get("answer style", "short")
    inside = profile.inside.model_copy(
        update={"sampling": replace(sampling, samples=0) if one_pass else sampling}
    )
    profile = profile.model_copy(update={"inside": inside, "layer": layer})
    return apply_answer_style(profile, _select_answer_style(profile, source, fitted_style), model_name)
