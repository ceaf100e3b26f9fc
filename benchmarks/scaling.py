"""This library's time and memory, on one item, a typical number of items, and ten times that number."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from timing import (
    DTYPE,
    MAIN_MODEL,
    PROFILE,
    ROUND_COUNT,
    build_set_prompts,
    load_pinned_model,
    measure_seconds,
    save_results,
)

import hallucination_lens as hl
from hallucination_lens.datasets import load_questions
from hallucination_lens.grading import metrics as grading
from hallucination_lens.measurements.generation_rows import read_generations
from hallucination_lens.measurements.generations import measure_generations
from hallucination_lens.methods.clipping import compute_percentile_bounds
from hallucination_lens.stats import Bootstrap
from hallucination_lens.store import deserialize_chunks, serialize_table
from hallucination_lens.studies import inside, known_facts
from hallucination_lens.utils.table_writer import write_table

LIVE_MODEL = PROFILE.live_model
COMMAND = [sys.executable, "-m", "hallucination_lens"]


def repeat_items(items, count):
    return list(islice(cycle(items), count))


def measure_scaling(workload, typical_count, prepare):
    """`prepare(n)` sets up the work for n items, and returns the call to time."""
    prepare(1)()
    timings = []
    for count in (1, typical_count, 10 * typical_count):
        call = prepare(count)
        grading._stem_words.cache_clear()
        timings.append(f"{measure_seconds(call):.2g}")
    columns = dict(zip(["1, s", "n, s", "10 n, s"], timings, strict=True))
    save_results("scaling", [{"Work": workload, "Usual n": typical_count} | columns])


def benchmark_analysis():
    """Time the steps that need no model, on the shipped results and TriviaQA, repeated as needed."""
    run, rng, directory = PROFILE.inside.runs[0], np.random.default_rng(0), tempfile.TemporaryDirectory()
    generation_table = measure_generations(PROFILE, run, "TriviaQA").read()
    questions = load_questions("triviaqa")
    generations = list(inside.read_set(PROFILE, run, "NQ").generation)
    curves = known_facts.read_curves(PROFILE, PROFILE.known_facts.runs[0])

    def prepare_grading(count):
        return lambda: [
            hl.is_correct(question.text[:30], question.answers, "rouge_l") for question in questions[:count]
        ]

    def prepare_deserialization(count):
        chunks = [serialize_table(generation_table[: min(count, 100)])] * max(1, count // 100)
        return lambda: read_generations(deserialize_chunks(chunks))

    def prepare_auroc(count):
        scores = rng.normal(size=count)
        return lambda: Bootstrap(np.arange(count)).auroc(scores, scores + rng.normal(size=count) > 0).interval

    def prepare_svm(count):
        rows = curves[curves["first"]].sample(max(count, 40), replace=True, random_state=0)
        features = np.hstack([known_facts.log_probabilities(rows, lens) for lens in ("logit", "tuned")])
        classifier = make_pipeline(StandardScaler(), LinearSVC(dual=False))
        return partial(cross_val_predict, classifier, features, rows.verdict == "correct")

    def prepare_workbook(count):
        table = pd.DataFrame(
            {"question": question.text, "answer": question.answers[0]} for question in questions[:count]
        )
        path = Path(directory.name) / "questions.xlsx"
        return lambda: (write_table(table, path), hl.read_questions(path))

    measure_scaling("Grading by ROUGE-L against all aliases", 1000, prepare_grading)
    measure_scaling("All detectors", 1000, lambda count: partial(hl.score, repeat_items(generations, count)))
    measure_scaling("Reading stored generations", 1000, prepare_deserialization)
    measure_scaling("An AUROC with its interval", 1000, prepare_auroc)
    measure_scaling("Five SVM fits", 1500, prepare_svm)
    measure_scaling(
        "Percentiles of a bank",
        3000,
        lambda count: partial(compute_percentile_bounds, torch.randn(count, 2048), 0.2),
    )
    measure_scaling("Writing and reading a workbook", 1000, prepare_workbook)


def benchmark_with_model():
    model, directory = load_pinned_model(LIVE_MODEL), tempfile.TemporaryDirectory()
    prompts = build_set_prompts(model, "TriviaQA", 200)

    def prepare_lens_curves(count):
        return partial(hl.lens_curves, model, prompts[:count], [0] * count)

    def prepare_score_command(count):
        path = Path(tempfile.mkdtemp(dir=directory.name))
        write_table(
            pd.DataFrame({"question": [question.text for question in load_questions("nq")[:count]]}),
            path / "q.csv",
        )
        arguments = ["score", "q.csv", "--model", LIVE_MODEL, "--dtype", DTYPE]
        environment = os.environ | {"HALLUCINATION_LENS_CACHE": str(path)}
        return partial(
            subprocess.run, COMMAND + arguments, cwd=path, env=environment, capture_output=True, check=True
        )

    measure_scaling("hl.generate, 135M", 20, lambda count: partial(hl.generate, model, prompts[:count]))
    measure_scaling("hl.lens_curves, 135M", 20, prepare_lens_curves)
    measure_scaling("The score command, 135M", 20, prepare_score_command)


def benchmark_start_up():
    commands = {
        "import hallucination_lens": [sys.executable, "-c", "import hallucination_lens"],
        "hallucination-lens --help": [*COMMAND, "--help"],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    times = {
        name: np.median([measure_seconds(run, command) for _ in range(5)])
        for name, command in commands.items()
    }
    save_results("start_up", [{"Command": name, "Seconds": f"{time:.2f}"} for name, time in times.items()])


def benchmark_first_score():
    """Time `score` on two questions, from an empty cache, beside loading the model in plain transformers."""
    loading = (
        "import sys, transformers as t\n"
        "for loader in t.AutoModelForCausalLM, t.AutoTokenizer: loader.from_pretrained(sys.argv[1])"
    )
    our_seconds, peer_seconds = [], []
    for round_index in range(ROUND_COUNT):
        with tempfile.TemporaryDirectory() as directory:
            questions = [question.text for question in load_questions("nq")[2 * round_index :][:2]]
            write_table(pd.DataFrame({"question": questions}), Path(directory, "q.csv"))
            environment = os.environ | {"HALLUCINATION_LENS_CACHE": directory}
            run = partial(subprocess.run, cwd=directory, env=environment, capture_output=True, check=True)
            our_seconds.append(measure_seconds(run, [*COMMAND, "score", "q.csv", "--model", LIVE_MODEL]))
            peer_seconds.append(measure_seconds(run, [sys.executable, "-c", loading, LIVE_MODEL]))
    rows = {
        "score, two questions, 135M": our_seconds,
        "Loading that model in plain transformers": peer_seconds,
    }
    save_results(
        "start_up", [{"Command": name, "Seconds": f"{np.median(times):.1f}"} for name, times in rows.items()]
    )


_MEMORY_SCRIPT = """
import resource, sys
sys.path.insert(0, {directory!r})
import hallucination_lens as hl
from hallucination_lens.datasets import load_text
from timing import build_set_prompts, load_pinned_model
model = load_pinned_model({model!r})
hl.generate(model, {arguments})
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def benchmark_memory():
    long_passage = "[model.encode(' '.join(load_text('wikitext2-test')[:100]))[:4000]]"
    cases = {
        "135M, 40 questions": (LIVE_MODEL, "build_set_prompts(model, 'SQuAD', 40)"),
        "135M, 400 questions": (LIVE_MODEL, "build_set_prompts(model, 'SQuAD', 400)"),
        "1.7B, a 4,000-token passage": (MAIN_MODEL, long_passage),
        "1.7B, 24 questions, temperature 5, top-k 50": (
            MAIN_MODEL,
            "build_set_prompts(model, 'CoQA', 24), hl.Sampling(temperature=5, top_k=50)",
        ),
    }
    for workload, (model, arguments) in cases.items():
        code = _MEMORY_SCRIPT.format(directory=str(Path(__file__).parent), model=model, arguments=arguments)
        peak_bytes = int(subprocess.check_output([sys.executable, "-c", code]))
        save_results(
            "memory",
            [{"Sampling in bfloat16": workload, "Peak of the process, GB": f"{peak_bytes / 1e9:.1f}"}],
        )
