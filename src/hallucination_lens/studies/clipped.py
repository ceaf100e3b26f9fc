"""Chen et al., Tables 2 and 8 and Figures 2 and 6: decoding with feature clipping."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np
import pandas as pd
lazy import torch
lazy from torch import Tensor

from ..generation import Generation
from ..measurements.base import Measurement
from ..measurements.generations import DEFAULT_ARM, measure_generations
from ..measurements.items import Chunk
from ..measurements.questions import (
    build_question_items,
    describe_prompt_settings,
    encode_question,
    get_default_sampling,
)
from ..methods.clipping import FeatureBank, build_clipping_hook, compute_percentile_bounds
from ..profile.pins import get_loaded_model, resolve_dataset_version, resolve_model_spec
from ..profile.schema import Clipping, Profile, Run
lazy from ..engine.model import Model
lazy from ..engine.scheduler import capture_states
lazy from ..engine.sequence import Clip
lazy from ..methods.sampler import Arm, build_generations, decode_arms, generate, get_embedding_point

SOURCES = ("current input", "precomputed batch", "memory bank")
"""The sources of clipping thresholds, which name the arms of `clipped`."""

type DecodedArms = Iterator[tuple[int, dict[str, Generation]]]
type ClipBuilder = Callable[[Clipping, Model, Tensor, Tensor], dict[str, Clip]]
"""Takes the settings, the model and the bank's initial and current features, and returns each arm's clip."""


def _find_divergence_indices(prompts: Sequence[list[int]]) -> list[int]:
    """Return the first token index, 1 at least, at which each prompt differs from the previous one."""
    pairs = zip([[], *prompts], prompts, strict=False)
    return [max(1, sum(takewhile(bool, map(eq, *pair, strict=False)))) for pair in pairs]


def _collect_calibration_states(profile: Profile, set_name: str, model_name: str) -> Tensor:
    """[token, 2, d]: the last block's input and output, over the first prompts of the calibration set."""
    model = get_loaded_model(resolve_model_spec(profile, model_name))
    name, prompts, token_count = _get_calibration_set(profile, set_name), [[0]], 0
    for question in build_question_items(profile, name, None, graded=False).ordered:
        prompt = encode_question(profile, model, name, question)
        if token_count >= profile.clipping.bank:
            break
        if not model.get_prompt_error(prompt):
            token_count += len(prompt) - _find_divergence_indices([prompts[-1], prompt])[1]
            prompts.append(prompt)
    starts = _find_divergence_indices(prompts[1:])  # shared tokens count once, and position 0 never
    captured = capture_states(model, prompts[1:], model.residual_names[-2:], whole_prompt=True)
    states = {index: rows[starts[index] :].clone() for index, rows in captured}
    return torch.cat([states[index] for index in sorted(states)])[-profile.clipping.bank :]


def _get_calibration_set(profile: Profile, set_name: str) -> str:
    return profile.clipping.calibration[profile.clipping.sets.index(set_name)]


def _describe_clipping_settings(profile: Profile, set_name: str) -> dict[str, Any]:
    study, calibration = profile.clipping, profile.sets[_get_calibration_set(profile, set_name)]
    return {
        "clipping version": 1,
        "calibration": [resolve_dataset_version(calibration.source), calibration.history],
        **study.model_dump(include={"bank", "percentile", "update_every"}),
    }


def _measure_calibrated_generations(
    profile: Profile, run: Run, set_name: str, name: str, decode: Callable[..., DecodedArms], **overrides: Any
) -> Measurement:
    """Measure the generations of `decode`, which also receives `profile` and the calibration states.

    `overrides` replace clipping settings in the result key.
    """
    calibrate = cache(lambda: _collect_calibration_states(profile, set_name, run.model))

    def decoder(model: Model, prompts: Sequence[list[int]], ids: Sequence[str]) -> DecodedArms:
        return decode(profile, calibrate(), model, prompts, ids)

    settings = _describe_clipping_settings(profile, set_name) | overrides
    generations = measure_generations(profile, run, set_name, name, decoder, settings)
    return replace(generations, rules=[*generations.rules, compute_percentile_bounds])


def _build_source_clips(study: Clipping, model: Model, initial: Tensor, current: Tensor) -> dict[str, Clip]:
    compute_bounds = partial(compute_percentile_bounds, percentile=study.percentile)
    clips: list[Clip] = [
        lambda states: compute_bounds(model.normalise(states)),
        compute_bounds(initial),
        compute_bounds(current),
    ]
    return dict(zip(SOURCES, clips, strict=True))


def _build_percentile_clips(
    study: Clipping, model: Model, initial: Tensor, current: Tensor
) -> dict[str, Clip]:
    return {f"percentile={value:g}": compute_percentile_bounds(current, value) for value in study.percentiles}


