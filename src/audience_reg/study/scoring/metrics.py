"""How good a set of predictions is: on all its articles, and with each article or group left out in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, activate, can_learn, is_labelled, task_of
from audience_reg.data.probabilities import decisions, truth_table
from audience_reg.errors import InputError
from audience_reg.storage import cache_folder

MAIN_METRIC = {SINGLE_LABEL: "macro_f1", MULTI_LABEL: "macro_f1", REGRESSION: "r2"}
NAMES = {
    "macro_f1": "Macro-F1",
    "micro_f1": "Micro-F1",
    "accuracy": "Accuracy",
    "average_precision": "Average precision",
    "auc": "AUC",
    "ece": "Calibration error",
    "brier": "Brier",
    "r2": "R²",
    "pearson": "Correlation",
    "rmse": "RMSE",
    "mae": "Mean absolute error",
}
OVERALL = (*NAMES, "macro_precision", "macro_recall")
PER_CLASS = ("precision", "recall", "f1")
OF_RANKING = ("average_precision", "auc")
IN_TARGET_UNITS = ("rmse", "mae")
CALIBRATION_BINS = 10
MOST_BLOCKS = 200
FEWEST_BLOCKS = 20
MOST_CELLS = 10**7  # blocks × articles × classes


def in_prose(metric: str) -> str:
    """A metric's name inside a sentence."""
    return NAMES[metric].replace("Macro", "macro").replace("Average", "average")


