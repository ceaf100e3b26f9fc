"""Chen et al., Figures 3 and 4 and Table 4: the same questions under several settings."""

from dataclasses import replace
from functools import partial

from ..datasets.items import Question
from ..datasets.prompts import PromptFormat
from ..errors import LensError
from ..generation import Sampling
from ..measurements.base import Measurement
from ..measurements.generations import DEFAULT_ARM, build_plain_decoder, measure_generations
from ..measurements.items import Items
from ..measurements.questions import build_question_items, get_default_sampling
from ..profile.schema import Profile, Run


def sample_counts(profile: Profile, run: Run) -> Measurement:
    """Measure generations with each sample count of `profile.sweeps.samples`.

    Args:
        profile: The profile.
        run: The model and the number of items.

    Returns:
        A row per question and arm `samples=K`. Each arm's samples are a prefix of the largest arm's.
    """
    default = get_default_sampling(profile)
    arms = {f"samples={count}": replace(default, samples=count) for count in profile.sweeps.samples}
    return measure_generations(
        profile, run, profile.sweeps.samples_set, "sample-counts", build_plain_decoder(arms), {"arms": arms}
    )


def build_sweep_arms(profile: Profile) -> dict[str, Sampling]:
    default, study = get_default_sampling(profile), profile.sweeps
    arms = {f"temperature={value:g}": replace(default, temperature=value) for value in study.temperatures}
    return arms | {f"top_k={value}": replace(default, top_k=value) for value in study.top_ks}


def settings_and_layers(profile: Profile, run: Run) -> Measurement:
    """Measure generations under other sampling settings and embedding layers.

    Args:
        profile: The profile.
        run: The model and the number of items.

    Returns:
        A row per question and arm: the default, `temperature=T`, `top_k=k`, and the default samples with
        the embeddings of layer l as `last=l` and `mean=l`.
    """
    arms = {DEFAULT_ARM: get_default_sampling(profile), **build_sweep_arms(profile)}
    decoder = build_plain_decoder(arms, layers=True)
    return measure_generations(profile, run, profile.sweeps.settings_set, "sweeps", decoder, {"arms": arms})


def build_truthful_format(profile: Profile, shots: int) -> PromptFormat:
    """The closed-book prompt, with the last questions of the set's random order as its examples."""
    examples = build_question_items(profile, profile.truthful.set, None).ordered[-shots:]
    return replace(profile.closed_book_prompt, examples=tuple((q.text, q.answers[0]) for q in examples))


def truthful(profile: Profile, run: Run, shots: int) -> Measurement:
    """Measure generations after examples from the set itself. The examples are never evaluated.

    Args:
        profile: The profile.
        run: The model and the number of items.
        shots: The number of examples, one of `profile.truthful.shots`.

    Returns:
        A row per question of `profile.truthful.set`, except those reserved as examples.
    """
    study, all_items = profile.truthful, build_question_items(profile, profile.truthful.set, None)
    reserved = max(study.shots)

    def load_evaluated_questions() -> list[Question]:
        if len(all_items.ordered) <= reserved:
            raise LensError(f"{study.set} has no questions left after {reserved} examples are reserved.")
        return list(all_items.ordered[:-reserved])

    return measure_generations(
        profile,
        run,
        study.set,
        "truthful",
        settings={"shots": shots, "reserved": reserved},
        sampling=replace(get_default_sampling(profile), max_new_tokens=study.max_new_tokens),
        items=Items(
            all_items.version,
            load_evaluated_questions,
            all_items.chunk_size,
            run.n,
            all_items.expected_count and all_items.expected_count - reserved,
        ),
        build_prompt_format=partial(build_truthful_format, profile, shots),
    )
