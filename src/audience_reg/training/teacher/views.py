"""What the teacher sees of each article: a vector and a list of close articles, from its text or from its audience."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import linalg
from scipy.sparse import csr_matrix
from sklearn.preprocessing import normalize

from audience_reg.data import Audiences, parse_audiences
from audience_reg.data.audience_data import Encoder
from audience_reg.errors import InputError
from audience_reg.features import smooth_idf, weigh
from audience_reg.parallel import in_blocks
from audience_reg.storage.memo import memoize
from audience_reg.training.teacher import tuning
from audience_reg.training.teacher.neighbours import is_large, neighbour_graph, normalised, searchable
from audience_reg.training.teacher.sparse import column_filter, matmul, stacked
from audience_reg.training.teacher.terms import WORD_COLUMNS, Terms, tally, word_sets

MAX_HELD_TERMS = 40_000_000  # a larger TF-IDF matrix is built anew, block by block, whenever it is read
ENCODED = 65_536  # users whose vectors are asked for at once
WRITERS = 8192  # users whose texts are read at once
SVD_ENTRIES = 6_000_000  # the most of a matrix from which its components are found,
SVD_COLUMNS = 2**16  # and the most of its columns


def reading_limits(articles: int) -> tuning.Reading:
    """Of how many of an article's users the text is read, and how many characters of each."""
    return tuning.LARGE_CORPUS_READING if is_large(articles) else tuning.USUAL_READING


def characters_read(audiences: Audiences | Sequence[Sequence[str]]) -> int:
    """How much of these users' texts the teacher reads. Plain lists count as 0: they take more than their view will."""
    if not isinstance(audiences, Audiences) or audiences.texts is None:
        return 0
    users, longest = reading_limits(len(audiences))
    lengths = pc.binary_length(audiences.texts).fill_null(0).to_numpy().clip(max=longest)
    return int(lengths[audiences.first(users).indices].sum())


@dataclass(frozen=True)
class View:
    """`features` (n, D) has rows of length 1 or 0. `graph` (n, n) is symmetric, and its weights sum to 1 or 0.

    In a sparse view, rare words or users make the links. Its `svd_view` is the view through the matrix's leading
    components, where the common ones count.
    """

    features: Any  # an array, a sparse matrix, or `Terms`
    graph: csr_matrix
    svd_view: "View | None" = None


@memoize
def text_view(texts: pa.Array) -> View:
    """TF-IDF of words and word pairs, and of the runs of 2 to 5 characters inside words."""
    terms = Terms(texts, (4, 4)) if is_large(len(texts)) else Terms(texts)  # one length is a third of the work
    features = terms[np.arange(len(texts))] if terms.counts.sum() <= MAX_HELD_TERMS else terms
    rare = column_filter(searchable(terms.counts, len(texts)))
    blocks = in_blocks(lambda rows: rare(features[rows]), len(texts), terms.block, "Weighing terms")
    graph = neighbour_graph(stacked(blocks), tuning.NEIGHBOURS, tuning.SIMILARITY_POWER)
    return View(features, graph, vector_view(components(features, terms.counts, tuning.TEXT_COMPONENTS)))


@memoize
def share_view(shares: csr_matrix) -> View:
    """Articles are close if the same users shared them. A user who shares much says less about each pair."""
    sizes = np.diff(shares.indptr).clip(min=1)
    shares, counts = _repeated_columns(shares)
    svd_view = vector_view(components(_unit(shares), counts, tuning.SHARE_COMPONENTS))
    shares.data = np.repeat((sizes**tuning.AUDIENCE_SIZE_POWER).astype(np.float32), np.diff(shares.indptr))
    shares.data *= ((counts - 1.0) ** tuning.USER_ACTIVITY_POWER).astype(np.float32)[shares.indices]
    return View(_unit(shares), neighbour_graph(shares, tuning.SHARE_NEIGHBOURS, power=1), svd_view)


