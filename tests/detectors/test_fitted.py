import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

import hallucination_lens as hl
from hallucination_lens.detectors import fitted


def simulate_features(count, seed):
    """One narrow feature and one direction of a wide one decide the true probability."""
    random = np.random.default_rng(seed)
    features = {"likelihood": random.normal(5, 3, (count, 2)), "probe": random.normal(1, 2, (count, 40))}
    true_probabilities = expit((features["likelihood"][:, 0] - 5) / 3 + (features["probe"][:, 7] - 1) / 2)
    return features, random.random(count) < true_probabilities, true_probabilities


def test_saved_detector_recovers_the_true_probabilities(tmp_path):
    (features, wrong, _), (new_features, _, true_probabilities) = (
        simulate_features(3000, 0),
        simulate_features(500, 1),
    )
    hl.FittedDetector.fit(features, wrong, np.arange(3000), {"model": "m"}).save(tmp_path / "d.json")
    assert (
        np.abs(hl.FittedDetector.load(tmp_path / "d.json").stack(new_features) - true_probabilities).mean()
        < 0.05
    )


def test_format_1_file_loads(tmp_path):
    (tmp_path / "d.json").write_text(
        '{"format": 1, "settings": {}, "held_out_probabilities": [0.2], "held_out_wrong": [false], "stack": '
        '{"groups": ["probe"], "reductions": {"probe": {"weights": [1, 2], "bias": 1}}, '
        '"final": {"weights": [0.5], "bias": -3}}}'
    )
    assert hl.FittedDetector.load(tmp_path / "d.json").stack({"probe": np.array([[1, 2]])}) == [0.5]


def test_cross_validation_does_not_leak_within_a_passage():
    random, passages = np.random.default_rng(0), np.repeat(np.arange(150), 4)
    features, wrong = (
        {"probe": random.normal(size=(150, 300))[passages]},
        (random.random(150) < 0.5)[passages],
    )
    assert roc_auc_score(wrong, fitted.predict_held_out(features, wrong, passages)) < 0.62
    assert roc_auc_score(wrong, fitted.predict_held_out(features, wrong, np.arange(600))) > 0.9


def test_fit_rejects_too_few_labels_of_a_class():
    features, _, _ = simulate_features(20, 0)
    with pytest.raises(hl.LensError, match="16 right and 4 wrong"):
        hl.FittedDetector.fit(features, np.arange(20) < 4, np.arange(20), {})


def test_threshold_is_the_highest_whose_upper_bound_passes():
    probabilities = np.linspace(0, 1, 300)
    wrong = np.random.default_rng(0).random(300) < probabilities
    bounds = [
        binomtest(wrong[:n].sum(), n, alternative="less").proportion_ci(0.9).high for n in range(1, 301)
    ]
    assert (
        fitted.find_abstention_threshold(probabilities, wrong, 0.2)
        == probabilities[np.less_equal(bounds, 0.2)][-1]
    )
    assert fitted.find_abstention_threshold(probabilities, wrong, 0.01) is None
