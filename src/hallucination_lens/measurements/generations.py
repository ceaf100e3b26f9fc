"""The measurement that generates answers to a question set."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from ..datasets.items import Question
from ..datasets.prompts import PromptFormat
from ..generation import Generation, Sampling, gram_matrix
from ..profile.pins import get_loaded_model, resolve_model_spec
from ..profile.schema import Profile, Run
from ..utils.hashing import compute_digest
from .base import Measurement
from .generation_rows import serialize_generation
from .items import Chunk, Items
from .questions import build_question_items, describe_prompt_settings, encode_question, get_default_sampling
lazy from ..engine.model import Model
lazy from ..methods import sampler

VERSION = 1
DEFAULT_ARM = "default"
type DecodedArms = Iterable[tuple[int, Mapping[str, Generation]]]
type Decoder = Callable[[Model, Sequence[list[int]], Sequence[str]], DecodedArms]
"""Takes a model, prompts and their ids, and yields each prompt's index with its generations by arm."""


def build_plain_decoder(arms: Mapping[str, Sampling], layers: bool = False) -> Decoder:
    """Return a decoder of all arms in one tree. `layers` adds an arm for each layer and pooling."""

    def decoder(model: Model, prompts: Sequence[list[int]], ids: Sequence[str]) -> DecodedArms:
        capture_points = [sampler.get_embedding_point(model), *(model.residual_names if layers else [])]
        specs = [sampler.Arm(arm) for arm in arms.values()]
        for decoded in sampler.decode_arms(model, prompts, specs, capture_points, ids=ids):
            completions = dict(zip(arms, decoded.completions, strict=True))
            generations = {
                name: sampler.build_generations(model, completions[name], points=slice(1))[0] for name in arms
            }
            for pooling in ("last", "mean") if layers else ():
                by_layer = sampler.build_generations(model, completions[DEFAULT_ARM], pooling, slice(1, None))
                generations |= {f"{pooling}={layer}": generation for layer, generation in enumerate(by_layer)}
            yield decoded.index, generations

    return decoder


def partition_prompts(
    model: Model, prompts: Sequence[Sequence[int]], max_new_tokens: int
) -> tuple[list[int], list[str | None]]:
    """Return the indices of the prompts that `model` can run, and each prompt's skip reason or None."""
    skip_reasons = [model.get_prompt_error(tokens, max_new_tokens) for tokens in prompts]
    return [index for index, reason in enumerate(skip_reasons) if reason is None], skip_reasons


def _print_answer_preview(
    model: Model, prompts: list[list[int]], answers: pd.Series, finished: pd.Series
) -> None:
    """Print three prompts and answers, so that a wrong prompt or stop sequence is noticed early."""
    lines = []
    for tokens, answer in list(zip(prompts, answers, strict=True))[:3]:
        prompt = model.tokenizer.decode(tokens)
        lines += [f"Prompt: {prompt if len(prompt) < 600 else f'{prompt[:300]} [...] {prompt[-300:]}'!r}"]
        lines += [f"Answer: {answer!r}"]
    lines.append(f"Cut off: {1 - finished.mean():.0%} of the first {len(finished)} answers.")
    tqdm.write("\n".join(lines), file=sys.stderr)


def measure_generations(
    profile: Profile,
    run: Run,
    set_name: str,
    name: str = "generations",
    decoder: Decoder | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    sampling: Sampling | None = None,
    items: Items | None = None,
    build_prompt_format: Callable[[], PromptFormat] | None = None,
    find_skip_reason: Callable[[Model, list[int], Question], str | None] | None = None,
) -> Measurement:
    """Define the table of a model's greedy and sampled answers. Nothing is computed until it is read.

    Args:
        profile: Supplies the prompts, the question sets and the default sampling settings.
        run: The model and the number of questions.
        set_name: A key of `profile.sets`.
        name: The prefix of the result key. Only tables named "generations", the default, ship.
        decoder: Generates the arms. The default generates one, named "default".
        settings: Additional settings for the result key, such as those of `decoder`.
        sampling: Overrides the profile's sampling settings.
        items: Overrides the set's questions.
        build_prompt_format: Returns a prompt format that overrides the profile's.
        find_skip_reason: Overrides the check of whether a prompt and its question can run.

    Returns:
        A measurement with a row per question and `arm`. A question that exceeds the model's context
        has one row, with the reason in `skipped`.

    Raises:
        LensError: If the model's revision or the dataset's version cannot be resolved.
    """
    model_spec, sampling = resolve_model_spec(profile, run.model), sampling or get_default_sampling(profile)
    decode = decoder or build_plain_decoder({DEFAULT_ARM: sampling})

    is_preview_pending = True

    def compute(chunk: Chunk) -> pd.DataFrame:
        nonlocal is_preview_pending
        model, prompt_format = (
            get_loaded_model(model_spec),
            build_prompt_format() if build_prompt_format else None,
        )
        prompts = [encode_question(profile, model, set_name, item, prompt_format) for item in chunk.items]
        identifiers = [
            {"item": item, "id": question.id, "group": question.group}
            for item, question in chunk.indexed_items
        ]
        find_reason = find_skip_reason or (lambda m, p, _: m.get_prompt_error(p, sampling.max_new_tokens))
        skip_reasons = [find_reason(model, *pair) for pair in zip(prompts, chunk.items, strict=True)]
        valid_indices = [index for index, reason in enumerate(skip_reasons) if reason is None]
        rows = [
            identifiers[index] | {"skipped": reason} for index, reason in enumerate(skip_reasons) if reason
        ]
        for index, arms in decode(
            model, [prompts[i] for i in valid_indices], [chunk.items[i].id for i in valid_indices]
        ):
            identifier = identifiers[valid_indices[index]] | {"skipped": None}
            rows += [
                identifier | {"arm": arm} | serialize_generation(generation)
                for arm, generation in arms.items()
            ]
        table = pd.DataFrame(rows).astype({"skipped": "str"}).sort_values("item", kind="stable")
        table.attrs["prompts"] = compute_digest(prompts)
        if is_preview_pending and valid_indices and table["item"].is_unique:
            is_preview_pending = False
            answered = table[table["skipped"].isna()]
            _print_answer_preview(
                model, [prompts[index] for index in valid_indices], answered["answer"], answered["finished"]
            )
        return table

    key_settings = {
        "model": model_spec,
        "set": set_name,
        "history": profile.sets[set_name].history,
        **describe_prompt_settings(profile),
        "sampling": sampling,
        **(settings or {}),
    }
    items = items or build_question_items(profile, set_name, run.n)
    return Measurement(
        profile, name, VERSION, key_settings, compute, items, ships=name == "generations", rules=[gram_matrix]
    )
