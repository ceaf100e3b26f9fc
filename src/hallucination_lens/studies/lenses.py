"""Each model's tuned lens, trained on first need, and its held-out KL."""

from typing import Any

import pandas as pd
from pydantic_core import to_jsonable_python

from ..datasets.loader import load_text
from ..generation import Sampling
from ..measurements.base import Measurement
from ..measurements.items import Chunk
from ..profile.pins import get_loaded_model, resolve_dataset_version, resolve_model_spec
from ..profile.schema import Profile
from ..store import ChunkDirectory, get_lens_path
lazy from ..engine.model import Model
lazy from ..methods.sampler import generate
lazy from ..methods.tuned_lens import TunedLens, collect_states, compute_lens_kl, train_tuned_lens

VERSION = 1
SAMPLED = "sampled"
_SAMPLING_PROMPTS = ("The", "In", "A", "When", "It", "One", "After", "Many")


def _get_text_version(source: str) -> str:
    return source if source == SAMPLED else resolve_dataset_version(source)


def _load_texts(model: Model, source: str, tokens: int, seed: int) -> list[str]:
    if source != SAMPLED:
        return load_text(source)
    sampling = Sampling(
        -(-tokens // 48 // len(_SAMPLING_PROMPTS)), 1.0, 50, 1.0, max_new_tokens=48, seed=seed, stop=()
    )
    generations = zip(_SAMPLING_PROMPTS, generate(model, _SAMPLING_PROMPTS, sampling), strict=True)
    return [
        prompt + model.decode(sample.token_ids)
        for prompt, generation in generations
        for sample in generation.samples
    ]


def describe_lens_settings(profile: Profile, model: str) -> dict[str, Any]:
    training = profile.tuned_lens
    sizes = {"tokens": training.tokens, "steps": training.steps}
    return {
        "version": VERSION,
        "model": resolve_model_spec(profile, model),
        "text": _get_text_version(training.text),
        **sizes,
    }


def load_or_train_lens(profile: Profile, model: str) -> TunedLens:
    """The profile's lens for a model. Its weights stay in the cache."""
    training = profile.tuned_lens
    path = get_lens_path(to_jsonable_python(describe_lens_settings(profile, model)))
    with ChunkDirectory(path).create_lock("training"):
        if not path.is_file():
            loaded = get_loaded_model(resolve_model_spec(profile, model))
            texts = _load_texts(loaded, training.text, training.tokens, seed=0)
            train_tuned_lens(loaded, texts, training.tokens, training.steps).save(path)
    return TunedLens.load(path)


def held_out_kl(profile: Profile, model: str) -> Measurement:
    """Measure each lens's KL divergence from the model's output on held-out text.

    Args:
        profile: The profile.
        model: The model's name.

    Returns:
        A row per `passage` and `lens`, with `kl` [L], the mean over its `tokens`, in nats.
    """
    training = profile.tuned_lens

    def compute(chunk: Chunk) -> pd.DataFrame:
        lens, loaded = (
            load_or_train_lens(profile, model),
            get_loaded_model(resolve_model_spec(profile, model)),
        )
        texts = _load_texts(loaded, training.held_out_text, training.held_out_tokens, seed=1)
        states, lengths = collect_states(loaded, texts, training.held_out_tokens)
        return pd.DataFrame(
            {"passage": passage, "lens": name, "tokens": len(kl), "kl": kl.mean(dim=0).cpu().numpy()}
            for name, applied_lens in (("logit", None), ("tuned", lens))
            for passage, kl in enumerate(compute_lens_kl(loaded, states, applied_lens).split(lengths))
        )

    held_out = {"text": _get_text_version(training.held_out_text), "tokens": training.held_out_tokens}
    return Measurement(
        profile, "lens-kl", 1, {"lens": describe_lens_settings(profile, model), **held_out}, compute
    )
