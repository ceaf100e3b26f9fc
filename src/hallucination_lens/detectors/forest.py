"""Extremely randomised regression trees that serialise to JSON, because scikit-learn's need pickle."""

from typing import Self

import numpy as np
from pydantic import BaseModel, model_validator
from sklearn.ensemble import ExtraTreesRegressor

SETTINGS = {"n_estimators": 100, "max_leaf_nodes": 96, "min_samples_leaf": 15, "max_features": 0.3}


class Forest(BaseModel):
    """The nodes of all trees. A node's children follow it, side by side. A leaf's `left` is 0."""

    roots: list[int]
    features: list[int]
    values: list[float]
    """A leaf's prediction, or the largest value of the feature that selects the left child."""
    left: list[int]

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        count = len(self.left)
        if not (
            len(self.features) == len(self.values) == count
            and self.roots
            and all(0 <= root < count for root in self.roots)
            and all(not child or index < child < count - 1 for index, child in enumerate(self.left))
        ):
            raise ValueError("the nodes do not form trees")
        return self

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return [row]: the mean of the trees' predictions for `rows` [row, feature]."""
        features, values, left = map(np.array, (self.features, self.values, self.left))
        nodes = np.tile(self.roots, (len(rows), 1))
        while (children := left[nodes]).any():
            is_right = np.take_along_axis(rows, features[nodes], axis=1) > values[nodes]
            nodes = np.where(children, children + is_right, nodes)
        return np.asarray(values[nodes].mean(axis=1))

    @classmethod
    def fit(cls, rows: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Self:
        estimators = ExtraTreesRegressor(**SETTINGS, random_state=0).fit(rows, targets, weights).estimators_
        trees = [estimator.tree_ for estimator in estimators]
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        columns = []
        # With `max_leaf_nodes`, trees grow best first, which gives siblings consecutive indices.
        for root, tree in zip(roots, trees, strict=True):
            is_leaf = tree.children_left < 0
            values = np.where(is_leaf, tree.value.ravel(), tree.threshold).round(5)
            columns.append(
                [tree.feature.clip(min=0), values, np.where(is_leaf, 0, root + tree.children_left)]
            )
        features, values, left = (np.concatenate(parts).tolist() for parts in zip(*columns, strict=True))
        return cls(roots=roots.tolist(), features=features, values=values, left=left)
