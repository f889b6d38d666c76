"""`label` says what a judgement rests on, and gives none where it rests on nothing."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from study import rare
from study.invented_runs import corpus_for

from audience_reg import Corpus
from audience_reg.study.label import label
from audience_reg.training.teacher import teach

LABELS = 100


@pytest.fixture(scope="module")
def explained():
    """Some unlabelled articles that are judged to be bad, by their rows."""
    lines = enumerate(label(rare.at_random(LABELS), explain=True))
    found = [(row, line) for row, line in lines if line["label"] == "bad" and "given" not in line]
    return dict(found[:4])


def log_odds(corpus, labels, row):
    return logit(np.float64(teach(corpus, np.arange(len(labels)), labels).judged[row, 0]).clip(1e-7, 1 - 1e-7))


def test_removing_the_named_articles_moves_the_score_more_than_removing_others_of_their_class(explained):
    corpus = rare.at_random(LABELS)
    labels = corpus.labels()
    margins = []
    for row, line in explained.items():
        named = [int(one["id"][1:]) for one in line["evidence"]["articles"][:2]]
        others = np.setdiff1d(np.flatnonzero(labels == 0), named)[:2]
        assert [one["given"] for one in line["evidence"]["articles"][:2]] == ["bad", "bad"]
        without = [
            log_odds(corpus, np.where(np.isin(np.arange(len(labels)), rows), -1, labels), row)
            for rows in (others, named)
        ]
        margins.append(without[0] - without[1])
    assert np.mean(margins) > 0.1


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
    assert [line["scores"]["bad"] for line in lines[-10:]] == pytest.approx([rare.is_bad()[:LABELS].mean()] * 10)
