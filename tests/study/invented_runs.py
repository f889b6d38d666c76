"""A stand-in for training, with a known accuracy for each setup, so that tests of `compare` take no time."""

import zlib

import numpy as np

from audience_reg.data import Corpus, synthetic_corpus
from audience_reg.data.labels import SINGLE_LABEL, task_of
from audience_reg.study import fit
from audience_reg.study.fit.outcome import Outcome


def corpus_for(task, articles=90, labelled=60):
    """A synthetic corpus whose last articles have no label, with its classes turned into this task's labels."""
    plain = synthetic_corpus(articles, n_classes=3, text_signal=0.6)
    name, values = {
        "single_label": ("label", ["a", "b", "c"]),
        "multi_label": ("labels", [["a", "b"], ["b", "c"], []]),
        "regression": ("target", [1000.0, 2000.0, 4000.0]),
    }[task]
    column = [values[label] if row < labelled else None for row, label in enumerate(plain.labels())]
    table = plain.table("articles").select(["id", "title", "text"]).to_pydict() | {name: column}
    return Corpus.from_tables(table, plain.table("shares"))


def pretend_to_train(monkeypatch, accuracy=lambda run: 0.7):
    """Returns the list to which each run that gets trained is added."""
    trained = []

    def invented(corpus, split, run, common=None):
        trained.append(run)
        rng = np.random.default_rng(zlib.crc32(repr(run).encode()))
        labels, classes = corpus.labels()[split.test], len(corpus.label_names)
        if task_of(labels) != SINGLE_LABEL:
            noisy = labels.reshape(len(labels), -1) + rng.normal(0, 1 - accuracy(run), (len(labels), classes))
            return Outcome(noisy.clip(0, 1) if labels.ndim == 2 else noisy, rng.normal(size=(len(labels), 4)))
        guesses = np.where(rng.random(len(labels)) < accuracy(run), labels, (labels + 1) % classes)
        probabilities = 0.55 * np.eye(classes)[guesses] + 0.45 * rng.dirichlet(np.ones(classes), len(labels))
        spread = {"user_spread": 0.001 if run.control == "none" else 0.3} if run.setup == "description" else {}
        history = [{"epoch": epoch, "prediction_loss": 1 / epoch, **spread} for epoch in (1, 2)]
        vectors = rng.normal(size=(len(labels), classes + 3)) + 3 * np.eye(classes, classes + 3)[guesses]
        return Outcome(probabilities, *(() if run.setup == "tfidf" else (vectors, history)))

    monkeypatch.setattr(fit, "fit", invented)
    return trained
