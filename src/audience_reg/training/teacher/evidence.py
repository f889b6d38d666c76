"""Decide whether a view of the audience says anything, how far to trust each judge, and how common each class is."""

from itertools import accumulate

import numpy as np
from scipy import sparse
from scipy.optimize import minimize, nnls
from scipy.sparse import csr_matrix
from scipy.special import log_softmax, softmax

PERMUTATIONS = 300
CONFIRMING_LOSSES = 60  # shuffles that may do as well, where the labels only have to confirm the text's guesses
MAX_TESTED_LABELS = 500
WEIGHT_SPREAD = 0.15  # prior standard deviation of a judge's weight: 30 labels barely move it, 500 decide it
LOG_SCALE = 0.3  # prior mean of the log of the factor between standardised scores and logits
SHIFT_ERRORS = 3.0  # standard errors by which the unlabelled articles must differ from the labelled ones
SHARE_SPREAD = 0.3  # prior standard deviation of a class's share, once they do


def is_informative(
    graph: csr_matrix, beliefs: np.ndarray, labels: np.ndarray, rng: np.random.Generator, *, confirm: bool = False
) -> bool:
    """Whether `graph` links like with like more than it does under any of many shuffles of the articles.

    `beliefs` (n, C) are the labels, and the text's guesses where there is none. They cover every article, so the
    first test is strong when labels are few. The second uses labels alone, for corpora whose text gives no hint.
    Guesses follow topics, so links by topic alone pass the first; with `confirm`, the labels must lean that way too.
    """
    suggested = _beats_shuffles(graph, beliefs, rng)
    if suggested and not confirm:
        return True
    known = rng.permutation(np.flatnonzero(labels >= 0))[:MAX_TESTED_LABELS]
    direct, indirect = graph[known][:, known], graph[known] @ graph[known].T  # few labelled pairs have a direct link
    indirect = sparse.triu(indirect, 1, format="csr")
    links = direct / (direct.sum() or 1) + indirect / (indirect.sum() or 1)
    return _beats_shuffles(links, beliefs[known], rng, losses=CONFIRMING_LOSSES if suggested else 0)


def _beats_shuffles(graph: csr_matrix, beliefs: np.ndarray, rng: np.random.Generator, losses: int = 0) -> bool:
    def agreement(values: np.ndarray) -> float:
        return float((values * pairs.dot(values)).sum())

    pairs, centred = sparse.triu(graph + graph.T, format="csr"), beliefs - beliefs.mean(0)
    observed = agreement(centred) - 1e-9  # a tie is no evidence
    lost = accumulate(int(agreement(rng.permutation(centred)) >= observed) for _ in range(PERMUTATIONS))
    return all(count <= losses for count in lost)


def weigh(scores: np.ndarray, labels: np.ndarray, prior: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """A weight of 0 or more for each judge, such that `softmax(scores @ weights + log(prior))` is calibrated.

    `scores` (n, C, judges) are cross-fitted. Each row of `guesses` is a hypothesis on the weights before any label is
    seen. The labels refine each one, and the results are averaged by how well they explain the labels.
    """
    one_hot = np.eye(len(prior))[labels]

    def cost(point: np.ndarray, guess: np.ndarray) -> tuple[float, np.ndarray]:
        scale, weights, excess = np.exp(point[0]), point[1:], point[0] - LOG_SCALE
        logs = log_softmax(scale * (scores @ weights) + np.log(prior), axis=1)
        slope = scale * np.einsum("nc,ncj->j", np.exp(logs) - one_hot, scores)
        pull = (weights - guess) / WEIGHT_SPREAD**2
        value = -(logs * one_hot).sum() + (excess**2 + pull @ (weights - guess)) / 2
        return value, np.r_[slope @ weights + excess, slope + pull]

    bounds = [(-5, 3)] + [(0, None)] * guesses.shape[1]
    fits = [minimize(cost, np.r_[LOG_SCALE, guess], (guess,), jac=True, bounds=bounds) for guess in guesses]
    return softmax([-fit.fun for fit in fits]) @ np.array([np.exp(fit.x[0]) * fit.x[1:] for fit in fits])


def class_shares(probabilities: np.ndarray, labels: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """How common each class is among the unlabelled articles: as among the labels, unless that is clearly false.

    People often label equally many of each class, however rare one is. The unlabelled articles' mean prediction is
    then another mixture of the classes' mean cross-fitted predictions, and the mixture can be solved for.
    """
    known = labels >= 0
    if known.all() or np.bincount(labels[known]).min() < 3:
        return prior
    means = np.array([probabilities[labels == label].mean(0) for label in range(len(prior))])
    # One imagined error keeps a few labels that were all judged rightly from passing for certainty.
    variance = (((probabilities[known] - means[labels[known]]) ** 2).sum(0) + 0.5) / (known.sum() - len(prior))
    error = np.sqrt(variance * (1 / known.sum() + 1 / (~known).sum()))
    observed = probabilities[~known].mean(0)
    if (np.abs(observed - prior @ means) < SHIFT_ERRORS * error).all():
        return prior
    pull = np.eye(len(prior)) / SHARE_SPREAD
    shares, _ = nnls(np.vstack([(means / error).T, pull]), np.r_[observed / error, pull @ prior])
    shares = np.maximum(shares, 0.1 * prior)
    return shares / shares.sum()
