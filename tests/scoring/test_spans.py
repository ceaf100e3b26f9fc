import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import ExtraTreesRegressor
from typer.testing import CliRunner

import hallucination_lens as hl
from hallucination_lens.cli import app
from hallucination_lens.datasets.spans import (
    LabelledResponse,
    TokenReading,
    load_synthetic_responses,
    merge_spans,
    parse_spans,
    read_labelled_responses,
)
from hallucination_lens.detectors.forest import SETTINGS, Forest
from hallucination_lens.detectors.span_features import compute_moving_averages
from hallucination_lens.detectors.span_probe import find_shipped_probe
from hallucination_lens.engine import loading
from hallucination_lens.engine.executor import Executor
from hallucination_lens.grading.spans import compute_iou, compute_rho
from hallucination_lens.utils.table_writer import write_table

WORDS = ["oak", "elm", "ash", "fir", "yew"]


def build_labelled_table(row_count=40):
    """Only the number is labelled."""
    generator, rows = np.random.default_rng(0), []
    for index in range(row_count):
        response = " ".join(generator.permutation([*WORDS, "777"]))
        start = response.index("777")
        rows.append({"question": f"Q{index}?", "response": response, "spans": [[start, start + 3]]})
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def model(load_model_pair):
    return load_model_pair("llama")[0]


@pytest.fixture(scope="module")
def probe(model):
    return hl.fit_span_probe(model, build_labelled_table())


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_log_probs_and_entropies_equal_plain_transformers(load_model_pair, family):
    model, plain = load_model_pair(family)
    prompts, responses = ["Zebra?\n", "A\n", "A\n"], ["Né 北京.\nTwo", "x" * 300, " a "]
    with pytest.warns(UserWarning, match="hallucination-lens fit-spans --model"):
        table = hl.score_tokens(model, prompts, responses)
    assert table.response.is_monotonic_increasing
    assert table.probability.isna().all()
    assert table.is_doubtful.isna().all()
    for index, rows in table.groupby("response"):
        prompt_ids, ids = model.encode(prompts[index]), model.encode(responses[index])
        logits = plain(torch.tensor([prompt_ids + ids], device=plain.device)).logits[
            0, len(prompt_ids) - 1 : -1
        ]
        distribution = torch.distributions.Categorical(logits=logits.cpu())
        assert rows.token_id.tolist() == ids
        np.testing.assert_allclose(rows.log_prob, distribution.log_prob(torch.tensor(ids)), atol=1e-3)
        np.testing.assert_allclose(rows.entropy, distribution.entropy(), atol=1e-3)
        assert "".join(rows.drop_duplicates("start").token) == responses[index]


