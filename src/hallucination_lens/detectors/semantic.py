"""Scores that need a second model: sentence similarity, entailment and BERTScore."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import batched
from typing import Any

import numpy as np
import torch
import transformers
from scipy.special import logsumexp
lazy from sentence_transformers import SentenceTransformer

from ..engine.cpu_linear import build_linear_overrides, list_onednn_linears
from ..engine.device import find_device
from ..engine.hub import translate_hub_errors
from ..engine.loading import load_network, load_pretrained
from ..errors import LensError
from ..generation import Answer

BATCH_SIZE = 32
SENTSAR_TEMPERATURE = 0.001


def _patch_linear_layers(network: Any) -> Any:
    for linear, forward in build_linear_overrides(list_onednn_linears(network)).items():
        linear.forward = forward
    return network


@lru_cache(maxsize=3)
def _load_auxiliary_model(kind: str, name: str, revision: str, device: str) -> Any:
    device = find_device(device)
    if kind == "SentenceTransformer":
        load_network(transformers.AutoModel, name, revision)  # sentence-transformers accepts missing weights
        with translate_hub_errors(name):
            encoder = SentenceTransformer(name, revision=revision, device=device, trust_remote_code=False)
        return _patch_linear_layers(encoder)
    network = load_network(
        getattr(transformers, kind), name, revision, dtype=torch.float32, device_map=device
    )
    return load_pretrained(transformers.AutoTokenizer, name, revision), _patch_linear_layers(network)


def embed_sentences(texts: Sequence[str], name: str, revision: str, *, device: str) -> dict[str, np.ndarray]:
    """Return a unit vector for each distinct text."""
    distinct = sorted(set(texts))
    vectors = _load_auxiliary_model("SentenceTransformer", name, revision, device).encode(
        distinct, normalize_embeddings=True
    )
    return dict(zip(distinct, vectors, strict=True))


def compute_best_similarities(
    pairs: Sequence[tuple[str, Sequence[str]]], name: str, revision: str, *, device: str
) -> list[float]:
    """Return each answer's highest cosine with its references. An exact match needs no model."""
    unequal = [(answer, *references) for answer, references in pairs if answer not in references]
    vectors = embed_sentences([text for texts in unequal for text in texts], name, revision, device=device)
    return [
        1.0
        if answer in references
        else max((vectors[answer] @ vectors[reference] for reference in references), default=np.nan)
        for answer, references in pairs
    ]


@torch.inference_mode()
def classify_entailments(
    pairs: Sequence[tuple[str, str]], name: str, revision: str, *, device: str
) -> dict[tuple[str, str], bool]:
    """Return, for each distinct (premise, hypothesis), whether entailment is the most likely class."""
    tokenizer, network = _load_auxiliary_model("AutoModelForSequenceClassification", name, revision, device)
    labels = {label.lower(): index for label, index in network.config.label2id.items()}
    if "entailment" not in labels:
        raise LensError(f"{name} is not an entailment model: its labels are {', '.join(labels)}.")
    distinct = sorted(set(pairs), key=lambda pair: (len(pair[0]) + len(pair[1]), pair))
    verdicts: list[bool] = []
    for pair_batch in batched(distinct, BATCH_SIZE, strict=False):
        premises, hypotheses = map(list, zip(*pair_batch, strict=True))
        batch = tokenizer(premises, hypotheses, padding=True, return_tensors="pt").to(network.device)
        verdicts += (network(**batch).logits.argmax(dim=-1) == labels["entailment"]).tolist()
    return dict(zip(distinct, verdicts, strict=True))


@torch.inference_mode()
def embed_tokens(
    texts: Sequence[str], name: str, revision: str, layer: int, *, device: str
) -> dict[str, np.ndarray]:
    """Return each distinct text's unit vectors [token, d] at `layer`, special tokens included."""
    tokenizer, network = _load_auxiliary_model("AutoModel", name, revision, device)
    distinct, vectors = sorted(set(texts), key=lambda text: (len(text), text)), []
    for text_batch in batched(distinct, BATCH_SIZE, strict=False):
        batch = tokenizer(list(text_batch), padding=True, return_tensors="pt").to(network.device)
        states = network(**batch, output_hidden_states=True).hidden_states[layer]
        states = torch.nn.functional.normalize(states, dim=-1)
        vectors += [
            row[mask.bool()].cpu().numpy() for row, mask in zip(states, batch.attention_mask, strict=True)
        ]
    return dict(zip(distinct, vectors, strict=True))


def compute_bertscore(first: np.ndarray, second: np.ndarray) -> float:
    """F1 of greedy token matching (Zhang et al., 2020). Special tokens can be matched, but do not count."""
    if min(len(first), len(second)) <= 2:
        return 0.0
    cosines = first @ second.T
    precision, recall = cosines[1:-1].max(axis=1).mean(), cosines[:, 1:-1].max(axis=0).mean()
    return float(2 * precision * recall / (precision + recall))


def compute_semantic_entropy(samples: Sequence[Answer], is_equivalent: Callable[[str, str], bool]) -> float:
    """Entropy over semantic clusters, weighted by length-normalised likelihood (Farquhar et al.)."""
    clusters: dict[str, list[float]] = {}
    for sample in samples:
        matches = (first for first in clusters if first == sample.text or is_equivalent(first, sample.text))
        clusters.setdefault(next(matches, sample.text), []).append(float(np.mean(sample.log_probs)))
    log_weights = np.array([logsumexp(members) for members in clusters.values()])
    log_probabilities = log_weights - logsumexp(log_weights)
    return float(-(np.exp(log_probabilities) * log_probabilities).sum())


def compute_sentsar(samples: Sequence[Answer], similarity: np.ndarray) -> float:
    """The mean over samples j of -log(p_j + Σ_{k≠j} similarity[j, k] · p_k / t) (Duan et al., 2023)."""
    weights = similarity.clip(min=0).astype(np.float64) / SENTSAR_TEMPERATURE
    np.fill_diagonal(weights, 1)
    log_likelihoods = np.array([sum(sample.log_probs) for sample in samples])
    return float(-logsumexp(log_likelihoods[None], b=weights, axis=1).mean())
