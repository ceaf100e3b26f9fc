"""Reasoning traces: an answer is what follows `</think>`."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from scripted_model import save_scripted_model
from tiny_models import EOS

import hallucination_lens as hl
from hallucination_lens.engine.stopping import StopRule

SAMPLING = hl.Sampling(samples=2, top_k=1, max_new_tokens=50)


@pytest.fixture(scope="module")
def model_pair(tmp_path_factory):
    directory = save_scripted_model(tmp_path_factory.mktemp("scripted"))
    plain = transformers.AutoModelForCausalLM.from_pretrained(directory).requires_grad_(False)
    return hl.load_model(directory, device="cpu"), plain


@pytest.mark.parametrize("is_supplied", [False, True])
@pytest.mark.parametrize(
    ("prompt", "trace", "reasoning", "text"),
    [
        ("Peru?|T", "<think>\nHm.\nOk.\n</think>\n\n", "Hm.\nOk.", "Lima"),
        ("Mali?|T<think>\n", "So.\n</think>", "So.", "Bamako"),
    ],
)
def test_answer_is_what_follows_the_trace(model_pair, prompt, trace, reasoning, text, is_supplied):
    model, plain = model_pair
    (generation,) = hl.generate(
        model,
        [prompt],
        SAMPLING,
        embedding=hl.Embedding(1, "mean"),
        read=True,
        responses=[model.encode(trace + text)] if is_supplied else None,
    )
    tokens, count = model.encode(prompt + trace + text), len(text)
    output = plain(torch.tensor([tokens]), output_hidden_states=True)
    log_probs = output.logits[0, -count - 1 : -1].log_softmax(dim=-1)[range(count), tokens[-count:]]
    energy = -output.logits[0, -count - 1 : -1].logsumexp(dim=-1).mean().item()
    for answer in (generation.answer, *generation.samples):
        assert (answer.text, answer.reasoning, list(answer.token_ids)) == (text, reasoning, tokens[-count:])
        assert list(answer.reasoning_token_ids) == model.encode(trace)
        assert answer.finished and not answer.reasoning_cut_off
        np.testing.assert_allclose(answer.log_probs, log_probs, atol=1e-4)
        assert answer.energy == pytest.approx(energy, abs=1e-4)
    embedding = output.hidden_states[1][0, -count:].mean(dim=0)
    np.testing.assert_allclose(generation.embeddings[0], embedding, atol=1e-4)
    np.testing.assert_allclose(generation.reading.curves[:, -1], [log_probs[0], log_probs.mean()], atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "max_new_tokens", "reasoning"),
    [("Peru?|T", 13, "Hm.\nO"), ("Peru?|T", 25, "Hm.\nOk."), ("Chad?|T", 50, "Um")],
)
def test_trace_without_an_answer_is_marked(model_pair, prompt, max_new_tokens, reasoning):
    sampling = hl.Sampling(samples=2, top_k=1, max_new_tokens=max_new_tokens)
    (generation,) = hl.generate(model_pair[0], [prompt], sampling)
    for answer in (generation.answer, *generation.samples):
        assert (answer.text, answer.reasoning) == ("", reasoning)
        assert answer.reasoning_cut_off and not answer.finished


def test_prompts_with_and_without_a_trace_share_a_call(model_pair):
    generations = hl.generate(model_pair[0], ["Peru?|N", "Mali?|T<think>\n", "Peru?|T"], SAMPLING)
    assert [(g.answer.text, g.answer.reasoning) for g in generations] == [
        ("It is Lima.", None),
        ("Bamako", "So."),
        ("Lima", "Hm.\nOk."),
    ]


@pytest.mark.parametrize(
    ("prompt", "response", "text", "reasoning"),
    [
        ("Peru?|T", "<think>Hm.</think>\nLima\nYes.", "Lima\nYes.", "Hm."),
        ("Peru?|T", "<think>Hm.", "", "Hm."),
        ("Peru?|T", "Write <think>a</think> b", "Write <think>a</think> b", None),
        ("Mali?|T<think>\n", "Bamako", "Bamako", None),
    ],
)
def test_supplied_text_is_split_only_at_its_own_trace(model_pair, prompt, response, text, reasoning):
    (generation,) = hl.generate(model_pair[0], [prompt], hl.Sampling(samples=0), responses=[response])
    assert (generation.answer.text, generation.answer.reasoning) == (text, reasoning)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["<think>", "a", "\n"], None),
        (["<think>", "a", "</think", ">\n", "\n"], None),
        (["<think>", "a", "</think", ">\n", "b", "\n"], 5),
        (["<think>", "a", "</think", ">b", "\n"], 4),
        (["<think>", "a", "</think>", "b\n"], None),
        (["<think>", "a", "</think>", "b\n", "c"], 4),
        (["<think>", "a", "</think>", "\n", "<eos>"], 4),
    ],
)
def test_stop_rule_with_tokens_that_span_a_tag(texts, expected):
    model = SimpleNamespace(vocabulary_size=EOS + 1, end_tokens={EOS})
    model.decode_token_name = lambda token: "<eos>" if token == EOS else texts[token]
    model.decode_token = lambda token: "" if token == EOS else texts[token]
    tokens = [EOS if text == "<eos>" else index for index, text in enumerate(texts)]
    assert StopRule(model, hl.Sampling()).find_answer_length(tokens, False) == expected
