"""Labels in the three tasks. The array that holds them tells which task it is.

single_label  integers (n,): class numbers, negative where unlabelled
multi_label   floats (n, C): 0 or 1 for each label, and a row of NaN where unlabelled
regression    floats (n,): the target, and NaN where unlabelled
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from audience_reg.data.values import as_list, is_missing, to_python
from audience_reg.errors import InputError

SINGLE_LABEL = "single_label"
MULTI_LABEL = "multi_label"
REGRESSION = "regression"
UNLABELLED = -100  # as in transformers

# What a model's config calls each task.
PROBLEM_TYPES = {
    SINGLE_LABEL: "single_label_classification",
    MULTI_LABEL: "multi_label_classification",
    REGRESSION: "regression",
}
TASKS = {problem_type: task for task, problem_type in PROBLEM_TYPES.items()}

SMALLEST_STRATUM = 10  # every stratum gives a split a test article, so smaller ones would swell the test set
TARGET_RANGES = 5
LARGEST_LOGIT = 30.0  # a probability that was rounded to 0 or 1 stands for this much


def task_of(labels: np.ndarray) -> str:
    if labels.ndim == 2:
        return MULTI_LABEL
    return REGRESSION if labels.dtype.kind == "f" else SINGLE_LABEL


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


def can_learn(labels: np.ndarray) -> bool:
    """Whether the labelled rows differ at all."""
    known = labels[is_labelled(labels)]
    return bool(len(known) and (known != known[0]).any())


def activate(logits: np.ndarray, task: str) -> np.ndarray:
    """(n, C) logits as probabilities. A regression's values stay as they are."""
    if task == REGRESSION:
        return logits
    return special.expit(logits) if task == MULTI_LABEL else special.softmax(logits, axis=-1)


def to_logits(probabilities: np.ndarray, task: str) -> np.ndarray:
    """The inverse of `activate`, always finite."""
    if task == REGRESSION:
        return probabilities
    least = special.expit(-LARGEST_LOGIT)
    inside = probabilities.astype(np.float64).clip(least, 1 - least)
    return special.logit(inside) if task == MULTI_LABEL else np.log(inside)


def rarest_label(labels: np.ndarray) -> np.ndarray:
    """For (n, C) rows of 0 and 1: the column of each row's rarest label, or C for a row without any."""
    counts = np.where(labels > 0, labels.sum(0), np.inf)
    return np.where(labels.any(1), counts.argmin(1), labels.shape[1])


