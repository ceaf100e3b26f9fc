"""The lens explorer's facts: their prompts, their curves, and each layer's top token."""

import pandas as pd

from ..measurements.base import Measurement
from ..measurements.items import Chunk
from ..profile.pins import get_loaded_model, resolve_model_spec
from ..profile.schema import Profile
from . import known_facts, lenses
lazy from ..methods.lens import compute_lens_curves

FACT_COUNT = 100


def explored(profile: Profile) -> Measurement:
    """Measure the curves and top tokens of the main model's first known facts.

    Args:
        profile: The profile.

    Returns:
        Rows like those of `known_facts.measure_curves`, with `subject`, `target`, `prompt`, the `extension`
        of a correct prompt, and each layer's top token in `logit_top` and `tuned_top` [L + 1].
    """
    run, size = profile.known_facts.runs[0], profile.known_facts.chunk
    model_spec, graded = resolve_model_spec(profile, run.model), known_facts.measure_grades(profile, run)

    def compute(chunk: Chunk) -> pd.DataFrame:
        lens, model = lenses.load_or_train_lens(profile, run.model), get_loaded_model(model_spec)
        rows = known_facts.build_tracked_rows(model, chunk, graded)
        is_shown = rows["item"].isin(rows["item"].unique()[:FACT_COUNT]) & rows[["suc", "fail", "hal"]].any(
            axis=1
        )
        rows = rows[is_shown].reset_index(drop=True)
        inputs = rows.pop("input").tolist()
        logit, tuned = compute_lens_curves(model, inputs, rows.pop("token_id").tolist(), ["half steps", lens])
        prompts = rows[["id"]].merge(known_facts.build_prompt_rows(chunk), how="left")["prompt"].tolist()
        pairs = zip(prompts, inputs, strict=True)
        return rows.assign(
            **known_facts.build_curve_columns(logit, tuned),
            subject=[chunk[item].subject for item in rows["item"]],
            target=[chunk[item].target for item in rows["item"]],
            prompt=prompts,
            extension=[model.decode(tokens[len(model.encode(prompt)) :]) for prompt, tokens in pairs],
            logit_top=[list(map(model.decode_token_name, row)) for row in logit.top_token[:, ::2].tolist()],
            tuned_top=[list(map(model.decode_token_name, row)) for row in tuned.top_token.tolist()],
        )

    settings = {"lens": lenses.describe_lens_settings(profile, run.model), "facts": FACT_COUNT}
    items = known_facts.build_fact_items(profile, size, size)
    return Measurement(profile, "explorer", 1, settings, compute, items, [graded])
