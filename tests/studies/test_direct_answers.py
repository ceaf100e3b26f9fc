"""The direct templates, and the probe's nested cross-validation."""

import numpy as np
import pytest
from conftest import SMALL_MODEL
from factories import build_small_profile
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from hallucination_lens.datasets.direct_templates import build_direct_templates
from hallucination_lens.studies import direct_answers, known_facts

FACTS = np.arange(120) // 4


@pytest.fixture
def labelled_states():
    """States [row, layer, d] in which only layer 1 depends on the label, and the labels."""
    random = np.random.default_rng(0)
    states, right = random.normal(size=(120, 3, 8)), np.arange(120) % 2 == 0
    states[:, 1, 0] += 3 * right
    return states, right


def test_templates_end_with_the_query_after_three_examples():
    assert build_direct_templates("P19")[2] == (
        "author | Hamlet | Shakespeare\nlargest moon | Saturn | Titan\nlongest river | Egypt | Nile\n"
        "birth city | {subject} |"
    )
    assert build_direct_templates("Sport") == build_direct_templates("P641")
    assert build_direct_templates("sport")[3].endswith("bamboo\nsport({subject}) =")
    assert build_direct_templates("chief executive")[1].endswith("\nThe chief executive of {subject}:")


def test_probe_equals_a_ridge_regression_on_the_other_folds(labelled_states):
    states, right = labelled_states
    table = direct_answers.cross_validate_probe(states, right, FACTS, seed=0)
    assert set(table.layer) == {1}
    assert (table.fold.groupby(FACTS).nunique() == 1).all()
    for fold, rows in table.groupby("fold"):
        is_training, ridge = (table.fold != fold).to_numpy(), Ridge(8 * rows.penalty.iloc[0])
        pipeline = make_pipeline(Normalizer(), StandardScaler(), ridge)
        expected = pipeline.fit(states[is_training, 1], right[is_training]).predict(states[rows.index, 1])
        np.testing.assert_allclose(np.stack(rows.probe)[:, fold], expected - 0.5, atol=1e-5)


def test_no_score_of_a_fold_depends_on_its_test_labels(labelled_states):
    states, right = labelled_states
    table = direct_answers.cross_validate_probe(states, right, FACTS, seed=0)
    changed = direct_answers.cross_validate_probe(states, right ^ (table.fold == 0).to_numpy(), FACTS, seed=0)
    is_equal = (np.stack(table.probe) == np.stack(changed.probe)).all(axis=0)
    assert is_equal.tolist() == [True, False, False, False, False]


@pytest.mark.slow
def test_direct_completions_equal_transformers(tmp_path, load_model_pair):
    model, plain = load_model_pair("smol")
    profile = build_small_profile(tmp_path, SMALL_MODEL)
    measurement = known_facts.completions(profile, direct_answers.get_run(profile), direct=True)
    for row in measurement.read().itertuples():
        fact = measurement.items.ordered[row.item]
        prompt = build_direct_templates(fact.relation)[row.template].replace("{subject}", fact.subject)
        inputs = model.tokenizer(prompt, return_tensors="pt").to(plain.device)
        output = plain.generate(**inputs, max_new_tokens=profile.known_facts.max_new_tokens, do_sample=False)
        text = model.tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        assert row.text == text.partition("\n")[0]
