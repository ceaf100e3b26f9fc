"""Time token scores beside plain transformers, and the report of a large table."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import PROFILE, Peer, compare_with_peers, load_pinned_model, measure_seconds, save_results

import hallucination_lens as hl
from hallucination_lens import report
from hallucination_lens.methods.token_readings import encode_plain_question

TRAINING_COUNT = 20


def build_plain_scorer(model):
    """Return a function that computes log-probabilities, entropies and states in length-sorted batches."""
    network = transformers.AutoModelForCausalLM.from_pretrained(
        model.name, revision=model.revision, dtype=model.dtype
    ).to(model.device)

    @torch.inference_mode()
    def score_batches(pairs, batch_size):
        sequences = sorted((prompt + model.encode(response) for prompt, response in pairs), key=len)
        prompt_length = min(len(prompt) for prompt, _ in pairs)
        for start in range(0, len(sequences), batch_size):
            batch = [torch.tensor(ids) for ids in sequences[start : start + batch_size]]
            ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True).to(model.device)
            kept_count = ids.shape[1] - prompt_length + 1
            output = network(ids, output_hidden_states=True, use_cache=False, logits_to_keep=kept_count)
            log_probs = output.logits[:, :-1].float().log_softmax(dim=-1)
            log_probs.gather(2, ids[:, prompt_length:, None]).cpu()
            torch.special.entr(log_probs.exp()).sum(dim=-1).cpu()

    return score_batches


def measure_report(labelled, row_count):
    table = labelled.sample(row_count, replace=True, random_state=0).rename(columns={"response": "answer"})
    table["correct"] = table.spans.map(len) == 0
    table["sequence_likelihood"] = np.random.default_rng(0).random(row_count)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "report.html"
        report.write_report(table[:100], path)  # imports and fonts
        seconds = measure_seconds(report.write_report, table, path)
        return {
            "Rows": row_count,
            "Write, s": f"{seconds:.1f}",
            "Page, MB": f"{path.stat().st_size / 1e6:.1f}",
        }


def benchmark_spans(response_count=48, row_count=10_000):
    model, labelled = load_pinned_model(PROFILE.live_model, "float32"), report.model_labels("spans")
    probe = hl.fit_span_probe(model, labelled[:TRAINING_COUNT])
    pairs = [
        (encode_plain_question(model, hl.Question(row.question)), row.response)
        for row in labelled[TRAINING_COUNT : TRAINING_COUNT + response_count].itertuples()
    ]
    rows = compare_with_peers(
        "Token scores of sentences, 135M, float32",
        lambda items: hl.score_tokens(model, *zip(*items, strict=True), probe),
        [Peer("transformers, with no probe", build_plain_scorer(model), (4, 16))],
        pairs,
    )
    save_results("peers", rows)
    save_results("report", [measure_report(labelled, row_count)])
