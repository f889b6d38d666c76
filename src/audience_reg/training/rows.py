"""A data set as the loader sees it, and the order in which its rows are drawn."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from audience_reg.data.audiences import is_missing
from audience_reg.data.targets import REGRESSION, is_labelled
from audience_reg.errors import InputError
from audience_reg.training.collator import FIXED, TARGET
from audience_reg.training.targets import LABEL_COLUMNS, Task, plain
from audience_reg.training.users import AUDIENCE_COLUMNS

STREAM_SAMPLE = 2000  # rows of a stream that are read before training, at the least


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def _is_arrow(dataset: Any) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def as_dataset(dataset: Any) -> Any:
    if isinstance(dataset, datasets.DatasetDict):
        raise InputError(f"The data set has the splits {list(dataset)}. Pass one of them, such as dataset['train'].")
    if isinstance(dataset, pd.DataFrame):
        dataset = dataset.reset_index(drop=dataset.index.name is None or dataset.index.name in dataset)
        return [{name: plain(value) for name, value in row.items()} for row in dataset.to_dict("records")]
    return datasets.Dataset(dataset) if isinstance(dataset, pa.Table) else dataset


def first_row(dataset: Any) -> Mapping[str, Any]:
    row = next(iter(dataset), None) if is_stream(dataset) else dataset[0] if len(dataset) else None
    if row is None:
        raise InputError("The training set has no rows.")
    return row


def read_columns(dataset: Any, names: Sequence[str], limit: int = STREAM_SAMPLE) -> dict[str, Any]:
    """Those of these columns that a data set has, in one pass; of a stream, the first `limit` rows.

    A `datasets.Dataset` gives Arrow arrays, also of the columns that its format hides.
    """
    stored = {}
    if isinstance(dataset, datasets.Dataset):
        if present := [name for name in names if name in dataset.column_names]:
            table = dataset.with_format("arrow", columns=present)[:]
            stored = {name: table[name] for name in present}
        if _is_arrow(dataset):
            return stored
    rows = islice(dataset, limit) if is_stream(dataset) else (dataset[index] for index in range(len(dataset)))
    found = [{name: plain(row[name]) for name in names if name in row} for row in rows]
    return stored | {name: [row.get(name) for row in found] for name in names if any(name in row for row in found)}


def as_list(column: Any) -> list[Any]:
    return column.to_pylist() if hasattr(column, "to_pylist") else column


def labels_in(columns: Mapping[str, Any]) -> list[Any] | None:
    return next((as_list(columns[name]) for name in LABEL_COLUMNS if name in columns), None)


KEY_COLUMNS = (("id", "article_id", "text", "input_ids"), LABEL_COLUMNS, AUDIENCE_COLUMNS)


def row_key(row: Mapping[str, Any]) -> bytes:
    """What tells the rows of a stream apart, in whatever order it gives them."""
    parts = [next((plain(row[name]) for name in names if row.get(name) is not None), None) for names in KEY_COLUMNS]
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).digest()


@dataclass
class Preparer:
    """Turns a row as the user has it into a row for the collator.

    Attributes:
        keep: The columns that pass, or None for all but `drop`.
        added: Further columns, each indexed by the row's number.
        numbers: For a stream, each row's number by its `row_key`.
    """

    task: Task
    keep: set[str] | None
    drop: set[str]
    fixed: bool = True
    added: dict[str, Any] = field(default_factory=dict)
    numbers: dict[bytes, int] = field(default_factory=dict)

    def passes(self, name: str) -> bool:
        return name not in self.drop and (self.keep is None or name in self.keep)

    def __call__(self, rows: list[Mapping[str, Any]], numbers: Iterable[int | None]) -> list[dict[str, Any]]:
        ready = [{key: value for key, value in row.items() if self.passes(key)} for row in rows]
        for row, number in zip(ready, numbers, strict=True):
            row |= {TARGET: None, FIXED: self.fixed}
            if number is not None:
                row |= {column: _from_arrow(values[number]) for column, values in self.added.items()}
        name = next((name for name in LABEL_COLUMNS if any(name in row for row in ready)), None)
        given = [row.get(name or "") for row in ready]
        labels = self.task.read(given)
        known, tensors = is_labelled(labels), any(isinstance(label, torch.Tensor) for label in given)
        for place, row in enumerate(ready):
            if name:  # a collator of the caller's may count on tensors
                row[name] = torch.as_tensor(labels[place]) if tensors else labels[place].tolist()
                for other in set(LABEL_COLUMNS) - {name}:
                    row.pop(other, None)
            # Zeros mean that there is no judgement, except where they can be one: in an unlabelled row of a regression.
            judgement = row.get("teacher_probs")
            blank = not is_missing(judgement) and not any(plain(judgement) or ())
            if blank and (known[place] or self.task.kind != REGRESSION):
                row["teacher_probs"] = None
        return ready


def _from_arrow(value: Any) -> Any:
    return value.as_py() if isinstance(value, pa.Scalar) else value


class IndexedRows(Dataset):
    """Some `rows` of a data set, or all, prepared."""

    def __init__(self, dataset: Any, prepare: Preparer, rows: np.ndarray | None = None) -> None:
        if _is_arrow(dataset):  # spares decoding a thousand ids per row only to drop them
            unread = [name for name in dataset.column_names if not prepare.passes(name)]
            if len(unread) == len(dataset.column_names):
                raise InputError(f"The model reads none of the columns {unread}. Tokenize the rows first.")
            dataset = dataset.remove_columns(unread)
        self._dataset, self._prepare, self._rows = dataset, prepare, rows

    def __len__(self) -> int:
        return len(self._dataset if self._rows is None else self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if index >= len(self):
            raise IndexError(index)
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        indices = indices if self._rows is None else self._rows[indices].tolist()
        batched = getattr(self._dataset, "__getitems__", None)
        return self._prepare(batched(indices) if batched else [self._dataset[index] for index in indices], indices)


class StreamedRows(IterableDataset):
    """The same for a stream.

    It also hides the stream's shards from accelerate, which then deals out batches in turn. With shards of unequal
    length, one process would run out first and the others would wait for it for ever.
    """

    def __init__(self, dataset: Any, prepare: Preparer) -> None:
        self._dataset, self._prepare = dataset, prepare

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        numbers = self._prepare.numbers
        return (self._prepare([row], [numbers.get(row_key(row)) if numbers else None])[0] for row in self._dataset)


class SizedStreamedRows(StreamedRows):
    """A stream that knows its length can be trained on by epochs."""

    def __len__(self) -> int:
        return len(self._dataset)


def prepared(dataset: Any, prepare: Preparer, rows: np.ndarray | None = None) -> Any:
    if not is_stream(dataset):
        return IndexedRows(dataset, prepare, rows)
    return (SizedStreamedRows if hasattr(dataset, "__len__") else StreamedRows)(dataset, prepare)


def labelled_draws(labelled: int, unlabelled: int, share: float) -> int:
    """How often labelled rows are drawn in an epoch that has every unlabelled row once."""
    return max(labelled, math.ceil(unlabelled * share / (1 - share)))


class MixedSampler(Sampler[int]):
    """Every unlabelled row once an epoch, with labelled rows at even intervals between them, repeated as needed.

    The order depends on the seed and epoch alone, so any batch size, accumulation or number of processes cuts the
    same sequence.
    """

    def __init__(self, labelled: np.ndarray, share: float, seed: int, epoch: Callable[[], int]) -> None:
        self._labelled, self._unlabelled = np.flatnonzero(labelled), np.flatnonzero(~labelled)
        self._draws = labelled_draws(len(self._labelled), len(self._unlabelled), share)
        self._seed, self._epoch = seed, epoch

    def __len__(self) -> int:
        return self._draws + len(self._unlabelled)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self._seed, self._epoch()])
        rounds = math.ceil(self._draws / len(self._labelled))
        places = np.zeros(len(self), dtype=bool)
        places[np.arange(self._draws) * len(self) // self._draws] = True
        order = np.empty(len(self), dtype=np.int64)
        order[places] = np.concatenate([rng.permutation(self._labelled) for _ in range(rounds)])[: self._draws]
        order[~places] = rng.permutation(self._unlabelled)
        return iter(order.tolist())
