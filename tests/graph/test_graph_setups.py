from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from audience_reg import predict
from audience_reg.data import Corpus, make_splits, synthetic_corpus, visible_labels
from audience_reg.errors import InputError
from audience_reg.graph import METHODS, UserGraphEncoder, encoder
from audience_reg.storage import memo
from audience_reg.study.fit import graphs
from audience_reg.study.setups import Run


@pytest.fixture(scope="module")
def corpus():
    return synthetic_corpus(300)


@pytest.fixture(scope="module")
def split(corpus):
    return make_splits(corpus, "stratified", test_size=0.3)[0]


def edited(corpus, **tables):
    kept = {name: corpus.table(name).to_pandas() for name in ("articles", "shares", "follows")}
    return Corpus.from_tables(**(kept | tables))


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.mark.parametrize("relation", ["followers", "co-share"])
def test_unes_learns_from_audiences_and_not_from_the_controls(corpus, split, relation):
    labels, run = visible_labels(corpus, split, 1, 0), Run("unes", relation=relation)
    for changed, low, high in [
        ({}, 0.9, 1),
        ({"preset": "paper"}, 0.85, 1),
        ({"control": "shuffled"}, 0.3, 0.7),
        ({"control": "recomposed"}, 0.3, 0.7),
    ]:
        probabilities = graphs.fit_unes(corpus, split, replace(run, **changed), labels, None).probabilities
        assert low < roc_auc_score(corpus.labels()[split.test], probabilities[:, 1]) <= high


@pytest.mark.parametrize("relation", ["followers", "co-share"])
def test_nothing_of_held_out_articles_reaches_what_is_saved(corpus, split, relation, tmp_path):
    articles, shares, follows = (corpus.table(name).to_pandas() for name in ("articles", "shares", "follows"))
    # A user with one edge, whom pruning would spare only for their share of a held-out article.
    follows = pd.concat([follows, pd.DataFrame({"follower": ["leaf"], "followee": follows["followee"][:1]})])
    held = articles["id"].iloc[np.concatenate([split.validation, split.test])]
    other_shares = shares.assign(user_id=shares["user_id"].mask(shares["article_id"].isin(held), "leaf"))
    other_texts = articles.assign(text=articles["text"].mask(articles["id"].isin(held), "other " + articles["id"]))
    run, labels = Run("unes+text", relation=relation), visible_labels(corpus, split, 0.5, 0)
    for name, tables in {"a": {}, "b": {"shares": other_shares, "articles": other_texts}}.items():
        version = edited(corpus, follows=follows, **tables)
        graphs.fit_unes(version, split, replace(run, setup="unes+text"), labels, tmp_path / name / "unes")
        graphs.fit_user_encoder(version, split, run).save_pretrained(tmp_path / name / "encoder")
    assert len(files(tmp_path / "a")) > 8
    assert files(tmp_path / "a") == files(tmp_path / "b")


@pytest.mark.parametrize("relation", ["auto", "co-share"])
def test_a_saved_classifier_predicts_what_was_tested(corpus, split, relation, tmp_path):
    labels = visible_labels(corpus, split, 1, 0)
    tested = graphs.fit_unes(corpus, split, Run("unes+text", relation=relation), labels, tmp_path).probabilities

    def scores(data):
        return np.array([[line["scores"][name] for name in corpus.label_names] for line in predict(tmp_path, data)])

    assert np.allclose(scores(corpus)[split.test], tested, atol=1e-5)
    without = scores(edited(corpus, shares=None))
    assert np.allclose(without, scores(corpus.texts()))
    assert 0.6 < roc_auc_score(corpus.labels()[split.test], without[split.test, 1]) < 0.999


