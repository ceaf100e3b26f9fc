"""Chat templates: the tokens of a conversation, and the token that ends the model's turn."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from ..errors import LensError
from .reasoning import ends_in_open_tag

# A reasoning model would use up a short answer, and Llama 3 would put today's date in each prompt.
DEFAULT_ARGUMENTS = {"enable_thinking": False, "date_string": "01 Jan 2025"}

# Other templates call `strftime_now`. A template argument cannot be a function, so a macro shadows it.
_DATE_FIELDS = {f"%{code}": datetime(2025, 1, 1).strftime(f"%{code}") for code in "aAbBcdeFHIjmMpSTxXyY"}
_DATE_FIELDS |= {"%-d": "1", "%-m": "1"}
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({code!r}, {text!r})" for code, text in _DATE_FIELDS.items())
    + " }}{% endmacro %}\n"
)


def encode_chat(
    tokenizer: Any,
    messages: Sequence[Mapping[str, str]],
    template: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    reply_start: str = "",
) -> list[int]:
    """The ids up to and including `reply_start`. Only the template writes control tokens, BOS included.

    `reply_start` is omitted if the model is to reason first: with `enable_thinking`, or after `<think>`.
    """
    options = DEFAULT_ARGUMENTS | {"add_generation_prompt": True} | dict(arguments or {})
    reply_start = "" if options["enable_thinking"] else reply_start
    try:
        # Jinja drops a template's last newline, so that must not come before the reply.
        source = tokenizer.get_chat_template(template).removesuffix("\n").removesuffix("\r")
        token_ids = tokenizer.apply_chat_template(
            messages,
            chat_template=_DATE_MACRO + source + "{{ reply_start }}",
            reply_start=reply_start,
            sanitize_control_tokens=True,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
            **options,
        )
    except (TemplateError, TypeError, ValueError) as error:
        raise LensError(f"The chat template fails on this prompt: {error}") from error
    if reply_start and ends_in_open_tag(tokenizer, token_ids, reply_start):
        return encode_chat(tokenizer, messages, template, arguments)
    return list(token_ids)


def find_end_of_turn_token(tokenizer: Any) -> int | None:
    """The added token that the model's own template puts after a reply. Some configurations omit it."""
    if not tokenizer.chat_template:
        return None
    exchange = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]
    try:
        text = tokenizer.apply_chat_template(exchange, tokenize=False)
    except TemplateError, ValueError:
        return None
    trailing_tokens = tokenizer.encode(text.rpartition("Reply")[2].strip(), add_special_tokens=False)
    return next((token for token in trailing_tokens[:1] if token in tokenizer.added_tokens_decoder), None)
