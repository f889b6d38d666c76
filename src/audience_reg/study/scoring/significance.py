"""Intervals that cover both the luck of training and the luck of the test set, and the papers' own tests."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from audience_reg.data.labels import REGRESSION, task_of
from audience_reg.data.probabilities import decisions, effective_count, truth_table
from audience_reg.study.scoring.metrics import OF_RANKING, jackknife
from audience_reg.study.scoring.test_set import IMAGINED, NO_GAIN, Interval, TestSet

# Each article is tested once and trains the other folds' models, which adds to the variance of a score. These factors
# and the numbers of imagined articles were chosen on development draws.
CROSS_VALIDATION = 1.5
CROSS_VALIDATION_IN_VERDICT = 1.8  # two setups may both have learned next to nothing, where the folds matter most
# One run shows nothing of how runs vary, and two may agree by chance. Until there are more, a score or a
# difference is taken to have up to this standard deviation from one run to the next.
ASSUMED_SEED_SD = 0.12
ENOUGH_DF = 4  # five seeds, or five folds
IMAGINED_IN_GAIN = 1  # article on which two classifiers differ (Agresti and Min 2005)
IMAGINED_IN_RANKING_GAIN = 0.25  # every article's rank differs a little, so the sample hides less
SCORED_ALTERNATIVES = 30
CLASSICAL = ("only_setup_right", "only_other_right", "mcnemar_p", "t", "t_p", "kruskal_h", "kruskal_p")


@dataclass(frozen=True)
class Scores:
    """One metric of one setup, or a paired difference of it, on a sample."""

    metric: str
    by_seed: np.ndarray  # (S,)
    without_fold: np.ndarray  # (S, K)
    without: dict[str, np.ndarray]  # the mean over seeds without each unit or group, and with other weights
    is_difference: bool = False

    def __sub__(self, other: "Scores") -> "Scores":
        without = {name: values - other.without[name] for name, values in self.without.items()}
        return Scores(self.metric, self.by_seed - other.by_seed, self.without_fold - other.without_fold, without, True)

    @property
    def variance_of_articles(self) -> float:
        """A few groups may agree by chance, but they are never surer than their articles."""
        return max(_jackknife_variance(self.without[name]) for name in ("units", "groups") if name in self.without)

    @property
    def variance_of_runs(self) -> float:
        """What training adds to the variance of the mean. Every run has its own seed."""
        seeds, folds = self.without_fold.shape
        if seeds == 1:  # folds differ by the luck of their articles too, which is counted already
            return max(_jackknife_variance(self.without_fold[0]) - self.variance_of_articles, 0)
        # Each fold's part of its seed's score; the parts add up to the score.
        influence = self.without_fold.mean(axis=1, keepdims=True) - self.without_fold
        parts = (self.by_seed[:, None] + (folds - 1) * influence) / folds
        return float(parts.var(axis=0, ddof=1).sum() / seeds)


def _jackknife_variance(without: np.ndarray) -> float:
    return float((len(without) - 1) * without.var())


def measure(sample: TestSet, probabilities: np.ndarray, chosen: np.ndarray | None = None) -> dict[str, Scores]:
    """Every metric of (S, n, C) probabilities: a matrix for each seed, its folds pooled. See `jackknife` too."""

    def by_seed(units: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Each metric as (S, 1 + G)."""
        seeds = [
            jackknife(sample.labels, one, sample.label_names, units, weights, chosen, sample.ranked)
            for one in probabilities
        ]
        return {metric: np.stack([seed[metric] for seed in seeds]) for metric in seeds[0]}

    left_out = {name: by_seed(units, sample.weights) for name, units in sample.partitions.items()}
    reweighted = [by_seed(0 * sample.folds, weights) for weights in sample.alternatives[:SCORED_ALTERNATIVES]]
    measured = {}
    for metric, by_fold in left_out.pop("folds").items():
        without = {name: found[metric][:, 1:].mean(axis=0) for name, found in left_out.items()}
        if reweighted:
            without["weights"] = np.array([found[metric][:, 0].mean() for found in reweighted])
        measured[metric] = Scores(metric, by_fold[:, 0], by_fold[:, 1:], without)
    return measured


def intervals(sample: TestSet, scores: np.ndarray, chosen: np.ndarray | None = None) -> dict[str, Interval]:
    """Every metric of one finished classifier, from its (n, C) scores and decisions."""
    return {metric: of_finished(sample, one) for metric, one in measure(sample, scores[None], chosen).items()}


def gains(
    sample: TestSet, ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray], flags: np.ndarray | None = None
) -> dict[str, Interval]:
    """Every metric of one finished classifier less that of another, on the same articles.

    `ours` and `theirs` each hold (n, C) scores and decisions.
    `flags` (3, n) bool adds "precision" and "recall". Its rows are what has a label, what we flag, and what they flag.
    """
    first, second = (measure(sample, scores[None], chosen) for scores, chosen in (ours, theirs))
    found = {metric: of_finished(sample, first[metric] - second[metric]) for metric in first}
    if flags is not None:
        truth, flagged = flags[[0, 0]], flags[1:]
        found["precision"] = _gain_in_share(sample.for_flagged(), truth, flagged)
        found["recall"] = _gain_in_share(sample.for_flagged(), flagged, truth)
    is_same = all(map(np.array_equal, ours, theirs))
    return dict.fromkeys(found, NO_GAIN) if is_same else found


