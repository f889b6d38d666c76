"""How good one classifier is: its scores with their intervals, and what to know before trusting them."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from audience_reg.data import Corpus, audit
from audience_reg.data.labels import REGRESSION, task_of
from audience_reg.data.probabilities import decisions
from audience_reg.storage import write_text
from audience_reg.study.scoring import thresholds
from audience_reg.study.scoring.metrics import MAIN_METRIC, in_prose
from audience_reg.study.scoring.proportions import prevalence, proportion
from audience_reg.study.scoring.test_set import CROSS_VALIDATION, Interval, TestSet

QUANTILE = 0.975
MOST_RARE_NAMED = 5
TEXT_SHORTCUTS = ("group", "source", "time")  # a text can give these away
AUDIENCE_SHORTCUTS = ("audience_size", "has_users", "has_follows")
NAMING_ARTICLES = ("id_under_two_labels",)  # a card is published, and an article's id may hold its author

Finding = dict[str, Any]


class Scores(dict[str, Any]):
    """The contents of test_results.json. `summary` is what the command prints."""

    summary = ""


@dataclass(frozen=True)
class Predictions:
    """For articles that the classifier, or its stand-in in cross-validation, did not train on. Each is (n, C)."""

    leaned: np.ndarray  # these decide
    calibrated: np.ndarray  # as it is saved
    fairly_calibrated: np.ndarray  # the same, by a calibration that has not seen their labels


@dataclass
class Assessment:
    """All that is said of a classifier's quality: in the terminal, in test_results.json and on its card."""

    sample: TestSet
    predictions: Predictions
    labels_trained: int
    method: str  # how the predictions were come by
    calibration: str | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def is_withheld(self) -> bool:
        return self.sample.weighting.is_withheld

    @property
    def task(self) -> str:
        return task_of(self.sample.labels)

    @property
    def folds(self) -> int:
        return len(np.unique(self.sample.folds))

    @cached_property
    def figures(self) -> dict[str, Interval]:
        """Every metric, and each label's prevalence."""
        sample = self.sample
        if self.task == REGRESSION:
            return self._by_jackknife(self.predictions.calibrated, None)

        chosen = decisions(self.predictions.leaned, self.task)
        figures = self._by_jackknife(self.predictions.calibrated, chosen)
        fair = self._by_jackknife(self.predictions.fairly_calibrated, chosen)
        figures |= {metric: fair[metric] for metric in ("ece", "brier")}
        for name, truth, given in zip(sample.label_names, sample.truth.T, chosen.T, strict=True):
            if truth.any():  # these may rest on a handful of articles, where a symmetric interval fails
                figures[f"precision_{name}"] = proportion(sample, truth, given)
                figures[f"recall_{name}"] = proportion(sample, given, truth)
            figures[f"prevalence_{name}"] = prevalence(sample, truth)
        return figures

    def _by_jackknife(self, probabilities: np.ndarray, chosen: np.ndarray | None) -> dict[str, Interval]:
        sample = self.sample
        left_out = sample.left_out(probabilities, chosen)
        inflation = CROSS_VALIDATION if self.folds > 1 else 1
        figures = {}
        for metric, values in left_out["units"].items():
            margin = np.inf
            if sample.degrees_of_freedom:
                without = {name: scores[metric][1:] for name, scores in left_out.items()}
                deviation = np.sqrt(sample.variance(metric, without, inflation))
                margin = stats.t.ppf(QUANTILE, sample.degrees_of_freedom) * deviation
            low, high = sample.bounds(metric)
            value = float(values[0])
            figures[metric] = Interval(value, float(max(value - margin, low)), float(min(value + margin, high)))
        return figures

    def scores(self) -> Scores:
        scores = Scores(test_articles=len(self.sample.labels), test_folds=self.folds, train_labels=self.labels_trained)
        for metric, figure in self.figures.items():
            for ending, value in zip(("", "_low", "_high"), figure, strict=True):
                scores[f"test_{metric}{ending}"] = None if self.is_withheld else _finite(value)
        lines = [*self._headlines(), self.method, self.calibration, self.sample.weighting.note]
        lines += [f"Caution: {finding['message']}" for finding in self.findings if _is_caution(finding)]
        scores.summary = "\n".join(filter(None, lines))
        return scores

    def _headlines(self) -> list[str]:
        if self.is_withheld:
            return ["No test score can be given."]
        metric = MAIN_METRIC[self.task]
        lines = [f"Test {in_prose(metric)} {_in_words(self.figures[metric], '.3f')}."]
        names = list(compress(self.sample.label_names, self.sample.rare))
        if names and "average_precision" in self.figures:
            is_of_one = self.sample.ranked is not None and len(self.sample.ranked) == 1
            of = f"of {names[0]}" if is_of_one else "over the labels"
            lines.append(f"Average precision {of} {_in_words(self.figures['average_precision'], '.3f')}.")
        names.sort(key=lambda name: self.figures[f"prevalence_{name}"].estimate)
        for name in names[:MOST_RARE_NAMED]:
            lines.append(f"{name} is rare: {_in_words(self.figures[f'prevalence_{name}'], '.1%')} of the articles.")
        if len(names) > MOST_RARE_NAMED:
            lines.append(f"{len(names)} labels are rare in all. test_results.json has each.")
        return lines

    def write(self, folder: Path) -> None:
        write_text(folder / "test_results.json", json.dumps(self.scores(), indent=2) + "\n")
        # Precision follows the mix of classes, so an estimated mix is too unsure to promise one.
        if self.task != REGRESSION and not self.is_withheld and not self.sample.alternatives:
            thresholds.write_promises(folder, thresholds.promises(self.sample, self.predictions.calibrated))

    def card_facts(self) -> dict[str, Any]:
        figures = {} if self.is_withheld else {f"test_{metric}": figure for metric, figure in self.figures.items()}
        facts: dict[str, Any] = {
            "metrics": {name: figure.estimate for name, figure in figures.items()},
            "intervals": {name: (_finite(figure.low), _finite(figure.high)) for name, figure in figures.items()},
            "estimate": self.method,
            "weighting": self.sample.weighting.note.splitlines(),
            "labels": self.labels_trained,
            "findings": [finding["message"] for finding in self.findings if finding["kind"] not in NAMING_ARTICLES],
        }
        if figures and self.task != REGRESSION:
            facts["thresholds"] = thresholds.by_share_flagged(self.sample, self.predictions.calibrated)
        if self.calibration:
            facts["calibration"] = self.calibration
        return facts


def findings_for(corpus: Corpus, sample: TestSet, split_name: str, *, reads_audience: bool) -> list[Finding]:
    """The audit's findings, less the shortcuts that this classifier cannot take or that this split shuts."""
    shortcuts = set(TEXT_SHORTCUTS)
    if reads_audience:
        shortcuts.update(AUDIENCE_SHORTCUTS)
    if sample.groups is not None:
        shortcuts.remove("group")
    if split_name == "time":
        shortcuts.remove("time")
    findings = audit(corpus)["findings"]
    return [finding for finding in findings if "shortcut" not in finding or finding["shortcut"] in shortcuts]


def _is_caution(finding: Finding) -> bool:
    """Whether it bears on the score."""
    return finding["kind"] in ("shortcut", "rare_labels")


def _in_words(figure: Interval, form: str) -> str:
    return f"{figure.estimate:{form}} (95% interval {figure.low:{form}} to {figure.high:{form}})"


def _finite(value: float) -> float | None:
    return value if np.isfinite(value) else None
