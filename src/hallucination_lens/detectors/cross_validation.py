"""Cross-validating the `fit` step of a user's detector, with each passage in one fold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import LensError
from .declaration import Fit
from .fitted import build_fold_masks, check_class_counts


def parse_labels(wrong: Any, groups: Any) -> tuple[pd.Series, np.ndarray]:
    """Return nullable Boolean labels and integer groups. Raise `LensError` if no fit is possible."""
    try:
        labels, codes = pd.Series(list(wrong), dtype="boolean"), pd.factorize(pd.Series(list(groups)))[0]
    except (TypeError, ValueError) as error:
        raise LensError(f"wrong must hold True, False or None, and groups an id per row: {error}") from error
    if len(labels) != len(codes) or (codes < 0).any():
        raise LensError(f"groups must have an id for each of the {len(labels)} values of wrong.")
    check_class_counts(labels.dropna().to_numpy(bool), codes[labels.notna()])
    return labels, codes


def cross_validate(
    name: str, fit: Fit, values: Sequence[np.ndarray], labels: pd.Series, groups: np.ndarray
) -> np.ndarray:
    """Return out-of-fold scores for the labelled rows. The others are scored by a fit on all of those."""
    if len(values) != len(labels):
        raise LensError(f"wrong has {len(labels)} values, but there are {len(values)} generations.")
    if len(shapes := {value.shape for value in values}) > 1:
        raise LensError(f"The detector {name!r} must return features of one shape, not {sorted(shapes)[:2]}.")
    features, scores = np.stack(values), np.empty(len(values))
    rows, wrong = np.flatnonzero(labels.notna()), labels.dropna().to_numpy(bool)
    splits = [(~fold, rows[fold]) for fold in build_fold_masks(groups[rows], wrong)]
    if len(rows) < len(labels):
        splits.append((np.ones(len(rows), bool), np.flatnonzero(labels.isna())))
    for is_training, test_rows in splits:
        predict = fit(features[rows[is_training]], wrong[is_training])
        if not callable(predict) or np.shape(result := predict(features[test_rows])) != test_rows.shape:
            raise LensError(
                f"fit of the detector {name!r} must return a function from features to one score per row, "
                "such as a classifier's decision_function."
            )
        scores[test_rows] = result
    return scores
