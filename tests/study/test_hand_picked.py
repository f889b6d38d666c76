"""Figures and probabilities are for the corpus, however its labels were picked."""

import json

import numpy as np
import pandas as pd
import pytest
from mock_hub import mock_hub
from scipy import stats
from study import rare
from study.invented_runs import pretend_to_train
from transformers import pipeline

from audience_reg import Corpus, InputError, Run, compare, predict, train
from audience_reg.data.probabilities import Measured
from audience_reg.study.label import label
from audience_reg.study.scoring.weighting import LEVEL, find_weighting

QUIET = {"disable_tqdm": True}
NEW = rare.world(seed=1, articles=1500)[0]
NEW_IS_BAD = (NEW["label"] == "bad").to_numpy()


@pytest.fixture(scope="module")
def trained_evenly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("even")
    return folder, train(rare.evenly(), Run(training=QUIET), folder, folds=3)


@pytest.fixture(scope="module")
def trained_on_all(tmp_path_factory):
    folder = tmp_path_factory.mktemp("all")
    return folder, train(rare.at_random(rare.ARTICLES), Run("tfidf"), folder)


def bad_share(corpus):
    weighting = find_weighting(corpus, corpus.labels())
    known = corpus.labels() >= 0
    return weighting, np.average(rare.is_bad()[known], weights=weighting.values[known])


def test_an_uploaded_classifier_flags_by_precision_as_its_folder_does(tmp_path):
    articles, _ = rare.world()
    corpus = Corpus.from_tables(articles.assign(title="News"))
    texts = NEW["text"][:100].tolist()
    with mock_hub(tmp_path):
        training = QUIET | {"push_to_hub": True, "hub_model_id": "someone/bad", "hub_token": "hf_invented"}
        train(corpus, Run("base", training=training), tmp_path / "model", folds=2)
        uploaded = list(predict("someone/bad", texts, flag="Bad", precision=0.5))
    assert uploaded == list(predict(tmp_path / "model", texts, flag="bad", precision=0.5))
    assert "Put the title first" in (tmp_path / "model" / "README.md").read_text(encoding="utf-8")


def test_a_refused_upload_says_where_the_classifier_is(tmp_path, caplog):
    training = QUIET | {"push_to_hub": True, "hub_model_id": "someone/bad", "hub_token": "hf_invented", "max_steps": 2}
    with mock_hub(tmp_path) as hub, pytest.raises(OSError, match="may not write"):
        hub.refuse_commits = True
        train(rare.at_random(), Run("base", training=training), tmp_path / "model", folds=2)
    assert f"saved in {tmp_path / 'model'}" in caplog.text
    assert len(list(predict(tmp_path / "model", ["w1 w2"]))) == 1


def test_label_lists_a_rare_label_whose_probability_stays_under_a_half():
    rng = np.random.default_rng(0)
    applies = rng.random((600, 2)) < [0.5, 0.08]
    hints = applies ^ (rng.random(applies.shape) < 0.15)
    texts = [f"w{rng.integers(30)} {'often' * common} {'seldom' * uncommon}" for common, uncommon in hints.tolist()]
    labels = [["common"] * common + ["rare"] * uncommon for common, uncommon in applies.tolist()]
    corpus = Corpus.from_tables({"id": list(range(600)), "text": texts, "labels": labels[:200] + [None] * 400})
    listed = np.array(["rare" in line["labels"] for line in label(corpus)])
    assert listed[applies[:, 1]].mean() > 0.6 > 0.25 > listed.mean()


def test_random_labels_are_left_as_they_are():
    assert bad_share(rare.at_random())[0].is_equal


@pytest.mark.parametrize("count", [16, 150])
def test_random_labels_are_said_to_be_shared_otherwise_no_more_often_than_the_level(count):
    rng = np.random.default_rng(0)
    ranks = stats.rankdata(rng.zipf(2, 3000))[:, None]
    drawn = (np.split(rng.permutation(ranks), [count]) for _ in range(2000))
    alarms = sum(Measured(*parts, 1 - count / 3000).differ(LEVEL) for parts in drawn)
    assert alarms <= stats.binom.ppf(0.99, 2000, LEVEL)