def _gain_in_share(sample: TestSet, hits: np.ndarray, among: np.ndarray) -> Interval:
    """One `proportion` less another, from (2, n) masks. What the two have in common cancels, so few labels can tell."""
    weights = np.stack([sample.weights, *sample.alternatives])
    totals = (weights @ among.T).clip(min=1e-12)
    shares = weights @ (hits & among).T / totals
    gaps = shares @ [1, -1]
    by_unit = sample.totals([1, -1] / totals[0] @ (among * (hits - shares[0, :, None])))  # what each adds to the gap

    # One more article on which they differ may have gone either way (Agresti and Min 2005).
    alone = (hits > hits[::-1]) | (among > among[::-1])  # (2, n): what only that one flags
    differs = alone[0] | alone[1]
    differing = sample.totals(differs if differs.any() else 1)
    # If nothing was drawn of what only one of them flags, such articles may have had any chance.
    like_it = differing if alone.any(axis=1).all() else sample.totals()
    unseen = np.average(like_it, weights=like_it) / totals[0].max()
    deviation = np.sqrt(by_unit @ by_unit + unseen**2 + gaps.var())
    margin = special.stdtrit(effective_count(differing), 0.975) * deviation if sample.degrees_of_freedom else np.inf
    margin += sample.weighting.skipped * unseen
    return Interval(float(gaps[0]), *np.clip([gaps[0] - margin, gaps[0] + margin], -1, 1).tolist())


def of_finished(sample: TestSet, scores: Scores, level: float = 0.95) -> Interval:
    """The interval of a score or a gain of classifiers that are not to be trained again, so no seed matters."""
    return _around(sample, scores, _squared_margin_of_test(sample, scores, (1 + level) / 2, CROSS_VALIDATION))


def interval(sample: TestSet, scores: Scores, level: float = 0.95) -> Interval:
    """The mean over seeds, and the range in which it would lie with new seeds and new test articles.

    The two margins add up as in Banerjee's interval. Unlike Satterthwaite's, it holds its level whatever their ratio.
    """
    quantile = (1 + level) / 2
    seeds, folds = scores.without_fold.shape
    runs_df = folds - 1 if seeds == 1 else (seeds - 1) * effective_count(np.bincount(sample.folds) ** 2)
    variance = scores.variance_of_runs
    of_runs = special.stdtrit(max(runs_df, ENOUGH_DF), quantile) ** 2 * variance
    if runs_df < ENOUGH_DF:
        # With fewer runs, Student's factor (13 for two seeds) hides even large gains. So the margin goes by an assumed
        # spread of runs, unless Student's is smaller at half the error rate, as befits a second try.
        spread = ASSUMED_SEED_SD * sample.unit(scores.metric)
        of_runs += (special.ndtri(quantile) * spread) ** 2 / (1 + runs_df) / (seeds * folds)
        if runs_df:
            of_runs = min(of_runs, special.stdtrit(runs_df, (1 + quantile) / 2) ** 2 * variance)
    for_folds = CROSS_VALIDATION_IN_VERDICT if scores.is_difference else CROSS_VALIDATION
    return _around(sample, scores, _squared_margin_of_test(sample, scores, quantile, for_folds) + of_runs)


def _around(sample: TestSet, scores: Scores, squared_margin: float) -> Interval:
    estimate = float(scores.by_seed.mean())
    margin = math.sqrt(squared_margin) + sample.weighting.skipped * sample.step(scores.metric)
    if not scores.is_difference:
        return sample.interval(scores.metric, estimate, margin)
    low, high = sample.bounds(scores.metric)
    return Interval(estimate, max(estimate - margin, low - high), min(estimate + margin, high - low))


def _squared_margin_of_test(sample: TestSet, scores: Scores, quantile: float, for_folds: float) -> float:
    """For test sets like this one, and other weights that the data allows."""
    if not sample.degrees_of_freedom:
        return np.inf
    variance = scores.variance_of_articles * (for_folds if np.ptp(sample.folds) else 1)
    variance += np.var(scores.without.get("weights", 0))
    in_gain = IMAGINED_IN_RANKING_GAIN if scores.metric in OF_RANKING else IMAGINED_IN_GAIN
    variance += (in_gain if scores.is_difference else IMAGINED) * sample.step(scores.metric) ** 2
    return special.stdtrit(sample.degrees_of_freedom, quantile) ** 2 * variance


def classical_tests(labels: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    """The papers' tests between two trained models' (n, C) probabilities. They know nothing of seeds.

    McNemar's exact test is on who is right; the t-test and the Kruskal-Wallis test are on confidences. With several
    labels per article, right means that all are; in regression, that a prediction is the nearer one.
    """
    task = task_of(labels)
    pair = np.stack([ours, theirs])
    if task == REGRESSION:
        errors = abs(pair[..., 0] - labels)
    else:
        errors = (decisions(pair, task) != truth_table(labels, ours.shape[1])).any(axis=2)
    won, lost = (errors < errors[::-1]).sum(axis=1).tolist()
    confidences = pair.max(axis=2)
    t = h = (np.nan, np.nan)
    if task != REGRESSION and confidences.std(axis=1).sum() > 1e-12:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # one model may be constant
            t = stats.ttest_ind(*confidences)
        h = stats.kruskal(*confidences)
    mcnemar = stats.binomtest(won, max(won + lost, 1)).pvalue
    return dict(zip(CLASSICAL, (won, lost, mcnemar, *t, *h), strict=True))
