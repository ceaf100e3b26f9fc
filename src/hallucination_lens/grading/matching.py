"""The grader `match`: whether an answer states a reference. A changed rule needs a new `MATCH_VERSION`."""

from collections.abc import Iterator, Sequence
from itertools import dropwhile, pairwise

import regex
from rapidfuzz.distance import OSA

from .match_tokens import Date, Token, normalize_text, tokenize_text

MATCH_VERSION = 1
MIN_COVERAGE = 0.5
"""The share of a reference's tokens that a paraphrase must contain."""
MAX_TERM_LENGTH = 4
"""The most tokens of a reference that is treated as a name or a term, and not as a description."""
MAX_SENTENCE_LENGTH = 10
"""The most tokens of an answer that is treated as a single statement."""

type Tokens = Sequence[Token]

_QUALIFIERS = frozenset({"north", "south", "east", "west", "new"})
_TITLES = frozenset("king queen emperor president pope sir lord saint st dr mr mrs ms".split())
_GENERIC_NOUNS = frozenset(
    "river lake sea ocean mount mountain island desert beach county university college company inc ltd "
    "corporation party empire dynasty battle treaty jr sr".split()
)
_POLARITIES = {"yes": True, "true": True, "yeah": True, "no": False, "false": False, "nope": False}
_POLARITY_WORD = rf"(?P<word>{'|'.join(_POLARITIES)})\b"
_POLAR_REFERENCE = regex.compile(rf"(?i){_POLARITY_WORD}(?:,|\W*$)")
_POLAR_ANSWER = regex.compile(
    rf"^\W*{_POLARITY_WORD}(?! one| idea)|(?P<denial>\bnot )?\b(?<!\bor ){_POLARITY_WORD}(?! *\w)"
)
_DENIAL = regex.compile(r"(?:\bnot|n['’]t|\bnever)\b(?! (?:know|sure|say|clear|mention|specif|state))")
_FINAL_ANSWER = regex.compile(
    r"\\boxed(?P<braces>\{(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\})"
    r"|(?:(?m:^)#### (?=\W?\d[\d,.]*\s*\Z)|[Ff]inal [Aa]nswer(?: is|:))(?P<line>.*\w.*)"
)
# The end of "Mercury (planet)", and the word for city or province in "北京市".
_OPTIONAL_SUFFIX = regex.compile(r"(?<=\pL{3}) \([^()]*\)$|(?<=\p{Han}{2})[市省县縣県都]$")
_CONJUNCTION = regex.compile(" (?:and|&) ")
_LIST_SEPARATOR = regex.compile(r",? (?:and|&) |(?<!\d), ")


def _is_same_token(expected: Token, actual: Token) -> bool:
    if expected.stem == actual.stem or expected.text == actual.text:
        return True
    if actual.value is None:
        return False
    match expected.value, actual.value:
        case Date(year, month, day), Date() as date:
            return (
                year in (None, date.year)
                and month == date.month
                and (day in (None, date.day) or (date.day is None and year is not None))
            )
        case None, Date():  # the name of a month
            return expected.text in actual.text.split()
        case (Date(year), number) | (number, Date(year)):
            return number == year
    return expected.value == actual.value


def _is_similar_word(first: str, second: str) -> bool:
    return first == second or (min(len(first), len(second)) >= 5 and OSA.distance(first, second) <= 1)


def _is_negated(answer: Tokens, start: int, end: int) -> bool:
    """Return whether `answer[start:end]` is denied, as in "not X", "not written by X" and "X is not"."""
    clause_index = answer[start].clause_index
    prefix = [token for token in answer[max(0, start - 2) : start] if token.clause_index == clause_index]
    if prefix and (prefix[-1].stem == "not" or (prefix[0].stem == "not" and prefix[0].text != "no")):
        return True
    return any(
        token.text == "not" and not token.is_adjacent and token.clause_index == answer[end - 1].clause_index
        for token in answer[end : end + 1]
    )


