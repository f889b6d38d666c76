"""Link each article to those most like it, at a cost that grows in line with their number."""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from audience_reg.parallel import in_blocks, kernel, single_threaded_blas
from audience_reg.training.teacher.sparse import column_filter

MAX_EXACT = 30_000  # articles; among more, vectors are searched through an index, and each has half the links
MAX_PART = 65_536  # articles in one index
MAX_PRODUCTS = 2e8  # multiplications that the search of a sparse matrix may take,
PRODUCTS_PER_ARTICLE = 5000  # or this many for each article if that is more
INDEX: dict[str, Any] = {"connectivity": 8, "expansion_add": 24, "expansion_search": 16}
BLOCK = 2**21  # similarities held at once


def is_large(articles: int) -> bool:
    return articles > MAX_EXACT


def neighbour_graph(features: Any, size: int, power: int) -> csr_matrix:
    """Link each article to the `size` with the largest dot product, weighted by that product to the `power`."""
    articles = features.shape[0]
    size = (size + 1) // 2 if is_large(articles) else size
    shuffle = np.random.default_rng(0).permutation(articles)  # ties must not follow the rows, often sorted by label
    nearest = np.zeros((articles, size), np.int32)
    products = np.zeros((articles, size), np.float32)
    search = _search_index if is_large(articles) else _search_all
    if sparse.issparse(features):
        search = _search_sparse
    search(features[shuffle].astype(np.float32, copy=False), nearest, products)
    back = np.argsort(shuffle)
    offsets = np.arange(articles + 1) * size
    columns = shuffle.astype(np.int32)[nearest[back].ravel()]
    graph = csr_matrix((products[back].ravel() ** power, columns, offsets), (articles, articles))
    graph.eliminate_zeros()
    graph.sort_indices()
    return normalised(graph + graph.T)


def normalised(graph: csr_matrix) -> csr_matrix:
    """Scale the weights, in place, to sum to 1."""
    graph.data /= graph.data.sum(dtype=np.float64) or 1
    return graph


def searchable(counts: np.ndarray, articles: int) -> np.ndarray:
    """Which columns to search. One that is in k articles costs k² products, and the commonest say the least."""
    sizes = np.bincount(counts, minlength=1)
    costs = np.cumsum(sizes * np.arange(len(sizes)) ** 2.0)
    budget = max(MAX_PRODUCTS, PRODUCTS_PER_ARTICLE * articles)
    limit = int((costs <= budget).sum())
    kept = counts < limit
    kept[np.flatnonzero(counts == limit)[: int((budget - costs[limit - 1]) // limit**2)]] = True
    return kept


def _search_sparse(vectors: csr_matrix, nearest: np.ndarray, products: np.ndarray) -> None:
    kept = searchable(np.bincount(vectors.indices, minlength=vectors.shape[1]), vectors.shape[0])
    by_row = vectors if kept.all() else column_filter(kept)(vectors)
    rows, columns = ((matrix.indptr, matrix.indices, matrix.data) for matrix in (by_row, by_row.tocsc()))

    def work(block: slice) -> None:
        _best_of_sparse(rows, columns, block.start, block.stop, nearest, products)

    list(in_blocks(work, len(nearest), max(256, len(nearest) // 200), "Finding neighbours"))


def _search_all(vectors: np.ndarray, nearest: np.ndarray, products: np.ndarray) -> None:
    def work(block: slice) -> None:
        _best_of_dense(vectors[block] @ vectors.T, block.start, nearest, products)

    with single_threaded_blas(len(vectors)):
        list(in_blocks(work, len(nearest), max(1, BLOCK // len(nearest)), "Finding neighbours"))


def _search_index(vectors: np.ndarray, nearest: np.ndarray, products: np.ndarray) -> None:
    """Approximate search in USearch's HNSW graph, within random parts of the corpus.

    Parts keep the cost linear, and let every core build an index: threads that shared one would build another graph
    each time.
    """
    from usearch.index import Index

    factors = np.random.default_rng(0).integers(2**32, size=vectors.shape[1], dtype=np.uint32) | 1

    def work(part: slice) -> None:
        rows = part.start + np.flatnonzero(vectors[part].any(1))
        if len(rows) < 2:
            return
        queries = vectors[rows]
        index = Index(ndim=vectors.shape[1], metric="cos", dtype="i8", **INDEX)
        # Equal vectors would fill each other's places in the graph and cut it apart, so one stands for all.
        distinct = np.sort(np.unique(queries.view(np.uint32) @ factors, return_index=True)[1])
        index.add(rows[distinct], queries[distinct], threads=1)
        found: Any = index.search(queries, nearest.shape[1] + 1, threads=1)
        keys = found.keys.astype(np.int64)
        others = (np.arange(keys.shape[1]) < found.counts[:, None]) & (keys != rows[:, None])
        closeness = np.where(others, 1 - found.distances, 0).clip(min=0)
        best = np.argsort(closeness, axis=1, kind="stable")[:, 1:]
        nearest[rows], products[rows] = (np.take_along_axis(one, best, 1) for one in (keys * others, closeness))

    parts = 2 * math.ceil(len(vectors) / (2 * MAX_PART))
    list(in_blocks(work, len(vectors), math.ceil(len(vectors) / parts), "Finding neighbours"))


@kernel
def _offer(nearest: np.ndarray, products: np.ndarray, other: int, product: float) -> None:
    """Put an article in its place in a list that runs from the least close to the closest."""
    place = 0
    while place + 1 < len(products) and products[place + 1] < product:
        nearest[place] = nearest[place + 1]
        products[place] = products[place + 1]
        place += 1
    nearest[place] = other
    products[place] = product


@kernel
def _best_of_dense(block: np.ndarray, start: int, nearest: np.ndarray, products: np.ndarray) -> None:
    for row in range(start, start + len(block)):
        totals = block[row - start]
        least = np.float32(0)
        # Each row starts its scan after itself, so that among many equals no few are everyone's choice.
        for first, last in ((row + 1, len(totals)), (0, row)):
            for other in range(first, last):
                if totals[other] > least:
                    _offer(nearest[row], products[row], other, totals[other])
                    least = products[row, 0]


@kernel
def _best_of_sparse(rows: Any, columns: Any, start: int, stop: int, nearest: np.ndarray, products: np.ndarray) -> None:
    """`rows` and `columns` are the arrays of one matrix in CSR and in CSC. Its entries must be positive."""
    (indptr, indices, data) = rows
    (bounds, holders, weights) = columns
    totals = np.zeros(len(nearest), np.float32)
    met = np.empty(len(nearest) + 1, np.int32)
    for row in range(start, stop):
        count = 0
        least = np.float32(0)
        for entry in range(indptr[row], indptr[row + 1]):
            weight = data[entry]
            for place in range(np.uint64(bounds[indices[entry]]), np.uint64(bounds[indices[entry] + 1])):
                other = np.uint32(holders[place])
                met[np.uint32(count)] = other
                count += totals[other] == 0
                totals[other] += weight * weights[place]
        for index in range(count):
            found = met[index]
            if totals[found] > least and found != row:
                _offer(nearest[row], products[row], found, totals[found])
                least = products[row, 0]
            totals[found] = 0
