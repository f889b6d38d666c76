"""`label` says what a judgement rests on, and gives none where it rests on nothing."""

from itertools import compress

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from study import rare
from study.invented_runs import corpus_for

from audience_reg import Corpus
from audience_reg.data.labels import hide
from audience_reg.study import evidence
from audience_reg.study.label import label
from audience_reg.training.teacher import teach

LABELS = 100


@pytest.fixture(scope="module")
def explained():
    """Some unlabelled articles that are rightly judged to be bad, by their rows."""
    lines = compress(enumerate(label(rare.at_random(LABELS), explain=True)), rare.is_bad())
    found = [(row, line) for row, line in lines if line["label"] == "bad" and "given" not in line]
    return dict(found[:4])


def log_odds(corpus, labels, row):
    return logit(np.float64(teach(corpus, np.arange(len(labels)), labels).judged[row, 0]).clip(1e-7, 1 - 1e-7))


def test_removing_the_named_article_moves_the_score_more_than_removing_others_of_its_class():
    corpus = corpus_for("single_label", 150, labelled=24)
    labels = corpus.labels()
    lines = list(label(corpus, explain=True))
    rows = [row for row in range(24, 150) if lines[row]["label"] == "a"]
    named = np.array([lines[row]["evidence"]["articles"][0]["id"] for row in rows])
    removed = np.flatnonzero(labels == 0)
    without = np.array([log_odds(corpus, hide(labels, [row]), rows) for row in removed])
    falls = without.mean(axis=0) - without
    falls -= falls.mean(axis=1, keepdims=True)  # what a label does to every article alike is no evidence on any
    is_named = np.array(corpus.articles["id"])[removed, None] == named
    assert is_named.any(axis=0).all()
    assert falls[is_named].mean() > falls[~is_named].mean() + 0.5 * falls.std()


def test_the_named_accounts_are_the_ring_and_removing_them_moves_the_score_more_than_removing_others(explained):
    articles, shares = rare.world()
    labels = rare.at_random(LABELS).labels()
    named = shares.index < 0
    others = named.copy()
    for line in explained.values():
        accounts = [one["id"] for one in line["evidence"]["accounts"][:2]]
        assert all(int(account[1:]) < 12 for account in accounts)
        own = (shares["article_id"] == line["id"]).to_numpy()
        is_named = own & shares["user_id"].isin(accounts).to_numpy()
        named |= is_named
        others[np.flatnonzero(own & ~is_named)[:2]] = True
    without = [log_odds(Corpus.from_tables(articles, shares[~cut]), labels, list(explained)) for cut in (others, named)]
    assert without[1].mean() < without[0].mean() - 0.3


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_an_article_is_never_its_own_evidence(task):
    lines = list(label(corpus_for(task), explain=True))
    assert sum(bool(line["evidence"]["articles"]) for line in lines) > 50
    assert not any(one["id"] == line["id"] for line in lines for one in line["evidence"]["articles"])


def test_articles_that_nothing_joins_to_a_label_get_the_classes_shares():
    articles, shares = rare.world()
    island = pd.DataFrame({"id": [f"i{n}" for n in range(10)], "text": [f"ძღკ ქცდ უზს{n % 3}." for n in range(10)]})
    own_users = pd.DataFrame({"article_id": island["id"], "user_id": ["x", "y"] * 5})
    table = pd.concat([articles.assign(label=articles["label"][:LABELS]), island])
    lines = list(label(Corpus.from_tables(table, pd.concat([shares, own_users]))))
    scores = [line["scores"]["bad"] for line in lines]
    assert scores[-10:] == pytest.approx([np.mean(scores[:-10])] * 10, abs=1e-5)
    assert scores[-1] == pytest.approx(rare.PREVALENCE, abs=0.03)


@pytest.mark.parametrize("most_in_chains", [100, 3])
def test_a_chain_of_words_or_users_reaches_an_article_and_punctuation_does_not(most_in_chains, monkeypatch):
    monkeypatch.setattr(evidence, "MOST_IN_CHAINS", most_in_chains)
    texts = ["Red sky!", "new RED", "far!", "sky, bridge", "bridge end", "end", "?", "shared"]
    shares = {"article_id": ["1", "7"], "user_id": ["ann", "ann"]}
    corpus = Corpus.from_tables({"id": list("01234567"), "text": texts}, shares)
    known = np.arange(8) == 0
    assert np.flatnonzero(evidence.out_of_reach(corpus, known, by_users=True)).tolist() == [2, 6]
    assert np.flatnonzero(evidence.out_of_reach(corpus, known, by_users=False)).tolist() == [2, 6, 7]
