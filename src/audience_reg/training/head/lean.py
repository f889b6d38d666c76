"""The lean towards rare classes: a shift of the logits that is noted in the config, and changes only decisions."""

import numpy as np

from audience_reg.data.labels import MULTI_LABEL, is_labelled, task_of
from audience_reg.data.probabilities import to_logits

CLASS_LEAN = 0.5  # the share of the log prior that is taken out
LABEL_LEAN = 0.75  # and, with several labels, that of each one's log odds
MEAN_LOGIT_LEAN = 0.75  # the share of a memorising model's mean logits that is taken out


def rare_class_shift(labels: np.ndarray, outputs: int, mean_logits: np.ndarray | None, memorises: int) -> np.ndarray:
    """(outputs,): what to add to the logits, so that rare classes are named often enough for a good macro-F1.

    Cross-entropy aims at accuracy, so a part of the log prior is taken out. A model that memorises its training rows
    leaves its bias to chance: the fewer they are, the more of the shift comes from its `mean_logits` on them. At
    `memorises` rows, the two count alike.
    """
    known = labels[is_labelled(labels)]
    if task_of(labels) == MULTI_LABEL:
        log_odds = np.log((known.sum(0) + 1) / ((1 - known).sum(0) + 1))
        return -LABEL_LEAN * log_odds.clip(max=0) * known.any(0)
    counts = np.bincount(known, minlength=outputs)
    seen = counts > 0
    excess = CLASS_LEAN * np.log(counts.clip(min=1))
    if mean_logits is not None:
        gap = MEAN_LOGIT_LEAN * mean_logits - excess
        excess += (gap - gap[seen].mean()) * memorises / (memorises + len(labels))
    excess[~seen] = excess[seen].max()  # a class without a label gets the least favourable shift
    return excess.mean() - excess


def lean_for(shares: np.ndarray, task: str) -> np.ndarray:
    """(C,): the same lean for true probabilities, in a corpus where the labels have these shares."""
    logits = to_logits(shares, task)
    if task == MULTI_LABEL:
        return -LABEL_LEAN * logits.clip(max=0) * (shares > 0)
    return -CLASS_LEAN * (logits - logits.max()) * (shares > 0)
