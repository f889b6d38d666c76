"""Shares of weighted articles, such as a precision, with intervals that hold where few articles count."""

import numpy as np
from scipy import stats

from audience_reg.study.scoring.test_set import Interval, TestSet


def proportion(sample: TestSet, hits: np.ndarray, among: np.ndarray, level: float = 0.95) -> Interval:
    """The share of the articles `among` that are `hits`; both are masks of the sample.

    With equal weights the interval is Clopper and Pearson's. With others, the two totals are taken for gamma variables,
    each with one more article of the kind that the sample may have missed (Fay and Feuer 1997).
    """
    weights = sample.weights
    right = among & hits
    wrong = among & ~hits
    if not among.any():
        return Interval(0.0, 0.0, 1.0)
    if not sample.degrees_of_freedom:
        return Interval(float(weights[right].sum() / weights[among].sum()), 0.0, 1.0)

    # Where a class's weight is an estimate, so is the ratio of the two totals.
    ratios = [other[right].sum() / other[wrong].sum() for other in sample.alternatives if right.any() and wrong.any()]
    doubt = np.log(np.clip(ratios, 1e-9, 1e9)).var() if ratios else 0.0

    def lowest_share(own: np.ndarray, other: np.ndarray, other_kind: np.ndarray) -> float:
        if not own.any():
            return 0.0
        own_totals = np.bincount(sample.independent[own], weights[own])
        other_totals = np.bincount(sample.independent[other], weights[other])
        other_totals = np.append(other_totals, _unseen_weight(sample, other_kind, among))
        own_count = 1 / (_relative_variance(own_totals) + doubt)
        other_count = 1 / _relative_variance(other_totals)
        odds = own_totals.sum() / other_totals.sum() * stats.f.ppf((1 - level) / 2, 2 * own_count, 2 * other_count)
        return float(odds / (1 + odds))

    share = float(weights[right].sum() / weights[among].sum())
    return Interval(share, lowest_share(right, wrong, ~hits), 1 - lowest_share(wrong, right, hits))


def _relative_variance(totals: np.ndarray) -> float:
    return float(totals @ totals / totals.sum() ** 2)


def _unseen_weight(sample: TestSet, kind: np.ndarray, among: np.ndarray) -> float:
    """The weight that one more article of this `kind` would have, had it turned up `among` these."""
    is_by_class = sample.weighting.classes is not None
    like_it = kind if is_by_class and (kind & among).sum() < kind.sum() else among
    totals = np.bincount(sample.independent[like_it], sample.weights[like_it])
    return float(totals @ totals / totals.sum())


def prevalence(sample: TestSet, has_label: np.ndarray, level: float = 0.95) -> Interval:
    """The share of articles with a label."""
    everything = np.ones(len(has_label), bool)
    if not sample.alternatives:
        return proportion(sample, has_label, everything, level)
    # The labels' own counts say nothing here, since people chose them.
    share = float(np.average(has_label, weights=sample.weights))
    draws = [np.average(has_label, weights=other) for other in sample.alternatives]
    low, high = np.quantile(draws, [(1 - level) / 4, 1 - (1 - level) / 4])
    return Interval(share, float(min(low, share)), float(max(high, share)))
