"""From a numbered graph to the arrays that an encoder keeps, and from those to the vectors of new users."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from audience_reg.graph.methods.deepwalk import deepwalk
from audience_reg.graph.methods.networks import Tensors, cluster_gcn_batches, graphsage_batches, layer
from audience_reg.graph.methods.prone import prone
from audience_reg.graph.settings import ProNESettings
from audience_reg.graph.sparse import neighbour_mean
from audience_reg.linalg import unit_rows
from audience_reg.storage.memo import memoize

INPUT_DIM = 64
FOLD_IN_SAMPLE = 50_000


@memoize
def fit_nodes(
    method: str, graph: csr_array, directed: csr_array | None, users: int, dim: int, settings: Any, seed: int
) -> Tensors:
    """Fit a symmetric graph in which every node has an edge and the first `users` nodes are users.

    Returns "vectors", one row per node, and whatever `embed` needs. DeepWalk walks on `directed` if that is given.
    Fits are remembered by their input, so the runs of a comparison share them. Nobody may change the result.
    """
    rng = np.random.default_rng(seed)
    if method == "deepwalk":
        vectors = deepwalk(graph if directed is None else directed, dim, settings, rng)
        return with_fold_in(vectors, graph, users, rng)
    if method == "prone":
        return with_fold_in(prone(graph, dim, settings, rng), graph, users, rng)

    from audience_reg.graph.methods.network_training import train  # torch and torch-geometric take seconds to import

    inputs = prone(graph, INPUT_DIM, ProNESettings(), rng)
    tensors = with_fold_in(inputs, graph, users, rng) | {"inputs": inputs}
    batches = graphsage_batches if method == "graphsage" else cluster_gcn_batches
    tensors |= train(method, batches(graph, inputs, settings, rng), inputs, dim, settings, seed)
    tensors["hidden"] = layer(method, tensors, "first", graph, inputs)
    tensors["vectors"] = layer(method, tensors, "second", graph, tensors["hidden"])
    return tensors


def embed(method: str, tensors: Tensors, links: csr_array) -> np.ndarray:
    """Vectors for the rows of `links`, a matrix of users by fitted nodes, with no refit."""
    vectors = fold_in(method, tensors, links)
    if "hidden" not in tensors:
        return vectors
    return layer(method, tensors, "second", links, layer(method, tensors, "first", links, vectors))


def fold_in(method: str, tensors: Tensors, links: csr_array) -> np.ndarray:
    """The ProNE or DeepWalk vectors of those rows, which are also the networks' input."""
    vectors = _context(links, tensors.get("inputs", tensors["vectors"])) @ tensors["fold_in"]
    return vectors if method == "deepwalk" else unit_rows(vectors)


def _context(links: csr_array, vectors: np.ndarray) -> np.ndarray:
    return unit_rows(neighbour_mean(links, vectors))


def with_fold_in(vectors: np.ndarray, graph: csr_array, users: int, rng: np.random.Generator) -> Tensors:
    """The vectors, and the ridge regression of a user's vector on the direction of their neighbours' mean.

    A mean alone is smoother than a fitted vector, so a classifier trained on fitted users would misread it.
    """
    sample = np.sort(rng.choice(users, min(users, FOLD_IN_SAMPLE), replace=False))
    context = _context(graph[sample], vectors).astype(np.float64)
    gram = context.T @ context
    ridge = 1e-3 * len(sample) / len(gram) * np.eye(len(gram))
    # Shrinking towards the identity keeps the directions that the sample says nothing about.
    mapping = np.linalg.solve(gram + ridge, context.T @ vectors[sample] + ridge)
    return {"vectors": vectors, "fold_in": mapping.astype(np.float32)}
