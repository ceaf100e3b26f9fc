"""The grader `choice`: whether an answer selects the option letter of a reference."""

from collections.abc import Sequence

import regex

from ..errors import LensError

# In order of precedence. The last match of the first pattern that matches is the chosen option.
_CHOICE_PATTERNS = [
    regex.compile(pattern)
    for pattern in (
        r"\\boxed\{\W*(?:text\w*\W+)?([A-Za-z])\W",
        r"(?:\b(?i:answer(?: is)?(?:\W+option)?)\W+|答案\W*[是为為]?\W*)"
        r"([A-HJ-Z](?![A-Za-z])|I(?! [a-z]|\w|['’])|[a-z](?! *\w|['’]))",
        r"^\W*([A-Za-z])\W*$|^\W*([A-Z])(?:[).:\n]| [-–—] )",
        r"\b(?i:option|choice)(?: is)?\W+([A-Z])\b(?!\W* is(?: wrong| incorrect| not|n['’]t))",
    )
]


def parse_choice_letter(text: str) -> str | None:
    """Return the option that "b", "(B) Lima" or "The answer is B" selects. "A dog" gives None."""
    for pattern in _CHOICE_PATTERNS:
        if matches := pattern.findall(text):
            return "".join(matches[-1]).upper()
    return None


def read_choice_letters(references: Sequence[str]) -> set[str]:
    """Return the options that `references` select. Raise `LensError` if they select none."""
    letters = set(filter(None, map(parse_choice_letter, references)))
    if not letters:
        raise LensError(f"The grader 'choice' needs a reference like 'B', but got {references[0]!r}.")
    return letters


def is_same_choice(answer: str, references: Sequence[str]) -> bool:
    return parse_choice_letter(answer) in read_choice_letters(references)
