"""A detector fitted on labelled answers: a small logistic regression that gives the probability of error.

The lens curves and the hidden state are high-dimensional, so a ridge regression reduces each to one number.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field
from scipy.special import expit
from scipy.stats import beta
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from ..engine.hub import matches_revision
from ..errors import LensError
from ..generation import Generation
from ..utils.files import expand_path
from ..utils.paths import get_data_directory
from .builtin import disagreement
from .json_model import JsonModel
from .registry import score

type Features = Mapping[str, np.ndarray]
"""For each group of features, an array [answer, feature]."""
type Penalties = Mapping[str, float]

GROUPS = ("likelihood", "lens", "probe", "samples")
"""The names of the feature groups."""
ONE_PASS = GROUPS[:-1]
"""The feature groups that need no samples."""
LIKELIHOOD = ("sequence_likelihood", "perplexity", "answer_length")
SAMPLES = ("eigenscore", "effective_rank", "lexical_similarity", "ln_entropy")
PENALTIES = {"lens": 2.0, "probe": 2.0}  # of the ridge regressions, for each of their features
PROBE_DEPTH = 1  # of `readings.DEPTHS`
STATE_GROUP = "states"
"""The prefix of a group that joins rows of `generate(read="states")`'s states, such as "states 1 4"."""
FOLDS = 5
MIN_GROUPS_PER_CLASS = 5
"""The fewest passages or questions that a fit needs with a right answer, and with a wrong one."""
CONFIDENCE = 0.9


def extract_state_features(states: np.ndarray, group: str) -> np.ndarray:
    """Map states [answer, row, d] to the features [answer, feature] of a group that `STATE_GROUP` starts."""
    return states[:, list(map(int, group.split()[1:]))].reshape(len(states), -1).astype(np.float32)


