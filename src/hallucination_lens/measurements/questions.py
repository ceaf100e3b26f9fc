"""A profile's question sets, sampling settings and prompts."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..datasets.items import Question
from ..datasets.loader import ALL_SETS, get_record_count, load_questions
from ..datasets.prompts import ANSWER_START, PromptFormat, build_plain_messages
from ..datasets.readers import read_question_table
from ..datasets.staleness import has_changed_format, has_changed_questions
from ..errors import LensError
from ..generation import Sampling
from ..grading.graders import select_gradable
from ..profile.pins import get_cached_value, resolve_dataset_version
from ..profile.schema import Profile
from ..utils.files import read_text, resolve_input_file
from ..utils.hashing import compute_digest
from .items import Items, shuffle_by_hash
lazy from ..engine.chat import encode_chat
lazy from ..engine.model import Model


def _resolve_question_version(source: str) -> str:
    """Return the dataset version for a key. A file gets a new one if its format 1 results are stale."""
    version = resolve_dataset_version(source)
    if source in ALL_SETS:
        return version

    def compute_version() -> str:
        is_stale = Path(source).is_file() and has_changed_questions(read_question_table(source))
        return compute_digest(version, 2) if is_stale else version

    return get_cached_value(["question edition", version], compute_version)


def _is_short(profile: Profile) -> bool:
    return profile.answer_style in (None, "short")


def build_question_items(profile: Profile, set_name: str, n: int | None, graded: bool = True) -> Items:
    if not _is_short(profile) or profile.layer is not None or not profile.inside.sampling.samples:
        raise LensError(
            "answer_style, layer and inside.sampling.samples = 0 apply only to scoring a file. "
            f"Remove them from the profile {profile.name} to run the book's studies."
        )
    source, grader = profile.sets[set_name].source, profile.inside.grader

    def load() -> list[Question]:
        questions = load_questions(source)
        if graded:
            select_gradable(grader, questions, len(questions), source)
        return shuffle_by_hash(questions, profile.seed)

    return Items(_resolve_question_version(source), load, profile.inside.chunk, n, get_record_count(source))


def get_default_sampling(profile: Profile) -> Sampling:
    sampling, end_of_turn = profile.inside.sampling, profile.chat.end_of_turn
    return replace(sampling, seed=profile.seed, stop=(*sampling.stop, *filter(None, [end_of_turn])))


def _read_chat_template(profile: Profile) -> str | None:
    return profile.chat.template and read_text(resolve_input_file(profile.chat.template))


def describe_prompt_settings(profile: Profile) -> dict[str, Any]:
    """Return every setting that affects a question's prompt, for a result key."""
    formats = [profile.closed_book_prompt, profile.passage_prompt]
    settings: dict[str, Any] = {"prompts": formats}
    is_changed = any(map(has_changed_format, formats))
    if profile.chat.is_enabled:
        template, instruction = _read_chat_template(profile), profile.chat.instruction
        settings["chat"] = [template, profile.chat.arguments, instruction]
        is_changed |= "strftime_now" in (template or "") or has_changed_format(PromptFormat(instruction))
        is_changed |= bool(profile.chat.arguments.get("enable_thinking"))  # format 1 added ANSWER_START
    settings |= {} if _is_short(profile) else {"answer style": profile.answer_style}
    return settings | ({"prompt version": 2} if is_changed else {})


def encode_question(
    profile: Profile,
    model: Model,
    set_name: str,
    question: Question,
    prompt_format: PromptFormat | None = None,
) -> list[int]:
    """Tokenize a question's prompt, with the chat template if it is enabled and the model has one."""
    prompt_format = prompt_format or (
        profile.passage_prompt if question.context else profile.closed_book_prompt
    )
    history = profile.sets[set_name].history
    if profile.chat.is_enabled and (profile.chat.template or model.tokenizer.chat_template):
        prompt_format = (
            prompt_format
            if question.context
            else replace(prompt_format, instruction=profile.chat.instruction)
        )
        if _is_short(profile):
            messages, reply_start = prompt_format.messages(question, history), ANSWER_START
        else:
            messages, reply_start = build_plain_messages(prompt_format, question, history), ""
        return encode_chat(
            model.tokenizer, messages, _read_chat_template(profile), profile.chat.arguments, reply_start
        )
    return list(
        model.tokenizer.encode(
            prompt_format.prompt(question, history), split_special_tokens=True, verbose=False
        )
    )
