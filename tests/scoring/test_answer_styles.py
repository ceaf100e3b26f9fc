"""Sentence and reasoning answers, and the layer of the samples' embedding."""

import pandas as pd
import pytest
from scripted_model import save_scripted_model

import hallucination_lens as hl
from hallucination_lens import cli
from hallucination_lens.datasets.prompts import PromptFormat, build_plain_messages
from hallucination_lens.measurements.questions import build_question_items
from hallucination_lens.scoring.answer_styles import apply_answer_style

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return str(save_scripted_model(tmp_path_factory.mktemp("scripted")))


@pytest.fixture
def score(model_directory, tmp_path, monkeypatch):
    """Runs the command on a DataFrame, and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run(table, *options):
        pd.DataFrame(table).to_csv("q.csv", index=False)
        arguments = ["score", "q.csv", "--model", model_directory, "--samples", "2", "--temperature", "0.1"]
        cli.app([*arguments, *options], standalone_mode=False)
        return pd.read_csv("scores.csv")

    return run


def test_sentence_has_the_plain_template_and_ends_with_the_turn(score, capsys):
    scored = score({"question": ["Peru?"], "answer": ["Lima"]}, "--answer-style", "sentence")
    assert "Prompt: 'Peru?|N'" in capsys.readouterr().err
    assert scored.loc[0, ["answer", "correct", "answer_cut_off"]].tolist() == ["It is Lima.\nA city.", 1, 0]
    assert "reasoning" not in scored


@pytest.mark.parametrize(
    "options", [("--answer-style", "reasoning"), ("--chat-argument", "enable_thinking=true")]
)
def test_reasoning_keeps_the_trace_and_grades_what_follows(score, capsys, options):
    scored = score({"question": ["Peru?", "Chad?"], "answer": ["Lima", "Um"]}, *options)
    assert scored.loc[0, ["answer", "correct", "answer_length"]].tolist() == ["Lima\nYes.", True, 9]
    assert scored.reasoning.tolist() == ["Hm.\nOk.", "Um"]
    assert scored.reasoning_cut_off.tolist() == [False, True]
    assert scored.loc[1, ["answer", "correct", "perplexity", "eigenscore"]].isna().all()
    assert "1 reasoning traces have no answer" in capsys.readouterr().out


def test_labelled_reasoning_output_is_scored_after_its_trace(score, model_directory):
    first = score({"question": ["Peru?", "Chad?"]}, "--answer-style", "reasoning")
    second = score(first.assign(label="wrong"), "--grader", "labels")
    assert second.loc[0, ["answer", "reasoning", "correct"]].tolist() == ["Lima\nYes.", "Hm.\nOk.", False]
    response = "<think>\nHm.\nOk.\n</think>\n\nLima\nYes."
    (expected,) = hl.generate(hl.load_model(model_directory), ["Peru?|T"], responses=[response])
    assert second.energy[0] == pytest.approx(expected.answer.energy, abs=1e-3)
    assert second.skipped[1] == "The response is empty."


@pytest.mark.parametrize("style", ["sentence", "reasoning"])
def test_label_of_a_response_applies_to_what_follows_its_trace(score, style):
    table = {"question": ["Peru?"], "response": ["<think>Hm.</think> Lima"], "label": ["right"]}
    scored = score(table, "--grader", "labels", "--answer-style", style)
    assert scored.loc[0, ["answer", "reasoning", "correct"]].tolist() == ["Lima", "Hm.", True]


@pytest.mark.parametrize(
    ("response", "reasoning"), [(None, "So."), ("So.\n</think>Bamako\nYes.", "So."), ("Bamako\nYes.", "")]
)
def test_template_that_opens_the_trace(score, tmp_path, response, reasoning):
    (tmp_path / "open.jinja").write_text("{{ messages[-1].content }}|T<think>{{ '\\n' }}")
    table = {"question": ["Mali?"]} | ({"response": [response]} if response else {})
    scored = score(table, "--answer-style", "reasoning", "--chat-template", "open.jinja")
    scored = scored.astype(object).fillna("")
    assert scored.loc[0, ["answer", "reasoning", "answer_length"]].tolist() == ["Bamako\nYes.", reasoning, 11]


def test_reasoning_columns_exist_when_every_row_is_skipped(score):
    scored = score({"question": ["Peru?"], "response": [""]}, "--answer-style", "reasoning")
    assert scored.reasoning.isna().all() and scored.skipped[0] == "The response is empty."


def test_given_settings_override_the_defaults_of_a_style(score, capsys):
    options = ["--answer-style", "reasoning", "--max-new-tokens", "20"]  # 20 is also the default of `short`
    assert score({"question": ["Peru?"]}, *options).reasoning_cut_off[0]
    assert (
        score({"question": ["Peru?"]}, "--answer-style", "sentence", "--stop", r"\n").answer[0]
        == "It is Lima."
    )
    score(
        {"question": ["Peru?"]},
        "--answer-style",
        "sentence",
        "--instruction",
        "Say.",
        "--max-new-tokens",
        "2",
    )
    assert r"Prompt: 'Say.\n\nPeru?|N'" in capsys.readouterr().err
    with pytest.raises(hl.LensError, match="conflicts with the chat argument"):
        score({"question": ["Peru?"]}, "--answer-style", "short", "--chat-argument", "enable_thinking=true")


def test_without_a_chat_template_a_sentence_ends_with_its_line(get_tiny_model_directory):
    profile = apply_answer_style(hl.load_profile(), "sentence", str(get_tiny_model_directory("llama")))
    assert (profile.inside.sampling.stop, profile.inside.sampling.max_new_tokens) == (("\n",), 256)
    assert profile.closed_book_prompt.prompt(hl.Question("Why?")) == "Q: Why?\nA:"


def test_plain_messages_put_each_passage_before_its_first_question():
    prompt_format, question = PromptFormat("Say.", (("One?", "1"),), "P."), hl.Question("Two?", context="R.")
    messages = build_plain_messages(prompt_format, question, history=True)
    assert [message["content"] for message in messages] == ["Say.\n\nP.\n\nOne?", "1", "R.\n\nTwo?"]


def test_layer_selects_the_embedding(get_tiny_model_directory, load_model_pair):
    table, name = pd.DataFrame({"question": ["Why?"]}), str(get_tiny_model_directory("llama"))
    prompts, ids = (
        [hl.load_profile().closed_book_prompt.prompt(hl.Question("Why?"))],
        [hl.Question("Why?").id],
    )
    for layer in (0, 3):
        generations = hl.generate(
            load_model_pair("llama")[0], prompts, embedding=hl.Embedding(layer), ids=ids
        )
        scored = hl.score_questions(table, hl.load_profile(model=name, layer=layer))
        assert scored.eigenscore[0] == pytest.approx(hl.score(generations).eigenscore[0], abs=1e-2)
    with pytest.raises(hl.LensError, match="layer from 0 to 3"):
        hl.score_questions(table, hl.load_profile(model=name, layer=4))


@pytest.mark.parametrize(
    "changes", [{"answer_style": "sentence"}, {"layer": 0}, {"inside": {"sampling": {"samples": 0}}}]
)
def test_studies_reject_the_settings_of_scoring(changes):
    with pytest.raises(hl.LensError, match="apply only to scoring"):
        build_question_items(hl.load_profile(**changes), "NQ", None)


def test_format_1_answers_that_are_traces_are_generated_again(model_directory, monkeypatch):
    table, profile = pd.DataFrame({"question": ["Peru?"]}), hl.load_profile(model=model_directory)
    with monkeypatch.context() as patch:
        patch.setattr("hallucination_lens.scoring.answer_cache._VERSION_PREFIX", "")
        patch.setattr(
            "hallucination_lens.methods.sampler.Answer", lambda **f: hl.Answer(**f | {"text": "<think>"})
        )
        assert hl.score_questions(table, profile).answer[0] == "<think>"
    assert hl.score_questions(table, profile).answer[0] != "<think>"