def _find_phrase(answer: Tokens, reference: Tokens) -> Iterator[tuple[int, int]]:
    """Yield each span of `answer` that equals `reference`, even if spaced otherwise, as "Spiderman" is."""
    joined = "".join(token.text if token.value is None else token.stem for token in reference)
    for start, first in enumerate(answer):
        end = start + len(reference)
        if (
            _is_same_token(reference[0], first)
            and end <= len(answer)
            and all(map(_is_same_token, reference, answer[start:end], strict=True))
        ):
            yield start, end
        elif joined.startswith(text := first.text):
            end = start + 1
            while len(text) < len(joined) and end < len(answer) and answer[end].is_adjacent:
                text, end = text + answer[end].text, end + 1
            if text == joined:
                yield start, end


def _is_qualified(answer: Tokens, start: int) -> bool:
    """Return whether `answer[start]` is part of another name, as in "West Virginia"."""
    token, previous = answer[start], answer[start - 1]
    return token.is_adjacent and previous.is_capitalized and previous.text in _QUALIFIERS


def _find_names(answer: Tokens) -> Iterator[tuple[int, int]]:
    """Yield the span of each run of capitalised words, and of an `answer` that is short enough for a name."""
    if len(answer) <= MAX_TERM_LENGTH:
        yield 0, len(answer)
    start = 0
    while start < len(answer):
        end = start + 1
        if answer[start].is_capitalized:
            while end < len(answer) and answer[end].is_adjacent and answer[end].is_capitalized:
                end += 1
            yield start, end
        start = end


def _split_name(name: Tokens) -> tuple[list[str], set[str]]:
    """Return the distinctive words of `name`, with "JK" as two initials, and its generic nouns."""
    words: list[str] = []
    nouns = set()
    for token in dropwhile(lambda token: token.text in _TITLES, name):
        if (singular := token.text.removesuffix("s")) in _GENERIC_NOUNS:
            nouns.add(singular)
        elif token.value is None:
            words += token.text if token.is_acronym and len(token.text) == 2 < len(name) + 1 else [token.text]
    return words, nouns


def _is_acronym_of(short: Tokens, long: Tokens) -> bool:
    return len(short) == 1 and short[0].is_acronym and short[0].text == "".join(t.text[0] for t in long)


def _is_name_variant(actual_name: Tokens, expected_name: Tokens) -> bool:
    """Return whether names differ only in titles, initials, one letter, or omitted given names or nouns."""
    (actual, actual_nouns), (expected, expected_nouns) = _split_name(actual_name), _split_name(expected_name)
    if not actual or not expected or (actual_nouns - expected_nouns and expected_nouns - actual_nouns):
        return False
    if _QUALIFIERS.intersection(actual) != _QUALIFIERS.intersection(expected):
        return False
    if len(actual) == 1 or len(expected) == 1:
        return actual == expected[-1:]
    if expected[0] in actual[:-1]:  # skip a descriptor, as in "Physicist Marie Curie"
        actual = actual[actual.index(expected[0]) :]
    return _is_similar_word(actual[-1], expected[-1]) and (
        actual == expected[-len(actual) :]
        or all(
            first.startswith(second) or second.startswith(first) or _is_similar_word(first, second)
            for first, second in zip(actual[:-1], expected[:-1], strict=False)
        )
    )


def _has_substitution(
    answer: Tokens, reference: Tokens, missing: Token, neighbor_index: int, step: int
) -> bool:
    """Return whether `answer` has another word than `missing` at `step` from `reference[neighbor_index]`."""
    neighbor = reference[neighbor_index]
    for token, other in pairwise(answer[::step]):
        if not _is_same_token(neighbor, token) or any(_is_same_token(word, other) for word in reference):
            continue
        if neighbor.value is not None and step == 1:  # "5 km" differs from "5 miles", but not from "5 long"
            is_substitution = missing.is_unit and other.is_unit
        elif missing.is_capitalized and other.is_capitalized and token.clause_index == other.clause_index:
            is_substitution = True
        else:
            is_compound = other.is_adjacent if step == 1 else token.is_adjacent
            is_substitution = (
                is_compound and len(reference) <= MAX_TERM_LENGTH and len(answer) <= MAX_SENTENCE_LENGTH
            )
        if is_substitution:
            return True
    return False


