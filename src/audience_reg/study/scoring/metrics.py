"""How good a set of predictions is: on all its articles, and with each article or group left out in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from audience_reg.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, activate, is_labelled, task_of
from audience_reg.errors import InputError
from audience_reg.storage import cache_folder

MAIN_METRIC = {SINGLE_LABEL: "macro_f1", MULTI_LABEL: "macro_f1", REGRESSION: "r2"}
NAMES = {
    "macro_f1": "Macro-F1",
    "micro_f1": "Micro-F1",
    "accuracy": "Accuracy",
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
IN_TARGET_UNITS = ("rmse", "mae")
CALIBRATION_BINS = 10

_Sums = Callable[[np.ndarray], np.ndarray]


def in_prose(metric: str) -> str:
    """A metric's name inside a sentence."""
    return NAMES[metric].replace("Macro", "macro")


def truth_table(labels: np.ndarray, classes: int) -> np.ndarray:
    """(n, C) bool: the labels that apply."""
    return labels > 0.5 if labels.ndim == 2 else labels[:, None] == np.arange(classes)


def decisions(probabilities: np.ndarray, task: str) -> np.ndarray:
    """Bool, shaped like `probabilities`: the likeliest class, or every label that is likelier than not."""
    if task == MULTI_LABEL:
        return probabilities > 0.5
    return probabilities.argmax(axis=-1)[..., None] == np.arange(probabilities.shape[-1])


def confidence_and_outcome(labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What calibration compares: the probability of the chosen class and whether it is right, each (n, 1).

    With several labels per article: every label's probability and whether it applies, each (n, C).
    """
    if labels.ndim == 2:
        return probabilities, labels > 0.5
    return probabilities.max(axis=1, keepdims=True), (probabilities.argmax(axis=1) == labels)[:, None]


def score(labels: ArrayLike, probabilities: ArrayLike, label_names: Sequence[str]) -> dict[str, float]:
    """Every metric, from the labels of any task and (n, C) probabilities, or (n, 1) values for regression.

    Unlabelled rows are ignored. Macro averages run over the classes that occur in `labels`, so that two models are
    averaged over the same classes. A metric that is undefined is left out: those of a class that does not occur, and
    AUC with one class.
    """
    labels = np.asarray(labels)
    probabilities = np.asarray(probabilities, dtype=np.float64)
    unknown = task_of(labels) == SINGLE_LABEL and (labels >= len(label_names)).any()
    if probabilities.shape != (len(labels), len(label_names)) or unknown:
        raise InputError(
            f"Expected one probability for each of {len(labels)} articles and {len(label_names)} classes, and labels "
            f"below {len(label_names)}; got probabilities of shape {probabilities.shape}."
        )
    known = is_labelled(labels)
    if not known.any():
        raise InputError("There is no labelled article to score. Give the evaluation set some labels.")
    scores = jackknife(labels[known], probabilities[known], label_names, np.zeros(known.sum(), dtype=np.int64))
    return {name: float(values[0]) for name, values in scores.items()}


def jackknife(
    labels: np.ndarray, probabilities: np.ndarray, label_names: Sequence[str], units: np.ndarray
) -> dict[str, np.ndarray]:
    """Each metric as (1 + G,) values: on all rows, then without the rows of each unit 0 … G-1.

    Every metric is a function of sums over rows, so leaving a unit out is a subtraction.
    """
    n = len(labels)
    task = task_of(labels)
    member = sparse.csr_array((np.ones(n), (units + 1, np.arange(n))))

    def sums(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        return values.sum(axis=0) - member @ values

    if task == REGRESSION:
        return _regression(labels.astype(np.float64), probabilities[:, 0].astype(np.float64), sums)
    truth = truth_table(labels, len(label_names))
    guess = decisions(probabilities, task)
    actual = sums(truth)
    predicted = sums(guess)
    hits = sums(truth & guess)
    size = sums(np.ones(n))
    present = actual > 0
    per_class = {
        "precision": _ratio(hits, predicted),
        "recall": _ratio(hits, actual),
        "f1": _ratio(2 * hits, actual + predicted),
    }
    scores = {"accuracy": _ratio(sums((truth == guess).all(axis=1)), size)}
    for name in ("f1", "precision", "recall"):
        scores[f"macro_{name}"] = _ratio((per_class[name] * present).sum(axis=1), present.sum(axis=1))
    if task == MULTI_LABEL:
        scores["micro_f1"] = _ratio(2 * hits.sum(axis=1), (actual + predicted).sum(axis=1))

    pairs = actual * (size[:, None] - actual)
    if pairs[0].any():
        everyone = _rivals_below(probabilities, truth, 0 * units)
        own_unit = _rivals_below(probabilities, truth, units)
        # A pair is lost with either of its rows; pairs inside one unit would be taken away twice.
        lost = np.where(truth, everyone - own_unit, actual[0] - everyone)
        ordered = (everyone * truth).sum(axis=0) - member @ lost
        counted = (pairs > 0).sum(axis=1)
        scores["auc"] = np.where(counted, _ratio(_ratio(ordered, pairs).sum(axis=1), counted), 0.5)

    confidence, outcome = confidence_and_outcome(labels, probabilities)
    bins = np.clip(np.ceil(confidence * CALIBRATION_BINS), 1, CALIBRATION_BINS)
    gaps = [((bins == number + 1) * (outcome - confidence)).mean(axis=1) for number in range(CALIBRATION_BINS)]
    scores["ece"] = _ratio(np.abs(sums(np.column_stack(gaps))).sum(axis=1), size)
    # Halved for two classes, as is usual: then it is the squared error of one class's probability.
    parts = len(label_names) if task == MULTI_LABEL or len(label_names) == 2 else 1
    scores["brier"] = _ratio(sums(((probabilities - truth) ** 2).sum(axis=1)), size) / parts
    for c in np.flatnonzero(present[0]).tolist():
        scores |= {f"{name}_{label_names[c]}": per_class[name][:, c] for name in PER_CLASS}
    return scores


def _regression(targets: np.ndarray, values: np.ndarray, sums: _Sums) -> dict[str, np.ndarray]:
    """R² and the correlation are 0 where the targets, or the predictions, do not vary."""
    size = sums(np.ones(len(targets)))
    errors = values - targets
    y, x = targets - np.median(targets), values - np.median(values)  # or large means would swallow the variances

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


def _rivals_below(probabilities: np.ndarray, truth: np.ndarray, units: np.ndarray) -> np.ndarray:
    """(n, C): how many rows of the same unit, on the other side of class c, score lower on c. Ties count half."""
    below = np.empty(probabilities.shape)
    first = units * len(units)  # ranks are offset by unit, so that one search serves all units
    for c in range(probabilities.shape[1]):
        keys = first + np.unique(probabilities[:, c], return_inverse=True)[1]
        for side in (truth[:, c], ~truth[:, c]):
            find = np.sort(keys[~side]).searchsorted
            below[side, c] = (find(keys[side], "left") + find(keys[side], "right")) / 2 - find(first[side])
    return below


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
