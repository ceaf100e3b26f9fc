"""Every code block of the README and the guide runs as written, offline and on tiny models."""

import json
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pandas as pd
import peft
import pytest
import transformers
import typer
import yaml
from conftest import SMALL_MODEL
from fake_hub import save_fake_hub
from guide_blocks import COMMAND_RUNNERS, ROOT, SBATCH_REJECTION, extract_blocks, run_blocks
from markdown_it import MarkdownIt
from myst_parser.mdit_to_docutils.base import default_slugify

import hallucination_lens as hl
from hallucination_lens.cli import app
from hallucination_lens.datasets.sources import SOURCES
from hallucination_lens.datasets.spans import load_synthetic_responses
from hallucination_lens.detectors import DETECTORS, fitted, semantic, span_probe
from hallucination_lens.detectors.registry import BUILT_IN, GREEDY_ONLY
from hallucination_lens.profile import pins
from hallucination_lens.runner import executors
from hallucination_lens.studies.spans import SHIPPED_PROBE_MODEL

TEXT_BY_PAGE = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("book/*.md"))]
}
BLOCKS_BY_PAGE = {page: blocks for page, text in TEXT_BY_PAGE.items() if (blocks := extract_blocks(text))}
FILE_BLOCKS = [block for blocks in BLOCKS_BY_PAGE.values() for block in blocks if block.file_name]
SPAN_RESPONSES = load_synthetic_responses()[:20]


def format_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


# Files that the guide names but does not show.
USER_FILES = {
    "labelled.csv": "question,response,reference\n"
    + "".join(f"Is {number} even?,yes,{'no' if number % 2 else 'yes'}\n" for number in range(12)),
    "labelled.jsonl": format_json_lines(
        {"question": item.question.text, "response": item.response, "spans": [[1, 4]]}
        for item in SPAN_RESPONSES
    ),
    "own.jsonl": format_json_lines([{"Frage": "Wer?", "hits": [{"body": "Ida."}], "response": "Ida"}]),
}
PUBLIC_FILES = {
    "triviaqa": "Who wrote Emma?\t['Austen']\n",
    "wikitext2-valid": "Rivers carry water from the hills down to the sea .\n",
    "mushroom-validation": format_json_lines(
        [{"model_input": "Who?", "model_output_text": "Ida did.", "soft_labels": [[0, 3]]}]
    ),
}


def clear_model_caches():
    """These are keyed by name and revision, which the tiny models share with the real ones."""
    pins._get_model_slot.cache_clear()
    semantic._load_auxiliary_model.cache_clear()


@pytest.fixture(scope="module")
def hub_directory(tmp_path_factory):
    return save_fake_hub(tmp_path_factory.mktemp("hub"))


@pytest.fixture
def offline_hub(hub_directory, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub_directory))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def load_probes():
        path = hub_directory / "probe.json"
        if not path.exists():
            hl.fit_span_probe(hl.load_model(SHIPPED_PROBE_MODEL), "labelled.jsonl").save(path)
        return [hl.SpanProbe.load(path)]

    monkeypatch.setattr(span_probe, "_load_shipped_probes", load_probes)
    monkeypatch.setattr(fitted, "get_shipped_detector_directory", lambda: hub_directory / "detectors")
    clear_model_caches()
    yield
    clear_model_caches()


@pytest.fixture
def public_data(tmp_path, monkeypatch):
    """A directory of data sets with one record each, in place of the downloads."""
    monkeypatch.setenv("HALLUCINATION_LENS_DATA", str(tmp_path / "data"))
    for name, content in PUBLIC_FILES.items():
        source = replace(SOURCES[name], record_count=1, sha256=None)
        monkeypatch.setitem(SOURCES, name, source)
        path = tmp_path / "data" / source.directory_name / (source.alternate_file_name or source.file_name)
        path.parent.mkdir(parents=True)
        path.write_text(content)


@pytest.fixture
def fake_cluster(tmp_path, monkeypatch):
    """An sbatch that saves its script and rejects it, and a thread in place of the worker processes."""
    sbatch = tmp_path / "sbatch"
    script_path = shlex.quote(str(tmp_path / "submitted.sh"))
    sbatch.write_text(f'#!/bin/sh\ncp "$1" {script_path}\necho {SBATCH_REJECTION} >&2\nexit 1\n')
    sbatch.chmod(0o755)
    (tmp_path / "srun").symlink_to(sbatch)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setattr(executors, "ProcessPoolExecutor", lambda *arguments: ThreadPoolExecutor(1))


@pytest.fixture
def user_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in [*USER_FILES.items(), *((block.file_name, block.source) for block in FILE_BLOCKS)]:
        assert not Path(name).exists(), f"{name} is defined twice"
        Path(name).write_text(content, encoding="utf-8")
    registered_detectors = dict(DETECTORS)
    yield
    DETECTORS.clear()
    DETECTORS.update(registered_detectors)


def check_first_report():
    questions, scores = pd.read_csv("questions.csv"), pd.read_csv("scores.csv")
    assert scores.question.equals(questions.question)
    assert scores[["correct", *BUILT_IN]].notna().all(axis=None)
    report = Path("report.html").read_text("utf-8")
    assert [question for question in questions.question if question not in report] == []


