import json

import numpy as np
import pytest

from audience_reg.data import Corpus, audit


def test_a_clean_corpus_has_no_findings(invented):
    report = json.loads(json.dumps(audit(invented)))
    assert report["findings"] == []
    assert (report["articles"], report["labels"], report["users"]) == (600, {"fake": 300, "real": 300}, 300)


def test_planted_faults_are_found_and_counted():
    rows = [(f"b{i}", f"Story {i}", "We use cookies on this site", "real", None) for i in range(5)]
    rows += [("x", "", "Same", "fake", "train"), ("y", "", "same ", "real", "test")]
    rows += [("z", "", "Twice", "fake", None), ("z~2", "", "Twice", "real", None), ("e", "", "", "flase", None)]
    articles = [
        dict(zip(["id", "title", "text", "label", "split"], row, strict=True), time="2024-02-02") for row in rows
    ]
    shares = {
        "article_id": ["x", "y", "gone", "y"],
        "user_id": ["u", "stranger", "u", "u"],
        "time": ["2024-02-01", "2024-02-03", None, None],
    }
    report = audit(Corpus.from_tables(articles, shares, users={"id": ["u"]}))
    assert {finding["kind"]: finding["count"] for finding in report["findings"]} == {
        "duplicate_texts": 6,
        "boilerplate": 5,
        "text_under_two_labels": 4,
        "id_under_two_labels": 1,
        "given_split_leak": 2,
        "empty_texts": 1,
        "rare_labels": 2,
        "unknown_articles": 1,
        "unknown_users": 1,
        "shares_before_article": 1,
    }
    assert (report["shares"], report["users"], report["articles_without_audience"]) == (3, 2, 8)
    assert "stranger" not in json.dumps(report)


@pytest.mark.parametrize("planted", ["group", "source", "id", "time", "audience_size", "has_users", "has_follows"])
def test_a_planted_shortcut_is_found_and_no_other(planted):
    rng = np.random.default_rng(0)
    labels = (rng.random(400) < 0.3).astype(int)

    def side(name):
        return labels if name == planted else rng.integers(2, size=400)

    ids = side("id") * 1000 + rng.permutation(400)
    sizes = side("has_users") * (1 + 5 * side("audience_size")) if planted != "has_follows" else np.ones(400, int)
    if planted == "audience_size":
        sizes = 1 + 5 * labels
    articles = {"id": ids, "text": range(400), "label": labels, "group": side("group"), "source": side("source")}
    articles["time"] = np.datetime64("2024-01-01") + side("time") * 50 + rng.integers(50, size=400)
    shares = {"article_id": np.repeat(ids, sizes), "user_id": range(sizes.sum())}
    followers = np.flatnonzero(labels) if planted == "has_follows" else np.array([], int)
    report = audit(Corpus.from_tables(articles, shares, follows={"follower": followers, "followee": followers + 1000}))
    found = {finding["shortcut"]: finding["macro_f1"] for finding in report["findings"]}
    assert set(found) == ({planted, "audience_size"} if planted == "has_users" else {planted})
    assert found[planted] > 0.98


def test_a_corpus_without_labels_or_shares_can_be_audited():
    report = audit(Corpus.from_tables({"id": [1], "text": ["alone"]}))
    assert (report["labels"], report["unlabelled"], report["shares"], report["findings"]) == ({}, 1, 0, [])


def test_ids_that_a_spreadsheet_rounded_are_noticed():
    ids = ["1034180558460720000", "1145717263157000000", "991681086207004000"]
    corpus = Corpus.from_tables({"id": [1], "text": ["t"]}, {"article_id": [1] * 3, "user_id": ids})
    assert [finding["kind"] for finding in audit(corpus)["findings"]] == ["rounded_ids"]


@pytest.mark.filterwarnings("error")
def test_an_empty_target_has_no_figures():
    report = audit(Corpus.from_tables({"id": range(12), "text": list("abcdefghijkl"), "target": [None] * 12}))
    assert (report["task"], report["target"], report["unlabelled"]) == ("regression", {}, 12)
    json.dumps(report, allow_nan=False)
