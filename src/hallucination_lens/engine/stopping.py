"""Where an answer stops: at an end token or a stop string, but not before a visible character.

Inside a reasoning trace, only an end token stops a sequence.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ..generation import Sampling
from .model import Model
from .reasoning import find_trace

CLASSIFIED, VISIBLE, MAY_STOP = 1, 2, 4


class StopRule:
    """The stop rule of one `Sampling`. Flags per token id select the few steps that need the text."""

    def __init__(self, model: Model, sampling: Sampling) -> None:
        self.model, self.sampling = model, sampling
        self._flags = np.zeros(model.vocabulary_size, np.uint8)
        self._suffixes = tuple(stop[start:] for stop in sampling.stop for start in range(1, len(stop)))

    def _is_end_token(self, token: int) -> bool:
        """Return whether `token` is one of the model's end tokens, or a special token named in `stop`."""
        is_named = self.model.decode_token_name(token) in self.sampling.stop
        return token in self.model.end_tokens or (is_named and not self.model.decode_token(token))

    def classify_tokens(self, tokens: np.ndarray) -> np.ndarray:
        """Return each token's flags: VISIBLE, and MAY_STOP if it is an end token or can complete a stop."""
        for token in set(tokens[self._flags[tokens] == 0].tolist()):
            text = self.model.decode_token(token)
            may_stop = text.startswith(self._suffixes) or any(stop in text for stop in self.sampling.stop)
            may_stop = may_stop or self._is_end_token(token)
            self._flags[token] = CLASSIFIED | VISIBLE * bool(text.strip()) | MAY_STOP * may_stop
        return np.asarray(self._flags[tokens])

    def find_answer_length(self, tokens: Sequence[int], is_trace_open: bool) -> int | None:
        """Return the number of tokens before the stop, or None if the last token does not stop the answer.

        A stop string may have begun in earlier tokens, which are then not counted. A trace is counted.
        """
        trace = find_trace(self.model, tokens, is_trace_open)
        start, overlap = trace[:2] if trace else (0, 0)
        if trace and start >= len(tokens) - 1:  # no answer precedes the last token
            return len(tokens) - 1 if self._is_end_token(tokens[-1]) else None
        texts = list(map(self.model.decode_token, tokens[start:]))
        texts[0] = texts[0][overlap:]
        text = "".join(texts)
        stop_index = self.sampling.find_stop_index(text)
        if stop_index == len(text) and not self._is_end_token(tokens[-1]):
            return None
        token_ends = list(accumulate(map(len, texts[:-1])))
        first_visible = bisect_right(token_ends, len(text) - len(text.lstrip()))
        return start + max(bisect_right(token_ends, stop_index), first_visible + 1)
