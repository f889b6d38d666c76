"""From a data set of any kind to batches: reading its rows, putting them in order, and collating them."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Sampler

from audience_reg.data.labels import SINGLE_LABEL, UNLABELLED, Task
from audience_reg.data.values import as_list, to_python
from audience_reg.errors import InputError
from audience_reg.models.last_layer import TargetScale
from audience_reg.parallel import blocks

RowSource: TypeAlias = Any  # a `datasets.Dataset`, a torch data set, a stream or a sequence, each of dicts
Row: TypeAlias = Mapping[str, Any]
Batch: TypeAlias = Mapping[str, Any]
Collate: TypeAlias = Callable[[Sequence[Row]], Batch]

ID_COLUMNS = ("id", "article_id")
LABEL_COLUMNS = ("labels", "label", "label_ids")
AUDIENCE_COLUMNS = ("audience_texts", "audience_ids")
NOT_FOR_THE_MODEL = (*AUDIENCE_COLUMNS, "teacher_probs")
# A training batch also has these two (B,) arrays. They are NumPy's, so they stay on the host.
ROW_NUMBER = "row_number"  # -1 for a stream's row that was not read before training
HAS_LABEL = "has_label"

STREAM_SAMPLE = 2000  # rows of a stream that are read before training, at the least
# What tells the rows of a stream apart: the first column of each group that a row has.
KEY_COLUMNS = ((*ID_COLUMNS, "text", "input_ids"), LABEL_COLUMNS, AUDIENCE_COLUMNS)
BATCHES_SORTED_TOGETHER = 50  # as in the `LengthGroupedSampler` of transformers


# Reading


def is_stream(dataset: RowSource) -> bool:
    return isinstance(dataset, IterableDataset)


def _is_arrow(dataset: RowSource) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def as_dataset(dataset: RowSource | pd.DataFrame | pa.Table) -> RowSource:
    if isinstance(dataset, datasets.DatasetDict):
        raise InputError(f"The data set has the splits {list(dataset)}. Pass one of them, such as dataset['train'].")
    if isinstance(dataset, pd.DataFrame):
        index_is_a_column = dataset.index.name is not None and dataset.index.name not in dataset
        records = dataset.reset_index(drop=not index_is_a_column).to_dict("records")
        return [{name: to_python(value) for name, value in row.items()} for row in records]
    return datasets.Dataset(dataset) if isinstance(dataset, pa.Table) else dataset


def read_columns(dataset: RowSource, names: Sequence[str]) -> dict[str, Any]:
    """Those of these columns that a data set has, in one pass; of a stream, the first rows.

    A `datasets.Dataset` gives Arrow arrays, also of the columns that its format hides.
    """
    columns = {}
    if isinstance(dataset, datasets.Dataset):
        stored = [name for name in names if name in dataset.column_names]
        table = dataset.with_format("arrow", columns=stored)[:] if stored else {}
        columns = {name: table[name] for name in stored}
        if _is_arrow(dataset):
            return columns
    dataset = in_fixed_order(dataset)
    each_row = (dataset[number] for number in range(len(dataset)))
    rows = [{name: to_python(row[name]) for name in names if name in row} for row in each_row]
    for name in names:
        if any(name in row for row in rows):
            columns[name] = [row.get(name) for row in rows]
    return columns


def labels_in(columns: Mapping[str, Any]) -> list[Any]:
    """The labels as the caller wrote them. The list is empty if there is no such column."""
    return next((as_list(columns[name]) for name in LABEL_COLUMNS if name in columns), [])


def row_key(row: Row) -> bytes:
    """What tells the rows of a stream apart, in whatever order it gives them."""
    parts = [next((to_python(row[name]) for name in names if row.get(name) is not None), None) for names in KEY_COLUMNS]
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).digest()


def _take_rows(dataset: RowSource, numbers: list[int]) -> list[Row]:
    if hasattr(dataset, "__getitems__"):
        return dataset.__getitems__(numbers)
    return [dataset[number] for number in numbers]


def iterate_rows(dataset: RowSource, numbers: np.ndarray, size: int) -> Iterator[list[Row]]:
    """The rows with these numbers, `size` at a time."""
    return (_take_rows(dataset, numbers[block].tolist()) for block in blocks(len(numbers), size))


def in_fixed_order(dataset: RowSource, limit: int = STREAM_SAMPLE) -> RowSource:
    """Rows that can be taken by their numbers. A stream's first `limit` are kept, since it may change its order."""
    return list(islice(dataset, limit)) if is_stream(dataset) else dataset


# Collating


def has_label(labels: Tensor) -> np.ndarray:
    """(B,) bool, for a batch's labels."""
    values = labels.detach().cpu().double().numpy().reshape(len(labels), -1)
    return (~np.isnan(values) & (values != UNLABELLED)).all(1)


