"""Supplied responses: the speed of teacher-forcing, the memory of `score`, and the AUROC on EVOUNA."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import batched, groupby, islice
from pathlib import Path

import pandas as pd
import torch
import transformers
from timing import MAIN_MODEL, PROFILE, Peer, compare_with_peers, load_pinned_model, save_results

import hallucination_lens as hl
from hallucination_lens.datasets import load_questions, load_text
from hallucination_lens.datasets.sources import SOURCES, read_records
from hallucination_lens.detectors import GREEDY_ONLY
from hallucination_lens.measurements.items import shuffle_by_hash
from hallucination_lens.measurements.questions import encode_question
from hallucination_lens.scoring.answer_styles import apply_answer_style
from hallucination_lens.stats import Bootstrap
from hallucination_lens.studies.inside import read_set

SINGLE_PASS = hl.Sampling(samples=0)
SYSTEM_NAMES = {
    "fid": "FiD",
    "gpt35": "GPT-3.5",
    "chatgpt": "ChatGPT",
    "gpt4": "GPT-4",
    "newbing": "Bing Chat",
}
SYSTEMS_BY_STYLE = {"sentence": tuple(SYSTEM_NAMES), "short": ("fid", "gpt35")}
EVOUNA_QUESTION_COUNT, QUESTIONS_PER_CALL = 60, 5


def load_evouna_groups():
    """Return the five judged answers to each question that has five non-empty ones, in hash order."""
    records = shuffle_by_hash(read_records(SOURCES["evouna"]), PROFILE.seed)
    groups = (list(group) for _, group in groupby(records, lambda question: question.group))
    return [group for group in groups if sum(bool(q.response.strip()) for q in group) == len(SYSTEM_NAMES)]


def encode_prompts(model, questions, style):
    """Return the prompts that `score --answer-style` uses."""
    profile = apply_answer_style(PROFILE, style, model.name)
    return [encode_question(profile, model, "NQ", question) for question in questions]


def score_evouna(groups):
    """Return the main model's single-pass scores of each answer in `groups`, by style."""
    model, tables = load_pinned_model(MAIN_MODEL, "float32"), []
    for batch in batched(groups, QUESTIONS_PER_CALL, strict=False):
        for style, systems in SYSTEMS_BY_STYLE.items():
            questions = [q for group in batch for q in group if q.extra["system"] in systems]
            prompts, responses = encode_prompts(model, questions, style), [q.response for q in questions]
            scores = hl.score(hl.generate(model, prompts, SINGLE_PASS, responses=responses), GREEDY_ONLY)
            tables.append(
                scores.join(pd.DataFrame({"style": style, "group": q.group, **q.extra} for q in questions))
            )
    return pd.concat(tables, ignore_index=True)


def read_own_answers(groups):
    """Return the shipped scores of the main model's answers to the same questions, graded by `match`."""
    question_by_id = {question.id: question for question in load_questions("nq")}
    table = read_set(PROFILE, PROFILE.inside.runs[0], "NQ")
    table = table[table["id"].isin({group[0].id for group in groups})]
    labels = [hl.is_correct(row.answer, question_by_id[row.id].answers) for row in table.itertuples()]
    return table.assign(label=labels, system="own", style="short")


def build_auroc_row(name, answers):
    """Return each score's AUROC within a system, averaged over the systems of `answers`."""
    bootstrap, is_wrong = Bootstrap(answers["group"]), ~answers["label"].astype(bool)
    row = {"Answers by": name, "Style": answers["style"].iloc[0], "n": len(answers), "Wrong": is_wrong.sum()}
    return row | {
        score.replace("_", " "): f"{bootstrap.mean_auroc(answers['system'], answers[score], is_wrong):.0f}"
        for score in GREEDY_ONLY
    }


def benchmark_evouna(question_count=EVOUNA_QUESTION_COUNT):
    groups = load_evouna_groups()
    table = score_evouna(groups[:question_count])
    answers_by_name = [
        ("the scoring model", read_own_answers(groups[:question_count])),
        ("the scoring model, all questions", read_own_answers(groups)),
        *(
            (SYSTEM_NAMES[system], rows)
            for (system, _), rows in table.groupby(["system", "style"], sort=False)
        ),
        ("mean of the five", table[table["style"] == "sentence"]),
    ]
    save_results("evouna", [build_auroc_row(*pair) for pair in answers_by_name], record_hardware=False)


