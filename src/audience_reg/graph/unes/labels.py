"""The UNES classifier's labels, its inner folds, and the targets that a teacher adds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from audience_reg.errors import InputError

Teacher = Callable[[np.ndarray], Any]  # class numbers (n,), -1 where unknown -> probabilities (n, classes)


def number_labels(labels: Any) -> tuple[list[Any], np.ndarray]:
    """The sorted names, and each article's place among them or -1."""
    values = pd.Series(labels.tolist() if hasattr(labels, "tolist") else list(labels))
    if any(isinstance(value, list | tuple | set | np.ndarray) for value in values):
        raise InputError("UNES gives each article one label, and `labels` holds lists. Give a name or number for each.")
    values = values.mask(values < 0 if pd.api.types.is_numeric_dtype(values) else values == "")
    numbers, names = pd.factorize(values.convert_dtypes(), sort=True)
    if len(names) < 2:
        raise InputError(f"Training needs labels of two classes or more, and these have {names.tolist()}.")
    return names.tolist(), numbers


def number_groups(groups: Any, count: int) -> np.ndarray:
    """An article without a group is a group of its own."""
    numbers = np.full(count, -1) if groups is None else pd.factorize(pd.Series(list(groups)))[0]
    return np.where(numbers < 0, numbers.max() + np.cumsum(numbers < 0), numbers)


def deal_folds(labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
    """A fold for each article. Groups stay whole, and each class is spread evenly."""
    kind = np.full(groups.max() + 1, -1)
    np.maximum.at(kind, groups, labels)
    order = rng.permutation(len(kind))
    fold = np.empty_like(kind)
    fold[order[np.argsort(kind[order], kind="stable")]] = np.arange(len(kind)) % count
    return fold[groups]


def targets_of(labels: np.ndarray, classes: int, teacher: Teacher | None) -> np.ndarray:
    """(articles, classes): the label, or else the teacher's probabilities. A row of zeros teaches nothing."""
    targets = (labels[:, None] == np.arange(classes)).astype(np.float64)
    if teacher is None:
        return targets
    judged = np.asarray(teacher(labels.copy()), np.float64)
    if judged.shape != targets.shape or not np.isfinite(judged).all() or (judged < 0).any():
        raise InputError(
            f"`teacher` must return probabilities of the shape {targets.shape}: a row for each article, and a column "
            f"for each class. It gave the shape {judged.shape}, or a number that is negative or not finite."
        )
    totals = judged.sum(axis=1, keepdims=True)
    return np.where(labels[:, None] >= 0, targets, judged / np.where(totals > 0, totals, 1))