@dataclass(frozen=True)
class Batcher:
    """Makes a batch of rows as the caller has them: it drops columns, reads the labels and calls the collator.

    Attributes:
        keep: The columns that reach the collator, or None for all but `drop`.
        scale: Standardises a regression's labels.
        added: Columns that every row gets.
        hidden_labels: Those of all training rows, where the data set's format leaves them out of its rows.
    """

    task: Task
    collate: Collate
    keep: Collection[str] | None
    drop: Collection[str]
    added: Row
    scale: TargetScale | None = None
    hidden_labels: np.ndarray | None = None

    def passes(self, name: str) -> bool:
        return name not in self.drop and (self.keep is None or name in self.keep)

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        articles = [{**{name: row[name] for name in row if self.passes(name)}, **self.added} for row in rows]
        if self.hidden_labels is not None:
            for article, row in zip(articles, rows, strict=True):
                article["labels"] = self.hidden_labels[row[ROW_NUMBER]]
        self._read_labels(articles)
        return dict(self.collate(articles))

    def for_training(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The batch, with what the loss needs to look up its targets and to count them."""
        batch = self(rows)
        batch[ROW_NUMBER] = np.array([row[ROW_NUMBER] for row in rows])
        batch[HAS_LABEL] = has_label(batch["labels"]) if "labels" in batch else np.zeros(len(rows), bool)
        return batch

    def _read_labels(self, rows: list[dict[str, Any]]) -> None:
        """Bring the rows' labels into one form, in place."""
        name = next((name for name in LABEL_COLUMNS if any(name in row for row in rows)), None)
        if name is None:
            return
        given = [row.get(name) for row in rows]
        labels = self.task.read(given)
        if self.scale:
            labels = self.scale.standardise(labels)
        if self.task.kind != SINGLE_LABEL:
            labels = labels.astype(np.float32)
        as_tensors = any(isinstance(label, Tensor) for label in given)  # the caller's collator may count on it
        for row, label in zip(rows, torch.as_tensor(labels) if as_tensors else labels.tolist(), strict=True):
            for other in LABEL_COLUMNS:
                row.pop(other, None)
            row[name] = label


def numbered(
    dataset: RowSource, batcher: Batcher, chosen: np.ndarray | None = None, numbers: Mapping[bytes, int] | None = None
) -> RowSource:
    """The data set as a loader reads it: each row with its `ROW_NUMBER`.

    `chosen` picks some rows, except from a stream. A stream's rows find their `numbers` by their `row_key`.
    """
    if is_stream(dataset):
        kind = _SizedStream if hasattr(dataset, "__len__") else _Stream
        return kind(dataset, numbers or {})
    if _is_arrow(dataset):  # spares decoding a thousand ids per row only to drop them
        unread = [name for name in dataset.column_names if not batcher.passes(name)]
        if len(unread) == len(dataset.column_names):
            raise InputError(f"The model reads none of the columns {unread}. Tokenize the rows first.")
        dataset = dataset.remove_columns(unread)
    return _Indexed(dataset, np.arange(len(dataset)) if chosen is None else chosen)


class _Indexed(Dataset):
    def __init__(self, dataset: RowSource, chosen: np.ndarray) -> None:
        self._dataset = dataset
        self._chosen = chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Row]:
        numbers = self._chosen[indices].tolist()
        rows = _take_rows(self._dataset, numbers)
        return [{**row, ROW_NUMBER: number} for row, number in zip(rows, numbers, strict=True)]


class _Stream(IterableDataset):
    """It also hides the stream's shards from accelerate, which then deals out batches in turn.

    With shards of unequal length, one process would run out first and the others would wait for it for ever.
    """

    def __init__(self, dataset: RowSource, numbers: Mapping[bytes, int]) -> None:
        self._dataset = dataset
        self._numbers = numbers

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[Row]:
        for row in self._dataset:
            yield {**row, ROW_NUMBER: self._numbers.get(row_key(row), -1) if self._numbers else -1}


class _SizedStream(_Stream):
    """A stream that knows its length can be trained on by epochs."""

    def __len__(self) -> int:
        return len(self._dataset)


# Ordering


def labelled_draws(labelled: int, unlabelled: int, share: float) -> int:
    """How often labelled rows are drawn in an epoch that has every unlabelled row once."""
    return max(labelled, math.ceil(unlabelled * share / (1 - share)))


@dataclass
class MixedSampler(Sampler[int]):
    """Every unlabelled row once an epoch, with labelled rows at even intervals between them, repeated as needed.

    The order depends on the seed and epoch alone, so any batch size, accumulation or number of processes cuts the
    same sequence. With `lengths`, rows of like length follow each other, and labelled ones keep their places.
    """

    labelled: np.ndarray
    share: float
    seed: int
    current_epoch: Callable[[], int]
    lengths: np.ndarray | None = None
    batch_size: int = 1

    def __len__(self) -> int:
        unlabelled = int((~self.labelled).sum())
        return labelled_draws(int(self.labelled.sum()), unlabelled, self.share) + unlabelled

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.current_epoch()])
        labelled = np.flatnonzero(self.labelled)
        unlabelled = np.flatnonzero(~self.labelled)
        order = np.empty(len(self), np.int64)
        draws = len(order) - len(unlabelled)
        is_labelled = np.zeros(len(order), bool)
        is_labelled[np.arange(draws) * len(order) // draws] = True
        rounds = [rng.permutation(labelled) for _ in range(math.ceil(draws / len(labelled)))]
        order[is_labelled] = np.concatenate(rounds)[:draws]
        order[~is_labelled] = rng.permutation(unlabelled)

        if self.lengths is not None:
            for stretch in blocks(len(order), BATCHES_SORTED_TOGETHER * self.batch_size):
                for kind in (is_labelled[stretch], ~is_labelled[stretch]):
                    chosen = order[stretch][kind]
                    order[stretch][kind] = chosen[np.argsort(-self.lengths[chosen], kind="stable")]
        return iter(order.tolist())
