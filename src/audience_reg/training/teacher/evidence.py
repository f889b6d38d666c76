"""Decide whether a view of the audience says anything, and how far to trust each judge."""

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.sparse import csr_matrix
from scipy.special import softmax

from audience_reg.training.teacher.tasks import Task
from audience_reg.training.teacher.views import View
from audience_reg.training.teacher.work import times

PERMUTATIONS = 300
CONFIRMING_LOSSES = 60  # shuffles that may do as well, where the labels only have to confirm the text's guesses
PLAIN_AFTER, PLAIN_DEVIATIONS = 20, 25  # so far above so many shuffles, the rest cannot come near
MAX_TESTED_LABELS = 500
MAX_WEIGHING_LABELS = 5000
WEIGHT_SPREAD = 0.15  # prior standard deviation of a judge's weight: 30 labels barely move it, 500 decide it


def is_informative(
    view: View, beliefs: np.ndarray, known: np.ndarray, rng: np.random.Generator, *, confirm: bool = False
) -> bool:
    """Whether `view` links like with like more than it does under any of many shuffles of the articles.

    `beliefs` (n, C) are the labels, and the text's guesses where none is `known`. They cover every article, so the
    first test is strong when labels are few. The second uses labels alone, for corpora whose text gives no hint.
    Guesses follow topics, so links by topic alone pass the first; with `confirm`, the labels must lean that way too.
    """
    graph = view.graph + view.outline.graph if view.outline else view.graph
    suggested = _beats_shuffles(graph, beliefs, rng)
    if suggested and not confirm:
        return True
    rows = rng.permutation(np.flatnonzero(known))[:MAX_TESTED_LABELS]
    direct, indirect = graph[rows][:, rows], graph[rows] @ graph[rows].T  # few labelled pairs have a direct link
    indirect = sparse.triu(indirect, 1, format="csr")
    links = direct / (direct.sum() or 1) + indirect / (indirect.sum() or 1)
    if view.outline:  # this compares every labelled pair, however far apart
        products = np.triu(view.outline.features[rows] @ view.outline.features[rows].T, 1)
        links = links + csr_matrix(4 * products / (np.abs(products).sum() or 1))
    return _beats_shuffles(links.astype(np.float32), beliefs[rows], rng, losses=CONFIRMING_LOSSES if suggested else 0)


def _beats_shuffles(graph: csr_matrix, beliefs: np.ndarray, rng: np.random.Generator, losses: int = 0) -> bool:
    centred = (beliefs - beliefs.mean(0)).astype(np.float32)
    batch = max(1, min(PLAIN_AFTER, 2**24 // centred.size))

    def agreement(values: np.ndarray) -> np.ndarray:
        return (values * times(graph, values)).sum(0, dtype=np.float64).sum(1)

    observed = agreement(centred[:, None])[0] - 1e-6 * centred.var(0).sum() - 1e-12  # a tie is no evidence
    shuffled = np.zeros(0)
    while len(shuffled) < PERMUTATIONS:
        orders = np.stack([rng.permutation(len(centred)) for _ in range(batch)], axis=1)
        shuffled = np.r_[shuffled, agreement(centred[orders])]
        if (shuffled >= observed).sum() > losses:
            return False
        # With few articles, a shuffle's agreement can take a few values only, and its spread says little.
        enough = len(shuffled) >= PLAIN_AFTER and len(centred) > MAX_TESTED_LABELS
        if enough and observed > shuffled.mean() + PLAIN_DEVIATIONS * shuffled.std():
            break
    return True


def weigh_across_folds(
    scores: np.ndarray, values: np.ndarray, folds: np.ndarray, counted: np.ndarray, task: Task, guesses: np.ndarray
) -> np.ndarray:
    """Logits for labelled articles, each from weights that were fitted on the `counted` ones of the other folds.

    Weights fitted on all would lean towards whichever judge happens to agree with a wrong label.
    """
    logits = np.zeros(values.shape)
    for fold in np.unique(folds):
        others = counted & (folds != fold)
        logits[folds == fold] = scores[folds == fold] @ weigh(scores[others], values[others], task, guesses)
    return logits + task.offset


def weigh(scores: np.ndarray, values: np.ndarray, task: Task, guesses: np.ndarray) -> np.ndarray:
    """A weight of 0 or more for each judge, such that `task.expect(scores @ weights + task.offset)` is calibrated.

    `scores` (n, C, judges) are cross-fitted. Each row of `guesses` is a hypothesis on the weights before any label is
    seen. The labels' `values` refine each one, and the results are averaged by how well they explain the labels.
    """
    scores, values = scores[:MAX_WEIGHING_LABELS].astype(np.float64), values[:MAX_WEIGHING_LABELS]

    def cost(point: np.ndarray, guess: np.ndarray) -> tuple[float, np.ndarray]:
        scale, weights, excess = np.exp(point[0]), point[1:], point[0] - task.log_scale
        loss, gradient = task.loss(scale * (scores @ weights) + task.offset, values)
        slope = scale * np.tensordot(gradient, scores, 2)
        pull = (weights - guess) / WEIGHT_SPREAD**2
        return loss + (excess**2 + pull @ (weights - guess)) / 2, np.r_[slope @ weights + excess, slope + pull]

    bounds = [(-5, 3)] + [(0, None)] * guesses.shape[1]
    fits = [minimize(cost, np.r_[task.log_scale, guess], (guess,), jac=True, bounds=bounds) for guess in guesses]
    return softmax([-fit.fun for fit in fits]) @ np.array([np.exp(fit.x[0]) * fit.x[1:] for fit in fits])