def _decode_output_clipped(
    build_clips: ClipBuilder,
    profile: Profile,
    calibration: Tensor,
    model: Model,
    prompts: Sequence[list[int]],
    ids: Sequence[str],
) -> DecodedArms:
    """The bank receives unclipped prompt and greedy states, in item order, after each batch of prompts."""
    study, sampling = profile.clipping, get_default_sampling(profile)
    bank = FeatureBank(model.normalise(calibration[:, 1]), study.bank)
    initial_features = bank.features
    points, starts = [get_embedding_point(model), model.residual_names[-1]], _find_divergence_indices(prompts)
    for offset in range(0, len(prompts), study.update_every):
        batch, new_states = slice(offset, offset + study.update_every), {}
        clips = {DEFAULT_ARM: None, **build_clips(study, model, initial_features, bank.features)}
        arms = [Arm(sampling, clip) for clip in clips.values()]
        for decoded in decode_arms(model, prompts[batch], arms, points, ids=ids[batch], whole_prompt=True):
            index, greedy = offset + decoded.index, decoded.completions[0][0]
            new_states[index] = torch.cat([decoded.prompt_states[starts[index] :, 1], greedy.states[:, 1]])
            generations = [build_generations(model, arm, points=slice(1))[0] for arm in decoded.completions]
            yield index, dict(zip(clips, generations, strict=True))
        bank.add(model.normalise(torch.cat([new_states[index] for index in sorted(new_states)])))


def _decode_block_clipped(
    profile: Profile, calibration: Tensor, model: Model, prompts: Sequence[list[int]], ids: Sequence[str]
) -> DecodedArms:
    bounds = compute_percentile_bounds(calibration[:, 0], profile.clipping.percentile)
    hooks = {model.residual_names[-2]: build_clipping_hook(bounds)}
    decode = partial(generate, model, prompts, get_default_sampling(profile), ids=ids)
    for index, (unclipped, hooked) in enumerate(zip(decode(), decode(hooks=hooks), strict=True)):
        yield index, {DEFAULT_ARM: unclipped, "block": replace(hooked, answer=unclipped.answer)}


def clipped(profile: Profile, run: Run, set_name: str) -> Measurement:
    """Measure generations whose samples clip the input of the output layer.

    Args:
        profile: The profile.
        run: The model and the number of items.
        set_name: One of `profile.clipping.sets`.

    Returns:
        A row per question and arm: the default, and one for each of `SOURCES`. All arms share their
        random numbers and the unclipped greedy answer.
    """
    decode = partial(_decode_output_clipped, _build_source_clips)
    return _measure_calibrated_generations(profile, run, set_name, "clipped", decode)


def measure_percentile_sweep(profile: Profile, set_name: str) -> Measurement:
    """Measure the main model's generations, clipped at each of `profile.clipping.percentiles`.

    Args:
        profile: The profile. At most `profile.clipping.percentiles_n` questions are run.
        set_name: One of `profile.clipping.sets`.

    Returns:
        A row per question and arm: the default, and `percentile=p`, with thresholds from the memory bank.
        All arms share their random numbers and the unclipped greedy answer.
    """
    study, decode = profile.clipping, partial(_decode_output_clipped, _build_percentile_clips)
    run = study.runs[0].at_most(study.percentiles_n)
    return _measure_calibrated_generations(
        profile, run, set_name, "percentile-sweep", decode, percentile=study.percentiles
    )


def block_clipped(profile: Profile, run: Run, set_name: str) -> Measurement:
    """Measure the other interpretation of "penultimate layer": clipping the output of block L - 1 of L.

    Args:
        profile: The profile.
        run: The model. The number of questions is `profile.clipping.block_n`.
        set_name: One of `profile.clipping.sets`.

    Returns:
        A row per question and arm: the default, and `block`, with thresholds from the calibration prompts.
        Both have the unclipped greedy answer.
    """
    subsample = Run(model=run.model, n=profile.clipping.block_n)
    return _measure_calibrated_generations(
        profile, subsample, set_name, "block-clipped", _decode_block_clipped
    )


def activations(profile: Profile, run: Run) -> Measurement:
    """Measure inputs of the output layer on the calibration prompts.

    Args:
        profile: The profile.
        run: The model.

    Returns:
        Rows with `kind`, `index` and `values`: four random tokens, one random neuron, and the thresholds
        "low" and "high".
    """
    set_name, model_spec = profile.clipping.sets[-1], resolve_model_spec(profile, run.model)

    def compute(chunk: Chunk) -> pd.DataFrame:
        model, random = get_loaded_model(model_spec), np.random.default_rng(profile.seed)
        features = (
            model.normalise(_collect_calibration_states(profile, set_name, run.model)[:, 1]).float().cpu()
        )
        low, high = compute_percentile_bounds(features, profile.clipping.percentile)
        neuron = int(random.integers(model.width))
        tokens = random.choice(len(features), 4, replace=False).tolist()
        rows = [("token", token, features[token]) for token in tokens]
        rows += [("neuron", neuron, features[:, neuron]), ("low", 0, low), ("high", 0, high)]
        return pd.DataFrame(
            {"kind": kind, "index": index, "values": row.numpy()} for kind, index, row in rows
        )

    settings = {
        "model": model_spec,
        **describe_prompt_settings(profile),
        **_describe_clipping_settings(profile, set_name),
    }
    return Measurement(profile, "activations", 1, settings, compute, rules=[compute_percentile_bounds])