def check_submitted_script():
    options = {"#SBATCH --partition=gpu", "#SBATCH --gpus-per-node=1", "#SBATCH --exclusive"}
    assert options <= set(Path("submitted.sh").read_text().splitlines())


OUTPUT_CHECKS = {
    "README.md": check_first_report,
    "book/first_report.md": check_first_report,
    "book/clusters.md": check_submitted_script,
}


@pytest.mark.slow
@pytest.mark.xdist_group("guide")
@pytest.mark.usefixtures("offline_hub", "public_data", "fake_cluster", "user_files")
@pytest.mark.parametrize("page", BLOCKS_BY_PAGE)
def test_code_blocks_run(page, monkeypatch):
    if "runs/lora" in TEXT_BY_PAGE[page]:
        network = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL)
        peft.get_peft_model(network, peft.LoraConfig(r=2)).save_pretrained(
            "runs/lora", save_embedding_layers=False
        )
    run_blocks(BLOCKS_BY_PAGE[page], monkeypatch)
    if page in OUTPUT_CHECKS:
        OUTPUT_CHECKS[page]()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "source", "error_type", "message"),
    [
        ("python", "1 / 0", ZeroDivisionError, "block at line 1"),
        ("python", "1 > 2  # True", AssertionError, "block at line 1"),
        ("sh", "hallucination-lens verify --levle 1", Exception, "No such option"),
        ("sh", "hallucination-lens score absent.csv", hl.LensError, "Name a model"),
        ("sh", "hallucination-lens run --profile $UNDEFINED_NAME", AssertionError, "Undefined variable"),
        ("sh", "make absent", subprocess.CalledProcessError, "non-zero exit status"),
        ("sh", "make verify LEVEL=1", AssertionError, "has no effect"),
        ("sh", 'pip install ".[absent]"', AssertionError, "block at line 1"),
        ("sh", "ls", AssertionError, "no runner"),
        ("toml", "seed = 1", AssertionError, "No runner"),
        ("", "seed = 1", AssertionError, "No runner"),
    ],
)
def test_faulty_or_unknown_block_fails(language, source, error_type, message, monkeypatch):
    with pytest.raises(error_type, match=message):
        run_blocks(extract_blocks(f"```{language}\n{source}\n```"), monkeypatch)


def list_inline_tokens(text, token_type):
    tokens = MarkdownIt().enable("table").parse(text)
    return [child for token in tokens for child in token.children or () if child.type == token_type]


@pytest.mark.slow
def test_inline_make_and_pip_commands_are_valid():
    spans = {
        token.content for text in TEXT_BY_PAGE.values() for token in list_inline_tokens(text, "code_inline")
    }
    commands = [shlex.split(span) for span in spans if span.startswith(("make ", "pip "))]
    assert commands
    for program, *arguments in commands:
        COMMAND_RUNNERS[program](arguments)


def test_every_option_of_score_is_documented_and_every_documented_one_exists():
    parameters = typer.main.get_command(app).commands["score"].params
    options = {name for item in parameters for name in (*item.opts, *item.secondary_opts) if name[0] == "-"}
    text = TEXT_BY_PAGE["book/scoring.md"] + TEXT_BY_PAGE["book/spans.md"]
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) == options


def test_detector_table_lists_each_built_in_detector_with_its_input():
    rows = re.findall(r"^\| (one pass|samples) \| (.+)", TEXT_BY_PAGE["book/scoring.md"], re.MULTILINE)
    documented = {name: kind for kind, cell in rows for name in re.findall(r"`(\w+)`", cell)}
    assert documented == {name: "one pass" if name in GREEDY_ONLY else "samples" for name in BUILT_IN}


@pytest.mark.usefixtures("user_files")
@pytest.mark.parametrize("name", [block.file_name for block in FILE_BLOCKS if block.language == "toml"])
def test_example_profile_has_the_measurement_settings_of_the_book(name):
    example, book = hl.load_profile(name), hl.load_profile("book")
    assert example.inside.sampling == book.inside.sampling
    assert example.inside.encoder == book.inside.encoder
    assert example.tuned_lens == book.tuned_lens
    assert example.clipping.bank == book.clipping.bank
    assert example.sweeps.runs[0].n == book.sweeps.runs[0].n


def test_readme_links_every_page_of_the_contents_and_no_missing_target():
    links = {token.attrs["href"] for token in list_inline_tokens(TEXT_BY_PAGE["README.md"], "link_open")}
    paths = {Path(link.partition("#")[0]) for link in links if "://" not in link}
    assert [path for path in paths if not (ROOT / path).exists()] == []
    for page, anchor in (link.split("#") for link in links if ".md#" in link):
        headings = re.findall(r"^#+ (.+)", TEXT_BY_PAGE[page], re.MULTILINE)
        assert anchor in map(default_slugify, headings), f"{page} has no anchor {anchor}"
    parts = yaml.safe_load((ROOT / "book/_toc.yml").read_text("utf-8"))["parts"]
    pages = {Path(chapter["file"]) for part in parts for chapter in part["chapters"]}
    assert pages - {path.with_suffix("") for path in paths} == set()
