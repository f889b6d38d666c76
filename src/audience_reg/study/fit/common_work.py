"""Folds that differ in a few labelled articles do the work on all their other articles once.

Those *common* articles train in every fold and are tested in none. They alone give the folds their vocabulary, and the
teacher its terms' weights, so no fold learns anything from an article that it is tested on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from audience_reg.data import Corpus, Split
from audience_reg.data.near_copies import near_copies
from audience_reg.study.fit.texts import CommonRows, Texts, common_rows
from audience_reg.training.teacher.views import CommonTexts, common_texts

MAX_OWN_SHARE = 0.05  # a fold's other articles, as a share of the common ones
RECURRING_SHARE = 0.05  # a word may matter if it is in this share of those,
RECURRING = 3  # and in so many at least


class CommonWork:
    """What these folds have in common.

    Example:
        >>> common = CommonWork(corpus, folds)
        >>> for fold in folds:
        ...     with common.shared_by(fold):
        ...         fit(corpus, fold, run)
    """

    def __init__(self, corpus: Corpus, folds: Sequence[Split]) -> None:
        self._corpus = corpus
        self._rows = reduce(np.intersect1d, [fold.train for fold in folds]) if folds else np.empty(0, np.int64)
        self._for_tokenizer = CommonRows(Texts(corpus.text_column(), self._rows), {})

    @contextmanager
    def shared_by(self, fold: Split) -> Iterator[None]:
        """Train the fold in here. If the common articles cannot stand for its own, it does all its work itself."""
        own_rows = np.setdiff1d(fold.train, self._rows)
        if len(own_rows) > MAX_OWN_SHARE * len(self._rows) or self._have_words_of_their_own(own_rows):
            yield
            return
        for_tokenizer = common_rows.set(self._for_tokenizer)
        for_teacher = common_texts.set(self._for_teacher)
        try:
            yield
        finally:
            common_rows.reset(for_tokenizer)
            common_texts.reset(for_teacher)

    @cached_property
    def _for_teacher(self) -> CommonTexts:
        return CommonTexts(self._corpus.text_column(self._rows))

    @cached_property
    def _words(self) -> pa.Array:
        return _words_in(self._for_teacher.texts).values.unique()

    def _have_words_of_their_own(self, rows: np.ndarray) -> bool:
        """As where the labelled articles come from another source, or are in another language. Copies count once."""
        words = _words_in(self._corpus.text_column(rows))
        stories = near_copies(self._corpus)[rows]
        uses = pa.table({"word": words.values, "story": stories[pc.list_parent_indices(words).to_numpy()]})
        unknown = uses.filter(pc.invert(pc.is_in(uses["word"], self._words)))
        counts = unknown.group_by("word").aggregate([("story", "count_distinct")])["story_count_distinct"]
        return (pc.max(counts).as_py() or 0) >= max(RECURRING, RECURRING_SHARE * len(np.unique(stories)))


def _words_in(texts: pa.Array) -> pa.ListArray:
    return pc.utf8_split_whitespace(pc.utf8_lower(texts))
