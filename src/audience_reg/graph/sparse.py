"""Sums over neighbours on every core. A graph here is a boolean CSR matrix; only its pattern is read."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from audience_reg.parallel import blocks, in_threads, kernel


def from_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """The matrix of the distinct pairs."""
    return csr_array((np.ones(len(rows), bool), (np.asarray(rows, np.int32), np.asarray(columns, np.int32))), shape)


def selection(places: np.ndarray, width: int) -> csr_array:
    """The matrix that picks the rows at these `places` from another. The place -1 gives a row of zeros."""
    found = np.flatnonzero(places >= 0)
    return from_pairs(found, places[found], (len(places), width))


def degrees(graph: csr_array) -> np.ndarray:
    return np.diff(graph.indptr)


def edge_counts(graph: csr_array) -> np.ndarray:
    """Each node's edges, in and out."""
    return degrees(graph) + degrees(graph.tocsc())


def induced(graph: csr_array, nodes: np.ndarray) -> csr_array:
    """The edges among `nodes`, which are sorted."""
    return graph if len(nodes) == graph.shape[0] else graph[nodes][:, nodes]


@kernel
def _sum(indptr: np.ndarray, indices: np.ndarray, row: np.ndarray, column: Any, x: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        total = out[i]
        total[:] = 0
        for edge in range(indptr[i], indptr[i + 1]):
            j = indices[edge]
            weight = row[i] if column is None else row[i] + column[j]
            for k in range(len(total)):
                total[k] += weight * x[j, k]


def neighbour_sum(
    graph: csr_array, x: np.ndarray, row: np.ndarray, column: np.ndarray | None = None, out: np.ndarray | None = None
) -> np.ndarray:
    """out[i] = the sum over i's neighbours j of (row[i] + column[j]) * x[j], in float32.

    Weights of this form need no array as long as the edges. The result does not depend on the number of threads.
    """
    result = np.empty((graph.shape[0], x.shape[1]), np.float32) if out is None else out
    row = row.astype(np.float32, copy=False)

    def work(part: slice) -> None:
        _sum(graph.indptr[part.start : part.stop + 1], graph.indices, row[part], column, x, result[part])

    list(in_threads(work, blocks(len(result))))
    return result


def neighbour_mean(graph: csr_array, x: np.ndarray) -> np.ndarray:
    return neighbour_sum(graph, x, 1 / np.maximum(degrees(graph), 1))
