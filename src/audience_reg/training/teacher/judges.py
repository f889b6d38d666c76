"""The teacher's kinds of judge, each fitted on every fold of the labels at once.

Arrays here are (articles, fits, classes). Fit 0 sees every label; each other fit goes without one fold.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from audience_reg.training.teacher.tasks import SingleLabel, Task
from audience_reg.training.teacher.work import column_filter, in_blocks, progress, times

REACH = 0.9  # the share of a label's weight that is passed on at each link
ROUNDS = 2
RETRAINING_ROUNDS = 4
ARTICLES_PER_PENALTY = 200  # when retraining, the ridge penalty grows by 1 for so many
MAX_ITERATIONS = 30
MAX_RIDGE_LABELS = 10_000
MAX_KERNEL_LABELS = 300  # up to here the labelled articles' products are worth working out once
SAMPLE = 2000  # articles from which the mean and the spread of a judge's scores are taken


class Folds:
    """Deals the labelled articles into stratified folds, so that each is also judged by a fit that never saw it.

    Articles with the same number in `copies` go into one fold. `held_out` are those that can show how good a judge
    is: a class's only label is not, since the fit that goes without it cannot predict its class. Of k copies, which
    are right or wrong together, only √k are.
    """

    def __init__(self, task: Task, copies: np.ndarray, rng: np.random.Generator) -> None:
        self.task = task
        self.known = known = rng.permutation(np.flatnonzero(task.known))
        _, first, group, sizes = np.unique(copies[known], return_index=True, return_inverse=True, return_counts=True)
        if sizes.max() > len(known) / 2:  # a text that most articles have is a placeholder
            first = np.where(sizes[group] > len(known) / 2, np.arange(len(known)), first[group])
            first, group = np.unique(first, return_inverse=True)
        folds = min(len(first), 10 if len(known) < 500 and len(copies) * task.values.shape[1] < 10**5 else 5)
        self.fit_of = np.zeros(len(copies), np.int64)
        self.fit_of[known] = 1 + np.argsort(np.lexsort((first, task.strata[known[first]])))[group] % folds
        self.seen = (self.fit_of[known, None] != np.arange(folds + 1))[:, :, None]  # a row for each of `known`
        self.values = task.values[known, None]
        means = (self.values * self.seen).sum(0) / self.seen.sum(0)
        self.targets = ((self.values - means) * self.seen).astype(np.float32)
        single = isinstance(task, SingleLabel)
        teachable = means[self.fit_of[known], task.strata[known]] > 0 if single else np.ones(len(known), bool)
        self.covers_every_class = bool(teachable.all())
        sizes, place = np.bincount(group), np.argsort(np.argsort(group, kind="stable"))
        self.held_out = known[teachable & ((place - (sizes.cumsum() - sizes)[group]) ** 2 < sizes[group])]
        self.sample = np.sort(rng.permutation(len(copies))[:SAMPLE])
        fit = self.fit_of[self.sample, None]
        self._unseen = ((fit == 0) | (fit == np.arange(folds + 1))).astype(np.float32)

    def moments(self, sampled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean for each fit and class, and 1 / spread, of the `sample`'s scores where a fit saw no label."""
        counts = self._unseen.sum(0)[:, None] + 5  # a few articles say little about the mean
        mean = np.einsum("nfc,nf->fc", sampled, self._unseen) / counts
        centred = sampled - mean
        squares = np.einsum("nfc,nf->c", centred**2, self._unseen) / self._unseen.sum()
        spread = (squares * squares.mean()) ** 0.25  # halfway to each class's own, or a rare one would stay faint
        return mean, 1 / np.where(spread > 1e-7, spread, np.float32("inf"))

    def standardise(self, scores: np.ndarray) -> np.ndarray:
        """Mean 0 and variance about 1, in place."""
        mean, scale = self.moments(scores[self.sample])
        scores -= mean
        scores *= scale
        return scores

    def votes(self, scores: np.ndarray) -> np.ndarray:
        """The labels that each fit sees, and its guesses for the other articles, less their mean."""
        votes = self.task.votes(scores).astype(np.float32, copy=False)
        votes[self.known] = np.where(self.seen, self.values, votes[self.known])
        votes -= votes.mean(0, dtype=np.float64)
        return votes

    def unseen(self, scores: np.ndarray) -> np.ndarray:
        """(articles, classes): each article as scored by the fullest fit that lacks its label."""
        return scores[np.arange(len(scores)), self.fit_of]


