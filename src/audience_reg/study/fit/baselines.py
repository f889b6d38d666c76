"""Classifiers without a neural network: TF-IDF with a linear model, and the UNES paper's SVM and guess."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR

from audience_reg.data import Corpus, Split, apply_control, select_audiences
from audience_reg.data.labels import MULTI_LABEL, REGRESSION, activate, task_of
from audience_reg.features import WORDS, Tfidf
from audience_reg.graph.unes.views import layer_of
from audience_reg.study.fit.outcome import Outcome
from audience_reg.study.predictor import TfidfClassifier
from audience_reg.study.rows import with_label
from audience_reg.study.setups import Run

NO_CHANCE = -30.0  # the logit of a class without a label


def _by_label(labels: np.ndarray, constants: np.ndarray, fit: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """(m, C): what `fit` gives for the labels, with a column for each, however few of them scikit-learn gives.

    A label that always or never applies gets a constant logit. `constants` (m, C) is what a logit of 1 would give.
    """
    if task_of(labels) == MULTI_LABEL:
        columns = constants * np.log(len(labels) + 1) * (2 * labels[0] - 1)
        for label in np.flatnonzero(np.ptp(labels, axis=0)):
            columns[:, label] = fit(labels[:, label].astype(np.int64)).ravel()
        return columns
    seen = np.unique(labels)
    columns = constants * NO_CHANCE
    columns[:, seen] = 0
    fitted = fit(labels).reshape(len(columns), -1)
    columns[:, seen[-fitted.shape[1] :]] = fitted  # of two classes, only the second's
    return columns


def fit_tfidf(texts: Iterable[str], labels: np.ndarray, names: list[str]) -> TfidfClassifier:
    """Logistic regression, in which the classes weigh alike; ridge regression for a number."""
    vectorizer = Tfidf(**WORDS, min_df=2 if len(labels) > 2000 else 1, max_features=300_000)
    features = vectorizer.fit_transform(texts)
    task = task_of(labels)
    model = Ridge() if task == REGRESSION else LogisticRegression(C=10, class_weight="balanced", max_iter=1000)

    def weights_and_bias(targets: np.ndarray) -> np.ndarray:
        return layer_of(model.fit(features, targets))

    only_bias = np.zeros((features.shape[1] + 1, len(names)))
    only_bias[-1] = 1
    layer = weights_and_bias(labels) if task == REGRESSION else _by_label(labels, only_bias, weights_and_bias)
    return TfidfClassifier(names, task, vectorizer, layer[:-1], layer[-1])


def comments(corpus: Corpus, split: Split, run: Run) -> list[str]:
    """For each article, what its users wrote, earliest first. A control mixes them within each part of the split."""
    joined = [""] * len(corpus.articles)
    for rows in filter(len, (split.train, split.validation, split.test)):
        audiences = apply_control(select_audiences(corpus, rows, text="comment", size=None), run.control, run.seed)
        assert audiences.texts is not None
        written = audiences.texts.take(audiences.indices).to_pylist()
        for row, (start, stop) in zip(rows, pairwise(audiences.indptr), strict=True):
            joined[row] = "\n".join(written[start:stop])
    return joined


def tfidf(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Any, _: object) -> Outcome:
    train = with_label(split.train, labels)
    classifier = fit_tfidf(map(str, corpus.text_column(train)), labels[train], corpus.label_names)
    scores = classifier.outputs(corpus.text_column(split.test)).scores
    return Outcome(scores, classifier=classifier, save=lambda _: classifier.save(folder))


def svm(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None, _: object) -> Outcome:
    """UNES paper, sections 4.2 and 4.4. The scores are squashed margins: they rank well and are not calibrated."""
    texts = corpus.texts()
    if corpus.table("shares")["text"].null_count < len(corpus.shares):
        texts = [f"{text}\n{replies}" for text, replies in zip(texts, comments(corpus, split, run), strict=True)]
    train = with_label(split.train, labels)
    vectorizer = Tfidf(damp=False, max_features=10_000)
    known = labels[train]
    features = vectorizer.fit_transform(texts[row] for row in train)
    tested = vectorizer.transform(texts[row] for row in split.test)
    if corpus.task == REGRESSION:
        ruler = TransformedTargetRegressor(SVR(C=10, gamma=0.1), transformer=StandardScaler())
        return Outcome(ruler.fit(features, known).predict(tested)[:, None])
    model = SVC(C=10, gamma=0.1)

    ones = np.ones((len(split.test), len(corpus.label_names)))
    margins = _by_label(known, ones, lambda targets: model.fit(features, targets).decision_function(tested))
    return Outcome(activate(margins, corpus.task))


def guess(corpus: Corpus, split: Split, run: Run, labels: np.ndarray, folder: Path | None, _: object) -> Outcome:
    rng = np.random.default_rng([run.seed, *split.test[:8]])
    shape = len(split.test), len(corpus.label_names)
    if corpus.task == REGRESSION:
        return Outcome(rng.choice(labels[with_label(split.train, labels)], shape))
    return Outcome(rng.random(shape) if corpus.task == MULTI_LABEL else rng.dirichlet(np.ones(shape[1]), shape[0]))
