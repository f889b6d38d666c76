"""Ridge regressions on cached features. They stand in for `sample` and `train` where a rate takes many draws."""

import numpy as np
import pandas as pd
from scipy import linalg, sparse, special, stats
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from _lib.rare_corpora import RARE, ROUNDS
from audience_reg.study.scoring.test_set import TestSet
from audience_reg.study.scoring.weighting import Weighting

FOLDS = 5
AUDIENCE_WEIGHT = 0.3


def kernels(draw):
    """For each learner, how alike every article is to each of the team's. The new articles come last."""
    own = len(draw.articles)
    texts = pd.concat([draw.articles["text"], draw.new["text"]])
    terms = TfidfVectorizer(sublinear_tf=True, min_df=2, dtype=np.float32).fit(texts[:own]).transform(texts)
    words = (terms @ terms[:own].T).toarray()

    rows = pd.Index(draw.articles["id"]).get_indexer(draw.shares["article_id"])
    users = pd.factorize(draw.shares["user_id"])[0]
    shares = sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, users)), (own, users.max() + 1))
    audiences = normalize(TruncatedSVD(16, random_state=0).fit_transform(normalize(shares)))
    audiences -= audiences.mean(axis=0)
    # The audience that each text suggests, by a ridge that has not seen the article's own.
    inverse = linalg.inv(words[:own] + np.eye(own, dtype=np.float32), assume_a="pos")
    dual = inverse @ audiences
    suggested = normalize(np.vstack([audiences - dual / inverse.diagonal()[:, None], words[own:] @ dual]))
    return {
        "labels alone": words,
        "audiences": words + AUDIENCE_WEIGHT * suggested @ suggested[:own].T,
        "teacher": words[:own] + audiences @ audiences.T,
    }


def ridge(kernel, train, truth, rows):
    targets = truth[train] - truth[train].mean()
    return kernel[np.ix_(rows, train)] @ np.linalg.solve(kernel[np.ix_(train, train)] + np.eye(len(train)), targets)


def label(found, truth, count, rng, *, at_random):
    """The rows that get a label, and their weights. As in `sample`, later rounds favour what may be rare."""
    articles = np.arange(len(truth))
    if at_random:
        return rng.choice(articles, count, replace=False), np.ones(count)
    rows = articles[:0]
    weights = np.zeros(len(truth))
    for number in range(ROUNDS):
        pool = np.setdiff1d(articles, rows)
        priority = np.ones(len(pool))
        for learner in ["teacher", "audiences"] if truth[rows].any() else []:
            ranks = stats.rankdata(-ridge(found[learner], rows, truth, pool)) / len(pool)
            favoured = 1 / (1 + (ranks / 0.07) ** 3)
            priority += 2 * favoured / favoured.mean()
        chances = priority / priority.sum() * (count // ROUNDS)
        order = np.lexsort((rng.random(len(pool)), chances))
        drawn = order[np.searchsorted(chances[order].cumsum(), rng.random() + np.arange(count // ROUNDS))]
        say = 1 if number else 0.5
        weights[rows] += say
        weights[pool[drawn]] += say / chances[drawn]
        rows = np.append(rows, pool[drawn])
    return rows, weights[rows]


def cross_validated(kernel, rows, sample, truth):
    """(n, 2) calibrated scores: of the labelled `rows` by their folds' models, and of the new articles by the last."""
    folded = np.zeros(len(rows))
    for fold in range(FOLDS):
        tested = sample.folds == fold
        folded[tested] = ridge(kernel, rows[~tested], truth, rows[tested])
    new = ridge(kernel, rows, truth, np.arange(len(truth), len(kernel)))
    scale = folded.std()
    weights = sample.weights / sample.weights.mean()
    fitted = LogisticRegression().fit(folded[:, None] / scale, sample.labels, sample_weight=weights)
    slope = max(fitted.coef_.item(), 0.1) / scale
    rare = [special.expit(slope * raw + fitted.intercept_) for raw in (folded, new)]
    return [np.column_stack([1 - one, one]) for one in rare]


def labelled(truth, rows, weights):
    """The test set of a stratified cross-validation."""
    labels = truth[rows].astype(int)
    folds = labels.argsort(kind="stable").argsort() % FOLDS
    return TestSet(labels, ["common", RARE], folds, np.arange(len(rows)), weighted_by=Weighting(weights))


def decided(scores, sample):
    """As the default model decides: each probability is divided by the root of its class's share."""
    return np.eye(2, dtype=bool)[(scores / np.sqrt(sample.shares)).argmax(axis=1)]
