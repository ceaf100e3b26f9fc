"""Jiang et al.: completions of each fact's prompts, their grades, and the tracked tokens' curves."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..datasets import direct_templates
from ..datasets.items import Fact
from ..datasets.loader import get_record_count, load_facts
from ..errors import LensError
from ..generation import Sampling
from ..grading import recall
from ..measurements.base import Measurement
from ..measurements.generations import partition_prompts
from ..measurements.items import Chunk, Items, shuffle_by_hash
from ..profile.pins import get_loaded_model, resolve_dataset_version, resolve_model_spec
from ..profile.schema import Profile, Run
from ..utils.hashing import compute_digest
from . import lenses
lazy from ..engine.model import Model
lazy from ..methods.lens import Curves, compute_lens_curves
lazy from ..methods.sampler import Arm, decode_arms

QUOTED_FACTS = 200
READINGS = ("suc", "fail", "hal", "first", "content")


def build_fact_items(profile: Profile, chunk: int, n: int | None) -> Items:
    source = profile.known_facts.facts
    version, expected_count = resolve_dataset_version(source), get_record_count(source)
    return Items(version, lambda: shuffle_by_hash(load_facts(source), profile.seed), chunk, n, expected_count)


def _use_direct_templates(items: Items) -> Items:
    def load() -> list[Fact]:
        build_templates = direct_templates.build_direct_templates
        return [replace(fact, templates=build_templates(fact.relation)) for fact in items.ordered]

    return replace(items, version=f"{items.version} direct {direct_templates.VERSION}", load=load)


def build_prompt_rows(chunk: Chunk) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "item": item,
            "id": compute_digest(fact.id, template, template_index),
            "template": template_index,
            "prompt": fact.prompts[template_index],
        }
        for item, fact in chunk.indexed_items
        for template_index, template in enumerate(fact.templates)
    )


def _decode_with_offsets(model: Model, previous_token: int, tokens: list[int]) -> tuple[str, list[int]]:
    """Return the text and each token's end offset. `previous_token` preserves a leading space."""
    start = len(model.decode([previous_token]).rstrip("\ufffd"))
    texts = [model.decode([previous_token, *tokens[: count + 1]])[start:] for count in range(len(tokens))]
    return texts[-1], [len(text.rstrip("\ufffd")) for text in texts]


def completions(profile: Profile, run: Run, direct: bool = False) -> Measurement:
    """Measure the greedy completion of each prompt of each fact.

    Args:
        profile: The profile.
        run: The model and the number of items.
        direct: Whether to use the templates that force a direct answer, which ends with its line.
            Default: False.

    Returns:
        A row per prompt, with `relation`, `text`, `token_ids` and each token's end offset in `token_ends`.
        A prompt that is too long for the model has the reason in `skipped`.
    """
    model_spec, study = resolve_model_spec(profile, run.model), profile.known_facts
    greedy = Sampling(samples=0, max_new_tokens=study.max_new_tokens, stop=("\n",) if direct else ())

    def compute(chunk: Chunk) -> pd.DataFrame:
        model, table = get_loaded_model(model_spec), build_prompt_rows(chunk)
        table["relation"] = [chunk[item].relation for item in table["item"]]
        prompts = [model.encode(prompt) for prompt in table.pop("prompt")]
        valid_indices, skip_reasons = partition_prompts(model, prompts, greedy.max_new_tokens)
        table["skipped"] = pd.array(skip_reasons, dtype="str")
        rows = {}
        for decoded in decode_arms(model, [prompts[index] for index in valid_indices], [Arm(greedy)]):
            index, tokens = valid_indices[decoded.index], decoded.completions[0][0].tokens
            text, ends = _decode_with_offsets(model, prompts[index][-1], tokens)
            rows[index] = text, np.array(tokens, np.int32), np.array(ends, np.int16)
        table = table.join(pd.DataFrame(list(rows.values()), list(rows), ["text", "token_ids", "token_ends"]))
        table.attrs["prompts"] = compute_digest(prompts)
        return table

    settings = {"model": model_spec, "max_new_tokens": study.max_new_tokens}
    items = build_fact_items(profile, study.chunk, run.n)
    if direct:
        return Measurement(profile, "direct-completions", 1, settings, compute, _use_direct_templates(items))
    return Measurement(profile, "completions", 1, settings, compute, items)


