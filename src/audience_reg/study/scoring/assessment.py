"""How good one classifier is: its scores with their intervals, and what to know before trusting them."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from audience_reg.data import Corpus, audit
from audience_reg.data.labels import REGRESSION, can_learn
from audience_reg.storage import write_text
from audience_reg.study.scoring import thresholds
from audience_reg.study.scoring.metrics import MAIN_METRIC, in_prose
from audience_reg.study.scoring.significance import intervals
from audience_reg.study.scoring.test_set import MOST_RARE_NAMED, Interval, TestSet, prevalence, proportion

FILE = "test_results.json"
FEWEST_TESTED = 50  # articles, for a score to be printed
FEWEST_RARE = 5  # articles of the rare classes, for their average precision to be printed
WIDEST_INTERVAL = 0.9  # of the range from 0 to 1, likewise
AUDIENCE_SHORTCUTS = ("audience_size", "has_users", "has_follows")
CAUTIONS = ("shortcut", "rare_labels")  # the audit's findings that bear on the score
NAMING_ARTICLES = ("id_under_two_labels",)  # a card is published, and an article's id may hold its author


class Scores(dict[str, Any]):
    """The contents of test_results.json. `summary` is what the command prints."""

    summary = ""

    def add(self, prefix: str, found: dict[str, Interval], *, is_withheld: bool) -> None:
        """Each figure under its name, and the ends of its interval with `_low` and `_high`."""
        for metric, figure in found.items():
            for ending, value in zip(("", "_low", "_high"), figure, strict=True):
                self[f"{prefix}_{metric}{ending}"] = None if is_withheld else _finite(value)


class Predictions(NamedTuple):
    """For articles that the classifier, or its stand-in in cross-validation, did not train on. Each is (n, C)."""

    scores: np.ndarray  # as the saved classifier gives them
    chosen: np.ndarray  # bool: its decisions, which a regression ignores
    fair_scores: np.ndarray | None = None  # by a calibration that has not seen these labels, if the saved one has


@dataclass
class Assessment:
    """All that is said of a classifier's quality: in the terminal, in test_results.json and on its card."""

    sample: TestSet
    predictions: Predictions
    labels_trained: int | None
    method: str  # how the predictions were come by
    calibration: str | None
    findings: list[dict[str, Any]]

    @cached_property
    def figures(self) -> dict[str, Interval]:
        """Every metric, and each label's prevalence."""
        sample = self.sample
        scores, chosen, fair_scores = self.predictions
        found = intervals(sample, scores, chosen)
        if sample.task == REGRESSION:
            return found
        if fair_scores is not None:
            fair = intervals(sample, fair_scores, chosen)
            found |= {metric: fair[metric] for metric in ("ece", "brier")}
        columns = zip(sample.label_names, sample.truth.T, chosen.T, sample.labelled.truth.T, strict=True)
        for name, truth, given, every_truth in columns:
            if truth.any():  # these may rest on a handful of articles, where a symmetric interval fails
                found[f"precision_{name}"] = proportion(sample, truth, given)
                found[f"recall_{name}"] = proportion(sample, given, truth)
            found[f"prevalence_{name}"] = prevalence(sample.labelled, every_truth)
        return found

    def scores(self) -> Scores:
        sample = self.sample
        is_withheld = sample.weighting.is_withheld
        folds = len(np.unique(sample.folds))
        scores = Scores(test_articles=len(sample.labels), test_folds=folds, train_labels=self.labels_trained)
        scores.add("test", self.figures, is_withheld=is_withheld)
        lines = ["No test score can be given."] if is_withheld else _headlines(sample, self.figures)
        lines += filter(None, [self.method, self.calibration, sample.weighting.note])
        lines += [f"Caution: {finding['message']}" for finding in self.findings if finding["kind"] in CAUTIONS]
        scores.summary = "\n".join(lines)
        return scores

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, json.dumps(self.scores(), indent=2) + "\n")
        sample = self.sample
        if sample.task != REGRESSION and sample.weighting.can_promise:
            columns = zip(sample.label_names, self.predictions.scores.T, sample.truth.T, strict=True)
            thresholds.write_promises(folder, {name: thresholds.promises(sample, *own) for name, *own in columns})

    def card_facts(self) -> dict[str, Any]:
        sample = self.sample
        shown = {} if sample.weighting.is_withheld else {f"test_{name}": one for name, one in self.figures.items()}
        facts: dict[str, Any] = {
            "metrics": {name: figure.estimate for name, figure in shown.items()},
            "intervals": {name: tuple(map(_finite, figure[1:])) for name, figure in shown.items()},
            "estimate": self.method,
            "calibration": self.calibration,
            "weighting": sample.weighting.note.splitlines(),
            "labels": self.labels_trained,
            "findings": [finding["message"] for finding in self.findings if finding["kind"] not in NAMING_ARTICLES],
        }
        if shown and sample.task != REGRESSION:
            facts["thresholds"] = thresholds.by_share_flagged(sample, self.predictions.scores)
        return facts


