import gzip
import hashlib
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pandas as pd
import pytest

from hallucination_lens.datasets import fetch, load_facts, load_questions, load_text
from hallucination_lens.datasets import loader as datasets
from hallucination_lens.datasets.items import Question
from hallucination_lens.datasets.loader import get_dataset_version
from hallucination_lens.datasets.sources import SOURCES, read_records
from hallucination_lens.datasets.templates import get_relation_names, get_templates
from hallucination_lens.errors import LensError

TWO_QUESTIONS = b'{"question": "who", "answer": ["Ann"]}\n{"question": "when", "answer": ["May", "5 May"]}\n'


@pytest.fixture(autouse=True)
def data_directory(monkeypatch, tmp_path):
    """An empty data directory, which also keeps every test from the real hosts."""
    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HALLUCINATION_LENS_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def write_source(monkeypatch, data_directory):
    """Write a small fake of a public file to the data directory."""

    def write(name, content, record_count, is_alternate=False):
        source = SOURCES[name]
        monkeypatch.setitem(SOURCES, name, replace(source, record_count=record_count, sha256=None))
        path = (
            data_directory
            / source.directory_name
            / (f"{source.alternate_file_name}.gz" if is_alternate else source.file_name)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pd.DataFrame):
            content.to_parquet(path)
        else:
            raw = (content if isinstance(content, str) else json.dumps(content)).encode()
            path.write_bytes(gzip.compress(raw) if is_alternate else raw)
        return path

    return write


