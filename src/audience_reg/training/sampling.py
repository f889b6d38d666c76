"""The order in which labelled and unlabelled rows are drawn."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch.utils.data import Sampler

from audience_reg.parallel import blocks

BATCHES_SORTED_TOGETHER = 50  # as in the `LengthGroupedSampler` of transformers


class LengthGrouping(NamedTuple):
    """What `train_sampling_strategy="group_by_length"` needs."""

    lengths: np.ndarray  # of each row
    batch_size: int


def labelled_draws(labelled: int, unlabelled: int, share: float) -> int:
    """How often labelled rows are drawn in an epoch that has every unlabelled row once."""
    return max(labelled, math.ceil(unlabelled * share / (1 - share)))


class MixedSampler(Sampler[int]):
    """Every unlabelled row once an epoch, with labelled rows at even intervals between them, repeated as needed.

    The order depends on the seed and epoch alone, so any batch size, accumulation or number of processes cuts the
    same sequence. With `grouping`, rows of like length follow each other, and labelled ones keep their places.
    """

    def __init__(
        self,
        labelled: np.ndarray,
        share: float,
        seed: int,
        current_epoch: Callable[[], int],
        grouping: LengthGrouping | None = None,
    ) -> None:
        self._grouping = grouping
        self._labelled = np.flatnonzero(labelled)
        self._unlabelled = np.flatnonzero(~labelled)
        self._draws = labelled_draws(len(self._labelled), len(self._unlabelled), share)
        self._seed = seed
        self._current_epoch = current_epoch

    def __len__(self) -> int:
        return self._draws + len(self._unlabelled)

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self._seed, self._current_epoch()])
        rounds = math.ceil(self._draws / len(self._labelled))
        labelled = np.concatenate([rng.permutation(self._labelled) for _ in range(rounds)])
        has_label = np.zeros(len(self), dtype=bool)
        has_label[np.arange(self._draws) * len(self) // self._draws] = True
        order = np.empty(len(self), dtype=np.int64)
        order[has_label] = labelled[: self._draws]
        order[~has_label] = rng.permutation(self._unlabelled)
        if self._grouping:
            _sort_stretches(order, has_label, self._grouping)
        return iter(order.tolist())


def _sort_stretches(order: np.ndarray, has_label: np.ndarray, grouping: LengthGrouping) -> None:
    """Sort each stretch of the order by length, longest first, in place. Labelled and other rows are sorted apart."""
    for stretch in blocks(len(order), BATCHES_SORTED_TOGETHER * grouping.batch_size):
        for kind in (has_label[stretch], ~has_label[stretch]):
            chosen = order[stretch][kind]
            order[stretch][kind] = chosen[np.argsort(-grouping.lengths[chosen], kind="stable")]