def test_few_labels_of_some_classes_and_no_test_articles_are_enough(corpus, split, tmp_path):
    articles = corpus.table("articles").to_pandas()
    articles.loc[split.test[0], "label"] = "a class that training lacks"
    corpus = edited(corpus, articles=articles)
    labels, run = visible_labels(corpus, split, 0.05, 0), Run("unes+text")
    probabilities = graphs.fit_unes(corpus, split, run, labels, None).probabilities
    assert not probabilities[:, 0].any() and (probabilities.argmax(axis=1) == corpus.labels()[split.test]).mean() > 0.85
    outcome = graphs.fit_unes(corpus, replace(split, test=split.test[:0]), run, labels, tmp_path)
    assert outcome.probabilities.shape == (0, 3)
    assert list(next(predict(tmp_path, ["a text"]))["scores"]) == corpus.label_names[1:]


def test_runs_with_one_graph_and_seed_share_one_embedding(corpus, split, monkeypatch):
    fits, prone = [], encoder.prone
    monkeypatch.setattr(encoder, "prone", lambda *arguments: fits.append(1) or prone(*arguments))
    memo.forget()
    labels, run = visible_labels(corpus, split, 1, 0), Run("unes", relation="followers")
    for changed in [{}, {"setup": "unes+text"}, {"control": "shuffled"}]:
        graphs.fit_unes(corpus, split, replace(run, **changed), labels, None)
    graphs.fit_user_encoder(corpus, split, run)
    assert len(fits) == 1
    graphs.fit_user_encoder(corpus, split, replace(run, seed=1))
    monkeypatch.setattr(memo, "MAX_BYTES", 0)
    for _ in range(2):
        graphs.fit_user_encoder(corpus, split, replace(run, relation="friends"))
    assert len(fits) == 4


def test_unusable_graphs_are_refused_before_training(corpus, split):
    bare = edited(corpus, follows=None)
    assert graphs.fit_user_encoder(bare, split, Run("graph")).relation == "co-share"
    elsewhere = edited(corpus, follows={"follower": ["x", "y", "z"], "followee": ["y", "z", "x"]})
    for data, relation, message in [
        (bare, "followers", "no follows.*co-share"),
        (elsewhere, "friends", "is mutual"),
        (elsewhere, "auto", "hardly meet the graph"),
    ]:
        with pytest.raises(InputError, match=message):
            graphs.check_graph(data, split, Run("graph", relation=relation))


def test_embed_takes_a_folder_with_only_follows(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "follows.csv").write_text("follower,followee\n")
    with pytest.raises(InputError, match="is empty"):
        graphs.embed(tmp_path / "data", "prone", "auto", tmp_path / "out")
    (tmp_path / "data" / "follows.csv").write_text("follower,followee\n007,NA\nNA,7\n")
    graphs.embed(tmp_path / "data", "prone", "auto", tmp_path / "out", dim=5)
    vectors = UserGraphEncoder.from_pretrained(tmp_path / "out").encode(["007", "7", "NA", "8"])
    assert vectors.shape == (4, 5)
    assert (vectors == -1).all(axis=1).tolist() == [False, False, False, True]


def test_embed_leaves_held_out_shares_out_of_co_share(tmp_path):
    corpus = Corpus.from_tables(
        articles={"id": ["a", "b", "c"], "text": ["x", "y", "z"], "split": ["train", "dev", "test"]},
        shares={"article_id": ["a", "b", "c"], "user_id": ["ann", "bob", "eve"]},
    )
    assert graphs.embed(corpus, "prone", "auto", tmp_path).user_ids.to_pylist() == ["ann"]


@pytest.mark.parametrize("method", METHODS)
def test_fangs_co_share_graph_tells_fake_from_real(real_data, method):
    corpus = Corpus.load(real_data / "fang.tar.xz")
    split = make_splits(corpus, "given:50")[0]
    probabilities = graphs.fit_unes(
        corpus, split, Run("unes", graph_method=method), visible_labels(corpus, split, 1, 0), None
    ).probabilities
    assert roc_auc_score(corpus.labels()[split.test], probabilities[:, 1]) > 0.65
