"""The teacher's base learners, each fitted on every fold of the labels at once.

Arrays here are (articles, fits, classes). Fit 0 sees every label; each other fit goes without one fold.
The numbers were chosen on development folds of the public corpora.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_matrix
from sklearn.linear_model import ridge_regression
from sklearn.preprocessing import KernelCenterer

from audience_reg.data.labels import deal_folds
from audience_reg.linalg import compact, matmul
from audience_reg.parallel import blocks, in_blocks, progress
from audience_reg.training.teacher.likelihoods import Likelihood, SingleLabel
from audience_reg.training.teacher.terms import Terms, by_blocks

REACH = 0.9  # the share of a label's weight that label propagation passes on at each link
VOTING_ROUNDS = 2  # in which neighbours then vote on each article
RETRAINING_ROUNDS = 4
RETRAINING_GAIN = 1.5  # the weight of the retrained ridge, beside 1 for the scores that it started from
ARTICLES_PER_PENALTY = 200  # when retraining, the ridge penalty grows by 1 for so many
LONE_LINK_DAMPING = 0.1  # this share of the mean degree is added to every degree, so a lone weak link stays weak
MAX_ITERATIONS = 30
MAX_RIDGE_LABELS = 10_000
MAX_KERNEL_LABELS = 300  # up to here the labelled articles' products are worth working out once,
KERNEL_LABELS_PER_CLASS = 20  # or up to so many for each class
MAX_WEIGHTS = 2**25  # of a ridge regression on a wide matrix, that are held at once
SAMPLE = 800  # articles from which the mean and the spread of a learner's scores are taken,
SAMPLE_PER_CLASS = 10  # or so many for each class
MANY_CLASSES = 200  # beyond these there are fewer folds and rounds, since each costs a pass over every class

Smoother = Callable[[np.ndarray], np.ndarray]


class Folds:
    """Deals the labelled articles into stratified folds, so that each is also judged by a fit that never saw it.

    Articles with the same number in `copies` go into one fold. `held_out` are those that can show how good a learner
    is: a class's only label is not, since the fit that goes without it cannot predict its class. Of k copies, which
    are right or wrong together, only √k are.
    """

    def __init__(self, likelihood: Likelihood, copies: np.ndarray, rng: np.random.Generator) -> None:
        articles = len(copies)
        known = rng.permutation(np.flatnonzero(likelihood.known))
        self.likelihood = likelihood
        self.known = known

        classes = likelihood.values.shape[1]
        self.has_many_classes = classes > MANY_CLASSES
        is_small = len(known) < 500 and likelihood.values.size < 10**4
        folds = 10 if is_small else 3 if self.has_many_classes else 5
        groups = pd.Series(known).groupby(copies[known])
        sizes = groups.transform("size").to_numpy()
        is_placeholder = sizes > len(known) / 2  # a text that most articles have
        self.fit_of = np.zeros(articles, np.int64)  # the fit that goes without each article's label
        leaders = np.where(is_placeholder, known, groups.transform("first"))
        self.fit_of[known] = 1 + deal_folds(likelihood.strata[known], leaders, rng, folds)

        # These three have a row for each of `known`.
        fits = np.arange(self.fit_of.max() + 1)
        self.seen = (self.fit_of[known, None] != fits)[:, :, None]
        self.values = likelihood.values[known, None]
        means = (self.values * self.seen).sum(0) / self.seen.sum(0)
        self.targets = ((self.values - means) * self.seen).astype(np.float32)

        is_predictable = np.ones(len(known), bool)
        if isinstance(likelihood, SingleLabel):
            is_predictable = means[self.fit_of[known], likelihood.strata[known]] > 0
        self.covers_every_class = is_predictable.all()
        self.held_out = known[is_predictable & (is_placeholder | (groups.cumcount().to_numpy() ** 2 < sizes))]

        self._sample = np.sort(rng.permutation(articles)[: max(SAMPLE, SAMPLE_PER_CLASS * classes)])
        fit_of_sample = self.fit_of[self._sample, None]
        self._unseen = ((fit_of_sample == 0) | (fit_of_sample == fits)).astype(np.float32)

    def standardise(self, scores: np.ndarray) -> np.ndarray:
        """Mean 0 and variance about 1, in place, among the articles whose labels a fit lacks."""
        sampled = scores[self._sample]
        counts = self._unseen.sum(0)[:, None] + 5  # a few articles say little about the mean
        mean = np.einsum("nfc,nf->fc", sampled, self._unseen) / counts
        scores -= mean
        scores /= _spread(np.einsum("nfc,nf->c", (sampled - mean) ** 2, self._unseen) / self._unseen.sum())
        return scores

    def votes(self, scores: np.ndarray) -> np.ndarray:
        """The labels that each fit sees, and its guesses for the other articles, less their mean."""
        votes = self.likelihood.votes(scores).astype(np.float32, copy=False)
        votes[self.known] = np.where(self.seen, self.values, votes[self.known])
        votes -= votes.mean(0, dtype=np.float64)
        return votes

    def taught(self, votes: np.ndarray, gains: dict[Smoother, float], start: np.ndarray | float) -> np.ndarray:
        """`start`, and what each smoother makes of the `votes`, by its gain."""
        total: Any = np.float32(start)
        return sum((gain * self.standardise(smooth(votes)) for smooth, gain in gains.items()), total)

    def out_of_fold(self, scores: Any) -> np.ndarray:
        """(articles, classes): each article as scored by the fullest fit that lacks its label, unless it is already."""
        return scores[np.arange(len(scores)), self.fit_of] if np.ndim(scores) == 3 else scores


def _spread(variances: np.ndarray) -> np.ndarray:
    """What to divide each class's scores by: halfway to its own deviation, or a rare class would stay faint."""
    spread = (variances * variances.mean()) ** 0.25
    return np.where(spread > 1e-7, spread, np.float32("inf"))


