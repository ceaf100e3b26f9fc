"""The residual states of given continuations, from the prefix tree."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..engine.model import Model
from ..engine.scheduler import DecodeRequest, decode_prompts
from ..engine.sequence import SequenceSpec
from ..generation import Sampling
from .attention import TokenPair


def stream_states(
    model: Model, pairs: Sequence[TokenPair], layers: Sequence[int]
) -> Iterator[tuple[int, Tensor]]:
    """Yield each index with its residual states [token, layer, d], from the prompt's last token on."""
    prompts, continuations = zip(*pairs, strict=True)
    points, specs = [model.residual_names[layer] for layer in layers], [SequenceSpec(Sampling(samples=0))]
    request = DecodeRequest(prompts, points, specs=specs, responses=continuations)
    for index, (completion,), prompt_states in decode_prompts(model, request):
        yield index, torch.cat([prompt_states, completion.states])
