import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score

from audience_reg.data import Corpus, select_audiences, synthetic_corpus
from audience_reg.data.labels import hide, is_labelled
from audience_reg.errors import InputError
from audience_reg.training.teacher import AudienceTeacher, learners, likelihoods, teach
from audience_reg.training.teacher.ensemble import _is_informative
from audience_reg.training.teacher.views import View, text_view

ROWS = np.arange(240)


@pytest.fixture(scope="module")
def corpus():
    return synthetic_corpus(300)


def keep(labels, *counts):
    """Hide all but the first few labels of each class."""
    visible = np.full(len(labels), -1)
    for label, count in enumerate(counts):
        visible[np.flatnonzero(labels == label)[:count]] = label
    return visible


def f1(teacher, truth, visible):
    hidden = visible < 0
    return f1_score(truth[hidden], teacher.probabilities[hidden].argmax(1), average="macro")


def folds_of(labels):
    return learners.Folds(likelihoods.SingleLabel(labels, 2), np.arange(len(labels)), np.random.default_rng(0))


def as_lists(audiences, values):
    return [values.take(users).to_pylist() for users in np.split(audiences.indices, audiences.indptr[1:-1])]


def communities(truth, rng, size=8):
    """Audiences of whom nine in ten come from the 30 users of the article's group."""
    groups = np.where(rng.random((len(truth), size)) < 0.9, truth[:, None], rng.choice(truth, (len(truth), size)))
    return [[f"{group}-{rng.integers(30)}" for group in row] for row in groups]


def test_audiences_teach_what_the_text_alone_cannot(corpus):
    truth, visible = corpus.labels(), keep(corpus.labels(), 8, 8)
    teacher, rival = (teach(corpus, ROWS, visible, use_audience=use) for use in (True, False))
    assert f1(teacher, truth[ROWS], visible[ROWS]) > 0.95 > 0.85 > f1(rival, truth[ROWS], visible[ROWS]) > 0.55
    assert list(teacher.view_weights) == ["text", "audience", "user_vectors", "description", "posts", "comment"]
    assert sum(teacher.view_weights.values()) == pytest.approx(1)
    assert rival.view_weights == {"text": pytest.approx(1)}
    np.testing.assert_allclose(teacher.probabilities.sum(1), visible[ROWS] < 0, atol=1e-6)


@pytest.mark.parametrize(("signal", "control"), [(0.9, "shuffled"), (0.9, "recomposed"), (0, "none")])
def test_a_useless_audience_gives_exactly_self_training(signal, control):
    corpus = synthetic_corpus(240, audience_signal=signal)
    visible = keep(corpus.labels(), 8, 8)
    teacher = teach(corpus, ROWS, visible, control=control)
    assert teacher.view_weights["text"] == pytest.approx(1)
    np.testing.assert_array_equal(teacher.probabilities, teach(corpus, ROWS, visible, use_audience=False).probabilities)


def test_an_audience_that_follows_the_topic_and_not_the_label_costs_little():
    rng = np.random.default_rng(0)
    corpus = synthetic_corpus(400, text_signal=0.25)
    truth, topics = corpus.labels(), rng.integers(4, size=400)
    texts = [f"{text} topic{topic} {'wxyz'[topic] * 5}" for text, topic in zip(corpus.texts(), topics, strict=True)]
    visible, audiences = keep(truth, 20, 20), communities(topics, rng)
    teacher, rival = (AudienceTeacher(use).fit(texts, visible, audiences=audiences) for use in (True, False))
    assert f1(teacher, truth, visible) > f1(rival, truth, visible) - 0.02


@pytest.mark.parametrize("text", ["", None, "the same words"])
def test_audiences_are_enough_when_the_text_says_nothing(text):
    truth = np.arange(200) // 100
    visible = keep(truth, 10, 10)
    teacher = AudienceTeacher().fit([text] * 200, visible, audiences=communities(truth, np.random.default_rng(0)))
    assert f1(teacher, truth, visible) > 0.9


def test_articles_outside_the_rows_change_nothing(corpus):
    visible = keep(corpus.labels(), 8, 8)
    articles, shares = corpus.table("articles").to_pandas(), corpus.table("shares").to_pandas()
    articles.loc[len(ROWS) :, "text"] = "other words"
    articles["label"] = articles["label"].to_numpy()[::-1]
    outside = shares["article_id"].isin(articles["id"][len(ROWS) :])
    shares.loc[outside, "user_id"] = shares["user_id"].iloc[0]
    changed = Corpus.from_tables(articles, shares, *map(corpus.table, ("users", "posts", "follows")))
    other = np.where(np.arange(len(visible)) < len(ROWS), visible, 1)
    np.testing.assert_array_equal(teach(changed, ROWS, other).probabilities, teach(corpus, ROWS, visible).probabilities)


