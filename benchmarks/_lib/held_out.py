"""The few-label corpora, the fifth of each that is kept out of every choice of a setting, and scores on it."""

from functools import lru_cache

import numpy as np

from _lib.common import data
from audience_reg import Corpus
from audience_reg.data.labels import is_labelled

RESAMPLES = 1000


def load(name):
    return Corpus.load(data("pheme-rnr" if name == "pheme" else name))


def kept_back(corpus):
    """(articles,) bool. Copies of a text are on one side."""
    _, copies = np.unique(corpus.copies, return_inverse=True)
    return (np.random.default_rng(2026).permutation(copies.max() + 1) % 5 == 0)[copies]


def subset(corpus, train=2400, test=600):
    """Sorted rows to train on, and rows to test on, which are kept back. All have a label."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(is_labelled(corpus.labels())))
    is_test = kept_back(corpus)[order]
    return np.sort(order[~is_test][:train]), np.sort(order[is_test][:test])


@lru_cache(2)
def resampled(articles, count):
    """For each resample, the articles' weights and the numbers of `count` draws. The first leaves both as they are."""
    rng = np.random.default_rng(articles)
    weights = rng.poisson(1, (RESAMPLES, articles))
    weights[0] = 1
    draws = rng.integers(count, size=(RESAMPLES, count))
    draws[0] = np.arange(count)
    return weights, draws


def macro_f1(labels, tests, answers):
    """(RESAMPLES,) percentages: the mean over the draws, and then the same after resampling both draws and articles.

    Each draw has its test rows, and the answers for those. A corpus is always resampled alike, so gains are paired.
    """
    weights, draws = resampled(len(labels), len(answers))
    classes = np.arange(labels.max() + 1)

    def of_draw(test, given):
        true, said = (one > 0 if one.ndim > 1 else one[:, None] == classes for one in (labels[test], given))
        hits, truths, claims = (weights[:, test] @ table.astype(float) for table in (true & said, true, said))
        return np.mean(200 * hits / np.maximum(truths + claims, 1), axis=1, where=truths > 0)

    each = np.stack(list(map(of_draw, tests, answers)), axis=1)
    return np.take_along_axis(each, draws, axis=1).mean(axis=1)


def shown(scores):
    return f"{scores[0]:.1f}"


def gain(differences):
    """A difference of two results of `macro_f1`, with its 95% interval."""
    low, high = np.percentile(differences[1:], [2.5, 97.5])
    return f"{differences[0]:+.1f} ({low:+.1f} to {high:+.1f})"


def table(corpora, scores, gains):
    """A row for each corpus. The columns of `scores` and `gains` have a result of `macro_f1` for each."""
    return [
        {"Corpus": name}
        | {heading: shown(column[row]) for heading, column in scores.items()}
        | {heading: gain(column[row]) for heading, column in gains.items()}
        for row, name in enumerate(corpora)
    ]
