"""One class for each article, whatever the task, so that a map can colour it."""

import numpy as np

from audience_reg.data import Corpus
from audience_reg.data.labels import MULTI_LABEL, SINGLE_LABEL, is_labelled, task_of
from audience_reg.study.report.canvas import COLOURS


def map_classes(corpus: Corpus) -> tuple[np.ndarray, list[str]]:
    """Class numbers (-1 where unlabelled) and names: one of an article's labels, or its third of the targets."""
    labels = corpus.labels()
    task = task_of(labels)
    known = is_labelled(labels)
    if task == SINGLE_LABEL:
        return labels, corpus.label_names
    if task == MULTI_LABEL:
        counts = labels[known].sum(axis=0)
        coloured = counts >= np.sort(counts)[-(len(COLOURS) - 1) :][0]
        weights = (labels > 0.5) * np.where(
            coloured, 1 + 1 / counts.clip(min=1), 1
        )  # the rarest with a colour says most
        classes = np.where(weights.any(axis=1), weights.argmax(axis=1), labels.shape[1])
        names = [*corpus.label_names, "no label applies"]
    else:
        cuts = np.quantile(labels[known], [1 / 3, 2 / 3])
        classes = np.searchsorted(cuts, labels)
        low, high = (f"{float(f'{cut:.3g}'):,.12g}" for cut in cuts)
        names = [f"up to {low}", f"{low} to {high}", f"above {high}"]
    return np.where(known, classes, -1), names
