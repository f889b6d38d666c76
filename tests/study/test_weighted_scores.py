"""Weighted metrics and their intervals, against scikit-learn, SciPy and simulation."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from audience_reg.study.scoring.assessment import Assessment, Predictions
from audience_reg.study.scoring.metrics import jackknife
from audience_reg.study.scoring.significance import gains, interval, measure
from audience_reg.study.scoring.test_set import TestSet, proportion
from audience_reg.study.scoring.thresholds import by_share_flagged, top_share
from audience_reg.study.scoring.weighting import Weighting


def figures(sample, predictions):
    return Assessment(sample, predictions, None, "", None, []).figures


def sample_of(labels, weights=None):
    weighting = None if weights is None else Weighting(weights, "weighted")
    return TestSet(labels, ["a", "b"], np.zeros(len(labels), int), np.arange(len(labels)), weighted_by=weighting)


@pytest.mark.parametrize("seed", range(3))
def test_weighted_metrics_are_scikit_learns_with_each_unit_left_out(seed):
    rng = np.random.default_rng(seed)
    labels = (rng.random(80) < 0.2).astype(int)
    said = (rng.random(80) * 0.6 + 0.3 * labels).round(1)  # with ties
    weights = rng.uniform(1, 4, 80)
    units = rng.permutation(80) % 6
    found = jackknife(labels, np.column_stack([1 - said, said]), ["a", "b"], units, weights)
    for unit in range(-1, 6):
        kept = units != unit
        weighted = {"sample_weight": weights[kept]}
        expected = {
            "average_precision": metrics.average_precision_score(labels[kept], said[kept], **weighted),
            "auc": metrics.roc_auc_score(labels[kept], said[kept], **weighted),
            "macro_f1": metrics.f1_score(labels[kept], said[kept] > 0.5, average="macro", **weighted),
            "brier": metrics.brier_score_loss(labels[kept], said[kept], **weighted),
        }
        assert {name: found[name][unit + 1] for name in expected} == pytest.approx(expected)


def test_the_table_by_share_flagged_is_a_plain_count_with_the_exact_binomial_interval():
    rng = np.random.default_rng(0)
    said = rng.random(400) ** 8
    labels = (rng.random(400) < said).astype(int)
    rows = by_share_flagged(sample_of(labels), np.column_stack([1 - said, said]))
    [row] = [one for one in rows if one["share"] == 0.05]
    hits = labels[np.argsort(-said)[:20]].sum()
    for name, count in [("precision", 20), ("recall", labels.sum())]:
        assert row[name] == pytest.approx((hits / count, *stats.binomtest(hits, count).proportion_ci()))


def test_the_interval_of_a_weighted_share_covers_the_truth():
    rng = np.random.default_rng(0)
    chances = rng.choice([0.02, 0.4], 2000, p=[0.9, 0.1])
    is_hit = rng.random(2000) < np.where(chances > 0.1, 0.5, 0.03)
    covered = []
    for _ in range(200):
        drawn = rng.random(2000) < chances
        hits = is_hit[drawn]
        _, low, high = proportion(sample_of(hits.astype(int), 1 / chances[drawn]), hits, np.ones(len(hits), bool))
        covered.append(low <= is_hit.mean() <= high)
    assert np.mean(covered) > 0.93


@pytest.mark.parametrize("weighted", [False, True])
def test_two_equally_good_rankings_of_a_rare_class_are_seldom_told_apart(weighted):
    rng = np.random.default_rng(0)
    gaps = []
    for _ in range(60):
        labels = (np.arange(150) < (30 if weighted else 8)).astype(int)
        weights = np.where(labels, 4.0, 24.0) * rng.uniform(0.3, 1.7, 150) if weighted else None
        sample = sample_of(labels, weights)
        said = special.expit(1.5 * labels + rng.normal(size=(2, 1, 150))).repeat(5, axis=1)
        ours, theirs = (measure(sample, np.stack([1 - one, one], axis=-1))["average_precision"] for one in said)
        gaps.append(interval(sample, ours - theirs))
    assert np.mean([gap.low > 0 or gap.high < 0 for gap in gaps]) <= stats.binom.ppf(0.99, 60, 0.05) / 60


@pytest.mark.parametrize(("overconfidence", "covers"), [(0.0, True), (0.25, False)])
def test_the_interval_of_the_calibration_error_holds_0_only_for_a_calibrated_model(overconfidence, covers):
    rng = np.random.default_rng(0)
    lows = []
    for _ in range(20):
        said = rng.uniform(0.5, 1, 300)
        sample = sample_of((rng.random(300) < said - overconfidence).astype(int))
        scores = np.column_stack([1 - said, said])
        lows.append(figures(sample, Predictions(scores, scores > 0.5))["ece"].low)
    assert sum((low == 0) == covers for low in lows) >= 19


def outputs(said):
    scores = np.column_stack([1 - said, said])
    return scores, scores > 0.5


def test_a_classifier_gains_nothing_over_itself_and_surely_so():
    said = np.random.default_rng(0).random(60)
    truth = np.arange(60) < 7
    found = gains(sample_of(truth * 1), outputs(said), outputs(said), np.stack([truth, said > 0.9, said > 0.9]))
    assert {"average_precision", "macro_f1", "precision", "recall"} <= set(found)
    assert set(found.values()) == {(0, 0, 0)}


def test_classifiers_that_happen_to_flag_the_same_labelled_articles_may_still_differ():
    said = np.random.default_rng(0).random(60)
    truth = np.arange(60) < 7
    found = gains(sample_of(truth * 1), outputs(said), outputs(said**2), np.stack([truth, said > 0.9, said > 0.9]))
    assert found["precision"].low < found["precision"].estimate == 0


def test_the_gain_at_a_budget_covers_the_truth_and_labels_where_the_two_differ_find_it():
    rng = np.random.default_rng(0)
    truth = rng.random(2000) < 0.06
    said = special.expit([[2.4], [1.7]] * truth + rng.normal(size=(2, 2000)))
    flagged = np.stack([top_share(one, 0.05, np.ones(2000)) for one in said])
    true_gain = truth[flagged[0]].mean() - truth[flagged[1]].mean()
    chances = np.where(flagged.any(axis=0), 0.5, 0.01)
    found = []
    for _ in range(40):
        drawn = rng.random(2000) < chances
        flags = np.vstack([truth, flagged])[:, drawn]
        sample = sample_of(truth[drawn] * 1, 1 / chances[drawn])
        found.append(gains(sample, *map(outputs, said[:, drawn]), flags)["precision"])
    assert 0.1 < true_gain < 0.3
    assert sum(gain.low <= true_gain <= gain.high for gain in found) >= 38
    assert sum(gain.low > 0 for gain in found) >= 20


@pytest.mark.parametrize("skipped_are", [0, 1])
def test_an_interval_allows_for_either_label_of_the_rows_that_were_skipped(skipped_are):
    rng = np.random.default_rng(0)
    labels = np.append(np.arange(100) < 10, [skipped_are] * 4)
    said = np.append(special.expit(3 * labels[:100] - 2 + rng.normal(size=100)), [1 - skipped_are] * 4)
    whole = figures(sample_of(labels), Predictions(*outputs(said)))
    sample = replace(sample_of(labels[:100]), weighted_by=Weighting(np.ones(100), skipped=4))
    found = figures(sample, Predictions(*outputs(said[:100])))
    for name in ("prevalence_b", "precision_b", "recall_b"):
        assert found[name].low <= whole[name].low + 1e-9 and whole[name].high <= found[name].high + 1e-9
    for name in ("average_precision", "macro_f1", "accuracy"):
        assert found[name].low < whole[name].estimate < found[name].high


def test_no_gain_is_claimed_where_nothing_that_only_the_other_flags_was_drawn():
    rows = np.arange(100)
    truth = rows < 30
    sample = sample_of(truth * 1, np.where(rows < 80, 1.25, 95.0))
    said = np.linspace(1, 0, 100)
    found = gains(sample, outputs(said), outputs(said**2), np.stack([truth, rows < 80, rows < 30]))["precision"]
    assert found.estimate < -0.5 and found.high > 0
