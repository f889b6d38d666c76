"""Uniform random walks and neighbour samples."""

import numpy as np
from scipy.sparse import csr_array

from audience_reg.parallel import kernel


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
