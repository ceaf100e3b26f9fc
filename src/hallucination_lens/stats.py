"""Estimates with 95% bootstrap intervals, resampling the groups (facts, passages) that rows share."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from sklearn.metrics import roc_curve

from .errors import LensError

RESAMPLES = 1000
"""The default number of bootstrap resamples."""
MIN_GROUP_COUNT = 10
"""A mean's 95% percentile interval has a coverage of 90% with 10 groups, 75% with 3 and 50% with 2."""
_BATCH_ELEMENTS = 2**18


@dataclass(frozen=True, eq=False)
class Estimate:
    """A statistic of the data and of each resample. Arithmetic applies to every draw.

    The difference of two estimates from one `Bootstrap` is therefore paired. `format(estimate, ".1f")`
    gives "80.7 [76.1, 84.9]", or includes `reason`.

    Attributes:
        draws: [1 + resample, ...]: the statistic of the data, then of each resample.
        reason: Why there is no value or no interval. None by default.
    """

    draws: np.ndarray
    reason: str | None = None

    @property
    def value(self) -> Any:
        """The statistic of the data, `draws[0]`."""
        return self.draws[0]

    @property
    def interval(self) -> np.ndarray:
        """The 2.5th and 97.5th percentiles, over the resamples on which the statistic exists.

        Both are NaN if `reason` is set.
        """
        if self.reason:
            return np.full((2, *self.draws.shape[1:]), np.nan)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return np.nanpercentile(self.draws[1:], [2.5, 97.5], axis=0)

    def _apply_operation(self, other: Estimate | float, operation: Callable[..., np.ndarray]) -> Estimate:
        if isinstance(other, Estimate):
            # The reason for a missing value takes precedence over that for a missing interval.
            reason = other.reason if np.isnan(other.value).all() else None
            return Estimate(operation(self.draws, other.draws), reason or self.reason or other.reason)
        return Estimate(operation(self.draws, other), self.reason)

    def __add__(self, other: Estimate | float) -> Estimate:
        return self._apply_operation(other, np.add)

    def __sub__(self, other: Estimate | float) -> Estimate:
        return self._apply_operation(other, np.subtract)

    def __mul__(self, other: Estimate | float) -> Estimate:
        return self._apply_operation(other, np.multiply)

    def __truediv__(self, other: Estimate | float) -> Estimate:
        return self._apply_operation(other, _divide)

    __radd__, __rmul__ = __add__, __mul__

    def transform_draws(self, function: Callable[[np.ndarray], np.ndarray]) -> Estimate:
        """Return an estimate with transformed draws and the same `reason`.

        Args:
            function: Maps `draws` to the new draws, and preserves the first axis.
        """
        return Estimate(function(self.draws), self.reason)

    def drop_zero_width_interval(self) -> Estimate:
        """Return this scalar estimate, with a `reason` in place of an interval whose bounds are equal.

        Resampling identical values or perfectly separated classes cannot measure the uncertainty.
        """
        low, high = self.interval
        return Estimate(self.draws, "the resamples do not vary") if math.isclose(low, high) else self

    def __format__(self, spec: str) -> str:
        if np.isnan(self.value):
            return f"n/a: {self.reason or 'too few rows'}"
        if self.reason:
            return f"{self.value:{spec or '.1f'}} [no interval: {self.reason}]"
        low, high = self.interval
        return f"{self.value:{spec or '.1f'}} [{low:{spec or '.1f'}}, {high:{spec or '.1f'}}]"

    def __str__(self) -> str:
        return format(self)

    def unbroken(self, style: str = ".1f") -> str:
        """Format the estimate for a table cell, with a no-break space inside the interval.

        Args:
            style: The format specification of each number, ".1f" by default.
        """
        return format(self, style).replace(", ", ",\N{NO-BREAK SPACE}")


def average(estimates: list[Estimate]) -> Estimate:
    """Return the unweighted mean of several estimates.

    Args:
        estimates: At least one estimate. Independent data sets need different bootstrap seeds.
    """
    return sum(estimates[1:], estimates[0]) * (1 / len(estimates))


def stack(estimates: list[Estimate]) -> Estimate:
    """Combine estimates into a curve, whose draws have the shape [1 + resample, point].

    Args:
        estimates: One estimate per point. A point without an interval has NaN bounds in the curve.
    """
    draws = np.stack([estimate.draws for estimate in estimates], axis=1, dtype=np.float64)
    draws[1:, [bool(estimate.reason) for estimate in estimates]] = np.nan
    return Estimate(draws)


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(numerator / denominator)


def _check_nan(rows: np.ndarray, *columns: ArrayLike) -> str | None:
    """Return a reason that counts the `rows` at which any of `columns` is NaN, or None if there are none."""
    nan_count = np.isnan([np.asarray(column, dtype=np.float64)[rows] for column in columns]).any(axis=0).sum()
    return f"{nan_count} of the scores are NaN" if nan_count else None


