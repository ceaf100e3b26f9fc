"""Every score against a value that is computed independently."""

from math import exp, log, log10

import numpy as np
import pandas as pd
import pytest
import torch

import hallucination_lens as hl
from hallucination_lens import detectors
from hallucination_lens.detectors import semantic
from hallucination_lens.generation import gram_matrix
from hallucination_lens.measurements.generation_rows import read_generations, serialize_generation
from hallucination_lens.utils.paths import get_data_directory

CASES = pd.read_csv(get_data_directory() / "published" / "inside_cases.csv")


def build_answer(text, *log_probs):
    return hl.Answer(
        text, tuple(text.encode()[: len(log_probs)]), log_probs, True, energy=-12.5, top_log_prob=-0.25
    )


def build_generation():
    # Centred over d = 4 features, the first two embeddings are equal and the third is orthogonal.
    embeddings = np.array([[6.0, 4, 5, 5], [1, -1, 0, 0], [0, 0, 2, -2]])
    samples = (
        build_answer("red fox", -1, -2),
        build_answer("red fox", -1, -2),
        build_answer("a red old fox", -3, -3, -6),
    )
    return hl.Generation(build_answer("fox", -0.5, -1, -3), samples, gram_matrix(embeddings), 4, embeddings)


def test_each_detector_equals_its_closed_form_value():
    # The Gram matrix is [[2, 2, 0], [2, 2, 0], [0, 0, 8]] / 3, with eigenvalues 8/3, 4/3 and 0.
    share = 8**0.5 / (8**0.5 + 2)
    assert hl.score([build_generation()]).iloc[0].to_dict() == pytest.approx(
        {
            "perplexity": 1.5,
            "energy": -12.5,
            "ln_entropy": (1.5 + 1.5 + 4) / 3,
            "lexical_similarity": -(1 + 2 / 3 + 2 / 3) / 3,
            "eigenscore": (log10(8 / 3 + 0.001) + log10(4 / 3 + 0.001) - 3) / 3,
            "sequence_likelihood": 4.5,
            "answer_length": 3,
            "distinct_samples": 2,
            "effective_rank": exp(-share * log(share) - (1 - share) * log(1 - share)),
            "combined": 4.5 * (1 - (2 / 3 + 2 / 3 + 2 / 5) / 3 + 0.1),
        }
    )


def test_paper_form_equals_the_log_determinant():
    embeddings = np.random.default_rng(0).normal(size=(5, 40))
    sigma = embeddings @ (np.eye(40) - np.ones((40, 40)) / 40) @ embeddings.T
    expected = np.linalg.slogdet(sigma + 0.001 * np.eye(5))[1] / 5
    assert hl.eigenscore(embeddings, form="paper") == pytest.approx(expected)


@pytest.mark.parametrize("case", range(len(CASES)))
def test_eigenscore_matches_the_published_cases(case):
    eigenvalues = CASES.filter(like="lambda").iloc[case].to_numpy() - 0.001
    random, width = np.random.default_rng(case), 4096
    # Directions orthogonal to each other and to the all-ones vector, mixed and given random offsets.
    directions = np.linalg.qr(np.c_[np.ones(width), random.normal(size=(width, 10))]).Q[:, 1:].T
    mixing = np.linalg.qr(random.normal(size=(10, 10))).Q
    embeddings = mixing @ (np.sqrt(eigenvalues * (width - 1))[:, None] * directions) + random.normal(
        size=(10, 1)
    )
    assert hl.eigenscore(embeddings) == pytest.approx(CASES.eigenscore[case], abs=0.01)


def test_bfloat16_states_with_huge_outliers_equal_a_float64_reference():
    states = torch.randn(4, 512, generator=torch.Generator().manual_seed(0))
    states[:, 7] += 30_000
    states = states.bfloat16()[[0, 0, 0, 1, 1, 2, 2, 2, 3, 3]]
    expected = np.linalg.slogdet(np.cov(states.double().numpy()) + 0.001 * np.eye(10))[1] / 10 / log(10)
    assert hl.eigenscore(states) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("embeddings", [np.ones((1, 8)), np.ones(8), np.full((3, 8), np.nan)])
def test_eigenscore_rejects_invalid_embeddings(embeddings):
    with pytest.raises(hl.LensError):
        hl.eigenscore(embeddings)


def test_one_token_answers_are_embedded_at_their_token(load_model_pair):
    model, plain = load_model_pair("llama")
    prompt = model.encode("Q")
    (generation,) = hl.generate(model, [prompt], hl.Sampling(temperature=3, max_new_tokens=1))
    batch = torch.tensor([[*prompt, *sample.token_ids] for sample in generation.samples], device=plain.device)
    states = plain(batch, output_hidden_states=True).hidden_states[2][:, -1]
    assert hl.score([generation]).distinct_samples[0] > 1
    assert hl.score([generation]).eigenscore[0] == pytest.approx(hl.eigenscore(states), abs=1e-4)


def test_scores_are_equal_after_serialization(load_model_pair):
    generations = hl.generate(
        load_model_pair("llama")[0], ["a", "b"], hl.Sampling(temperature=1, max_new_tokens=3)
    )
    stored = read_generations(pd.DataFrame(map(serialize_generation, generations)))
    for before, after in zip(generations, stored, strict=True):
        assert [(s.text, s.token_ids, s.finished) for s in (before.answer, *before.samples)] == [
            (s.text, s.token_ids, s.finished) for s in (after.answer, *after.samples)
        ]
    pd.testing.assert_frame_equal(hl.score(stored), hl.score(generations), rtol=1e-3)
    with pytest.raises(hl.LensError, match=r"hl\.generate"):
        _ = stored[0].embeddings


def test_registered_detector_adds_a_column(monkeypatch):
    monkeypatch.setattr("hallucination_lens.detectors.registry.DETECTORS", dict(detectors.DETECTORS))

    @hl.detector
    def least_likely_token(generation):
        return -min(generation.answer.log_probs)

    assert hl.score([build_generation()]).least_likely_token[0] == 3
    with pytest.raises(hl.LensError, match="built-in"):
        hl.detector(detectors.energy)


def test_score_rejects_missing_samples_and_unknown_detectors():
    with pytest.raises(hl.LensError, match="samples=2"):
        hl.score([build_generation().first(1)])
    with pytest.raises(hl.LensError, match="no detector 'eigen'"):
        hl.score([build_generation()], ["eigen"])


def test_semantic_entropy_equals_its_closed_form_value():
    samples = [
        build_answer("Paris", log(0.4)),
        build_answer("in Paris", log(0.2), log(0.2)),
        build_answer("Lyon", log(0.2)),
    ]
    actual = semantic.compute_semantic_entropy(
        samples, lambda first, second: "Paris" in first and "Paris" in second
    )
    assert actual == pytest.approx(-0.75 * log(0.75) - 0.25 * log(0.25))


def test_sentsar_equals_its_closed_form_value():
    samples = [build_answer("a", log(0.5)), build_answer("bb", log(0.2), log(0.5))]
    expected = -(log(0.5 + 0.3 * 0.1 / 0.001) + log(0.1 + 0.3 * 0.5 / 0.001)) / 2
    assert semantic.compute_sentsar(samples, np.array([[1, 0.3], [0.3, 1]])) == pytest.approx(expected)


def test_bertscore_equals_its_closed_form_value():
    special, first, second = [0, 0, 1], [1, 0, 0], [0.6, 0.8, 0]
    actual = semantic.compute_bertscore(
        np.array([special, first, special]), np.array([special, first, second, special])
    )
    assert actual == pytest.approx(2 * 1 * 0.8 / (1 + 0.8))