def measure_grades(profile: Profile, run: Run, direct: bool = False) -> Measurement:
    """A row per prompt that ran: `recall`, the `verdict`, and whether the fact is `known`.

    A fact is known if it has a correct and a wrong prompt. `answer_step` and `content_step` are the
    generated tokens at which the answer and the first content word start.
    """
    completed = completions(profile, run, direct)

    def compute(chunk: Chunk) -> pd.DataFrame:
        rows = []
        for row in chunk.read_input_rows(completed).dropna(subset="text").itertuples():
            target = chunk[row.item].target
            verdict, start = recall.find_answer(row.text, target)
            starts = start, recall.find_first_content_word(row.text)
            steps = [recall.find_token_index(character, row.token_ends) for character in starts]
            rows.append((row.item, row.id, recall.compute_recall(row.text, target), verdict, *steps))
        table = pd.DataFrame(rows, columns=["item", "id", "recall", "verdict", "answer_step", "content_step"])
        is_known = table.groupby("item")["verdict"].transform(
            lambda verdicts: {"correct", "wrong"} <= set(verdicts)
        )
        table["known"] = is_known.astype(bool)
        return table.astype({"recall": "float32", "answer_step": "float32", "content_step": "float32"})

    rules = recall.find_answer, recall.find_first_content_word
    return Measurement(profile, "fact-grades", 1, {}, compute, completed.items, [completed], rules=rules)


def errors(profile: Profile, run: Run) -> Measurement:
    """Measure the type of each error, and the popularity of each subject.

    Args:
        profile: The profile.
        run: The model and the number of items.

    Returns:
        A row per completed prompt: the `category` of a wrong completion, and `log_views`, the subject's
        log10 of yearly page views, rounded down to a tenth, or NaN if unknown.
    """
    graded = measure_grades(profile, run)

    def compute(chunk: Chunk) -> pd.DataFrame:
        answers = defaultdict(set)
        for fact in graded.items.ordered:
            answers[fact.relation].add(fact.target.lower())
        rows = []
        for row in _read_graded_prompts(chunk, graded).itertuples():
            fact = chunk[row.item]
            category = recall.classify_error(fact.prompts[row.template], row.text, answers[fact.relation])
            views = (
                np.nan if fact.popularity is None else np.floor(10 * np.log10(max(1, fact.popularity))) / 10
            )
            rows.append((row.item, row.id, category if row.verdict == "wrong" else None, views))
        return pd.DataFrame(rows, columns=["item", "id", "category", "log_views"]).astype({"category": "str"})

    return Measurement(
        profile, "errors", 1, {}, compute, graded.items, [graded], rules=[recall.classify_error]
    )


def _read_graded_prompts(chunk: Chunk, graded: Measurement) -> pd.DataFrame:
    return chunk.read_input_rows(graded).merge(
        chunk.read_input_rows(graded.inputs[0]), on=["item", "id"], validate="1:1"
    )


def select_known_prompts(chunk: Chunk, graded: Measurement) -> pd.DataFrame:
    """The correct and the wrong prompts of a chunk's known facts, with their completions."""
    table = _read_graded_prompts(chunk, graded)
    return table[table["known"] & table["verdict"].isin(["correct", "wrong"])]


def list_tracked_tokens(model: Model, fact: Fact, row: Any) -> Iterator[tuple[str, list[int], int]]:
    """Each of `READINGS` that applies to a prompt: its name, the input tokens, and the token tracked."""
    text, generated_ids = fact.prompts[row.template], row.token_ids.tolist()
    prompt = model.encode(text)
    steps = {"suc": row.answer_step, "first": 0, "content": row.content_step}
    if row.verdict == "wrong":
        steps["hal"] = 0
        yield "fail", *model.resolve_target(text, fact.target)
    for reading, step in steps.items():
        if not pd.isna(step):
            yield reading, prompt + generated_ids[: int(step)], generated_ids[int(step)]


def build_tracked_rows(model: Model, chunk: Chunk, graded: Measurement) -> pd.DataFrame:
    """A row per prompt of a known fact, `input` and `token_id`, flagged with the `READINGS` it serves."""
    rows: dict[tuple[str, tuple[int, ...], int], dict[str, Any]] = {}
    for row in select_known_prompts(chunk, graded).itertuples():
        for reading, tokens, target in list_tracked_tokens(model, chunk[row.item], row):
            default_row = {"item": row.item, "id": row.id, "token": model.decode_token(target)}
            default_row |= {"input": tokens, "token_id": target} | dict.fromkeys(READINGS, False)
            rows.setdefault((row.id, tuple(tokens), target), default_row)[reading] = True
    return pd.DataFrame(rows.values(), columns=["item", "id", "token", *READINGS, "input", "token_id"])


def build_curve_columns(logit: Curves, tuned: Curves) -> dict[str, list[np.ndarray]]:
    return {
        "logit": list(logit.log_probability.astype(np.float16)),
        "rank": list(logit.rank.clip(max=2**16 - 1).astype(np.uint16)),
        "tuned": list(tuned.log_probability.astype(np.float16)),
    }


