"""Known facts under templates that force a direct answer, and a probe on their hidden states."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
lazy from sklearn.kernel_ridge import KernelRidge
lazy from sklearn.metrics import roc_auc_score
lazy from sklearn.model_selection import GroupKFold, cross_val_predict
lazy from sklearn.preprocessing import StandardScaler, normalize

from ..measurements.base import Measurement
from ..measurements.items import Chunk
from ..profile.pins import get_loaded_model
from ..profile.schema import Profile, Run
from . import fact_controls, known_facts
lazy from ..engine.scheduler import capture_states

FACT_COUNT = 2600
"""The most facts that get direct templates."""
FOLD_COUNT = 5
MIN_FACT_COUNT = 10
"""The fewest known facts that the probe is fitted on."""
LAYER_STEP = 3
PENALTIES = (1 / 32, 1 / 8, 1 / 2, 2, 8)
"""The candidate penalties of the probe's ridge regression, for each feature."""


def get_run(profile: Profile) -> Run:
    """Return the main model's run, limited to the facts that get direct templates.

    Args:
        profile: The profile.
    """
    return profile.known_facts.runs[0].at_most(FACT_COUNT)


def _list_candidates(
    states: np.ndarray, right: np.ndarray, facts: np.ndarray, is_test: np.ndarray
) -> Iterator[tuple[float, int, float, np.ndarray]]:
    """Yield each candidate's AUROC within the training rows, layer index, penalty, and scores [row]."""
    is_training = ~is_test
    targets = right[is_training] - right[is_training].mean()
    predict_held_out = partial(cross_val_predict, groups=facts[is_training], cv=GroupKFold(FOLD_COUNT))
    for layer in range(states.shape[1]):
        values = normalize(states[:, layer])
        values = StandardScaler().fit(values[is_training]).transform(values)
        kernel = (values @ values[is_training].T / values.shape[1]).astype(np.float64)
        for penalty in PENALTIES:
            ridge, scores = KernelRidge(penalty, kernel="precomputed"), np.empty(len(right))
            scores[is_training] = predict_held_out(ridge, kernel[is_training], targets)
            scores[is_test] = ridge.fit(kernel[is_training], targets).predict(kernel[is_test])
            yield roc_auc_score(right[is_training], scores[is_training]), layer, penalty, scores


def cross_validate_probe(states: np.ndarray, right: np.ndarray, facts: np.ndarray, seed: int) -> pd.DataFrame:
    """Run nested cross-validation by fact, on states [row, layer, d].

    Returns:
        For each row, its test `fold`, the `layer` index and `penalty` chosen without that fold, and
        `probe` [fold]: its score under each fold's probe, which is out-of-fold on training rows too.
    """
    table, columns = pd.DataFrame({"fold": 0, "layer": 0, "penalty": 0.0}, range(len(right))), []
    folds = GroupKFold(FOLD_COUNT, shuffle=True, random_state=seed).split(right, groups=facts)
    for fold, (_, test_rows) in enumerate(folds):
        candidates = _list_candidates(states, right, facts, table.index.isin(test_rows))
        _, layer, penalty, scores = max(candidates, key=lambda candidate: candidate[0])
        table.loc[test_rows] = fold, layer, penalty
        columns.append(scores)
    return table.assign(probe=list(np.column_stack(columns).astype(np.float32)))


def measure_probe(profile: Profile) -> Measurement:
    """Measure a probe on the state that predicts the first token of a direct answer.

    Args:
        profile: The profile.

    Returns:
        A row per prompt of `fact_controls.balance_classes`, or none for fewer than `MIN_FACT_COUNT` facts.
        `fact` is the fact's `item`, and `fold` its test fold. `probe` [fold] holds its score under the probe
        that was fitted without each fold, where higher means more likely right. On a training row, that
        score is out-of-fold. `layer` and `penalty` were chosen without the row's own fold.
    """
    graded = known_facts.measure_grades(profile, get_run(profile), direct=True)

    def compute(chunk: Chunk) -> pd.DataFrame:
        facts = Chunk(0, graded.items.ordered[: graded.count_items()])
        rows = fact_controls.balance_classes(known_facts.select_known_prompts(facts, graded), profile.seed)
        table = rows[["id", "right"]].assign(fact=rows["item"])
        if table["fact"].nunique() < MIN_FACT_COUNT:
            return table[:0]
        model = get_loaded_model(graded.inputs[0].settings["model"])
        prompts = model.encode_all([facts[row.item].prompts[row.template] for row in rows.itertuples()])
        layers = np.arange(model.layers, 0, -LAYER_STEP)[::-1]
        captured = dict(capture_states(model, prompts, [model.residual_names[layer] for layer in layers]))
        states = np.stack([captured[index][-1].float().numpy() for index in range(len(prompts))])
        probe = cross_validate_probe(
            states, table["right"].to_numpy(), table["fact"].to_numpy(), profile.seed
        )
        return table.join(probe.assign(layer=layers[probe["layer"]]))

    settings = {"n": graded.items.n, "layer_step": LAYER_STEP, "penalties": PENALTIES}
    return Measurement(profile, "direct-probe", 1, settings, compute, inputs=[graded], reads_all=True)
