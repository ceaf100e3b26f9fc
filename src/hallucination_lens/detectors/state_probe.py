"""Choosing the states and the penalty of a one-pass detector, by cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import StandardScaler

from . import fitted

POOLINGS = ("last", "mean", "prompt")
DEPTHS = ("1/2", "2/3", "5/6")
"""With `POOLINGS`, the rows of the states from `generate(read="states")`."""
PENALTIES = (1 / 32, 1 / 8, 1 / 2, 2)


@dataclass(frozen=True)
class Design:
    """The states that a ridge regression reduces to one number, and its penalty for each feature."""

    poolings: tuple[str, ...] = ()
    depths: tuple[str, ...] = ()
    penalty: float = 0
    uses_likelihood: bool = True

    def __str__(self) -> str:
        return f"{' + '.join(self.poolings)}; {' + '.join(self.depths)}; {self.penalty:g}"

    @property
    def state_rows(self) -> list[int]:
        return [POOLINGS.index(p) * len(DEPTHS) + DEPTHS.index(d) for p in self.poolings for d in self.depths]

    @property
    def penalties(self) -> dict[str, float]:
        """The penalty, by the name of the states' feature group. It is empty for a design with no states."""
        group = " ".join([fitted.STATE_GROUP, *map(str, self.state_rows)])
        return {group: self.penalty} if self.state_rows else {}


def _list_designs(poolings: Sequence[tuple[str, ...]], uses_likelihood: bool) -> list[Design]:
    depths = [*((depth,) for depth in DEPTHS), DEPTHS]
    return [Design(*values, uses_likelihood) for values in product(poolings, depths, PENALTIES)]


def list_answer_designs() -> list[Design]:
    return _list_designs([POOLINGS[:1], POOLINGS[:2], POOLINGS], uses_likelihood=True)


def list_question_designs() -> list[Design]:
    """Return the designs that see nothing of the answer."""
    return _list_designs([("prompt",)], uses_likelihood=False)


@dataclass(frozen=True)
class TrainingSet:
    """Answers' states [answer, row, d] and likelihood features, with their labels and passages."""

    states: np.ndarray
    likelihood: np.ndarray
    wrong: np.ndarray
    passages: np.ndarray

    def select_rows(self, rows: np.ndarray) -> TrainingSet:
        return TrainingSet(*(values[rows] for values in vars(self).values()))

    @property
    def is_sufficient(self) -> bool:
        return fitted.has_minimum_class_counts(self.wrong, self.passages)

    def extract_features(self, design: Design) -> fitted.Features:
        features = {group: fitted.extract_state_features(self.states, group) for group in design.penalties}
        return ({"likelihood": self.likelihood} if design.uses_likelihood else {}) | features

    def fit_stack(self, design: Design) -> fitted.Stack:
        return fitted.Stack.fit(self.extract_features(design), self.wrong, self.passages, design.penalties)

    def predict_held_out(self, design: Design) -> np.ndarray:
        features = self.extract_features(design)
        return fitted.predict_held_out(features, self.wrong, self.passages, design.penalties)

    def cross_validate(self, designs: Sequence[Design]) -> dict[Design, np.ndarray]:
        """Approximate `predict_held_out` for many designs, with one kernel matrix for each row of states."""
        masks = fitted.build_fold_masks(self.passages, self.wrong)
        folds = [(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
        targets = (self.wrong - self.wrong.mean()).astype(np.float32)

        @cache
        def compute_kernel(row: int) -> np.ndarray:
            values = StandardScaler().fit_transform(self.states[:, row].astype(np.float32))
            return np.asarray(values @ values.T / values.shape[1])

        def predict(design: Design) -> np.ndarray:
            kernel = sum(map(compute_kernel, design.state_rows)) / len(design.state_rows)
            ridge = KernelRidge(design.penalty, kernel="precomputed")
            columns = [cross_val_predict(ridge, kernel, targets, cv=folds)]
            values = np.column_stack(columns + [self.likelihood] * design.uses_likelihood)
            values = StandardScaler().fit_transform(values)
            probabilities = cross_val_predict(
                LogisticRegression(), values, self.wrong, cv=folds, method="predict_proba"
            )
            return np.asarray(probabilities[:, 1])

        return {design: predict(design) for design in designs}

    def select_design(self, probabilities: Mapping[Design, np.ndarray]) -> Design:
        """Return the design whose result from `cross_validate` has the lowest log loss."""
        return min(probabilities, key=lambda design: log_loss(self.wrong, probabilities[design]))
