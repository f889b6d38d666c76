"""Arithmetic on (n, C) probabilities, for one label an article or several."""

import numpy as np
from scipy import special
from scipy.optimize import minimize

from audience_reg.data.labels import MULTI_LABEL, activate

LARGEST_LOGIT = 30.0  # a probability that was rounded to 0 or 1 stands for this much
RARE = 1 / 3  # of an even share: under a sixth of the articles, with two classes


def to_logits(probabilities: np.ndarray, task: str) -> np.ndarray:
    """Finite logits that give these probabilities."""
    least = special.expit(-LARGEST_LOGIT)
    inside = probabilities.astype(np.float64).clip(least, 1 - least)
    return special.logit(inside) if task == MULTI_LABEL else np.log(inside)


def shifted(probabilities: np.ndarray, shift: np.ndarray, task: str) -> np.ndarray:
    """What the probabilities would be with `shift` (C,) added to their logits."""
    if not shift.any():
        return probabilities
    return activate(to_logits(probabilities, task) + shift, task)


def truth_table(labels: np.ndarray, classes: int) -> np.ndarray:
    """(n, C) bool: the labels that apply."""
    return labels > 0.5 if labels.ndim == 2 else labels[:, None] == np.arange(classes)


def decisions(probabilities: np.ndarray, task: str) -> np.ndarray:
    """Bool, shaped like `probabilities`: the likeliest class, or every label that is likelier than not."""
    if task == MULTI_LABEL:
        return probabilities > 0.5
    return probabilities.argmax(axis=-1)[..., None] == np.arange(probabilities.shape[-1])


def matching_shift(
    logits: np.ndarray, shares: np.ndarray, task: str, weights: np.ndarray | None = None, imagined: float = 0.0
) -> np.ndarray:
    """(C,): what to add to the logits so that each label's mean probability is its entry in `shares`.

    So many `imagined` articles, which fit the shares as they are, keep a handful of real ones from being forced to.
    """
    weights = np.ones(len(logits)) if weights is None else weights
    weights = np.append(weights, imagined) / (weights.sum() + imagined)
    logits = np.vstack([logits, to_logits(shares, task)]).T.copy()  # NumPy is slow along a short last axis

    def cost(shift: np.ndarray) -> tuple[float, np.ndarray]:
        """A convex function, whose slope is what the mean probabilities exceed the shares by."""
        moved = logits + shift[:, None]
        log_totals = np.logaddexp(0, moved) if task == MULTI_LABEL else np.logaddexp.reduce(moved, keepdims=True)
        return (log_totals @ weights).sum() - shift @ shares, np.exp(moved - log_totals) @ weights - shares

    return minimize(cost, np.zeros(len(shares)), jac=True, method="L-BFGS-B", tol=1e-12, options={"gtol": 1e-6}).x


def effective_count(weights: np.ndarray) -> float:
    """How many equal parts these unequal ones are worth (Kish 1965)."""
    squares = (weights.astype(np.float64) ** 2).sum()
    return float(weights.sum() ** 2 / squares) if squares else 0.0


def label_shares(labels: np.ndarray, classes: int, weights: np.ndarray | None = None) -> np.ndarray:
    """(C,): the share of these labelled articles that has each label."""
    return np.average(truth_table(labels, classes), axis=0, weights=weights)


def are_rare(shares: np.ndarray, task: str) -> np.ndarray:
    """(C,) bool: the labels that occur, but far less often than they would if all were equally common."""
    even_share = 0.5 if task == MULTI_LABEL else 1 / max(int(np.count_nonzero(shares)), 1)
    return (shares > 0) & (shares < RARE * even_share)