@memoize
def user_text_view(members: csr_matrix, texts: pa.Array) -> View:
    """TF-IDF of the audience's words, each counted once for a user."""
    articles = members.shape[0]
    longest = reading_limits(articles).characters
    columns = np.zeros(WORD_COLUMNS, np.int32)

    def count(rows: slice) -> csr_matrix:
        part = members[rows]
        writers, places = np.unique(part.indices, return_inverse=True)
        words = word_sets(pc.utf8_slice_codeunits(texts.take(writers), 0, longest).fill_null(""))
        return csr_matrix((part.data, places, part.indptr), (part.shape[0], len(writers))) @ words

    parts = list(in_blocks(count, articles, 1 + WRITERS * articles // (members.nnz + 1), "Reading users' texts"))
    for part in parts:
        tally(columns, part.indices)
    repeated = column_filter(columns > 1)
    counts = columns[columns > 1]
    idf = smooth_idf(articles, counts)
    for number, part in enumerate(parts):
        parts[number] = weigh(repeated(part), idf)
    features = stacked(parts)
    del parts
    return View(
        features,
        neighbour_graph(
            column_filter(searchable(counts, articles))(features), tuning.NEIGHBOURS, tuning.SIMILARITY_POWER
        ),
    )


def user_vector_view(shares: csr_matrix, user_ids: pa.Array, encoder: Encoder) -> View:
    """The mean direction of the audience's vectors. Users whom the encoder does not know (all -1) are left out."""
    total = np.zeros((shares.shape[0], 1), np.float32)
    step = max(ENCODED, len(user_ids) // 4 + 1)
    for first in range(0, len(user_ids), step):  # a quarter of all users' vectors is held at a time
        ids = user_ids[first : first + step]
        vectors = np.vstack(
            [_directions(encoder, ids[start : start + ENCODED]) for start in range(0, len(ids), ENCODED)]
        )
        total = total + matmul(shares[:, first : first + step], vectors)
    return dense_view(total)


def _directions(encoder: Encoder, ids: pa.Array) -> np.ndarray:
    vectors = np.asarray(encoder.encode(ids.to_pylist()), dtype=np.float32)
    if vectors.ndim != 2 or len(vectors) != len(ids) or not np.isfinite(vectors).all():
        raise InputError(
            f"user_vectors.encode must give one row of finite numbers for each user. For {len(ids)} users it gave "
            f"the shape {vectors.shape}, or NaN. Mark an unknown user with a row of -1."
        )
    return _unit(vectors) * (vectors != -1).any(1, keepdims=True)


def vector_view(vectors: np.ndarray) -> View:
    """The directions of the vectors from their mean. A row of zeros stands for an article that has none."""
    features = _unit(vectors).astype(np.float32, copy=False)
    present = vectors.any(1, keepdims=True)
    features -= features.sum(0, dtype=np.float64) / max(present.sum(), 1)
    features *= present & (np.einsum("nd,nd->n", features, features) > 1e-8)[:, None]  # what is left may be rounding
    features = _unit(features)
    return View(features, neighbour_graph(features, tuning.NEIGHBOURS, tuning.SIMILARITY_POWER))


dense_view = memoize(vector_view)


def components(features: Any, counts: np.ndarray, size: int) -> np.ndarray:
    """(n, `size` or fewer): the rows along their leading singular vectors, by a randomised SVD of a sample."""
    rng = np.random.default_rng(0)
    articles = features.shape[0]
    if not len(counts):
        return np.zeros((articles, 1), np.float32)
    chosen = np.zeros(len(counts), bool)
    chosen[np.argsort(-counts, kind="stable")[:SVD_COLUMNS]] = True
    common = column_filter(chosen)
    step = max(1, int(SVD_ENTRIES * articles / counts.sum()))
    sample = common(features[np.sort(rng.permutation(articles)[:step])])
    transposed = sample.T.tocsr()
    basis = rng.standard_normal((sample.shape[0], size + 16), np.float32)
    for _ in range(3):
        basis = linalg.qr(matmul(sample, matmul(transposed, basis)), mode="economic", check_finite=False)[0]
    axes = matmul(transposed, basis)
    squares, rotation = np.linalg.eigh((axes.T @ axes).astype(np.float64))
    kept = np.flatnonzero(squares > 1e-5 * squares[-1])[::-1][:size]
    axes = axes @ (rotation[:, kept] / np.sqrt(squares[kept])).astype(np.float32)
    if step >= articles:
        return matmul(sample, axes)
    blocks = in_blocks(
        lambda rows: matmul(common(features[rows]), axes), articles, step // 8 + 1, "Projecting articles"
    )
    return np.vstack(list(blocks))


def memberships(
    audiences: Audiences | Sequence[Sequence[str]], name: str, articles: int, *, words: bool = False
) -> tuple[csr_matrix, pa.Array]:
    """The 0/1 matrix of articles by users, and those users' ids or, with `words`, their texts."""
    if len(audiences) != articles:
        raise InputError(f"{name} has {len(audiences)} entries for {articles} articles. Give one for each, even if [].")
    parsed = parse_audiences(audiences, name, texts=words)
    matrix = parsed.matrix()
    values: pa.Array = parsed.texts if words else parsed.user_ids
    if words:
        places = np.arange(matrix.nnz) - np.repeat(matrix.indptr[:-1], np.diff(matrix.indptr))
        matrix.data[places >= reading_limits(articles).users] = 0
        matrix.eliminate_zeros()
    matrix.sum_duplicates()
    matrix.data[:] = 1
    used = np.bincount(matrix.indices, minlength=matrix.shape[1]) > 0
    return (matrix, values) if used.all() else (matrix[:, used], values.filter(used))


def joint_graph(first: csr_matrix, second: csr_matrix) -> csr_matrix:
    """A third of the weight for each graph's links, and a third for the links on which both agree."""
    return first + (second + normalised(first.multiply(second).sqrt()))


def _repeated_columns(matrix: csr_matrix) -> tuple[csr_matrix, np.ndarray]:
    """Only what occurs in two articles can link them. Returns those columns, and in how many articles each is."""
    counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    return column_filter(counts > 1)(matrix), counts[counts > 1]


def _unit(rows: Any) -> Any:
    return normalize(rows) if rows.shape[1] else rows
