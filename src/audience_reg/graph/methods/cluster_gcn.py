"""Cluster-GCN's batches (Chiang, Liu, Si, Li, Bengio and Hsieh 2019): the subgraph of a few clusters at a time."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from audience_reg.graph.methods.networks import Batch, aggregate
from audience_reg.graph.methods.walks import sample_neighbours
from audience_reg.graph.settings import ClusterGCNSettings
from audience_reg.graph.sparse import degrees, from_pairs, induced
from audience_reg.parallel import kernel

ROUNDS = 5


@kernel
def _propagate(indptr: np.ndarray, indices: np.ndarray, order: np.ndarray, labels: np.ndarray, limit: int) -> None:
    """Move each node to the group that holds most of its neighbours and has room."""
    sizes = np.zeros(len(labels), np.int32)
    votes = np.zeros(len(labels), np.int32)
    for label in labels:
        sizes[label] += 1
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


def partition(graph: csr_array, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Clusters of about `size` nodes and under twice that, by label propagation. Small groups are packed together."""
    labels = np.arange(graph.shape[0], dtype=np.int32)
    for _ in range(ROUNDS):
        _propagate(graph.indptr, graph.indices, rng.permutation(len(labels)), labels, size)
    order = np.argsort(labels, kind="stable")
    sizes = np.bincount(labels)
    cluster = ((np.cumsum(sizes) - sizes) // size)[labels[order]]
    return np.split(order, np.flatnonzero(np.diff(cluster)) + 1)


def steps_per_epoch(graph: csr_array, settings: ClusterGCNSettings) -> int:
    return -(-graph.shape[0] // (settings.cluster_size * settings.clusters_per_batch))


def batches(
    graph: csr_array, inputs: np.ndarray, settings: ClusterGCNSettings, rng: np.random.Generator
) -> Iterator[Batch]:
    """Epoch after epoch, every cluster once. Edges between the clusters of one batch are kept."""
    clusters = partition(graph, settings.cluster_size, rng)
    while True:
        for chosen in np.array_split(rng.permutation(len(clusters)), steps_per_epoch(graph, settings)):
            if not len(chosen):
                continue
            nodes = np.sort(np.concatenate([clusters[cluster] for cluster in chosen]))
            subgraph = induced(graph, nodes)
            linked = rng.permutation(np.flatnonzero(degrees(subgraph)))[: settings.batch_size]
            if len(linked):
                targets = np.concatenate([linked, sample_neighbours(subgraph, linked, 1, rng)[:, 0]])
                yield make_batch(subgraph, inputs[nodes], targets)


def make_batch(subgraph: csr_array, inputs: np.ndarray, targets: np.ndarray) -> Batch:
    links = subgraph[targets] + from_pairs(np.arange(len(targets)), targets, (len(targets), len(inputs)))
    count = degrees(links)
    mix = csr_array((np.repeat(1 / count, count).astype(np.float32), links.indices, links.indptr), links.shape)
    return Batch(inputs, aggregate("cluster_gcn", subgraph, inputs, inputs), targets, mix)