def _headlines(sample: TestSet, found: dict[str, Interval]) -> list[str]:
    """The main scores and the rare labels. One line stands for all the scores that the test is too small to give."""
    rare = list(compress(sample.label_names, sample.labelled.rare))
    titles = {MAIN_METRIC[sample.task]: f"Test {in_prose(MAIN_METRIC[sample.task])}"}
    if rare and "average_precision" in found:
        of = f"of {rare[0]}" if len(sample.ranked) == 1 else "over the labels"
        titles["average_precision"] = f"Average precision {of}"

    lines = []
    vague = []
    for metric, title in titles.items():
        is_narrow = np.ptp(np.clip(found[metric], 0, 1)) <= WIDEST_INTERVAL
        has_rare = metric != "average_precision" or sample.truth[:, sample.ranked].sum() >= FEWEST_RARE
        if is_narrow and has_rare and len(sample.labels) >= FEWEST_TESTED and can_learn(sample.labels):
            lines.append(f"{title} {found[metric].in_words('.3f')}.")
        else:
            vague.append(in_prose(metric))
    if vague:
        lines.append(f"The test is too small to give {' or '.join(vague)}: {_how_small(sample)}")

    rare.sort(key=lambda name: found[f"prevalence_{name}"].estimate)
    for name in rare[:MOST_RARE_NAMED]:
        lines.append(f"{name} is rare: {found[f'prevalence_{name}'].in_words('.1%')} of the articles.")
    if len(rare) > MOST_RARE_NAMED:
        lines.append(f"{len(rare)} labels are rare in all. test_results.json has each.")
    return lines


def _how_small(sample: TestSet) -> str:
    """What the test has too few of, and what to do."""
    has_spare_labels = len(sample.labelled.labels) > 2 * len(sample.labels)
    size = f"it has {len(sample.labels):,} articles"
    if sample.group_count:
        size += f" from {sample.group_count:,} of the groups"
    elif sample.task != REGRESSION:
        counts = sample.truth.sum(axis=0)
        size += f", {counts.min():,} of them {sample.label_names[counts.argmin()]}"
    kfold = "group-kfold" if sample.group_count else "kfold"
    other_way = f", raise --test_size, or test on every label with --split {kfold}" if has_spare_labels else ""
    return f"{size}. Label more with `audience-reg sample`{other_way}."


def findings_for(corpus: Corpus, sample: TestSet, split_name: str, *, reads_audience: bool) -> list[dict[str, Any]]:
    """The audit's findings, less the shortcuts that this classifier cannot take or that this split shuts."""
    is_open = {"group": not sample.group_count, "source": True, "time": split_name != "time"}  # a text gives these away
    is_open |= dict.fromkeys(AUDIENCE_SHORTCUTS, reads_audience)
    return [one for one in audit(corpus)["findings"] if "shortcut" not in one or is_open.get(one["shortcut"])]


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
