"""Greedy answers and samples, with their likelihoods and embeddings, from one pass over the tree."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from math import fsum
from typing import Literal, overload

import numpy as np
from torch import Tensor

from ..engine.cpu_linear import build_linear_overrides
from ..engine.executor import Hooks
from ..engine.model import Model, Prompt
from ..engine.reasoning import CLOSE_TAG, decode_trace, find_trace
from ..engine.scheduler import DecodeRequest, decode_prompts
from ..engine.sequence import Clip, Completion, SequenceSpec
from ..errors import LensError
from ..generation import Answer, Embedding, Generation, Sampling, gram_matrix
from ..utils.hashing import compute_digest
from .random_streams import RandomStreams
from .readings import extract_reading, extract_state_reading, select_reading_layers


@dataclass(frozen=True)
class Arm:
    """One way to sample a prompt.

    Attributes:
        sampling: The settings.
        clip: Lower and upper bounds [d] for the input of the output layer, or a function of the prompt's
            final states that returns them. It applies to the samples, never to the greedy answer.
    """

    sampling: Sampling
    clip: Clip | None = None


@dataclass(frozen=True)
class DecodedPrompt:
    """One prompt's result.

    Attributes:
        index: The prompt's index.
        completions: For each arm, the greedy completion and then the samples, each with its `tokens`.
        prompt_states: The prompt's states [token, capture point, d], on the CPU.
    """

    index: int
    completions: list[list[Completion]]
    prompt_states: Tensor


def decode_arms(
    model: Model,
    prompts: Sequence[Prompt],
    arms: Sequence[Arm],
    capture_points: Sequence[str] = (),
    hooks: Hooks | None = None,
    ids: Sequence[str] | None = None,
    whole_prompt: bool = False,
    responses: Sequence[Prompt] | None = None,
) -> Iterator[DecodedPrompt]:
    """Decode every prompt under every arm in one tree.

    A sample's random numbers depend only on (seed, id, sample index), so arms share them.

    Args:
        model: A loaded model.
        prompts: Texts or lists of token ids.
        arms: The ways to sample each prompt.
        capture_points: Hook points whose states are returned. The default is none.
        hooks: Functions of (activation, nodes), by hook point.
        ids: A string for each prompt. The default is a digest of its tokens and its occurrence index.
        whole_prompt: Whether to return the states of all prompt tokens, and not only the last one's.
        responses: For each prompt, text or token ids to teacher-force in place of the greedy answer.

    Yields:
        A result for each prompt, in order of completion. Its `completions[arm]` holds the greedy
        completion and then the samples, each with `tokens`.

    Raises:
        LensError: As `generate` does.
    """
    model = model.get_snapshot()
    steps = max(arm.sampling.max_new_tokens for arm in arms)
    is_sampled = responses is None or any(arm.sampling.samples for arm in arms)
    encoded = model.encode_all(prompts, steps * is_sampled)
    supplied = None if responses is None else model.encode_responses(encoded, responses)
    if ids is None:
        repeats: dict[tuple[int, ...], Iterator[int]] = defaultdict(count)
        ids = [compute_digest(tokens, next(repeats[tuple(tokens)])) for tokens in encoded]
    specs: list[SequenceSpec] = []
    seeds: list[tuple[int, int] | None] = []
    for arm in arms:
        specs += [
            SequenceSpec(arm.sampling),
            *[SequenceSpec(arm.sampling, False, arm.clip)] * arm.sampling.samples,
        ]
        seeds += [None, *((arm.sampling.seed, sample) for sample in range(arm.sampling.samples))]

    draw_uniforms = partial(RandomStreams(ids, seeds).draw_uniforms, step_count=steps)
    request = DecodeRequest(encoded, capture_points, hooks, whole_prompt, specs, draw_uniforms, supplied)
    for index, completions, states in decode_prompts(model, request):
        remaining = iter(completions)
        yield DecodedPrompt(
            index, [list(islice(remaining, arm.sampling.samples + 1)) for arm in arms], states
        )


def _build_answer(model: Model, completion: Completion, response: str | None = None) -> Answer:
    """Return what follows the reasoning trace of `completion`, or all of it if it has none."""
    tokens = completion.tokens
    trace = find_trace(model, tokens, completion.is_trace_open)
    if trace and not trace.is_closed and response is not None:
        trace = find_trace(model, tokens, is_open=False)  # a response need not continue the prompt's trace
    is_cut_off = trace is not None and trace.token_count == len(tokens)
    start, overlap = trace[:2] if trace and not is_cut_off else (0, 0)
    if is_cut_off:
        text = ""
    elif response is not None:
        text = response.split(CLOSE_TAG, 1)[-1].strip() if trace else response
    else:
        # Some tokenizers join the last character to the line end, as in "50%\n".
        text = model.decode(tokens[start:] + completion.stop_tokens)[overlap:]
        text = text[: completion.sampling.find_stop_index(text)].strip()
    log_probs, energies, top_log_probs = completion.scores[start:].T.tolist()
    return Answer(
        text=text,
        token_ids=tuple(tokens[start:]),
        log_probs=tuple(log_probs),
        finished=not is_cut_off and (response is not None or bool(completion.stop_tokens)),
        energy=fsum(energies) / len(energies),
        top_log_prob=fsum(top_log_probs) / len(top_log_probs),
        reasoning=decode_trace(model, tokens) if trace else None,
        reasoning_cut_off=is_cut_off,
        reasoning_token_ids=tuple(tokens[:start]),
    )


def build_generations(
    model: Model,
    completions: Sequence[Completion],
    pooling: str = "last",
    points: slice = slice(None),
    response: Prompt | None = None,
) -> list[Generation]:
    """Return one arm's `Generation` for each of the capture `points`. Only their embeddings differ.

    `response` is what was teacher-forced in place of the greedy answer, if anything.
    """
    if not isinstance(response, str | None):
        response = model.decode(response).strip()
    answer = _build_answer(model, completions[0], response)
    if len(completions) == 1:
        return [Generation(answer, (), np.empty((0, 0)), model.width, np.empty((0, model.width)))]
    distinct = {completion: _build_answer(model, completion) for completion in dict.fromkeys(completions[1:])}
    if pooling == "last":
        pooled = np.array([completion.last_states for completion in distinct])
    else:
        answer_states = (
            completion.states[-len(sample.token_ids) :] for completion, sample in distinct.items()
        )
        pooled = np.array([states.float().mean(dim=0).numpy() for states in answer_states])
    samples = tuple(map(distinct.__getitem__, completions[1:]))
    rows = np.array(list(map(list(distinct).index, completions[1:])))
    return [
        Generation(answer, samples, gram_matrix(z).take(rows, 0).take(rows, 1), model.width, z.take(rows, 0))
        for z in pooled[:, points].swapaxes(0, 1)
    ]


def get_embedding_point(model: Model, embedding: Embedding = Embedding()) -> str:
    layer = (model.layers + 1) // 2 if embedding.layer is None else embedding.layer
    if not 0 <= layer <= model.layers or embedding.pooling not in ("last", "mean"):
        raise LensError(
            f"Expected a layer from 0 to {model.layers} and last or mean pooling; got {embedding}."
        )
    return model.residual_names[layer]


@overload
def generate(
    model: Model,
    prompts: Sequence[Prompt],
    sampling: Sampling = ...,
    *,
    embedding: Embedding = ...,
    hooks: Hooks | None = ...,
    ids: Sequence[str] | None = ...,
    read: bool | Literal["states"] = ...,
    responses: Sequence[Prompt] | None = ...,
) -> list[Generation]: ...
@overload
def generate(
    model: Model,
    prompts: Sequence[Prompt],
    sampling: Sequence[Sampling],
    *,
    embedding: Embedding = ...,
    hooks: Hooks | None = ...,
    ids: Sequence[str] | None = ...,
    read: bool | Literal["states"] = ...,
    responses: Sequence[Prompt] | None = ...,
) -> list[list[Generation]]: ...
def generate(
    model: Model,
    prompts: Sequence[Prompt],
    sampling: Sampling | Sequence[Sampling] = Sampling(),
    *,
    embedding: Embedding = Embedding(),
    hooks: Hooks | None = None,
    ids: Sequence[str] | None = None,
    read: bool | Literal["states"] = False,
    responses: Sequence[Prompt] | None = None,
) -> list[Generation] | list[list[Generation]]:
    """Decode each prompt's greedy answer and its samples, in one prefix tree.

    A sequence that opens with `<think>`, or whose prompt ends in it, runs past stop strings to `</think>`.
    Its `Answer` is what follows, with the trace in `reasoning`. `max_new_tokens` covers both.

    Args:
        model: A loaded model.
        prompts: Texts or lists of token ids.
        sampling: The settings, by default those of Chen et al. A list of them shares one tree.
        embedding: The hidden state that represents a sample. The default is the middle layer's last token.
        hooks: Functions of (activation, nodes), by hook point.
        ids: A string for each prompt, which seeds its samples. The default is derived from its tokens.
        read: Whether to add `reading`: the greedy answer's lens curves and hidden states. "states"
            leaves out the curves, which cost more than the answer's tokens, and adds further states.
        responses: For each prompt, text or token ids to teacher-force in place of the greedy answer. Text
            follows the prompt after a space where writing needs one. Samples are drawn as usual.

    Returns:
        One `Generation` per prompt, in order. For a list of settings, one such list for each.

    Raises:
        LensError: For an empty or over-long prompt or response, an invalid hook point or layer, or
            non-finite logits.
    """
    model = model.get_snapshot()
    arms = [Arm(setting) for setting in ([sampling] if isinstance(sampling, Sampling) else sampling)]
    capture_points = (
        [get_embedding_point(model, embedding)] if any(arm.sampling.samples for arm in arms) else []
    )
    linears = build_linear_overrides(model.onednn_linears) if read else {}
    by_prompt: dict[int, list[Generation]] = defaultdict(list)
    if read:
        layers = select_reading_layers(model.layers) if read == "states" else range(model.layers + 1)
        capture_points += [model.residual_names[layer] for layer in layers]
    for decoded in decode_arms(model, prompts, arms, capture_points, hooks, ids, responses=responses):
        for completions in decoded.completions:
            response = None if responses is None else responses[decoded.index]
            (generation,) = build_generations(model, completions, embedding.pooling, slice(1), response)
            if read:
                states, token_count = decoded.prompt_states, len(generation.answer.token_ids)
                if read == "states":
                    reading = extract_state_reading(completions[0], states, token_count)
                else:
                    reading = extract_reading(model, completions[0], states, linears, token_count)
                generation = replace(generation, reading=reading)
            by_prompt[decoded.index].append(generation)
    by_arm = [[by_prompt[index][arm] for index in range(len(by_prompt))] for arm in range(len(arms))]
    return by_arm[0] if isinstance(sampling, Sampling) else by_arm