def extract_features(
    generations: Sequence[Generation], curves: np.ndarray | None = None, states: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Build the feature groups of answers.

    Args:
        generations: The answers' generations. The group "samples" needs samples in each.
        curves: The curves of their readings [answer, ...], for the group "lens".
        states: The states of their readings [answer, depth, d], for the group "probe".

    Returns:
        An array [answer, feature] for each of `GROUPS` whose input is present.
    """
    features = {"likelihood": np.log(score(generations, LIKELIHOOD).to_numpy().clip(min=0) + 0.1)}
    if curves is not None:
        features["lens"] = curves.reshape(len(curves), -1).astype(np.float64)
    if states is not None:
        features["probe"] = states[:, PROBE_DEPTH].astype(np.float64)
    if all(generation.samples for generation in generations):
        disagreements = list(map(disagreement, generations))
        features["samples"] = np.column_stack([score(generations, SAMPLES), disagreements])
    return features


def select_feature_rows(
    features: Features, rows: np.ndarray, groups: Sequence[str] | None = None
) -> Features:
    """Return `rows` (a mask or indices) of the feature `groups`, by default of all."""
    return {group: features[group][rows] for group in groups or features}


class Linear(BaseModel):
    """A linear model that serialises to JSON."""

    weights: list[float]
    bias: float

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values @ np.array(self.weights) + self.bias)

    @classmethod
    def fit(cls, estimator: Any, values: np.ndarray, wrong: np.ndarray) -> Self:
        """Fit `estimator` on standardised `values`, and return its weights for the raw values."""
        scaler = StandardScaler().fit(values)
        estimator.fit(scaler.transform(values), wrong)
        weights = estimator.coef_.ravel() / scaler.scale_
        return cls(weights=weights.tolist(), bias=np.ravel(estimator.intercept_)[0] - weights @ scaler.mean_)


def build_fold_masks(passages: np.ndarray, wrong: np.ndarray) -> list[np.ndarray]:
    """Return a mask per fold, grouped by passage and stratified by each passage's error rate."""
    by_passage = pd.Series(wrong).groupby(passages).mean().sort_values(kind="stable")
    fold = pd.Series(np.arange(len(by_passage)) % FOLDS, by_passage.index)[passages].to_numpy()
    return [fold == index for index in np.unique(fold)]


def has_minimum_class_counts(wrong: np.ndarray, passages: np.ndarray) -> bool:
    """Return whether each class occurs on at least `MIN_GROUPS_PER_CLASS` passages."""
    return min(len(set(passages[wrong])), len(set(passages[~wrong]))) >= MIN_GROUPS_PER_CLASS


def check_class_counts(wrong: np.ndarray, passages: np.ndarray) -> None:
    """Raise LensError unless `has_minimum_class_counts`."""
    if not has_minimum_class_counts(wrong, passages):
        raise LensError(
            f"Fitting needs right and wrong answers, each on {MIN_GROUPS_PER_CLASS} or more passages or "
            f"closed-book questions. There are {(~wrong).sum()} right and {wrong.sum()} wrong answers in all."
        )


class Stack(BaseModel):
    """A stacked model. Calling it on features returns each answer's probability of error."""

    groups: list[str]
    reductions: dict[str, Linear]
    final: Linear

    def __call__(self, features: Features) -> np.ndarray:
        columns = [self.reductions.get(group, np.asarray)(features[group]) for group in self.groups]
        return np.asarray(expit(self.final(np.column_stack(columns))))

    @classmethod
    def fit(
        cls, features: Features, wrong: np.ndarray, passages: np.ndarray, penalties: Penalties = PENALTIES
    ) -> Self:
        """Fit a ridge reduction per group in `penalties`, then the logistic regression on all groups."""
        columns, reductions = dict(features), {}
        for group in features.keys() & penalties.keys():
            values, ridge = features[group], Ridge(penalties[group] * features[group].shape[1])
            reductions[group], columns[group] = Linear.fit(ridge, values, wrong), np.empty(len(wrong))
            # Cross-fitting: on in-sample reductions, the final regression would overweight this group.
            for fold in build_fold_masks(passages, wrong):
                columns[group][fold] = Linear.fit(ridge, values[~fold], wrong[~fold])(values[fold])
        final = Linear.fit(LogisticRegression(alpha=1 / 0.3), np.column_stack(list(columns.values())), wrong)
        return cls(groups=list(features), reductions=dict(sorted(reductions.items())), final=final)


def predict_held_out(
    features: Features, wrong: np.ndarray, passages: np.ndarray, penalties: Penalties = PENALTIES
) -> np.ndarray:
    """Cross-validate a `Stack`, with folds that keep each passage together.

    Args:
        features: An array [answer, feature] per feature group.
        wrong: Boolean labels [answer].
        passages: The passage id [answer], or the question id of a closed-book question.
        penalties: For each group that a ridge regression reduces, its penalty per feature.

    Returns:
        Each answer's out-of-fold probability of error.
    """
    probabilities = np.empty(len(wrong))
    for fold in build_fold_masks(passages, wrong):
        stack = Stack.fit(select_feature_rows(features, ~fold), wrong[~fold], passages[~fold], penalties)
        probabilities[fold] = stack(select_feature_rows(features, fold))
    return probabilities


def check_error_rate(error_rate: float) -> None:
    """Raise LensError unless 0 < `error_rate` < 1."""
    if not 0 < error_rate < 1:
        raise LensError(f"The error rate must be between 0 and 1, like 0.1, but got {error_rate}.")


def find_abstention_threshold(
    probabilities: np.ndarray, wrong: np.ndarray, error_rate: float
) -> float | None:
    """Find the highest threshold whose error rate has a Clopper-Pearson bound of at most `error_rate`.

    Args:
        probabilities: Held-out probabilities of error [answer].
        wrong: Boolean labels [answer].
        error_rate: The target among the answers at or below the threshold.

    Returns:
        The threshold, or None if none passes the one-sided bound at `CONFIDENCE`.

    Raises:
        LensError: If `error_rate` is not between 0 and 1.
    """
    check_error_rate(error_rate)
    thresholds, indices = np.unique(probabilities, return_inverse=True)
    error_counts, answer_counts = np.bincount(indices, wrong).cumsum(), np.bincount(indices).cumsum()
    passing = thresholds[beta.ppf(CONFIDENCE, error_counts + 1, answer_counts - error_counts) <= error_rate]
    return float(passing[-1]) if len(passing) else None


def get_shipped_detector_directory() -> Path:
    return get_data_directory() / "detectors"


class FittedDetector(JsonModel):
    """A detector from `fit_detector`, to pass to `score_questions`.

    Attributes:
        settings: The model, prompt and sampling settings that it is valid for.
        stack: The fitted weights.
        held_out_probabilities: Each training answer's out-of-fold probability of error, for thresholds.
        held_out_wrong: Each training answer's label.
        is_general: Whether it is meant for questions unlike its training set, as a shipped one is. It
            then accepts any dtype, and its threshold is at most the error rate.
    """

    _error_template = "{path} is not a fitted detector of format 1: {msg}."

    format: Literal[1] = 1
    settings: dict[str, Any]
    stack: Stack
    held_out_probabilities: list[float]
    held_out_wrong: list[bool]
    is_general: bool = Field(default=False, exclude_if=lambda is_general: not is_general)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a file that `save` wrote, or a shipped detector.

        Args:
            path: The JSON file. Where no such file exists, `NAME` and `data/detectors/NAME.json` select the
                detector that ships for a model, such as "SmolLM2-1.7B-Instruct".

        Returns:
            The detector.

        Raises:
            LensError: If the file is missing or is not a fitted detector.
        """
        if not expand_path(path).is_file():
            for shipped in get_shipped_detector_directory().glob("*.json"):
                if Path(path) in (Path(shipped.stem), Path(*shipped.parts[-3:])):
                    return super().load(shipped)
        return super().load(path)

    @classmethod
    def fit(
        cls, features: Features, wrong: np.ndarray, passages: np.ndarray, settings: dict[str, Any]
    ) -> Self:
        """Fit and cross-validate on the arguments of `predict_held_out`, and record `settings`."""
        check_class_counts(wrong, passages)
        return cls(
            settings=settings,
            stack=Stack.fit(features, wrong, passages),
            held_out_probabilities=predict_held_out(features, wrong, passages).tolist(),
            held_out_wrong=wrong.tolist(),
        )

    @property
    def held_out(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.held_out_probabilities), np.array(self.held_out_wrong)

    @property
    def is_one_pass(self) -> bool:
        return "samples" not in self.stack.groups

    @property
    def state_groups(self) -> list[str]:
        return [group for group in self.stack.groups if group.startswith(STATE_GROUP)]

    def find_threshold(self, error_rate: float) -> float | None:
        """Return the highest probability that is answered under `error_rate`, or None if none is.

        The held-out rows' threshold holds only for their mixture of easy and hard questions. If the
        probabilities are calibrated, `error_rate` itself holds for any mixture.
        """
        probabilities, wrong = self.held_out
        is_candidate = probabilities <= (error_rate if self.is_general else 1)
        return find_abstention_threshold(probabilities[is_candidate], wrong[is_candidate], error_rate)

    def check(self, settings: Mapping[str, Any], model_name: str = "") -> None:
        """Raise LensError unless `settings` match the fit. `model_name` resolves format 1 revisions."""
        unused_names = {"temperature", "top_k", "top_p"} if self.is_one_pass else set()
        unused_names |= {"dtype"} if self.is_general else set()
        for name in sorted((self.settings.keys() | settings.keys()) - unused_names):
            default = "short" if name == "answer style" else None  # earlier files have no style
            fitted, requested = self.settings.get(name, default), settings.get(name, default)
            if name == "model revision" and matches_revision(model_name, str(requested), str(fitted)):
                continue
            if fitted != requested:
                raise LensError(
                    f"The detector was fitted with another {name}: {fitted!s:.300}, "
                    f"and not {requested!s:.300}. "
                    "Give the model and options that it was fitted with, or fit it again."
                )
