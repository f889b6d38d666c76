"""What the teacher sees of each article: a vector and a list of close articles, from its words or its audience.

The numbers here were chosen on development folds of the public corpora.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix, vstack

from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, AudienceData, Encoder
from audience_reg.data.audiences import Audiences
from audience_reg.errors import InputError
from audience_reg.features import smooth_idf, weigh
from audience_reg.linalg import commonest, compact, has_vector, leading_axes, matmul, unit_rows
from audience_reg.parallel import blocks, in_blocks
from audience_reg.storage.memo import content_hash, memoize
from audience_reg.training.teacher.neighbours import find_neighbours, is_large, searchable
from audience_reg.training.teacher.terms import WORD_COLUMNS, Terms, by_blocks, word_sets

RUNS = (4, 4)  # characters. Runs of 2 to 5 take nearly twice the time, and teach no more
SHARE_NEIGHBOURS = 50  # links of each article in the graph of who shared what
AUDIENCE_SIZE_POWER = -0.35  # a large audience meets many others by chance
USER_ACTIVITY_POWER = -0.5  # a user who shares much says less about each pair of articles
TEXT_COMPONENTS = 96  # dimensions of the SVD view of the words
SHARE_COMPONENTS = 32  # and of that of the shares
SVD_ENTRIES = (4_000_000, 6_000_000)  # from which the components are found: 1,000 an article, within these bounds,
MAX_SVD_COLUMNS = 2**16  # and from so many columns at most
ENCODED = 65_536  # users whose vectors are asked for at once
WRITERS = 8192  # users whose texts are read at once


class View(NamedTuple):
    """`graph` (n, n) is symmetric, and its weights sum to 1 or 0. `features` (n, D) has rows of length 1 or 0, except
    in the view of who shared: there it has a 1 for each share of those who shared twice or more.

    In a sparse view, rare words or users make the links. Its `svd_view` is the view through the matrix's leading
    components, where the common ones count. The view of the words has their `terms`.
    """

    features: Any  # an array, a sparse matrix, or `Terms`
    graph: csr_matrix
    svd_view: "View | None" = None
    terms: Terms | None = None

    def take(self, rows: np.ndarray) -> "View":
        """With its articles in this order."""
        svd_view = self.svd_view and self.svd_view.take(rows)
        return View(self.features[rows], self.graph[rows][:, rows], svd_view)


# The words


class TextSpace:
    """The terms, their weights and their leading components, as found in some texts, and those texts' neighbours."""

    def __init__(self, texts: pa.Array) -> None:
        self._terms = Terms(texts, RUNS)
        features = self._terms.held_if_small()
        self._rare_columns = searchable(self._terms.counts, len(texts))
        self._rare = vstack(by_blocks(features, lambda rows: rows[:, self._rare_columns], "Weighing terms"))
        self._neighbours = find_neighbours(self._rare)

        self._project = _projection(features, self._terms.counts, TEXT_COMPONENTS)
        vectors = self._project(features)
        self._centre = _mean_direction(vectors)
        self._directions = _centred_directions(vectors, self._centre)
        self._svd_neighbours = find_neighbours(self._directions)
        svd_view = View(self._directions, self._svd_neighbours.graph())
        self.view = View(features, self._neighbours.graph(), svd_view, self._terms)

    def view_among(self, texts: pa.Array, own_rows: list[int]) -> View:
        """Of `texts`, which hold its own at `own_rows`. The others are linked like those, but change no weight."""
        added_rows = np.delete(np.arange(len(texts)), own_rows)
        rows = np.append(own_rows, added_rows)
        order = np.argsort(rows)
        features = self._terms.for_texts(texts)
        added = features[added_rows]
        if not isinstance(self.view.features, Terms):
            features = vstack([self.view.features, added])[order]
        neighbours = self._neighbours.extended(vstack([self._rare, added[:, self._rare_columns]]))
        directions = np.vstack([self._directions, _centred_directions(self._project(added), self._centre)])
        svd_view = View(directions[order], self._svd_neighbours.extended(directions).renumbered(rows).graph())
        return View(features, neighbours.renumbered(rows).graph(), svd_view, self._terms)


