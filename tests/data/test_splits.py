import hashlib

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from audience_reg.data import Corpus, make_splits, select_audiences, synthetic_corpus, visible_labels
from audience_reg.data.labels import is_labelled
from audience_reg.errors import InputError

N = 600
STORY = np.random.default_rng(0).integers(450, size=N)
GROUP = np.random.default_rng(1).integers(12, size=N)
DAY = np.random.default_rng(2).integers(100, size=N)


@pytest.fixture(scope="module")
def corpus():
    """Many copies, which differ in case, spacing and title; every seventh article has no label."""
    return Corpus.from_tables(
        {
            "id": range(N),
            "title": [f"headline {i}" for i in range(N)],
            "text": [f"{'THIS ' if i % 2 else 'this'} is the story number {story}" for i, story in enumerate(STORY)],
            "label": [None if i % 7 == 0 else "fake" if story % 4 == 0 else "real" for i, story in enumerate(STORY)],
            "group": GROUP,
            "time": np.datetime64("2024-01-01") + DAY,
            "split_old": [["Train", "train", "dev", "TEST"][i % 4] for i in range(N)],
        }
    )


@pytest.mark.parametrize("method", ["stratified", "kfold", "group", "group-kfold", "time", "given:old"])
def test_no_text_is_on_two_sides_and_only_training_has_unlabelled_articles(corpus, method):
    for seed in range(3):
        for split in make_splits(corpus, method, seed=seed):
            train, validation, test = (set(STORY[rows]) for rows in (split.train, split.validation, split.test))
            assert validation and test and not (train & validation or train & test or validation & test)
            assert corpus.labels()[np.r_[split.validation, split.test]].min() == 0
            assert corpus.labels()[split.train].min() == -1


def test_a_stratified_split_has_the_sizes_asked_for_and_loses_no_label(corpus):
    labels = corpus.labels()
    [split], [same], [other] = (make_splits(corpus, test_size=0.2, seed=seed) for seed in (1, 1, 2))
    totals = np.bincount(labels[labels >= 0])
    assert np.bincount(labels[split.test]).tolist() == np.round(totals * 0.2).tolist()
    assert np.bincount(labels[split.validation]).tolist() == np.round(totals * 0.1).tolist()
    assert set(np.flatnonzero(labels >= 0)) <= {*split.train, *split.validation, *split.test}
    assert split.test.tolist() == same.test.tolist() != other.test.tolist()


def test_the_plain_split_lets_labelled_copies_cross_and_no_others(corpus):
    [split] = make_splits(corpus, keep_duplicates_together=False)
    crossing = split.train[np.isin(STORY[split.train], STORY[split.test])]
    assert len(crossing) and corpus.labels()[crossing].min() >= 0


@pytest.mark.parametrize(("method", "spread"), [("kfold", 2), ("group-kfold", 50)])
def test_folds_test_each_labelled_article_once(corpus, method, spread):
    tests = [split.test for split in make_splits(corpus, method, folds=4)]
    assert sorted(np.concatenate(tests)) == np.flatnonzero(corpus.labels() >= 0).tolist()
    assert len(tests) == 4 and np.ptp([len(test) for test in tests]) <= spread


def test_a_held_out_group_is_not_trained_on_even_without_labels(corpus):
    splits = make_splits(corpus, "group-kfold", folds=99)
    assert all(set(GROUP[split.test]) == {int(split.name)} for split in splits) and len(splits) == 12
    for split in [*splits, *make_splits(corpus, "group")]:
        assert not set(GROUP[split.test]) & set(GROUP[np.r_[split.train, split.validation]])


def test_groups_of_one_class_each_still_give_both_classes_to_both_sides():
    groups = np.arange(200) % 20
    corpus = Corpus.from_tables({"id": range(200), "text": range(200), "group": groups, "label": groups < 5})
    for seed in range(10):
        for split in make_splits(corpus, "group", seed=seed) + make_splits(corpus, "group-kfold", seed=seed):
            assert set(corpus.labels()[split.test]) == set(corpus.labels()[split.train]) == {0, 1}


def test_a_split_by_time_never_trains_on_the_future(corpus):
    [split] = make_splits(corpus, "time")
    assert DAY[split.train].max() < DAY[split.validation].min() <= DAY[split.validation].max() < DAY[split.test].min()


def test_a_given_split_is_exactly_as_given_when_copies_may_cross(corpus):
    [split] = make_splits(corpus, "given:old", keep_duplicates_together=False)
    assert split.test.tolist() == [i for i in range(3, N, 4) if i % 7]
    assert [i for i in split.train if i % 7] == [i for i in range(N) if i % 4 < 2 and i % 7]


