"""Detectors that declare inputs or a fit step, against plain transformers and scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from tiny_models import FAMILIES

import hallucination_lens as hl
from hallucination_lens import detectors
from hallucination_lens.detectors import inputs

PROMPTS = ["A longer first prompt:", "Second:", "Second:"]
SAMPLING = hl.Sampling(samples=2, max_new_tokens=4)


@pytest.fixture(autouse=True)
def restore_registry(monkeypatch):
    monkeypatch.setattr("hallucination_lens.detectors.registry.DETECTORS", dict(detectors.DETECTORS))


def register_recorder(name="recorder", **declaration):
    """Register a detector whose score is the index of its argument in the returned list."""
    received = []

    def record(generation):
        received.append(generation)
        return len(received) - 1

    record.__name__ = name
    hl.detector(**declaration)(record)
    return received


@pytest.mark.parametrize("attention", [(), [1, -1]])
@pytest.mark.parametrize("responses", [None, ["a\nb", "<think>so</think>yes", "c"]])
def test_declared_inputs_equal_transformers(load_model_pair, attention, responses):
    model, plain = load_model_pair("llama")
    received = register_recorder(prompt=True, layers=[0, -2], attention=attention)
    generations = hl.generate(model, PROMPTS, SAMPLING, responses=responses)
    scores = hl.score(generations, model=model, prompts=PROMPTS)
    for prompt, generation, index in zip(PROMPTS, generations, scores.recorder, strict=True):
        actual, answer = received[int(index)], generation.answer
        tokens = torch.tensor([[*model.encode(prompt), *answer.reasoning_token_ids, *answer.token_ids]])
        expected = plain(tokens.to(plain.device), output_hidden_states=True, output_attentions=True)
        assert (actual.prompt, actual.answer, actual.samples, actual.model) == (prompt, answer, (), None)
        assert (list(actual.hidden_states), list(actual.attention)) == ([0, -2], list(attention))
        for layer in (0, -2):
            states, count = expected.hidden_states[layer][0].cpu(), len(answer.token_ids)
            np.testing.assert_allclose(actual.hidden_states[layer], states[-count:], atol=1e-3)
            np.testing.assert_allclose(actual.prompt_states[layer], states[-count - 1], atol=1e-3)
        for layer in attention:
            np.testing.assert_allclose(
                actual.attention[layer], expected.attentions[layer][0].cpu(), atol=1e-4
            )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("max_prefix_bytes", [2**28, 1000])
def test_patterns_after_a_shared_prefix_equal_transformers(
    load_model_pair, monkeypatch, family, max_prefix_bytes
):
    monkeypatch.setattr("hallucination_lens.methods.attention.MAX_PREFIX_PATTERN_BYTES", max_prefix_bytes)
    model, plain = load_model_pair(family)
    prompts = ["A shared start: one", "A shared start: another", "A shared start:"]
    follow_ups = {"first": "?!", "second": " Sure?"}
    received = {
        name: register_recorder(name, attention="all", follow_up=text, model=True)
        for name, text in follow_ups.items()
    }
    hl.score(hl.generate(model, prompts, SAMPLING), list(received), model=model, prompts=prompts)
    for name, text in follow_ups.items():
        assert len(received[name]) == len(prompts)
        for actual in received[name]:
            tokens = [*actual.prompt_ids, *actual.answer.token_ids]
            expected = plain(torch.tensor([tokens], device=plain.device), output_attentions=True)
            patterns = np.stack(list(actual.attention.values()))
            np.testing.assert_allclose(patterns, torch.cat(expected.attentions).cpu(), atol=1e-4)
            logits = plain(torch.tensor([tokens + model.encode(text)], device=plain.device)).logits[0, -1:]
            actual_logits = model.readout(torch.tensor(actual.follow_up_state)[None])
            torch.testing.assert_close(actual_logits, logits, atol=2e-3, rtol=0)


def test_hooks_see_each_token_of_a_shared_prefix_once(load_model_pair):
    model, calls = load_model_pair("llama")[0], []
    prompts = ["abcX", "abcY"]
    generations = hl.generate(model, prompts, SAMPLING, responses=[[40], [40]])
    register_recorder(attention=[0])

    def record_nodes(activation, nodes):
        calls.append((nodes.position.tolist(), nodes.ends_prompt.nonzero().flatten().tolist()))

    model = model.with_hooks({"blocks.0.hook_mlp_out": record_nodes})
    hl.score(generations, ["recorder"], model=model, prompts=prompts)
    assert calls == [([0, 1, 2], []), ([3, 4, 3, 4], [0, 2])]


def test_each_detector_gets_only_its_own_inputs(load_model_pair):
    model, _ = load_model_pair("llama")
    whole = register_recorder("whole", attention=0, samples=True)
    reduced = register_recorder("reduced", attention="all", reduce_attention=lambda p: p.diagonal(0, 1, 2))
    with_model = register_recorder("with_model", model=True, prompt=True)
    hl.score(hl.generate(model, [[40, 41]], SAMPLING), model=model, prompts=[[40, 41]])
    assert (len(whole[0].samples), whole[0].prompt, list(reduced[0].attention)) == (2, None, [0, 1, 2])
    np.testing.assert_array_equal(reduced[0].attention[0], whole[0].attention[0].diagonal(0, 1, 2))
    assert (with_model[0].model, with_model[0].prompt_ids, with_model[0].prompt) == (model, (40, 41), "IJ")
    with pytest.raises(hl.LensError, match=r"reads layer 1, but declared \[0\]"):
        whole[0].attention[1]


def test_model_runs_only_for_declared_inputs(load_model_pair, monkeypatch):
    model, _ = load_model_pair("llama")
    generations = hl.generate(model, PROMPTS, SAMPLING)
    register_recorder("all_states", layers="all")
    received = register_recorder(prompt=True)
    monkeypatch.setattr(inputs, "stream_attention", None)
    hl.score(generations, ["all_states"], model=model, prompts=PROMPTS)
    monkeypatch.setattr(inputs, "stream_states", None)
    hl.score(generations, ["recorder", "eigenscore"], model=model, prompts=PROMPTS)
    assert [generation.prompt for generation in received] == PROMPTS


def test_fit_is_cross_validated_by_group(load_model_pair):
    (generation,) = hl.generate(load_model_pair("llama")[0], ["a"], SAMPLING)
    random, training_sets = np.random.default_rng(0), []
    features = np.column_stack([np.arange(66), random.normal(size=66)])
    wrong = features[:, 1] + random.normal(size=66) > 0

    def fit(values, labels):
        training_sets.append(values[:, 0].astype(int))
        return LogisticRegression().fit(values, labels).decision_function

    @hl.detector(prompt=True, fit=fit)
    def probe(generation):
        return features[int(generation.prompt)]

    labels, prompts, groups = [*wrong[:60], *[None] * 6], map(str, range(66)), np.arange(66) // 3
    scores = hl.score([generation] * 66, ["probe"], prompts=prompts, wrong=labels, groups=groups).probe
    held_out_sets = [np.setdiff1d(np.arange(60), rows) for rows in training_sets[:5]] + [np.arange(60, 66)]
    assert sorted(np.concatenate(held_out_sets)) == list(range(66))
    assert len(training_sets[5]) == 60
    for training, held_out in zip(training_sets, held_out_sets, strict=True):
        assert not set(groups[training]) & set(groups[held_out])
        classifier = LogisticRegression().fit(features[training], wrong[training])
        np.testing.assert_allclose(scores[held_out], classifier.decision_function(features[held_out]))


def test_missing_and_invalid_arguments_are_reported(load_model_pair):
    model, _ = load_model_pair("llama")
    generations = hl.generate(model, PROMPTS, SAMPLING) * 4
    register_recorder(layers=4)
    register_recorder("trained", fit=lambda features, wrong: LogisticRegression())
    with pytest.warns(UserWarning, match="omitted"):
        assert tuple(hl.score(generations)) == detectors.BUILT_IN
    for message, (name, arguments) in {
        "model=, prompts=": ("recorder", {}),
        "from 0 to 3": ("recorder", {"model": model, "prompts": PROMPTS * 4}),
        "fewer prompts": ("energy", {"prompts": PROMPTS}),
        "more prompts": ("energy", {"prompts": PROMPTS * 5}),
        "groups=": ("trained", {"wrong": [True, False] * 6}),
        "True, False or None": ("trained", {"wrong": ["no"] * 12, "groups": range(12)}),
        "0 right": ("trained", {"wrong": [True] * 12, "groups": range(12)}),
        "wrong has 10": ("trained", {"wrong": [True, False] * 5, "groups": range(10)}),
        "decision_function": ("trained", {"wrong": [True, False] * 6, "groups": range(12)}),
    }.items():
        with pytest.raises(hl.LensError, match=message):
            hl.score(generations, [name], **arguments)


@pytest.mark.parametrize(
    "declaration",
    [
        *({"layers": 0.5}, {"attention": True}, {"layers": "last"}),
        *({"reduce_attention": sum}, {"fit": 1}, {"follow_up": True}),
    ],
    ids=str,
)
def test_invalid_declarations_are_rejected(declaration):
    with pytest.raises(hl.LensError, match=next(iter(declaration))):
        hl.detector(**declaration)


def test_greedy_only_lists_the_built_in_detectors_without_samples():
    assert detectors.GREEDY_ONLY == ("perplexity", "energy", "sequence_likelihood", "answer_length")
