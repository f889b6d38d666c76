"""How good a set of predictions is: on all its articles, and with each article or group left out in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from audience_reg.errors import InputError
from audience_reg.storage import cache_folder

OVERALL = ("accuracy", "macro_f1", "macro_precision", "macro_recall", "auc", "ece", "brier")
PER_CLASS = ("precision", "recall", "f1")
CALIBRATION_BINS = 10


def score(labels: ArrayLike, probabilities: ArrayLike, label_names: Sequence[str]) -> dict[str, float]:
    """Every metric, from (n,) class numbers and (n, C) probabilities. Rows with a negative label are ignored.

    Macro averages run over the classes that occur in `labels`, so that two models are averaged over the same
    classes. A metric that is undefined is left out: those of a class that does not occur, and AUC with one class.
    """
    labels, probabilities = np.asarray(labels, dtype=np.int64), np.asarray(probabilities, dtype=np.float64)
    if probabilities.shape != (len(labels), len(label_names)) or (labels >= len(label_names)).any():
        raise InputError(
            f"Expected one probability for each of {len(labels)} articles and {len(label_names)} classes, and labels "
            f"below {len(label_names)}; got probabilities of shape {probabilities.shape}."
        )
    known = labels >= 0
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
    member = sparse.csr_array((np.ones(n), (units + 1, np.arange(n))))

    def sums(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        return values.sum(axis=0) - member @ values

    classes = np.arange(len(label_names))
    truth, guess = labels[:, None] == classes, probabilities.argmax(axis=1)[:, None] == classes
    actual, predicted, hits = sums(truth), sums(guess), sums(truth & guess)
    size, present = actual.sum(axis=1), actual > 0
    per_class = {
        "precision": _ratio(hits, predicted),
        "recall": _ratio(hits, actual),
        "f1": _ratio(2 * hits, actual + predicted),
    }
    scores = {"accuracy": _ratio(hits.sum(axis=1), size)}
    for name in ("f1", "precision", "recall"):
        scores[f"macro_{name}"] = _ratio((per_class[name] * present).sum(axis=1), present.sum(axis=1))

    if present[0].sum() > 1:
        pairs = actual * (size[:, None] - actual)
        everyone, own_unit = _rivals_below(probabilities, truth, 0 * units), _rivals_below(probabilities, truth, units)
        # A pair is lost with either of its rows; pairs inside one unit would be taken away twice.
        lost = np.where(truth, everyone - own_unit, actual[0] - everyone)
        ordered = (everyone * truth).sum(axis=0) - member @ lost
        counted = (pairs > 0).sum(axis=1)
        scores["auc"] = np.where(counted, _ratio(_ratio(ordered, pairs).sum(axis=1), counted), 0.5)

    confidence = probabilities.max(axis=1)
    bins = np.clip(np.ceil(confidence * CALIBRATION_BINS), 1, CALIBRATION_BINS)
    gaps = (bins[:, None] == np.arange(1, CALIBRATION_BINS + 1)) * ((truth & guess).any(axis=1) - confidence)[:, None]
    scores["ece"] = _ratio(np.abs(sums(gaps)).sum(axis=1), size)
    # Halved for two classes, as is usual: then it is the squared error of one class's probability.
    scores["brier"] = _ratio(sums(((probabilities - truth) ** 2).sum(axis=1)), size) / (2 if len(classes) == 2 else 1)
    for c in np.flatnonzero(present[0]).tolist():
        scores |= {f"{name}_{label_names[c]}": per_class[name][:, c] for name in PER_CLASS}
    return scores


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


def trainer_metrics(label_names: Sequence[str]) -> Callable[[Any], dict[str, float]]:
    """A `compute_metrics` for `Trainer`. It needs no network, and shares no file between processes."""
    import datasets
    import evaluate  # slow to import, and only training needs it

    class ArticleMetrics(evaluate.Metric):
        def _info(self) -> evaluate.MetricInfo:
            columns = {"predictions": datasets.List(datasets.Value("float64")), "references": datasets.Value("int64")}
            return evaluate.MetricInfo(
                description="Precision, recall, F1, accuracy, AUC and calibration, from class probabilities.",
                citation="",
                features=datasets.Features(columns),
            )

        def _compute(self, predictions: list[list[float]], references: list[int]) -> dict[str, float]:
            return score(references, predictions, label_names)

    def compute_metrics(prediction: Any) -> dict[str, float]:
        logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
        probabilities = special.softmax(np.asarray(logits, dtype=np.float64), axis=1)
        metric = ArticleMetrics(keep_in_memory=True, cache_dir=str(cache_folder("metrics")), seed=0)
        return metric.compute(predictions=probabilities.tolist(), references=np.ravel(prediction.label_ids).tolist())

    return compute_metrics
