"""What the sheets of `sample` say: which round drew each article, with what chance, and from which articles."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from audience_reg.data import Corpus
from audience_reg.data.ingest.samples import DRAW_COLUMNS
from audience_reg.data.labels import is_labelled, strata

GROWTH = 1.1  # a corpus that has grown by less than this factor since a round counts as the same
# Blank rows above a sheet's last filled one are slips, unless there are so many, and so many for each filled row.
MOST_SLIPS = 2
MOST_SLIPS_A_ROW = 0.25


class Pool(NamedTuple):
    """What the corpus was when a round was drawn."""

    articles: np.ndarray  # (articles,) bool: those that it had
    others_before: float = 1.0  # the share of today's labels from no sheet that it had


@dataclass(frozen=True)
class Rounds:
    """The rounds of one corpus.

    Attributes:
        numbers: (articles,) the round that gave each its label, or 0.
        chances: (articles,) its chance in that round.
        pools: That of each round whose labels can measure the corpus.
        cautions: What to tell the user.
        last: The number of the latest round, labelled or not.
    """

    numbers: np.ndarray
    chances: np.ndarray
    pools: dict[int, Pool] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    last: int = 0

    @classmethod
    def of(cls, corpus: Corpus, labels: np.ndarray) -> Self:
        """`labels` are the corpus's, of which some may be hidden."""
        articles = corpus.table("articles")
        if not {"sample_round", "sample_chance"} <= set(articles.column_names):
            return cls(np.zeros(len(labels), np.int64), np.ones(len(labels)))
        present = [name for name in DRAW_COLUMNS if name in articles.column_names]
        draws = articles.select(present).to_pandas().reindex(columns=list(DRAW_COLUMNS))
        chances = draws["sample_chance"].fillna(0).to_numpy()
        drawn = np.where(chances > 0, draws["sample_round"].fillna(0), 0).astype(np.int64)
        numbers = np.where(is_labelled(labels), drawn, 0)

        classes = strata(corpus.labels())
        sheets = [_Sheet(int(number), drawn, draws, classes) for number in np.unique(numbers[numbers > 0])]
        fair = [sheet for sheet in sheets if not sheet.has_one_class_marked]
        return cls(numbers, chances, _pools(fair, len(labels)), list(_cautions(sheets, len(labels))), int(drawn.max()))


class _Sheet:
    """One round. Without `sample_row` it counts as filled from the top, and without `sample_pool` as drawn today."""

    def __init__(self, number: int, drawn: np.ndarray, draws: pd.DataFrame, classes: np.ndarray) -> None:
        self.number = number
        self.rows = np.flatnonzero(drawn == number)
        has_label = classes >= 0
        filled = self.rows[has_label[self.rows]]
        self.skipped = len(self.rows) - len(filled)

        gaps = draws["sample_row"].iloc[filled].max() - len(filled)
        is_scattered = gaps > max(MOST_SLIPS, MOST_SLIPS_A_ROW * len(filled))
        self.has_one_class_marked = bool(is_scattered and not np.ptp(classes[filled]))

        # The pool was every article without a label. If it was larger than that is today, labels were added since.
        pool = draws["sample_pool"].iloc[self.rows].max()
        size = len(classes) if pd.isna(pool) else int(pool + (has_label & (drawn < number)).sum())
        added_since = max(size - len(classes), 0)
        others = (has_label & (drawn == 0)).sum()
        self.others_before = max(1 - added_since / max(others, 1), 0.0)
        self.corpus_size = size - added_since

    def is_outgrown_by(self, articles: int) -> bool:
        return articles > GROWTH * self.corpus_size


def _pools(sheets: list[_Sheet], articles: int) -> dict[int, Pool]:
    """A sheet says how large the corpus was, but not which articles came later.

    If its own all lie within so many from one end, the new ones are at the other. Otherwise they are mixed in, and
    the sheet measures only until a later one is drawn from more.
    """
    places = np.arange(articles)
    largest = max((sheet.corpus_size for sheet in sheets), default=0)
    pools = {}
    for sheet in sheets:
        ends = (places < sheet.corpus_size, places >= articles - sheet.corpus_size)
        own_end = next((end for end in ends if end[sheet.rows].all()), None)
        if sheet.is_outgrown_by(articles) and own_end is not None:
            pools[sheet.number] = Pool(own_end)
        elif not sheet.is_outgrown_by(largest):
            pools[sheet.number] = Pool(np.ones(articles, bool), sheet.others_before)
    return pools


def _cautions(sheets: list[_Sheet], articles: int) -> Iterator[str]:
    fair = [sheet for sheet in sheets if not sheet.has_one_class_marked]
    for sheet in sheets:
        if sheet.has_one_class_marked:
            yield (
                f"Caution: in round {sheet.number} of `sample`, one label is marked here and there and the other rows "
                "are blank, so that sheet is taken as hand-picked. If blank means another class, write it in."
            )
    skipped = sum(sheet.skipped for sheet in fair)
    if skipped:
        yield (
            f"Caution: {skipped:,} articles that `sample` drew have no label. Unless they were skipped "
            "without regard to what they say, the rest are not a random sample. Label them too."
        )
    if fair and all(sheet.is_outgrown_by(articles) for sheet in fair):
        largest = max(sheet.corpus_size for sheet in fair)
        yield (
            f"Caution: the sheets were drawn when the corpus had {largest:,} articles, and it now has {articles:,}. "
            "The figures hold for the earlier ones only. Draw and label another sheet."
        )