def strata(labels: np.ndarray) -> np.ndarray:
    """What stands for a class when articles are drawn evenly: the class, the rarest label, or the target's range.

    Returns (n,) numbers from 0, and -1 where unlabelled.
    """
    if task_of(labels) == SINGLE_LABEL:
        return labels
    labelled = is_labelled(labels)
    known = labels[labelled]
    found = np.full(len(labels), -1, np.int64)
    if not len(known):
        return found
    if task_of(labels) == MULTI_LABEL:
        rarest = rarest_label(known)
        numbers = np.where(np.bincount(rarest)[rarest] >= SMALLEST_STRATUM, rarest, -1)
    else:
        ranges = np.clip(len(known) // SMALLEST_STRATUM, 1, TARGET_RANGES)
        numbers = np.searchsorted(np.quantile(known, np.arange(1, ranges) / ranges), known)
    found[labelled] = np.unique(numbers, return_inverse=True)[1]
    return found


def deal_folds(labels: np.ndarray, groups: Any, rng: np.random.Generator, count: int) -> np.ndarray:
    """A fold for each article. Groups stay whole, and each class is spread evenly. No group means a group of one."""
    groups = np.full(len(labels), -1) if groups is None else pd.factorize(pd.Series(list(groups)))[0]
    groups = np.where(groups < 0, groups.max() + np.cumsum(groups < 0), groups)
    kind = pd.Series(labels).groupby(groups).max().to_numpy()
    order = rng.permutation(len(kind))
    return order[kind[order].argsort(kind="stable")].argsort()[groups] % count


@dataclass(frozen=True)
class Task:
    """The kind of labels that a model learns, and its number of outputs. It reads labels as people write them."""

    kind: str
    outputs: int

    @classmethod
    def infer(cls, labels: Sequence[Any] | np.ndarray, outputs: int | None = None, kind: str | None = None) -> Self:
        """The task that these labels look like. What is known already, such as from a model's config, is kept.

        Whole numbers are classes unless `outputs` is 1, since pandas turns them into floats when one is missing.
        """
        given = [to_python(label) for label in as_list(labels)]
        widths = [len(label) for label in given if isinstance(label, list | tuple)]
        outputs = outputs or max(widths, default=0)
        if not outputs:
            numbers = [label for label in given if isinstance(label, int | float) and np.isfinite(label)]
            has_fractions = any(number % 1 for number in numbers)
            outputs = 1 if has_fractions else int(max([1, *numbers])) + 1
        if outputs == 1:
            return cls(kind or REGRESSION, outputs)
        return cls(kind or (MULTI_LABEL if widths else SINGLE_LABEL), outputs)

    @property
    def width(self) -> int:
        """How many numbers one label has."""
        return 1 if self.kind == SINGLE_LABEL else self.outputs

    def activate(self, logits: np.ndarray) -> np.ndarray:
        """What these logits predict: probabilities, or a regression's values."""
        return activate(logits, self.kind)

    def link(self, means: np.ndarray) -> np.ndarray:
        """The logits that predict these means."""
        return to_logits(means, self.kind)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """(n, outputs): labels in the form of predictions."""
        if self.kind == SINGLE_LABEL:
            return (labels[:, None] == np.arange(self.outputs)).astype(np.float64)
        return labels.reshape(len(labels), self.outputs).astype(np.float64)

    def loss(self, logits: np.ndarray, targets: np.ndarray, weights: Any = 1.0) -> tuple[float, np.ndarray]:
        """The summed loss of (n, outputs) logits on hard or soft targets, and its gradient in the logits.

        `weights` are a number or (n, 1), or with several labels also (n, outputs).
        """
        logits = logits.astype(np.float64, copy=False)
        if self.kind == SINGLE_LABEL:
            logs = special.log_softmax(logits, axis=1)
            return -(weights * targets * logs).sum(), weights * (np.exp(logs) - targets)
        errors = self.activate(logits) - targets
        losses = np.logaddexp(0, logits) - logits * targets if self.kind == MULTI_LABEL else errors**2 / 2
        return (weights * losses).sum(), weights * errors

    def read(self, labels: Sequence[Any] | np.ndarray) -> np.ndarray:
        """The labels in this module's form. None, NaN and -100 mean unlabelled, as does a negative class or label."""
        values = self._as_table(labels)
        blank = values == UNLABELLED if self.kind == REGRESSION else values < 0
        values[blank] = np.nan
        self._check_values(values)
        if self.kind == SINGLE_LABEL:
            return np.nan_to_num(values[:, 0], nan=UNLABELLED).astype(np.int64)
        if self.kind == MULTI_LABEL:
            return values.astype(np.float32)
        return values[:, 0] if self.width == 1 else values

    def _as_table(self, labels: Sequence[Any] | np.ndarray) -> np.ndarray:
        """(n, width) floats, with NaN for what is missing."""
        values = np.full((len(labels), self.width), np.nan)
        if isinstance(labels, np.ndarray) and labels.dtype.kind in "biuf" and labels.size == values.size:
            return labels.astype(np.float64).reshape(values.shape)
        for row, label in enumerate(map(to_python, as_list(labels))):
            parts = label if isinstance(label, list | tuple) else [label]
            if any(isinstance(part, str) for part in parts):
                raise InputError(
                    f"`labels` holds the name {label!r}. Use class numbers, as the model's `config.label2id` has them."
                )
            if len(parts) == self.width:
                values[row] = [np.nan if is_missing(part) else part for part in parts]
            elif not _is_blank(parts):
                needed = "one number" if self.width == 1 else f"{self.width} numbers"
                raise InputError(
                    f"`labels` holds {label!r}, and {PROBLEM_TYPES[self.kind]} with {self.outputs} outputs "
                    f"needs {needed} in each row. Check `num_labels` and `problem_type`."
                )
        return values

    def _check_values(self, values: np.ndarray) -> None:
        unknown = np.isnan(values)
        partly_labelled = unknown.any(1) & ~unknown.all(1)
        if partly_labelled.any():
            raise InputError(
                f"Row {partly_labelled.argmax()} of `labels` is only partly labelled. "
                "Give a value for each output (0 where a label does not apply), or None for the whole row."
            )
        known = values[~unknown]
        if np.isinf(known).any():
            raise InputError("`labels` holds infinity. Give finite numbers.")
        if self.kind == MULTI_LABEL and (known > 1).any():
            raise InputError(f"`labels` holds {known.max():g}. Give 0 or 1 for each label.")
        if self.kind != SINGLE_LABEL:
            return
        for fraction in known[known % 1 > 0]:
            raise InputError(f"`labels` holds {fraction:g}, no class number. For regression, set num_labels=1.")
        if (known >= self.outputs).any():
            raise InputError(
                f"`labels` holds {known.max():g}, and there are {self.outputs} classes, numbered from 0. "
                "Set `num_labels`."
            )


def _is_blank(parts: Sequence[Any]) -> bool:
    """Whether this stands for a whole unlabelled row: an empty list, or one missing or negative value."""
    match parts:
        case [only]:
            return is_missing(only) or only < 0
    return not parts
