"""Words, and the features of a token that do not come from a hidden state."""

import numpy as np
import regex
from scipy.signal import lfilter
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from ..datasets.spans import TokenReading

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"\s*(?:(?:(?!{_UNSPACED})\w)+|(?!\s)\X)|\s+")
NEAR_SCALE, FAR_SCALE = 2, 10  # of moving averages, in tokens


def split_words(reading: TokenReading) -> tuple[np.ndarray, list[str]]:
    """Return each token's word index, and the words. A punctuation mark or an unspaced character is one."""
    words = _WORD.findall(reading.text)
    indices = np.cumsum(list(map(len, words))).searchsorted(reading.ranges[:, 1])
    return indices, [word.strip() for word in words]


def average_over_words(reading: TokenReading, values: np.ndarray) -> np.ndarray:
    """Return [token]: the mean of `values` over the tokens of the same word."""
    word_indices = split_words(reading)[0]
    return np.asarray(
        np.bincount(word_indices, values)[word_indices] / np.bincount(word_indices)[word_indices]
    )


def compute_moving_averages(values: np.ndarray, scale: float) -> np.ndarray:
    """Return [token, 2]: means over a token and those before it, then after it, by exp(-distance / scale)."""
    before, after, weights = lfilter(
        [1], [1, -np.exp(-1 / scale)], [values, values[::-1], np.ones(len(values))]
    )
    return np.column_stack([before / weights, (after / weights)[::-1]])


def compute_word_classes(reading: TokenReading) -> np.ndarray:
    """Return [token, feature]: the word's class and position, and the classes of its neighbours."""
    word_indices, words = split_words(reading)
    prompt_words = {word.strip() for word in _WORD.findall(reading.prompt.lower())}
    rows, earlier_words = [], set[str]()
    for index, word in enumerate(words):
        is_stop_word, is_punctuation = word.lower() in ENGLISH_STOP_WORDS, not word.isalnum()
        is_content = not (is_stop_word or is_punctuation)
        is_copied, is_repeated = (
            is_content and word.lower() in seen for seen in (prompt_words, earlier_words)
        )
        is_new, is_end = is_content and not (is_copied or is_repeated), word in ("", ".")
        is_capitalized, has_digit = is_content and word[0].isupper(), any(map(str.isdigit, word))
        classes = (
            is_new,
            is_copied,
            is_end,
            is_repeated,
            is_stop_word,
            is_punctuation,
            is_capitalized,
            has_digit,
        )
        rows.append([*classes, index / len(words), np.log1p(index)])
        earlier_words.add(word.lower())
    features = np.array(rows, float)[word_indices]
    return np.column_stack([features, *(compute_moving_averages(x, NEAR_SCALE) for x in features.T[:3])])


def compute_token_features(reading: TokenReading, state_scores: np.ndarray) -> np.ndarray:
    """Return [token, feature], given the number `state_scores` [token] that each state reduces to."""
    return np.column_stack(
        [
            *(average_over_words(reading, x) for x in (state_scores, reading.log_probs, reading.entropies)),
            *(compute_moving_averages(state_scores, scale) for scale in (NEAR_SCALE, FAR_SCALE)),
            compute_moving_averages(reading.entropies, NEAR_SCALE),
            compute_word_classes(reading),
        ]
    )
