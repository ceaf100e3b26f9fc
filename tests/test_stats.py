import tracemalloc
from itertools import permutations

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from hallucination_lens.claims.records import Claim
from hallucination_lens.errors import LensError
from hallucination_lens.stats import (
    MIN_GROUP_COUNT,
    Bootstrap,
    Estimate,
    best_threshold,
    held_out_verdicts,
    stack,
)

RANDOM = np.random.default_rng(0)
GROUPS = RANDOM.integers(40, size=300)
WRONG = RANDOM.random(300) < 0.4
SCORES = (WRONG + RANDOM.normal(size=300)).round(1)  # with ties
OTHER = SCORES + RANDOM.normal(size=300)


@pytest.mark.parametrize("draw", [0, 1, 500])
def test_each_draw_equals_scipy_and_scikit_learn_on_that_resample(draw):
    bootstrap = Bootstrap(GROUPS)
    rows = np.repeat(np.arange(300), bootstrap.counts[bootstrap.groups, draw].astype(int))
    is_selected = rows[OTHER[rows] > 0]
    assert bootstrap.auroc(SCORES, WRONG).draws[draw] == pytest.approx(
        100 * roc_auc_score(WRONG[rows], SCORES[rows])
    )
    assert bootstrap.auroc(SCORES, WRONG, OTHER > 0).draws[draw] == pytest.approx(
        100 * roc_auc_score(WRONG[is_selected], SCORES[is_selected])
    )
    assert bootstrap.pearson(SCORES, OTHER).draws[draw] == pytest.approx(
        stats.pearsonr(SCORES[rows], OTHER[rows])[0]
    )
    assert bootstrap.mean(np.c_[SCORES, OTHER], OTHER > 0).draws[draw] == pytest.approx(
        [SCORES[is_selected].mean(), OTHER[is_selected].mean()]
    )


def test_spearman_equals_scipy():
    assert Bootstrap(GROUPS).spearman(SCORES, OTHER).value == pytest.approx(stats.spearmanr(SCORES, OTHER)[0])


def test_the_interval_has_the_textbook_width_and_copies_within_a_group_do_not_narrow_it():
    width = np.ptp(Bootstrap(np.arange(300).repeat(10)).mean(OTHER.repeat(10)).interval)
    assert width == pytest.approx(2 * 1.96 * stats.sem(OTHER), rel=0.1)


def test_differences_are_paired():
    bootstrap = Bootstrap(GROUPS)
    assert (bootstrap.mean(SCORES + 1) - bootstrap.mean(SCORES)).interval == pytest.approx([1, 1])


def test_an_oracle_gets_100():
    assert f"{Bootstrap(GROUPS).auroc(WRONG, WRONG)}" == "100.0 [100.0, 100.0]"


def test_one_class_or_a_nan_score_is_explained_and_not_ranked():
    bootstrap = Bootstrap(GROUPS)
    assert f"{bootstrap.auroc(SCORES, np.zeros(300))}" == "n/a: no wrong answers"
    assert "NaN" in f"{bootstrap.held_out_accuracy(np.r_[np.nan, SCORES[1:]], WRONG)}"
    broken = bootstrap.auroc(np.r_[np.nan, SCORES[1:]], WRONG)
    assert f"{bootstrap.auroc(SCORES, WRONG) - broken}" == "n/a: 1 of the scores are NaN"


def test_the_threshold_maximises_the_geometric_mean():
    assert best_threshold([1, 2, 3, 4, 5, 6], [0, 0, 1, 0, 1, 1]) in (3, 5)
    assert best_threshold([1, 2, 3, 4], [0, 0, 1, 1]) == 3


def test_a_rows_verdict_does_not_depend_on_the_labels_of_its_own_fold():
    groups = np.arange(300)
    is_held_out = groups % 5 == 0
    before, after = (
        held_out_verdicts(SCORES, wrong, groups)
        for wrong in (WRONG, np.where(is_held_out, SCORES > 2, WRONG))
    )
    assert (before[is_held_out] == after[is_held_out]).all()
    assert (before == WRONG).mean() > 0.6


def test_an_auroc_within_strata_counts_only_their_own_pairs():
    strata, is_selected = GROUPS % 3, OTHER > -1
    pairs = (strata[:, None] == strata) & np.outer(WRONG & is_selected, ~WRONG & is_selected)
    wins = (np.sign(SCORES[:, None] - SCORES) + 1) / 2
    estimate = Bootstrap(GROUPS).auroc_within(strata, SCORES, WRONG, is_selected)
    assert estimate.value == pytest.approx(100 * wins[pairs].mean())


