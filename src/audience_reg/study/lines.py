"""The line that `predict` and `label` give for each article."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from audience_reg.data.labels import MULTI_LABEL, REGRESSION
from audience_reg.data.probabilities import shifted

Line = dict[str, Any]


def score_lines(
    ids: list[str], names: list[str], scores: np.ndarray, task: str, lean: np.ndarray | None = None
) -> Iterator[Line]:
    """`lean` (C,) is added to the logits to decide on the labels. The scores are shown as they are."""
    leaned = scores if lean is None else shifted(scores, lean, task)
    shown = scores.astype(np.float64)
    if task != REGRESSION:  # a target may be of any size
        shown = shown.round(6)
    for article, best, values, decisive in zip(ids, leaned.argmax(axis=1), shown.tolist(), leaned, strict=True):
        by_name = dict(zip(names, values, strict=True))
        line = {"id": article, "label": names[best], "score": values[best], "scores": by_name}
        if task == MULTI_LABEL:
            line["labels"] = [names[column] for column in np.flatnonzero(decisive > 0.5)]
        elif task == REGRESSION and len(names) == 1:
            line["target"] = values[0]
        yield line
