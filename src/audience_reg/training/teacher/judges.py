"""The teacher's two kinds of judge, each fitted on every fold of the labels at once.

Arrays here are (articles, fits, classes). Fit 0 sees every label; each other fit goes without one fold.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix
from scipy.special import softmax

REACH = 0.9  # the share of a label's weight that is passed on at each link
ROUNDS = 2
MAX_ITERATIONS = 30


class Folds:
    """Deals the labelled articles into stratified folds, so that each is also judged by a fit that never saw it."""

    def __init__(self, labels: np.ndarray, classes: int, rng: np.random.Generator) -> None:
        known = rng.permutation(np.flatnonzero(labels >= 0))
        known = known[np.argsort(labels[known], kind="stable")]
        counts = np.bincount(labels[known], minlength=classes)
        self.prior = counts / len(known)
        # A class's only label stays in every fit: without it the class could not be predicted.
        self.held_out = known[counts[labels[known]] > 1]
        folds = min(len(self.held_out), 10 if len(known) < 500 else 5)
        self.fit_of = np.zeros(len(labels), np.int64)
        self.fit_of[self.held_out] = 1 + np.arange(len(self.held_out)) % max(folds, 1)
        self.seen = np.repeat(labels[:, None, None] >= 0, folds + 1, axis=1)
        self.seen[self.held_out, self.fit_of[self.held_out]] = False
        self.one_hot = (labels[:, None, None] == np.arange(classes)).astype(np.float32)
        shares = (self.one_hot * self.seen).sum(0) / self.seen.sum(0)
        self.targets = ((self.one_hot - shares) * self.seen).astype(np.float32)

    def standardise(self, scores: np.ndarray) -> np.ndarray:
        """Mean 0 and variance 1 over the articles whose labels a fit has not seen."""
        unseen = ~self.seen
        scores = scores - (scores * unseen).sum(0) / (unseen.sum(0) + 5)  # a few articles say little about the mean
        spread = np.sqrt((scores**2 * unseen).mean(2).sum() / max(unseen.sum(), 1))
        return (scores / (spread if spread > 1e-9 else np.inf)).astype(np.float32)

    def unseen_scores(self, scores: np.ndarray) -> np.ndarray:
        """(articles, classes): each article as scored by the fullest fit that lacks its label."""
        return scores[np.arange(len(scores)), self.fit_of]


def ridge(features: Any, folds: Folds) -> np.ndarray:
    """Ridge regression on the labelled articles, solved in the dual."""
    known = np.flatnonzero(folds.seen[:, 0, 0])
    labelled, seen = features[known], folds.seen[known]

    def centred(values: np.ndarray) -> np.ndarray:
        return (values - (values * seen).sum(0) / seen.sum(0, dtype=np.float32)) * seen

    duals = _solve(lambda x: x + centred(_times(labelled, _times(labelled.T, centred(x)))), folds.targets[known])
    return folds.unseen_scores(folds.standardise(_times(features, _times(labelled.T, duals))))


def propagate(graph: csr_matrix, folds: Folds) -> np.ndarray:
    """Spread the labels along the graph (Zhou et al. 2004), then let each article's neighbours vote on it."""
    degrees = np.asarray(graph.sum(1)).ravel()
    scale = sparse.diags(1 / np.sqrt(degrees + (0.1 * degrees.mean() or 1)))  # a lone weak link stays weak
    links = (scale @ graph @ scale).astype(np.float32)
    spread = folds.standardise(_solve(lambda x: x - REACH * _times(links, x), folds.targets))
    scores = spread = folds.standardise(np.arcsinh(spread))  # copies of a labelled article would dwarf the rest
    for _ in range(ROUNDS):
        votes = np.where(folds.seen, folds.one_hot, softmax(2 * scores, axis=2))
        scores = folds.standardise(spread + folds.standardise(_times(links, votes - votes.mean(0))))
    return folds.unseen_scores(scores)


def _times(matrix: Any, values: np.ndarray) -> np.ndarray:
    _, fits, classes = values.shape
    return (matrix @ values.reshape(len(values), fits * classes)).reshape(matrix.shape[0], fits, classes)


def _solve(apply: Callable[[np.ndarray], np.ndarray], targets: np.ndarray) -> np.ndarray:
    """Conjugate gradients for all fits and classes in step, which SciPy's would take one at a time."""
    solution, residual, direction = np.zeros_like(targets), targets, targets
    error = start = (residual**2).sum(0)
    for _ in range(MAX_ITERATIONS):
        if (error <= 1e-4 * start).all():
            break
        image = apply(direction)
        step = error / ((direction * image).sum(0) + 1e-30)
        solution, residual = solution + step * direction, residual - step * image
        error, previous = (residual**2).sum(0), error
        direction = residual + error / (previous + 1e-30) * direction
    return solution
