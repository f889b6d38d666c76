"""Link each article to those most like it, at a cost that grows in line with their number."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from audience_reg.parallel import blocks, in_blocks, kernel, single_threaded_blas
from audience_reg.training.teacher.terms import Arrays

NEIGHBOURS = 20  # links of each article in a graph of texts or vectors
SIMILARITY_POWER = 3  # such a link weighs its similarity to this power, so that near articles count for far more
MAX_EXACT = 30_000  # articles; among more, vectors are searched through an index, and each has half the links
MAX_INDEXED = 65_536  # articles in one index
MAX_PRODUCTS = 2e8  # multiplications that the search of a sparse matrix may take,
PRODUCTS_PER_ARTICLE = (5000, 20_000)  # but for each article at least and at most so many
INDEX: dict[str, Any] = {"connectivity": 8, "expansion_add": 24, "expansion_search": 16}
BLOCK = 2**21  # similarities held at once


class Neighbours(NamedTuple):
    """For each article a row of others, from the least close to the closest. A product of 0 marks an empty place."""

    nearest: np.ndarray  # (n, size) numbers of articles
    products: np.ndarray  # (n, size) dot products with them

    def renumbered(self, numbers: np.ndarray) -> "Neighbours":
        """With article i as article `numbers[i]`."""
        order = np.argsort(numbers)
        return Neighbours(numbers.astype(np.int32)[self.nearest[order]], self.products[order])

    def extended(self, features: np.ndarray | csr_matrix) -> "Neighbours":
        """With the further articles at the end of `features`, as a search of all would find them."""
        earlier = len(self.nearest)
        articles = features.shape[0]
        nearest, products = (np.pad(array, ((0, articles - earlier), (0, 0))) for array in self)
        for block in blocks(articles - earlier, max(1, BLOCK // articles)):
            found = features @ features[earlier + block.start : earlier + block.stop].T
            found = found.toarray() if sparse.issparse(found) else found
            _best_of_dense(found.T.copy(), earlier + block.start, 0, nearest, products)
            _best_of_dense(found[:earlier], 0, earlier + block.start, nearest, products)
        return Neighbours(nearest, products)

    def graph(self, power: int = SIMILARITY_POWER) -> csr_matrix:
        """A symmetric graph, whose links weigh their products to the `power`."""
        articles, size = self.nearest.shape
        offsets = np.arange(articles + 1) * size
        graph = csr_matrix((self.products.ravel() ** power, self.nearest.flatten(), offsets), (articles, articles))
        graph.eliminate_zeros()
        graph.sort_indices()
        return normalised(graph + graph.T)


def is_large(articles: int) -> bool:
    return articles > MAX_EXACT


def find_neighbours(features: np.ndarray | csr_matrix, size: int = NEIGHBOURS) -> Neighbours:
    """For each article, the `size` others with the largest dot product."""
    articles = features.shape[0]
    if is_large(articles):
        size = (size + 1) // 2
    shuffle = np.random.default_rng(0).permutation(articles)  # ties must not follow the rows, often sorted by label
    shuffled = features[shuffle].astype(np.float32, copy=False)
    found = Neighbours(np.zeros((articles, size), np.int32), np.zeros((articles, size), np.float32))
    if sparse.issparse(features):
        _search_sparse(shuffled, found)
    elif is_large(articles):
        _search_index(shuffled, found)
    else:
        _search_all(shuffled, found)
    return found.renumbered(shuffle)


def normalised(graph: csr_matrix) -> csr_matrix:
    """Scale the weights, in place, so that their sizes sum to 1."""
    graph.data /= abs(graph.data).sum(dtype=np.float64) or 1
    return graph


def searchable(counts: np.ndarray, articles: int) -> np.ndarray:
    """The columns to search. One that is in k articles costs k² products, and the commonest say the least."""
    order = np.argsort(counts, kind="stable")
    is_affordable = np.cumsum(counts[order] ** 2.0) <= np.clip(
        MAX_PRODUCTS, *np.multiply(PRODUCTS_PER_ARTICLE, articles)
    )
    return np.sort(order[is_affordable])


def _search_sparse(vectors: csr_matrix, found: Neighbours) -> None:
    articles = vectors.shape[0]
    vectors = vectors[:, searchable(vectors.getnnz(axis=0), articles)]
    by_row, by_column = ((matrix.data, matrix.indices, matrix.indptr) for matrix in (vectors, vectors.tocsc()))

    def search(block: slice) -> None:
        _best_of_sparse(by_row, by_column, block.start, block.stop, *found)

    list(in_blocks(search, articles, max(256, articles // 200), "Finding neighbours"))


def _search_all(vectors: np.ndarray, found: Neighbours) -> None:
    def search(block: slice) -> None:
        _best_of_dense(vectors[block] @ vectors.T, block.start, 0, *found)

    with single_threaded_blas(len(vectors)):
        list(in_blocks(search, len(vectors), max(1, BLOCK // len(vectors)), "Finding neighbours"))


def _search_index(vectors: np.ndarray, found: Neighbours) -> None:
    """Approximate search in USearch's HNSW graph, within blocks of the shuffled articles.

    Blocks keep the cost linear, and let every core build an index: threads that shared one would build another graph
    each time.
    """
    from usearch.index import Index

    articles, width = vectors.shape
    hash_factors = np.random.default_rng(0).integers(2**32, size=width, dtype=np.uint32) | 1

    def search(block: slice) -> None:
        rows = block.start + np.flatnonzero(vectors[block].any(1))
        if len(rows) < 2:
            return
        queries = vectors[rows]
        # Equal vectors would fill each other's places in the graph and cut it apart, so one stands for all.
        _, distinct = np.unique(queries.view(np.uint32) @ hash_factors, return_index=True)
        distinct.sort()
        index = Index(ndim=width, metric="cos", dtype="i8", **INDEX)
        index.add(rows[distinct], queries[distinct], threads=1)

        matches: Any = index.search(queries, found.nearest.shape[1] + 1, threads=1)  # one may be the article itself
        keys = matches.keys.astype(np.int64)
        is_other = (np.arange(keys.shape[1]) < matches.counts[:, None]) & (keys != rows[:, None])
        closeness = np.where(is_other, 1 - matches.distances, 0).clip(min=0)
        best = np.argsort(closeness, axis=1, kind="stable")[:, 1:]
        found.nearest[rows] = np.take_along_axis(keys * is_other, best, 1)
        found.products[rows] = np.take_along_axis(closeness, best, 1)

    indexes = 2 * math.ceil(articles / (2 * MAX_INDEXED))
    list(in_blocks(search, articles, math.ceil(articles / indexes), "Finding neighbours"))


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
def _best_of_dense(block: np.ndarray, start: int, first_other: int, nearest: np.ndarray, products: np.ndarray) -> None:
    """`block` has the products of some articles, numbered from `start`, with others, numbered from `first_other`."""
    for row in range(start, start + len(block)):
        totals = block[row - start]
        least = products[row, 0]
        itself = max(row - first_other, -1)
        # Each row starts its scan after itself, so that among many equals no few are everyone's choice.
        for first, last in ((itself + 1, len(totals)), (0, itself)):
            for other in range(first, last):
                if totals[other] > least:
                    _offer(nearest[row], products[row], first_other + other, totals[other])
                    least = products[row, 0]


@kernel
def _best_of_sparse(
    by_row: Arrays, by_column: Arrays, start: int, stop: int, nearest: np.ndarray, products: np.ndarray
) -> None:
    """The arrays are those of one matrix in CSR and in CSC. Its entries must be positive."""
    row_weights, columns, row_starts = by_row
    column_weights, holders, column_starts = by_column
    totals = np.zeros(len(nearest), np.float32)
    met = np.empty(len(nearest) + 1, np.int32)  # the articles whose totals are not 0
    for row in range(start, stop):
        count = 0
        for entry in range(row_starts[row], row_starts[row + 1]):
            weight = row_weights[entry]
            column = columns[entry]
            # Unsigned, so that numba does not check each index for being negative.
            for place in range(np.uint64(column_starts[column]), np.uint64(column_starts[column + 1])):
                other = np.uint32(holders[place])
                met[np.uint32(count)] = other
                count += totals[other] == 0  # a branch here would be mispredicted half the time
                totals[other] += weight * column_weights[place]
        least = np.float32(0)
        for found in met[:count]:
            if totals[found] > least and found != row:
                _offer(nearest[row], products[row], found, totals[found])
                least = products[row, 0]
            totals[found] = 0