def sparse_ridge(features: Any, folds: Folds) -> np.ndarray:
    """(articles, classes): ridge regression on the labelled articles, solved in the dual.

    A wide matrix is costly to read, so unlabelled articles are scored by fit 0 only.
    """
    labelled, seen = features[folds.known[:MAX_RIDGE_LABELS]], folds.seen[:MAX_RIDGE_LABELS]
    columns = np.bincount(labelled.indices, minlength=labelled.shape[1]) > 0
    narrowed = column_filter(columns)
    labelled = narrowed(labelled)
    transposed = labelled.T.tocsr()
    products = (labelled @ transposed).toarray() if len(seen) <= MAX_KERNEL_LABELS else None

    def centred(values: np.ndarray) -> np.ndarray:
        return (values - (values * seen).sum(0) / seen.sum(0, dtype=np.float32).clip(min=1)) * seen

    def apply(x: np.ndarray) -> np.ndarray:
        image = times(labelled, times(transposed, centred(x))) if products is None else times(products, centred(x))
        return x + centred(image)

    weights = times(transposed, _solve(apply, centred(folds.targets[:MAX_RIDGE_LABELS])))
    mean, scale = folds.moments(times(narrowed(features[folds.sample]), weights))
    full = np.zeros((features.shape[1], weights.shape[2]), np.float32)
    full[columns] = weights[:, 0]
    if hasattr(features, "block"):
        blocks = in_blocks(lambda rows: times(features[rows], full), features.shape[0], features.block, "Judging texts")
        scores = np.vstack(list(blocks))
    else:
        scores = times(features, full)
    for start in range(0, len(folds.known), SAMPLE):
        rows = folds.known[start : start + SAMPLE]
        scores[rows] = times(narrowed(features[rows]), weights)[np.arange(len(rows)), folds.fit_of[rows]]
    return (scores - mean[folds.fit_of]) * scale


def ridge(vectors: np.ndarray, folds: Folds) -> np.ndarray:
    """Ridge regression on the labelled articles' vectors."""
    weights = []
    for fit in range(folds.seen.shape[1]):
        seen = folds.seen[:, fit, 0]
        inputs, targets = vectors[folds.known[seen]], folds.targets[seen, fit]
        inputs -= inputs.mean(0)
        if len(inputs) < inputs.shape[1]:
            weights.append(inputs.T @ np.linalg.solve(inputs @ inputs.T + np.eye(len(inputs)), targets))
        else:
            weights.append(np.linalg.solve(inputs.T @ inputs + np.eye(inputs.shape[1]), inputs.T @ targets))
    return folds.standardise(times(vectors, np.stack(weights, axis=1)))


def propagate(graph: csr_matrix, folds: Folds) -> np.ndarray:
    """Spread the labels along the graph (Zhou et al. 2004), then let each article's neighbours vote on it."""
    links = _links(graph)
    targets = np.zeros((graph.shape[0], *folds.targets.shape[1:]), np.float32)
    targets[folds.known] = folds.targets
    spread = folds.standardise(_solve(lambda x: x - REACH * times(links, x), targets))
    scores = spread = folds.standardise(np.arcsinh(spread))  # copies of a labelled article would dwarf the rest
    for _ in range(ROUNDS):
        scores = folds.standardise(spread + folds.standardise(times(links, folds.votes(scores))))
    return scores


def retrain(start: np.ndarray, vectors: np.ndarray, graph: csr_matrix | None, folds: Folds) -> np.ndarray:
    """Improve the `start` scores by a ridge regression on every article's guess, and by its neighbours' votes.

    Thousands of fair guesses teach more than a few labels. No article's own guess counts for it, so none is
    merely confirmed.
    """
    penalty = max(1, len(vectors) / ARTICLES_PER_PENALTY)
    inverse = np.linalg.inv(vectors.T @ vectors + penalty * np.eye(vectors.shape[1])).astype(np.float32)
    leverages = in_blocks(lambda rows: (vectors[rows] @ inverse * vectors[rows]).sum(1), len(vectors), 2**12)
    own, links = np.concatenate(list(leverages))[:, None, None], None if graph is None else _links(graph)
    scores = start = folds.standardise(start)
    for _ in progress("Retraining", range(RETRAINING_ROUNDS)):
        votes = folds.votes(scores)
        fitted = times(vectors, times(inverse, times(vectors.T, votes)))
        scores = start + 1.5 * folds.standardise((fitted - own * votes) / (1 - own))
        if links is not None:
            scores += folds.standardise(times(links, votes))
        folds.standardise(scores)
    return scores


def _links(graph: csr_matrix) -> csr_matrix:
    """Each link divided by the roots of both its ends' degrees."""
    degrees = np.asarray(graph.sum(1)).ravel()
    scale = (1 / np.sqrt(degrees + (0.1 * degrees.mean() or 1))).astype(np.float32)  # a lone weak link stays weak
    weights = graph.data * scale[graph.indices]
    weights *= np.repeat(scale, np.diff(graph.indptr))
    return csr_matrix((weights, graph.indices, graph.indptr), graph.shape)


def _solve(apply: Callable[[np.ndarray], np.ndarray], targets: np.ndarray) -> np.ndarray:
    """Conjugate gradients for all fits and classes in step, which SciPy's would take one at a time."""

    def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("nfc,nfc->fc", first, second)

    solution, residual, direction = np.zeros_like(targets), targets.copy(), targets
    error = start = dot(residual, residual)
    for _ in progress("Spreading labels", range(MAX_ITERATIONS)):
        if (error <= 1e-4 * start).all():
            break
        image = apply(direction)
        step = error / (dot(direction, image) + 1e-30)
        solution += step * direction
        residual -= step * image
        error, previous = dot(residual, residual), error
        direction = residual + error / (previous + 1e-30) * direction
    return solution
