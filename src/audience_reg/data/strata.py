"""What stands for a class when articles are drawn evenly, in each of the three tasks."""

import numpy as np

from audience_reg.data.targets import MULTI_LABEL, SINGLE_LABEL, is_labelled, task_of

_SMALLEST = 10  # every stratum gives a split a test article, so smaller ones would swell the test set
_RANGES = 5


def strata(labels: np.ndarray) -> np.ndarray:
    """(n,) numbers from 0, and -1 where unlabelled: the class, the article's rarest label, or its target's range."""
    if task_of(labels) == SINGLE_LABEL:
        return labels
    labelled = is_labelled(labels)
    known, found = labels[labelled], np.full(len(labels), -1, np.int64)
    if not len(known):
        return found
    if task_of(labels) == MULTI_LABEL:
        rarest = np.where(known.any(1), np.where(known > 0, known.sum(0), np.inf).argmin(1), known.shape[1])
        numbers = np.where(np.bincount(rarest)[rarest] >= _SMALLEST, rarest, -1)
    else:
        ranges = int(np.clip(len(known) // _SMALLEST, 1, _RANGES))
        numbers = np.searchsorted(np.quantile(known, np.arange(1, ranges) / ranges), known)
    found[labelled] = np.unique(numbers, return_inverse=True)[1]
    return found
