"""Small profiles, measurements and rules that several test packages share."""

import importlib.util
import sys
from dataclasses import replace

import pandas as pd

import hallucination_lens as hl
from hallucination_lens.measurements.base import Measurement
from hallucination_lens.measurements.items import Items

SMALL_PROFILE = """
extends = "starter"
sets.Mine.source = 'DIRECTORY/questions.csv'
known_facts = { facts = 'DIRECTORY/facts.csv', chunk = 2, max_new_tokens = 4, runs = [{ model = 'MODEL' }] }
ablation = { chunk = 1, runs = [{ model = 'MODEL', n = 1 }] }
truthful = { set = "Mine", shots = [1], max_new_tokens = 3, runs = [{ model = 'MODEL', n = 2 }] }
semantic = { set = "Mine", n = 2, cost_n = 1 }
better.questions_n = 500
[tuned_lens]
text = 'DIRECTORY/text.txt'
held_out_text = 'DIRECTORY/text.txt'
tokens = 40
held_out_tokens = 8
steps = 1
[inside]
sets = ["Mine"]
chunk = 2
runs = [{ model = 'MODEL' }]
sampling = { samples = 4, max_new_tokens = 3 }
[clipping]
sets = ["Mine"]
bank = 60
percentile = 5
update_every = 1
block_n = 2
runs = [{ model = 'MODEL', n = 2 }]
[sweeps]
samples_set = "Mine"
settings_set = "Mine"
samples = [2, 6]
temperatures = [2]
top_ks = [2]
runs = [{ model = 'MODEL', n = 2 }]
"""
FACTS = """subject,relation,target,templates,popularity
France,capital,Paris,The capital of {subject} is|In {subject} we saw,250000
Italy,capital,Rome,The capital of {subject} is|In {subject} we saw,
"""
QUESTIONS = """question,answer,passage
What is the capital of France?,Paris,
Who wrote Hamlet?,Shakespeare,
What is the largest moon of Saturn?,Titan,
Who has a goat?,Ida,Ida has a goat.
"""


RULE = """
import re

WORDS = frozenset({"no", "not", "never"})
PATTERN = re.compile("[a-z]+")
UNUSED = 1

def split(text):
    return PATTERN.findall(text)

def rule(text):
    found = set(split(text))
    return len(found & WORDS) > 0
"""


def import_rule(directory, monkeypatch, source):
    """Import `source` as a new module, and return its function `rule`."""
    path = directory / f"rule_{len(list(directory.glob('rule_*')))}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module.rule


def build_small_profile(directory, model, questions=QUESTIONS):
    (directory / "facts.csv").write_text(FACTS)
    (directory / "questions.csv").write_text(questions)
    (directory / "text.txt").write_text(
        "Rivers carry water from the hills down to the sea, and back it comes as rain.\n" * 3
    )
    (directory / "small.toml").write_text(
        SMALL_PROFILE.replace("DIRECTORY", str(directory)).replace("MODEL", str(model))
    )
    return hl.load_profile(directory / "small.toml")


def build_squares_table(computed, n=None, profile="starter", load=lambda: range(10), **changes):
    def compute(chunk):
        computed.append(chunk.start)
        return pd.DataFrame({"item": item, "square": value**2} for item, value in chunk.indexed_items)

    measurement = Measurement(
        hl.load_profile(profile), "squares", 1, {"a": 1}, compute, Items("ten", load, 4, n)
    )
    return replace(measurement, **changes)
