"""Sums over neighbours, and random walks. A graph here is a boolean CSR matrix; only its pattern is read."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from audience_reg.parallel import blocks, in_threads, kernel

Lookup = Callable[[slice], np.ndarray]


def from_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    """The matrix of the distinct pairs."""
    return csr_array((np.ones(len(rows), bool), (np.asarray(rows, np.int32), np.asarray(columns, np.int32))), shape)


@kernel
def _scatter(rows: np.ndarray, columns: np.ndarray, free: np.ndarray, indices: np.ndarray, real: np.ndarray) -> None:
    for edge in range(len(rows)):
        slot = free[rows[edge]]
        free[rows[edge]] += 1
        indices[slot] = columns[edge]
        if rows[edge] == columns[edge]:
            real[slot] = False


def from_lookups(rows: Lookup, columns: Lookup, count: int, size: int) -> csr_array:
    """The square matrix of `count` pairs without repeats or self-loops, in little more memory than the result."""
    parts = blocks(count, 2**20)
    indptr = np.zeros(size + 1, np.int32 if count < 2**31 else np.int64)
    for part in parts:
        np.add.at(indptr[1:], rows(part), indptr.dtype.type(1))
    np.cumsum(indptr, out=indptr)
    free = indptr.copy()
    indices = np.empty(count, np.int32)
    real = np.ones(count, bool)
    for part in parts:
        _scatter(rows(part).astype(np.int32), columns(part).astype(np.int32), free, indices, real)
    matrix = csr_array((real, indices, indptr), (size, size))
    matrix.eliminate_zeros()
    matrix.sum_duplicates()
    return matrix


@kernel
def _mark_mutual(indptr: np.ndarray, indices: np.ndarray, marks: np.ndarray, counts: np.ndarray) -> None:
    # Rows are sorted and i only grows, so each row is searched by one cursor that never goes back.
    cursor = indptr.copy()
    for i in range(len(counts)):
        for edge in range(indptr[i], indptr[i + 1]):
            j = indices[edge]
            if j > i:
                while cursor[j] < indptr[j + 1] and indices[cursor[j]] < i:
                    cursor[j] += 1
                if cursor[j] < indptr[j + 1] and indices[cursor[j]] == i:
                    marks[edge] = marks[cursor[j]] = True
                    counts[i] += 1
                    counts[j] += 1


def mutual(graph: csr_array) -> csr_array:
    """The edges whose reverse is there too, without the memory of a transpose."""
    graph.sort_indices()
    marks = np.zeros(graph.nnz, bool)
    indptr = np.zeros_like(graph.indptr)
    _mark_mutual(graph.indptr, graph.indices, marks, indptr[1:])
    indices = graph.indices[marks]
    return csr_array((np.ones(len(indices), bool), indices, np.cumsum(indptr, out=indptr)), graph.shape)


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


@kernel
def draw(state: np.uint64, bound: int) -> tuple[np.uint64, int]:
    """One step of SplitMix64: the next state, and an integer below `bound` (at most 2**32)."""
    state += np.uint64(0x9E3779B97F4A7C15)
    bits = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state, np.int64(((bits >> np.uint64(32)) * np.uint64(bound)) >> np.uint64(32))  # type: ignore[return-value]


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
