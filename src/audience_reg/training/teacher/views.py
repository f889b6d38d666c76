"""What the teacher sees of each article: a vector and a list of close articles. Here, from its audience."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix
from sklearn.preprocessing import normalize

from audience_reg.data import Audiences, parse_audiences
from audience_reg.data.audience_data import USER_IDS, USER_VECTORS, AudienceData, Encoder
from audience_reg.errors import InputError
from audience_reg.features import smooth_idf, weigh
from audience_reg.parallel import blocks, in_blocks
from audience_reg.storage.memo import memoize
from audience_reg.training.teacher import tuning
from audience_reg.training.teacher.neighbours import is_large, neighbour_graph, normalised, searchable
from audience_reg.training.teacher.sparse import column_filter, matmul, stacked
from audience_reg.training.teacher.svd import components
from audience_reg.training.teacher.terms import WORD_COLUMNS, tally, word_sets

Matrix = TypeVar("Matrix", np.ndarray, csr_matrix)

ENCODED = 65_536  # users whose vectors are asked for at once
WRITERS = 8192  # users whose texts are read at once


@dataclass(frozen=True)
class View:
    """`features` (n, D) has rows of length 1 or 0. `graph` (n, n) is symmetric, and its weights sum to 1 or 0.

    In a sparse view, rare words or users make the links. Its `svd_view` is the view through the matrix's leading
    components, where the common ones count.
    """

    features: Any  # an array, a sparse matrix, or `Terms`
    graph: csr_matrix
    svd_view: "View | None" = None


def audience_views(audiences: AudienceData) -> dict[str, View]:
    """A view for each kind of knowledge about the users, by its name."""
    found = {}
    if audiences.ids is not None:
        shares, user_ids = memberships(audiences.ids, "audiences", len(audiences.ids))
        found[USER_IDS] = share_view(shares)
        if audiences.encoder is not None:
            found[USER_VECTORS] = user_vector_view(shares, user_ids, audiences.encoder)
    for name, writers in audiences.texts.items():
        found[name] = user_text_view(*memberships(writers, name, len(writers), words=True))
    return found


def memberships(
    audiences: Audiences | Sequence[Sequence[str]], name: str, articles: int, *, words: bool = False
) -> tuple[csr_matrix, pa.Array]:
    """The 0/1 matrix of articles by users, and those users' ids or, with `words`, their texts."""
    parsed = parse_audiences(audiences, name, texts=words)
    if words:
        parsed = parsed.first(reading_limits(articles).users)
    parsed = parsed.compact()
    matrix = parsed.matrix()
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix, parsed.texts if words else parsed.user_ids


# Who shared


@memoize
def share_view(shares: csr_matrix) -> View:
    """Articles are close if the same users shared them."""
    repeated, counts = _repeated_columns(shares)
    svd_view = vector_view(components(_unit(repeated), counts, tuning.SHARE_COMPONENTS).vectors)
    weighted = _weighted_shares(shares)
    return View(_unit(weighted), neighbour_graph(weighted, tuning.SHARE_NEIGHBOURS, power=1), svd_view)


def share_graph(audiences: Audiences) -> csr_matrix:
    """The graph of `share_view` alone."""
    shares, _ = memberships(audiences, "audiences", len(audiences))
    return neighbour_graph(_weighted_shares(shares), tuning.SHARE_NEIGHBOURS, power=1)


def _weighted_shares(shares: csr_matrix) -> csr_matrix:
    """A share counts for less in a large audience, and from a user who shares much."""
    audience_sizes = np.diff(shares.indptr).clip(min=1)
    weighted, activity = _repeated_columns(shares)
    by_article = (audience_sizes**tuning.AUDIENCE_SIZE_POWER).astype(np.float32)
    by_user = ((activity - 1.0) ** tuning.USER_ACTIVITY_POWER).astype(np.float32)
    weighted.data = np.repeat(by_article, np.diff(weighted.indptr)) * by_user[weighted.indices]
    return weighted


def _repeated_columns(matrix: csr_matrix) -> tuple[csr_matrix, np.ndarray]:
    """Only what occurs in two articles can link them. Returns those columns, and in how many articles each is."""
    counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    return column_filter(counts > 1)(matrix), counts[counts > 1]


# What they wrote


def reading_limits(articles: int) -> tuning.Reading:
    """Of how many of an article's users the text is read, and how many characters of each."""
    return tuning.LARGE_CORPUS_READING if is_large(articles) else tuning.USUAL_READING


