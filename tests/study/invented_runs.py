"""A stand-in for training, with a known accuracy for each setup, so that tests of `compare` take no time."""

import zlib

import numpy as np

from audience_reg.study import fit
from audience_reg.study.fit.outcome import Outcome


def pretend_to_train(monkeypatch, accuracy=lambda run: 0.7):
    """Returns the list to which each run that gets trained is added."""
    trained = []

    def invented(corpus, split, run, output_dir=None):
        trained.append(run)
        rng = np.random.default_rng(zlib.crc32(repr(run.essential()).encode()))
        labels, classes = corpus.labels()[split.test], len(corpus.label_names)
        guesses = np.where(rng.random(len(labels)) < accuracy(run), labels, (labels + 1) % classes)
        probabilities = 0.55 * np.eye(classes)[guesses] + 0.45 * rng.dirichlet(np.ones(classes), len(labels))
        spread = {"user_spread": 0.001 if run.control == "none" else 0.3} if run.setup == "description" else {}
        history = [{"epoch": epoch, "prediction_loss": 1 / epoch, **spread} for epoch in (1, 2)]
        vectors = rng.normal(size=(len(labels), classes + 3)) + 3 * np.eye(classes, classes + 3)[guesses]
        return Outcome(probabilities, *(() if run.setup == "tfidf" else (vectors, history)))

    monkeypatch.setattr(fit, "fit", invented)
    return trained
