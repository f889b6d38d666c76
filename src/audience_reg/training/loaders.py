"""The rows, the collator and the order that `Trainer` makes its data loaders from."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor, nn
from torch.utils.data import Sampler
from transformers import TrainingArguments

from audience_reg.data.labels import Task
from audience_reg.data.values import as_list
from audience_reg.errors import InputError
from audience_reg.models.pooling import without_adapter
from audience_reg.training import rows
from audience_reg.training.collator import AUDIENCE_VECTOR, NOT_FOR_THE_MODEL, Collate, Row
from audience_reg.training.head.layer import TargetScale
from audience_reg.training.label_losses import LABEL_COLUMNS, Batch
from audience_reg.training.preparation import Prepared
from audience_reg.training.sampling import LengthGrouping, MixedSampler
from audience_reg.training.targets.audiences import ID_COLUMNS

SamplerFactory = Callable[[rows.RowSource], Sampler | None]


class ColumnFilter(NamedTuple):
    """Which of a row's columns reach the collator.

    Attributes:
        keep: Those that pass, or None for all but `drop`.
    """

    keep: set[str] | None
    drop: set[str]

    @classmethod
    def of(
        cls, model: nn.Module, args: TrainingArguments, label_names: list[str], *, only_pads: bool
    ) -> "ColumnFilter":
        """What `remove_unused_columns` leaves, and what the audience losses need. Padding takes no strings."""
        read = {*inspect.signature(without_adapter(model).forward).parameters, *LABEL_COLUMNS, *label_names}
        read |= set(NOT_FOR_THE_MODEL)
        strings = {*ID_COLUMNS, "text"} - read
        return cls(read if args.remove_unused_columns else None, strings if only_pads else set())

    def transform(self, task: Task, scale: TargetScale | None, also_drop: Iterable[str]) -> rows.RowTransform:
        return rows.RowTransform(task, self.keep, {*self.drop, *also_drop}, scale)


def add_targets(transform: rows.RowTransform, prepared: Prepared) -> rows.RowTransform:
    """Have `transform` add each training row's pseudo-label and audience vector."""
    transform.added |= prepared.training_set.hidden_columns
    if prepared.training_set.is_label_free:
        transform.drop |= set(LABEL_COLUMNS)
        transform.added = {name: column for name, column in transform.added.items() if name not in LABEL_COLUMNS}
    if prepared.targets.pseudo_labels is not None:
        transform.added["teacher_probs"] = prepared.targets.pseudo_labels
    if prepared.targets.vectors is not None:
        transform.added[AUDIENCE_VECTOR] = prepared.targets.vectors
    return transform


def training_rows(prepared: Prepared, transform: rows.RowTransform, *, has_own_sampler: bool) -> rows.RowSource:
    """The rows to train on. Unlabelled ones that no loss reads are left out, unless the caller picks the rows."""
    training_set = prepared.training_set
    if training_set.is_stream:
        transform.numbers = training_set.stream_numbers() if transform.added else {}
    if training_set.is_stream or training_set.labelled.all() or prepared.uses_unlabelled_rows or has_own_sampler:
        return rows.transformed(training_set.dataset, transform)
    return rows.transformed(training_set.dataset, transform, np.flatnonzero(training_set.labelled))


def training_order(
    prepared: Prepared, stock: SamplerFactory | None, current_epoch: Callable[[], int], *, has_own_sampler: bool
) -> SamplerFactory:
    """Makes the sampler for the training rows: one that keeps labels in every batch, or else `Trainer`'s own."""
    args = prepared.args
    training_set = prepared.training_set
    labelled = training_set.labelled
    is_mixed = prepared.uses_unlabelled_rows and labelled.any() and not labelled.all()

    def sampler(chosen_rows: rows.RowSource) -> Sampler | None:
        if is_mixed and not has_own_sampler and args.train_sampling_strategy != "sequential":
            seed = args.seed if args.data_seed is None else args.data_seed
            return MixedSampler(labelled, args.min_labelled_share or 0, seed, current_epoch, _grouping(prepared))
        # The caller's rows may have a `length` column to group by, which ours lack.
        has_all_rows = len(chosen_rows) == len(training_set.dataset)
        return stock(training_set.dataset if has_all_rows else chosen_rows) if stock else None

    return sampler


def _grouping(prepared: Prepared) -> LengthGrouping | None:
    args = prepared.args
    if args.train_sampling_strategy != "group_by_length":
        return None
    dataset = prepared.training_set.dataset
    given = rows.read_columns(dataset, [args.length_column_name])
    tokens = given or rows.read_columns(dataset, ["input_ids"])
    if not tokens:
        raise InputError(f"group_by_length needs the column `input_ids` or `{args.length_column_name}`. Add one.")
    [column] = tokens.values()
    if given:
        lengths = as_list(column)
    else:
        lengths = pc.list_value_length(column) if isinstance(column, pa.ChunkedArray) else list(map(len, column))
    return LengthGrouping(np.asarray(lengths), args.train_batch_size * args.gradient_accumulation_steps)


def model_inputs(model: nn.Module, transform: rows.RowTransform, collate: Collate) -> Callable[[Sequence[Row]], Batch]:
    """A function from rows as the caller has them to a batch that holds nothing but what the model needs to predict."""
    labels = inspect.signature(without_adapter(model).forward).parameters.get("labels")
    needs_labels = labels is not None and labels.default is labels.empty

    def to_batch(chosen: Sequence[Row]) -> Batch:
        batch = collate(transform(chosen, [None] * len(chosen)))
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        if not needs_labels:
            tensors.pop("labels", None)
        return tensors

    return to_batch
