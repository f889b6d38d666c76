"""What the sheets of `sample` say: which round drew each article, with what chance, and from which articles."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from audience_reg.data import Corpus
from audience_reg.data.labels import is_labelled, strata

GROWTH = 0.1  # a corpus that has grown by less since a round counts as the same
SIZE_ERROR = 1.5  # a sheet of n rows tells the corpus's size to within this over n
FEWEST_ALIKE = 5  # so many labels of an uncommon class, and no other, are not the top of a sheet


@dataclass(frozen=True)
class Rounds:
    """The rounds of one corpus.

    Attributes:
        numbers: (articles,) the round that gave each its label, or 0.
        chances: (articles,) its chance in that round.
        pools: For each round whose labels can measure, (articles,) bool: those that the corpus then had.
        cautions: What to tell the user.
        last: The number of the latest round, labelled or not.
    """

    numbers: np.ndarray
    chances: np.ndarray
    pools: dict[int, np.ndarray] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    last: int = 0

    @classmethod
    def of(cls, corpus: Corpus, labels: np.ndarray) -> Self:
        """`labels` are the corpus's, of which some may be hidden."""
        articles = corpus.table("articles")
        if not {"sample_round", "sample_chance"} <= set(articles.column_names):
            return cls(np.zeros(len(labels), np.int64), np.ones(len(labels)))
        chances = articles["sample_chance"].fill_null(0.0).to_numpy()
        drawn = np.where(chances > 0, articles["sample_round"].fill_null(0).to_numpy(), 0)
        numbers = np.where(is_labelled(labels), drawn, 0)

        classes = strata(corpus.labels())
        sheets = [_Sheet(int(number), drawn, chances, classes) for number in np.unique(numbers[numbers > 0])]
        fair = [sheet for sheet in sheets if not sheet.has_one_class_marked]
        pools = _pools(fair, len(labels))
        return cls(numbers, chances, pools, list(_cautions(sheets, fair, len(labels))), int(drawn.max()))


class _Sheet:
    """One round's articles."""

    def __init__(self, number: int, drawn: np.ndarray, chances: np.ndarray, classes: np.ndarray) -> None:
        self.number = number
        self.rows = np.flatnonzero(drawn == number)
        self.skipped = int((classes[self.rows] < 0).sum())
        # How many articles the corpus then had: those that the draw stands for, and those with a label already.
        self.corpus_size = float((1 / chances[self.rows]).sum() + ((classes >= 0) & (drawn < number)).sum())

        own = classes[(drawn == number) & (classes >= 0)]
        others = classes[(drawn != number) & (classes >= 0)]
        is_all_alike = len(own) >= FEWEST_ALIKE and not np.ptp(own)
        is_uncommon = is_all_alike and (others == own[0]).sum() <= len(others) / 2
        self.has_one_class_marked = bool(self.skipped and is_uncommon and len(others))

    def covers(self, articles: float) -> bool:
        """Whether it was drawn from about so many articles, or more."""
        return articles <= self.corpus_size * (1 + GROWTH + SIZE_ERROR / len(self.rows))


def _pools(sheets: list[_Sheet], articles: int) -> dict[int, np.ndarray]:
    """A sheet says how large the corpus was, but not which articles came later.

    Those that were added as a file or as further rows lie outside the range of the sheet's own. If they lie among them,
    the sheet measures only until a later one covers more.
    """
    places = np.arange(articles)
    largest = max((sheet.corpus_size for sheet in sheets), default=0)
    pools = {}
    for sheet in sheets:
        first, last = sheet.rows[[0, -1]]
        if not sheet.covers(articles) and sheet.covers(last - first):
            usual_gap = (last - first) / len(sheet.rows)
            pools[sheet.number] = (places >= first - usual_gap) & (places <= last + usual_gap)
        elif sheet.covers(min(largest, articles)):
            pools[sheet.number] = np.ones(articles, bool)
    return pools


def _cautions(sheets: list[_Sheet], fair: list[_Sheet], articles: int) -> Iterator[str]:
    for sheet in sheets:
        if sheet.has_one_class_marked:
            yield (
                f"Caution: in round {sheet.number} of `sample`, every filled row has the same label and "
                f"{sheet.skipped:,} are blank, so that sheet is taken as hand-picked. If blank means another class, "
                "write it in."
            )
    skipped = sum(sheet.skipped for sheet in fair)
    if skipped:
        yield (
            f"Caution: {skipped:,} articles that `sample` drew have no label. Unless they were skipped "
            "without regard to what they say, the rest are not a random sample. Label them too."
        )
    if fair and not any(sheet.covers(articles) for sheet in fair):
        largest = max(sheet.corpus_size for sheet in fair)
        yield (
            f"Caution: the sheets were drawn from about {largest:,.0f} articles, and the corpus now has {articles:,}. "
            "Unless rows were deleted from them, the figures hold for the earlier articles only. Label another sheet."
        )
