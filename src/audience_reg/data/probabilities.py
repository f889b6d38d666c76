"""Arithmetic on (n, C) probabilities, for one label an article or several."""

import numpy as np
from scipy.optimize import minimize

from audience_reg.data.labels import MULTI_LABEL, Task, activate, to_logits

RARE = 1 / 3  # of an even share: under a sixth of the articles, with two classes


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
    logits: np.ndarray, shares: np.ndarray, task: str, weights: np.ndarray | None = None, penalty: float = 0.0
) -> np.ndarray:
    """(C,): what to add to the logits so that each label's mean prediction is its entry in `shares`.

    It is the bias of least loss on labels with those shares, where a row counts as one label or as its weight. With a
    `penalty`, the precision of a normal prior on the shift, the shares are evidence and few rows cannot move it far.
    """
    weights = np.ones(len(logits)) if weights is None else weights
    total = weights.sum()
    logits = np.asfortranarray(logits)  # NumPy is slow along a short last axis
    loss_of = Task(task, len(shares)).loss

    def cost(shift: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = loss_of(logits + shift, shares, weights[:, None])
        return (loss + penalty * shift @ shift / 2) / total, (gradient.sum(0) + penalty * shift) / total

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
