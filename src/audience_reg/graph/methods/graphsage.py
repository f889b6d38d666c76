"""GraphSAGE's batches (Hamilton, Ying and Leskovec 2017): nodes with a sample of their neighbours."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from audience_reg.graph.methods.networks import Batch
from audience_reg.graph.methods.walks import sample_neighbours
from audience_reg.graph.settings import GraphSAGESettings
from audience_reg.graph.sparse import neighbour_mean


def steps_per_epoch(graph: csr_array, settings: GraphSAGESettings) -> int:
    return -(-graph.shape[0] // settings.batch_size)


def batches(
    graph: csr_array, inputs: np.ndarray, settings: GraphSAGESettings, rng: np.random.Generator
) -> Iterator[Batch]:
    """Epoch after epoch, every node once, paired with a neighbour."""
    # The inputs never change, so the first layer's mean is taken once, exactly; only the second layer samples.
    aggregates = neighbour_mean(graph, inputs)
    while True:
        for nodes in np.array_split(rng.permutation(graph.shape[0]), steps_per_epoch(graph, settings)):
            targets = np.concatenate([nodes, sample_neighbours(graph, nodes, 1, rng)[:, 0]])
            yield make_batch(inputs, aggregates, targets, sample_neighbours(graph, targets, settings.neighbours, rng))


def make_batch(inputs: np.ndarray, aggregates: np.ndarray, targets: np.ndarray, sampled: np.ndarray) -> Batch:
    """`sampled` is (targets, neighbours). A node that occurs several times is computed once."""
    nodes, local = np.unique(np.concatenate([targets, sampled.ravel()]), return_inverse=True)
    width = sampled.shape[1]
    mix = (np.full(sampled.size, 1 / width, np.float32), local[len(targets) :], np.arange(len(targets) + 1) * width)
    return Batch(inputs[nodes], aggregates[nodes], local[: len(targets)], csr_array(mix, (len(targets), len(nodes))))
