"""The rows of a data set of any kind: reading them, numbering them, and putting them in order."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any, TypeAlias

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Sampler
from transformers import EvalPrediction

from audience_reg.data.labels import UNLABELLED
from audience_reg.data.values import as_list, to_python
from audience_reg.errors import InputError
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
    found: dict[str, list[Any]] = defaultdict(lambda: [None] * len(dataset))
    for number in range(len(dataset)):
        row = dataset[number]
        for name in row.keys() & names:
            found[name][number] = to_python(row[name])
    return columns | found


def read_column(dataset: RowSource, name: str) -> Any:
    """One column, or None."""
    return read_columns(dataset, [name]).get(name)


def labels_in(columns: Mapping[str, Any]) -> list[Any]:
    """The labels as the caller wrote them. The list is empty if there is no such column."""
    return next((as_list(columns[name]) for name in LABEL_COLUMNS if name in columns), [])


def labels_of(dataset: RowSource) -> list[Any]:
    return labels_in(read_columns(dataset, LABEL_COLUMNS))


def row_key(row: Row) -> bytes:
    """What tells the rows of a stream apart, in whatever order it gives them."""
    parts = [next((to_python(row[name]) for name in names if row.get(name) is not None), None) for names in KEY_COLUMNS]
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).digest()


def take_rows(dataset: RowSource, numbers: list[int]) -> list[Row]:
    if hasattr(dataset, "__getitems__"):
        return dataset.__getitems__(numbers)
    return [dataset[number] for number in numbers]


def sample(numbers: np.ndarray | int, size: int, seed: int = 0) -> np.ndarray:
    """At most `size` of these numbers, or of those below this one, drawn at random and sorted."""
    return np.sort(np.random.default_rng(seed).permutation(numbers)[:size])


def in_fixed_order(dataset: RowSource, limit: int = STREAM_SAMPLE) -> RowSource:
    """Rows that can be taken by their numbers. A stream's first `limit` are kept, since it may change its order."""
    return list(islice(dataset, limit)) if is_stream(dataset) else dataset


def has_label(labels: Tensor) -> np.ndarray:
    """(B,) bool, for a batch's labels."""
    values = labels.detach().cpu().double().numpy().reshape(len(labels), -1)
    return (~np.isnan(values) & (values != UNLABELLED)).all(1)


def on_labelled_rows(
    compute_metrics: Callable[..., dict[str, float]], everything: EvalPrediction, **options: bool
) -> dict[str, float]:
    """Under `batch_eval_metrics` this gets each batch's tensors, and `options` says whether it is the last."""

    def is_array(value: object) -> bool:
        return isinstance(value, np.ndarray | Tensor)

    labels = everything.label_ids  # a list of batches under `eval_do_concat_batches=False`, which is left as it is
    known = has_label(torch.as_tensor(labels)) if is_array(labels) else np.True_
    if known.all():
        return compute_metrics(everything, **options)
    if not known.any() and not options.get("compute_result"):
        return {}
    parts = (everything.predictions, labels, everything.inputs, everything.losses)
    return compute_metrics(EvalPrediction(*recursively_apply(itemgetter(known), parts, test_type=is_array)), **options)


# Numbering


def numbered(
    dataset: RowSource, is_read: Callable[[str], bool], chosen: np.ndarray | None, known: Iterable[Row] = ()
) -> RowSource:
    """The data set as a loader reads it: the `chosen` rows or else all, each with its `ROW_NUMBER`.

    A stream gives all its rows, perhaps in a new order each time. Each gets its place among the `known` ones.
    """
    if is_stream(dataset):
        kind = _SizedStream if hasattr(dataset, "__len__") else _Stream
        return kind(dataset, {row_key(row): number for number, row in enumerate(known)})
    if _is_arrow(dataset):  # spares decoding a thousand ids per row only to drop them
        unread = [name for name in dataset.column_names if not is_read(name)]
        if unread == dataset.column_names:
            raise InputError(f"The model reads none of the columns {unread}. Tokenize the rows first.")
        dataset = dataset.remove_columns(unread)
    return _Indexed(dataset, np.arange(len(dataset)) if chosen is None else chosen)


@dataclass(eq=False)
class _Indexed(Dataset):
    source: RowSource
    chosen: np.ndarray

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Row:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[Row]:
        numbers = self.chosen[indices].tolist()
        rows = take_rows(self.source, numbers)
        return [{**row, ROW_NUMBER: number} for row, number in zip(rows, numbers, strict=True)]


@dataclass(eq=False)
class _Stream(IterableDataset):
    """It also hides the stream's shards from accelerate, which then deals out batches in turn.

    With shards of unequal length, one process would run out first and the others would wait for it for ever.
    """

    source: RowSource
    numbers: Mapping[bytes, int]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Row]:
        for row in self.source:
            yield {**row, ROW_NUMBER: self.numbers.get(row_key(row), -1)}


class _SizedStream(_Stream):
    """A stream that knows its length can be trained on by epochs."""

    def __len__(self) -> int:
        return len(self.source)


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
        return labelled_draws(len(self.labelled) - unlabelled, unlabelled, self.share) + unlabelled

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
