"""Test articles, what each stands for, how they depend on each other, and how much a score on them owes to luck."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from audience_reg.data import Corpus, Split
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL, is_labelled, task_of
from audience_reg.data.near_copies import near_copies
from audience_reg.data.probabilities import are_rare, effective_count, label_shares, truth_table
from audience_reg.study.rows import are_given, tested_rows, with_label
from audience_reg.study.scoring.metrics import CALIBRATION_BINS, IN_TARGET_UNITS, OF_RANKING, OVERALL, ranked_labels
from audience_reg.study.scoring.weighting import Weighting, find_weighting

# No error among n articles does not make the error rate 0. So a variance gets so many imagined articles' worth.
IMAGINED = 2
UNSEEN_ERRORS = 3  # so many may be missing from a sample that shows none
FEWEST_IN_RARE_CLASS = 2  # a lone label is a slip as often as a class
MOST_RARE_NAMED = 5  # classes, in a summary


class Interval(NamedTuple):
    """An estimate and the ends of its confidence interval."""

    estimate: float
    low: float
    high: float

    def in_words(self, form: str) -> str:
        return f"{self.estimate:{form}} (95% interval {self.low:{form}} to {self.high:{form}})"


NO_GAIN = Interval(0.0, 0.0, 0.0)  # of a classifier over itself, on any test set
UNKNOWN = Interval(np.nan, np.nan, np.nan)


@dataclass(frozen=True)
class TestSet:
    """The test articles of all folds."""

    __test__ = False  # pytest would take it for a test

    labels: np.ndarray
    label_names: Sequence[str]
    folds: np.ndarray  # which fold tested each article
    units: np.ndarray  # articles that are not independent, such as copies of one text, share a number
    groups: np.ndarray | None = None  # only where the split holds whole groups out
    weighted_by: Weighting | None = None
    every_label: "TestSet | None" = None  # the labelled articles, tested or not, if their weights hold too

    @classmethod
    def of(cls, corpus: Corpus, folds: Sequence[Split], caution: str | None = None) -> "TestSet":
        """Weighted to stand for the corpus, unless a `caution` says why they can give no figure."""
        labels = corpus.labels()
        known = is_labelled(labels)
        rows = tested_rows(folds)
        if caution:
            weighting = Weighting.withheld(len(labels), caution)
        elif are_given(folds):  # people often draw their own test set at random, however they picked the rest
            weighting = find_weighting(corpus, labels, np.union1d(rows, np.flatnonzero(~known)))
        else:
            weighting = find_weighting(corpus, labels)
        numbers = np.full(len(labels), -1)
        for number, fold in enumerate(folds):
            numbers[fold.test] = number
        whole = cls(labels, corpus.label_names, numbers, near_copies(corpus), held_out_groups(corpus, folds), weighting)
        return replace(whole.take(rows), every_label=None if are_given(folds) else whole.take(known))

    def take(self, rows: np.ndarray) -> "TestSet":
        groups = None if self.groups is None else self.groups[rows]
        weighting = self.weighting.take(rows)
        return TestSet(self.labels[rows], self.label_names, self.folds[rows], self.units[rows], groups, weighting)

    @cached_property
    def weighting(self) -> Weighting:
        return self.weighted_by or Weighting.equal(len(self.labels))

    @property
    def weights(self) -> np.ndarray:
        return self.weighting.values

    def for_flagged(self) -> "TestSet":
        """With the weights by which to measure and promise a precision."""
        flagged = self.weighting.flagged
        return self if flagged is None else replace(self, weighted_by=replace(self.weighting, values=flagged))

    @property
    def labelled(self) -> "TestSet":
        """The articles that say how common each label is."""
        return self.every_label or self

    @property
    def task(self) -> str:
        return task_of(self.labels)

    @property
    def group_count(self) -> int:
        """How many held-out groups are tested, if any."""
        return 0 if self.groups is None else len(np.unique(self.groups))

    @cached_property
    def alternatives(self) -> list[np.ndarray]:
        """Other weights that the data allows as well. None where the weights are known."""
        factors = self.weighting.factors
        return [] if factors is None else list(self.weights * factors[:, self.weighting.classes])

    @cached_property
    def truth(self) -> np.ndarray:
        """(n, C) bool: the labels that apply."""
        return truth_table(self.labels, len(self.label_names))

    @cached_property
    def shares(self) -> np.ndarray:
        """(C,): how common each label is in the corpus."""
        return label_shares(self.labels, len(self.label_names), self.weights)

    @cached_property
    def rare(self) -> np.ndarray:
        """(C,) bool."""
        if self.task == REGRESSION:
            return np.zeros(1, bool)
        is_class = self.truth.sum(axis=0) >= FEWEST_IN_RARE_CLASS
        return are_rare(self.shares * is_class, self.task)

    @cached_property
    def partitions(self) -> dict[str, np.ndarray]:
        """Each way to leave articles out, numbered from 0 without gaps."""
        parts = {"units": self.units, "folds": self.folds, "groups": self.groups}
        return {name: np.unique(ids, return_inverse=True)[1] for name, ids in parts.items() if ids is not None}

    def totals(self, values: np.ndarray | float = 1) -> np.ndarray:
        """The weighted sum of (n,) values in each part that is independent of the others."""
        return np.bincount(self.partitions["units" if self.groups is None else "groups"], self.weights * values)

    @cached_property
    def degrees_of_freedom(self) -> float:
        """0 for one group, which says nothing of other groups."""
        totals = self.totals()
        return max(effective_count(totals) - 1, 1) if len(totals) > 1 else 0

    @cached_property
    def ranked(self) -> np.ndarray:
        """The labels that average precision is about. A regression ignores them."""
        return ranked_labels(self.labels, self.shares)

    @cached_property
    def _effective_counts(self) -> np.ndarray:
        return np.array([effective_count(self.weights[has_label]) for has_label in self.truth.T])

    def support(self, metric: str) -> float:
        """How many articles a metric rests on. A rare class weighs on a macro average as much as a common one."""
        if self.task == REGRESSION or metric in ("accuracy", "micro_f1", "ece", "brier"):
            return effective_count(self.weights)
        counts = self._effective_counts
        if self.alternatives and "recall" not in metric and metric != "auc":
            # Each labelled article of a common class stands for many, any of which may be taken for the rare class.
            counts = np.minimum(counts, self.weights @ self.truth / self.weights.max() + UNSEEN_ERRORS) * (counts > 0)
        if metric not in OVERALL:
            return counts[list(self.label_names).index(metric.split("_", 1)[1])]
        present = counts[self.ranked] if metric in OF_RANKING else counts[counts > 0]
        return len(present) / np.sqrt(np.mean(present**-2)) if len(present) else 1

    def unit(self, metric: str) -> float:
        return self.labels.std() if metric in IN_TARGET_UNITS else 1

    def step(self, metric: str) -> float:
        """About how far one article can move a metric."""
        return self.unit(metric) / self.support(metric)

    def bounds(self, metric: str) -> tuple[float, float]:
        """The least and the most that a metric can be."""
        if metric == "brier" and self.task == SINGLE_LABEL and len(self.label_names) > 2:
            return 0.0, 2.0
        if metric in IN_TARGET_UNITS:
            return 0.0, np.inf
        return {"r2": -np.inf, "pearson": -1.0}.get(metric, 0.0), 1.0

    def interval(self, metric: str, estimate: float, margin: float) -> Interval:
        """The estimate with this margin, as far as the metric can go.

        A share that came out near 0 or 1 also looks surer than it is. So it gets Wilson's interval, for as many
        articles as would give that margin (Korn and Graubard 1998).
        """
        middle = estimate
        if self.task != REGRESSION and metric not in ("ece", "brier"):
            spread = max(estimate * (1 - estimate), 0)
            pull = 1 / (1 + (spread + IMAGINED * self.step(metric)) / margin**2)
            middle += pull * (0.5 - estimate)
            margin = np.sqrt(pull * (1 - pull) * spread + pull**2 / 4)
        low = min(middle - margin, estimate)
        if metric == "ece":  # noise adds to the gap in every bin: a calibrated model shows up to this much on average
            low -= np.sqrt(CALIBRATION_BINS / (2 * np.pi * (self.degrees_of_freedom + 1)))
        return Interval(float(estimate), *np.clip([low, max(middle + margin, estimate)], *self.bounds(metric)).tolist())


def proportion(sample: TestSet, hits: np.ndarray, among: np.ndarray) -> Interval:
    """The share of the articles `among` that are `hits`; both are masks of the sample.

    With equal weights the 95% interval is Clopper and Pearson's. With others, the two totals are taken for gamma
    variables, each with one more article of the kind that the sample may have missed (Fay and Feuer 1997).
    """
    if not among.any():
        return Interval(0.0, 0.0, 1.0)
    share = float(np.average(hits[among], weights=sample.weights[among]))
    return Interval(share, least_share(sample, hits, among), 1 - least_share(sample, ~hits, among))


def least_share(sample: TestSet, hits: np.ndarray, among: np.ndarray, chance: float = 0.025) -> float:
    """The lower end of a `proportion`, which is too high with this chance."""
    right = among & hits
    wrong = among & ~hits
    if not right.any() or not sample.degrees_of_freedom:
        return 0.0
    # The weight that one more miss would have, had it turned up among these.
    like_it = sample.totals(~hits if sample.alternatives and (~hits & ~among).any() else among)
    own = sample.totals(right)
    misses = 1 + sample.weighting.skipped  # an article that was drawn and left without a label may be one too
    other = np.append(sample.totals(wrong), [like_it @ like_it / like_it.sum()] * misses)
    # Where a class's weight is an estimate, so is the ratio of the two totals.
    ratios = [weights[right].sum() / weights[wrong].sum() for weights in sample.alternatives if wrong.any()]
    doubt = np.log(np.clip(ratios, 1e-9, 1e9)).var() if ratios else 0.0
    own_count = 1 / (1 / effective_count(own) + doubt)
    odds = own.sum() / other.sum() * special.fdtri(2 * own_count, 2 * effective_count(other), chance)
    return float(odds / (1 + odds))


def prevalence(sample: TestSet, has_label: np.ndarray) -> Interval:
    """The share of articles with a label."""
    counted = proportion(sample, has_label, np.ones(len(has_label), bool))
    if not sample.alternatives:
        return counted
    # The labels' own counts say nothing here, since people chose them.
    draws = [np.average(has_label, weights=other) for other in sample.alternatives]
    low, high = np.quantile(draws, [0.0125, 0.9875]).tolist()
    share = counted.estimate
    return Interval(share, min(low, share), max(high, share))


def group_numbers(corpus: Corpus) -> np.ndarray:
    """Each article's group, or -1."""
    return pd.factorize(corpus.table("articles")["group"].to_pandas())[0]


def held_out_groups(corpus: Corpus, folds: Sequence[Split]) -> np.ndarray | None:
    """Each article's group, if these folds keep whole groups out of training, however they were made."""
    groups = group_numbers(corpus)
    labels = corpus.labels()
    if (groups[tested_rows(folds)] < 0).all():
        return None
    groups = np.where(groups < 0, len(groups) + np.arange(len(groups)), groups)  # without a group: a group of one
    shared = any(np.isin(groups[fold.test], groups[with_label(fold.train, labels)]).any() for fold in folds)
    return None if shared else groups
