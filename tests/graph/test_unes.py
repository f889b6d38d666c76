import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from audience_reg.data.labels import deal_folds
from audience_reg.errors import InputError
from audience_reg.graph import UNESClassifier, UserGraphEncoder
from audience_reg.graph.unes.inputs import audience_matrix
from audience_reg.graph.unes.views import Views, first_sharers


def articles(count, loyalty, classes=2, seed=0):
    """Labels, and audiences of three regulars, each from the label's community with chance `loyalty`, and strangers."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    community = np.where(rng.random((count, 3)) < loyalty, labels[:, None], rng.integers(classes, size=(count, 3)))
    strangers = 1000 + seed * 10**6 + np.arange(count * 4).reshape(count, 4)
    return np.hstack([community * 80 + rng.integers(80, size=(count, 3)), strangers]).tolist(), labels


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("follows", [True, False])
def test_probabilities_are_calibrated_and_useful(classes, follows, graph):
    model = UNESClassifier().fit(*articles(600, 0.7, classes), graph=graph if follows else None)
    audiences, labels = articles(3000, 0.7, classes, seed=1)
    probabilities = model.predict_proba(audiences)
    accuracy = (probabilities.argmax(axis=1) == labels).mean()
    assert model.encoder.relation == ("followers" if follows else "co-share")
    assert accuracy > 0.75
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.04)


def test_audiences_that_say_nothing_give_the_class_frequencies():
    model = UNESClassifier().fit(*articles(300, 0))
    audiences, labels = articles(1000, 0, seed=1)
    assert log_loss(labels, model.predict_proba(audiences)) < np.log(2) + 0.02


@pytest.mark.parametrize("pooling", ["mean", "sum"])
def test_co_share_training_features_see_only_other_folds(pooling):
    audiences = [["a", "x"], ["a", "y"], ["b", "z"], ["b"], ["c"], ["c"]]
    model = UNESClassifier(pooling=pooling)
    (ids, matrix), folds = audience_matrix(audiences), np.array([0, 1, 0, 0, 0, 1])
    vectors_for = model._fit_encoder(ids, matrix, None, folds)
    views = Views(matrix, np.arange(6) % 2, folds, np.arange(6), {}, vectors_for, model._pool, False)
    pooled = views.inputs["vectors"] * views.scale
    assert pooled.any(axis=1).tolist() == [True, True, False, False, True, True]
    through_second = model.encoder.encode(["y"])[0]  # y shared the second article only, as a has out of fold
    assert np.allclose(pooled[0], through_second, atol=1e-5)


def test_the_papers_classifier_is_one_dense_layer_on_the_sum(graph):
    encoder = UserGraphEncoder(dim=4).fit(graph)
    model = UNESClassifier(encoder, pooling="sum", history=False, calibrate=False).fit(*articles(100, 0.8))
    audiences = [audience[: 1 + place % 7] for place, audience in enumerate(articles(50, 0.8, seed=1)[0])]
    sums = np.array([[*encoder.encode(set(audience)).sum(axis=0), 1] for audience in audiences], float)
    odds = np.diff(np.log(model.predict_proba(audiences)))[:, 0]
    assert odds.std() > 0.1
    assert np.allclose(sums @ np.linalg.lstsq(sums, odds)[0], odds, atol=1e-4)


def test_strangers_repeats_and_order_change_nothing_by_default():
    model = UNESClassifier().fit(*articles(200, 0.8))
    same = model.predict_proba([[1, 2], ["2", "1", 1, "stranger"], [], None, ["stranger"]])
    assert np.allclose(same[0], same[1]) and np.allclose(same[2], same[3:]) and not np.allclose(same[0], same[2])
    assert model.predict_proba([]).shape == (0, 2)


def test_text_and_audience_together_beat_the_audience_and_survive_saving(tmp_path):
    def texts(labels):
        hints = np.where(np.random.default_rng(len(labels)).random(len(labels)) < 0.8, labels, 1 - labels)
        return [["shocking secret", "council report"][hint] for hint in hints]

    (train, known), (test, labels) = articles(300, 0.5), articles(1000, 0.5, seed=1)
    names = np.array(["fake", "real"])[known]
    alone = UNESClassifier().fit(train, names).predict_proba(test)
    model = UNESClassifier().fit(train, names, texts=texts(known))
    both = model.predict_proba(test, texts=texts(labels))
    assert roc_auc_score(labels, both[:, 1]) > max(roc_auc_score(labels, alone[:, 1]), 0.8) + 0.03
    model.save_pretrained(tmp_path)
    loaded = UNESClassifier.from_pretrained(tmp_path)
    assert np.allclose(loaded.predict_proba(test, texts=texts(labels)), both)
    assert loaded.predict([[1, 2, 3]], texts=["shocking secret"]) == ["fake"]
    with pytest.raises(InputError, match="Pass `texts`"):
        loaded.predict(test)


@pytest.mark.parametrize(("first", "second", "blank"), [("a", "b", None), ("a", "b", ""), (0, 1, -1), (0, 1, None)])
def test_one_label_per_class_is_enough_with_unlabelled_articles(first, second, blank):
    audiences, truth = articles(300, 1)
    labels = [blank] * 300
    labels[truth.argmin()], labels[truth.argmax()] = first, second
    model = UNESClassifier(UserGraphEncoder(dim=4)).fit(audiences, labels)
    test, expected = articles(200, 1, seed=1)
    assert model.label_names == [first, second]
    assert roc_auc_score(expected, model.predict_proba(test)[:, 1]) > 0.8


def test_folds_keep_groups_whole_and_spread_classes():
    groups = np.arange(100).repeat(3)
    folds = deal_folds(groups % 5 == 0, groups, np.random.default_rng(0), 10)
    assert (folds.reshape(100, 3) == folds[::3, None]).all()
    assert np.bincount(folds[groups % 5 == 0]).tolist() == [6] * 10


def test_bad_training_input_is_named(graph):
    strangers, regulars = [["x"], ["y"]], [[1], [1]]
    for audiences, labels, options, message in [
        (strangers, [0, 1], {"graph": graph}, "hardly meet the graph: 0 of 2 .*'x'"),
        (strangers, [0, 1], {}, "users who come back"),
        ([[], []], [0, 1], {}, "No training article has an audience"),
        (regulars, [0], {}, "2 audiences and 1 labels"),
        (regulars, ["a", None], {}, "two classes"),
        (["ann", "bob"], [0, 1], {}, "list for each article"),
        (regulars, [[0], [1]], {}, "one label"),
        (regulars, [0, 1], {"teacher": np.eye(2)}, "must be a function"),
        ([[1]] * 3, [0, 1, -1], {"teacher": lambda _: np.eye(2)}, r"the shape \(3, 2\)"),
        (regulars, [0, 1], {"texts": ["", None]}, "any text"),
    ]:
        with pytest.raises(InputError, match=message):
            UNESClassifier().fit(audiences, labels, **options)


def test_predicting_for_strangers_warns(caplog):
    UNESClassifier().fit(*articles(100, 0.8)).predict([["x"], ["y"]])
    assert "hardly meet the graph: 0 of 2" in caplog.text


def test_audiences_are_cut_in_the_order_of_sharing():
    ids, matrix = audience_matrix([["z", "new", "b", "a"], [], ["b", "z"]])
    cut = first_sharers(matrix, np.array(ids) != "new", 1)
    assert [set(np.array(ids)[row > 0]) for row in cut.toarray()] == [{"z", "new"}, set(), {"b"}]


def hints(labels, right=0.75):
    """Texts that tell the label of two with this chance."""
    told = np.where(np.random.default_rng(len(labels)).random(len(labels)) < right, labels, 1 - labels)
    return [["shocking secret", "council report"][hint] for hint in told]


def test_probabilities_are_the_true_ones_for_no_sharer_and_for_the_first_few():
    (train, known), (test, labels) = articles(2000, 0.6), articles(4000, 0.6, seed=1)
    model, accuracies = UNESClassifier().fit(train, known, texts=hints(known)), []
    for count in (0, 1, 3):
        probabilities = model.predict_proba([audience[:count] for audience in test], texts=hints(labels))
        accuracies.append((probabilities.argmax(axis=1) == labels).mean())
        assert probabilities.max(axis=1).mean() == pytest.approx(accuracies[-1], abs=0.03)
    assert accuracies[0] == pytest.approx(0.75, abs=0.02) and accuracies[2] > 0.88


def test_without_text_or_sharers_it_gives_the_class_frequencies():
    audiences, labels = articles(200, 0.8, classes=3)
    assert np.allclose(UNESClassifier().fit(audiences, labels).predict_proba([[]]), np.bincount(labels) / 200)


def test_a_teacher_lets_unlabelled_articles_teach_their_words_and_users():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=900)
    texts = [f"word{word}" for word in 2 * rng.integers(60, size=900) + truth]
    audiences = (2 * rng.integers(60, size=(900, 1)) + truth[:, None]).tolist()  # no user links to another
    labels = np.where(np.arange(600) < 10, truth[:600], -1)
    for teacher, low, high in [(None, 0, 0.7), (lambda _: np.eye(2)[truth[:600]], 0.95, 1)]:
        model = UNESClassifier().fit(audiences[:600], labels, texts=texts[:600], teacher=teacher)
        for sharers, words in [(audiences[600:], [""] * 300), ([[]] * 300, texts[600:])]:
            assert low < np.mean(model.predict(sharers, texts=words) == truth[600:]) <= high


def test_real_labels_humble_a_teacher_that_is_sure_and_knows_nothing():
    # It spreads each label over the article's copies. Its targets would seem right, had it seen the labels tried.
    rng = np.random.default_rng(0)
    story = np.arange(1000) % 200
    labels = np.where(np.arange(1000) < 200, rng.integers(2, size=1000), -1)

    def teacher(visible):
        return np.eye(2)[np.where(visible[story] >= 0, visible[story], story % 2)]

    audiences = story[:, None].tolist()
    model = UNESClassifier().fit(audiences, labels, teacher=teacher)
    assert model.predict_proba(audiences).max(axis=1).mean() < 0.62
