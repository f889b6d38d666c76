"""Sums over neighbours, and random walks. A graph here is a boolean CSR matrix; only its pattern is read."""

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
    """out[i] = the sum over i's neighbours j of (row[i] + column[j]) * x[j]. All are float32.

    Weights of this form need no array as long as the edges. The result does not depend on the number of threads.
    """
    result = np.empty((graph.shape[0], x.shape[1]), np.float32) if out is None else out

    def work(part: slice) -> None:
        _sum(graph.indptr[part.start : part.stop + 1], graph.indices, row[part], column, x, result[part])

    list(in_threads(work, blocks(len(result))))
    return result


def neighbour_mean(graph: csr_array, x: np.ndarray, own: np.ndarray | None = None) -> np.ndarray:
    """The mean of each row's neighbours in `x`. Its `own` state, if given, counts among them."""
    share = (1 / np.maximum(degrees(graph) + (own is not None), 1)).astype(np.float32)
    mean = neighbour_sum(graph, x, share)
    if own is not None:
        mean += share[:, None] * own
    return mean


@kernel
def draw(state: np.uint64, bound: int) -> tuple[np.uint64, int]:
    """One step of SplitMix64: the next state, and an integer below `bound` (at most 2**32)."""
    state += np.uint64(0x9E3779B97F4A7C15)
    bits = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return state, np.int64(((bits >> 32) * np.uint64(bound)) >> 32)  # type: ignore[return-value]


def new_state(rng: np.random.Generator) -> np.uint64:
    return rng.integers(2**64, dtype=np.uint64)


@kernel
def _walk(indptr: np.ndarray, indices: np.ndarray, state: np.uint64, walks: np.ndarray) -> None:
    # All walks take each step together, so that their cache misses overlap.
    for step in range(1, walks.shape[1]):
        for walk in walks:
            node = walk[step - 1]
            if node >= 0 and indptr[node + 1] > indptr[node]:
                state, choice = draw(state, indptr[node + 1] - indptr[node])
                walk[step] = indices[indptr[node] + choice]


def random_walks(graph: csr_array, starts: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """(starts, length) nodes, each start first. After a node with no way out, a walk holds -1."""
    walks = np.full((len(starts), length), -1, np.int32)
    walks[:, 0] = starts
    _walk(graph.indptr, graph.indices, new_state(rng), walks)
    return walks


def sample_neighbours(graph: csr_array, nodes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """(nodes, count) neighbours, drawn with replacement."""
    return random_walks(graph, np.repeat(nodes, count), 2, rng)[:, 1].reshape(len(nodes), count)


def with_partners(graph: csr_array, nodes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The nodes, and then a neighbour of each."""
    return random_walks(graph, nodes, 2, rng).T.ravel()
