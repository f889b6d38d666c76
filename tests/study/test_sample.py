"""`sample` draws with known chances, and its sheets weight the labels back to the corpus."""

import numpy as np
import pandas as pd
import pytest
from study import rare

from audience_reg import Corpus, InputError, Run, train
from audience_reg.study.sample import draw, sample
from audience_reg.study.scoring import chances
from audience_reg.study.scoring.chances import Rounds, chances_for, weights_from_chances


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
        rounds = Rounds(numbers, recorded, skipped=0, last=2)
        weights = weights_from_chances(None, labels, np.arange(400), rounds, others_are_random=False)
        estimates.append(np.average(is_bad[labels >= 0], weights=weights[labels >= 0]))
    assert np.mean(estimates) == pytest.approx(0.1, abs=0.005)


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