def test_even_labels_are_weighted_to_the_mix_of_the_corpus():
    weighting, share = bad_share(rare.evenly())
    assert share == pytest.approx(rare.PREVALENCE, abs=0.03) and "not a random sample" in weighting.note


def test_labels_that_favour_large_audiences_are_weighted_by_size():
    sizes = rare.audience_sizes()
    rows = np.random.default_rng(0).choice(len(sizes), 200, replace=False, p=sizes**1.5 / (sizes**1.5).sum())
    weighting, _ = bad_share(rare.labelled(rows))
    assert sizes[rows].mean() > sizes.mean() + 1 and not weighting.is_withheld
    assert np.average(sizes[rows], weights=weighting.values[rows]) == pytest.approx(sizes.mean(), abs=0.4)


def dated(labelled_rows, undated_rows=()):
    """An article a day, from the first of January 2020."""
    articles, shares = rare.world()
    times = pd.Series(pd.date_range("2020-01-01", periods=rare.ARTICLES)).mask(articles.index.isin(undated_rows))
    labels = articles["label"].where(articles.index.isin(labelled_rows))
    return Corpus.from_tables(articles.assign(time=times, label=labels), shares)


@pytest.mark.parametrize(
    ("rows", "period"), [(range(101), "2020-01-11 to 2020-03-31"), (range(350, 451), "2020-12-26 to 2021-03-16")]
)
def test_labels_from_one_period_keep_their_figures_and_the_period_is_named(rows, period, tmp_path):
    scores = train(dated(rows, undated_rows=range(700, 720)), Run("tfidf"), tmp_path)
    assert f"not a random sample in time: most date from {period}" in scores.summary
    assert scores["test_macro_f1"] is not None


def test_labels_from_every_period_get_no_caution():
    assert not bad_share(dated(range(0, rare.ARTICLES, 6)))[0].note


def test_a_test_set_that_was_drawn_at_random_counts_although_the_training_labels_are_even(tmp_path):
    articles, shares = rare.world()
    rest = np.arange(200, rare.ARTICLES)
    training = [*rest[rare.is_bad()[rest]][:30], *rest[~rare.is_bad()[rest]][:30]]
    split = np.where(articles.index < 200, "test", np.where(articles.index.isin(training), "train", None))
    table = articles.assign(split=split).assign(label=lambda table: table["label"].where(table["split"].notna()))
    scores = train(Corpus.from_tables(table, shares), Run("tfidf"), tmp_path)
    assert scores["test_prevalence_bad"] == pytest.approx(rare.is_bad()[:200].mean())


def test_with_even_labels_scores_and_intervals_hold_on_new_articles(trained_evenly):
    folder, scores = trained_evenly
    lines = list(predict(folder, NEW["text"].tolist()))
    assert np.mean([line["scores"]["bad"] for line in lines]) == pytest.approx(rare.PREVALENCE, abs=0.05)
    precision = NEW_IS_BAD[[line["label"] == "bad" for line in lines]].mean()
    assert scores["test_precision_bad_low"] <= precision <= scores["test_precision_bad_high"]
    assert scores["test_prevalence_bad_low"] <= rare.PREVALENCE <= scores["test_prevalence_bad_high"] < 0.25
    card = (folder / "README.md").read_text(encoding="utf-8")
    assert "not a random sample" in card and "| bad | 5% |" in card and "| ok | 5% |" not in card
    assert "test_articles" not in card
    with pytest.raises(InputError, match="picked by hand"):
        next(predict(folder, ["w1"], flag="bad", precision=0.2))


def test_the_lean_is_in_the_decision_and_pipeline_gives_the_same_scores(trained_evenly):
    folder, _ = trained_evenly
    texts = NEW["text"].tolist()[:200]
    shift = json.loads((folder / "config.json").read_text())["decision_shift"]
    for line, piped in zip(
        predict(folder, texts), pipeline("text-classification", str(folder), top_k=None)(texts), strict=True
    ):
        scores = {one["label"]: one["score"] for one in piped}
        assert line["scores"] == pytest.approx(scores, abs=1e-5) and line["score"] == line["scores"][line["label"]]
        assert line["label"] == ["bad", "ok"][np.argmax(np.log([scores["bad"], scores["ok"]]) + shift)]


