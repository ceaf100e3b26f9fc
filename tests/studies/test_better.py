"""The experiments with fitted detectors."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import hallucination_lens as hl
from hallucination_lens.studies import better


@pytest.mark.slow
def test_predictions_do_not_depend_on_test_labels():
    random = np.random.default_rng(0)
    table = better.read_predictions(hl.load_profile("book")).groupby("set").head(60).reset_index(drop=True)
    table["curves"] = list(random.normal(size=(len(table), 6)))
    table["states"] = list(random.normal(size=(len(table), 3, 4)))
    flipped_table = table.assign(wrong=table.wrong ^ ~table.development)
    before, after = (
        pd.DataFrame(dict(better.predict_experiments(rows, seed=0))) for rows in (table, flipped_table)
    )
    assert before["fitted"].notna().all()
    pd.testing.assert_frame_equal(before, after)
    assert table.groupby("group").development.nunique().max() == 1


def test_predict_splits_fills_only_the_test_rows_of_trainable_splits():
    values = np.random.default_rng(0).normal(size=(80, 1))
    answers = pd.DataFrame({"wrong": values[:, 0] > 0, "group": range(80)})
    splits = [(answers.group < 40, answers.group >= 60), (np.arange(4), np.arange(40, 60))]
    probabilities = better.predict_splits(answers, {"likelihood": values}, ["likelihood"], splits)
    assert np.isnan(probabilities[:60]).all()
    assert roc_auc_score(answers.wrong[60:], probabilities[60:]) == 1


@pytest.mark.slow
def test_read_features_reproduces_a_shipped_experiment_without_readings():
    profile = hl.load_profile("book")
    answers, features = better.read_predictions(profile), better.read_features(profile)
    assert list(features) == ["likelihood", "samples"]
    split = answers.development, ~answers.development
    probabilities = better.predict_splits(answers, features, ["samples"], [split])
    np.testing.assert_allclose(probabilities, answers["only samples"], atol=1e-3)
