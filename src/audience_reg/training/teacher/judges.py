"""The teacher's two kinds of judge, each fitted on every fold of the labels at once.

Arrays here are (articles, fits, classes). Fit 0 sees every label; each other fit goes without one fold.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from audience_reg.training.teacher.tasks import SingleLabel, Task
from audience_reg.training.teacher.work import in_blocks, times

REACH = 0.9  # the share of a label's weight that is passed on at each link
ROUNDS = 2
MAX_ITERATIONS = 30
MAX_RIDGE_LABELS = 10_000
MAX_KERNEL_LABELS = 300  # up to here the labelled articles' products are worth working out once
SAMPLE = 2000  # articles from which the mean and the spread of a judge's scores are taken


class Folds:
    """Deals the labelled articles into stratified folds, so that each is also judged by a fit that never saw it.

    Articles with the same number in `copies` go into one fold. `held_out` are those that can show how good a judge
    is: a class's only label is not, since the fit that goes without it cannot predict its class.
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
        teachable = means[self.fit_of[known], task.strata[known]] > 0 if isinstance(task, SingleLabel) else slice(None)
        self.held_out = known[teachable]
        self.sample = np.sort(rng.permutation(len(copies))[:SAMPLE])
        fit = self.fit_of[self.sample, None]
        self._unseen = ((fit == 0) | (fit == np.arange(folds + 1))).astype(np.float32)

    def moments(self, sampled: np.ndarray) -> tuple[np.ndarray, np.float32]:
        """The mean for each fit and class, and 1 / spread, of the `sample`'s scores where a fit saw no label."""
        counts = self._unseen.sum(0)[:, None] + 5  # a few articles say little about the mean
        mean = np.einsum("nfc,nf->fc", sampled, self._unseen) / counts
        centred = sampled - mean
        squares = np.einsum("nfc,nfc->nf", centred, centred) * self._unseen
        spread = np.sqrt(squares.sum() / (self._unseen.sum() * sampled.shape[2] or 1))
        return mean, np.float32(1 / spread if spread > 1e-7 else 0)

    def standardise(self, scores: np.ndarray) -> np.ndarray:
        """Mean 0 and variance 1, in place."""
        mean, scale = self.moments(scores[self.sample])
        scores -= mean
        scores *= scale
        return scores


def ridge(features: Any, folds: Folds) -> np.ndarray:
    """(articles, classes): ridge regression on the labelled articles, solved in the dual."""
    labelled, seen = features[folds.known[:MAX_RIDGE_LABELS]], folds.seen[:MAX_RIDGE_LABELS]
    transposed = labelled.T.tocsr() if sparse.issparse(labelled) else labelled.T
    columns = np.flatnonzero(np.diff(transposed.indptr)) if sparse.issparse(labelled) else slice(None)
    labelled, transposed = labelled[:, columns], transposed[columns]
    products = labelled @ transposed if len(seen) <= MAX_KERNEL_LABELS else None

    def centred(values: np.ndarray) -> np.ndarray:
        return (values - (values * seen).sum(0) / seen.sum(0, dtype=np.float32).clip(min=1)) * seen

    def apply(x: np.ndarray) -> np.ndarray:
        image = times(labelled, times(transposed, centred(x))) if products is None else times(products, centred(x))
        return x + centred(image)

    weights = times(transposed, _solve(apply, centred(folds.targets[:MAX_RIDGE_LABELS])))
    mean, scale = folds.moments(times(features[folds.sample][:, columns], weights))
    full = np.zeros((features.shape[1], weights.shape[2]), np.float32)
    full[columns] = weights[:, 0]
    if hasattr(features, "block"):
        blocks = in_blocks(lambda rows: times(features[rows], full), features.shape[0], features.block, "Judging texts")
        scores = np.vstack(list(blocks))
    else:
        scores = times(features, full)
    for fit in range(1, weights.shape[1]):
        for rows in np.array_split(np.flatnonzero(folds.fit_of == fit), 1 + len(folds.known) // MAX_RIDGE_LABELS):
            full[columns] = weights[:, fit]
            scores[rows] = times(features[rows], full)
    return (scores - mean[folds.fit_of]) * scale


def propagate(graph: csr_matrix, folds: Folds) -> np.ndarray:
    """(articles, classes): spread the labels along the graph (Zhou et al. 2004), then let neighbours vote."""
    degrees = np.asarray(graph.sum(1)).ravel()
    scale = (1 / np.sqrt(degrees + (0.1 * degrees.mean() or 1))).astype(np.float32)  # a lone weak link stays weak
    weights = graph.data * scale[graph.indices]
    weights *= np.repeat(scale, np.diff(graph.indptr))
    links = csr_matrix((weights, graph.indices, graph.indptr), graph.shape)
    targets = np.zeros((len(degrees), *folds.targets.shape[1:]), np.float32)
    targets[folds.known] = folds.targets
    spread = folds.standardise(_solve(lambda x: x - REACH * times(links, x), targets))
    scores = spread = folds.standardise(np.arcsinh(spread))  # copies of a labelled article would dwarf the rest
    for _ in range(ROUNDS):
        votes = folds.task.votes(scores).astype(np.float32, copy=False)
        votes[folds.known] = np.where(folds.seen, folds.values, votes[folds.known])
        scores = folds.standardise(spread + folds.standardise(times(links, votes - votes.mean(0))))
    return scores[np.arange(len(scores)), folds.fit_of]


def _solve(apply: Callable[[np.ndarray], np.ndarray], targets: np.ndarray) -> np.ndarray:
    """Conjugate gradients for all fits and classes in step, which SciPy's would take one at a time."""

    def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("nfc,nfc->fc", first, second)

    solution, residual, direction = np.zeros_like(targets), targets.copy(), targets
    error = start = dot(residual, residual)
    for _ in range(MAX_ITERATIONS):
        if (error <= 1e-4 * start).all():
            break
        image = apply(direction)
        step = error / (dot(direction, image) + 1e-30)
        solution += step * direction
        residual -= step * image
        error, previous = dot(residual, residual), error
        direction = residual + error / (previous + 1e-30) * direction
    return solution