def characters_read(writers: Audiences) -> int:
    """How much of these users' texts the teacher reads."""
    users, longest = reading_limits(len(writers))
    lengths = pc.binary_length(writers.texts).fill_null(0).to_numpy().clip(max=longest)
    return int(lengths[writers.first(users).indices].sum())


@memoize
def user_text_view(members: csr_matrix, texts: pa.Array) -> View:
    """TF-IDF of the audience's words, each counted once for a user."""
    articles = members.shape[0]
    longest = reading_limits(articles).characters

    def count_words(rows: slice) -> csr_matrix:
        block = members[rows]
        writers, places = np.unique(block.indices, return_inverse=True)
        words = word_sets(pc.utf8_slice_codeunits(texts.take(writers), 0, longest).fill_null(""))
        return csr_matrix((block.data, places, block.indptr), (block.shape[0], len(writers))) @ words

    block_size = 1 + WRITERS * articles // (members.nnz + 1)
    counted = list(in_blocks(count_words, articles, block_size, "Reading users' texts"))
    occurrences = np.zeros(WORD_COLUMNS, np.int32)
    for block in counted:
        tally(occurrences, block.indices)
    repeated_columns = column_filter(occurrences > 1)
    occurrences = occurrences[occurrences > 1]
    idf = smooth_idf(articles, occurrences)
    for number, block in enumerate(counted):  # in place, so that one copy is held
        counted[number] = weigh(repeated_columns(block), idf)
    features = stacked(counted)
    del counted

    rare = column_filter(searchable(occurrences, articles))(features)
    return View(features, neighbour_graph(rare, tuning.NEIGHBOURS, tuning.SIMILARITY_POWER))


# Vectors


def user_vector_view(shares: csr_matrix, user_ids: pa.Array, encoder: Encoder) -> View:
    """The mean direction of the audience's vectors. Users whom the encoder does not know (all -1) are left out."""
    total = np.zeros((shares.shape[0], 1), np.float32)
    quarter = max(ENCODED, len(user_ids) // 4 + 1)  # of all users' vectors is held at a time
    for users in blocks(len(user_ids), quarter):
        ids = user_ids[users]
        vectors = np.vstack([_user_directions(encoder, ids[block]) for block in blocks(len(ids), ENCODED)])
        total = total + matmul(shares[:, users], vectors)
    return dense_view(total)


def _user_directions(encoder: Encoder, ids: pa.Array) -> np.ndarray:
    vectors = np.asarray(encoder.encode(ids.to_pylist()), dtype=np.float32)
    if vectors.ndim != 2 or len(vectors) != len(ids) or not np.isfinite(vectors).all():
        raise InputError(
            f"user_vectors.encode must give one row of finite numbers for each user. For {len(ids)} users it gave "
            f"the shape {vectors.shape}, or NaN. Mark an unknown user with a row of -1."
        )
    return _unit(vectors) * (vectors != -1).any(1, keepdims=True)


def vector_view(vectors: np.ndarray) -> View:
    """The directions of the vectors from their mean. A row of zeros stands for an article that has none."""
    features = centred_directions(vectors, mean_direction(vectors))
    return View(features, neighbour_graph(features, tuning.NEIGHBOURS, tuning.SIMILARITY_POWER))


dense_view = memoize(vector_view)


def mean_direction(vectors: np.ndarray) -> np.ndarray:
    """The mean of the rows that are not zero, each at length 1."""
    total = _unit(vectors).astype(np.float32, copy=False).sum(0, dtype=np.float64)
    return total / max(vectors.any(1).sum(), 1)


def centred_directions(vectors: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Rows of length 1 that point from `centre` to each vector's direction. Rows of zeros stay."""
    directions = _unit(vectors).astype(np.float32, copy=False)
    directions -= centre
    is_more_than_rounding = np.einsum("nd,nd->n", directions, directions) > 1e-8
    directions *= (vectors.any(1) & is_more_than_rounding)[:, None]
    return _unit(directions)


def joint_graph(first: csr_matrix, second: csr_matrix) -> csr_matrix:
    """A third of the weight for each graph's links, and a third for the links on which both agree."""
    return first + (second + normalised(first.multiply(second).sqrt()))


def _unit(rows: Matrix) -> Matrix:
    return normalize(rows) if rows.shape[1] else rows
