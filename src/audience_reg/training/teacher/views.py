"""What the teacher sees of each article: a vector and a list of close articles, from its text or from its audience."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from scipy.sparse import csr_matrix
from sklearn.preprocessing import normalize

from audience_reg.data import parse_audiences
from audience_reg.errors import InputError
from audience_reg.features import CHARACTERS, WORDS, counter, rarity, weigh

MAX_ARTICLE_CHARACTERS = 3000
MAX_USER_CHARACTERS = 1000
MAX_WRITERS = 100  # users of one article whose words are read
MAX_PRODUCTS = 1e9  # multiplications that one search for neighbours may take
BLOCK = 2**23  # similarities held at once


@dataclass(frozen=True)
class View:
    """`features` (n, D) has rows of length 1 or 0. `graph` (n, n) is symmetric, and its weights sum to 1 or 0."""

    features: Any
    graph: csr_matrix


def text_view(texts: Sequence[str]) -> View:
    """TF-IDF of words and word pairs, and of the runs of 2 to 5 characters inside words."""
    texts = [text[:MAX_ARTICLE_CHARACTERS] for text in texts]
    phrases, _ = _count(texts, **WORDS)
    words, vocabulary = _count(texts, token_pattern=r"\S+")
    pieces, _ = _count(vocabulary, **CHARACTERS)  # each distinct word is cut up once
    features = _unit(sparse.hstack([_tfidf(phrases), _tfidf(words @ pieces)], format="csr"))
    return View(features, neighbour_graph(features, 20, power=3))


def share_view(shares: csr_matrix) -> View:
    """Articles are close if the same users shared them. A user who shares much says less about each pair."""
    sizes = np.diff(shares.indptr).clip(min=1)
    shares, counts = _repeated_columns(shares)
    features = sparse.diags(sizes**-0.35) @ shares @ sparse.diags((counts - 1.0) ** -0.5)
    features = features.astype(np.float32)
    return View(_unit(features), neighbour_graph(features, 50, power=1))


def user_text_view(members: csr_matrix, texts: pa.Array) -> View:
    """TF-IDF of the audience's words, each counted once for a user."""
    clipped = pc.utf8_slice_codeunits(texts, 0, MAX_USER_CHARACTERS).fill_null("")
    words, _ = _count(clipped.to_pylist(), binary=True)
    features = _tfidf(members @ words)
    return View(features, neighbour_graph(features, 20, power=3))


def user_vector_view(shares: csr_matrix, user_ids: pa.Array, encoder: Any) -> View:
    """The mean direction of the audience's vectors. Users whom the encoder does not know (all -1) are left out."""
    columns, total = shares.tocsc(), np.zeros((shares.shape[0], 1), np.float32)
    for start in range(0, len(user_ids), 65_536):
        ids = user_ids[start : start + 65_536].to_pylist()
        vectors = np.asarray(encoder.encode(ids), dtype=np.float32)
        if vectors.ndim != 2 or len(vectors) != len(ids) or not np.isfinite(vectors).all():
            raise InputError(
                f"user_vectors.encode must give one row of finite numbers for each user. For {len(ids)} users it gave "
                f"the shape {vectors.shape}, or NaN. Mark an unknown user with a row of -1."
            )
        total = total + columns[:, start : start + len(ids)] @ (_unit(vectors) * (vectors != -1).any(1, keepdims=True))
    means, present = _unit(total), total.any(1, keepdims=True)
    features = _unit((means - means.sum(0) / max(present.sum(), 1)) * present).astype(np.float32)
    return View(features, neighbour_graph(features, 20, power=3))


def memberships(audiences: Any, name: str, articles: int, *, words: bool = False) -> tuple[csr_matrix, pa.Array]:
    """The 0/1 matrix of articles by users, and those users' ids or, with `words`, their texts."""
    if len(audiences) != articles:
        raise InputError(f"{name} has {len(audiences)} entries for {articles} articles. Give one for each, even if [].")
    audiences = parse_audiences(audiences, name, texts=words)
    indptr, indices, values = audiences.indptr, audiences.indices, audiences.texts if words else audiences.user_ids
    rows = np.repeat(np.arange(articles), np.diff(indptr))
    if words:
        early = np.arange(len(rows)) - indptr[rows] < MAX_WRITERS
        rows, indices = rows[early], indices[early]
    used, indices = np.unique(indices, return_inverse=True)
    matrix = csr_matrix((np.ones(len(rows), np.float32), (rows, indices)), shape=(articles, len(used)))
    return matrix.sign(), values.take(used)


def neighbour_graph(features: Any, size: int, power: int) -> csr_matrix:
    """Link each article to the `size` with the largest dot product, weighted by that product to the `power`."""
    articles = features.shape[0]
    shuffle = np.random.default_rng(0).permutation(articles)  # ties must not follow the rows, often sorted by label
    rows, columns, weights = [], [], []
    for row, (others, products) in enumerate(_products(features[shuffle])):
        keep = np.flatnonzero((others != row) & (products > 0))
        if len(keep) > size:
            keep = keep[np.argpartition(products[keep], -size)[-size:]]
        rows.append(np.full(len(keep), shuffle[row]))
        columns.append(shuffle[others[keep]])
        weights.append(products[keep] ** power)
    graph = csr_matrix((np.concatenate(weights), (np.concatenate(rows), np.concatenate(columns))), (articles,) * 2)
    graph = graph + graph.T
    return graph / (graph.sum() or 1)


def joint_graph(first: csr_matrix, second: csr_matrix) -> csr_matrix:
    """A third of the weight for each graph's links, and a third for the links on which both agree."""
    both = first.multiply(second).sqrt()
    return first + second + both / (both.sum() or 1)


def _products(features: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each row, other rows and its dot products with them."""
    articles = features.shape[0]
    step = max(1, BLOCK // articles)
    if not sparse.issparse(features):
        everyone = np.arange(articles)
        for start in range(0, articles, step):
            yield from ((everyone, row) for row in features[start : start + step] @ features.T)
        return
    # A column in k articles costs k² products. The commonest say the least, so a large corpus goes without them.
    counts = np.bincount(features.indices, minlength=features.shape[1])
    order = np.argsort(counts, kind="stable")
    features = features[:, np.sort(order[np.cumsum(counts[order] ** 2.0) <= MAX_PRODUCTS])]
    transposed = features.T.tocsr()
    for start in range(0, articles, step):
        block = features[start : start + step] @ transposed
        yield from ((block.indices[first:last], block.data[first:last]) for first, last in pairwise(block.indptr))


def _count(texts: Sequence[Any], **options: Any) -> tuple[csr_matrix, list[str]]:
    if not any(text.strip() for text in texts):
        return csr_matrix((len(texts), 0), dtype=np.float32), []
    terms = counter(**options)
    return terms.fit_transform(texts), terms.get_feature_names_out().tolist()


def _repeated_columns(matrix: csr_matrix) -> tuple[csr_matrix, np.ndarray]:
    """Only what occurs in two articles can link them. Returns those columns, and in how many articles each is."""
    counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    return matrix[:, counts > 1], counts[counts > 1]


def _tfidf(counts: csr_matrix) -> csr_matrix:
    counts, _ = _repeated_columns(counts)
    return weigh(counts, rarity(counts))


def _unit(rows: Any) -> Any:
    return normalize(rows) if rows.shape[1] else rows