def test_lists_give_the_same_result_as_audiences(corpus):
    texts, visible = corpus.texts()[: len(ROWS)], keep(corpus.labels(), 8, 8)[ROWS]
    ids, described = (select_audiences(corpus, ROWS, text=text, size=None) for text in (None, "description"))
    expected = AudienceTeacher().fit(texts, visible, audiences=ids, user_texts={"bio": described})
    untidy = [[*users[::-1], users[0], None] for users in as_lists(ids, ids.user_ids)]
    teacher = AudienceTeacher().fit(
        pd.Series(texts, index=ROWS[::-1]),
        pd.Series(visible, dtype="Int64").where(visible >= 0),
        audiences=pd.Series(untidy, index=ROWS[::-1]),
        user_texts={"bio": as_lists(described, described.texts)},
    )
    np.testing.assert_allclose(teacher.probabilities, expected.probabilities, atol=1e-3)


def test_user_vectors_that_follow_the_topic_and_not_the_label_are_mostly_dropped():
    corpus, topics = synthetic_corpus(400), np.arange(400) % 8
    texts = [f"{text} topic{topic} {'stuvwxyz'[topic] * 5}" for text, topic in zip(corpus.texts(), topics, strict=True)]
    vectors = np.eye(8)[topics] + np.random.default_rng(0).normal(0, 0.1, (400, 8))
    options = {
        "audiences": [[str(row)] for row in range(400)],
        "user_vectors": SimpleNamespace(encode=lambda ids: vectors[np.array(ids, int)]),
    }
    draws = (np.where(np.arange(400) // 20 == draw, corpus.labels(), -1) for draw in range(10))
    assert sum(bool(AudienceTeacher().fit(texts, labels, **options).informative_views) for labels in draws) <= 4


def test_user_vectors_link_audiences_that_have_no_user_in_common(corpus):
    class Encoder:
        def encode(self, user_ids):
            known = {"0": [1.0, 0.2], "1": [0.2, 1.0]}
            return np.array([known.get(user.split("-")[0], [-1, -1]) for user in user_ids])

    truth = corpus.labels()
    visible, audiences = keep(truth, 8, 8), [[f"{label}-{row}"] for row, label in enumerate(truth)]
    teacher = AudienceTeacher().fit(corpus.texts(), visible, audiences=audiences, user_vectors=Encoder())
    assert f1(teacher, truth, visible) > 0.95
    assert teacher.view_weights["audience"] == 0 < teacher.view_weights["user_vectors"]
    strangers = [[*users, *(f"unknown-{row}-{i}" for i in range(row % 3))] for row, users in enumerate(audiences)]
    same = AudienceTeacher().fit(corpus.texts(), visible, audiences=strangers, user_vectors=Encoder())
    np.testing.assert_array_equal(same.probabilities, teacher.probabilities)


@pytest.mark.parametrize(
    "first_letter", [0x4E00, 0x0E01, 0x0915, 0x0430], ids=["han", "thai", "devanagari", "cyrillic"]
)
def test_text_needs_no_spaces(first_letter):
    rng = np.random.default_rng(0)
    truth = np.arange(120) % 2
    words = ["".join(chr(first_letter + letter) for letter in rng.integers(30, size=3)) for _ in range(40)]
    texts = ["".join(rng.choice(words[15 * label :][:25], 8)) for label in truth]
    visible = keep(truth, 6, 6)
    assert f1(AudienceTeacher(use_audience=False).fit(texts, visible), truth, visible) > 0.9


def test_rare_classes_are_taught_and_a_class_without_labels_is_not():
    truth = np.repeat([0, 1, 3], [240, 40, 20])
    visible, audiences = keep(truth, 12, 2, 0, 1), communities(truth, np.random.default_rng(0))
    texts = [f"class{label}" if row % 2 else "" for row, label in enumerate(truth)]
    audiences[5], audiences[7], audiences[19] = [], None, np.nan
    teacher = AudienceTeacher().fit(texts, visible, audiences=audiences, num_labels=5)
    assert teacher.probabilities.shape == (300, 5)
    assert not teacher.probabilities[:, [2, 4]].any()
    assert f1(teacher, truth, visible) > 0.85


def test_balanced_labels_do_not_make_a_rare_class_common():
    truth = np.repeat([0, 1], [340, 60])
    visible, audiences = keep(truth, 20, 20), communities(truth, np.random.default_rng(0))
    teacher = AudienceTeacher().fit([""] * 400, visible, audiences=audiences)
    assert teacher.probabilities[visible < 0, 1].mean() == pytest.approx(40 / 360, abs=0.05)
    assert f1(teacher, truth, visible) > 0.9


def test_one_label_for_each_class_is_enough():
    texts = ["red apple", "blue sea", "red cherry", "blue sky"]
    teacher = AudienceTeacher().fit(texts, [0, 1, -100, None], audiences=[[], [], [], []])
    assert teacher.probabilities[2:].argmax(1).tolist() == [0, 1]


def test_a_teacher_can_be_sent_to_another_process(corpus):
    teacher = teach(corpus, ROWS, keep(corpus.labels(), 8, 8))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(teacher)).judged, teacher.judged)


