"""Locating the reasoning trace that a model writes between `<think>` and `</think>`, before its answer."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

lazy from .model import Model

OPEN_TAG, CLOSE_TAG = "<think>", "</think>"
_PROMPT_END_TOKEN_COUNT = 12
"""Enough for `OPEN_TAG` and its line breaks, even with one token per byte."""


class Trace(NamedTuple):
    """Where the reasoning at the start of a sequence ends."""

    token_count: int
    """The tokens before the one with the answer's first visible character. All, if there is no answer."""
    overlap: int
    """The characters of the answer's first token that still belong to `CLOSE_TAG`."""
    is_closed: bool


def ends_in_open_tag(tokenizer: Any, prompt: Sequence[int], suffix: str = "") -> bool:
    """Return whether the tokens of `prompt` end in `OPEN_TAG`, optional whitespace and `suffix`."""
    text: str = tokenizer.decode(list(prompt[-_PROMPT_END_TOKEN_COUNT - len(suffix) :]))
    return text.removesuffix(suffix).rstrip().endswith(OPEN_TAG)


def is_trace_opened_by(model: Model, prompt: Sequence[int]) -> bool:
    """Return `ends_in_open_tag`, without decoding a prompt whose last character rules the tag out."""
    last_character = model.decode_token_name(prompt[-1]).rstrip()[-1:]
    return last_character in OPEN_TAG[-1] and ends_in_open_tag(model.tokenizer, prompt)


def find_trace(model: Model, tokens: Sequence[int], is_open: bool) -> Trace | None:
    """Return the trace that `tokens` start with, or None. With `is_open`, the prompt opened one."""
    if tokens and not (is_open or model.decode_token_name(tokens[0]).lstrip()[:1] in OPEN_TAG[0]):
        return None  # the usual case, which needs no further token
    texts = list(map(model.decode_token_name, tokens))  # a tag can be a special token
    text = "".join(texts)
    if not (is_open or text.lstrip().startswith(OPEN_TAG)):
        return None
    _, tag, answer = text.partition(CLOSE_TAG)
    token_ends = [0, *accumulate(map(len, texts))]
    token_count = bisect_right(token_ends, len(text) - len(answer.lstrip())) - 1
    return Trace(token_count, max(0, len(text) - len(answer) - token_ends[token_count]), bool(tag))


def decode_trace(model: Model, tokens: Sequence[int]) -> str:
    """Return the text of the trace that `tokens` start with, without its tags."""
    return str(model.tokenizer.decode(tokens)).partition(CLOSE_TAG)[0].strip().removeprefix(OPEN_TAG).strip()
