"""How many parts a corpus takes, and which articles go into each."""

import logging
import math
from dataclasses import dataclass

import numpy as np

from audience_reg.data.labels import SINGLE_LABEL, is_labelled, task_of
from audience_reg.parallel import processes_on_this_machine
from audience_reg.training import processes
from audience_reg.training.teacher import memory
from audience_reg.training.teacher.inputs import Articles

logger = logging.getLogger(__name__)

PART_ARTICLES = 100_000  # the most that one part is dealt,
PART_BYTES = 2 * 2**30  # and the most memory that it may need
SMALLEST_PART_BYTES = 2**27  # so much is tried however little seems to be free
MAX_COMMON_LABELS = 10_000  # labelled articles that go into every part; any more are dealt out with the rest
LEAST_OF_A_CLASS = 5  # among those, if it has so many


@dataclass(frozen=True)
class Parts:
    """`part_of` (n,) has the number of each article's part, or -1 for an article that is in all `count` of them."""

    part_of: np.ndarray
    count: int

    def dealt_to(self, part: int) -> np.ndarray:
        """The articles that only this part has."""
        return np.flatnonzero(self.part_of == part)

    def rows(self, part: int) -> np.ndarray:
        """All its articles."""
        return np.flatnonzero((self.part_of == part) | (self.part_of < 0))


def count_parts(articles: Articles) -> int:
    """It goes by the articles alone, so that every machine gives the same result, unless memory is short."""
    needed = memory.bytes_needed(articles)
    planned = _even(max(len(articles) / PART_ARTICLES, needed / PART_BYTES))
    free = memory.available()
    if planned == 1 and needed <= max(free, SMALLEST_PART_BYTES):
        affordable = 1
    else:
        affordable = _even(needed / max(free / processes_on_this_machine(), SMALLEST_PART_BYTES))
    count = max(planned, *processes.gather(affordable))
    if count > planned:
        logger.warning(
            "Memory is short, so the teacher takes %d parts in place of %d. Its results will differ a little from "
            "those on a larger machine.",
            count,
            planned,
        )
    return count


def deal(labels: np.ndarray, count: int, rng: np.random.Generator) -> Parts:
    """Parts of equal size, each with a label of every class that has one."""
    labelled = rng.permutation(np.flatnonzero(is_labelled(labels)))
    is_common = np.zeros(len(labels), bool)
    is_common[labelled[: min(MAX_COMMON_LABELS, len(labels) // count)]] = True
    for members in _classes(labels, labelled):
        is_common[members[:LEAST_OF_A_CLASS]] = True

    dealt = rng.permutation(np.flatnonzero(~is_common))
    part_of = np.full(len(labels), -1)
    part_of[dealt] = np.arange(len(dealt)) % count
    return Parts(part_of, count)


def _classes(labels: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """These rows by class. With several labels or a number: those with each column's largest value, and smallest."""
    values = labels[rows]
    if task_of(labels) == SINGLE_LABEL:
        return [rows[values == label] for label in np.unique(values)]
    columns = values.reshape(len(rows), -1).T
    return [rows[column == extreme] for column in columns for extreme in (column.max(), column.min())]


def _even(parts: float) -> int:
    """Rounded up, and beyond 1 to an even number, which two processes can share."""
    return 1 if parts <= 1 else 2 * math.ceil(parts / 2)
