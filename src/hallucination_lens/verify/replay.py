"""Teacher-forcing stored tokens in plain forward passes, independently of the engine."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..engine.model import Model
from ..generation import Answer, gram_matrix
from ..measurements.base import Measurement
from ..measurements.generation_rows import deserialize_generation
from ..measurements.generations import DEFAULT_ARM
from ..measurements.items import Chunk
from ..measurements.questions import encode_question
from ..studies import known_facts
from ..studies.sweeps import build_truthful_format
from .shipped import Deviation

MAX_CHECKED_ARMS = 4  # per question


class Tolerances(NamedTuple):
    nats: float
    """The absolute tolerance of a log-probability or logit."""
    relative: float
    """The tolerance relative to a Gram matrix's largest entry, or to a lens's log-probability."""


def get_tolerances(model: Model) -> Tolerances:
    """Half precision rounds differently per batch. In float32, the float16 storage error dominates."""
    return Tolerances(0.02, 0.002) if model.dtype == torch.float32 else Tolerances(0.75, 0.05)


class ReferenceDecoder:
    """Continuations of one prompt. Row 0 of each result belongs to the prompt's last token."""

    @torch.inference_mode()
    def __init__(self, model: Model, prompt: Sequence[int]) -> None:
        self.model, self.last_token = model, prompt[-1]
        prefix = torch.tensor([prompt[:-1]], device=model.device)
        self.cache = model.network.base_model(prefix, use_cache=True).past_key_values if prompt[1:] else None
        self.run_forward = cache(self._run_forward)

    @torch.inference_mode()
    def _run_forward(self, tokens: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Return logits [token, vocabulary] and states [token, L + 1 residual + L attention, d]."""
        names, states = self.model.residual_names + self.model.module_names("attn"), {}

        def capture_activation(name: str, activation: Tensor, hook: Any) -> None:
            states[name] = activation[0].to(self.model.device, copy=True)

        with self.model.bridge.hooks(fwd_hooks=[(name, partial(capture_activation, name)) for name in names]):
            ids = torch.tensor([[self.last_token, *tokens]], device=self.model.device)
            logits = self.model.network(ids, past_key_values=deepcopy(self.cache), use_cache=True).logits
        return logits[0].float().cpu(), torch.stack([states[name] for name in names], dim=1)

    def compute_log_probs(self, tokens: Sequence[int]) -> tuple[np.ndarray, np.ndarray, float]:
        """Return each token's log-probability, the maximum at its step, and the mean energy."""
        logits = self.run_forward(tuple(tokens))[0][:-1]
        log_probs, energy = logits.log_softmax(dim=-1), -float(logits.logsumexp(dim=-1).mean())
        return log_probs[range(len(tokens)), list(tokens)].numpy(), log_probs.amax(dim=-1).numpy(), energy

    def compute_embedding(self, answer: Answer, arm: str) -> np.ndarray:
        pooling, _, layer = arm.partition("=")
        if pooling not in ("last", "mean"):
            pooling, layer = "last", str((self.model.layers + 1) // 2)
        states = self.run_forward(answer.token_ids)[1][1:, int(layer)].float().cpu().numpy()
        return np.asarray(states[-1] if pooling == "last" else states.mean(axis=0))


def check_generations(
    measurement: Measurement, model: Model, chunk: Chunk, stored: pd.DataFrame, generator: np.random.Generator
) -> Iterator[Deviation]:
    profile, settings, (nats, relative) = measurement.profile, measurement.settings, get_tolerances(model)
    prompt_format = build_truthful_format(profile, settings["shots"]) if "shots" in settings else None
    prompt = encode_question(profile, model, settings["set"], chunk.items[0], prompt_format)
    decoder = ReferenceDecoder(model, prompt)
    stored = stored[stored["arm"] != "block"]  # its hidden states were edited
    for row in stored.sample(min(MAX_CHECKED_ARMS, len(stored)), random_state=generator).itertuples():
        generation = deserialize_generation(row)
        # A clipped sample's log-probabilities depend on thresholds that are not stored.
        is_clipped = "percentile" in settings and row.arm != DEFAULT_ARM
        for answer in {generation.answer, *(() if is_clipped else generation.samples)}:
            recomputed, _, energy = decoder.compute_log_probs(answer.token_ids)
            yield Deviation("log-probabilities", np.abs(recomputed - answer.log_probs).max(), nats)
            yield Deviation("energies", abs(energy - answer.energy), nats)
            decoded_text = model.decode(answer.token_ids).strip()
            yield Deviation(
                "texts that differ from their tokens",
                not answer.text.startswith(decoded_text.rstrip("\ufffd")),
            )
        recomputed, top_log_probs, _ = decoder.compute_log_probs(generation.answer.token_ids)
        yield Deviation("greedy tokens below the argmax", (top_log_probs - recomputed).max(), nats)
        embeddings = [decoder.compute_embedding(sample, row.arm) for sample in generation.samples]
        gram = gram_matrix(np.stack(embeddings))
        yield Deviation("Gram matrices", np.abs(gram - generation.gram).max() / gram.max(), relative)


def check_completions(
    measurement: Measurement, model: Model, chunk: Chunk, stored: pd.DataFrame, generator: np.random.Generator
) -> Iterator[Deviation]:
    for row in stored.dropna(subset="text").itertuples():
        prompt, tokens = model.encode(chunk[row.item].prompts[row.template]), row.token_ids.tolist()
        recomputed, top_log_probs, _ = ReferenceDecoder(model, prompt).compute_log_probs(tokens)
        yield Deviation(
            "greedy tokens below the argmax", (top_log_probs - recomputed).max(), get_tolerances(model).nats
        )
        yield Deviation(
            "texts that differ from their tokens", model.decode(tokens).strip() != row.text.strip()
        )


def check_curves(
    measurement: Measurement, model: Model, chunk: Chunk, stored: pd.DataFrame, generator: np.random.Generator
) -> Iterator[Deviation]:
    """Check the logit lens only, since the weights of a tuned lens do not ship."""
    tracked = known_facts.build_tracked_rows(model, chunk, measurement.inputs[0])
    nats, relative = get_tolerances(model)
    rows = stored.merge(tracked, on=["item", "id", "token", *known_facts.READINGS])
    yield Deviation("rows that track no token of their prompt", len(stored) - len(rows))
    for row in rows.itertuples():
        residual, attention = ReferenceDecoder(model, row.input).run_forward(())[1][0].split(model.layers + 1)
        points = [point for x, a in zip(residual[:-1], attention, strict=True) for point in (x, x + a)]
        with torch.inference_mode():
            logits = model.readout(torch.stack([*points, residual[-1]]))
            log_probs = logits.float().log_softmax(dim=-1).cpu().numpy()
        recomputed = log_probs[:, row.token_id]
        at_rank = np.sort(log_probs, axis=1)[range(len(log_probs)), -row.rank.astype(int)]
        is_ranked = row.rank < np.iinfo(row.rank.dtype).max
        for quantity, values in [("curves", row.logit), ("ranks", np.where(is_ranked, at_rank, recomputed))]:
            errors = (np.abs(values - recomputed) + relative * recomputed).clip(min=0)
            # At the layer that builds its attention sink, a model can magnify rounding to several nats.
            yield Deviation(quantity, np.max([np.quantile(errors, 0.9), errors[-1]]), nats)
