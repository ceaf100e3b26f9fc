"""An answer's internal features: its tokens' lens curves, and its last token's hidden states."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..engine.cpu_linear import build_linear_overrides
from ..engine.model import Model, Prompt
from ..engine.patches import Forwards
from ..engine.scheduler import DecodeRequest, decode_prompts
from ..engine.sequence import Completion, SequenceSpec
from ..generation import Reading, Sampling
from .lens import compute_target_curves

DEPTHS = (1 / 2, 2 / 3, 5 / 6)


def select_reading_layers(layer_count: int) -> list[int]:
    return [round(depth * layer_count) for depth in DEPTHS]


def _join_states(completion: Completion, prompt_states: Tensor, token_count: int) -> Tensor:
    """Return the states [1 + token, capture point, d] of the answer's tokens and of the token before them."""
    return torch.cat([prompt_states[-1:], completion.states])[-token_count - 1 :]


def _normalize_states(states: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(states.float(), states.shape[-1:])


def extract_state_reading(completion: Completion, prompt_states: Tensor, token_count: int) -> Reading:
    """Return a reading with no curves. The last capture points must be those of `select_reading_layers`."""
    states = _normalize_states(_join_states(completion, prompt_states, token_count)[:, -len(DEPTHS) :])
    return Reading(np.empty((2, 0)), torch.cat([states[-1], states[1:].mean(dim=0), states[0]]).numpy())


def extract_reading(
    model: Model, completion: Completion, prompt_states: Tensor, linears: Forwards, token_count: int
) -> Reading:
    """Return the reading of the answer, which is the last `token_count` tokens of `completion`.

    The last L + 1 capture points of `completion` and `prompt_states` must be the residual states.
    """
    residual = _join_states(completion, prompt_states, token_count)[:, -model.layers - 1 :]
    return build_reading(model, residual, completion.tokens[-token_count:], linears)


def build_reading(model: Model, residual: Tensor, tokens: list[int], linears: Forwards) -> Reading:
    """Return the reading of `tokens`, from their states [1 + token, L + 1, d] and that of the one before."""
    curves = compute_target_curves(model, residual[:-1], list(range(len(tokens))), tokens, linears)[0]
    states = _normalize_states(residual[-1, select_reading_layers(model.layers)])
    return Reading(np.stack([curves[0], curves.mean(axis=0)]), states.numpy())


def compute_readings(
    model: Model, prompts: Sequence[Prompt], answers: Sequence[Sequence[int]]
) -> list[Reading]:
    """Return the readings of stored answers, by teacher-forcing their token ids."""
    specs, linears = [SequenceSpec(Sampling(samples=0))], build_linear_overrides(model.onednn_linears)
    request = DecodeRequest(model.encode_all(prompts), model.residual_names, specs=specs, responses=answers)
    readings = {
        index: extract_reading(model, completion, states, linears, len(completion.tokens))
        for index, (completion,), states in decode_prompts(model, request)
    }
    return [readings[index] for index in range(len(readings))]
