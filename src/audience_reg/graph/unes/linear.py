"""The linear pieces of the UNES classifier.

Each kind of input (a *view*) gives *evidence*: a score per class, which is 0 where the view says nothing. *Targets*
are (articles, classes), and labels are class numbers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import issparse
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, Ridge

Dense = tuple[np.ndarray, np.ndarray]  # weight (features, classes) and bias (classes,)


def log_prior(labels: np.ndarray, classes: int) -> np.ndarray:
    return np.log(np.bincount(labels, minlength=classes) / len(labels))


def fit_ridge(x: Any, targets: np.ndarray) -> Dense:
    """Least squares, for rows of about length 1. It takes soft targets, and a tenth of logistic regression's time."""
    # Targets sum to 1, so the last class follows from the others. The factor puts evidence near the scale of log-odds.
    scaled = 2 * targets.shape[1] * (targets - targets.mean(axis=0))[:, :-1]
    model = Ridge(1.0 if issparse(x) else 3.0, tol=0.01).fit(x, scaled)
    weight = model.coef_.reshape(-1, x.shape[1]).T
    bias = np.atleast_1d(model.intercept_)
    return np.column_stack([weight, -weight.sum(axis=1)]), np.append(bias, -bias.sum())


def fit_logistic(x: Any, labels: np.ndarray, classes: int, c: float) -> Dense:
    """Its evidence is log-odds, less those of the class frequencies. There is none for a class that `labels` lacks."""
    weight = np.zeros((x.shape[1], classes))
    bias = np.zeros(classes)
    seen, counts = np.unique(labels, return_counts=True)
    if len(seen) > 1:
        model = LogisticRegression(C=c, max_iter=1000).fit(x, labels)
        both = np.array([-0.5, 0.5]) if len(seen) == 2 else 1  # two classes come as one column
        weight[:, seen] = model.coef_.T * both
        bias[seen] = model.intercept_ * both - np.log(counts)
        bias[seen] -= bias[seen].mean()
    return weight, bias


def fit_history(audiences: Any, targets: np.ndarray) -> np.ndarray:
    """(users, classes): how much more than usual each user shared each class, shrunk as if by two usual shares."""
    taught = np.asarray(targets.any(axis=1), np.float64)
    surprise = targets - taught[:, None] * (targets.sum(axis=0) / taught.sum())
    return (audiences.T @ surprise) / (audiences.T @ taught[:, None] + 2)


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


def choose_logistic(x: Any, labels: np.ndarray, classes: int, folds: np.ndarray, choices: tuple[float, ...]) -> Dense:
    """The layer whose penalty has the least log loss out of fold."""

    def loss(c: float) -> float:
        def judge(train: np.ndarray, held: np.ndarray) -> np.ndarray:
            weight, bias = fit_logistic(x[train], labels[train], classes, c)
            return x[held] @ weight + bias

        return _log_loss(out_of_fold(judge, folds, classes) + log_prior(labels, classes), labels)

    return fit_logistic(x, labels, classes, min(choices, key=loss) if len(choices) > 1 else choices[0])


def _log_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    return -log_softmax(logits, axis=1)[np.arange(len(labels)), labels].sum()
