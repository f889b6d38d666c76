"""The teacher's view of the articles' words, and how the folds of a cross-validation share the work on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_matrix

from audience_reg.parallel import in_blocks
from audience_reg.storage.memo import memoize
from audience_reg.training.teacher import tuning
from audience_reg.training.teacher.neighbours import find_neighbours, is_large, searchable
from audience_reg.training.teacher.sparse import column_filter, stacked
from audience_reg.training.teacher.svd import components
from audience_reg.training.teacher.terms import Terms
from audience_reg.training.teacher.views import View, centred_directions, mean_direction


class TextSpace:
    """The terms, their weights and their leading components, as found in some texts, and those texts' neighbours."""

    def __init__(self, texts: pa.Array) -> None:
        self._terms = Terms(texts, (4, 4)) if is_large(len(texts)) else Terms(texts)  # a third of the work
        self._features = self._terms.held_if_small()

        self._rare_columns = column_filter(searchable(self._terms.counts, len(texts)))
        self._rare = stacked(in_blocks(self._rare_terms_of, len(texts), self._terms.block, "Weighing terms"))
        self._neighbours = find_neighbours(self._rare, tuning.NEIGHBOURS)

        vectors, self._project = components(self._features, self._terms.counts, tuning.TEXT_COMPONENTS)
        self._centre = mean_direction(vectors)
        self._directions = centred_directions(vectors, self._centre)
        self._svd_neighbours = find_neighbours(self._directions, tuning.NEIGHBOURS)

    def view(self) -> View:
        """Of the texts that it was made from."""
        svd_view = View(self._directions, self._svd_neighbours.graph(tuning.SIMILARITY_POWER))
        return View(self._features, self._neighbours.graph(tuning.SIMILARITY_POWER), svd_view)

    def view_among(self, texts: pa.Array, own_rows: np.ndarray) -> View:
        """Of `texts`, which hold its own at `own_rows`. The others are linked like those, but change no weight."""
        added_rows = np.setdiff1d(np.arange(len(texts)), own_rows)
        rows = np.concatenate([own_rows, added_rows])
        order = np.argsort(rows)
        terms = self._terms.for_texts(texts)
        added = terms[added_rows]

        added_rare = self._rare_columns(added)
        rare = stacked([self._rare, added_rare])
        neighbours = self._neighbours.extended(len(added_rows), lambda block: (rare @ added_rare[block].T).toarray().T)

        added_directions = centred_directions(self._project(added), self._centre)
        directions = np.vstack([self._directions, added_directions])
        svd_neighbours = self._svd_neighbours.extended(
            len(added_rows), lambda block: added_directions[block] @ directions.T
        )

        features = terms if isinstance(self._features, Terms) else stacked([self._features, added])[order]
        svd_view = View(directions[order], svd_neighbours.renumbered(rows).graph(tuning.SIMILARITY_POWER))
        return View(features, neighbours.renumbered(rows).graph(tuning.SIMILARITY_POWER), svd_view)

    def _rare_terms_of(self, rows: slice) -> csr_matrix:
        return self._rare_columns(self._features[rows])


class CommonTexts:
    """Texts that several teachers read, each with a few others. The work on them is done once.

    A teacher that lacks even one of them starts afresh, so nothing reaches it but what it was given.
    """

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For the teachers that are fitted in here."""
        token = _common.set(self)
        try:
            yield
        finally:
            _common.reset(token)

    @cached_property
    def space(self) -> TextSpace:
        return TextSpace(self.texts)

    def rows_among(self, texts: pa.Array) -> np.ndarray | None:
        """A row of `texts` for each common text, or None unless `texts` holds every one, in order, and some more."""
        if len(texts) <= len(self.texts):
            return None
        codes = pa.concat_arrays([self.texts, texts]).dictionary_encode().indices.to_pylist()
        own_codes = codes[: len(self.texts)]
        rows: list[int] = []
        for row, code in enumerate(codes[len(self.texts) :]):
            if len(rows) < len(own_codes) and code == own_codes[len(rows)]:
                rows.append(row)
        return np.array(rows) if len(rows) == len(own_codes) else None


_common: ContextVar[CommonTexts | None] = ContextVar("common_texts", default=None)


def text_view(texts: pa.Array) -> View:
    """TF-IDF of words and word pairs, and of the runs of 2 to 5 characters inside words."""
    common = _common.get()
    rows = None if common is None else common.rows_among(texts)
    if common is None or rows is None:
        return _own_view(texts)
    return common.space.view_among(texts, rows)


@memoize
def _own_view(texts: pa.Array) -> View:
    return TextSpace(texts).view()
