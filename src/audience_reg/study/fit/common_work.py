"""Folds that differ in a few labelled articles do the work on all their other articles once.

Those *common* articles train in every fold and are tested in none. They alone give the folds their vocabulary, and the
teacher its terms' weights, so no fold learns anything from an article that it is tested on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, reduce
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from audience_reg.data import Corpus, Split
from audience_reg.data.near_copies import near_copies
from audience_reg.models.token_columns import mapped_token_column
from audience_reg.storage.memo import content_hash
from audience_reg.training.teacher.views import CommonTexts, common_texts

MAX_OWN_SHARE = 0.2  # a fold's other articles, as a share of the common ones
RECURRING_SHARE = 0.05  # a word may matter if it is in this share of those,
RECURRING = 3  # and in so many at least


class CommonWork(CommonTexts):
    """What these folds have in common: the teacher's view of those texts, and their tokens.

    Example:
        >>> common = CommonWork(corpus, folds)
        >>> for fold in folds:
        ...     fit(corpus, fold, run, common.for_fold(fold))
    """

    def __init__(self, corpus: Corpus, folds: Sequence[Split]) -> None:
        self.rows = reduce(np.intersect1d, [fold.train for fold in folds])
        super().__init__(corpus.text_column(self.rows))
        self._corpus = corpus
        self._tokens: dict[str, pa.ChunkedArray] = {}  # under the hash of the latest tokenizer

    def for_fold(self, fold: Split) -> Self | None:
        """None if the common articles cannot stand for the fold's own. It then does all its work itself."""
        own = np.setdiff1d(fold.train, self.rows)
        return None if len(own) > MAX_OWN_SHARE * len(self.rows) or self._have_words_of_their_own(own) else self

    def tokens(self, tokenizer: PreTrainedTokenizerBase, rows: np.ndarray) -> pa.ChunkedArray:
        """The ids of these articles, by a fast tokenizer."""
        key = content_hash(tokenizer.backend_tokenizer.to_str(), tokenizer.model_max_length, tokenizer.truncation_side)
        if key not in self._tokens:
            self._tokens = {key: mapped_token_column(tokenizer, self.texts)}
        own = np.setdiff1d(rows, self.rows)
        chunks = self._tokens[key].chunks + mapped_token_column(tokenizer, self._corpus.text_column(own)).chunks
        return pa.chunked_array(chunks).take(pc.index_in(rows, pa.array(np.append(self.rows, own))))

    @cached_property
    def _words(self) -> pa.Array:
        return _words_in(self.texts).values.unique()

    def _have_words_of_their_own(self, rows: np.ndarray) -> bool:
        """As where the labelled articles come from another source, or are in another language. Copies count once."""
        words = _words_in(self._corpus.text_column(rows))
        stories = near_copies(self._corpus)[rows]
        uses = pa.table({"word": words.values, "story": stories[pc.list_parent_indices(words)]})
        unknown = uses.filter(pc.invert(pc.is_in(uses["word"], self._words)))
        counts = unknown.group_by("word").aggregate([("story", "count_distinct")])["story_count_distinct"]
        return (pc.max(counts).as_py() or 0) >= max(RECURRING, RECURRING_SHARE * len(np.unique(stories)))


@contextmanager
def teaching_with(common: CommonWork | None) -> Iterator[None]:
    token = common_texts.set(common)
    try:
        yield
    finally:
        common_texts.reset(token)


def _words_in(texts: pa.Array) -> pa.ListArray:
    return pc.utf8_split_whitespace(pc.utf8_lower(texts))
