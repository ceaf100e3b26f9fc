"""Chen et al., Table 5 and Figure 5: detectors that need a second model, and what each detector costs."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from ..datasets.items import Question
from ..detectors.registry import BUILT_IN, GREEDY_ONLY, score
from ..generation import Generation, Sampling
from ..measurements.base import Measurement
from ..measurements.generation_rows import drop_skipped_rows, read_generations
from ..measurements.generations import measure_generations, partition_prompts
from ..measurements.items import Chunk
from ..measurements.questions import encode_question, get_default_sampling
from ..profile.pins import get_loaded_model, resolve_revision
from ..profile.schema import Profile, Run
lazy from ..detectors.semantic import (
    classify_entailments,
    compute_bertscore,
    compute_semantic_entropy,
    compute_sentsar,
    embed_sentences,
    embed_tokens,
)
lazy from ..engine.model import Model
lazy from ..methods.sampler import generate
lazy from ..utils.provenance import describe_hardware

type Scorer = Callable[[Sequence[str], Sequence[Generation]], list[float]]
"""Maps question texts and their generations to scores."""
REPEATS = 3
"""How many times `cost` times each step."""


def _score_semantic_entropy(
    model: Any, device: str, question_texts: Sequence[str], generations: Sequence[Generation]
) -> list[float]:
    pairs = [
        (f"{question} {first}", f"{question} {second}")
        for question, generation in zip(question_texts, generations, strict=True)
        for first, second in permutations({sample.text for sample in generation.samples}, 2)
    ]
    # Equivalence needs entailment in both directions. Most pairs fail the first, and skip the second.
    entails = classify_entailments([pair for pair in pairs if pair[0] < pair[1]], *model, device=device)
    mutual = classify_entailments(
        [(second, first) for (first, second), is_entailed in entails.items() if is_entailed],
        *model,
        device=device,
    )

    def is_equivalent(question: str, *answers: str) -> bool:
        return mutual.get((f"{question} {max(answers)}", f"{question} {min(answers)}"), False)

    return [
        compute_semantic_entropy(generation.samples, partial(is_equivalent, question))
        for question, generation in zip(question_texts, generations, strict=True)
    ]


def _score_sentsar(
    model: Any, device: str, question_texts: Sequence[str], generations: Sequence[Generation]
) -> list[float]:
    texts = [
        [f"{question} {sample.text}" for sample in generation.samples]
        for question, generation in zip(question_texts, generations, strict=True)
    ]
    vectors = embed_sentences([text for group in texts for text in group], *model, device=device)
    stacks = [np.stack([vectors[text] for text in group]) for group in texts]
    return [
        compute_sentsar(generation.samples, stack @ stack.T)
        for generation, stack in zip(generations, stacks, strict=True)
    ]


def _score_selfcheck(
    model: Any, device: str, question_texts: Sequence[str], generations: Sequence[Generation]
) -> list[float]:
    texts = [answer.text for generation in generations for answer in (generation.answer, *generation.samples)]
    vectors = embed_tokens(texts, *model, device=device)
    scores = []
    for generation in generations:
        answer = vectors[generation.answer.text]
        scores.append(
            1 - fmean(compute_bertscore(answer, vectors[sample.text]) for sample in generation.samples)
        )
    return scores


def _build_scorers(profile: Profile) -> tuple[dict[str, Scorer], dict[str, Any]]:
    """The detectors for which the profile names a model, and those models."""
    study = profile.semantic
    specifications: dict[str, tuple[Any, ...]] = {
        "semantic_entropy": (_score_semantic_entropy, study.entailment),
        "sentsar": (_score_sentsar, profile.inside.encoder),
        "selfcheck": (_score_selfcheck, study.bertscore, study.bertscore_layer),
    }
    models = {
        key: [name, resolve_revision(profile, name), *rest]
        for key, (_, name, *rest) in specifications.items()
        if name
    }
    return {
        key: partial(specifications[key][0], model, profile.device) for key, model in models.items()
    }, models


def semantic_scores(profile: Profile) -> Measurement:
    """Measure the detectors that need a second model, on the main model's answers.

    Args:
        profile: The profile.

    Returns:
        A row per question, with `sentsar`, and with `semantic_entropy` and `selfcheck` if the profile
        names their models.
    """
    run = Run(model=profile.inside.runs[0].model, n=profile.semantic.n)
    generations = measure_generations(profile, run, profile.semantic.set)
    scorers, models = _build_scorers(profile)

    def compute(chunk: Chunk) -> pd.DataFrame:
        table = drop_skipped_rows(chunk.read_input_rows(generations))
        inputs = [chunk[item].text for item in table["item"]], read_generations(table)
        scores = {name: np.round(scorer(*inputs), 5).astype(np.float32) for name, scorer in scorers.items()}
        return table[["item", "id"]].assign(**scores)

    return Measurement(profile, "semantic", 1, {"models": models}, compute, generations.items, [generations])


def _time_steps(
    model: Model, prompts: Mapping[Question, list[int]], sampling: Sampling, scorers: Mapping[str, Scorer]
) -> Iterator[dict[str, Any]]:
    """Run each way of generating and each detector once, and yield its seconds per question."""
    decode, greedy = partial(generate, model, list(prompts.values())), replace(sampling, samples=0)
    question_texts = [question.text for question in prompts]
    generations: list[Generation] = []  # the step "sampling" fills it for the detectors
    steps: dict[str, Callable[[], Any]] = {
        "greedy": partial(decode, greedy),
        "sampling": lambda: generations.extend(decode(sampling)),
        "greedy and reading": partial(decode, greedy, read=True),
        "sampling and reading": partial(decode, sampling, read=True),
        **{name: partial(score, generations, [name]) for name in BUILT_IN},
        **{name: partial(scorer, question_texts, generations) for name, scorer in scorers.items()},
    }
    for step, run_step in steps.items():
        start_time = time.perf_counter()
        run_step()
        yield {"step": step, "seconds": (time.perf_counter() - start_time) / len(prompts)}


def cost(profile: Profile) -> Measurement:
    """Measure the time of generation and of each detector, on the first questions of Table 5's set.

    Args:
        profile: The profile.

    Returns:
        A row per `step` and repeat, with `seconds` per question, the number of `questions` and `hardware`.
    """
    set_name, question_count = profile.semantic.set, profile.semantic.cost_n
    generations = measure_generations(profile, profile.inside.runs[0], set_name)
    scorers, models = _build_scorers(profile)

    def compute(chunk: Chunk) -> pd.DataFrame:
        model, sampling = get_loaded_model(generations.settings["model"]), get_default_sampling(profile)
        questions = generations.items.ordered[:question_count]
        encoded = [encode_question(profile, model, set_name, question) for question in questions]
        valid_indices, _ = partition_prompts(model, encoded, sampling.max_new_tokens)
        prompts = {questions[index]: encoded[index] for index in valid_indices}
        rows = [row for _ in range(REPEATS) for row in _time_steps(model, prompts, sampling, scorers)]
        return pd.DataFrame(rows).assign(questions=len(prompts), hardware=describe_hardware(profile.device))

    settings = {"of": generations.key, "n": question_count, "models": models}
    return Measurement(profile, "cost", 2, settings, compute, is_timing=True)


def add_generation_seconds(seconds: pd.Series | pd.DataFrame, detector_name: str) -> Any:
    """Compute a detector's total time, including the generation that it needs.

    Args:
        seconds: Times indexed by the `step` of `cost`.
        detector_name: The detector's step.

    Returns:
        A number for a Series, and a Series with a value per column for a DataFrame.
    """
    return seconds.loc[detector_name] + seconds.loc["greedy" if detector_name in GREEDY_ONLY else "sampling"]
