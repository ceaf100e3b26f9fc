"""Scoring and fitting on a table's own responses."""

import numpy as np
import pandas as pd
import pytest
import torch

import hallucination_lens as hl
from hallucination_lens.detectors import GREEDY_ONLY
from hallucination_lens.methods import sampler

RESPONSES = pd.DataFrame(
    {"question": "Capital of France?", "response": ["Lyon", "It is\nParis."], "label": ["wrong", "right"]}
)


@pytest.fixture
def build_profile(get_tiny_model_directory):
    def build(samples=2, **changes):
        inside = {"grader": "labels", "sampling": {"samples": samples, "max_new_tokens": 3}}
        return hl.load_profile(model=str(get_tiny_model_directory("llama")), inside=inside, **changes)

    return build


@pytest.fixture
def forced_responses(monkeypatch):
    """The responses that reach the model."""
    recorded, generate = [], sampler.generate

    def record_responses(*arguments, responses, **options):
        recorded.extend(responses or ())
        return generate(*arguments, responses=responses, **options)

    monkeypatch.setattr(sampler, "generate", record_responses)
    return recorded


def test_responses_have_their_labels_and_the_likelihood_of_transformers(build_profile, load_model_pair):
    scored, (model, plain) = hl.score_questions(RESPONSES, build_profile()), load_model_pair("llama")
    assert (scored.answer.tolist(), scored.correct.tolist()) == (RESPONSES.response.tolist(), [False, True])
    for row in scored.itertuples():
        tokens, count = model.encode(f"Q: {row.question}\nA: {row.answer}"), len(row.answer) + 1
        logits = plain(torch.tensor([tokens], device=plain.device)).logits[0, -count - 1 : -1]
        expected = -logits.log_softmax(dim=-1)[range(count), tokens[-count:]].sum().item()
        assert row.sequence_likelihood == pytest.approx(expected, rel=2e-3)


def test_responses_share_the_samples_of_a_generated_answer(build_profile):
    generated = hl.score_questions(
        RESPONSES[:1].drop(columns="response"), build_profile(answer_style="sentence")
    )
    supplied = hl.score_questions(RESPONSES, build_profile())
    np.testing.assert_allclose(supplied.eigenscore, generated.eigenscore[0], atol=1e-3)


def test_only_an_edited_response_is_computed_again(build_profile, forced_responses):
    first = hl.score_questions(RESPONSES, build_profile())
    forced_responses.clear()
    second = hl.score_questions(RESPONSES.replace({"Lyon": "Nice", "right": "wrong"}), build_profile())
    assert forced_responses == ["Nice"]
    assert (second.perplexity == first.perplexity).tolist() == [False, True]


def test_duplicate_rows_keep_their_own_labels(build_profile):
    assert hl.score_questions(RESPONSES.assign(response="a"), build_profile()).correct.tolist() == [
        False,
        True,
    ]


def test_empty_and_overlong_responses_are_skipped_with_a_reason(build_profile):
    questions, responses = [*"ABCD", "E" * 1100], [None, " \n", "x" * 1100, "fine", "fine"]
    table = pd.DataFrame({"question": questions, "response": responses, "label": "right"})
    scored = hl.score_questions(table, build_profile())
    assert scored.skipped[:2].tolist() == ["The response is empty."] * 2
    assert scored.skipped[2].startswith("The response has 1101 tokens")
    assert scored.skipped[4].startswith("The prompt has 1106 tokens")
    assert scored.perplexity.notna().tolist() == scored.correct.notna().tolist() == [0, 0, 0, 1, 0]
    assert scored.response[2] == responses[2]
    assert "0 of 2 questions answered" in hl.score_questions(table[:2], build_profile()).attrs["summary"]


def test_zero_samples_give_the_single_pass_scores(build_profile):
    single_pass, sampled = (hl.score_questions(RESPONSES, build_profile(count)) for count in (0, 2))
    assert "eigenscore" not in single_pass
    np.testing.assert_allclose(single_pass[list(GREEDY_ONLY)], sampled[list(GREEDY_ONLY)], rtol=2e-3)


@pytest.mark.parametrize("style", ["short", "sentence"])
def test_labelled_output_is_scored_in_its_own_style(build_profile, style):
    first = hl.score_questions(RESPONSES, build_profile(answer_style=style))
    second = hl.score_questions(first.assign(label=["right", "wrong"]), build_profile())
    assert second.perplexity.equals(first.perplexity)
    assert second.correct.tolist() == [True, False]


def test_fitted_detector_learns_the_responses_and_supplies_its_style_and_layer(build_profile):
    rows = [(f"Q{index}?", *pair) for index in range(8) for pair in (("yes", "right"), ("no no no", "wrong"))]
    table = pd.DataFrame(rows, columns=["question", "response", "label"])
    fitted = hl.fit_detector(table, build_profile(layer=1))
    assert (fitted.settings["answer style"], fitted.settings["layer"]) == ("sentence", 1)
    scored = hl.score_questions(
        table.assign(question="New " + table.question), build_profile(), fitted=fitted
    )
    assert scored.error_probability[::2].max() < scored.error_probability[1::2].min()
    generated = hl.score_questions(table.drop(columns="response")[:1], build_profile(), fitted=fitted)
    assert generated.answer_style[0] == "sentence"
    for name, changes in {"layer": {"layer": 2}, "answer style": {"answer_style": "short"}}.items():
        with pytest.raises(hl.LensError, match=f"another {name}"):
            hl.score_questions(table, build_profile(**changes), fitted=fitted)
    assert hl.fit_detector(table, build_profile(samples=0)).is_one_pass
