"""The training set as the loader sees it, and the order in which its rows are drawn."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import datasets
import numpy as np
from torch.utils.data import Dataset, IterableDataset, Sampler

from audience_reg.errors import InputError
from audience_reg.training.users import AUDIENCE_COLUMNS

STREAM_SAMPLE = 2000  # rows of a stream that are checked before training


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def _is_arrow(dataset: Any) -> bool:
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def first_row(dataset: Any) -> Mapping[str, Any]:
    row = next(iter(dataset), None) if is_stream(dataset) else dataset[0] if len(dataset) else None
    if row is None:
        raise InputError("The training set has no rows.")
    return row


def read_columns(dataset: Any, names: list[str]) -> dict[str, list[Any]]:
    """Whole columns of any kind of data set, in one pass; of a stream, their start."""
    if _is_arrow(dataset):
        return dataset.with_format(None, columns=names)[:] if names else {}
    rows = islice(dataset, STREAM_SAMPLE) if is_stream(dataset) else (dataset[index] for index in range(len(dataset)))
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for row in rows:
        for name in names:
            columns[name].append(row.get(name))
    return columns


class IndexedRows(Dataset):
    """A data set without the audience columns that training does not read, and with frozen audiences' sums."""

    def __init__(self, dataset: Any, keep: str | None, sums: np.ndarray | None = None) -> None:
        self._drop = set(AUDIENCE_COLUMNS) - {keep}
        if _is_arrow(dataset):  # spares decoding a thousand ids per row only to drop them
            dataset = dataset.remove_columns(list(self._drop & set(dataset.column_names)))
        self._dataset, self._sums = dataset, sums

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        batched = getattr(self._dataset, "__getitems__", None)
        rows = batched(indices) if batched else [self._dataset[index] for index in indices]
        rows = [{key: value for key, value in row.items() if key not in self._drop} for row in rows]
        if self._sums is not None:
            for row, index in zip(rows, indices, strict=True):
                row["audience_sums"] = self._sums[index]
        return rows


class StreamedRows(IterableDataset):
    """The same for a stream.

    It also hides the stream's shards from accelerate, which then deals out batches in turn. With shards of unequal
    length, one process would run out first and the others would wait for it for ever.
    """

    def __init__(self, dataset: Any, keep: str | None) -> None:
        self._dataset, self._drop = dataset, set(AUDIENCE_COLUMNS) - {keep}

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return ({key: value for key, value in row.items() if key not in self._drop} for row in self._dataset)


class SizedStreamedRows(StreamedRows):
    """A stream that knows its length can be trained on by epochs."""

    def __len__(self) -> int:
        return len(self._dataset)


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
