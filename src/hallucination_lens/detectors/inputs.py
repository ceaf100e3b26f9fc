"""Computing the inputs that detectors declare, in one pass for each distinct follow-up text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import LensError
from ..generation import Generation
from .declaration import DeclaredDetector, DetectorInput, LayerValues
lazy from ..engine.model import Model, Prompt
lazy from ..engine.targets import encode_continuation
lazy from ..methods.attention import TokenPair, stream_attention
lazy from ..methods.hidden_states import stream_states

type Detectors = Mapping[str, DeclaredDetector]
type Fields = dict[str, dict[str, Any]]
"""For each detector, values of the fields of its `DetectorInput`."""


def _group_by_follow_up(detectors: Detectors) -> list[Detectors]:
    """Return the detectors of each pass. Those without a follow-up text share the first."""
    default = next((detector.follow_up for detector in detectors.values() if detector.follow_up), "")
    groups: dict[str, dict[str, DeclaredDetector]] = defaultdict(dict)
    for name, detector in detectors.items():
        groups[detector.follow_up or default][name] = detector
    return list(groups.values())


def _append_follow_up(model: Model, pair: TokenPair, text: str) -> TokenPair:
    """Return `pair` with `text` after its continuation, or unchanged if that exceeds the context length."""
    prompt, answer = pair
    # The answer is not tokenized again, so no text in it can become a control token.
    continuation = [*answer, *encode_continuation(model.tokenizer, [*prompt, *answer], text)[0]]
    return pair if model.get_prompt_error(prompt, len(continuation)) else (prompt, continuation)


def _stream_model_fields(
    detectors: Detectors, generations: Sequence[Generation], prompts: Sequence[Prompt], model: Model
) -> Iterator[tuple[int, Fields]]:
    """Teacher-force each answer and any follow-up. Only one batch's states and patterns are in memory."""
    states, attention = (
        {name: detector.resolve_layers(parameter, model.layers) for name, detector in detectors.items()}
        for parameter in ("layers", "attention")
    )
    state_layers = sorted({layer for layers in states.values() for layer in layers.values()})
    attention_layers = {layer for layers in attention.values() for layer in layers.values()}
    encoded, answers = model.encode_all(prompts), [generation.answer for generation in generations]
    continuations = model.encode_responses(encoded, [a.reasoning_token_ids + a.token_ids for a in answers])
    pairs: list[TokenPair] = list(zip(encoded, continuations, strict=True))
    if follow_up := max(detector.follow_up for detector in detectors.values()):
        pairs = [_append_follow_up(model, pair, follow_up) for pair in pairs]
        state_layers = sorted({*state_layers, model.layers})
    patterns: dict[int, dict[tuple[str, int], np.ndarray]] = defaultdict(dict)

    def store_pattern(index: int, layer: int, pattern: np.ndarray) -> None:
        length = len(encoded[index]) + len(continuations[index])
        pattern = pattern[:, :length, :length]
        for name, detector in detectors.items():
            if layer in attention[name].values():
                reduce = detector.reduce_attention
                # A copy, since a view would keep the whole pattern in memory.
                patterns[index][name, layer] = np.array(reduce(pattern)) if reduce else pattern

    stream: Iterator[tuple[int, Any]] = enumerate([None] * len(pairs))
    if attention_layers:
        whole = {i for n, d in detectors.items() if not d.reduce_attention for i in attention[n].values()}
        stream = stream_attention(model, pairs, attention_layers, store_pattern, state_layers, len(whole))
    elif state_layers:
        stream = stream_states(model, pairs, state_layers)
    for index, residual in stream:
        fields, stored, end = {}, patterns.pop(index, {}), len(continuations[index]) + 1
        start = end - len(answers[index].token_ids) - 1
        for name, detector in detectors.items():
            rows = {
                key: residual[start:end, state_layers.index(layer)].float().numpy().copy()
                for key, layer in states[name].items()
            }
            fields[name] = {
                "hidden_states": LayerValues({key: values[1:] for key, values in rows.items()}),
                "prompt_states": LayerValues({key: values[0] for key, values in rows.items()}),
                "attention": LayerValues(
                    {key: stored[name, layer] for key, layer in attention[name].items()}
                ),
            } | ({"model": model, "prompt_ids": tuple(encoded[index])} if detector.model else {})
            if detector.follow_up:
                state = residual[-1, -1].float().numpy().copy()
                fields[name]["follow_up_state"] = (
                    state if len(residual) > end else np.full_like(state, np.nan)
                )
        yield index, fields


def _decode_prompt(prompt: Prompt, model: Model | None) -> str:
    if isinstance(prompt, str):
        return prompt
    if model is None:
        raise LensError(
            "A detector declares prompt=True, and prompts of token ids need model= to be decoded."
        )
    return str(model.tokenizer.decode(list(prompt)))


def _stream_pass_inputs(
    detectors: Detectors, generations: Sequence[Generation], prompts: Sequence[Prompt], model: Model | None
) -> Iterator[tuple[int, str, Generation]]:
    stream: Iterator[tuple[int, Fields]] = enumerate([{}] * len(generations))
    if model and any(detector.needs_model for detector in detectors.values()):
        stream = _stream_model_fields(detectors, generations, prompts, model)
    for index, fields in stream:
        generation = generations[index]
        without_samples = generation.first(0) if generation.samples else generation
        for name, detector in detectors.items():
            argument = without_samples if detector.samples is False else generation
            if detector.needs_prompts:
                prompt = _decode_prompt(prompts[index], model) if detector.prompt else None
                argument = DetectorInput(**vars(argument), prompt=prompt, **fields.get(name, {}))
            yield index, name, argument


def stream_inputs(
    detectors: Detectors, generations: Sequence[Generation], prompts: Sequence[Prompt], model: Model | None
) -> Iterator[tuple[int, str, Generation]]:
    """Yield (generation index, detector name, the detector's argument), in any order."""
    for group in _group_by_follow_up(detectors):
        yield from _stream_pass_inputs(group, generations, prompts, model)