@pytest.mark.parametrize("group_count", [1, 2, 3, 9])
def test_too_few_groups_give_a_value_and_a_reason_but_no_interval(group_count):
    reason = f"[no interval: needs 10 independent groups, has {group_count}]"
    bootstrap = Bootstrap(GROUPS % group_count)
    assert f"{bootstrap.mean(SCORES)}" == f"{SCORES.mean():.1f} {reason}"
    assert f"{bootstrap.auroc(SCORES, WRONG)}" == f"{100 * roc_auc_score(WRONG, SCORES):.1f} {reason}"
    for estimate in (
        bootstrap.pearson(SCORES, OTHER),
        bootstrap.mean(SCORES).transform_draws(np.abs),
        Bootstrap(GROUPS).mean(SCORES) / bootstrap.mean(OTHER),
        bootstrap.held_out_accuracy(SCORES, WRONG),
        bootstrap.auroc_within(GROUPS % 2, SCORES, WRONG),
        Bootstrap(GROUPS).mean(SCORES) - Bootstrap(GROUPS).mean(OTHER, group_count > GROUPS),
    ):
        assert f"{estimate}".endswith(reason)
        assert Claim("It is finite", "yes", estimate, n=300, above=-1000).verdict == "undecided"


def test_an_auroc_has_no_interval_if_one_class_spans_too_few_groups():
    estimate = Bootstrap(GROUPS).auroc(SCORES, GROUPS < 2)
    assert f"{estimate}".endswith("[no interval: needs 5 groups with a wrong answer, has 2]")


def test_a_curve_has_no_interval_at_a_point_with_too_few_groups():
    curve = stack([Bootstrap(GROUPS).mean(SCORES, count > GROUPS) for count in (1, 40)])
    assert curve.value == pytest.approx([SCORES[GROUPS == 0].mean(), SCORES.mean()])
    assert np.isnan(curve.interval).tolist() == [[True, False], [True, False]]


def test_the_interval_at_the_minimum_group_count_has_a_coverage_of_90_percent():
    samples = np.random.default_rng(0).normal(size=(MIN_GROUP_COUNT, 2000))
    low, high = Bootstrap(range(MIN_GROUP_COUNT)).mean(samples).interval
    assert ((low < 0) & (high > 0)).mean() == pytest.approx(0.9, abs=0.02)


def test_batched_resamples_equal_one_draw_of_the_seeded_generator():
    values = np.random.default_rng(0).normal(size=1001)
    indices = np.random.default_rng([3, 1001]).integers(1001, size=(1000, 1001))
    bootstrap = Bootstrap(range(1001), seed=3)
    assert bootstrap.mean(values).draws[1:] == pytest.approx(values[indices].mean(axis=1))
    wrong, last = np.sin(values * 5) > 0, indices[-1]
    assert bootstrap.auroc(values, wrong).draws[-1] == pytest.approx(
        100 * roc_auc_score(wrong[last], values[last])
    )


@pytest.mark.slow
def test_statistics_of_100_000_rows_allocate_under_150_mb():
    scores = np.random.default_rng(0).normal(size=100_000)
    tracemalloc.start()
    try:
        bootstrap = Bootstrap(range(100_000))
        bootstrap.mean(scores)
        bootstrap.auroc(scores, np.sin(scores * 5) > 0)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 150e6


def test_a_ratio_and_a_transform_act_on_every_draw():
    assert (Estimate(np.array([6, 1])) / Estimate(np.array([3, 4]))).draws.tolist() == [2, 0.25]
    assert Estimate(np.array([4, 9])).transform_draws(np.sqrt).draws.tolist() == [2, 3]


def test_a_zero_width_interval_is_replaced_by_a_reason():
    bootstrap, suffix = Bootstrap(GROUPS), " [no interval: the resamples do not vary]"
    assert f"{bootstrap.auroc(WRONG, WRONG).drop_zero_width_interval()}" == "100.0" + suffix
    for value in (0.0, 0.1, 1.0):
        assert f"{bootstrap.mean(np.full(300, value)).drop_zero_width_interval()}" == f"{value}" + suffix
    for estimate in (bootstrap.auroc(SCORES, WRONG), Bootstrap(GROUPS % 3).mean(np.ones(300))):
        assert f"{estimate.drop_zero_width_interval()}" == f"{estimate}"


