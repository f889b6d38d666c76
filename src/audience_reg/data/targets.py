"""The three tasks, told apart by the array that holds their labels.

single_label  integers (n,): class numbers, negative where unlabelled
multi_label   floats (n, C): 0 or 1 for each label, and a row of NaN where unlabelled
regression    floats (n,): the target, and NaN where unlabelled
"""

import numpy as np

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label", "multi_label", "regression"


def task_of(labels: np.ndarray) -> str:
    return MULTI_LABEL if labels.ndim == 2 else REGRESSION if labels.dtype.kind == "f" else SINGLE_LABEL


def is_labelled(labels: np.ndarray) -> np.ndarray:
    """(n,) bool."""
    if task_of(labels) == SINGLE_LABEL:
        return labels >= 0
    return ~np.isnan(labels).any(1) if labels.ndim == 2 else ~np.isnan(labels)


def hide(labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A copy in which these rows are unlabelled."""
    hidden = labels.copy()
    hidden[rows] = -1 if task_of(labels) == SINGLE_LABEL else np.nan
    return hidden