def test_empty_texts_and_placeholders_are_no_copies_but_retyped_links_are():
    texts = ["Log in", "Log in", "Look http://t.co/a", "look https://t.co/b", "", "", *["see link"] * 20]
    titles = ["A", "B", "", "", "", "", *range(20)]
    copies = Corpus.from_tables({"id": range(26), "title": titles, "text": texts}).copies
    assert copies[0] == copies[1] and copies[2] == copies[3] and len(set(copies)) == 24


@pytest.mark.parametrize(
    ("more", "method", "message"),
    [
        ({}, "random", "no split method"),
        ({}, "group", 'needs a "group" column'),
        ({}, "time", 'needs a "time" column'),
        ({"split_a": ["train"] * 4}, "given:b", "choose from stratified, kfold, given:a"),
        ({"split": ["train", "train", "holdout", "test"]}, "auto", 'article "2": split is "holdout"'),
        ({"split": ["train"] * 4}, "auto", "no labelled article to test on"),
        ({"label": ["x"] * 4}, "auto", 'only the label "x"'),
        ({}, "kfold", "Use fewer folds"),
        ({"group": list("abab")}, "group", "fewer than two classes to train on"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(more, method, message):
    with pytest.raises(InputError, match=message):
        make_splits(Corpus.from_tables({"id": range(4), "text": range(4), "label": list("xyxy")} | more), method)


def test_fewer_visible_labels_are_a_stratified_subset_of_more(invented):
    [split] = make_splits(invented)
    tiny, tenth, whole = (visible_labels(invented, split, fraction, 3) for fraction in (0.001, 0.1, 1))
    assert (whole[split.test] == -1).all() and (whole[split.train] == invented.labels()[split.train]).all()
    assert np.bincount(tenth[split.train] + 1).tolist() == [432, 24, 24]
    assert np.bincount(tenth[split.validation] + 1).tolist() == [54, 3, 3]
    assert sorted(tiny[tiny >= 0]) == [0, 1]
    assert (tenth == tiny)[tiny >= 0].all() and (whole == tenth)[tenth >= 0].all()


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_a_number_of_labels_is_kept_exactly_in_every_task(task):
    corpus = synthetic_corpus(200, n_classes=3, task=task)
    splits = make_splits(corpus, "kfold")
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(200))
    few, more = (visible_labels(corpus, splits[0], seed=1, count=count) for count in (16, 64))
    shown = is_labelled(more)
    assert (is_labelled(few).sum(), shown.sum()) == (16, 64)
    assert shown[is_labelled(few)].all() and not shown[splits[0].test].any() and shown[splits[0].validation].any()
    assert (more[shown] == corpus.labels()[shown]).all()


def test_test_articles_stay_when_labels_and_articles_are_added():
    def week(rows, labelled):
        return Corpus.load([{"id": i, "text": f"story {i}", "label": i % 2 if i < labelled else None} for i in rows])

    before, after = week(range(300), 150), week(np.random.default_rng(0).permutation(400), 200)
    ids = [np.array(corpus.articles["id"][:]) for corpus in (before, after)]
    stayed, trained = [], []
    for seed in range(100):
        [old], [new] = make_splits(before, seed=seed), make_splits(after, seed=seed)
        stayed += np.isin(ids[0][old.test], ids[1][new.test]).tolist()
        assert all(8 <= count <= 12 for count in np.bincount(after.labels()[new.test]))
        trained += np.isin(ids[0][old.test], ids[1][new.train]).tolist()
    assert np.mean(stayed) > 0.93 and not any(trained)


def test_version_1_draws_the_rows_that_its_checkpoints_were_made_with(invented):
    digest = hashlib.sha256()
    for method in ("stratified", "kfold", "group", "group-kfold"):
        for split in make_splits(invented, method, version=1):
            parts = split.train, split.validation, split.test, visible_labels(invented, split, 0.3, 1)
            digest.update(repr([part.tolist() for part in parts]).encode())
    assert digest.hexdigest().startswith("4b5ed5b8347e")


def test_in_the_synthetic_corpus_audiences_know_what_few_labels_cannot_teach(invented):
    def accuracy(features, labels, n):
        return (
            LogisticRegression(class_weight="balanced")
            .fit(features[:n], labels[:n])
            .score(features[400:], labels[400:])
        )

    words = TfidfVectorizer().fit_transform(invented.texts())
    assert accuracy(words, invented.labels(), 24) < 0.8 < 0.9 < accuracy(words, invented.labels(), 400)
    assert accuracy(select_audiences(invented, range(600)).matrix(), invented.labels(), 60) > 0.9
    null = synthetic_corpus(audience_signal=0)
    assert accuracy(select_audiences(null, range(600)).matrix(), null.labels(), 400) < 0.6
