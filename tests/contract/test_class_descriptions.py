"""The classes' names and descriptions are evidence, as far as the labels bear them out."""

import csv
import logging

import numpy as np
import pandas as pd
import pytest

from audience_reg import AudienceTeacher, Corpus, InputError, label, teach
from audience_reg.cli import main
from audience_reg.data import synthetic_corpus

NAMES = ["cooking", "football", "weather", "zoology"]
TRUTH = np.arange(400) % 4


def topical_texts():
    """A class has 40 words of its own, among many common ones, and a third of its texts hold its name."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("bdhjkmpqsvx"), 6)) for _ in range(460)]
    return [
        " ".join([*rng.choice(words[40 * own :][:40], 2), *rng.choice(words[160:], 10), NAMES[own] * (row % 3 == 0)])
        for row, own in enumerate(TRUTH)
    ]


TEXTS = topical_texts()


def accuracy(descriptions, labelled=16, **options):
    labels = np.where(np.arange(400) < labelled, TRUTH, -1)
    teacher = AudienceTeacher(use_audience=False).fit(TEXTS, labels, class_descriptions=descriptions, **options)
    return (teacher.judged.argmax(1) == TRUTH)[labelled:].mean()


def test_right_names_help_and_others_do_no_harm():
    without = accuracy(None)
    assert accuracy(NAMES) > without + 0.05
    assert accuracy(dict(enumerate(NAMES))) == accuracy({name: name for name in NAMES}) == accuracy(NAMES)
    assert accuracy([f"LABEL_{number}" for number in range(4)]) == without
    assert accuracy(np.roll(NAMES, 1).tolist(), 40) > accuracy(None, 40) - 0.03


def test_vectors_of_descriptions_reach_what_their_words_do_not():
    vectors = np.eye(32)[TRUTH] + np.random.default_rng(0).normal(0, 0.45, (400, 32))
    by_words = accuracy(list("éñøü"), 4, text_vectors=vectors)
    assert accuracy(list("éñøü"), 4, text_vectors=vectors, class_vectors=np.eye(32)[:4]) > by_words + 0.05


def test_a_declared_class_is_reached_without_a_label():
    names = [NAMES[own] if row < 40 and own < 3 else None for row, own in enumerate(TRUTH)]
    corpus = Corpus.from_tables({"id": range(400), "text": TEXTS, "label": names})
    lines = label(corpus, class_descriptions={"animals": "All about zoology"})
    found = np.array([line["label"] == "animals" for line in lines])
    assert found[TRUTH == 3].mean() > 0.3 > 0.05 > found[TRUTH < 3].mean()


def test_random_labels_are_not_confirmed_through_the_names():
    labels = np.random.default_rng(0).permutation(TRUTH)
    judged = AudienceTeacher(use_audience=False).fit(TEXTS, labels, class_descriptions=NAMES).judged
    assert (judged.argmax(1) == labels).mean() < 0.32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_descriptions": ["one"]}, "each of the 2 classes"),
        ({"class_descriptions": "ab"}, "each of the 2 classes"),
        ({"class_descriptions": {2: "third"}}, "none of the classes"),
        ({"class_descriptions": [1, 2]}, "Give a sentence"),
        ({"class_vectors": np.ones((2, 3))}, "same width"),
        ({"num_labels": 2001}, "2,000 at most"),
    ],
)
def test_bad_descriptions_are_named(options, message):
    with pytest.raises(InputError, match=message):
        AudienceTeacher().fit(["a", "b", "c"], [0, 1, None], **options)


def test_teach_refuses_a_description_of_no_class():
    corpus = synthetic_corpus(60)
    with pytest.raises(InputError, match='"satire"'):
        teach(corpus, np.arange(60), corpus.labels(), class_descriptions={"satire": "A joke"})


def test_label_flags_by_budget_and_by_precision(caplog):
    corpus = synthetic_corpus(240)
    is_fake = np.array(corpus.articles["label"]) == "fake"
    with caplog.at_level(logging.INFO, "audience_reg"):
        lines = pd.DataFrame(label(corpus, labels=80, flag="Fake", budget=0.1))
    scores = lines["scores"].str["fake"]
    assert lines["flagged"].sum() == 24 and scores[lines["flagged"]].min() >= scores[~lines["flagged"]].max()
    assert "By cross-validation on 80 labels" in caplog.text and "with shares" in caplog.text

    flagged = np.array([line["flagged"] for line in label(corpus, labels=80, flag="fake", precision=0.8)])
    assert flagged.sum() > 60 and is_fake[flagged].mean() >= 0.8
    with pytest.raises(InputError, match="vouch for"):
        label(corpus, labels=80, flag="fake", precision=0.999)
    with pytest.raises(InputError, match='no label "spam"'):
        label(corpus, flag="spam", precision=0.5)


def test_label_writes_a_review_queue(tmp_path):
    texts = ["=red apple", "blue sea", "red cherry", "blue sky"]
    articles = pd.DataFrame({"id": list("abcd"), "text": texts, "label": [None, "sky", "fruit", None]})
    articles.to_csv(tmp_path / "articles.csv", index=False)
    queue = tmp_path / "queue.csv"
    main(["label", str(tmp_path / "articles.csv"), "--flag", "fruit", "--budget", "0.25", "--output", str(queue)])
    with queue.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["given"] for row in rows] == ["", "sky", "fruit", ""]
    assert [row["flagged"].lower() for row in rows].count("true") == 1
    assert rows[0]["text"].endswith("=red apple") and not rows[0]["text"].startswith("=")
