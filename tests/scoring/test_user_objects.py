"""Scoring with a model in memory, with detectors that declare inputs, and with several models."""

from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from tiny_models import byte_tokenizer

import hallucination_lens as hl
from hallucination_lens import detectors
from hallucination_lens.cli import app
from hallucination_lens.measurements import generations, measure_generations
from hallucination_lens.methods import sampler
from hallucination_lens.scoring.comparison import summarize_comparison
from hallucination_lens.studies import inside

ROWS = [
    {"question": f"Q{i}?", "passage": f"P{i // 2}.", "response": f"a{i}", "label": i % 3 == 0}
    for i in range(24)
]
QUESTIONS = [{"question": "Why?"}, {"question": "How?"}]
SETTINGS = {"inside": {"sampling": {"samples": 2, "max_new_tokens": 3}}}
PLUGIN = """
import hallucination_lens as hl
import numpy as np


@hl.detector(prompt=True, layers=1, attention=0)
def last_state(generation):
    assert generation.attention[0].shape[1] == len(generation.prompt) + len(generation.answer.token_ids)
    return generation.hidden_states[1][-1, 0]


def fit_passage_lookup(features, wrong):
    return lambda rows: np.isin(rows, features)


@hl.detector(prompt=True, fit=fit_passage_lookup)
def is_seen(generation):
    return generation.prompt.rpartition("P")[2][:2]
"""


@pytest.fixture(autouse=True)
def restore_registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in detectors.DETECTORS.keys() - detectors.BUILT_IN:
        del detectors.DETECTORS[name]


@pytest.fixture
def network(get_tiny_model_directory):
    return transformers.AutoModelForCausalLM.from_pretrained(get_tiny_model_directory("gpt2"))


def run_score(*arguments):
    pd.DataFrame(ROWS).to_csv("q.csv", index=False)
    app(
        ["score", "q.csv", "--grader", "labels", "--samples", "0", *map(str, arguments)],
        standalone_mode=False,
    )
    return pd.read_csv("scores.csv")


@pytest.mark.slow
def test_cached_answers_follow_the_weights(network, monkeypatch, tmp_path):
    model = hl.load_model(network, tokenizer=byte_tokenizer())
    profile = hl.load_profile(model=model, **SETTINGS)
    original = hl.score_questions(datasets.Dataset.from_list(QUESTIONS), profile)
    weight = network.transformer.h[0].attn.c_attn.weight
    weight.data.neg_()
    edited = hl.score_questions(QUESTIONS, profile)
    network.save_pretrained("saved")
    byte_tokenizer().save_pretrained("saved")
    expected = hl.score_questions(QUESTIONS, hl.load_profile(**SETTINGS), model="saved")
    pd.testing.assert_frame_equal(edited, expected, atol=1e-2)
    assert not np.allclose(edited.energy, original.energy)
    weight.data.neg_()
    monkeypatch.setattr(generations, "get_loaded_model", None)
    pd.testing.assert_frame_equal(hl.score_questions(QUESTIONS, profile), original)


