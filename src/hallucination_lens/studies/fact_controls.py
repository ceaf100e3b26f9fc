"""The statistics and classifiers by which several chapters compare right and wrong tokens' curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy from sklearn.compose import make_column_transformer
lazy from sklearn.pipeline import make_pipeline
lazy from sklearn.preprocessing import OneHotEncoder, StandardScaler
lazy from sklearn.svm import LinearSVC

from ..stats import Estimate
from .known_facts import log_probabilities

CATEGORICAL_COLUMNS = ("token", "template")
"""The columns of `build_features` that are encoded one-hot."""
FINAL_COLUMNS = ("final", "log_final")
"""The columns of `build_features` with the token's probability in the output, and its logarithm."""


def compute_half_depth(mean_curve: Estimate) -> Estimate:
    """Return the relative depth, from 0 to 1, at which a curve first reaches half of its final value.

    Args:
        mean_curve: A mean probability for each layer.
    """
    layer = mean_curve.transform_draws(lambda draws: (draws >= draws[:, -1:] / 2).argmax(axis=1))
    return layer / (len(mean_curve.value) - 1)


def compute_early_lead(hal: Estimate, suc: Estimate) -> Estimate:
    """Return `hal - suc`, averaged over the first half of the layers.

    Args:
        hal: The mean curve of wrong tokens.
        suc: The mean curve of correct tokens, from the same bootstrap.
    """
    return (hal - suc).transform_draws(lambda draws: draws[:, : draws.shape[1] // 2].mean(axis=1))


def balance_classes(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Undersample at random, to equal counts of correct and wrong rows in each relation.

    Args:
        table: Rows with `relation` and `verdict`.
        seed: Seeds the selection.

    Returns:
        The selected rows in random order, with `right`: whether the verdict is "correct".
    """
    table = table.assign(right=table["verdict"] == "correct").sample(frac=1, random_state=seed)
    counts = pd.crosstab(table["relation"], table["right"]).reindex(columns=[False, True], fill_value=0)
    limits = counts.min(axis=1).reindex(table["relation"]).to_numpy(int)
    is_selected = table.groupby(["relation", "right"]).cumcount() < limits
    return table[is_selected].reset_index(drop=True)


def build_features(curves: pd.DataFrame) -> pd.DataFrame:
    """Tabulate the inputs of the classifiers.

    Args:
        curves: Rows of `known_facts.read_curves`, with the `template` index of `known_facts.read_prompts`.

    Returns:
        The columns `token`, `template` and `FINAL_COLUMNS`, and both lenses' log-probabilities as `lens N`.
    """
    logit, tuned = (log_probabilities(curves, lens) for lens in ("logit", "tuned"))
    lens_columns = pd.DataFrame(np.hstack([logit, tuned]), curves.index).add_prefix("lens ")
    return lens_columns.assign(
        token=curves["token"],
        template=curves["relation"] + " " + curves["template"].astype(str),
        final=np.exp(logit[:, -1]),
        log_final=logit[:, -1],
    )


def build_classifier(numeric: Sequence[str], categorical: Sequence[str] = CATEGORICAL_COLUMNS) -> Any:
    """Return an unfitted linear SVM on some columns of `build_features`.

    Args:
        numeric: The columns to standardise.
        categorical: The columns to encode one-hot. Default: the token and the template.
    """
    one_hot = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer((one_hot, list(categorical)), (StandardScaler(), list(numeric)))
    return make_pipeline(columns, LinearSVC(dual=False))
