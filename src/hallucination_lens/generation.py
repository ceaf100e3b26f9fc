"""The settings and result types of decoding. This module does not import torch."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from .errors import LensError


@dataclass(frozen=True)
class Sampling:
    """Settings for the K samples that accompany a greedy answer. The defaults are those of Chen et al.

    Attributes:
        samples: K, the number of samples per prompt; 0 or more.
        temperature: The softmax temperature; above 0.
        top_k: The number of most probable tokens to sample from. 0 disables the filter.
        top_p: The cumulative probability of the tokens to sample from. 1 disables the filter.
        max_new_tokens: The token limit of an answer; 1 or more.
        seed: The random seed; 0 or more.
        stop: Strings, or names of special tokens, that end an answer once it has a non-whitespace
            character. An end-of-sequence token ends it too.

    Raises:
        LensError: If a value is out of range.
    """

    samples: int = 10
    temperature: float = 0.5
    top_k: int = 5
    top_p: float = 0.99
    max_new_tokens: int = 20
    seed: int = 0
    stop: tuple[str, ...] = ("\n",)

    def __post_init__(self) -> None:
        rules = {
            "samples must be 0 or more": self.samples >= 0,
            "temperature must be above 0 (the greedy answer is always included)": self.temperature > 0,
            "top_k must be 0 (no limit) or more": self.top_k >= 0,
            "top_p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "max_new_tokens must be 1 or more": self.max_new_tokens >= 1,
            "seed must be 0 or more": self.seed >= 0,
            "stop must be a tuple of non-empty strings": not isinstance(self.stop, str) and all(self.stop),
        }
        for rule, is_satisfied in rules.items():
            if not is_satisfied:
                raise LensError(f"{rule}, but got {self}.")
        object.__setattr__(self, "stop", tuple(self.stop))

    def find_stop_index(self, text: str) -> int:
        """Return the offset of the first stop string after a non-whitespace character, or `len(text)`.

        Args:
            text: The decoded answer.
        """
        start, end = len(text) - len(text.lstrip()) + 1, len(text)
        for stop in self.stop:
            if 0 <= (index := text.find(stop, start)) < end:
                end = index
        return end


@dataclass(frozen=True)
class Embedding:
    """The hidden state that represents an answer.

    Attributes:
        layer: An index into the L + 1 residual states, from the input of block 0 to the output of the last
            block. The default is the input of block (L + 1) // 2.
        pooling: "last" (the default) for the last token before the stop, or "mean" for the mean over tokens.
    """

    layer: int | None = None
    pooling: Literal["last", "mean"] = "last"


@dataclass(frozen=True)
class Answer:
    """One decoded answer. Every field excludes the stop token.

    Attributes:
        text: The decoded text.
        token_ids: The generated tokens.
        log_probs: Each token's log-probability, before temperature, top-k and top-p.
        finished: False if the answer was truncated at `max_new_tokens`.
        energy: The mean over tokens of -logsumexp(logits).
        top_log_prob: The mean over tokens of the largest log-probability after temperature, top-k and top-p.
        reasoning: The trace between `<think>` and `</think>`, or None. The fields above exclude it.
        reasoning_cut_off: True if no answer follows the trace. `text` is then empty, and the tokens and
            scores are the trace's.
        reasoning_token_ids: The tokens between the prompt and `token_ids`: the trace and its tags.
    """

    text: str
    token_ids: tuple[int, ...]
    log_probs: tuple[float, ...]
    finished: bool
    energy: float
    top_log_prob: float
    reasoning: str | None = None
    reasoning_cut_off: bool = False
    reasoning_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Reading:
    """Values extracted from the layers during an answer.

    Attributes:
        curves: [2, L + 1]: logit-lens log-probabilities of the first token, and their mean over all tokens.
        states: [3, d]: the last answer token's normalized state at 1/2, 2/3 and 5/6 of the depth. With
            `read="states"`, it is [9, d]: those three, their means over the answer's tokens, and the three
            states of the token before the answer. `curves` is then [2, 0].
    """

    curves: np.ndarray
    states: np.ndarray


@dataclass(frozen=True, eq=False)
class Generation:
    """The greedy answer to one prompt, its K samples, and their embeddings' Gram matrix.

    Attributes:
        answer: The greedy answer.
        samples: The K sampled answers.
        gram: [K, K]: inner products of the embeddings, each centred over its d features, divided by d - 1.
        width: d, the length of an embedding.
        live_embeddings: [K, d], or None in a stored generation.
        reading: The greedy answer's `Reading` from `generate(..., read=True)`, or None.
    """

    answer: Answer
    samples: tuple[Answer, ...]
    gram: np.ndarray
    width: int
    live_embeddings: np.ndarray | None = field(default=None, repr=False)
    reading: Reading | None = field(default=None, repr=False)

    @property
    def embeddings(self) -> np.ndarray:
        """[K, d]. Raises `LensError` on a stored generation, which keeps only `gram`."""
        if self.live_embeddings is None:
            raise LensError(
                "Stored generations keep the samples' Gram matrix (`.gram`), not their embeddings. "
                "`hl.generate(model, prompts)` computes those."
            )
        return self.live_embeddings

    def first(self, count: int) -> Generation:
        """Return the generation that `Sampling(samples=count)` would have produced.

        Args:
            count: The number of samples to keep.
        """
        embeddings = None if self.live_embeddings is None else self.live_embeddings[:count]
        return replace(
            self, samples=self.samples[:count], gram=self.gram[:count, :count], live_embeddings=embeddings
        )


def gram_matrix(embeddings: np.ndarray) -> np.ndarray:
    """Compute Z (I - 11ᵀ/d) Zᵀ / (d - 1) in float64.

    Args:
        embeddings: Z, of shape [..., K, d].

    Returns:
        An array of shape [..., K, K].
    """
    centred = embeddings.astype(np.float64)
    centred -= centred.mean(axis=-1, keepdims=True)
    # einsum, unlike `@`, starts no BLAS threads, which would compete with the model's.
    return np.asarray(np.einsum("...id,...jd->...ij", centred, centred) / (embeddings.shape[-1] - 1))