@pytest.mark.parametrize("trained", ["trained_evenly", "trained_on_all"])
def test_a_text_without_a_known_word_gets_the_classes_shares(trained, request):
    folder, scores = request.getfixturevalue(trained)
    for line in predict(folder, ["", "ძღკუ ქცდა", "zebra quilt"]):
        assert line["scores"]["bad"] == pytest.approx(scores["test_prevalence_bad"], abs=0.02)


def test_the_most_shared_articles_give_no_figure_and_no_verdict(tmp_path, monkeypatch):
    corpus = rare.most_shared()
    scores = train(corpus, Run("tfidf"), tmp_path / "model")
    assert scores["test_macro_f1"] is scores["test_average_precision_low"] is scores["test_prevalence_bad"] is None
    [caution] = [line for line in scores.summary.splitlines() if line.startswith("Caution")]
    assert "not a random sample" in caution and "audience-reg sample" in caution
    with pytest.raises(InputError, match="No precision can be promised"):
        next(predict(tmp_path / "model", ["w1"], flag="bad", precision=0.5))

    pretend_to_train(monkeypatch)
    comparison = compare(corpus, output_dir=tmp_path / "study", folds=2)
    assert set(comparison.verdicts.values()) == {"inconclusive"} and comparison.results["value"].isna().all()
    page = (tmp_path / "study" / "report.html").read_text(encoding="utf-8")
    assert "not a random sample" in str(comparison) and "not a random sample" in page and ">nan" not in page


def test_compare_judges_a_rare_class_by_ranking_and_says_so(tmp_path, monkeypatch):
    pretend_to_train(monkeypatch, lambda run: 0.99 if (run.setup, run.control) == ("auto", "none") else 0.6)
    comparison = compare(rare.at_random(600), output_dir=tmp_path, report=False)
    assert comparison.verdicts["auto"] == "helps" and "judged by their ranking" in str(comparison)
    assert comparison.difference("auto") == comparison.difference("auto", metric="average_precision")


def test_flags_keep_to_a_budget_and_reach_a_precision(trained_on_all):
    folder, _ = trained_on_all
    texts = NEW["text"].tolist()
    lines = list(predict(folder, texts, flag="bad", budget=0.05))
    flagged, others = ([line["scores"]["bad"] for line in lines if line["flagged"] is one] for one in (True, False))
    assert len(flagged) == 75 and min(flagged) >= max(others)
    for wanted in (0.5, 0.8):
        flags = [line["flagged"] for line in predict(folder, texts, flag="bad", precision=wanted)]
        assert NEW_IS_BAD[flags].mean() >= wanted and sum(flags) > 50
    assert all(line["flagged"] == (line["label"] == "bad") for line in predict(folder, texts[:99], flag="bad"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flag": "bad", "precision": 0.999}, "vouch for"),
        ({"flag": "worse"}, "Choose from bad, ok"),
        ({"budget": 0.1}, "Add --flag"),
        ({"flag": "bad", "budget": 5}, "such as 0.05"),
        ({"flag": "bad", "budget": 0.1, "precision": 0.5}, "not both"),
    ],
)
def test_flags_that_cannot_be_given_are_refused(trained_on_all, options, message):
    with pytest.raises(InputError, match=message):
        next(predict(trained_on_all[0], ["w1"], **options))


@pytest.mark.parametrize("pick", [rare.at_random, rare.evenly])
def test_label_gives_true_probabilities_and_does_not_doubt_a_label_for_being_rare(pick):
    """The mean score is the corpus's share, also where the random labels happen to have 11% of the class."""
    lines = list(label(pick()))
    assert np.mean([line["scores"]["bad"] for line in lines]) == pytest.approx(rare.PREVALENCE, abs=0.03)
    doubts = [line["doubt"] for line in lines if line.get("given") == "bad"]
    assert np.median(doubts) < 0.2