class CommonTexts:
    """Texts that several teachers read, each with a few others. The work on them is done once."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts
        self.fingerprint = content_hash(texts)
        self._latest: tuple[pa.Array, View] | None = None

    @cached_property
    def space(self) -> TextSpace:
        return TextSpace(self.texts)

    def view_of(self, texts: pa.Array) -> View | None:
        """None if they lack even one of the common texts, so that nothing reaches a teacher but what it was given."""
        if not self._latest or not self._latest[0].equals(texts):
            remaining = enumerate(texts)
            rows = [next((row for row, text in remaining if text == wanted), -1) for wanted in self.texts]
            if -1 in rows or len(rows) == len(texts):
                return None
            self._latest = texts, self.space.view_among(texts, rows)
        return self._latest[1]


# The teachers of a cross-validation are fitted inside trainers, whose arguments cannot carry this.
common_texts: ContextVar[CommonTexts | None] = ContextVar("common_texts", default=None)


def text_view(texts: pa.Array, common: CommonTexts | None = None) -> View:
    """TF-IDF of words and word pairs, and of the runs of characters inside words."""
    return (common and common.view_of(texts)) or _own_view(texts)


@memoize
def _own_view(texts: pa.Array) -> View:
    return TextSpace(texts).view


# Who shared


def audience_views(audiences: AudienceData) -> dict[str, View]:
    """A view for each kind of knowledge about the users, by its name."""
    found = {}
    if audiences.ids is not None:
        ids = audiences.ids.compact()
        shares = memberships(ids)
        in_order, places = _in_fixed_order(shares)
        found[USER_IDS] = _share_view(in_order).take(places)
        if audiences.encoder is not None:
            found[USER_VECTORS] = _user_vector_view(shares, ids.user_ids, audiences.encoder)
    for name, writers in audiences.texts.items():
        read = writers.first(reading_limits(len(writers)).users).compact()
        found[name] = user_text_view(memberships(read), read.texts)
    return found


def memberships(audiences: Audiences) -> csr_matrix:
    """The 0/1 matrix of articles by users."""
    matrix = audiences.matrix()
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


def _in_fixed_order(shares: csr_matrix) -> tuple[csr_matrix, np.ndarray]:
    """The audiences, sorted by who is in them, and each one's place. A shuffled control then has the same view."""
    order = np.argsort(shares @ np.random.default_rng(0).random(shares.shape[1]), kind="stable")
    return shares[order], np.argsort(order)


@memoize
def _share_view(shares: csr_matrix) -> View:
    """Articles are close if the same users shared them."""
    weighted, activity = _weighted_shares(shares)
    members = weighted.sign()
    plain = unit_rows(members.copy())
    svd_view = _vector_view(_projection(plain, activity, SHARE_COMPONENTS)(plain))
    graph = find_neighbours(weighted, SHARE_NEIGHBOURS).graph(power=1)
    return View(members, graph, svd_view)


def share_graph(audiences: Audiences) -> csr_matrix:
    """The graph of the view of who shared, alone."""
    in_order, places = _in_fixed_order(memberships(audiences.compact()))
    weighted, _ = _weighted_shares(in_order)
    return find_neighbours(weighted, SHARE_NEIGHBOURS).graph(power=1)[places][:, places]


def _weighted_shares(shares: csr_matrix) -> tuple[csr_matrix, np.ndarray]:
    """The shares of those who shared twice or more, and how many each has. Only they can link articles.

    A share counts for less in a large audience, and from a user who shares much.
    """
    activity = shares.getnnz(axis=0)
    weighted = shares[:, activity > 1]
    activity = activity[activity > 1]
    weighted.data *= np.repeat(shares.getnnz(axis=1).clip(min=1) ** AUDIENCE_SIZE_POWER, weighted.getnnz(axis=1))
    weighted.data *= ((activity - 1) ** USER_ACTIVITY_POWER)[weighted.indices]
    return weighted, activity


# What they wrote


