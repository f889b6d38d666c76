"""The line that `predict` and `label` give for each article."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from audience_reg.data.labels import MULTI_LABEL, REGRESSION


def score_lines(ids: list[str], names: list[str], scores: np.ndarray, task: str) -> Iterator[dict[str, Any]]:
    shown = scores.astype(np.float64)
    shown = shown if task == REGRESSION else shown.round(6)  # a target may be of any size
    for article, best, values in zip(ids, scores.argmax(axis=1).tolist(), shown.tolist(), strict=True):
        by_name = dict(zip(names, values, strict=True))
        row = {"id": article, "label": names[best], "score": values[best], "scores": by_name}
        if task == MULTI_LABEL:
            row["labels"] = [name for name, value in by_name.items() if value > 0.5]
        elif task == REGRESSION and len(names) == 1:
            row["target"] = values[0]
        yield row
