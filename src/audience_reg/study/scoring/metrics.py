"""How good a set of predictions is: on all its articles, and with each article or group left out in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, activate, is_labelled, task_of
from audience_reg.data.probabilities import decisions, label_shares, truth_table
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

_Sums = Callable[[np.ndarray], np.ndarray]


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


def score(labels: ArrayLike, probabilities: ArrayLike, label_names: Sequence[str]) -> dict[str, float]:
    """Every metric, from the labels of any task and (n, C) probabilities, or (n, 1) values for regression.

    Unlabelled rows are ignored. Macro averages run over the classes that occur in `labels`, so that two models are
    averaged over the same classes. A metric that is undefined is left out: those of a class that does not occur, and
    AUC and average precision with one class.
    """
    labels = np.asarray(labels)
    known = is_labelled(labels)
    if not known.any():
        raise InputError("There is no labelled article to score. Give the evaluation set some labels.")
    said = np.asarray(probabilities, dtype=np.float64)[known]
    scores = jackknife(labels[known], said, label_names, np.zeros(len(said), int))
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
    sums = _sums_without(units, weights)
    if task == REGRESSION:
        return _regression(labels.astype(np.float64), probabilities[:, 0].astype(np.float64), sums)

    truth = truth_table(labels, len(label_names))
    chosen = decisions(probabilities, task) if chosen is None else chosen
    scores, per_class = _of_decisions(truth, chosen, task, sums)
    if ranked is None:
        ranked = ranked_labels(labels, label_shares(labels, len(label_names), weights))
    if len(ranked) and (truth != truth[0]).any():
        scores |= _of_ranking(probabilities[:, ranked], truth[:, ranked], weights, units)
    scores |= _of_calibration(labels, probabilities, truth, sums)
    for column in np.flatnonzero(truth.any(axis=0)).tolist():
        scores |= {f"{name}_{label_names[column]}": per_class[name][:, column] for name in PER_CLASS}
    return scores


def _sums_without(units: np.ndarray, weights: np.ndarray) -> _Sums:
    """Most metrics are functions of sums over rows, so leaving a unit out is a subtraction."""
    member = sparse.csr_array((weights, (units + 1, np.arange(len(units)))))

    def sums(values: np.ndarray) -> np.ndarray:
        total = weights @ values
        rest = total - member @ values
        return np.where(np.abs(rest) > 1e-12 * np.abs(total), rest, 0)  # what is left of nothing is rounding

    return sums


def _of_decisions(
    truth: np.ndarray, chosen: np.ndarray, task: str, sums: _Sums
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The overall metrics, and those of each class as (1 + G, C)."""
    actual = sums(truth)
    predicted = sums(chosen)
    hits = sums(truth & chosen)
    present = actual > 0
    per_class = {
        "precision": _ratio(hits, predicted),
        "recall": _ratio(hits, actual),
        "f1": _ratio(2 * hits, actual + predicted),
    }
    scores = {"accuracy": _ratio(sums((truth == chosen).all(axis=1)), sums(np.ones(len(truth))))}
    for name in ("f1", "precision", "recall"):
        scores[f"macro_{name}"] = _ratio((per_class[name] * present).sum(axis=1), present.sum(axis=1))
    if task == MULTI_LABEL:
        scores["micro_f1"] = _ratio(2 * hits.sum(axis=1), (actual + predicted).sum(axis=1))
    return scores, per_class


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
        right = np.add.reduceat((kept * is_positive)[:, order], starts, axis=1)
        wrong = np.add.reduceat((kept * ~is_positive)[:, order], starts, axis=1)
        found = right.cumsum(axis=1)
        precision = _ratio(found, found + wrong.cumsum(axis=1))
        # A masked division leaves out a class that has no articles, or no others.
        precisions.append(np.ma.divide((right * precision).sum(axis=1), found[:, -1]))
        areas.append(np.ma.divide((wrong * (found - right / 2)).sum(axis=1), found[:, -1] * wrong.sum(axis=1)))
    return {
        "average_precision": np.ma.stack(precisions).mean(axis=0).filled(0),
        "auc": np.ma.stack(areas).mean(axis=0).filled(0.5),
    }


def _of_calibration(
    labels: np.ndarray, probabilities: np.ndarray, truth: np.ndarray, sums: _Sums
) -> dict[str, np.ndarray]:
    size = sums(np.ones(len(labels)))
    confidence, outcome = confidence_and_outcome(labels, probabilities)
    bins = np.ceil(confidence * CALIBRATION_BINS).clip(min=1)
    gaps = [((bins == number) * (outcome - confidence)).mean(axis=1) for number in np.unique(bins)]
    # Halved for two classes, as is usual: then it is the squared error of one class's probability.
    classes = truth.shape[1]
    parts = classes if task_of(labels) == MULTI_LABEL or classes == 2 else 1
    return {
        "ece": _ratio(np.abs(sums(np.column_stack(gaps))).sum(axis=1), size),
        "brier": _ratio(sums(((probabilities - truth) ** 2).sum(axis=1)), size) / parts,
    }


def _regression(targets: np.ndarray, values: np.ndarray, sums: _Sums) -> dict[str, np.ndarray]:
    """R² and the correlation are 0 where the targets, or the predictions, do not vary."""
    size = sums(np.ones(len(targets)))
    errors = values - targets
    y = targets - np.median(targets)  # or large means would swallow the variances
    x = values - np.median(values)

    def scatter(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        total = sums(a * b) - _ratio(sums(a) * sums(b), size)
        return np.where(np.abs(total) > 1e-12 * np.abs(a * b).sum(), total, 0)

    squared = sums(errors**2).clip(min=0)
    spread = scatter(y, y)
    return {
        "r2": _ratio(spread - squared, spread),
        "pearson": _ratio(scatter(x, y), np.sqrt(spread * scatter(x, x))),
        "rmse": np.sqrt(_ratio(squared, size)),
        "mae": _ratio(sums(np.abs(errors)), size),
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
            return evaluate.MetricInfo(
                description="Precision, recall, F1, accuracy, AUC and calibration; or the errors of a regression.",
                citation="",
                features=datasets.Features(columns),
            )

        def _compute(self, predictions: list[list[float]], references: list[Any]) -> dict[str, float]:
            return score(references, predictions, label_names)

    def compute_metrics(prediction: Any) -> dict[str, float]:
        logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
        probabilities = activate(np.asarray(logits, dtype=np.float64).reshape(len(logits), -1), task)
        labels = prediction.label_ids if task == MULTI_LABEL else np.ravel(prediction.label_ids)
        metric = ArticleMetrics(keep_in_memory=True, cache_dir=str(cache_folder("metrics")), seed=0)
        return metric.compute(predictions=probabilities.tolist(), references=labels.tolist())

    return compute_metrics
