"""Time this library and its peers on the same workload, and save the results that the book shows."""

import statistics
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch

import hallucination_lens as hl
from hallucination_lens.engine.device import select_dtype
from hallucination_lens.measurements.questions import build_question_items, encode_question
from hallucination_lens.utils.provenance import describe_hardware

RESULTS_DIRECTORY = Path(__file__).with_name("results")
SMALL_MODEL, MAIN_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ROUND_COUNT = 3
PROFILE = hl.load_profile("book")
DTYPE = select_dtype(torch.bfloat16, "auto")  # float32 on a CPU where bfloat16 would cripple the peers


@dataclass(frozen=True)
class Peer:
    """`run(items, batch_size)` runs the workload, on `sample_size` evenly spaced items per round if set."""

    name: str
    run: Callable
    batch_sizes: tuple[int, ...] = (1,)
    sample_size: int | None = None


@lru_cache(maxsize=1)
def load_pinned_model(name=SMALL_MODEL, dtype=DTYPE):
    return hl.load_model(name, dtype, revision=PROFILE.pins[name].revision)


def build_set_prompts(model, set_name, count):
    """Return the last `count` prompts of the book's random order, which no development run has used."""
    questions = build_question_items(PROFILE, set_name, None).ordered[-count:]
    return [
        model.tokenizer.decode(encode_question(PROFILE, model, set_name, question)) for question in questions
    ]


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start_time


@contextmanager
def record_calls(owner, name):
    """Yield a list that receives the start and end time of each call of `owner.name`."""
    function, calls = getattr(owner, name), []

    def call(*args, **kwargs):
        start_time = time.perf_counter()
        result = function(*args, **kwargs)
        calls.append((start_time, time.perf_counter()))
        return result

    with patch.object(owner, name, call):
        yield calls


def select_evenly_spaced(items, count):
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)] if count else items


def find_fastest_batch_size(peer, items):
    if len(peer.batch_sizes) == 1:
        return peer.batch_sizes[0]
    trial_items = select_evenly_spaced(items, max(peer.batch_sizes))
    times = {}
    for batch_size in peer.batch_sizes:
        with suppress(torch.OutOfMemoryError):
            times[batch_size] = measure_seconds(peer.run, trial_items, batch_size) / len(trial_items)
    print(f"  {peer.name}: seconds an item by batch size: {times}", flush=True)
    return min(times, key=times.get)


def build_comparison_row(workload, peer_name, item_count, our_seconds, peer_seconds):
    ratios = [peer_time / our_time for peer_time, our_time in zip(peer_seconds, our_seconds, strict=True)]
    return {
        "Work": workload,
        "Peer": peer_name,
        "Items": item_count,
        "Peer, s": f"{statistics.median(peer_seconds):.3g}",
        "Ours, s": f"{statistics.median(our_seconds):.3g}",
        "Ratio": f"{statistics.median(ratios):.1f} ({min(ratios):.1f}–{max(ratios):.1f})",
    }


def compare_with_peers(workload, run_ours, peers, items):
    """Return a result row per peer. Each round times `run_ours`, then each peer, on new items."""
    round_size = len(items) // ROUND_COUNT
    run_ours(items[:1])
    batch_size_by_peer = {}
    for peer in peers:
        peer.run(items[:1], 1)
        batch_size_by_peer[peer] = find_fastest_batch_size(peer, items)
    our_seconds, peer_seconds = [], {peer: [] for peer in peers}
    for start in range(0, round_size * ROUND_COUNT, round_size):
        round_items = items[start : start + round_size]
        our_seconds.append(measure_seconds(run_ours, round_items) / round_size)
        for peer, batch_size in batch_size_by_peer.items():
            peer_items = select_evenly_spaced(round_items, peer.sample_size)
            peer_seconds[peer].append(
                measure_seconds(partial(peer.run, peer_items, batch_size)) / len(peer_items)
            )
    return [
        build_comparison_row(
            workload,
            f"{peer.name}, batch {batch_size}" if peer.batch_sizes != (1,) else peer.name,
            f"{round_size} ({peer.sample_size})" if peer.sample_size else str(round_size),
            our_seconds,
            peer_seconds[peer],
        )
        for peer, batch_size in batch_size_by_peer.items()
    ]


def save_results(table_name, rows, record_hardware=True):
    """Write `rows` to `results/TABLE_NAME.csv`, replacing those with the same first column and device."""
    new_rows, path = pd.DataFrame(rows), RESULTS_DIRECTORY / f"{table_name}.csv"
    if record_hardware:
        device = describe_hardware().partition(", threads")[0].replace("avx2, ", "")
        new_rows["Set-up"] = f"{device}; torch {torch.__version__.partition('+')[0]}"
    print(new_rows.to_string(index=False), flush=True)
    old_rows = pd.read_csv(path, dtype=str, keep_default_na=False) if path.is_file() else new_rows[:0]

    def build_keys(table):
        return table.iloc[:, 0] + (table["Set-up"].str.split(";").str[0] if record_hardware else "")

    if len(old_rows):
        old_rows = old_rows[~build_keys(old_rows).isin(build_keys(new_rows))]
    merged_rows = pd.concat([old_rows, new_rows], ignore_index=True)[new_rows.columns]
    order = pd.factorize(merged_rows.iloc[:, 0])[0].argsort(kind="stable")
    merged_rows.iloc[order].to_csv(path, index=False)