class Reading(NamedTuple):
    """How much of its users' text is read for one article."""

    users: int
    characters: int  # of each user


def reading_limits(articles: int) -> Reading:
    return Reading(10, 200) if is_large(articles) else Reading(100, 1000)


@memoize
def user_text_view(members: csr_matrix, texts: pa.Array) -> View:
    """TF-IDF of the audience's words, each counted once for a user."""
    articles = members.shape[0]
    longest = reading_limits(articles).characters

    def count_words(rows: slice) -> csr_matrix:
        writers, block = compact(members[rows])
        return block @ word_sets(pc.utf8_slice_codeunits(texts.take(writers), 0, longest).fill_null(""))

    block_size = 1 + WRITERS * articles // (members.nnz + 1)
    counts = vstack(list(in_blocks(count_words, articles, block_size, "Reading users' texts")))
    occurrences = np.zeros(WORD_COLUMNS, np.int32)
    np.add.at(occurrences, counts.indices, np.int32(1))
    counts = counts[:, occurrences > 1]
    occurrences = occurrences[occurrences > 1]
    features = weigh(counts, smooth_idf(articles, occurrences))
    return View(features, find_neighbours(features[:, searchable(occurrences, articles)]).graph())


# Vectors


def encoded_users(encode: Callable[[list[str]], Any], users: list[str]) -> np.ndarray:
    """(users, D), in a new array. A user whom the encoder does not know (all -1) gets zeros."""
    vectors = np.array(encode(users), np.float32)
    if vectors.ndim != 2 or len(vectors) != len(users) or not np.isfinite(vectors).all():
        raise InputError(
            f"The users' `encode` must give one row of finite numbers for each user. For {len(users)} users it gave "
            f"the shape {vectors.shape}, or NaN. Mark an unknown user with a row of -1."
        )
    vectors[~has_vector(vectors)] = 0
    return vectors


def _user_vector_view(shares: csr_matrix, user_ids: pa.Array, encoder: Encoder) -> View:
    """The mean direction of the audience's vectors. Users whom the encoder does not know (all -1) are left out."""
    total = np.zeros((shares.shape[0], 1), np.float32)
    for users in blocks(len(user_ids), max(ENCODED, len(user_ids) // 16)):
        vectors = encoded_users(encoder.encode, user_ids[users].to_pylist())
        total = total + matmul(shares[:, users], unit_rows(vectors))
    return dense_view(total)


def _vector_view(vectors: np.ndarray) -> View:
    """The directions of the vectors from their mean. A row of zeros stands for an article that has none."""
    features = _centred_directions(vectors, _mean_direction(vectors))
    return View(features, find_neighbours(features).graph())


dense_view = memoize(_vector_view)


def _mean_direction(vectors: np.ndarray) -> np.ndarray:
    """The mean of the rows that are not zero, each at length 1."""
    return unit_rows(vectors.copy()).sum(0, dtype=np.float64) / max(vectors.any(1).sum(), 1)


def _centred_directions(vectors: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Rows of length 1 that point from `centre` to each vector's direction. Rows of zeros stay."""
    directions = unit_rows(vectors.copy())
    np.subtract(directions, centre, out=directions, where=vectors.any(1, keepdims=True))
    return unit_rows(directions, 1e-4)


def _projection(features: csr_matrix | Terms, counts: np.ndarray, size: int) -> Callable[[Any], np.ndarray]:
    """From rows like these to their `size` leading components. `counts` says in how many rows each column occurs."""
    articles = features.shape[0]
    columns = commonest(counts, MAX_SVD_COLUMNS)
    rng = np.random.default_rng(0)
    sample = rng.permutation(articles)[
        : 1 + np.clip(1000 * articles, *SVD_ENTRIES) * articles // (int(counts.sum()) + 1)
    ]
    axes = leading_axes(features[np.sort(sample)][:, columns], size, rng)

    def project(matrix: csr_matrix | Terms) -> np.ndarray:
        return np.vstack(by_blocks(matrix, lambda rows: matmul(rows[:, columns], axes), "Projecting articles"))

    return project