def test_mean_auroc_weights_strata_equally():
    strata = np.where(GROUPS < 10, "small", "large")
    expected = np.mean([roc_auc_score(WRONG[strata == s], SCORES[strata == s]) for s in ("small", "large")])
    assert Bootstrap(GROUPS).mean_auroc(strata, SCORES, WRONG).value == pytest.approx(100 * expected)


def compute_prr_by_enumeration(scores, wrong, max_rejection):
    def compute_area(order):
        steps = range(int(max_rejection * len(wrong)))
        return np.mean([1 - wrong[order][: len(wrong) - step].mean() for step in steps])

    random_area = 1 - wrong.mean()
    return (
        100 * (compute_area(scores.argsort()) - random_area) / (compute_area(wrong.argsort()) - random_area)
    )


def test_prr_equals_a_worked_example():
    # Accuracies with 4, 3, 2 and 1 rows: 1/2, 2/3, 1/2, 1. The oracle's: 1/2, 2/3, 1, 1. Random: 1/2.
    bootstrap, wrong = Bootstrap(range(4)), [False, True, False, True]
    assert bootstrap.prediction_rejection_ratio(range(4), wrong, max_rejection=1).value == pytest.approx(
        400 / 7
    )
    assert bootstrap.prediction_rejection_ratio(range(4), wrong).value == pytest.approx(100)
    assert bootstrap.prediction_rejection_ratio([3, 2, 1, 0], wrong).value == pytest.approx(-100)


@pytest.mark.parametrize(("draw", "max_rejection"), [(0, 0.5), (1, 0.5), (20, 1)])
def test_each_prr_draw_equals_enumeration_on_that_resample(draw, max_rejection):
    bootstrap, is_selected = Bootstrap(GROUPS, resamples=20), SCORES < 1.5
    rows = np.repeat(np.arange(300), bootstrap.counts[bootstrap.groups, draw] * is_selected)
    estimate = bootstrap.prediction_rejection_ratio(OTHER, WRONG, is_selected, max_rejection)
    expected = compute_prr_by_enumeration(OTHER[rows], WRONG[rows], max_rejection)
    assert estimate.draws[draw] == pytest.approx(expected)


def test_prr_averages_over_the_orders_of_ties():
    scores, wrong = np.array([0, 1, 1, 1, 2]), np.array([False, True, False, False, True])
    expected = [
        compute_prr_by_enumeration(scores + np.divide(o, 10), wrong, 1) for o in permutations(range(5))
    ]
    bootstrap = Bootstrap(range(5), resamples=1)
    estimate = bootstrap.prediction_rejection_ratio(scores, wrong, max_rejection=1)
    assert estimate.value == pytest.approx(np.mean(expected))
    assert bootstrap.prediction_rejection_ratio(np.ones(5), wrong).value == pytest.approx(0)


def test_undefined_prr_has_a_reason():
    estimate_prr = Bootstrap(range(3)).prediction_rejection_ratio
    assert str(estimate_prr([0, 1, 2], [True, True, True])) == "n/a: no right answers"
    assert str(estimate_prr([0, 1, np.nan], [True, False, True])) == "n/a: 1 of the scores are NaN"
    assert np.isnan(estimate_prr([0, 1, 2], [True, False, True]).value)
    with pytest.raises(LensError, match="max_rejection"):
        estimate_prr([0, 1, 2], [True, False, True], max_rejection=50)


def test_calibration_error_equals_a_case_worked_by_hand():
    probabilities, wrong = [0.2, 0.25, 0.9, 1, np.nan], [False, True, True, True, False]
    estimate = Bootstrap(range(5)).calibration_error(probabilities, wrong, np.arange(5) < 4)
    assert estimate.value == pytest.approx((abs(0.45 - 1) + abs(1.9 - 2)) / 4)


def test_mean_auroc_uses_only_the_selected_rows():
    strata, scores = list("aaabbb"), [1, 2, 3, 1, 2, 3]
    wrong, where = [False, True, False, True, False, True], [True, True, False, True, True, True]
    # Without its last row, stratum a is ranked perfectly. In b, one of two pairs is in order.
    assert Bootstrap(range(6)).mean_auroc(strata, scores, wrong, where).value == pytest.approx((100 + 50) / 2)
