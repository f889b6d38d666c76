"""The few-label corpora, and the fifth of each that is kept out of every choice of a setting."""

import numpy as np

from _lib.common import data

CORPORA = {
    "twitter15": "twitter15",
    "politifact": "politifact",
    "gossipcop": "gossipcop",
    "reddit-college": "reddit-college",
    "movielens": "movielens",
    "pheme": "pheme-rnr",
}


def load(name):
    from audience_reg import Corpus

    return Corpus.load(data(CORPORA.get(name, name)))


def kept_back(corpus):
    """(articles,) bool. Copies of a text are on one side."""
    _, copies = np.unique(corpus.copies, return_inverse=True)
    return (np.random.default_rng(2026).permutation(copies.max() + 1) % 5 == 0)[copies]


def subset(corpus, train=2400, test=600):
    """Sorted rows to train on, and rows to test on, which are kept back. All have a label."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(corpus.labels() >= 0))
    is_test = kept_back(corpus)[order]
    return np.sort(order[~is_test][:train]), np.sort(order[is_test][:test])