def _check_classes(labels: np.ndarray) -> str | None:
    """Return a reason that names the class that `labels` lack, or None if they have both."""
    return "no right answers" if labels.all() else None if labels.any() else "no wrong answers"


def _compute_rejection_ratio(row_counts: np.ndarray, error_counts: np.ndarray, max_rejection: float) -> float:
    """Return the PRR, from the counts of rows and of wrong rows at each distinct score, lowest first."""
    cumulative_rows, cumulative_errors = np.cumulative_sum(
        np.stack([row_counts, error_counts]), axis=1, include_initial=True
    )
    row_count, error_count = cumulative_rows[-1], cumulative_errors[-1]
    retained_counts = row_count - np.arange(int(max_rejection * row_count))
    if len(retained_counts) < 2 or error_count in (0, row_count):
        return math.nan
    # Linear interpolation gives the expected error count over all orders of tied rows.
    area = (np.interp(retained_counts, cumulative_rows, cumulative_errors) / retained_counts).mean()
    oracle_area = ((retained_counts - (row_count - error_count)).clip(min=0) / retained_counts).mean()
    random_area = error_count / row_count
    return float((random_area - area) / (random_area - oracle_area))


class Bootstrap:
    """One set of resamples of a table's rows, drawn by group, at one byte per group and resample.

    A statistic that is undefined, or whose scores contain NaN, is an `Estimate` of NaN with a `reason`.

    Args:
        groups: [row]: each row's group, such as its fact or passage.
        seed: The random seed, 0 by default.
        resamples: The number of resamples, 1,000 by default.
        min_group_count: The number of groups that an interval requires, 10 by default. An AUROC also
            requires half that number in each class.
    """

    def __init__(
        self,
        groups: ArrayLike,
        seed: int = 0,
        resamples: int = RESAMPLES,
        min_group_count: int = MIN_GROUP_COUNT,
    ) -> None:
        self.groups, unique_groups = pd.factorize(np.asarray(groups))
        self.min_group_count, count = min_group_count, max(1, len(unique_groups))
        generator = np.random.default_rng([seed, count])
        # A group is drawn 256 times or more with a probability below 1 / 256!, so uint8 does not overflow.
        self.counts = np.ones((count, 1 + resamples), dtype=np.uint8, order="F")
        """[group, 1 + resample]: how often each group was drawn."""
        for index in range(1, 1 + resamples):
            self.counts[:, index] = np.bincount(generator.integers(count, size=count), minlength=count)

    def _iterate_weights(self, rows: np.ndarray, min_batch_size: int = 1) -> Iterator[np.ndarray]:
        """Yield [resample, row], how often each of `rows` was drawn, in batches of resamples."""
        groups, batch_size = self.groups[rows], max(min_batch_size, _BATCH_ELEMENTS // max(1, len(rows)))
        for start in range(0, self.counts.shape[1], batch_size):
            yield self.counts.T[start : start + batch_size].take(groups, axis=1).astype(np.float64)

    def _check_group_count(self, rows: np.ndarray, labels: np.ndarray | None = None) -> str | None:
        """Return why `rows`, whose classes are `labels`, span too few groups for an interval, or None."""
        requirements = [("independent groups", rows, self.min_group_count)]
        if labels is not None:
            requirements += [
                (f"groups with a {name} answer", rows[mask], self.min_group_count // 2)
                for name, mask in (("wrong", labels), ("right", ~labels))
            ]
        for description, subset, minimum in requirements:
            if 0 < (count := len(pd.unique(self.groups[subset]))) < minimum:
                return f"needs {minimum} {description}, has {count}"
        return None

    def _select_rows(self, where: ArrayLike | None) -> np.ndarray:
        return np.arange(len(self.groups)) if where is None else np.flatnonzero(np.asarray(where))

    def mean(self, values: ArrayLike, where: ArrayLike | None = None) -> Estimate:
        """Estimate the mean over rows. Its `value` has the shape of one row of `values`.

        Args:
            values: [row, ...]: numbers or booleans.
            where: [row]: a mask of the rows to use. All rows by default.
        """
        rows = self._select_rows(where)
        array = np.asarray(values, dtype=np.float64)[rows]
        # Each batch reads all of `numbers`, so wide values get larger batches.
        min_batch_size = 2 * math.prod(array.shape[1:])
        means = [
            _divide(np.tensordot(weights, array, 1).T, weights.sum(axis=1)).T
            for weights in self._iterate_weights(rows, min_batch_size)
        ]
        return Estimate(np.concatenate(means), self._check_group_count(rows))

    def auroc(self, scores: ArrayLike, wrong: ArrayLike, where: ArrayLike | None = None) -> Estimate:
        """Estimate how often a wrong answer scores above a right one, in percent. A tie counts half.

        Args:
            scores: [row]: higher means more likely wrong.
            wrong: [row]: whether the answer is wrong.
            where: [row]: a mask of the rows to use. All rows by default.
        """
        rows = self._select_rows(where)
        array, labels = np.asarray(scores, dtype=np.float64)[rows], np.asarray(wrong, dtype=bool)[rows]
        if reason := _check_nan(rows, scores) or _check_classes(labels):
            return self._build_missing(reason)
        order = np.argsort(array)
        wrong_rows, right_rows = order[labels[order]], order[~labels[order]]
        # For each wrong answer, the number of right answers that score lower, and that score no higher.
        bounds = [array[right_rows].searchsorted(array[wrong_rows], side) for side in ("left", "right")]
        aurocs = []
        for weights in self._iterate_weights(rows[np.r_[wrong_rows, right_rows]]):
            wrong_weights, right_weights = np.hsplit(weights, [len(wrong_rows)])
            # Column k holds the weight of the k right answers with the lowest scores.
            cumulative = np.cumulative_sum(right_weights, axis=1, include_initial=True)
            wins = np.vecdot(wrong_weights, sum(cumulative.take(bound, axis=1) for bound in bounds)) / 2
            aurocs.append(100 * _divide(wins, wrong_weights.sum(axis=1) * cumulative[:, -1]))
        return Estimate(np.concatenate(aurocs), self._check_group_count(rows, labels))

    def auroc_within(
        self, strata: ArrayLike, scores: ArrayLike, wrong: ArrayLike, where: ArrayLike | None = None
    ) -> Estimate:
        """Estimate the AUROC, in percent, over the (wrong, right) pairs that share a stratum.

        Args:
            strata: [row]: each row's stratum.
            scores: [row]: higher means more likely wrong.
            wrong: [row]: whether the answer is wrong.
            where: [row]: a mask of the rows to use. All rows by default.
        """
        stratum, labels = pd.factorize(np.asarray(strata))[0], np.asarray(wrong, dtype=bool)
        rows = self._select_rows(where)
        if reason := _check_nan(rows, scores):
            return self._build_missing(reason)
        wins, pairs = np.zeros((2, self.counts.shape[1]))
        for index in np.unique(stratum):
            mask = (stratum == index) & np.asarray(True if where is None else where)
            weight = self.mean(mask & labels).draws * self.mean(mask & ~labels).draws
            wins += weight * np.nan_to_num(self.auroc(scores, labels, mask).draws)
            pairs += weight
        return Estimate(_divide(wins, pairs), self._check_group_count(rows, labels[rows]))

    def mean_auroc(
        self, strata: ArrayLike, scores: ArrayLike, wrong: ArrayLike, where: ArrayLike | None = None
    ) -> Estimate:
        """Estimate the unweighted mean of the strata's AUROCs, in percent.

        Args:
            strata: [row]: each row's stratum, such as its data set.
            scores: [row]: higher means more likely wrong.
            wrong: [row]: whether the answer is wrong.
            where: [row]: a mask of the rows to use. All rows by default.
        """
        indices = pd.factorize(np.asarray(strata))[0]
        is_selected = np.asarray(True if where is None else where, dtype=bool)
        return average(
            [self.auroc(scores, wrong, (indices == index) & is_selected) for index in np.unique(indices)]
        )

    def calibration_error(
        self, probabilities: ArrayLike, wrong: ArrayLike, where: ArrayLike | None = None
    ) -> Estimate:
        """Estimate the ECE: the mean gap between probability and error rate, over ten bins of equal width.

        Args:
            probabilities: [row]: the predicted probability that the answer is wrong.
            wrong: [row]: whether the answer is wrong.
            where: [row]: a mask of the rows to use. All rows by default.
        """
        values = np.asarray(probabilities, dtype=np.float64)
        in_bin = np.floor(10 * values).clip(max=9)[:, None] == np.arange(10)
        bin_errors = self.mean(in_bin * (values - np.asarray(wrong, dtype=bool))[:, None], where)
        return bin_errors.transform_draws(lambda draws: np.abs(draws).sum(axis=1))

    def prediction_rejection_ratio(
        self, scores: ArrayLike, wrong: ArrayLike, where: ArrayLike | None = None, max_rejection: float = 0.5
    ) -> Estimate:
        """Estimate the prediction rejection ratio (PRR), in percent: 0 for random scores, 100 for an oracle.

        Answers are rejected one at a time, highest score first, and the accuracy of the remaining ones is
        averaged over these steps. The PRR is that average's gain over random rejection, divided by an
        oracle's gain. Ties are averaged over their orders.

        Args:
            scores: [row]: higher means more likely wrong.
            wrong: [row]: whether the answer is wrong.
            where: [row]: a mask of the rows to use. All rows by default.
            max_rejection: The rejected share at which the curve ends. 0.5 by default, as in
                Vazhentsev et al. (2025).

        Raises:
            LensError: Unless 0 < `max_rejection` <= 1.
        """
        if not 0 < max_rejection <= 1:
            raise LensError(f"max_rejection must be above 0 and at most 1, but got {max_rejection}.")
        rows = self._select_rows(where)
        array, labels = np.asarray(scores, dtype=np.float64)[rows], np.asarray(wrong, dtype=bool)[rows]
        if reason := _check_nan(rows, scores) or _check_classes(labels):
            return self._build_missing(reason)
        ranks = np.unique_inverse(array).inverse_indices
        ratios = [
            _compute_rejection_ratio(
                np.bincount(ranks, weights), np.bincount(ranks, weights * labels), max_rejection
            )
            for batch in self._iterate_weights(rows)
            for weights in batch
        ]
        return Estimate(100 * np.array(ratios), self._check_group_count(rows, labels))

    def pearson(self, first: ArrayLike, second: ArrayLike, where: ArrayLike | None = None) -> Estimate:
        """Estimate Pearson's r.

        Args:
            first: [row]: one variable.
            second: [row]: the other variable.
            where: [row]: a mask of the rows to use. All rows by default.
        """
        rows = self._select_rows(where)
        x, y = np.asarray(first, dtype=np.float64), np.asarray(second, dtype=np.float64)
        if reason := _check_nan(rows, x, y):
            return self._build_missing(reason)
        if len(rows) < 2 or np.ptp(x[rows]) == 0 or np.ptp(y[rows]) == 0:
            return self._build_missing("no variation")
        x, y = x - x[rows].mean(), y - y[rows].mean()
        moments = self.mean(np.stack([x, y, x * x, y * y, x * y], axis=1), where)
        mx, my, xx, yy, xy = moments.draws.T
        deviations = np.sqrt(((xx - mx**2) * (yy - my**2)).clip(min=1e-30))
        return Estimate(_divide(xy - mx * my, deviations), moments.reason)

    def spearman(self, first: ArrayLike, second: ArrayLike) -> Estimate:
        """Estimate Spearman's ρ, as Pearson's r of the ranks in the whole table.

        Args:
            first: [row]: one variable.
            second: [row]: the other variable.
        """
        return self.pearson(pd.Series(first).rank(), pd.Series(second).rank())

    def held_out_accuracy(self, scores: ArrayLike, wrong: ArrayLike) -> Estimate:
        """Estimate the accuracy of `held_out_verdicts`, in percent.

        Args:
            scores: [row]: higher means more likely wrong.
            wrong: [row]: whether the answer is wrong.
        """
        if reason := _check_nan(self._select_rows(None), scores):
            return self._build_missing(reason)
        return 100 * self.mean(held_out_verdicts(scores, wrong, self.groups) == np.asarray(wrong))

    def _build_missing(self, reason: str) -> Estimate:
        return Estimate(np.full(self.counts.shape[1], np.nan), reason)


def best_threshold(scores: ArrayLike, wrong: ArrayLike) -> float:
    """Return the score threshold that maximises sqrt(TPR · (1 - FPR)), as Chen et al. do.

    An answer is classified as wrong if its score is at least the threshold.

    Args:
        scores: [row]: higher means more likely wrong.
        wrong: [row]: whether the answer is wrong.
    """
    false_positive_rates, true_positive_rates, thresholds = roc_curve(wrong, scores, drop_intermediate=False)
    return float(thresholds[np.argmax(true_positive_rates * (1 - false_positive_rates))])


def held_out_verdicts(scores: ArrayLike, wrong: ArrayLike, groups: ArrayLike, folds: int = 5) -> np.ndarray:
    """Classify each row by the `best_threshold` of the folds that exclude its group.

    Args:
        scores: [row]: higher means more likely wrong.
        wrong: [row]: whether the answer is wrong.
        groups: [row]: each row's group.
        folds: The number of folds, 5 by default.

    Returns:
        [row]: whether the row is classified as wrong.
    """
    array, labels = np.asarray(scores, dtype=np.float64), np.asarray(wrong, dtype=bool)
    fold = pd.factorize(np.asarray(groups))[0] % folds
    is_flagged = np.zeros(len(labels), dtype=bool)
    for held_out in (fold == index for index in np.unique(fold)):
        training_labels = labels[~held_out]
        if training_labels.any() and not training_labels.all():
            is_flagged[held_out] = array[held_out] >= best_threshold(array[~held_out], training_labels)
        else:
            is_flagged[held_out] = training_labels.any()
    return is_flagged
