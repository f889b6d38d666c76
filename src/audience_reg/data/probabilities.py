"""Arithmetic on (n, C) probabilities, for one label an article or several."""

import numpy as np
from scipy import special

from audience_reg.data.labels import MULTI_LABEL, activate

LARGEST_LOGIT = 30.0  # a probability that was rounded to 0 or 1 stands for this much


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
