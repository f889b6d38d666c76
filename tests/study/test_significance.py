import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from audience_reg.study.scoring.significance import TestSet, classical_tests, interval, measure


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "quality")
    return importlib.import_module("verdict_level")


def answers(labels, right):
    """(seeds, n, 2) probabilities that are right exactly where `right` is."""
    return np.eye(2)[np.where(right, labels, 1 - labels)] * 0.8 + 0.1


def accuracy(right, folds=1, **dependence):
    n = right.shape[1]
    labels = np.arange(n) % 2
    sample = TestSet(labels, ["a", "b"], np.arange(n) % folds, **{"units": np.arange(n), **dependence})
    return interval(sample, measure(sample, answers(labels, right))["accuracy"])


@pytest.mark.parametrize(
    "design",
    [
        {"articles": 50, "seeds": 1},
        {"articles": 50, "seeds": 2},
        {"articles": 400, "seeds": 2, "seed_luck": 0.2},
        {"articles": 200, "seeds": 1, "folds": 5, "groups": 5},
        {"articles": 200, "seeds": 2, "folds": 5, "fitted": True},
    ],
    ids=str,
)
def test_without_an_effect_intervals_are_wrong_no_more_often_than_their_level(simulation, design):
    rng = np.random.default_rng(1)
    found = [simulation.simulate(simulation.Design(**design), 0, rng) for _ in range(200)]
    assert sum(not one.low <= 0 <= one.high for one in found) <= 0.05 * len(found)


def test_a_planted_gain_is_found_with_two_seeds(simulation):
    rng = np.random.default_rng(1)
    assert sum(simulation.simulate(simulation.Design(600, 2), 0.7, rng).low > 0 for _ in range(20)) >= 16


def test_when_seeds_agree_the_interval_is_the_binomial_one():
    right = np.tile(np.arange(2000) < 1500, (3, 1))
    expected = stats.binomtest(1500, 2000).proportion_ci(method="wilson")
    assert accuracy(right) == pytest.approx((0.75, *expected), abs=1e-3)


def test_when_seeds_are_all_that_varies_the_interval_of_a_gain_is_students():
    shares = np.array([0.5, 0.6, 0.65, 0.7, 0.8])
    right = np.arange(20_000) < 20_000 * shares[:, None]
    expected = stats.ttest_1samp(shares, 0).confidence_interval()
    labels = np.arange(20_000) % 2
    sample = TestSet(labels, ["a", "b"], 0 * labels, np.arange(20_000))
    ours, never_right = (measure(sample, answers(labels, one))["accuracy"] for one in (right, right & False))
    assert interval(sample, ours - never_right)[1:] == pytest.approx(expected, abs=2e-3)


def test_a_perfect_score_on_few_articles_is_not_certain():
    wilson = stats.binomtest(50, 50).proportion_ci(method="wilson")
    assert accuracy(np.ones((3, 50), bool)).low == pytest.approx(wilson.low, abs=0.005)


def test_copies_of_an_article_count_once():
    right = np.tile(np.arange(40) < 30, (2, 1))
    copied = accuracy(np.repeat(right, 25, axis=1), units=np.repeat(np.arange(40), 25))
    assert copied == pytest.approx(accuracy(right), abs=0.02)


def test_one_held_out_group_bounds_nothing():
    assert accuracy(np.tile(np.arange(100) < 70, (3, 1)), groups=np.zeros(100, int)) == pytest.approx((0.7, 0, 1))


def test_the_papers_tests_agree_with_their_definitions():
    rng = np.random.default_rng(0)
    labels, ours, theirs = rng.integers(2, size=80), rng.dirichlet([1, 1], 80), rng.dirichlet([3, 3], 80)
    got = classical_tests(labels, ours, theirs)
    won = sum(a.argmax() == label != b.argmax() for a, b, label in zip(ours, theirs, labels, strict=True))
    differ = (ours.argmax(axis=1) != theirs.argmax(axis=1)).sum()
    assert got["mcnemar_p"] == pytest.approx(stats.binomtest(won, differ).pvalue)
    assert (got["t"], got["t_p"]) == pytest.approx(tuple(stats.ttest_ind(ours.max(axis=1), theirs.max(axis=1))))
    assert got["kruskal_p"] < 0.05
    same = classical_tests(labels, np.full((80, 2), 0.5), np.full((80, 2), 0.5))
    assert same["mcnemar_p"] == 1
    assert np.isnan(same["t_p"])
