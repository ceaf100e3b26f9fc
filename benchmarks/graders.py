"""Measure each grader's agreement with EVOUNA's human labels, and its CPU time."""

import subprocess
import sys

import pandas as pd
from timing import save_results

import hallucination_lens as hl
from hallucination_lens.datasets.sources import SOURCES, read_records
from hallucination_lens.stats import Bootstrap, Estimate
from hallucination_lens.studies.better import is_development

GRADER_NAMES = ("match", "contains", "rouge_l", "exact")  # `choice` and `labels` do not apply to free text
TIMED_ANSWER_COUNT = 10_000

# A new process has no cached tokens, and pays for the grader's imports.
_TIMING_SCRIPT = """
import json, sys, time
pairs = json.load(sys.stdin)
start = time.process_time()
import hallucination_lens as hl
for answer, references in pairs:
    hl.is_correct(answer, references, sys.argv[1])
print(time.process_time() - start)
"""


def measure_cpu_seconds(grader, table):
    pairs = table[["answer", "references"]].to_json(orient="values")
    return float(
        subprocess.check_output([sys.executable, "-c", _TIMING_SCRIPT, grader], input=pairs.encode())
    )


def estimate_kappa(table, verdicts):
    """Return Cohen's κ between `verdicts` and `table.label`, resampling questions."""
    bootstrap = Bootstrap(table.group)
    agreement, grader_rate, label_rate = (
        bootstrap.mean(values).draws for values in (verdicts == table.label, verdicts, table.label)
    )
    chance = grader_rate * label_rate + (1 - grader_rate) * (1 - label_rate)
    return Estimate((agreement - chance) / (1 - chance))


def benchmark_graders():
    table = pd.DataFrame(
        {
            "group": question.group,
            "answer": question.response,
            "references": question.answers,
            **question.extra,
        }
        for question in read_records(SOURCES["evouna"])
    )
    held_out = table[~is_development(table.group)]
    is_short = held_out.system == "fid"
    subsets = {"all": held_out, "short": held_out[is_short], "long": held_out[~is_short]}
    rows = []
    for grader in GRADER_NAMES:
        verdicts = held_out.apply(
            lambda row, name=grader: hl.is_correct(row.answer, row.references, name), axis=1
        )
        row = {"Grader": grader}
        for name, subset in subsets.items():
            row[f"κ, {name} (n = {len(subset):,})"] = f"{estimate_kappa(subset, verdicts[subset.index]):.2f}"
        cpu_seconds = measure_cpu_seconds(grader, table[:TIMED_ANSWER_COUNT])
        rows.append(row | {f"CPU seconds for {TIMED_ANSWER_COUNT:,} answers": f"{cpu_seconds:.1f}"})
    save_results("graders", rows, record_hardware=False)