def measure_curves(profile: Profile, run: Run, direct: bool = False) -> Measurement:
    """The curves of `build_tracked_rows`.

    `logit` (2L + 1 points) and `tuned` (L + 1) are log-probabilities, and `rank` goes with `logit`.
    """
    model_spec, graded = resolve_model_spec(profile, run.model), measure_grades(profile, run, direct)

    def compute(chunk: Chunk) -> pd.DataFrame:
        lens, model = lenses.load_or_train_lens(profile, run.model), get_loaded_model(model_spec)
        rows = build_tracked_rows(model, chunk, graded)
        inputs, targets = rows.pop("input").tolist(), rows.pop("token_id").tolist()
        return rows.assign(
            **build_curve_columns(*compute_lens_curves(model, inputs, targets, ["half steps", lens]))
        )

    settings = {"lens": lenses.describe_lens_settings(profile, run.model)}
    return Measurement(profile, "curves", 1, settings, compute, graded.items, [graded])


def list_curve_measurements(profile: Profile, run: Run, direct: bool = False) -> list[Measurement]:
    """List the completions, grades and curves of `run`, in dependency order."""
    return [measure(profile, run, direct) for measure in (completions, measure_grades, measure_curves)]


def quoted(profile: Profile) -> Measurement:
    """Measure the facts that the book can quote: the first 200.

    Args:
        profile: The profile.

    Returns:
        A row per `prompt`, with its `target`.
    """

    def compute(chunk: Chunk) -> pd.DataFrame:
        table = build_prompt_rows(chunk).drop(columns="template")
        return table.assign(target=[chunk[item].target for item in table["item"]])

    return Measurement(
        profile, "quoted-facts", 1, {}, compute, build_fact_items(profile, QUOTED_FACTS, QUOTED_FACTS)
    )


def read_prompts(profile: Profile, run: Run, direct: bool = False) -> pd.DataFrame:
    """Read the completions with their grades.

    Args:
        profile: The profile.
        run: The model and the number of items.
        direct: Whether to use the templates that force a direct answer. Default: False.

    Returns:
        A row per completed prompt, with the columns of `completions` and of `measure_grades`.
    """
    table = completions(profile, run, direct).read()
    return table.merge(measure_grades(profile, run, direct).read(), on=["item", "id"], validate="1:1")


def read_curves(profile: Profile, run: Run, direct: bool = False) -> pd.DataFrame:
    """Read the lens curves of the known facts.

    Args:
        profile: The profile.
        run: The model and the number of items.
        direct: Whether to use the templates that force a direct answer. Default: False.

    Returns:
        The rows of `measure_curves`, with each prompt's `relation`, `text` and `verdict`.

    Raises:
        LensError: If the model has no fact with both a correct and a wrong prompt.
    """
    prompts = read_prompts(profile, run, direct)[["item", "id", "relation", "text", "verdict"]]
    table = measure_curves(profile, run, direct).read()
    if table.empty:
        raise LensError(f"{run.model} has no fact with both a correct and a wrong prompt. Try more facts.")
    return table.merge(prompts, on=["item", "id"], validate="m:1")


def split_by_word_class(curves: pd.DataFrame) -> dict[tuple[str, str], pd.Series]:
    """Split the tracked tokens of correct and of wrong completions into content and function words.

    Args:
        curves: A table from `read_curves`.

    Returns:
        A row mask for each pair of "suc" or "hal" and "content" or "function". The function words of
        "suc" are the first tokens of correct completions.
    """
    is_content = curves["token"].map(recall.find_first_content_word).notna()
    return {
        ("suc", "content"): curves["suc"] & is_content,
        ("hal", "content"): curves["hal"] & is_content,
        ("suc", "function"): curves["first"] & (curves["verdict"] == "correct") & ~is_content,
        ("hal", "function"): curves["hal"] & ~is_content,
    }


def probabilities(curves_table: pd.DataFrame, lens: str, half_steps: bool = False) -> np.ndarray:
    """Stack one lens's probabilities.

    Args:
        curves_table: A table from `read_curves`.
        lens: "logit" or "tuned".
        half_steps: Whether the logit lens includes the points between attention and MLP. Default: False.

    Returns:
        An array [row, L + 1], or [row, 2L + 1] for the logit lens with `half_steps`.
    """
    return np.asarray(np.exp(log_probabilities(curves_table, lens, half_steps)))


def log_probabilities(curves_table: pd.DataFrame, lens: str, half_steps: bool = False) -> np.ndarray:
    """Stack one lens's log-probabilities.

    Args:
        curves_table: A table from `read_curves`.
        lens: "logit" or "tuned".
        half_steps: Whether the logit lens includes the points between attention and MLP. Default: False.

    Returns:
        An array with the shape of `probabilities`.
    """
    points: np.ndarray = np.stack(curves_table[lens].to_list()).astype(np.float64)
    return points[:, ::2] if lens == "logit" and not half_steps else points
