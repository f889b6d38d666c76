"""Link each article to those most like it, at a cost that grows in line with their number."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix

from audience_reg.parallel import blocks, in_blocks, kernel, single_threaded_blas
from audience_reg.training.teacher.sparse import Arrays, arrays_of, column_filter

MAX_EXACT = 30_000  # articles; among more, vectors are searched through an index, and each has half the links
MAX_INDEXED = 65_536  # articles in one index
MAX_PRODUCTS = 2e8  # multiplications that the search of a sparse matrix may take,
PRODUCTS_PER_ARTICLE = 5000  # or this many for each article if that is more
INDEX: dict[str, Any] = {"connectivity": 8, "expansion_add": 24, "expansion_search": 16}
BLOCK = 2**21  # similarities held at once


class Neighbours(NamedTuple):
    """For each article a row of others, from the least close to the closest. A product of 0 marks an empty place."""

    nearest: np.ndarray  # (n, size) numbers of articles
    products: np.ndarray  # (n, size) dot products with them

    @classmethod
    def empty(cls, articles: int, size: int) -> "Neighbours":
        return cls(np.zeros((articles, size), np.int32), np.zeros((articles, size), np.float32))

    def renumbered(self, numbers: np.ndarray) -> "Neighbours":
        """With article i as article `numbers[i]`."""
        order = np.argsort(numbers)
        return Neighbours(numbers.astype(np.int32)[self.nearest[order]], self.products[order])

    def extended(self, added: int, products_of: Callable[[slice], np.ndarray]) -> "Neighbours":
        """With more articles at the end, as a search of all would find them.

        `products_of` gives some of the added articles' products with every article, the added ones last.
        """
        earlier, size = self.nearest.shape
        found = Neighbours.empty(earlier + added, size)
        found.nearest[:earlier] = self.nearest
        found.products[:earlier] = self.products
        for block in blocks(added, max(1, BLOCK // len(found.nearest))):
            products = np.ascontiguousarray(products_of(block), np.float32)
            _best_of_dense(products, earlier + block.start, *found)
            _offer_to_earlier(products[:, :earlier], earlier + block.start, *found)
        return found

    def graph(self, power: int) -> csr_matrix:
        """A symmetric graph, whose links weigh their products to the `power`."""
        articles, size = self.nearest.shape
        offsets = np.arange(articles + 1) * size
        graph = csr_matrix((self.products.ravel() ** power, self.nearest.flatten(), offsets), (articles, articles))
        graph.eliminate_zeros()
        graph.sort_indices()
        return normalised(graph + graph.T)


def is_large(articles: int) -> bool:
    return articles > MAX_EXACT


def find_neighbours(features: np.ndarray | csr_matrix, size: int) -> Neighbours:
    """For each article, the `size` others with the largest dot product."""
    articles = features.shape[0]
    if is_large(articles):
        size = (size + 1) // 2
    shuffle = np.random.default_rng(0).permutation(articles)  # ties must not follow the rows, often sorted by label
    shuffled = features[shuffle].astype(np.float32, copy=False)
    found = Neighbours.empty(articles, size)
    if sparse.issparse(features):
        _search_sparse(shuffled, found)
    elif is_large(articles):
        _search_index(shuffled, found)
    else:
        _search_all(shuffled, found)
    return found.renumbered(shuffle)


def neighbour_graph(features: np.ndarray | csr_matrix, size: int, power: int) -> csr_matrix:
    """Link each article to the `size` with the largest dot product, weighted by that product to the `power`."""
    return find_neighbours(features, size).graph(power)


def normalised(graph: csr_matrix) -> csr_matrix:
    """Scale the weights, in place, to sum to 1."""
    graph.data /= graph.data.sum(dtype=np.float64) or 1
    return graph


def searchable(counts: np.ndarray, articles: int) -> np.ndarray:
    """A mask of the columns to search. One that is in k articles costs k² products, and the commonest say the least."""
    budget = max(MAX_PRODUCTS, PRODUCTS_PER_ARTICLE * articles)
    columns_by_count = np.bincount(counts, minlength=1)
    cost_up_to = np.cumsum(columns_by_count * np.arange(len(columns_by_count)) ** 2.0)
    too_common = int((cost_up_to <= budget).sum())
    kept = counts < too_common
    still_affordable = int((budget - cost_up_to[too_common - 1]) // too_common**2)
    kept[np.flatnonzero(counts == too_common)[:still_affordable]] = True
    return kept


def _search_sparse(vectors: csr_matrix, found: Neighbours) -> None:
    articles, width = vectors.shape
    kept = searchable(np.bincount(vectors.indices, minlength=width), articles)
    if not kept.all():
        vectors = column_filter(kept)(vectors)
    by_row = arrays_of(vectors)
    by_column = arrays_of(vectors.tocsc())

    def search(block: slice) -> None:
        _best_of_sparse(by_row, by_column, block.start, block.stop, *found)

    list(in_blocks(search, articles, max(256, articles // 200), "Finding neighbours"))


def _search_all(vectors: np.ndarray, found: Neighbours) -> None:
    def search(block: slice) -> None:
        _best_of_dense(vectors[block] @ vectors.T, block.start, *found)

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
def _best_of_dense(block: np.ndarray, start: int, nearest: np.ndarray, products: np.ndarray) -> None:
    """`block` has the products of some articles, from the one numbered `start`, with every article."""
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
def _offer_to_earlier(block: np.ndarray, start: int, nearest: np.ndarray, products: np.ndarray) -> None:
    """Offer each article of the block, from the one numbered `start`, to the articles that are the block's columns."""
    for row in range(len(block)):
        for other in range(block.shape[1]):
            if block[row, other] > products[other, 0]:
                _offer(nearest[other], products[other], start + row, block[row, other])


@kernel
def _best_of_sparse(
    by_row: Arrays, by_column: Arrays, start: int, stop: int, nearest: np.ndarray, products: np.ndarray
) -> None:
    """The arrays are those of one matrix in CSR and in CSC. Its entries must be positive."""
    row_starts, columns, row_weights = by_row
    column_starts, holders, column_weights = by_column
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
        for index in range(count):
            found = met[index]
            if totals[found] > least and found != row:
                _offer(nearest[row], products[row], found, totals[found])
                least = products[row, 0]
            totals[found] = 0
