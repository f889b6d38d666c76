"""Make scores mean what they say, with one factor on the logits. It changes no decision, so it costs no F1."""

import numpy as np
from scipy import special

from audience_reg.data.labels import MULTI_LABEL, activate, task_of

FEWEST_LABELS = 10
MOST_LABELS = 5000  # more would not move one number
LOG_FACTORS = np.linspace(-4, 4, 161)
PRIOR_SD = 1.0  # of the factor's logarithm
SLIPS = 0.01  # the share of labels taken to be arbitrary, so that a few wrong ones cannot decide


def rescale(probabilities: np.ndarray, factor: float, task: str) -> np.ndarray:
    """What a model that gives these probabilities would give with its logits multiplied by `factor`."""
    probabilities = probabilities.astype(np.float64)
    with np.errstate(divide="ignore"):
        logits = special.logit(probabilities) if task == MULTI_LABEL else np.log(probabilities)
    return activate(factor * logits, task)


def fit_factor(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The factor for a model that gave these probabilities on labels that it did not train on.

    It is the mean of the posterior, not its peak, which runs off to infinity when a few labels are all predicted right.
    """
    task = task_of(labels)
    step = len(labels) // MOST_LABELS + 1
    labels = labels[::step]
    probabilities = probabilities[::step]

    def log_likelihood(factor: float) -> float:
        scaled = rescale(probabilities, factor, task)
        if task == MULTI_LABEL:
            chance = np.where(labels > 0.5, scaled, 1 - scaled)
            choices = 2
        else:
            chance = scaled[np.arange(len(labels)), labels]
            choices = scaled.shape[1]
        return float(np.log((1 - SLIPS) * chance + SLIPS / choices).sum())

    evidence = np.array([log_likelihood(factor) for factor in np.exp(LOG_FACTORS)])
    return float(np.exp(special.softmax(evidence - (LOG_FACTORS / PRIOR_SD) ** 2 / 2) @ LOG_FACTORS))


def rescale_across_folds(labels: np.ndarray, probabilities: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Each fold calibrated on the others, so that the calibration is not scored on the labels that made it."""
    scaled = probabilities.astype(np.float64)
    for fold in np.unique(folds):
        own = folds == fold
        scaled[own] = rescale(probabilities[own], fit_factor(labels[~own], probabilities[~own]), task_of(labels))
    return scaled
