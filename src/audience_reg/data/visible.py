"""Hide labels, to see what a few of them can do."""

import logging

import numpy as np

from audience_reg.data.corpus import Corpus
from audience_reg.data.labels import SINGLE_LABEL, hide, strata
from audience_reg.data.splits import Split
from audience_reg.errors import InputError

logger = logging.getLogger(__name__)


def visible_labels(
    corpus: Corpus, split: Split, fraction: float = 1.0, seed: int = 42, count: int | None = None
) -> np.ndarray:
    """The labels that training may see, in the form of `corpus.labels()`. All other articles are unlabelled.

    Either `fraction` of each class in train and in validation, or `count` labels in the two together, in the classes'
    proportions. With one seed, fewer labels are a subset of more. Each class keeps a training label.
    """
    if not 0 < fraction <= 1:
        raise InputError(f"The label fraction is {fraction}. It must be above 0 and at most 1.")
    if count is not None and fraction < 1:
        raise InputError("Both a number of labels and a label fraction are given. Choose one.")
    labels = corpus.labels()
    classes = strata(labels)
    rng = np.random.default_rng([seed, 1])  # not the stream that made the split
    drawn = [
        (rng.permutation(part[classes[part] == label]), least)
        for part, least in ((np.asarray(split.train, np.int64), 1), (np.asarray(split.validation, np.int64), 0))
        for label in range(classes.max() + 1)
    ]
    hidden = np.ones(len(labels), bool)
    if count is None:
        for rows, least in drawn:
            hidden[rows[: max(round(fraction * len(rows)), least)]] = False
    else:
        hidden[_first(drawn, count, corpus.task == SINGLE_LABEL)] = False
    return hide(labels, hidden)


def _first(drawn: list[tuple[np.ndarray, int]], count: int, every_class: bool) -> np.ndarray:
    """Merge the classes' rows into one queue, each spread evenly along it, and take its head."""
    drawn = [(rows, least) for rows, least in drawn if len(rows)]
    needed = max(sum(least for _, least in drawn) if every_class else 0, 2)
    if count < needed:
        raise InputError(f"{count} labels are too few to learn from, or to give each class one. Keep {needed} or more.")
    if count > (known := sum(len(rows) for rows, _ in drawn)):
        logger.warning("%d labels were asked for, but there are only %d outside the test set", count, known)
    places = [(np.arange(len(rows)) + 0.5) / len(rows) for rows, _ in drawn]
    for place, (_, least) in zip(places, drawn, strict=True):
        place[: least if every_class else 0] = 0
    order = np.argsort(np.concatenate([[], *places]), kind="stable")
    return np.concatenate([np.zeros(0, np.int64), *(rows for rows, _ in drawn)])[order[:count]]
