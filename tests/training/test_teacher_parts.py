from unittest.mock import patch

import numpy as np
import pytest

from audience_reg.data import synthetic_corpus
from audience_reg.data.labels import hide
from audience_reg.training.teacher import AudienceTeacher, parts, teach

ARTICLES = 800
ROWS = np.arange(ARTICLES)


@pytest.fixture(autouse=True)
def four_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART_ARTICLES", ARTICLES // 4)


def sparse_audiences(truth, seed=0):
    """Each user shares three articles of one class, so that a part has few of the links."""
    rng = np.random.default_rng(seed)
    audiences = [[] for _ in truth]
    for user in range(ARTICLES):
        for article in rng.choice(np.flatnonzero(truth == user % 2), 3, replace=False):
            audiences[article].append(f"u{user}")
    return audiences


def test_users_records_restore_what_the_parts_lose(monkeypatch):
    corpus = synthetic_corpus(ARTICLES, text_signal=0.05)
    truth = corpus.labels()

    def accuracy():
        teacher = AudienceTeacher().fit(corpus.texts(), hide(truth, ROWS[40:]), audiences=sparse_audiences(truth))
        return (teacher.judged.argmax(1) == truth)[40:].mean()

    with_records = accuracy()
    monkeypatch.setattr(parts, "RECORD_ROUNDS", 0)
    assert with_records > accuracy() + 0.08


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_parts_judge_nearly_as_the_whole_and_ignore_a_useless_audience(task, monkeypatch):
    corpus = synthetic_corpus(ARTICLES, task=task)
    truth = corpus.labels()
    targets = np.eye(2)[truth] if task == "single_label" else truth.reshape(ARTICLES, -1)
    visible = hide(truth, ROWS[60:])

    def fitted(**options):
        return AudienceTeacher().fit(corpus.texts(), visible, **options)

    def error(teacher):
        return np.mean((teacher.judged - targets)[60:] ** 2) / targets.var(0).mean()

    audiences = corpus.table("shares").to_pandas().groupby("article_id")["user_id"].agg(list)
    audiences = [audiences.get(article, []) for article in corpus.articles["id"]]
    in_parts = fitted(audiences=audiences)
    assert in_parts.audience_graph is None and in_parts.probabilities.any(1).tolist() == (ROWS >= 60).tolist()
    shuffled = [audiences[row] for row in np.random.default_rng(0).permutation(ARTICLES)]
    np.testing.assert_array_equal(fitted(audiences=shuffled).judged, fitted().judged)
    monkeypatch.setattr(parts, "PART_ARTICLES", ARTICLES)
    assert error(in_parts) < error(fitted(audiences=audiences)) + 0.1


@pytest.mark.parametrize("labelled", [100, ARTICLES])
def test_no_article_is_judged_by_its_own_label(labelled):
    corpus = synthetic_corpus(ARTICLES)
    truth = corpus.labels()
    given = hide(truth, ROWS[labelled:])
    flipped = ROWS[:labelled:20]
    given[flipped] = 1 - given[flipped]
    judged = AudienceTeacher().fit(corpus.texts(), given, audiences=sparse_audiences(truth)).judged
    assert (judged.argmax(1) == truth)[flipped].mean() >= 0.8


def test_the_texts_of_a_corpus_are_read_a_part_at_a_time_and_judged_as_if_they_were_held():
    corpus = synthetic_corpus(ARTICLES)
    given = hide(corpus.labels(), ROWS[40:])
    with patch.object(corpus, "text_column", wraps=corpus.text_column) as read:
        stored = teach(corpus, ROWS, given, use_audience=False)
    assert max(len(call.args[0]) for call in read.call_args_list) == 40 + (ARTICLES - 40) / 4
    held = AudienceTeacher(use_audience=False).fit(corpus.texts(), given, class_descriptions=corpus.label_names)
    np.testing.assert_array_equal(stored.judged, held.judged)


def test_parts_are_of_equal_size_and_every_part_has_every_class():
    labels = np.r_[np.zeros(900, int), 1, 2, 2, np.full(97, -1)]
    part_of = parts.deal(labels, 6, np.random.default_rng(0))
    assert np.ptp(np.bincount(part_of[part_of >= 0])) <= 1
    for part in range(6):
        own = labels[np.isin(part_of, (part, -1))]
        assert set(own) >= {0, 1, 2} and len(own) < 1000 / 3


def test_too_little_memory_makes_more_parts_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(parts, "SMALLEST_PART_BYTES", 1)
    monkeypatch.setattr(parts, "bytes_needed", lambda articles: 1000)
    monkeypatch.setattr(parts, "bytes_available", lambda: 600)
    corpus = synthetic_corpus(200)
    teacher = teach(corpus, ROWS[:200], hide(corpus.labels(), ROWS[30:200]))
    assert "takes 2 parts in place of 1" in caplog.text
    assert (teacher.judged.argmax(1) == corpus.labels()).mean() > 0.9