@torch.inference_mode()
def teacher_force_in_batches(network, pairs, batch_size):
    """Return each response's log-probabilities and energies, from right-padded batches sorted by length."""
    results = []
    for batch in batched(sorted(pairs, key=lambda pair: sum(map(len, pair))), batch_size, strict=False):
        rows = [torch.tensor(prompt + response[:-1]) for prompt, response in batch]
        # Attention is causal, so padding on the right needs no mask.
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(network.device)
        states = network.base_model(tokens, use_cache=False).last_hidden_state
        needed = [states[row, len(prompt) - 1 : len(rows[row])] for row, (prompt, _) in enumerate(batch)]
        logits = network.get_output_embeddings()(torch.cat(needed)).float()
        targets = torch.tensor([token for _, response in batch for token in response], device=logits.device)
        normalizers = logits.logsumexp(dim=-1)
        results.append((logits[range(len(targets)), targets] - normalizers, -normalizers))
    return results


def benchmark_teacher_forcing(unshared_count=24, passage_count=3):
    model = load_pinned_model(PROFILE.live_model, "float32")
    network = transformers.AutoModelForCausalLM.from_pretrained(
        model.name, revision=model.revision, dtype=model.dtype
    ).to(model.device)

    def run_ours(pairs):
        prompts, responses = zip(*pairs, strict=True)
        hl.generate(model, prompts, SINGLE_PASS, responses=responses)

    # Each item is a (prompt, response) pair. Paragraphs of WikiText share no prefix.
    paragraphs = (tokens for tokens in map(model.encode, load_text("wikitext2-test")) if len(tokens) > 40)
    unshared = [(tokens[2:22], tokens[22:80]) for tokens in islice(paragraphs, unshared_count)]
    shared, questions = [], shuffle_by_hash(load_questions("squad"), PROFILE.seed)
    groups = (list(group)[:5] for _, group in groupby(questions, lambda question: question.group))
    for group in islice((group for group in groups if len(group) == 5), passage_count):
        prompts = encode_prompts(model, group, "sentence")
        responses = [f"According to the passage, the answer is {q.answers[0]}." for q in group]
        shared += zip(prompts, model.encode_responses(prompts, responses), strict=True)
    workloads = {"Nothing shared": (unshared, (1, 4, 8)), "Five responses per passage": (shared, (1, 2, 5))}
    for workload, (items, batch_sizes) in workloads.items():
        run_peer = partial(teacher_force_in_batches, network)
        peers = [Peer("transformers, sorted by length", run_peer, batch_sizes)]
        save_results("teacher_forcing", compare_with_peers(workload, run_ours, peers, items))


def benchmark_score_memory(row_counts=(1000, 10_000)):
    """Measure the peak memory of `score`, with a tiny model so that the rows' share is visible."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny_models import save_tiny_model

    with tempfile.TemporaryDirectory() as directory:
        model_directory, row = save_tiny_model("llama", Path(directory, "model")), {}
        for row_count in row_counts:
            rows = (
                {"question": f"{index}?", "response": "Yes", "label": index % 2} for index in range(row_count)
            )
            pd.DataFrame(rows).to_csv(Path(directory, "responses.csv"), index=False)
            command = [sys.executable, "-m", "hallucination_lens", "score", "responses.csv", "--force"]
            command += ["--model", model_directory, "--grader", "labels", "--max-new-tokens", "3"]
            environment = os.environ | {"HALLUCINATION_LENS_CACHE": str(Path(directory, str(row_count)))}
            with subprocess.Popen(
                command, cwd=directory, env=environment, stdout=subprocess.DEVNULL
            ) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
            peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            row[f"Peak at {row_count:,} rows, GB"] = f"{peak_bytes / 1e9:.2f}"
    save_results("score_memory", [{"Work": "Responses with ten samples each, a tiny model"} | row])
