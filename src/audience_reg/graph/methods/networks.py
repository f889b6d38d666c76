"""Our two graph networks in NumPy: their layers, and the batches on which they are trained.

GraphSAGE (Hamilton, Ying and Leskovec 2017) reads nodes with a sample of their neighbours. Cluster-GCN (Chiang, Liu,
Si, Li, Bengio and Hsieh 2019) reads the subgraph of a few clusters at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from audience_reg.graph.settings import ClusterGCNSettings, GraphSAGESettings
from audience_reg.graph.sparse import (
    degrees,
    induced,
    neighbour_mean,
    sample_neighbours,
    selection,
    with_partners,
)
from audience_reg.linalg import unit_rows
from audience_reg.parallel import blocks, kernel

CLUSTERING_ROUNDS = 5

Tensors = dict[str, np.ndarray]


class Batch(NamedTuple):
    """One training step. The first half of `targets` is paired with the second."""

    inputs: np.ndarray  # (nodes, features), for every node that the step reads
    aggregates: np.ndarray  # (nodes, features): the first layer's aggregate, which needs no gradient
    targets: np.ndarray  # (2 * pairs,) places among the nodes
    neighbours: np.ndarray  # places of the nodes whose mean the second layer takes, one target after another
    offsets: np.ndarray  # (2 * pairs,) where each target's start


def layer(method: str, tensors: Tensors, name: str, links: csr_array, own: np.ndarray) -> np.ndarray:
    """The layer "first" or "second" for nodes with state `own`, over all of their links to fitted nodes."""
    known = tensors["inputs" if name == "first" else "hidden"]
    out = np.empty((len(own), len(tensors[f"{name}.bias"])), np.float32)
    for part in blocks(len(own), 65536):
        mean = neighbour_mean(links[part], known, own[part] if method == "cluster_gcn" else None)
        out[part] = mean @ tensors[f"{name}.neighbours"].T
        out[part] += own[part] @ tensors[f"{name}.own"].T + tensors[f"{name}.bias"]
    return np.tanh(out, out=out) if name == "first" else unit_rows(out)


def graphsage_batches(
    graph: csr_array, inputs: np.ndarray, settings: GraphSAGESettings, rng: np.random.Generator
) -> Iterator[Batch]:
    """Epoch after epoch, every node once, paired with a neighbour."""
    # The inputs never change, so the first layer's mean is taken once, exactly; only the second layer samples.
    aggregates = neighbour_mean(graph, inputs)
    while True:
        for nodes in np.array_split(rng.permutation(len(inputs)), settings.steps_per_epoch(len(inputs))):
            targets = with_partners(graph, nodes, rng)
            sampled = sample_neighbours(graph, targets, settings.neighbours, rng)
            yield graphsage_batch(inputs, aggregates, targets, sampled)


def graphsage_batch(inputs: np.ndarray, aggregates: np.ndarray, targets: np.ndarray, sampled: np.ndarray) -> Batch:
    """`sampled` is (targets, neighbours). A node that occurs several times is computed once."""
    nodes, places = np.unique(np.append(targets, sampled), return_inverse=True)
    own, neighbours = np.split(places, [len(targets)])
    return Batch(inputs[nodes], aggregates[nodes], own, neighbours, np.arange(len(targets)) * sampled.shape[1])


def cluster_gcn_batches(
    graph: csr_array, inputs: np.ndarray, settings: ClusterGCNSettings, rng: np.random.Generator
) -> Iterator[Batch]:
    """Epoch after epoch, every cluster once. Edges between the clusters of one batch are kept."""
    clusters = partition(graph, settings.cluster_size, rng)
    steps = min(len(clusters), settings.steps_per_epoch(len(inputs)))
    while True:
        for chosen in np.array_split(rng.permutation(len(clusters)), steps):
            nodes = np.sort(np.concatenate([clusters[cluster] for cluster in chosen]))
            subgraph = induced(graph, nodes)
            linked = rng.permutation(np.flatnonzero(degrees(subgraph)))[: settings.batch_size]
            if len(linked):
                yield cluster_gcn_batch(subgraph, inputs[nodes], with_partners(subgraph, linked, rng))


def cluster_gcn_batch(subgraph: csr_array, inputs: np.ndarray, targets: np.ndarray) -> Batch:
    links = subgraph[targets] + selection(targets, len(inputs))
    return Batch(inputs, neighbour_mean(subgraph, inputs, inputs), targets, links.indices, links.indptr[:-1])


def partition(graph: csr_array, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Clusters of about `size` nodes and under twice that, by label propagation. Small groups are packed together."""
    labels = np.arange(graph.shape[0], dtype=np.int32)
    for _ in range(CLUSTERING_ROUNDS):
        _propagate(graph.indptr, graph.indices, rng.permutation(len(labels)), labels, size)
    order = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)
    cluster = ((np.cumsum(sizes) - sizes) // size)[labels[order]]
    return np.split(order, np.flatnonzero(np.diff(cluster)) + 1)


@kernel
def _propagate(indptr: np.ndarray, indices: np.ndarray, order: np.ndarray, labels: np.ndarray, limit: int) -> None:
    """Move each node to the group that holds most of its neighbours and has room."""
    sizes = np.bincount(labels, minlength=len(labels))
    votes = np.zeros_like(labels)
    for node in order:
        neighbours = indices[indptr[node] : indptr[node + 1]]
        for other in neighbours:
            votes[labels[other]] += 1
        best = labels[node]
        for other in neighbours:
            label = labels[other]
            if votes[label] > votes[best] and sizes[label] < limit:
                best = label
        for other in neighbours:
            votes[labels[other]] = 0
        sizes[labels[node]] -= 1
        sizes[best] += 1
        labels[node] = best
