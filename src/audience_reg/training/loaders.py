"""The rows, the collator and the order that `Trainer` makes its data loaders from."""

import inspect
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from torch import nn
from transformers import TrainingArguments

from audience_reg.data.labels import Task
from audience_reg.training import rows
from audience_reg.training.audiences import ID_COLUMNS
from audience_reg.training.collator import NOT_FOR_THE_MODEL, TARGET
from audience_reg.training.head import TargetScale
from audience_reg.training.label_losses import LABEL_COLUMNS
from audience_reg.training.pooling import without_adapter
from audience_reg.training.preparation import Prepared
from audience_reg.training.sampling import MixedSampler


class ColumnFilter(NamedTuple):
    """Which of a row's columns reach the collator.

    Attributes:
        keep: Those that pass, or None for all but `drop`.
    """

    keep: set[str] | None
    drop: set[str]

    @classmethod
    def of(
        cls, model: nn.Module, args: TrainingArguments, label_names: list[str], *, own_padding: bool
    ) -> "ColumnFilter":
        """What `remove_unused_columns` leaves, and what the audience losses need. Our own padding takes no strings."""
        read = {*inspect.signature(without_adapter(model).forward).parameters, *LABEL_COLUMNS, *label_names}
        read |= set(NOT_FOR_THE_MODEL)
        strings = {*ID_COLUMNS, "text"} - read
        return cls(read if args.remove_unused_columns else None, strings if own_padding else set())

    def transform(self, task: Task, scale: TargetScale | None, also_drop: Iterable[str]) -> rows.RowTransform:
        return rows.RowTransform(task, self.keep, {*self.drop, *also_drop}, scale)


def with_targets(transform: rows.RowTransform, prepared: Prepared) -> rows.RowTransform:
    """Have `transform` add each training row's pseudo-label and audience vector."""
    transform.added |= prepared.training_set.hidden_columns
    if prepared.targets.pseudo_labels is not None:
        transform.added["teacher_probs"] = prepared.targets.pseudo_labels
    if prepared.targets.vectors is not None:
        transform.added[TARGET] = prepared.targets.vectors
    return transform


def training_rows(prepared: Prepared, transform: rows.RowTransform) -> rows.RowSource:
    """The rows to train on. Unlabelled ones are left out if no loss reads them."""
    training_set = prepared.training_set
    if training_set.is_stream:
        transform.numbers = training_set.stream_numbers() if transform.added else {}
    if training_set.is_stream or not training_set.is_partly_labelled or prepared.uses_unlabelled_rows:
        return rows.transformed(training_set.dataset, transform)
    return rows.transformed(training_set.dataset, transform, np.flatnonzero(training_set.labelled))


def mixed_sampler(prepared: Prepared, current_epoch: Callable[[], int]) -> MixedSampler | None:
    """The order that keeps labels in every batch, or None where `Trainer`'s own will do."""
    args = prepared.args
    labelled = prepared.training_set.labelled
    is_mixed = prepared.uses_unlabelled_rows and labelled.any() and not labelled.all()
    if not is_mixed or args.train_sampling_strategy == "sequential":
        return None
    seed = args.seed if args.data_seed is None else args.data_seed
    return MixedSampler(labelled, args.min_labelled_share or 0, seed, current_epoch)