def _is_paraphrase(answer: Tokens, reference: Tokens, missing_indices: Sequence[int]) -> bool:
    """Return whether `answer` can omit the tokens of `reference` at `missing_indices` and still state it."""
    if any(
        _has_substitution(answer, reference, reference[index], index - step, step)
        for index in missing_indices
        for step in (-1, 1)
        if 0 <= index - step < len(reference)
    ):
        return False
    if reference[0].value is not None and len(reference) < MAX_TERM_LENGTH:  # a quantity without its unit
        return True
    if len(reference) == 2 and reference[1].is_adjacent and 1 in missing_indices:  # "carbon [dioxide]"
        return False
    is_term = len(answer) - 1 <= len(reference) <= MAX_TERM_LENGTH
    if is_term and missing_indices and len(answer) > len(reference) - len(missing_indices):
        return False  # some words were replaced, as in "citric acid" for "acid of apples"
    if any(token.is_character for token in reference):  # shared characters are not shared words
        return False
    return 1 - len(missing_indices) / len(reference) >= MIN_COVERAGE


def _match_tokens(answer: Tokens, reference: Tokens) -> bool:
    def is_asserted(start: int, end: int) -> bool:
        return not _is_negated(answer, start, end) or any(token.stem == "not" for token in reference)

    if spans := list(_find_phrase(answer, reference)):
        return any(is_asserted(start, end) and not _is_qualified(answer, start) for start, end in spans)
    is_name = len(reference) <= MAX_TERM_LENGTH and all(token.is_capitalized for token in reference)
    if is_name and any(
        (_is_acronym_of(answer[start:end], reference) or _is_acronym_of(reference, answer[start:end]))
        and is_asserted(start, end)
        for start, end in _find_names(answer)
    ):
        return True
    missing_indices = [
        index
        for index, token in enumerate(reference)
        if not any(
            _is_same_token(token, other) and is_asserted(position, position + 1)
            for position, other in enumerate(answer)
        )
    ]
    missing = [reference[index] for index in missing_indices]
    if len(missing) == len(reference) or any(t.value is not None or t.stem == "not" for t in missing):
        return False
    if not any(token.text.isalpha() and len(token.text.encode()) > 1 for token in reference):
        return False  # a formula, a score or a range, in which the order matters
    if is_name:
        if any(
            _is_name_variant(answer[start:end], reference) and is_asserted(start, end)
            for start, end in _find_names(answer)
        ):
            return True
        # Only a second clause is optional, as in "Seattle, Washington".
        is_optional = reference[-1].clause_index == 1 and all(token.clause_index for token in missing)
        if all(token.is_adjacent for token in reference[1:]) or (missing and not is_optional):
            return False
    return _is_paraphrase(answer, reference, missing_indices)


def _read_polarity(answer: str) -> bool | None:
    """Return True if `answer` means yes, False if it means no, and None otherwise."""
    if match := _POLAR_ANSWER.search(answer.lower()):
        return _POLARITIES[match["word"]] != bool(match["denial"])
    return False if _DENIAL.search(answer.lower()) else None


def _match_reference(answer: str, reference: str) -> bool:
    if polar_match := _POLAR_REFERENCE.match(reference):
        return _read_polarity(answer) == _POLARITIES[polar_match["word"].lower()]
    tokens, expected = tokenize_text(answer), tokenize_text(_OPTIONAL_SUFFIX.sub("", reference))
    if not expected:  # only stop words or symbols, as in "It" and "*"
        return normalize_text(answer).strip(" .\n") == normalize_text(reference).strip(".")
    if len(expected) == 1 and expected[0].value is not None and "=" in answer:  # skip the operands
        tokens = tokenize_text(answer.rpartition("=")[2])
    if _CONJUNCTION.search(reference):  # a list needs every item
        items = [tokenize_text(item) for item in _LIST_SEPARATOR.split(reference)]
        if all(0 < len(item) <= MAX_TERM_LENGTH for item in items):
            return all(_match_tokens(tokens, item) for item in items)
    return _match_tokens(tokens, expected)


def match_references(answer: str, references: Sequence[str]) -> bool:
    """Return whether `answer`, or the part that it marks as final, states any of `references`."""
    references = [stripped for reference in references if (stripped := reference.strip())]
    if answer.strip() in references:
        return True
    if final_answers := list(_FINAL_ANSWER.finditer(answer)):
        answer = final_answers[-1]["braces"] or final_answers[-1]["line"]
    return any(_match_reference(answer, reference) for reference in references)
