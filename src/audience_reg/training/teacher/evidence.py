"""Decide whether a view of the audience says anything, and how far to trust each base learner."""

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse import csr_matrix
from scipy.special import softmax

from audience_reg.training.teacher import tuning
from audience_reg.training.teacher.likelihoods import Likelihood
from audience_reg.training.teacher.sparse import matmul
from audience_reg.training.teacher.views import View

MAX_TESTED_LABELS = 500
MAX_WEIGHING_LABELS = 5000
LOG_SCALE_BOUNDS = (-5, 3)


def is_informative(
    view: View, beliefs: np.ndarray, known: np.ndarray, rng: np.random.Generator, *, confirm: bool = False
) -> bool:
    """Whether `view` links like with like more than it does under any of many shuffles of the articles.

    `beliefs` (n, C) are the labels, and the text's guesses where none is `known`. They cover every article, so the
    first test is strong when labels are few. The second uses labels alone, for corpora whose text gives no hint.
    Guesses follow topics, so links by topic alone pass the first; with `confirm`, the labels must lean that way too.
    """
    graph = view.graph + view.svd_view.graph if view.svd_view else view.graph
    suggested = _beats_shuffles(graph, beliefs, rng)
    if suggested and not confirm:
        return True

    rows = rng.permutation(np.flatnonzero(known))[:MAX_TESTED_LABELS]
    direct = graph[rows][:, rows]
    indirect = sparse.triu(graph[rows] @ graph[rows].T, 1, format="csr")  # few labelled pairs have a direct link
    links = direct / (direct.sum() or 1) + indirect / (indirect.sum() or 1)
    if view.svd_view:  # this compares every labelled pair, however far apart
        vectors = view.svd_view.features[rows]
        similarities = np.triu(vectors @ vectors.T, 1)
        links = links + csr_matrix(tuning.SVD_LINK_GAIN * similarities / (np.abs(similarities).sum() or 1))
    losses = tuning.CONFIRMING_LOSSES if suggested else 0
    return _beats_shuffles(links.astype(np.float32), beliefs[rows], rng, losses)


def _beats_shuffles(graph: csr_matrix, beliefs: np.ndarray, rng: np.random.Generator, losses: int = 0) -> bool:
    """Whether linked articles agree more than under all but `losses` of the shuffles."""
    centred = (beliefs - beliefs.mean(0)).astype(np.float32)
    shuffles_at_once = max(1, min(tuning.CLEAR_AFTER, 2**24 // centred.size))

    def agreement(values: np.ndarray) -> np.ndarray:
        """(n, shuffles, C) -> (shuffles,)."""
        return (values * matmul(graph, values)).sum(0, dtype=np.float64).sum(1)

    observed = agreement(centred[:, None])[0] - 1e-6 * centred.var(0).sum() - 1e-12  # a tie is no evidence
    shuffled = np.zeros(0)
    while len(shuffled) < tuning.PERMUTATIONS:
        orders = np.stack([rng.permutation(len(centred)) for _ in range(shuffles_at_once)], axis=1)
        shuffled = np.concatenate([shuffled, agreement(centred[orders])])
        if (shuffled >= observed).sum() > losses:
            return False
        # With few articles, a shuffle's agreement can take a few values only, and its spread says little.
        spread_is_known = len(shuffled) >= tuning.CLEAR_AFTER and len(centred) > MAX_TESTED_LABELS
        if spread_is_known and observed > shuffled.mean() + tuning.CLEAR_DEVIATIONS * shuffled.std():
            break
    return True


def logits_across_folds(
    scores: np.ndarray,
    values: np.ndarray,
    folds: np.ndarray,
    counted: np.ndarray,
    likelihood: Likelihood,
    priors: np.ndarray,
) -> np.ndarray:
    """Logits for labelled articles, each from weights that were fitted on the `counted` ones of the other folds.

    Weights fitted on all would lean towards whichever learner happens to agree with a wrong label.
    """
    logits = np.zeros(values.shape)
    for fold in np.unique(folds):
        others = counted & (folds != fold)
        weights = fit_weights(scores[others], values[others], likelihood, priors)
        logits[folds == fold] = scores[folds == fold] @ weights
    return logits + likelihood.offset


def fit_weights(scores: np.ndarray, values: np.ndarray, likelihood: Likelihood, priors: np.ndarray) -> np.ndarray:
    """A weight of 0 or more for each learner, such that `scores @ weights + likelihood.offset` are calibrated logits.

    `scores` (n, C, learners) are cross-fitted. Each row of `priors` is a hypothesis on the weights before any label is
    seen. The labels' `values` refine each one, and the results are averaged by how well they explain the labels.
    """
    scores = scores[:MAX_WEIGHING_LABELS].astype(np.float64)
    values = values[:MAX_WEIGHING_LABELS]

    def cost(point: np.ndarray, prior: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log posterior and its gradient, at the log of a common scale and then the weights."""
        scale = np.exp(point[0])
        weights = point[1:]
        loss, gradient = likelihood.loss(scale * (scores @ weights) + likelihood.offset, values)
        slope = scale * np.tensordot(gradient, scores, 2)
        scale_excess = point[0] - likelihood.log_scale
        pull = (weights - prior) / tuning.WEIGHT_SPREAD**2
        penalty = (scale_excess**2 + pull @ (weights - prior)) / 2
        return loss + penalty, np.r_[slope @ weights + scale_excess, slope + pull]

    bounds = [LOG_SCALE_BOUNDS] + [(0, None)] * priors.shape[1]
    fits = [minimize(cost, np.r_[likelihood.log_scale, prior], (prior,), jac=True, bounds=bounds) for prior in priors]
    posterior = softmax([-fit.fun for fit in fits])
    return posterior @ np.array([np.exp(fit.x[0]) * fit.x[1:] for fit in fits])
