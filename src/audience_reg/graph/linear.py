"""The linear pieces of the UNES classifier.

Each kind of input (a *view*) gives *evidence*: log-odds per class, less those of the class frequencies. Evidence for
the training articles is made out of fold, so that weighing and calibrating see what prediction will see.
Labels here are class numbers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

FOLDS = 10
Dense = tuple[np.ndarray, np.ndarray]  # weight (features, classes) and bias (classes,)


def deal_folds(labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A fold for each article. Groups stay whole, and each class is spread evenly."""
    kind = np.full(groups.max() + 1, -1)
    np.maximum.at(kind, groups, labels)
    order = rng.permutation(len(kind))
    fold = np.empty_like(kind)
    fold[order[np.argsort(kind[order], kind="stable")]] = np.arange(len(kind)) % FOLDS
    return fold[groups]


def log_prior(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.log(np.bincount(labels, minlength=classes) / len(labels))


def fit_dense(x: Any, labels: np.ndarray, classes: int, c: float) -> Dense:
    """Logistic regression. It has no evidence for or against a class that `labels` lacks."""
    weight, bias = np.zeros((x.shape[1], classes)), np.zeros(classes)
    seen, counts = np.unique(labels, return_counts=True)
    if len(seen) > 1:
        model = LogisticRegression(C=c, max_iter=1000).fit(x, labels)
        both = np.array([-0.5, 0.5]) if len(seen) == 2 else 1  # two classes come as one column
        weight[:, seen] = model.coef_.T * both
        bias[seen] = model.intercept_ * both - np.log(counts)
        bias[seen] -= bias[seen].mean()
    return weight, bias


def fit_history(audiences: Any, labels: np.ndarray, classes: int) -> np.ndarray:
    """(users, classes): how much more than usual each user shared each class, shrunk as if by two usual shares."""
    surprise = np.eye(classes)[labels]
    surprise -= surprise.sum(axis=0) / max(len(labels), 1)
    return (audiences.T @ surprise) / (audiences.sum(axis=0)[:, None] + 2)


def history_evidence(audiences: Any, history: np.ndarray) -> np.ndarray:
    """The audience's total, over the root of the number of users who have a history: they are far from independent."""
    voters = audiences @ history.any(axis=1).astype(np.float64)
    return 2 * (audiences @ history) / np.sqrt(np.maximum(voters, 1))[:, None]


def out_of_fold(judge: Callable[[np.ndarray, np.ndarray], np.ndarray], folds: np.ndarray, width: int) -> np.ndarray:
    """Collect `judge(other rows, the fold's rows)` over the folds."""
    result = np.zeros((len(folds), width))
    for fold in np.unique(folds):
        held = np.flatnonzero(folds == fold)
        result[held] = judge(np.flatnonzero(folds != fold), held)
    return result


def choose_dense(
    x: Any, labels: np.ndarray, classes: int, folds: np.ndarray, choices: tuple[float, ...]
) -> tuple[Dense, np.ndarray]:
    """The layer whose penalty has the least log loss out of fold, and its evidence there."""

    def evidence(c: float) -> np.ndarray:
        def judge(train: np.ndarray, held: np.ndarray) -> np.ndarray:
            weight, bias = fit_dense(x[train], labels[train], classes, c)
            return x[held] @ weight + bias

        return out_of_fold(judge, folds, classes)

    tried = {c: evidence(c) for c in choices}
    best = min(tried, key=lambda c: _log_loss(tried[c] + log_prior(labels, classes), labels))
    return fit_dense(x, labels, classes, best), tried[best]


def weigh(evidence: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A weight per view and a bias per class that calibrate the sum of `evidence` (views, articles, classes).

    Weights stay positive and are drawn to equal shares, so that a handful of labels cannot turn a view upside down.
    """
    views, _, classes = evidence.shape
    start = np.concatenate([np.full(views, 1 / views), log_prior(labels, classes)])

    def loss(values: np.ndarray) -> float:
        logits = np.tensordot(values[:views], evidence, 1) + values[views:]
        return _log_loss(logits, labels) + np.square(values - start).sum()

    best = minimize(loss, start, method="L-BFGS-B", bounds=[(0.01, None)] * views + [(None, None)] * classes).x
    return best[:views], best[views:]


def _log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), labels].sum()
