"""`sample` draws with known chances, and its sheets weight the labels back to the corpus."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from study import rare

from audience_reg import Corpus, InputError, Run, train
from audience_reg.study.sample import draw, sample
from audience_reg.study.scoring import chances
from audience_reg.study.scoring.chances import chances_for, weights_from_chances
from audience_reg.study.scoring.rounds import Pool, Rounds
from audience_reg.study.scoring.selection import find_weighting


def test_each_article_is_drawn_with_the_chance_that_is_recorded():
    rng = np.random.default_rng(0)
    wanted = chances_for(rng.pareto(1, 30) + 0.1, 8)
    draws = [draw(wanted, rng) for _ in range(4000)]
    assert wanted.max() == 1 and {len(set(one)) for one in draws} == {8}
    assert np.bincount(np.concatenate(draws)) / 4000 == pytest.approx(wanted, abs=0.03)


@pytest.mark.parametrize("replayed_rightly", [True, False])
def test_the_weights_of_several_rounds_are_unbiased(monkeypatch, replayed_rightly):
    rng = np.random.default_rng(0)
    is_bad = np.arange(400) < 40
    priority = np.where(is_bad, 4.0, 0.6) * rng.uniform(0.5, 1.5, 400)
    replayed = priority if replayed_rightly else rng.permutation(priority)
    monkeypatch.setattr(chances, "priorities", lambda corpus, labels, rows: replayed[rows])
    estimates = []
    for _ in range(300):
        numbers = np.zeros(400, int)
        recorded = np.zeros(400)
        labels = np.where(np.arange(400) < 10, 0, -1)  # picked by hand, before any round
        for number in (1, 2):
            left = np.flatnonzero(labels < 0)
            own = chances_for(priority[left], 30)
            drawn = draw(own, rng)
            numbers[left[drawn]] = number
            recorded[left[drawn]] = own[drawn]
            labels[left[drawn]] = ~is_bad[left[drawn]]
        rounds = Rounds(numbers, recorded, pools=dict.fromkeys((1, 2), Pool(np.ones(400, bool))))
        weights = weights_from_chances(None, labels, np.arange(400), rounds, others_are_random=False)
        estimates.append(np.average(is_bad[labels >= 0], weights=weights[labels >= 0]))
    assert np.mean(estimates) == pytest.approx(0.1, abs=0.005)


def drawn_rounds(rng, is_bad, pools):
    """A stand-in for a corpus, and its labels, after a sheet of 40 from each pool in turn."""
    priority = np.where(is_bad, 4.0, 0.6)
    numbers = np.zeros(len(is_bad), int)
    recorded = np.zeros(len(is_bad))
    sizes = np.zeros(len(is_bad))
    for number, pool in enumerate(pools, start=1):
        left = np.flatnonzero(pool & (numbers == 0))
        own = chances_for(priority[left], 40)
        drawn = draw(own, rng)
        numbers[left[drawn]] = number
        recorded[left[drawn]] = own[drawn]
        sizes[left[drawn]] = len(left)
    labels = np.where(numbers > 0, is_bad, -1)
    table = pa.table({"sample_round": numbers, "sample_chance": recorded, "sample_pool": sizes})
    return SimpleNamespace(table=lambda name: table, labels=lambda: labels), labels


@pytest.mark.parametrize("new_ones", ["last", "first", "among the others"])
def test_sheets_from_before_and_after_the_corpus_grew_stand_for_all_of_it(monkeypatch, new_ones):
    monkeypatch.setattr(chances, "priorities", lambda corpus, labels, rows: np.ones(len(rows)))
    rng = np.random.default_rng(0)
    places = np.arange(1200)
    is_new = {"last": places >= 800, "first": places < 400, "among the others": places % 3 == 0}[new_ones]
    is_bad = rng.random(1200) < np.where(is_new, 0.5, 0.05)
    estimates = []
    for _ in range(200):
        corpus, labels = drawn_rounds(rng, is_bad, [~is_new, ~is_new, places >= 0])
        rounds = Rounds.of(corpus, labels)
        assert not rounds.cautions
        assert list(rounds.pools) == ([3] if new_ones == "among the others" else [1, 2, 3])
        weights = weights_from_chances(corpus, labels, places, rounds, others_are_random=False)
        estimates.append(np.average(is_bad[labels >= 0], weights=weights[labels >= 0]))
    assert np.mean(estimates) == pytest.approx(is_bad.mean(), abs=0.01)

    [caution] = Rounds.of(*drawn_rounds(rng, is_bad, [~is_new])).cautions
    assert "had 800 articles, and it now has 1,200" in caution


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
    assert weighting.values[::5] == pytest.approx(5, rel=0.15)


def test_cases_that_are_labelled_after_a_sheet_do_not_count_twice():
    drawn = np.arange(0, rare.ARTICLES, 4)
    _, alone = with_sheet([], drawn, drawn)
    _, later = with_sheet([], drawn, drawn, afterwards=np.setdiff1d(np.flatnonzero(rare.is_bad()), drawn)[:40])
    assert later == pytest.approx(alone, abs=0.002)


def test_a_sheet_in_which_only_one_class_is_marked_does_not_measure_but_one_that_is_begun_does():
    by_hand = [*np.flatnonzero(rare.is_bad())[:20], *np.flatnonzero(~rare.is_bad())[:10]]
    drawn = np.setdiff1d(np.arange(1, rare.ARTICLES, 3), by_hand)
    weighting, share = with_sheet(by_hand, drawn, drawn[rare.is_bad()[drawn]])
    assert "If blank means another class" in weighting.note
    assert weighting.is_withheld or share == pytest.approx(rare.PREVALENCE, abs=0.06)

    drawn = drawn[np.argsort(rare.is_bad()[drawn], kind="stable")]
    weighting, _ = with_sheet(by_hand, drawn, drawn[:15])
    assert "weighted by their chances" in weighting.note and "If blank" not in weighting.note


def test_a_sheet_whose_blank_rows_were_deleted_or_drawn_again_still_measures(tmp_path):
    articles, _ = rare.world()
    articles.drop(columns="label").to_csv(tmp_path / "articles.csv", index=False)
    for name, kept, filled in [("a.csv", 300, 60), ("b.csv", 50, 50), ("c.csv", 300, 15)]:
        sample(tmp_path, size=300, output=tmp_path / name)
        sheet = pd.read_csv(tmp_path / name)[:kept]
        sheet["label"] = sheet["id"].map(articles.set_index("id")["label"])[:filled]
        sheet.to_csv(tmp_path / name, index=False)
    corpus = Corpus.load(tmp_path)
    rounds = Rounds.of(corpus, corpus.labels())
    assert list(rounds.pools) == [1, 2, 3] and all(pool.articles.all() for pool in rounds.pools.values())
    assert len(rounds.cautions) == 1 and "have no label" in rounds.cautions[0]


@pytest.mark.parametrize("words", [("Y", "N"), ("TRUE", "FALSE")])
def test_a_sheet_with_other_words_for_the_classes_is_refused(tmp_path, words):
    articles = pd.DataFrame({"id": range(20), "text": "words", "label": ["yes", "no", None, None] * 5})
    articles.to_csv(tmp_path / "articles.csv", index=False)
    sample(tmp_path, size=4, output=tmp_path / "sheet.csv")
    pd.read_csv(tmp_path / "sheet.csv").assign(label=words * 2).to_csv(tmp_path / "sheet.csv", index=False)
    with pytest.raises(InputError, match="Spell them alike"):
        Corpus.load(tmp_path)


def test_filled_sheets_join_the_corpus_find_the_rare_class_and_measure_it(tmp_path):
    articles, shares = rare.world()
    folder = tmp_path / "corpus"
    folder.mkdir()
    articles.drop(columns="label").to_csv(folder / "articles.csv", index=False)
    shares.to_csv(folder / "shares.csv", index=False)
    sheets = []
    for number in (1, 2, 3):
        path = folder / f"sheet{number}.csv"
        assert f"Round {number}" in sample(folder, size=40, output=path)
        sheet = pd.read_csv(path)
        assert sheet["label"].isna().all()
        sheets.append(sheet.assign(label=sheet["id"].map(articles.set_index("id")["label"])))
        sheets[-1].to_csv(path, index=False)

    assert pd.concat(sheets)["id"].nunique() == 120 and set(sheets[0]["sample_chance"]) == {0.05}
    assert (pd.concat(sheets[1:])["label"] == "bad").mean() > 3 * rare.PREVALENCE
    scores = train(folder, Run("tfidf"), tmp_path / "model")
    assert scores["test_prevalence_bad"] == pytest.approx(rare.PREVALENCE, abs=0.03)
    assert "not a random sample" not in scores.summary

    sheets[-1].assign(label=sheets[-1]["label"][:30]).to_csv(path, index=False)
    assert "10 articles that `sample` drew have no label" in train(folder, Run("tfidf"), tmp_path / "again").summary


def test_a_sheet_keeps_text_as_text_and_never_replaces_a_file(tmp_path):
    corpus = Corpus.from_tables({"id": ["=1+1", "007"], "text": ["@SUM(A1)", "plain \x1b[31m"]})
    sample(corpus, size=2, output=tmp_path / "sheet.csv")
    sheet = pd.read_csv(tmp_path / "sheet.csv", dtype=str).sort_values("sample_id")
    assert sheet["sample_id"].tolist() == ["id:007", "id:=1+1"]
    assert sheet["text"].tolist() == ["plain \\x1b[31m", "'@SUM(A1)"]
    with pytest.raises(InputError, match="may hold labels"):
        sample(corpus, size=2, output=tmp_path / "sheet.csv")
    with pytest.raises(InputError, match="only 2 unlabelled"):
        sample(corpus, size=3, output=tmp_path / "more.csv")
