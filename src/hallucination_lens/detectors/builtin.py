"""The built-in detectors: small functions of one generation. A higher score means more likely wrong."""

from collections import Counter
from itertools import combinations
from statistics import fmean
from typing import Any, Literal

import numpy as np

from ..errors import LensError
from ..generation import Generation, gram_matrix
from ..grading.metrics import compute_rouge_l

ALPHA = 0.001
"""EigenScore's regulariser α."""


def spectrum(gram: np.ndarray) -> np.ndarray:
    """Compute the eigenvalues of a Gram matrix.

    Args:
        gram: A Gram matrix [..., K, K].

    Returns:
        The eigenvalues [..., K], largest first, with negative rounding errors clipped to 0.
    """
    return np.linalg.eigvalsh(gram).clip(min=0)[..., ::-1]


def gram_eigenscore(gram: np.ndarray, alpha: float = ALPHA) -> float:
    """Compute the EigenScore of a Gram matrix: (1/K) Σ log10 λ_i(gram + αI).

    Args:
        gram: A Gram matrix [K, K], such as `Generation.gram`.
        alpha: The regulariser α. Default: 0.001.

    Returns:
        The score, at least log10(α).
    """
    return float(np.log10(spectrum(gram) + alpha).mean())


def paper_eigenscore(gram: np.ndarray, width: int, alpha: float = ALPHA) -> float:
    """Compute Equation 6 of Chen et al. as written: natural logarithms, and no division by d - 1.

    Args:
        gram: A Gram matrix [K, K], such as `Generation.gram`.
        width: The embedding dimension d.
        alpha: The regulariser α. Default: 0.001.

    Returns:
        The score, at least ln(α).
    """
    return gram_eigenscore(gram * (width - 1), alpha) * float(np.log(10))


def eigenscore(embeddings: Any, alpha: float = ALPHA, form: Literal["code", "paper"] = "code") -> float:
    """Compute the EigenScore of K embeddings, in float64.

    Args:
        embeddings: An array or a tensor [K, d].
        alpha: The regulariser α. Default: 0.001.
        form: "code", the default, follows the authors' code and worked examples: each embedding is centred
            over its d features, products are divided by d - 1, and logarithms are to base 10.
            "paper" follows Equation 6 as written.

    Returns:
        The score. A higher one means more diverse embeddings.

    Raises:
        LensError: If K or d is below 2, a value is not finite, or `form` is unknown.
    """
    if hasattr(embeddings, "detach"):
        embeddings = embeddings.detach().cpu().double().numpy()
    embeddings = np.asarray(embeddings, dtype=np.float64)
    if embeddings.ndim != 2 or min(embeddings.shape) < 2:
        raise LensError(
            f"EigenScore needs embeddings [K, d] with K and d of 2 or more; got {embeddings.shape}."
        )
    if not np.isfinite(embeddings).all():
        raise LensError("The embeddings contain NaN or infinity.")
    if form not in ("code", "paper"):
        raise LensError(f"form must be 'code' or 'paper'; got {form!r}.")
    gram = gram_matrix(embeddings)
    return (
        gram_eigenscore(gram, alpha) if form == "code" else paper_eigenscore(gram, embeddings.shape[1], alpha)
    )


def perplexity(generation: Generation) -> float:
    """Compute the greedy answer's mean negative log-probability.

    Args:
        generation: A generation. Only its greedy answer is used.

    Returns:
        Nats per token. As in the paper, the value is not exponentiated.
    """
    return -fmean(generation.answer.log_probs)


def energy(generation: Generation) -> float:
    """Compute the greedy answer's energy.

    Args:
        generation: A generation. Only its greedy answer is used.

    Returns:
        The mean of -logsumexp(logits) over its tokens.
    """
    return generation.answer.energy


def ln_entropy(generation: Generation) -> float:
    """Compute the length-normalised entropy.

    Args:
        generation: A generation with two or more samples.

    Returns:
        The mean over samples of their mean negative log-probability, in nats per token.
    """
    return -fmean(fmean(sample.log_probs) for sample in generation.samples)


def lexical_similarity(generation: Generation) -> float:
    """Compute minus the mean ROUGE-L over all pairs of samples.

    Args:
        generation: A generation with two or more samples.

    Returns:
        A score from -1 (identical samples) to 0.
    """
    counts = Counter(sample.text for sample in generation.samples)
    equal_pair_total = sum(count * (count - 1) / 2 for count in counts.values())
    unequal_pair_total = sum(
        counts[a] * counts[b] * compute_rouge_l(a, b) for a, b in combinations(counts, 2)
    )
    return -(equal_pair_total + unequal_pair_total) / (counts.total() * (counts.total() - 1) / 2)


def sequence_likelihood(generation: Generation) -> float:
    """Compute the greedy answer's negative log-likelihood.

    Args:
        generation: A generation. Only its greedy answer is used.

    Returns:
        Nats, summed over its tokens.
    """
    return -sum(generation.answer.log_probs)


def answer_length(generation: Generation) -> float:
    """Count the greedy answer's tokens.

    Args:
        generation: A generation. Only its greedy answer is used.

    Returns:
        The token count.
    """
    return len(generation.answer.token_ids)


def distinct_samples(generation: Generation) -> float:
    """Count the distinct token sequences among the samples.

    Args:
        generation: A generation with two or more samples.

    Returns:
        A count from 1 to K.
    """
    return len({sample.token_ids for sample in generation.samples})


def effective_rank(generation: Generation) -> float:
    """Compute the effective rank of the samples' centred embeddings.

    Args:
        generation: A generation with two or more samples.

    Returns:
        exp(entropy of the normalised singular values), from 1 to K.
    """
    eigenvalues = spectrum(generation.gram)
    singular_values = np.sqrt(eigenvalues[eigenvalues > 1e-12 * eigenvalues[0]])  # drops rounding errors
    weights = singular_values / singular_values.sum()
    return float(np.exp(-(weights * np.log(weights)).sum()))


def disagreement(generation: Generation) -> float:
    """Compute one minus the mean ROUGE-L between the greedy answer and the samples.

    Args:
        generation: A generation with samples.

    Returns:
        A score from 0 (all samples match the answer) to 1.
    """
    return 1 - fmean(compute_rouge_l(generation.answer.text, sample.text) for sample in generation.samples)


def combined(generation: Generation) -> float:
    """Compute the answer's negative log-likelihood, discounted where the samples agree with it.

    Args:
        generation: A generation with two or more samples.

    Returns:
        A score of 0 or more. No labels are needed.
    """
    return sequence_likelihood(generation) * (disagreement(generation) + 0.1)
