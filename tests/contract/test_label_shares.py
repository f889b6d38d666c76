"""The shares of a few labels are evidence on how common the classes are, and no more than that."""

import numpy as np
import pytest

from audience_reg import AudienceTeacher, Corpus, label, teach

ARTICLES = 600
IS_FAKE = np.random.default_rng(0).permutation(ARTICLES) < 240


def audiences(is_fake):
    """Six users an article, of whom five in six come from its own side."""
    rng = np.random.default_rng(1)
    sides = is_fake[:, None] ^ (rng.random((ARTICLES, 6)) < 1 / 6)
    return [[f"{side}-{rng.integers(40)}" for side in row] for row in sides]


def drawn(fakes, reals):
    known = np.zeros(ARTICLES, bool)
    known[np.flatnonzero(IS_FAKE)[:fakes]] = True
    known[np.flatnonzero(~IS_FAKE)[:reals]] = True
    return known


@pytest.mark.parametrize("fakes", [18, 33])
def test_label_is_not_forced_to_the_shares_of_an_unlucky_draw(fakes):
    known = drawn(fakes, 64 - fakes)
    names = np.where(IS_FAKE, "fake", "real")
    articles = {"id": range(ARTICLES), "text": ["news"] * ARTICLES, "label": np.where(known, names, None)}
    shares = {"article_id": np.arange(ARTICLES).repeat(6), "user_id": np.ravel(audiences(IS_FAKE))}
    corpus = Corpus.from_tables(articles, shares)
    lines = list(label(corpus, seed=0))
    judged = teach(corpus, range(ARTICLES), corpus.labels(), seed=0).judged
    of_teacher = np.mean(np.take(corpus.label_names, judged.argmax(1)) == names)
    assert np.mean([line["scores"]["fake"] for line in lines]) == pytest.approx(0.4, abs=0.05)
    assert np.mean([line["label"] for line in lines] == names) >= of_teacher - 0.015
    assert of_teacher > 1 - abs(fakes / 64 - IS_FAKE.mean())  # decisions with the labels' shares could not be


@pytest.mark.parametrize("several_labels", [False, True])
def test_the_teacher_and_its_pseudo_labels_are_not_forced_either(several_labels):
    known = drawn(18, 46)
    values = np.column_stack([~IS_FAKE, IS_FAKE]).astype(int) if several_labels else IS_FAKE.astype(int)
    labels = [value if is_known else None for value, is_known in zip(values.tolist(), known, strict=True)]
    teacher = AudienceTeacher().fit([""] * ARTICLES, labels, audiences=audiences(IS_FAKE))
    for scores in (teacher.judged, teacher.probabilities):
        assert scores[~known, 1].mean() == pytest.approx(IS_FAKE[~known].mean(), abs=0.05)


def test_where_nothing_else_tells_the_labels_shares_decide():
    labels = np.where(drawn(18, 46), IS_FAKE, -1)
    teacher = AudienceTeacher(use_audience=False).fit([""] * ARTICLES, labels)
    assert teacher.judged[:, 1].mean() == pytest.approx(18 / 64, abs=0.01)
