"""Sampling from a random-weight Llama, which needs no download: 7B on a GPU, and the host's time per node."""

import math
import statistics
from bisect import bisect
from contextlib import ExitStack
from copy import deepcopy
from functools import partial

import numpy as np
import tokenizers
import torch
import transformers
from generate_peer import GeneratePeer
from sampling import CACHED_PROMPT_PEER, count_nodes, generate_and_score
from timing import ROUND_COUNT, Peer, compare_with_peers, measure_seconds, record_calls, save_results

import hallucination_lens as hl
from hallucination_lens.engine import sequence
from hallucination_lens.engine.device import ACCELERATOR_SETTINGS, select_attention_backends
from hallucination_lens.engine.loading import wrap_network

# Means over the shipped NQ generations of SmolLM2-1.7B-Instruct, and the lengths of its prompts.
NQ_ANSWER_LENGTH, NQ_DISTINCT_SAMPLES = 4.8, 4.8
NQ_PREFIX_LENGTH, NQ_QUESTION_LENGTH = 37, 13.7
LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
LLAMA_TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def build_tokenizer(vocabulary_size):
    """Token i is the word "wi". A share of the odd ones end in a line break, which stops an answer."""
    is_stop = np.random.default_rng(0).random(vocabulary_size) < 2 / (NQ_ANSWER_LENGTH + 1)
    words = [f"w{token}" + "\n" * bool(token % 2 and is_stop[token]) for token in range(vocabulary_size)]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w2"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="w0", split_special_tokens=True
    )


def build_prompts(vocabulary_size, count, seed):
    random = np.random.default_rng(seed)
    prefix = list(range(1, NQ_PREFIX_LENGTH + 1))
    questions = (
        random.integers(1, vocabulary_size // 2, random.poisson(NQ_QUESTION_LENGTH - 1) + 1)
        for _ in range(count)
    )
    return [" ".join(f"w{2 * token}" for token in [*prefix, *question]) for question in questions]


def build_network(sizes, vocabulary_size, device, dtype):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, vocab_size=vocabulary_size, eos_token_id=0, pad_token_id=0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def describe_samples(generations):
    return {
        "Tokens an answer": statistics.fmean(len(s.token_ids) for g in generations for s in g.samples),
        "Distinct samples": statistics.fmean(len({s.token_ids for s in g.samples}) for g in generations),
    }


def build_calibrated_model(network):
    """Wrap a copy of `network`. Scale both output layers until as many samples are distinct as on NQ."""
    vocabulary_size, wrapped = network.config.vocab_size, deepcopy(network)
    wrapped.set_attn_implementation("eager")
    weight, initial_weight = wrapped.lm_head.weight, network.lm_head.weight.data
    model = wrap_network(wrapped, build_tokenizer(vocabulary_size), "random Llama", "none")
    prompts, low, high = build_prompts(vocabulary_size, 128, seed=0), 0.1, 1000
    for _ in range(9):
        scale = math.sqrt(low * high)
        weight.copy_(initial_weight * scale)
        is_diverse = describe_samples(hl.generate(model, prompts))["Distinct samples"] > NQ_DISTINCT_SAMPLES
        low, high = (scale, high) if is_diverse else (low, scale)
    initial_weight.copy_(weight)
    return model


def measure_kernel_seconds(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        measure_seconds(function)
    events = profiler.profiler.kineto_results.events()
    return sum(event.duration_ns() for event in events if event.device_type().name == "CUDA") / 1e9


def benchmark_gpu():
    if not torch.cuda.is_available():
        print("gpu: skipped, because there is no CUDA device.")
        return
    network = build_network(LLAMA_7B, 32_000, "cuda", torch.bfloat16)
    model = build_calibrated_model(network)
    generate = GeneratePeer(model, network)

    def run_peer(prompts, batch, share_prompt):
        with select_attention_backends(model.device):  # cuDNN's plan for each new shape slows it too
            generate.run(prompts, batch, share_prompt=share_prompt)
        torch.cuda.empty_cache()

    rows, load_rows = [], []
    for count in (100, 3610):
        work, prompts = f"{count:,} questions a call", build_prompts(32_000, count * ROUND_COUNT, seed=count)
        batches = tuple(batch for batch in (25, 50, 100) if batch <= count)
        peers = [
            Peer(name, partial(run_peer, share_prompt=share_prompt), batches, sample_size=min(count, 200))
            for name, share_prompt in {"generate": False, CACHED_PROMPT_PEER: True}.items()
        ]
        rows += compare_with_peers(work, partial(generate_and_score, model), peers, prompts)
        call = partial(hl.generate, model, prompts[:count])
        node_count, _, elapsed = count_nodes(model, call)
        load_rows.append(
            {"Work": work}
            | {name: f"{value:.1f}" for name, value in describe_samples(call()).items()}
            | {
                "Nodes a question": round(node_count / count),
                "µs a node": round(1e6 * elapsed / node_count),
                "Device busy": f"{measure_kernel_seconds(call) / elapsed:.0%}",
            }
        )
    save_results("gpu", rows)
    save_results("gpu_load", load_rows)


def benchmark_host_time():
    """All of `hl.generate` but the functions that run on the device, with a GPU's batch settings."""
    model = build_calibrated_model(build_network(LLAMA_TINY, 2000, "cpu", torch.float32))
    model.settings, base_model, timings = ACCELERATOR_SETTINGS, model.network.base_model, []
    device_functions = [(base_model, "forward"), (model, "readout")]
    device_functions += [
        (sequence, name) for name in ("compute_top_k", "compute_log_normalizers", "sample_columns")
    ]
    for seed in range(1, ROUND_COUNT + 1):
        with ExitStack() as stack:
            device_calls = [stack.enter_context(record_calls(*function)) for function in device_functions]
            fetches = stack.enter_context(record_calls(sequence.SequenceTable, "finish_draws"))
            node_count, _, elapsed = count_nodes(
                model, partial(hl.generate, model, build_prompts(2000, 3610, seed))
            )
        host_seconds = elapsed - sum(end - start for calls in device_calls for start, end in calls)
        # A GPU's queue is empty from the fetch of one pass's tokens until the next pass starts.
        pass_starts = [start for start, _ in device_calls[0]]
        idle_seconds = sum(
            pass_starts[index] - start
            for start, _ in fetches
            if (index := bisect(pass_starts, start)) < len(pass_starts)
        )
        timings.append([1e6 * seconds / node_count for seconds in (host_seconds, idle_seconds)])
    host_time, idle_time = np.median(timings, axis=0)
    row = {
        "Work": "3,610 questions a call",
        "Nodes a question": round(node_count / 3610),
        "Host time a node, µs": f"{host_time:.1f}",
        "Of that, between passes": f"{idle_time:.1f}",
    }
    save_results("host_time", [row])
