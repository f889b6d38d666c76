"""Test articles, how they depend on each other, and how much a score on them owes to luck."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from audience_reg.data import Corpus, Split
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL, is_labelled, task_of
from audience_reg.study.scoring.metrics import IN_TARGET_UNITS, OVERALL, truth_table

# Each article is tested once and trains the other folds' models, which up to doubles the variance of a score.
CROSS_VALIDATION = 2


@dataclass(frozen=True)
class TestSet:
    """The test articles of all folds."""

    __test__ = False  # pytest would take it for a test

    labels: np.ndarray
    label_names: Sequence[str]
    folds: np.ndarray  # which fold tested each article
    units: np.ndarray  # articles that are not independent, such as copies of one text, share a number
    groups: np.ndarray | None = None  # only where the split holds whole groups out

    @classmethod
    def of(cls, corpus: Corpus, folds: Sequence[Split]) -> "TestSet":
        rows = np.concatenate([fold.test for fold in folds])
        numbers = np.repeat(np.arange(len(folds)), [len(fold.test) for fold in folds])
        groups = held_out_groups(corpus, folds)
        groups = None if groups is None else groups[rows]
        return cls(corpus.labels()[rows], corpus.label_names, numbers, corpus.copies[rows], groups)

    def take(self, rows: np.ndarray) -> "TestSet":
        groups = None if self.groups is None else self.groups[rows]
        return TestSet(self.labels[rows], self.label_names, self.folds[rows], self.units[rows], groups)

    @cached_property
    def partitions(self) -> dict[str, np.ndarray]:
        """Each way to leave articles out, numbered from 0 without gaps."""
        parts = {"units": self.units, "folds": self.folds, "groups": self.groups}
        return {name: np.unique(ids, return_inverse=True)[1] for name, ids in parts.items() if ids is not None}

    @property
    def independent(self) -> np.ndarray:
        """The partition whose parts are independent of each other."""
        return self.partitions["units" if self.groups is None else "groups"]

    @property
    def degrees_of_freedom(self) -> float:
        """0 for one group, which says nothing of other groups."""
        return max(effective_count(np.bincount(self.independent)) - 1, 1) if self.independent.max() else 0

    def support(self, metric: str) -> float:
        """How many articles a metric rests on. A rare class weighs on a macro average as much as a common one."""
        if task_of(self.labels) == REGRESSION or metric in ("accuracy", "micro_f1", "ece", "brier"):
            return len(self.labels)
        counts = truth_table(self.labels, len(self.label_names)).sum(axis=0)
        if metric not in OVERALL:
            return counts[list(self.label_names).index(metric.split("_", 1)[1])]
        present = counts[counts > 0]
        return len(present) ** 2 / (1 / present).sum() if len(present) else 1

    def bounds(self, metric: str) -> tuple[float, float]:
        """The least and the most that a metric can be."""
        if metric == "brier" and task_of(self.labels) == SINGLE_LABEL and len(self.label_names) > 2:
            return 0.0, 2.0
        if metric in IN_TARGET_UNITS:
            return 0.0, np.inf
        return {"r2": -np.inf, "pearson": -1.0}.get(metric, 0.0), 1.0

    def variance(self, metric: str, without: Mapping[str, np.ndarray], inflation: float = 1) -> float:
        """Of a score over test sets like this one, from its values without each unit, and without each group."""
        # A few groups may agree by chance, but they are never surer than their articles.
        variance = inflation * max(jackknife_variance(values) for values in without.values())
        # No error among n articles does not make the error rate 0: this keeps a margin of about 3 / n.
        return variance + 2 * (self.labels.var() if metric in IN_TARGET_UNITS else 1) / self.support(metric) ** 2


def group_numbers(corpus: Corpus) -> np.ndarray:
    """Each article's group, or -1."""
    return pd.factorize(corpus.table("articles")["group"].to_pandas())[0]


def held_out_groups(corpus: Corpus, folds: Sequence[Split]) -> np.ndarray | None:
    """Each article's group, if these folds keep whole groups out of training, however they were made."""
    groups = group_numbers(corpus)
    labelled = is_labelled(corpus.labels())
    if not any((groups[fold.test] >= 0).any() for fold in folds):
        return None
    groups = np.where(groups < 0, len(groups) + np.arange(len(groups)), groups)  # without a group: a group of one
    shared = any(np.isin(groups[fold.test], groups[fold.train[labelled[fold.train]]]).any() for fold in folds)
    return None if shared else groups


def effective_count(weights: np.ndarray) -> float:
    """How many equal parts these unequal ones are worth."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def jackknife_variance(without: np.ndarray) -> float:
    return float((len(without) - 1) * without.var())
