import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from audience_reg.data import Corpus, synthetic_corpus
from audience_reg.errors import InputError
from audience_reg.study import label as labelling
from audience_reg.study.label import label


@pytest.fixture(scope="module")
def corpus():
    return synthetic_corpus(240)


def changed(corpus, **columns):
    return Corpus.from_tables(corpus.table("articles").to_pandas().assign(**columns), corpus.table("shares"))


def test_every_article_gets_a_line_in_order_and_only_labelled_ones_a_doubt(corpus, monkeypatch):
    monkeypatch.setattr(labelling, "BLOCK_SCORES", 200)
    lines, truth = json.loads(json.dumps(list(label(corpus, labels=20)))), list(corpus.articles["label"])
    assert [line["id"] for line in lines] == list(corpus.articles["id"])
    assert sum("given" in line for line in lines) == sum("doubt" in line for line in lines) == 20
    assert np.mean([line["label"] == right for line, right in zip(lines, truth, strict=True)]) > 0.95
    for line, right in zip(lines, truth, strict=True):
        assert sum(line["scores"].values()) == pytest.approx(1, abs=1e-5)
        assert line["score"] == max(line["scores"].values()) == line["scores"][line["label"]]
        if "given" in line:
            assert line["given"] == right
            assert line["doubt"] == pytest.approx(1 - line["scores"][right], abs=0.01)  # the classes are about even


def test_doubt_finds_a_wrong_label_although_its_copies_carry_it_too(corpus):
    texts, names = np.array(corpus.texts(), object), np.array(corpus.articles["label"], object)
    wrong = np.flatnonzero(names == "fake")[:8]
    texts[wrong], names[wrong] = [texts[wrong[0]] + " " * row for row in range(8)], "real"
    doubt = np.array([line["doubt"] for line in label(changed(corpus, title=None, text=texts, label=names))])
    assert set(np.argsort(-doubt)[:15]) > set(wrong)
    assert doubt[wrong].min() > 0.8


def test_labels_that_mean_nothing_are_not_confirmed(corpus):
    names = np.random.default_rng(0).permutation(corpus.articles["label"])
    lines = list(label(changed(corpus, label=names)))
    assert np.mean([line["label"] == line["given"] for line in lines]) < 0.6
    assert np.mean([line["score"] for line in lines]) < 0.58


def test_scores_are_about_as_high_as_the_accuracy():
    corpus = synthetic_corpus(500, audience_signal=0.25, text_signal=0.05)
    lines = list(label(corpus, labels=200))
    right = np.mean([line["label"] == name for line, name in zip(lines, corpus.articles["label"], strict=True)])
    assert 0.6 < right < 0.95
    assert np.mean([line["score"] for line in lines]) == pytest.approx(right, abs=0.06)


def test_several_labels_for_each_article():
    corpus = synthetic_corpus(240, task="multi_label")
    lines, truth = list(label(corpus, label_fraction=0.25)), corpus.labels()
    assert roc_auc_score(truth, [list(line["scores"].values()) for line in lines]) > 0.85
    for line, row in zip(lines, truth, strict=True):
        assert line["labels"] == [name for name, score in line["scores"].items() if score > 0.5]
        if "given" in line:
            assert line["given"] == np.array(corpus.label_names)[row == 1].tolist()
            assert 0 < line["doubt"] <= np.abs(list(line["scores"].values()) - row).max() + 1e-5


def test_a_mistyped_target_is_doubted_most():
    corpus = synthetic_corpus(240, task="regression")
    truth = corpus.labels().astype(float)
    targets = np.where(np.arange(240) < 60, truth, np.nan)
    targets[7] += 5 * truth.std()
    lines = list(label(changed(corpus, target=targets)))
    assert np.corrcoef([line["target"] for line in lines], truth)[0, 1] > 0.7
    assert np.argmax([line["doubt"] for line in lines[:60]]) == 7
    assert lines[7]["given"] == pytest.approx(targets[7])


def test_a_text_encoder_tells_what_the_words_do_not():
    class Encoder:
        def encode(self, texts, **_):
            return np.array([[int(text) % 2, 0.5, int(text) % 7 / 20] for text in texts], np.float32)

    numbers = np.random.default_rng(0).permutation(100)[:80]  # longer ones can share a run of digits, which is evidence
    articles = {"id": numbers, "text": numbers.astype(str), "label": np.array(["even", "odd"])[numbers % 2]}
    lines = label(Corpus.from_tables(articles), labels=16, text_encoder=Encoder())
    assert [line["label"] for line in lines] == articles["label"].tolist()


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([None] * 3, {}, "has no labels"),
        (["a", None, "a"], {}, 'only the label "a"'),
        (["a", "b", None], {"labels": "labels.csv"}, "how many labels"),
        (["a", "b", None], {"label_fraction": 0}, "fraction is 0"),
    ],
)
def test_bad_input_is_named_by_the_call_itself(names, options, message):
    with pytest.raises(InputError, match=message):
        label(Corpus.from_tables({"id": [1, 2, 3], "text": ["x", "y", "z"], "label": names}), **options)