def test_with_every_label_known_there_is_nothing_to_teach(corpus):
    teacher = teach(corpus, ROWS, corpus.labels())
    assert not teacher.probabilities.any()
    assert teacher.view_weights["text"] < 0.6


def test_a_judge_never_sees_the_label_that_it_is_scored_on(corpus):
    view, visible = text_view(pa.array(corpus.texts())), keep(corpus.labels(), 100, 100)
    noise = np.where(visible >= 0, np.random.default_rng(0).integers(2, size=len(visible)), -1)
    folds = folds_of(noise)
    for scores in (
        learners.sparse_ridge(view.features, folds),
        folds.out_of_fold(learners.propagate(view.graph, folds)),
    ):
        assert (scores.argmax(1) == noise)[noise >= 0].mean() < 0.6


def test_the_ridge_judge_agrees_with_scikit_learn(corpus):
    features, visible = text_view(pa.array(corpus.texts())).features, keep(corpus.labels(), 30, 10)
    known = visible >= 0
    scores = learners.sparse_ridge(features, folds_of(visible))
    expected = Ridge().fit(features[known].toarray(), visible[known]).predict(features[~known])
    assert np.corrcoef(scores[~known, 1], expected)[0, 1] > 0.9999


def test_the_ridge_on_vectors_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    for width in (5, 50):
        vectors, visible = rng.normal(size=(100, width)).astype(np.float32), keep(np.arange(100) % 2, 20, 10)
        expected = Ridge().fit(vectors[visible >= 0], visible[visible >= 0]).predict(vectors)
        assert np.corrcoef(learners.ridge(vectors, folds_of(visible))[:, 0, 1], expected)[0, 1] > 0.9999


def test_no_judge_of_a_fold_changes_with_that_folds_labels(corpus):
    view, visible = text_view(pa.array(corpus.texts())), keep(corpus.labels(), 30, 30)
    folds, results = folds_of(visible), []
    hidden = folds.fit_of[folds.known] == 1
    for _ in range(2):
        start = learners.propagate(view.graph, folds) + learners.ridge(view.svd_view.features, folds)
        results.append(learners.retrain(start, view.svd_view.features, view.graph, folds)[:, :2, 0])
        folds.values[hidden] = 1 - folds.values[hidden]
        folds.targets[hidden] *= -1
    full, without = (np.corrcoef(results[0][:, fit], results[1][:, fit])[0, 1] for fit in (0, 1))
    assert without > 0.999 > 0.99 > full


def test_prolific_users_count_among_many_who_share_at_random():
    rng, truth = np.random.default_rng(0), np.arange(600) % 2
    outlets = [[f"outlet-{label}-{number}" for number in rng.choice(4, 3, replace=False)] for label in truth]
    audiences = [[*users, *map(str, rng.integers(6000, size=20))] for users in outlets]
    visible = keep(truth, 8, 8)
    assert f1(AudienceTeacher().fit([""] * 600, visible, audiences=audiences), truth, visible) > 0.95


def test_pretrained_vectors_count_only_if_the_labels_bear_them_out():
    corpus, rng = synthetic_corpus(300, text_signal=0.12), np.random.default_rng(0)
    truth, noise = corpus.labels(), rng.normal(size=(300, 16))
    visible = keep(truth, 30, 30)
    topics = noise + 4 * np.eye(16)[rng.integers(6, size=300)]
    plain, helped, misled = (
        AudienceTeacher(False).fit(corpus.texts(), visible, text_vectors=vectors)
        for vectors in (None, noise + truth[:, None], topics)
    )
    assert f1(helped, truth, visible) > f1(plain, truth, visible) + 0.08
    assert f1(misled, truth, visible) > f1(plain, truth, visible) - 0.03
    assert helped.view_weights["text_vectors"] > 0.4 > 0.2 > misled.view_weights["text_vectors"]


@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_audiences_teach_the_other_tasks_too(task):
    corpus = synthetic_corpus(240, task=task)
    truth = corpus.labels()
    visible = hide(truth, ROWS[40:])
    teacher, rival = (teach(corpus, ROWS, visible, use_audience=use) for use in (True, False))
    errors = [np.mean((one.judged - truth.reshape(240, -1))[40:] ** 2) for one in (teacher, rival)]
    assert errors[0] < 0.7 * errors[1]
    assert teacher.probabilities.any(1).tolist() == (ROWS >= 40).tolist()
    np.testing.assert_array_equal(teach(corpus, ROWS, visible, control="shuffled").probabilities, rival.probabilities)
    listed = [*truth[:40].tolist(), *[None] * 200]
    names = corpus.label_names
    same = AudienceTeacher(False).fit(corpus.texts(), listed, num_labels=len(names), class_descriptions=names)
    np.testing.assert_allclose(same.probabilities, rival.probabilities, atol=1e-3)