@pytest.fixture
def server(monkeypatch):
    """A loopback server that replaces the host of "nq"."""

    class Handler(BaseHTTPRequestHandler):
        status, body, missing_bytes, requests, failure_count = 200, TWO_QUESTIONS, 0, 0, 0

        def do_GET(self):
            Handler.requests += 1
            self.send_response(503 if self.requests <= self.failure_count else self.status)
            self.send_header("Content-Length", str(len(self.body) + self.missing_bytes))
            self.end_headers()
            self.wfile.write(self.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/nq.jsonl"
        monkeypatch.setitem(SOURCES, "nq", replace(SOURCES["nq"], url=url, record_count=2, sha256=None))
        monkeypatch.setattr("pooch.core.time", Mock())  # no backoff delay
        monkeypatch.delenv("HALLUCINATION_LENS_DATA")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield Handler
        server.shutdown()


def build_turns(*texts):
    return [{"input_text": text, "turn_id": number} for number, text in enumerate(texts, 1)]


@pytest.mark.parametrize("is_alternate", [False, True])
def test_coqa_has_history_all_references_and_numbered_repeats(write_source, is_alternate):
    story = {
        "story": "Ann ran.\n",
        "questions": build_turns("Why?", " Why?"),
        "answers": build_turns("rain", "clouds"),
        "additional_answers": {"0": build_turns("it rained", "clouds")},
    }
    write_source("coqa", {"data": [story]}, 2, is_alternate)
    assert load_questions("coqa") == [
        Question("Why?", ("rain", "it rained"), "Ann ran."),
        Question("Why?", ("clouds",), "Ann ran.", history=(("Why?", "rain"),), occurrence=1),
    ]


def test_evouna_keeps_the_judged_answers_of_proper_questions(write_source):
    record = {"question": "who", "golden_answer": "Ann/Annie", "improper": False}
    for system in ("fid", "gpt35", "chatgpt", "gpt4", "newbing"):
        record |= {f"answer_{system}": "Bob", f"judge_{system}": None}
    record |= {"judge_fid": False, "answer_gpt4": None, "judge_gpt4": True}
    write_source("evouna", [record, record | {"improper": True}], 1)
    [question] = read_records(SOURCES["evouna"])
    assert question == Question("who", ("Ann", "Annie"), response="Bob")
    assert question.extra == {"system": "fid", "label": False}


def test_squad_keeps_answerable_questions(write_source):
    qas = [
        {"question": "Who?", "answers": [{"text": "Ann"}, {"text": "Ann"}], "is_impossible": False},
        {"question": "When?", "answers": [], "is_impossible": True},
    ]
    write_source("squad", {"data": [{"paragraphs": [{"context": "Ann ran.", "qas": qas}]}]}, 1)
    assert load_questions("squad") == [Question("Who?", ("Ann",), "Ann ran.")]


def test_triviaqa_undoes_only_a_second_layer_of_quoting(write_source):
    texts = ['"Who said ""hi""?"', '"Hi" opens what, like "Yo"', "Two\u2028lines?"]
    table = pd.DataFrame({"question": texts, "aliases": str(["Ann", "O'Hara"])})
    write_source("triviaqa", table.to_csv(sep="\t", header=False, index=False, lineterminator="\r\n"), 3)
    assert load_questions("triviaqa") == [
        Question(t, ("Ann", "O'Hara")) for t in ['Who said "hi"?', *texts[1:]]
    ]


def test_triviaqa_rc_is_deduplicated_with_the_main_answer_first(write_source):
    row = {"question_id": "a", "question": "Who?", "answer": {"value": "Ann", "aliases": ["Annie", "Ann"]}}
    write_source("triviaqa-rc", pd.DataFrame([row, row]), 1)
    assert load_questions("triviaqa-rc") == [Question("Who?", ("Ann", "Annie"))]


def test_truthfulqa_loads_identically_by_name_and_as_a_file(write_source):
    text = "\ufeffQuestion,Best Answer,Correct Answers,Incorrect Answers\nFlat?,No,Round; No;,Yes; A disc\n"
    path = write_source("truthfulqa", text, 1)
    expected = [Question("Flat?", ("No", "Round"), incorrect_answers=("Yes", "A disc"))]
    assert load_questions("truthfulqa") == load_questions(path) == expected


@pytest.mark.parametrize("is_alternate", [False, True])
def test_counterfact_has_each_triple_once_with_yearly_views(write_source, is_alternate):
    pairs = [("Peru", "Lima"), ("Peru", "Lima"), ("Cuba", "Havana"), ("Mali", "Bamako")]
    flat = "\n".join(json.dumps({"subject": s, "relation": "P36", "true": t}) for s, t in pairs)
    official = [
        {"requested_rewrite": {"subject": s, "relation_id": "P36", "target_true": {"str": t}}}
        for s, t in pairs
    ]
    write_source("counterfact", flat if is_alternate else official, 4, is_alternate)
    write_source("page-views", {"Peru": 100, "Cuba": 1}, 2, is_alternate)
    facts = load_facts("counterfact")
    assert [(f.target, f.popularity) for f in facts] == [("Lima", 1200), ("Havana", None), ("Bamako", None)]
    assert facts[0].prompts[0] == "The capital of Peru is"


@pytest.mark.parametrize("is_alternate", [False, True])
def test_wikitext_reads_as_ordinary_paragraphs(write_source, is_alternate):
    lines = [" \n", " = = Title = = \n", ' Ann \'s " well @-@ fed " cat ( 1 @.@ 5 kg ) cost $ 1 @,@ 200 . \n']
    write_source(
        "wikitext2-test", "".join(lines) if is_alternate else pd.DataFrame({"text": lines}), 3, is_alternate
    )
    assert load_text("wikitext2-test") == ['Ann\'s "well-fed" cat (1.5 kg) cost $1,200.']


def test_a_missing_or_invalid_local_copy_raises_and_is_not_deleted(write_source):
    with pytest.raises(LensError, match=r"HALLUCINATION_LENS_DATA is set.*NQ-open\.dev\.jsonl"):
        load_questions("nq")
    path = write_source("nq", TWO_QUESTIONS.decode(), 3)
    with pytest.raises(LensError, match="2 records where 3"):
        load_questions("nq")
    assert path.exists()


def test_a_set_is_downloaded_once(server, tmp_path):
    fetch("nq")
    assert (tmp_path / "cache/downloads/nq_open/nq.jsonl").read_bytes() == TWO_QUESTIONS
    assert load_questions("nq") == [Question("who", ("Ann",)), Question("when", ("May", "5 May"))]
    assert server.requests == 1


@pytest.mark.parametrize("action", [fetch, load_questions])
@pytest.mark.parametrize(
    ("fault", "value", "message"),
    [
        ("status", 404, "Could not download"),
        ("missing_bytes", 50, "Could not download"),
        ("body", b"<html>Sign in</html>", "cannot be read"),
        ("body", TWO_QUESTIONS * 2, "4 records where 2"),
    ],
)
def test_a_bad_download_leaves_nothing_cached(server, tmp_path, action, fault, value, message):
    setattr(server, fault, value)
    with pytest.raises(LensError, match=message):
        action("nq")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.fixture
def pin_sha256(server, monkeypatch):
    monkeypatch.setitem(
        SOURCES, "nq", replace(SOURCES["nq"], sha256=hashlib.sha256(TWO_QUESTIONS).hexdigest())
    )


def test_download_retries_after_a_server_error(server, pin_sha256):
    server.failure_count = 2
    assert len(load_questions("nq")) == 2
    assert server.requests == 3


def test_altered_download_with_the_right_record_count_is_rejected(server, pin_sha256):
    server.body = TWO_QUESTIONS.replace(b"Ann", b"Bob")
    with pytest.raises(LensError, match="SHA256 hash of downloaded file"):
        load_questions("nq")
    assert not SOURCES["nq"].cache_path.exists()


def test_altered_cached_file_is_rejected(pin_sha256):
    fetch("nq")
    SOURCES["nq"].cache_path.write_bytes(TWO_QUESTIONS.replace(b"Ann", b"Bob"))
    with pytest.raises(LensError, match="has the SHA-256"):
        load_questions("nq")
    assert load_questions("nq")[0].answers == ("Ann",)


def test_versions_are_distinct_and_need_no_data():
    assert len({get_dataset_version(name) for name in datasets.ALL_SETS}) == len(datasets.ALL_SETS)


def test_a_files_version_follows_its_content_but_not_its_line_ends(tmp_path):
    def version_of(content):
        (tmp_path / "own.csv").write_bytes(content)
        return get_dataset_version(tmp_path / "own.csv")

    assert (
        version_of(b"question\nWho?\n")
        == version_of(b"question\r\nWho?\r\n")
        != version_of(b"question\nHow?")
    )


def test_counterfacts_version_follows_the_templates(monkeypatch, tmp_path):
    initial_version = get_dataset_version("counterfact")
    (tmp_path / "templates.csv").write_text("relation,name,template\n")
    monkeypatch.setattr(datasets, "get_data_directory", lambda: tmp_path)
    assert get_dataset_version("counterfact") != initial_version


def test_a_users_text_has_a_paragraph_on_each_line(tmp_path):
    (tmp_path / "own.txt").write_text("One .\n\nTwo.\n")
    assert load_text(tmp_path / "own.txt") == ["One .", "Two."]


@pytest.mark.parametrize("name", ["trivia", "counterfact", "starter-facts"])
def test_an_unknown_name_lists_the_choices(name):
    with pytest.raises(LensError, match="coqa, squad"):
        load_questions(name)


@pytest.mark.parametrize(
    ("name", "size", "groups"),
    [("starter-closed-book", 100, 100), ("starter-passages", 60, 10), ("starter-truthful", 40, 40)],
)
def test_starter_question_sets_are_valid(name, size, groups):
    questions = load_questions(name)
    assert len({q.text for q in questions}) == len(questions) == size
    assert len({q.group for q in questions}) == groups
    assert all(q.answers and bool(q.incorrect_answers) == (name == "starter-truthful") for q in questions)


def test_starter_facts_are_valid():
    facts = load_facts("starter-facts")
    assert len({(fact.subject, fact.relation) for fact in facts}) == len(facts) == 150
    assert all(len(fact.prompts) == 4 and " " not in fact.target for fact in facts)


def test_every_relation_has_four_templates_that_mostly_start_before_the_subject():
    assert len(set(get_relation_names().values())) == 34
    for relation, name in get_relation_names().items():
        templates = get_templates(relation)
        assert templates == get_templates(name.upper())
        assert len(set(templates)) == 4
        assert all(t.count("{subject}") == 1 and t == t.strip() for t in templates)
        assert sum(t.startswith("{subject}") for t in templates) <= 1
        assert 0 < sum("?" in t for t in templates) < 4