def ranked_labels(labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The labels that average precision is about: the rarer of two classes, and otherwise all that occur."""
    present = np.flatnonzero(shares > 0)
    if task_of(labels) == SINGLE_LABEL and len(present) == 2:
        return present[[shares[present].argmin()]]
    return present


def confidence_and_outcome(labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What calibration compares: the probability of the chosen class and whether it is right, each (n, 1).

    With several labels per article: every label's probability and whether it applies, each (n, C). For a regression:
    the value and the target.
    """
    if task_of(labels) == REGRESSION:
        return probabilities, labels[:, None]
    if labels.ndim == 2:
        return probabilities, labels > 0.5
    return probabilities.max(axis=1, keepdims=True), (probabilities.argmax(axis=1) == labels)[:, None]


def score(
    labels: ArrayLike,
    probabilities: ArrayLike,
    label_names: Sequence[str],
    weights: np.ndarray | None = None,
    ranked: np.ndarray | None = None,
) -> dict[str, float]:
    """Every metric, from the labels of any task and (n, C) probabilities, or (n, 1) values for regression.

    Unlabelled rows are ignored, and have no entry in `weights`. Macro averages run over the classes that occur in
    `labels`, so that two models are averaged over the same classes. A metric that is undefined is left out: those of a
    class that does not occur, and AUC and average precision with one class.
    """
    labels = np.asarray(labels)
    known = is_labelled(labels)
    if not known.any():
        raise InputError("There is no labelled article to score. Give the evaluation set some labels.")
    said = np.asarray(probabilities, float)[known]
    scores = jackknife(labels[known], said, label_names, np.zeros(len(said), int), weights, ranked=ranked)
    return {name: float(values[0]) for name, values in scores.items()}


def jackknife(
    labels: np.ndarray,
    probabilities: np.ndarray,
    label_names: Sequence[str],
    units: np.ndarray,
    weights: np.ndarray | None = None,
    chosen: np.ndarray | None = None,
    ranked: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Each metric as (1 + G,) values: on all rows, then without the rows of each unit 0 … G-1.

    `weights` say how many articles each row stands for. `chosen` (n, C) holds the model's decisions, by default the
    likeliest labels. `ranked` are the labels that average precision and AUC are about; those two leave many units out
    in blocks.
    """
    task = task_of(labels)
    weights = np.ones(len(labels)) if weights is None else weights
    mean = _mean_without(units, weights)
    if task == REGRESSION:
        return _of_regression(labels.astype(float), probabilities[:, 0].astype(float), mean)

    truth = truth_table(labels, len(label_names))
    chosen = decisions(probabilities, task) if chosen is None else chosen
    actual, predicted, hits = map(mean, (truth, chosen, truth & chosen))
    per_class = {
        "f1": _ratio(2 * hits, actual + predicted),
        "precision": _ratio(hits, predicted),
        "recall": _ratio(hits, actual),
    }
    scores = {"accuracy": mean((truth == chosen).all(axis=1))}
    for name, values in per_class.items():  # each is 0 for a class that does not occur
        scores[f"macro_{name}"] = _ratio(values.sum(axis=1), (actual > 0).sum(axis=1))
    if task == MULTI_LABEL:
        scores["micro_f1"] = _ratio(2 * hits.sum(axis=1), (actual + predicted).sum(axis=1))
    ranked = ranked_labels(labels, actual[0]) if ranked is None else ranked
    if len(ranked) and can_learn(labels):
        scores |= _of_ranking(probabilities[:, ranked], truth[:, ranked], weights, units)

    confidence, outcome = confidence_and_outcome(labels, probabilities)
    bins = np.ceil(confidence * CALIBRATION_BINS).clip(min=1)
    gaps = [((bins == number) * (outcome - confidence)).mean(axis=1) for number in np.unique(bins)]
    scores["ece"] = abs(mean(np.transpose(gaps))).sum(axis=1)
    # Halved for two classes, as is usual: then it is the squared error of one class's probability.
    pool = np.mean if task == MULTI_LABEL or len(label_names) == 2 else np.sum
    scores["brier"] = mean(pool((probabilities - truth) ** 2, axis=1))
    for column in np.flatnonzero(actual[0]).tolist():
        scores |= {f"{name}_{label_names[column]}": per_class[name][:, column] for name in PER_CLASS}
    return scores


def _mean_without(units: np.ndarray, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Most metrics are functions of means over rows, so leaving a unit out is a subtraction."""
    member = sparse.csr_array((weights, (units + 1, np.arange(len(units)))))

    def sums(values: np.ndarray) -> np.ndarray:
        total = weights @ values
        rest = total - member @ values
        return rest * (abs(rest) > 1e-12 * abs(total))  # what is left of nothing is rounding

    sizes = sums(np.ones(len(units)))
    return lambda values: _ratio(sums(values).T, sizes).T


def _of_ranking(
    probabilities: np.ndarray, truth: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> dict[str, np.ndarray]:
    """The classes' mean average precision and AUC, each (1 + B,): on all rows, then without each of B blocks of units.

    They are no sums over rows, so each block costs a pass of its own. A unit is a block unless there are many.
    """
    blocks = units % np.clip(MOST_CELLS // probabilities.size, FEWEST_BLOCKS, MOST_BLOCKS)
    kept = weights * (blocks != np.arange(-1, blocks.max() + 1)[:, None])
    precisions = []
    areas = []
    for scores, is_positive in zip(probabilities.T, truth.T, strict=True):
        order = np.argsort(-scores, kind="stable")
        starts = np.flatnonzero(np.diff(scores[order], prepend=np.inf))  # tied rows are flagged together
        right, wrong = (
            np.add.reduceat((kept * kind)[:, order], starts, axis=1) for kind in (is_positive, ~is_positive)
        )
        found = right.cumsum(axis=1)
        precision = _ratio(found, found + wrong.cumsum(axis=1))
        # A masked division leaves out a class that has no articles, or no others.
        precisions.append(np.ma.divide((right * precision).sum(axis=1), found[:, -1]))
        areas.append(np.ma.divide((wrong * (found - right / 2)).sum(axis=1), found[:, -1] * wrong.sum(axis=1)))
    return {
        "average_precision": np.ma.stack(precisions).mean(axis=0).filled(0),
        "auc": np.ma.stack(areas).mean(axis=0).filled(0.5),
    }


def _of_regression(
    targets: np.ndarray, values: np.ndarray, mean: Callable[[np.ndarray], np.ndarray]
) -> dict[str, np.ndarray]:
    """R² and the correlation are 0 where the targets, or the predictions, do not vary."""
    y = targets - np.median(targets)  # or large means would swallow the variances
    x = values - np.median(values)

    def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        found = mean(a * b) - mean(a) * mean(b)
        return found * (abs(found) > 1e-12 * abs(a * b).mean())

    squared = mean((values - targets) ** 2)
    variance = covariance(y, y)
    return {
        "r2": _ratio(variance - squared, variance),
        "pearson": _ratio(covariance(x, y), np.sqrt(variance * covariance(x, x))),
        "rmse": np.sqrt(squared),
        "mae": mean(abs(values - targets)),
    }


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros(top.shape), where=bottom > 0)


def trainer_metrics(label_names: Sequence[str], task: str = SINGLE_LABEL) -> Callable[[Any], dict[str, float]]:
    """A `compute_metrics` for `Trainer`. It needs no network, and shares no file between processes."""
    import datasets
    import evaluate  # slow to import, and only training needs it

    class ArticleMetrics(evaluate.Metric):
        def _info(self) -> evaluate.MetricInfo:
            numbers = [datasets.Value("float64")]
            one = datasets.Value("int64" if task == SINGLE_LABEL else "float64")
            columns = {"predictions": numbers, "references": numbers if task == MULTI_LABEL else one}
            return evaluate.MetricInfo("The metrics of audience-reg.", "", datasets.Features(columns))

        def _compute(self, predictions: list[list[float]], references: list[Any]) -> dict[str, float]:
            return score(references, predictions, label_names)

    def compute_metrics(prediction: Any) -> dict[str, float]:
        logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
        probabilities = activate(np.asarray(logits, float).reshape(len(logits), -1), task)
        labels = prediction.label_ids if task == MULTI_LABEL else np.ravel(prediction.label_ids)
        metric = ArticleMetrics(keep_in_memory=True, cache_dir=str(cache_folder("metrics")), seed=0)
        return metric.compute(predictions=probabilities.tolist(), references=labels.tolist())

    return compute_metrics
