"""A network in memory, and the inputs that a detector declares, against plain transformers."""

import torch
import transformers
from timing import PROFILE, ROUND_COUNT, Peer, compare_with_peers, measure_seconds, save_results

import hallucination_lens as hl
from hallucination_lens import detectors
from hallucination_lens.datasets import load_questions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 15


def benchmark_user_objects(item_count=16, name=MODEL, layer=LAYER):
    revision = PROFILE.pins[name].revision if name in PROFILE.pins else None
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    network = transformers.AutoModelForCausalLM.from_pretrained(
        name, revision=revision, dtype=torch.float32, attn_implementation="eager"
    )
    model = hl.load_model(network, tokenizer=tokenizer)
    seconds = {
        "Wrap a network in memory": measure_seconds(lambda: hl.load_model(network, tokenizer=tokenizer)),
        "Check it for changes, once a call": measure_seconds(model.get_snapshot),
        "Hash its weights, for a cache key": measure_seconds(model.compute_revision),
    }
    save_results("user_objects", [{"Work": work, "Ours, s": f"{s:.3g}"} for work, s in seconds.items()])

    questions = load_questions("starter-closed-book")[: ROUND_COUNT * item_count]
    prompts = [model.encode(PROFILE.closed_book_prompt.prompt(question)) for question in questions]
    responses = [question.answers[0] for question in questions]
    items = list(
        zip(prompts, hl.generate(model, prompts, hl.Sampling(samples=0), responses=responses), strict=True)
    )

    @hl.detector(layers=layer)
    def state_norm(generation):
        return (generation.hidden_states[layer][-1] ** 2).sum()

    @hl.detector(attention="all", reduce_attention=lambda pattern: pattern.diagonal(0, 1, 2))
    def self_attention(generation):
        return sum(diagonal.mean() for diagonal in generation.attention.values())

    def compare_detector(workload, detector_name, output):
        def run_ours(batch):
            prompts, generations = zip(*batch, strict=True)
            hl.score(generations, [detector_name], model=model, prompts=prompts)

        @torch.inference_mode()
        def run_transformers(batch, batch_size):
            sequences = sorted(([*prompt, *g.answer.token_ids] for prompt, g in batch), key=len)
            for start in range(0, len(sequences), batch_size):
                rows = list(map(torch.tensor, sequences[start : start + batch_size]))
                tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
                network.base_model(tokens, use_cache=False, **{output: True})

        return compare_with_peers(workload, run_ours, [Peer("transformers", run_transformers, (1, 8))], items)

    rows = compare_detector("One layer's hidden states", "state_norm", "output_hidden_states")
    rows += compare_detector("Every attention pattern", "self_attention", "output_attentions")
    save_results("detector_inputs", rows)
    del detectors.DETECTORS["state_norm"], detectors.DETECTORS["self_attention"]
