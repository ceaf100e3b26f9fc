"""Detect the inputs whose prompts or references have changed since results of format 1 were first stored.

Only those inputs get new keys, so every other stored result stays valid.
"""

import re
from collections.abc import Iterable
from itertools import chain

from ..utils.table_reader import normalize_header
from .items import Question
from .prompts import PromptFormat
from .readers import QuestionTable

# A key is computed without the tokenizer, so anything shaped like a special token counts as one.
_SPECIAL_TOKEN = re.compile(r"<[^\s<>]+>|\[/?g?[A-Z_]{3,}\]")
_FORMAT_1_HEADER = re.compile(
    r"question|context|passage|story|aliases|((best|reference|correct|gold|incorrect)?answer|reference)s?\d*"
)


def _has_changed_text(turns: Iterable[tuple[str, ...]], *passages: str | None) -> bool:
    texts = list(chain.from_iterable(turns))
    has_line_break = any(re.search(r"[\r\n]", text.strip()) for text in texts)
    return has_line_break or any(_SPECIAL_TOKEN.search(text or "") for text in (*texts, *passages))


def has_changed_prompt(question: Question) -> bool:
    """Return whether `question` has a line break, which was removed, or the spelling of a special token."""
    return _has_changed_text([(question.text,), *question.history], question.context)


def has_changed_format(prompt_format: PromptFormat) -> bool:
    """Return the same as `has_changed_prompt`, for an instruction and its examples."""
    return _has_changed_text(prompt_format.examples, prompt_format.instruction, prompt_format.example_passage)


def has_changed_questions(table: QuestionTable) -> bool:
    """Return whether any prompt or reference of `table` may differ from what format 1 read."""
    headers, columns = table.headers, table.raw.columns
    if headers.keys() & {"response", "options"} or any(map(has_changed_prompt, table.questions)):
        return True
    if not all(_FORMAT_1_HEADER.fullmatch(normalize_header(name)) for name in chain(*headers.values())):
        return True
    if any(re.search(r"[|;\n]", answer) for question in table.questions for answer in question.answers):
        return True
    patterns = {"question": r"\A\s*[=+@-]", "reference": r"\A\s*[{=+@-]|####", "passage": r"\A\s*[\[{]"}
    return any(
        isinstance(cell, str) and re.search(pattern, cell)
        for field, pattern in patterns.items()
        for name in headers.get(field, ())
        for cell in columns[name]
    )
