"""Rejecting chat settings that would have no effect on a model. Only its tokenizer is loaded."""

import re
from typing import Any

lazy from transformers import AutoTokenizer

from ..engine.hub import find_tokenizer_source, translate_hub_errors
from ..errors import LensError
from ..profile.pins import get_model_instance, resolve_revision
from ..profile.schema import Profile
from ..utils.files import read_text, resolve_input_file


def load_tokenizer(profile: Profile, model_name: str) -> Any:
    if instance := get_model_instance(profile, model_name):
        return instance.tokenizer
    name, revision = find_tokenizer_source(model_name, resolve_revision(profile, model_name))
    with translate_hub_errors(name):
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def check_chat_settings(profile: Profile, model_name: str) -> None:
    """Raise LensError for a missing template, an unused template argument or an unknown end-of-turn token."""
    chat = profile.chat
    arguments = chat.arguments if chat.is_enabled else {}
    if not (chat.use or arguments or chat.end_of_turn is not None):
        return
    tokenizer = load_tokenizer(profile, model_name)
    if (token := chat.end_of_turn) is not None:
        token_ids = tokenizer.encode(token, add_special_tokens=False)
        is_single_token = len(token_ids) == 1 and token_ids != [tokenizer.unk_token_id]
        if not is_single_token and token not in tokenizer.get_vocab():
            raise LensError(
                f"chat.end_of_turn (--end-of-turn) is {token!r}, which is not a token of {model_name}. "
                "To end an answer at any text, use --stop."
            )
    template = read_text(resolve_input_file(chat.template)) if chat.template else tokenizer.chat_template
    if not template and (chat.use or arguments):
        raise LensError(
            f"{model_name} has no chat template. Give one with --chat-template (chat.template), "
            "or remove --chat and --chat-argument (chat.use and chat.arguments)."
        )
    for name in arguments:
        if name not in re.findall(r"\w+", str(template)):
            raise LensError(f"The chat template does not use the argument {name!r} (--chat-argument).")
