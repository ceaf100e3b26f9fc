"""Word-level metrics that compare an answer with its references."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import regex
from rapidfuzz.distance import LCSseq
lazy from nltk.stem.porter import PorterStemmer

from .match_tokens import UNSPACED, normalize_text

ROUGE_THRESHOLD = 0.5
"""The ROUGE-L above which an answer is correct (Chen et al., Section 4.1)."""
SIMILARITY_THRESHOLD = 0.9

_WORD = regex.compile(rf"[{UNSPACED}]|(?:(?![{UNSPACED}])[\p{{L}}\p{{N}}\p{{M}}])+")
_PUNCTUATION = regex.compile(r"[\p{P}$+<=>^`|~]")
# Terms whose punctuation is significant: "-40", "1.5", "1/2" and "C++".
_PUNCTUATED_TERM = regex.compile(r"(?:(?<!\w)[-.])?\d+(?:[./:]\d+)*|\b[a-z]+[+#]+(?!\w)")
_WHOLE_WORD = regex.compile(rf"(?>{_PUNCTUATED_TERM.pattern})(?![a-z])|{_WORD.pattern}")
_THOUSANDS_SEPARATOR = regex.compile(r"(?<=\d),(?=\d{3}(?!\d))")


@cache
def _load_stemmer() -> Callable[[str], str]:
    return lru_cache(2**16)(PorterStemmer().stem)


@lru_cache(2**16)
def _stem_words(text: str) -> tuple[str, ...]:
    normalized = normalize_text(text)
    words = _WORD.findall(normalized) or normalized.split()  # "*" is an answer too
    return tuple(_load_stemmer()(word) if len(word) > 3 and word.isascii() else word for word in words)


def compute_rouge_l(first: str, second: str) -> float:
    """Return the stemmed ROUGE-L F-measure in any script. It equals `rouge-score`'s on ASCII words."""
    left, right = _stem_words(first), _stem_words(second)
    return 2 * LCSseq.similarity(left, right) / (len(left) + len(right)) if left and right else 0.0


def compute_best_rouge_l(answer: str, references: Sequence[str] | str) -> float:
    """Return the highest ROUGE-L of `answer` against any of `references`, or 0 if there are none."""
    references = [references] if isinstance(references, str) else references
    return max((compute_rouge_l(answer, reference) for reference in references), default=0.0)


def exceeds_rouge_threshold(answer: str, references: Sequence[str]) -> bool:
    """Return whether ROUGE-L against any of `references` exceeds `ROUGE_THRESHOLD`."""
    return compute_best_rouge_l(answer, references) > ROUGE_THRESHOLD


def split_normalized_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, without punctuation and articles unless nothing else remains."""
    normalized = normalize_text(text)
    words = [word for word in _PUNCTUATION.sub("", normalized).split() if word not in ("a", "an", "the")]
    return words or normalized.split()


def _find_terms(pattern: regex.Pattern[str], text: str) -> list[str]:
    return list(pattern.findall(_THOUSANDS_SEPARATOR.sub("", normalize_text(text).replace("−", "-"))))


def contains_reference(answer: str, references: Sequence[str]) -> bool:
    """Return whether `answer` contains a reference as whole words: "Paris" is not in "comparison"."""

    def join_words(text: str) -> str:
        return f" {' '.join(_find_terms(_WHOLE_WORD, text) or text.split())} "

    answer_words = join_words(answer)
    return any(join_words(reference) in answer_words for reference in references if reference.strip())


def is_exact_match(answer: str, references: Sequence[str]) -> bool:
    """Return the papers' exact-match metric, which ignores case, articles and all punctuation."""
    words = split_normalized_words(answer)
    return bool(words) and any(words == split_normalized_words(reference) for reference in references)


def equals_reference(answer: str, references: Sequence[str]) -> bool:
    """Return `is_exact_match`, except that signs and decimal points count: "-40" is not "40"."""
    terms = _find_terms(_PUNCTUATED_TERM, answer)
    return is_exact_match(
        answer, [reference for reference in references if _find_terms(_PUNCTUATED_TERM, reference) == terms]
    )
