"""One class for each article, whatever the task, so that a map can colour it."""

import numpy as np

from audience_reg.data import Corpus
from audience_reg.data.targets import MULTI_LABEL, SINGLE_LABEL, is_labelled, task_of


def map_classes(corpus: Corpus) -> tuple[np.ndarray, list[str]]:
    """Class numbers (-1 where unlabelled) and names: an article's commonest label, or its third of the targets."""
    labels = corpus.labels()
    task, known = task_of(labels), is_labelled(labels)
    if task == SINGLE_LABEL:
        return labels, corpus.label_names
    if task == MULTI_LABEL:
        weights = (labels > 0.5) * labels[known].sum(axis=0)
        classes = np.where(weights.any(axis=1), weights.argmax(axis=1), labels.shape[1])
        names = [*corpus.label_names, "no label applies"]
    else:
        cuts = np.quantile(labels[known], [1 / 3, 2 / 3])
        classes = np.searchsorted(cuts, labels)
        names = [f"up to {cuts[0]:.3g}", f"{cuts[0]:.3g} to {cuts[1]:.3g}", f"above {cuts[1]:.3g}"]
    return np.where(known, classes, -1), names
