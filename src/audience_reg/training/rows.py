"""A data set of any kind, as rows that are ready for the collator."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeAlias

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch.utils.data import Dataset, IterableDataset

from audience_reg.data.labels import REGRESSION, SINGLE_LABEL, Task, is_labelled
from audience_reg.data.values import as_list, is_missing, to_python
from audience_reg.errors import InputError
from audience_reg.parallel import blocks
from audience_reg.training.collator import AUDIENCE_VECTOR, FIXED, Row
from audience_reg.training.head.layer import TargetScale
from audience_reg.training.label_losses import LABEL_COLUMNS
from audience_reg.training.targets.users import AUDIENCE_COLUMNS

RowSource: TypeAlias = Any  # a `datasets.Dataset`, a torch data set, a stream or a sequence, each of dicts

STREAM_SAMPLE = 2000  # rows of a stream that are read before training, at the least
# What tells the rows of a stream apart: the first column of each group that a row has.
KEY_COLUMNS = (("id", "article_id", "text", "input_ids"), LABEL_COLUMNS, AUDIENCE_COLUMNS)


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


def first_row(dataset: RowSource) -> Row:
    for row in _each_row(dataset, limit=1):
        return row
    raise InputError("The training set has no rows.")


def _each_row(dataset: RowSource, limit: int) -> Iterator[Row]:
    """Every row; of a stream, the first `limit`."""
    if is_stream(dataset):
        return islice(dataset, limit)
    return (dataset[index] for index in range(len(dataset)))


def read_columns(dataset: RowSource, names: Sequence[str], limit: int = STREAM_SAMPLE) -> dict[str, Any]:
    """Those of these columns that a data set has, in one pass; of a stream, the first `limit` rows.

    A `datasets.Dataset` gives Arrow arrays, also of the columns that its format hides.
    """
    columns = {}
    if isinstance(dataset, datasets.Dataset):
        stored = [name for name in names if name in dataset.column_names]
        if stored:
            table = dataset.with_format("arrow", columns=stored)[:]
            columns = {name: table[name] for name in stored}
        if _is_arrow(dataset):
            return columns
    rows = [{name: to_python(row[name]) for name in names if name in row} for row in _each_row(dataset, limit)]
    for name in names:
        if any(name in row for row in rows):
            columns[name] = [row.get(name) for row in rows]
    return columns


def labels_in(columns: Mapping[str, Any]) -> list[Any] | None:
    return next((as_list(columns[name]) for name in LABEL_COLUMNS if name in columns), None)


def row_key(row: Row) -> bytes:
    """What tells the rows of a stream apart, in whatever order it gives them."""
    parts = []
    for names in KEY_COLUMNS:
        values = [row[name] for name in names if row.get(name) is not None]
        parts.append(to_python(values[0]) if values else None)
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).digest()


@dataclass
class RowTransform:
    """Turns a row as the caller has it into a row for the collator.

    Attributes:
        keep: The columns that pass, or None for all but `drop`.
        scale: Standardises a regression's labels and pseudo-labels.
        has_fixed_users: Whether users need no tokenizing.
        added: Further columns, each indexed by the row's number.
        numbers: For a stream, each row's number by its `row_key`.
    """

    task: Task
    keep: set[str] | None
    drop: set[str]
    scale: TargetScale | None = None
    has_fixed_users: bool = True
    added: dict[str, Any] = field(default_factory=dict)
    numbers: dict[bytes, int] = field(default_factory=dict)

    def passes(self, name: str) -> bool:
        return name not in self.drop and (self.keep is None or name in self.keep)

    def __call__(self, rows: Sequence[Row], numbers: Sequence[int | None]) -> list[dict[str, Any]]:
        ready = [self._with_added_columns(row, number) for row, number in zip(rows, numbers, strict=True)]
        labelled = self._read_labels(ready)
        for row, has_label in zip(ready, labelled, strict=True):
            if not is_missing(row.get("teacher_probs")):
                row["teacher_probs"] = self._pseudo_label(row["teacher_probs"], has_label)
        return ready

    def _with_added_columns(self, row: Row, number: int | None) -> dict[str, Any]:
        ready = {name: value for name, value in row.items() if self.passes(name)}
        ready[AUDIENCE_VECTOR] = None
        ready[FIXED] = self.has_fixed_users
        if number is not None:
            for name, column in self.added.items():
                value = column[number]
                ready[name] = value.as_py() if isinstance(value, pa.Scalar) else value
        return ready

    def _read_labels(self, rows: list[dict[str, Any]]) -> np.ndarray:
        """Bring the rows' labels into one form, in place. Returns which rows have one."""
        name = next((name for name in LABEL_COLUMNS if any(name in row for row in rows)), None)
        if name is None:
            return np.zeros(len(rows), bool)
        given = [row.get(name) for row in rows]
        labels = self.task.read(given)
        if self.scale:
            labels = self.scale.standardise(labels)
        if self.task.kind != SINGLE_LABEL:
            labels = labels.astype(np.float32)
        as_tensors = any(isinstance(label, torch.Tensor) for label in given)  # the caller's collator may count on it
        for row, label in zip(rows, labels, strict=True):
            for other in LABEL_COLUMNS:
                row.pop(other, None)
            row[name] = torch.as_tensor(label) if as_tensors else label.tolist()
        return is_labelled(labels)

    def _pseudo_label(self, values: Any, has_label: bool) -> Any:
        """Zeros mean that there is none, except where they can be one: in an unlabelled row of a regression."""
        if not any(to_python(values)) and (has_label or self.task.kind != REGRESSION):
            return None
        return self.scale.standardise(np.asarray(values, np.float64)) if self.scale else values