def sparse_ridge(features: csr_matrix | Terms, folds: Folds) -> np.ndarray:
    """(articles, classes), out of fold: ridge regression on the labelled articles, solved in the dual.

    A wide matrix is costly to read, so only fit 0 scores all of it.
    """
    rows = folds.known[:MAX_RIDGE_LABELS]
    labelled = features[rows]
    coefficients, fitted = _dual_ridge(compact(labelled)[1], folds)
    scores = np.empty(folds.likelihood.values.shape, np.float32)
    for block in progress("Fitting the ridge", blocks(scores.shape[1], 1 + MAX_WEIGHTS // (features.shape[1] + 1))):
        weights = labelled.T @ coefficients[:, 0, block]
        scores[:, block] = np.vstack(by_blocks(features, partial(matmul, values=weights), "Judging texts"))
    scores -= scores[rows].mean(0)
    scores[rows] = fitted[np.arange(len(rows)), folds.fit_of[rows]]
    return (scores - scores.mean(0)) / _spread(scores.var(0))


def _dual_ridge(labelled: csr_matrix, folds: Folds) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of the first of `folds.known`, which have these features, and each fit's scores for them."""
    transposed = labelled.T.tocsr()
    labels = labelled.shape[0]
    seen = folds.seen[:labels]

    def centred(values: np.ndarray) -> np.ndarray:
        """By the labels that each fit sees, which stands in for an intercept."""
        return values - (values * seen).sum(0) / seen.sum(0, dtype=np.float32).clip(min=1)

    def scores_of(coefficients: np.ndarray) -> np.ndarray:
        return centred(matmul(labelled, matmul(transposed, coefficients)))

    found = centred(folds.targets[:labels]) * seen
    if labels > max(MAX_KERNEL_LABELS, KERNEL_LABELS_PER_CLASS * found.shape[2]):
        found = _solve(lambda x: x + scores_of(x) * seen, found)
        return found, scores_of(found)
    gram = np.vstack(
        list(in_blocks(lambda rows: (labelled[rows] @ transposed).toarray(), labels, 512, "Comparing labels"))
    )
    for fit, rows in enumerate(seen[:, :, 0].T):
        kernel = KernelCenterer().fit_transform(gram[np.ix_(rows, rows)])
        kernel[np.diag_indices_from(kernel)] += 1
        found[rows, fit] = cho_solve(cho_factor(kernel, overwrite_a=True), found[rows, fit])
    return found, centred(matmul(gram, found))


def ridge(vectors: np.ndarray, folds: Folds) -> np.ndarray:
    """Ridge regression on the labelled articles' vectors."""
    weights = np.empty((vectors.shape[1], *folds.targets.shape[1:]))
    for fit, seen in enumerate(folds.seen[:, :, 0].T):
        inputs = vectors[folds.known[seen]]
        found = ridge_regression(inputs - inputs.mean(0), folds.targets[seen, fit], 1.0, check_input=False)
        weights[:, fit] = np.atleast_2d(found).T
    return folds.standardise(matmul(vectors, weights))


def propagate(graph: csr_matrix, folds: Folds, named: np.ndarray | float = 0.0) -> np.ndarray:
    """Spread the labels along the graph (Zhou et al. 2004), then let each article's neighbours vote on it.

    `named` is what the classes' descriptions add before the vote.
    """
    near = graph_smoother(graph)
    targets = np.zeros((graph.shape[0], *folds.targets.shape[1:]), np.float32)
    targets[folds.known] = folds.targets
    spread = folds.standardise(_solve(lambda x: x - REACH * near(x), targets))
    spread = folds.standardise(np.arcsinh(spread))  # copies of a labelled article would dwarf the rest
    return _improve(spread + named, {near: 1.0}, VOTING_ROUNDS, folds)


def retrain(start: np.ndarray, vectors: np.ndarray, graph: csr_matrix | None, folds: Folds) -> np.ndarray:
    """Improve the `start` scores by a ridge regression on every article's guess, and by its neighbours' votes.

    Thousands of fair guesses teach more than a few labels. No article's own guess counts for it, so none is
    merely confirmed.
    """
    gains = {ridge_smoother(vectors): RETRAINING_GAIN}
    if graph is not None:
        gains[graph_smoother(graph)] = 1.0
    return _improve(start, gains, RETRAINING_ROUNDS, folds)


def _improve(start: np.ndarray, gains: dict[Smoother, float], rounds: int, folds: Folds) -> np.ndarray:
    """In each round, add to the `start` what each smoother makes of the latest guesses."""
    scores = folds.standardise(start)
    for _ in progress("Retraining", range(1 if folds.has_many_classes else rounds)):
        scores = folds.standardise(folds.taught(folds.votes(scores), gains, start))
    return scores


def ridge_smoother(vectors: np.ndarray) -> Smoother:
    """Predicts each article's values by a ridge regression on those of all the others."""
    penalty = max(1, len(vectors) / ARTICLES_PER_PENALTY)
    inverse = np.linalg.inv(vectors.T @ vectors + penalty * np.eye(vectors.shape[1])).astype(np.float32)
    leverages = in_blocks(lambda rows: (vectors[rows] @ inverse * vectors[rows]).sum(1), len(vectors), 2**12)
    own = np.concatenate(list(leverages))[:, None, None]  # how far each article's guess moves its own fitted value

    def smooth(values: np.ndarray) -> np.ndarray:
        fitted = matmul(vectors, matmul(inverse, matmul(vectors.T, values)))
        fitted -= own * values
        fitted /= 1 - own
        return fitted

    return smooth


def graph_smoother(graph: csr_matrix) -> Smoother:
    """Sums the values of each article's neighbours. A link is divided by the roots of both its ends' degrees."""
    degrees = np.asarray(graph.sum(1)).ravel()
    damping = LONE_LINK_DAMPING * degrees.mean() or 1
    scale = (1 / np.sqrt(degrees + damping)).astype(np.float32)
    weights = graph.data * scale[graph.indices]
    weights *= np.repeat(scale, np.diff(graph.indptr))
    return partial(matmul, csr_matrix((weights, graph.indices, graph.indptr), graph.shape))


def _solve(apply: Callable[[np.ndarray], np.ndarray], targets: np.ndarray) -> np.ndarray:
    """Conjugate gradients for all fits and classes in step, which SciPy's would take one at a time."""

    def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("nfc,nfc->fc", first, second)

    solution = np.zeros_like(targets)
    residual = targets.copy()
    direction = targets
    error = dot(residual, residual)
    tolerance = 1e-4 * error
    for _ in progress("Spreading labels", range(MAX_ITERATIONS)):
        if (error <= tolerance).all():
            break
        image = apply(direction)
        step = error / (dot(direction, image) + 1e-30)
        solution += step * direction
        residual -= step * image
        previous = error
        error = dot(residual, residual)
        direction = residual + error / (previous + 1e-30) * direction
    return solution