def test_in_small_sets_planted_audiences_pass_the_test_and_random_ones_do_not():
    passed = []
    for seed in range(10):
        rng, truth = np.random.default_rng(seed), np.arange(40) % 2
        planted = [[f"{label}-{user}" for user in rng.integers(8, size=4)] for label in truth]
        texts, visible = ["one text", "another"] * 10 + ["another", "one text"] * 10, keep(truth, 40, 40)
        for audiences in (planted, [planted[row] for row in rng.permutation(40)]):
            passed.append(AudienceTeacher().fit(texts, visible, audiences=audiences, judge=False).informative_views)
    assert passed == [["audience"], []] * 10


def test_a_handful_of_direct_links_does_not_drown_what_all_pairs_of_labels_show():
    count = 20_000
    known = np.arange(count) < 200
    passed = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        truth = rng.integers(2, size=count)
        beliefs = np.where(known[:, None], np.eye(2)[truth], 0.5)
        links = sparse.random(count, count, density=5 / count, format="csr", random_state=rng)
        for strength in (1.5, 0):
            vectors = rng.normal(size=(count, 32))
            vectors[:, 0] += strength * (truth - 0.5)
            view = View(None, links, View(vectors, links))
            passed.append(_is_informative("audience", view, beliefs, known, seed))
    assert passed == [True, False] * 5


def test_the_test_alone_finds_what_the_whole_fit_finds(corpus):
    visible = keep(corpus.labels(), 8, 8)
    whole, tested = (teach(corpus, ROWS, visible, judge=judge) for judge in (True, False))
    assert tested.informative_views == whole.informative_views != []
    assert (tested.audience_graph != whole.audience_graph.T).nnz == 0
    assert not tested.probabilities.any()


@pytest.mark.parametrize("seed", range(30))
def test_tiny_and_degenerate_inputs_give_finite_answers(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 12)
    forms = [rng.integers(3, size=count), rng.integers(2, size=(count, 3)).astype(float), rng.normal(size=count)]
    labels = hide(forms[seed % 3], 2 + np.flatnonzero(rng.random(count - 2) < 0.5))
    labels[0], labels[1] = 0, 0.5 if seed % 3 == 2 else 1
    texts = rng.choice(["", " ", "a", "a b", "İ\0 🙂", "a\ud800"][: rng.integers(1, 7)], count).tolist()
    audiences = [list(map(str, rng.integers(3, size=rng.integers(3)))) for _ in range(count)]
    vectors = rng.integers(2, size=(count, 2)) if seed % 2 else None
    teacher = AudienceTeacher().fit(texts, labels, audiences=audiences, text_vectors=vectors)
    assert np.isfinite(teacher.judged).all() and np.isfinite(teacher.probabilities).all()
    assert not teacher.probabilities[is_labelled(labels)].any()
    assert sum(teacher.view_weights.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0, 1]}, "for 3 texts"),
        ({"labels": ["fake", "real", None]}, "class numbers"),
        ({"labels": [0, 1, 0.5], "num_labels": 2}, "no class number"),
        ({"labels": [1, 1, -1]}, "two classes"),
        ({"labels": [0, 2, -1], "num_labels": 2}, "there are 2 classes"),
        ({"labels": [[0, 1], [1], None]}, "needs 2 numbers"),
        ({"labels": [[0, 1], [1, np.nan], None]}, "only partly labelled"),
        ({"labels": [[0, 1], [0, 1], None]}, "labels differ"),
        ({"labels": [0.5, 0.5, None]}, "two different targets"),
        ({"text_vectors": np.ones((2, 4))}, "3 rows"),
        ({"text_vectors": np.full((3, 4), np.nan)}, "row of zeros"),
        ({"texts": "abc"}, "one string"),
        ({"texts": ["a", ["b"], "c"]}, r"texts\[1\]"),
        ({"audiences": [["u"]]}, "1 entries for 3 articles"),
        ({"audiences": ["u", "v", "w"]}, r"audiences\[0\] holds a str"),
        ({"audiences": [[], [1.02e18], []]}, "lose digits"),
        ({"user_texts": [["a"], ["b"], ["c"]]}, "maps names"),
        ({"user_texts": {"text": [[], [], []]}}, "another view"),
        ({"user_vectors": object()}, "encode"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        AudienceTeacher().fit(**{"texts": ["a", "b", "c"], "labels": [0, 1, -1]} | change)