class IndexedRows(Dataset):
    """Some `rows` of a data set, or all, transformed."""

    def __init__(self, dataset: RowSource, transform: RowTransform, rows: np.ndarray | None = None) -> None:
        if _is_arrow(dataset):  # spares decoding a thousand ids per row only to drop them
            unread = [name for name in dataset.column_names if not transform.passes(name)]
            if len(unread) == len(dataset.column_names):
                raise InputError(f"The model reads none of the columns {unread}. Tokenize the rows first.")
            dataset = dataset.remove_columns(unread)
        self._dataset = dataset
        self._transform = transform
        self._rows = rows

    def __len__(self) -> int:
        return len(self._dataset if self._rows is None else self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index >= len(self):
            raise IndexError(index)
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        numbers = indices if self._rows is None else self._rows[indices].tolist()
        return self._transform(take_rows(self._dataset, numbers), numbers)


def take_rows(dataset: RowSource, numbers: list[int]) -> list[Row]:
    """The rows with these numbers."""
    if is_stream(dataset):
        start = list(islice(dataset, max(numbers) + 1))
        return [start[number] for number in numbers]
    if hasattr(dataset, "__getitems__"):
        return dataset.__getitems__(numbers)
    return [dataset[number] for number in numbers]


def iterate_rows(dataset: RowSource, numbers: np.ndarray, size: int) -> Iterator[list[Row]]:
    """The rows with these sorted numbers, `size` at a time. A stream is read only once."""
    if not is_stream(dataset):
        for block in blocks(len(numbers), size):
            yield take_rows(dataset, numbers[block].tolist())
        return
    wanted = set(numbers.tolist())
    chosen = (row for number, row in enumerate(dataset) if number in wanted)
    for block in blocks(len(numbers), size):
        yield list(islice(chosen, block.stop - block.start))


class StreamedRows(IterableDataset):
    """A stream, transformed.

    It also hides the stream's shards from accelerate, which then deals out batches in turn. With shards of unequal
    length, one process would run out first and the others would wait for it for ever.
    """

    def __init__(self, dataset: RowSource, transform: RowTransform) -> None:
        self._dataset = dataset
        self._transform = transform

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        numbers = self._transform.numbers
        for row in self._dataset:
            number = numbers.get(row_key(row)) if numbers else None
            yield self._transform([row], [number])[0]


class SizedStreamedRows(StreamedRows):
    """A stream that knows its length can be trained on by epochs."""

    def __len__(self) -> int:
        return len(self._dataset)


def transformed(dataset: RowSource, transform: RowTransform, rows: np.ndarray | None = None) -> RowSource:
    """The data set as a loader reads it. `rows` picks some, except from a stream."""
    if not is_stream(dataset):
        return IndexedRows(dataset, transform, rows)
    if hasattr(dataset, "__len__"):
        return SizedStreamedRows(dataset, transform)
    return StreamedRows(dataset, transform)