def test_probe_finds_the_labelled_word_in_a_new_response(model, probe, tmp_path):
    probe.save(tmp_path / "probe.json")
    loaded = hl.SpanProbe.load(tmp_path / "probe.json")
    assert loaded == probe
    table = hl.score_tokens(model, [hl.Question("New?")], ["yew fir 777 oak elm ash"], loaded)
    assert "".join(table.token[table.is_doubtful]).strip() == "777"
    assert table.probability.between(0, 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("signal", [0, 10])
def test_held_out_correlation_is_high_only_if_states_hold_the_labels(signal):
    generator, readings, responses = np.random.default_rng(0), [], []
    ranges, zeros = np.arange(0, 40, 2)[:, None] + [0, 2], np.zeros(20)
    for index in range(40):
        is_marked, states = generator.random(20) < 0.3, generator.normal(size=(20, 500))
        states[:, :20] += signal * is_marked[:, None]
        readings.append(TokenReading("", " x" * 20, zeros, ranges, zeros, zeros, states))
        spans = parse_spans(ranges[is_marked], 40)
        responses.append(LabelledResponse(hl.Question(str(index)), " x" * 20, spans))
    classifier = hl.SpanProbe.fit(readings, responses, model="", revision="", layers=[]).classifier
    assert classifier.held_out_rho == pytest.approx(0.8 * bool(signal), abs=0.15)


def test_no_responses_give_an_empty_table_with_all_columns(model, probe):
    table = hl.score_tokens(model, [], [], probe)
    assert table.empty
    assert {"start", "end", "log_prob", "entropy", "probability", "is_doubtful"} <= set(table)


@pytest.mark.parametrize(
    ("prompts", "responses", "message"),
    [
        (["Q"], [" "], "Response 0 is empty"),
        (["Q"], ["x" * 2000], "Response 0 has"),
        (["Q"], [], "one response for each"),
        (["Q"], "A", "one response for each"),
        ("Q", ["A"], "list of prompts"),
        (["Q"], [[1, 2]], "must be a string"),
    ],
)
def test_invalid_responses_are_rejected(model, probe, prompts, responses, message):
    with pytest.raises(hl.LensError, match=message):
        hl.score_tokens(model, prompts, responses, probe)


def test_probe_of_another_model_or_format_is_rejected(model, probe, tmp_path):
    with pytest.raises(hl.LensError, match=r"at revision other.*fit-spans"):
        hl.score_tokens(model, ["Q"], ["A"], probe.model_copy(update={"revision": "other"}))
    (tmp_path / "probe.json").write_text(json.dumps(probe.model_dump() | {"format": 2}))
    with pytest.raises(hl.LensError, match="not a span probe of format 1"):
        hl.SpanProbe.load(tmp_path / "probe.json")


def test_probe_ships_for_the_pinned_main_model():
    profile = hl.load_profile("book")
    name = profile.inside.runs[0].model
    assert find_shipped_probe(profile.pins[name].revision).model == name


def test_metrics_match_values_worked_by_hand():
    labels = np.array([0, 0.5, 0.6, 1])
    assert compute_iou(np.array([False, True, True, False]), labels) == 1 / 3
    assert compute_iou(np.zeros(4, bool), np.zeros(4)) == 1
    assert compute_rho(np.array([0.1, 0.3, 0.2, 0.4]), labels) == pytest.approx(1 - 6 * 2 / (4 * 15))
    assert (compute_rho(np.ones(4), labels), compute_rho(np.ones(4), np.zeros(4))) == (0, 1)


def test_moving_averages_weight_values_by_distance():
    np.testing.assert_allclose(compute_moving_averages(np.array([3.0, 0]), 1 / np.log(2)), [[3, 2], [1, 0]])


def test_serialised_forest_predicts_like_scikit_learn():
    generator = np.random.default_rng(0)
    rows, new_rows, weights = generator.random((300, 5)), generator.random((50, 5)), generator.random(300)
    targets = rows[:, 0] * rows[:, 1]
    forest = Forest.model_validate_json(Forest.fit(rows, targets, weights).model_dump_json())
    expected = ExtraTreesRegressor(**SETTINGS, random_state=0).fit(rows, targets, weights).predict(new_rows)
    np.testing.assert_allclose(forest(new_rows), expected, atol=1e-3)
    with pytest.raises(ValueError, match="do not form trees"):
        Forest(roots=[1], features=[0] * 3, values=[0] * 3, left=[0, 1, 0])


def test_spans_merge_adjacent_words_and_exclude_outer_whitespace():
    probabilities = np.array([0, 0.9, 0.9, 0.6, 0.6, 0, 0.9])
    assert merge_spans("a b c. ", probabilities, 0.5) == [{"start": 2, "end": 5, "probability": 0.7}]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
def test_labelled_ranges_survive_each_file_format(tmp_path, suffix):
    spans = [[{"start": 1, "end": 2, "probability": 0.5}], [], None]
    table = pd.DataFrame({"question": ["A?", "B?", "C?"], "response": ["=1+1", " b\n", "c"], "spans": spans})
    write_table(table, tmp_path / f"labels{suffix}")
    responses = read_labelled_responses(tmp_path / f"labels{suffix}")
    assert [(item.response, item.labels.tolist()) for item in responses] == [
        ("=1+1", [0, 0.5, 0, 0]),
        (" b\n", [0, 0, 0]),
    ]


@pytest.mark.parametrize("cell", ["[[0, 9]]", "[[2, 1]]", "[[0.5, 1]]", '[{"start": 0}]', "yes", "3", "{}"])
def test_invalid_spans_name_their_row(cell):
    with pytest.raises(hl.LensError, match="row 1: invalid spans"):
        read_labelled_responses(pd.DataFrame({"question": ["Q?"], "response": ["abc"], "spans": [cell]}))


def test_synthetic_spans_cover_whole_words():
    responses = load_synthetic_responses()
    assert len({item.question.id for item in responses}) == len(responses) > 100
    for item in responses:
        text = f" {item.response} "
        for index in (span[key] for span in item.spans for key in ("start", "end")):
            assert not text[index : index + 2].isalpha(), item.response


def test_missing_probe_and_small_table_are_rejected_before_the_model_loads(
    get_tiny_model_directory, tmp_path, monkeypatch
):
    directory = get_tiny_model_directory("llama")
    monkeypatch.setattr(loading, "load_checkpoint", None)
    monkeypatch.chdir(tmp_path)
    write_table(build_labelled_table(3), tmp_path / "labels.csv")
    (tmp_path / "q.csv").write_text("question\nWhy?\n")
    with pytest.raises(hl.LensError, match="Fitting needs"):
        run_command("fit-spans", "labels.csv", "--model", directory)
    with pytest.raises(hl.LensError, match="hallucination-lens fit-spans --model"):
        run_command("score", "q.csv", "--model", directory, "--spans")
    for report_name, message in (("q.csv", r"\.html"), ("own.html", "--force")):
        (tmp_path / "own.html").write_text("mine")
        with pytest.raises(hl.LensError, match=message):
            run_command("score", "q.csv", "--model", directory, "--report", report_name)


@pytest.mark.slow
def test_commands_fit_a_probe_then_write_spans_and_a_report(get_tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--model", get_tiny_model_directory("llama"), "--dtype", "float32"]
    write_table(build_labelled_table(), tmp_path / "labels.csv")
    assert "Fitted on 40 responses" in run_command("fit-spans", "labels.csv", *options).output
    responses = ["yew fir 777 oak elm ash", "", "x" * 2000, "777 yew fir oak elm ash"]
    write_table(pd.DataFrame({"question": list("ABCD"), "response": responses}), tmp_path / "q.jsonl")
    command = ["score", "q.jsonl", *options, "--samples", 0, "--out", "out.jsonl", "--report", "report.html"]

    run_command(*command)
    assert "fit-spans" in (tmp_path / "report.html").read_text("utf-8")
    run_command(*command, "--span-probe", "span-probe.json")
    monkeypatch.setattr(Executor, "run_batch", None)  # the next run reads the cache
    assert "in 2 of 2 answers" in run_command(*command, "--span-probe", "span-probe.json").output
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text("utf-8").splitlines()))
    ranges = [row["spans"] and [(span["start"], span["end"]) for span in row["spans"]] for row in rows]
    assert ranges == [[(8, 11)], None, None, [(0, 3)]]
    assert (tmp_path / "report.html").read_text("utf-8").count(">777</mark>") == 2


@pytest.mark.slow
def test_probe_of_a_network_in_memory_expires_with_its_weights(load_model_pair):
    ours, plain = load_model_pair("llama")
    network = copy.deepcopy(plain)
    model = hl.load_model(network, tokenizer=ours.tokenizer)
    probe = hl.fit_span_probe(model, build_labelled_table())
    rows = [{"question": "New?", "response": "yew fir 777 oak elm ash"}]
    scored = hl.score_questions(rows, model=model, detectors=["perplexity"], spans=probe)
    assert [(span["start"], span["end"]) for span in scored.spans[0]] == [(8, 11)]
    next(network.parameters()).add_(1)
    with pytest.raises(hl.LensError, match="span probe was fitted for"):
        hl.score_questions(rows, model=model, spans=probe)
