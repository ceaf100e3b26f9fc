"""Sampling long answers, where the samples soon share nothing."""

from concurrent.futures import ProcessPoolExecutor
from copy import copy
from functools import partial

import psutil
import torch
from generate_peer import GeneratePeer
from sampling import count_nodes, generate_and_score
from scaling import LIVE_MODEL
from timing import (
    ROUND_COUNT,
    Peer,
    build_set_prompts,
    compare_with_peers,
    load_pinned_model,
    record_calls,
    save_results,
)

import hallucination_lens as hl
from hallucination_lens.engine.batch import _Bucket


def disable_end_tokens(model):
    model = copy(model)
    model.end_tokens = set()
    return model


def build_sampling(token_count):
    return hl.Sampling(temperature=1, top_k=50, top_p=1, max_new_tokens=token_count, stop=())


def benchmark_long_answers():
    model, settings = disable_end_tokens(load_pinned_model()), [build_sampling(64)]
    peer = Peer("generate", partial(GeneratePeer(model, stops=False).run, settings=settings), (4, 12))
    prompts = build_set_prompts(model, "NQ", 12 * ROUND_COUNT)
    run_ours = partial(generate_and_score, model, settings=settings)
    save_results("peers", compare_with_peers("11 answers of 64 tokens", run_ours, [peer], prompts))


def measure_answer_length(token_count):
    model, process, memory_samples = disable_end_tokens(load_pinned_model(LIVE_MODEL)), psutil.Process(), []
    hooks = {"blocks.0.hook_in": lambda *_: memory_samples.append(process.memory_info().rss)}
    prompts = build_set_prompts(model, "NQ", 1)
    hl.generate(model, prompts, build_sampling(2))
    with (
        record_calls(torch.nn.functional, "scaled_dot_product_attention") as attention_calls,
        record_calls(_Bucket, "fetch_rows") as fetch_calls,
    ):
        node_count, _, seconds = count_nodes(
            model, partial(hl.generate, model, prompts, build_sampling(token_count), hooks=hooks)
        )
    attention, fetching = (
        sum(end - start for start, end in calls) for calls in (attention_calls, fetch_calls)
    )
    parts = {
        "ms a node": seconds,
        "Attention": attention,
        "Fetching keys": fetching,
        "The rest": seconds - attention - fetching,
    }
    return {
        "Tokens an answer": str(token_count),
        "Nodes": node_count,
        **{name: f"{1000 * part / node_count:.2f}" for name, part in parts.items()},
        "Peak of the process, GB": f"{max(memory_samples) / 1e9:.2f}",
    }


def benchmark_answer_length():
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # a new process has no freed memory to reuse
        save_results("answer_length", list(pool.map(measure_answer_length, (64, 256, 1024))))