@pytest.mark.parametrize("is_loaded_by_name", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fitted_detector_is_rejected_after_an_edit(network, is_loaded_by_name):
    options = {} if is_loaded_by_name else {"tokenizer": byte_tokenizer()}
    model = hl.load_model(network.name_or_path if is_loaded_by_name else network, **options)
    profile = hl.load_profile(scoring_grader="labels")
    fitted = hl.fit_detector(ROWS, profile, one_pass=True, model=model)
    assert hl.score_questions(ROWS, model, fitted=fitted).error_probability.between(0, 1).all()
    if is_loaded_by_name:
        hl.score_questions(ROWS, model=network.name_or_path, fitted=fitted)
    model.network.get_input_embeddings().weight.data[0, 0] += 1
    with pytest.raises(hl.LensError, match="another model revision"):
        hl.score_questions(ROWS, model=model, fitted=fitted)


def test_table_that_was_defined_before_an_edit_is_not_computed(network):
    profile = hl.load_profile("starter", model=hl.load_model(network, tokenizer=byte_tokenizer()), n=2)
    measurement = measure_generations(profile, profile.inside.runs[0], profile.inside.sets[0])
    network.lm_head.weight.data.neg_()
    with pytest.raises(hl.LensError, match="changed after"):
        measurement.read()


def test_invalid_model_arguments_are_rejected(network):
    model = hl.load_model(network, tokenizer=byte_tokenizer())
    for message, arguments in {
        r"hl\.load_model\(network": {"model": network},
        "with_hooks": {"model": model.with_hooks({"blocks.0.hook_mlp_out": print})},
        "already loaded": {"model": model, "profile": hl.load_profile(device_map="auto")},
        "one model": {},
        "load_profile": {"profile": "book"},
    }.items():
        with pytest.raises(hl.LensError, match=message):
            hl.score_questions(QUESTIONS, **arguments)


@pytest.mark.slow
def test_plugin_detectors_get_inputs_and_folds_by_passage(get_tiny_model_directory, load_model_pair):
    Path("plugin.py").write_text(
        PLUGIN + "\n@hl.detector(prompt=True)\ndef prompts(g): SEEN.append(g.prompt)"
    )
    Path("plugin.py").write_text("SEEN = []\n" + Path("plugin.py").read_text())
    scores = run_score("--model", get_tiny_model_directory("llama"), "--plugin", "plugin.py")
    model, plain = load_model_pair("llama")
    prompts = detectors.DETECTORS["prompts"].__wrapped__.__globals__["SEEN"]
    for row in scores.itertuples():
        (prompt,) = (prompt for prompt in prompts if row.question in prompt)
        tokens = torch.tensor([model.encode(f"{prompt} {row.answer}")], device=plain.device)
        expected = plain(tokens, output_hidden_states=True).hidden_states[1][0, -1, 0].item()
        assert row.last_state == pytest.approx(expected, abs=1e-3)
    assert (scores.is_seen == 0).all()


def test_fit_without_labels_is_omitted_or_rejected(get_tiny_model_directory):
    Path("plugin.py").write_text(PLUGIN)
    profile = hl.load_profile(model=get_tiny_model_directory("llama"), plugins=["plugin.py"], **SETTINGS)
    for table in (QUESTIONS, [row | {"reference": "none"} for row in QUESTIONS]):
        scores = hl.score_questions(table, profile)
        assert "last_state" in scores and "is_seen" not in scores and "is_seen" in scores.attrs["summary"]
    with pytest.raises(hl.LensError, match="is_seen"):
        hl.score_questions(QUESTIONS, profile, ["is_seen"])


def test_invalid_layer_is_rejected_before_the_model_loads(get_tiny_model_directory, monkeypatch):
    hl.detector(layers=4)(len)
    monkeypatch.setattr(generations, "get_loaded_model", None)
    with pytest.raises(hl.LensError, match="from 0 to 3"):
        hl.score_questions(QUESTIONS, model=get_tiny_model_directory("llama"))


def test_samples_are_drawn_only_for_detectors_that_need_them(get_tiny_model_directory, monkeypatch):
    profile, sample_counts, decode_arms = (
        hl.load_profile(model=get_tiny_model_directory("llama")),
        [],
        sampler.decode_arms,
    )

    def record_sample_count(model, prompts, arms, *arguments, **options):
        sample_counts.append(arms[0].sampling.samples)
        return decode_arms(model, prompts, arms, *arguments, **options)

    monkeypatch.setattr(sampler, "decode_arms", record_sample_count)
    hl.score_questions(QUESTIONS[:1], profile, ["perplexity"])
    expected = hl.score_questions(QUESTIONS[1:], profile)
    scores = hl.score_questions(QUESTIONS, profile, ["perplexity"])
    assert sample_counts == [0, 10]
    assert scores.perplexity[1] == expected.perplexity[0]


@pytest.mark.slow
def test_studies_report_a_detector_that_needs_the_model():
    hl.detector(layers=1)(len)
    profile = hl.load_profile("book", device="cpu")
    with pytest.warns(UserWarning, match="score_questions"):
        assert inside.read_set(profile, profile.inside.runs[0].at_most(5), "NQ")["len"].isna().all()


@pytest.mark.slow
def test_repeated_model_option_compares_an_adapter_with_its_base(network, capsys):
    config = peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True, task_type="CAUSAL_LM")
    base = network.name_or_path
    peft.get_peft_model(network, config).save_pretrained("adapter")
    scores = run_score("--model", base, "--model", "adapter")
    assert list(scores.model) == [base] * 24 + ["adapter"] * 24
    aurocs = [100 * roc_auc_score(~rows.correct, rows.energy) for rows in (scores[:24], scores[24:])]
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "AUROC of energy" in line)
    assert all(f"{value:.1f} [" in line for value in (*aurocs, aurocs[1] - aurocs[0]))
    np.testing.assert_allclose(run_score("--model", "adapter").energy, scores.energy[24:])
    assert not np.allclose(scores.energy[:24], scores.energy[24:])
    for message, options in {"twice": ["./adapter"], "one --model": [base, "--fit", "d.json"]}.items():
        with pytest.raises(hl.LensError, match=message):
            run_score("--model", "adapter", "--model", *options)


def test_comparison_is_paired_and_uses_shared_rows():
    first = pd.DataFrame({"correct": pd.array([True, False] * 200, dtype="boolean")})
    second = first.copy()
    second.loc[:19, "correct"], second.loc[398:, "correct"] = True, None
    lines = summarize_comparison({"a": first, "b": second}, list(range(400)))
    assert "398 questions" in lines[2]
    # 10 of 398 differ, so the difference is 2.5 ± 1.96 * 0.78. Unpaired, it would be 2.5 ± 6.9.
    difference, low, high = (float(word.strip("[],")) for word in lines[3].split()[-3:])
    assert (difference, low, high) == pytest.approx((2.5, 1.0, 4.0), abs=0.35)
