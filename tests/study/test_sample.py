"""`sample` draws with known chances, and its sheets weight the labels back to the corpus."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from study import rare

from audience_reg import Corpus
from audience_reg.study.sampling import chances_for, draw
from audience_reg.study.scoring.weighting import find_weighting


@pytest.mark.parametrize("places", [np.zeros(30), np.arange(30) % 4])
def test_each_article_is_drawn_with_the_chance_that_is_recorded(places):
    rng = np.random.default_rng(0)
    wanted = chances_for(rng.pareto(1, 30) + 0.1, 8)
    draws = [draw(wanted, rng, places) for _ in range(4000)]
    assert wanted.max() == 1 and {len(set(one)) for one in draws} == {8}
    assert np.bincount(np.concatenate(draws)) / 4000 == pytest.approx(wanted, abs=0.03)


def weighting_after_rounds(rng, is_bad, present, is_recorded):
    """A sheet of 30 from each of these sets of articles in turn. The more that were found, the better the next aims."""
    names = ["sample_round", "sample_chance", "sample_row", "sample_pool", "sample_first", "sample_last"]
    columns = np.full((len(is_bad), len(names)), np.nan)
    for number, articles in enumerate(present, start=1):
        known = columns[:, 0] > 0
        pool = np.flatnonzero(articles & ~known)
        chances = chances_for(1.0 + is_bad[pool] * is_bad[known].sum(), 30)
        drawn = rng.permutation(draw(chances, rng, chances))
        columns[pool[drawn], :4] = [(number, chances[one], row, len(pool)) for row, one in enumerate(drawn, start=1)]
        if is_recorded:
            columns[pool, 4] = np.fmin(columns[pool, 4], number)
            columns[pool, 5] = number
    labels = np.where(columns[:, 0] > 0, is_bad, -1)
    corpus = SimpleNamespace(table=lambda name: pa.table(list(columns.T), names), labels=lambda: labels)
    weighting = find_weighting.__wrapped__(corpus, labels)
    both = (weighting.values, weighting.values if weighting.flagged is None else weighting.flagged)
    return weighting, [np.average(is_bad[labels >= 0], weights=weights[labels >= 0]) for weights in both]


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("grows", [True, False])
def test_the_weights_of_several_rounds_are_unbiased(is_recorded, grows):
    rng = np.random.default_rng(0)
    is_old = np.arange(600) % 3 >= grows
    is_bad = rng.random(600) < np.where(is_old, 0.07, 0.3)
    rounds = [is_old, is_old, np.ones(600, bool)]
    estimates = [weighting_after_rounds(rng, is_bad, rounds, is_recorded)[1] for _ in range(100)]
    assert (abs(np.mean(estimates, axis=0) - is_bad.mean()) < 3 * np.std(estimates, axis=0) / 10).all()

    weighting, _ = weighting_after_rounds(rng, is_bad, [is_old], is_recorded)
    assert weighting.is_partial == grows == ("400 of the 600 articles" in weighting.note)


def with_sheet(by_hand, drawn, filled, afterwards=()):
    """The rare world with labels by hand, then a sheet drawn at random and partly filled, then more labels by hand."""
    articles, shares = rare.world()
    pool = len(articles) - len(by_hand)
    sheet = {"sample_round": 1, "sample_chance": len(drawn) / pool, "sample_pool": pool}
    sheet = pd.DataFrame(sheet | {"sample_row": range(1, len(drawn) + 1)}, index=drawn)
    labels = articles["label"].where(articles.index.isin([*by_hand, *filled, *afterwards]))
    table = articles.assign(label=labels).join(sheet)
    corpus = Corpus.from_tables(table, shares)
    weighting = find_weighting(corpus, corpus.labels())
    known = corpus.labels() >= 0
    return weighting, np.average(rare.is_bad()[known], weights=weighting.values[known])


@pytest.mark.parametrize("others", [0, 1, 25])
def test_known_cases_beside_a_sheet_stand_only_for_themselves(others):
    by_hand = [*np.flatnonzero(rare.is_bad())[:25], *np.flatnonzero(~rare.is_bad())[:others]]
    drawn = np.setdiff1d(np.arange(0, rare.ARTICLES, 10), by_hand)
    weighting, share = with_sheet(by_hand, drawn, drawn)
    assert weighting.values[by_hand] == pytest.approx(1)
    assert share == pytest.approx(rare.PREVALENCE, abs=0.04)


def test_random_labels_beside_a_sheet_measure_too():
    drawn = np.arange(5, rare.ARTICLES, 10)
    weighting, _ = with_sheet(np.arange(0, rare.ARTICLES, 10), drawn, drawn)
    assert weighting.values[::10] == pytest.approx(10 / 3 + 2 / 3)  # a third by their own round, the rest as themselves
    assert weighting.values[drawn] == pytest.approx(9 * 2 / 3)


def test_cases_that_are_labelled_after_a_sheet_do_not_count_twice():
    drawn = np.arange(0, rare.ARTICLES, 4)
    _, alone = with_sheet([], drawn, drawn)
    _, later = with_sheet([], drawn, drawn, afterwards=np.setdiff1d(np.flatnonzero(rare.is_bad()), drawn)[:40])
    assert later == pytest.approx(alone, abs=0.002)
