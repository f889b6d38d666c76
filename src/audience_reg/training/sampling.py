"""The order in which labelled and unlabelled rows are drawn."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from torch.utils.data import Sampler


def labelled_draws(labelled: int, unlabelled: int, share: float) -> int:
    """How often labelled rows are drawn in an epoch that has every unlabelled row once."""
    return max(labelled, math.ceil(unlabelled * share / (1 - share)))


class MixedSampler(Sampler[int]):
    """Every unlabelled row once an epoch, with labelled rows at even intervals between them, repeated as needed.

    The order depends on the seed and epoch alone, so any batch size, accumulation or number of processes cuts the
    same sequence.
    """

    def __init__(self, labelled: np.ndarray, share: float, seed: int, current_epoch: Callable[[], int]) -> None:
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
        return iter(order.tolist())
