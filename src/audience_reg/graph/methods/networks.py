"""What GraphSAGE and Cluster-GCN share: two tanh layers over ProNE vectors, here without torch.

Both layers compute `aggregate(neighbours) @ W_neighbours + own @ W_own + bias`. They differ in the aggregate, and in
how training batches are drawn.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from audience_reg.graph.sparse import degrees, neighbour_sum, normalise
from audience_reg.parallel import blocks

Tensors = dict[str, np.ndarray]


class Batch(NamedTuple):
    """One training step. The first half of `targets` is paired with the second."""

    inputs: np.ndarray  # (nodes, features), for every node that the step reads
    aggregates: np.ndarray  # (nodes, features): the first layer's aggregate, which needs no gradient
    targets: np.ndarray  # (2 * pairs,) places among the nodes
    mix: csr_array  # (2 * pairs, nodes): the weights of the second layer's aggregate


def aggregate(method: str, links: csr_array, known: np.ndarray, own: np.ndarray) -> np.ndarray:
    """The mean over each row's links into `known`; Cluster-GCN counts the node's `own` state among them."""
    counts_itself = method == "cluster_gcn"
    share = (1 / np.maximum(degrees(links) + counts_itself, 1)).astype(np.float32)
    mean = neighbour_sum(links, known, share)
    if counts_itself:
        mean += share[:, None] * own
    return mean


def layer(method: str, tensors: Tensors, name: str, links: csr_array, own: np.ndarray) -> np.ndarray:
    """The layer "first" or "second" for nodes with state `own`, over all of their links to fitted nodes."""
    known = tensors["inputs" if name == "first" else "hidden"]
    out = np.empty((len(own), len(tensors[f"{name}.bias"])), np.float32)
    for part in blocks(len(own), 65536):
        out[part] = aggregate(method, links[part], known, own[part]) @ tensors[f"{name}.neighbours"].T
        out[part] += own[part] @ tensors[f"{name}.own"].T + tensors[f"{name}.bias"]
    return np.tanh(out, out=out) if name == "first" else normalise(out)
