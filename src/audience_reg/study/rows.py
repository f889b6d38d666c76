"""Rows of a corpus's articles that several commands pick."""

from collections.abc import Sequence

import numpy as np

from audience_reg.data import Corpus, Split
from audience_reg.data.labels import is_labelled
from audience_reg.data.schema import PARTS

NO_ROWS = np.empty(0, np.int64)


def whole_corpus(corpus: Corpus, name: str = "auto") -> Split:
    """The split in which every article trains."""
    return Split(np.arange(len(corpus.articles)), NO_ROWS, NO_ROWS, name)


def with_label(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Those of the rows that have one of the corpus's `labels`."""
    return rows[is_labelled(labels)[rows]]


def tested_rows(folds: Sequence[Split]) -> np.ndarray:
    return np.concatenate([fold.test for fold in folds])


def are_given(folds: Sequence[Split]) -> bool:
    """Whether a `split` column made them."""
    return all(fold.name.startswith("given") for fold in folds)


def held_out(corpus: Corpus) -> np.ndarray:
    """(articles,) bool: those that a `split` column keeps for validation or testing."""
    return corpus.table("articles")["split"].to_pandas().isin(PARTS["validation"] + PARTS["test"]).to_numpy()
