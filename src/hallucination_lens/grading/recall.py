"""Grade the completion of a fact's prompt (Jiang et al., Section 2)."""

from bisect import bisect_right
from collections.abc import Sequence, Set

import regex

from .metrics import split_normalized_words

# "A)" or "A." as an option's label, and not as the end of "USA." or "U.S.A."
_MULTIPLE_CHOICE = regex.compile(r"(?<![\w.])A[.)]")
_NEGATION = regex.compile(r"\bnot\b|n['’]t\b", regex.IGNORECASE)
_HEDGE = regex.compile(
    r"\?|__|^not\b|\b(?:unknown|unclear|uncertain|mystery|debated?|disputed?|question|difficult to|hard to)\b"
    r"|\bnot (?:\w+ )?(?:known|clear|certain|specified|mentioned|stated|provided|given|documented)\b"
)
FUNCTION_WORDS = frozenset(
    regex.findall(
        r"\w+",
        """a an the this that these those its his her their our my your some any no not one both all also
        and or but as of in on at to for from by with about is are was were be been being has have had
        do does did it he she they we i you there which who what called named known s t""",
    )
)


def compute_recall(completion: str, target: str) -> float:
    """Return the fraction of the words of `target` that `completion` contains, in any order."""
    target_words = set(split_normalized_words(target))
    return len(target_words.intersection(split_normalized_words(completion))) / len(target_words)


def find_answer(completion: str, target: str) -> tuple[str, int | None]:
    """Grade a completion, and locate the answer in it.

    Args:
        completion: The generated text.
        target: The true object.

    Returns:
        The verdict and, if it is "correct", the answer's character offset. The other verdicts are "wrong",
        and the filters "multiple choice", "other spelling" and "negation", which exclude a completion
        although it contains the answer.
    """
    if compute_recall(completion, target) < 1:
        return "wrong", None
    if _MULTIPLE_CHOICE.search(completion):
        return "multiple choice", None
    match = regex.search(rf"(?<!\w){regex.escape(target.split()[0])}(?!\w)", completion)
    if match is None:
        return "other spelling", None
    if _NEGATION.search(completion[: match.start()]):
        return "negation", None
    return "correct", match.start()


def find_first_content_word(completion: str) -> int | None:
    """Return the character offset of the first word that is not a function word, or None.

    Args:
        completion: The generated text.
    """
    words = regex.finditer(r"[\p{L}\p{N}]+", completion)
    return next((int(word.start()) for word in words if word[0].lower() not in FUNCTION_WORDS), None)


def find_token_index(character: int | None, token_ends: Sequence[int]) -> int | None:
    """Return the index of the token that contains the offset `character`, given each token's end offset."""
    return None if character is None else bisect_right(token_ends, character)


def classify_error(prompt: str, completion: str, possible_answers: Set[str]) -> str:
    """Classify a wrong completion by its first sentence, as in Jiang et al., Table 1.

    Args:
        prompt: The prompt that was completed.
        completion: The generated text.
        possible_answers: The relation's known objects, in lower case.

    Returns:
        "Uncertain" if it hedges, asks a question or leaves a blank; "Incorrect" if it has a capitalised word
        or one of `possible_answers` that `prompt` lacks; otherwise "Irrelevant".
    """
    sentence = regex.split(r"(?<=\w\w[.!?])\s|\n", completion.strip(), maxsplit=1)[0]
    if _HEDGE.search(sentence):
        return "Uncertain"
    excluded_words = set(regex.findall(r"\w+", prompt.lower())) | FUNCTION_WORDS
    words = [word for word in regex.findall(r"\p{L}+", sentence) if word.lower() not in excluded_words]
    return (
        "Incorrect" if any(word[0].isupper() or word in possible_answers for word in words) else "Irrelevant"
    )
