"""How good one classifier is: its scores with their intervals, and what to know before trusting them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from audience_reg.data import Corpus, audit
from audience_reg.data.labels import REGRESSION, task_of
from audience_reg.storage import write_text
from audience_reg.study.scoring.metrics import MAIN_METRIC, decisions, in_prose, jackknife, truth_table
from audience_reg.study.scoring.test_set import CROSS_VALIDATION, TestSet, effective_count

QUANTILE = 0.975
THRESHOLDS = (0.5, 0.7, 0.8, 0.9, 0.95)
MANY_CLASSES = 4
FEWER_THRESHOLDS = (0.5, 0.9)
MOST_CLASSES = 25  # with more, the table by threshold takes all labels together
NAMING_ARTICLES = ("id_under_two_labels",)  # a card is published, and an article's id may hold its author


class Scores(dict[str, Any]):
    """The contents of test_results.json. `summary` is what the command prints."""

    summary = ""


@dataclass
class Assessment:
    """Predictions on articles that the classifier, or its stand-in in cross-validation, did not train on."""

    sample: TestSet
    probabilities: np.ndarray
    labels_trained: int
    method: str  # how the predictions were come by
    calibration: str | None = None
    findings: list[dict[str, Any]] = field(default_factory=list)
    reads_audience: bool = False

    def __post_init__(self) -> None:
        sample = self.sample
        self.task = task_of(sample.labels)
        self.folds = len(np.unique(sample.folds))
        self.inflation = CROSS_VALIDATION if self.folds > 1 else 1
        left_out = {
            name: jackknife(sample.labels, self.probabilities, sample.label_names, units)
            for name, units in sample.partitions.items()
            if name != "folds"
        }
        self.values = {metric: float(values[0]) for metric, values in left_out["units"].items()}
        self.intervals = {
            metric: self._interval(metric, {name: part[metric][1:] for name, part in left_out.items()})
            for metric in self.values
        }

    @property
    def shortcuts(self) -> tuple[str, ...]:
        """Those of the audit's shortcuts that can flatter this classifier."""
        return ("group", "source", "time", "id", *("audience_size", "has_users", "has_follows") * self.reads_audience)

    def _interval(self, metric: str, without: dict[str, np.ndarray]) -> tuple[float, float]:
        sample = self.sample
        margin = np.inf
        if freedom := sample.degrees_of_freedom:
            margin = stats.t.ppf(QUANTILE, freedom) * np.sqrt(sample.variance(metric, without, self.inflation))
        low, high = sample.bounds(metric)
        return float(max(self.values[metric] - margin, low)), float(min(self.values[metric] + margin, high))

    def scores(self) -> Scores:
        scores = Scores(test_articles=len(self.probabilities), test_folds=self.folds, train_labels=self.labels_trained)
        for metric, value in self.values.items():
            low, high = _finite(self.intervals[metric])
            scores |= {f"test_{metric}": value, f"test_{metric}_low": low, f"test_{metric}_high": high}
        metric = MAIN_METRIC[self.task]
        low, high = self.intervals[metric]
        lines = [f"Test {in_prose(metric)} {self.values[metric]:.3f} (95% interval {low:.3f} to {high:.3f})."]
        lines += [self.method, self.calibration or ""]
        lines += [f"Caution: {one['message']}" for one in self.findings if one.get("shortcut") in self.shortcuts]
        scores.summary = "\n".join(filter(None, lines))
        return scores

    def write(self, folder: Path) -> None:
        write_text(folder / "test_results.json", json.dumps(self.scores(), indent=2) + "\n")

    def card_facts(self) -> dict[str, Any]:
        return {
            "metrics": {"test_articles": len(self.probabilities)} | {f"test_{k}": v for k, v in self.values.items()},
            "intervals": {f"test_{metric}": _finite(ends) for metric, ends in self.intervals.items()},
            "estimate": self.method,
            "labels": self.labels_trained,
            "thresholds": self.thresholds(),
            "findings": [one["message"] for one in self.findings if one["kind"] not in NAMING_ARTICLES],
        } | ({"calibration": self.calibration} if self.calibration else {})

    def thresholds(self) -> list[dict[str, Any]]:
        """For answers with at least a given score: the share of articles that get one, and the share that are right."""
        if self.task == REGRESSION:
            return []
        names = self.sample.label_names
        units = self.sample.independent
        truth = truth_table(self.sample.labels, len(names))
        chosen = decisions(self.probabilities, self.task)
        columns: dict[str | None, Any] = {None: slice(None)}
        if len(names) <= MOST_CLASSES:
            columns |= {name: slice(number, number + 1) for number, name in enumerate(names)}
        rows = []
        for name, column in columns.items():
            for threshold in THRESHOLDS if name is None or len(names) <= MANY_CLASSES else FEWER_THRESHOLDS:
                given = (chosen & (self.probabilities >= threshold))[:, column]
                if (covered := given.any(axis=1)).any():
                    rows.append(
                        {
                            "label": name,
                            "threshold": threshold,
                            "articles": int(covered.sum()),
                            "coverage": self._share(covered.mean(), units),
                            "precision": self._share(truth[:, column][given].mean(), units[covered]),
                        }
                    )
        return rows

    def _share(self, share: float, units: np.ndarray) -> tuple[float, float, float]:
        """With Wilson's interval, for as many articles as these are worth."""
        weight = stats.norm.ppf(QUANTILE) ** 2 * self.inflation / effective_count(np.bincount(units))
        middle = share + weight / 2
        margin = np.sqrt(weight * share * (1 - share) + weight**2 / 4)
        low, high = np.clip(np.array([middle - margin, middle + margin]) / (1 + weight), 0, 1)
        return float(share), float(low), float(high)


def findings_for(corpus: Corpus, sample: TestSet, split_name: str) -> list[dict[str, Any]]:
    """The audit's findings, less the shortcuts that this split shuts."""
    shut = ["group"] * (sample.groups is not None) + ["time"] * (split_name == "time")
    return [one for one in audit(corpus)["findings"] if one.get("shortcut") not in shut]


def _finite(ends: tuple[float, float]) -> tuple[float | None, ...]:
    return tuple(end if np.isfinite(end) else None for end in ends)
