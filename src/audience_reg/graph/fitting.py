"""From a numbered graph to the arrays that an encoder keeps, and from those to the vectors of new users."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from audience_reg.graph.methods import cluster_gcn, graphsage
from audience_reg.graph.methods.deepwalk import deepwalk
from audience_reg.graph.methods.networks import Tensors, layer
from audience_reg.graph.methods.prone import prone
from audience_reg.graph.settings import DeepWalkSettings, GraphSAGESettings, NetworkSettings, ProNESettings, Settings
from audience_reg.graph.sparse import neighbour_mean, normalise
from audience_reg.storage.memo import memoize

if TYPE_CHECKING:
    from torch import nn

INPUT_DIM = 64
FOLD_IN_SAMPLE = 50_000


def fit_nodes(
    method: str, graph: csr_array, directed: csr_array | None, users: int, dim: int, settings: Settings, seed: int
) -> Tensors:
    """Fit a symmetric graph in which every node has an edge and the first `users` nodes are users.

    Returns "vectors", one row per node, and whatever `embed` needs. DeepWalk walks on `directed` if that is given.
    Fits are remembered by their input, so the runs of a comparison share them. Nobody may write to the arrays.
    """
    return dict(_fit(method, graph, directed, users, dim, settings, seed))


def fit_with_own_network(network: "nn.Module", graph: csr_array, users: int, settings: Settings, seed: int) -> Tensors:
    """As `fit_nodes`, with the caller's network. New users get vectors as under ProNE, which needs none of its code."""
    from audience_reg.graph.methods.own_network import fit_own_network  # torch takes seconds to import

    assert isinstance(settings, GraphSAGESettings)
    rng = np.random.default_rng(seed)
    vectors = fit_own_network(network, graph, settings, rng)
    return {"vectors": vectors, "fold_in": _fit_fold_in(graph, vectors, users, rng)}


@memoize
def _fit(
    method: str, graph: csr_array, directed: csr_array | None, users: int, dim: int, settings: Settings, seed: int
) -> Tensors:
    rng = np.random.default_rng(seed)
    if isinstance(settings, DeepWalkSettings):
        vectors = deepwalk(graph if directed is None else directed, dim, settings, rng)
    elif isinstance(settings, ProNESettings):
        vectors = prone(graph, dim, settings, rng)
    else:
        vectors = prone(graph, INPUT_DIM, ProNESettings(), rng)
    mapping = _fit_fold_in(graph, vectors, users, rng)
    if not isinstance(settings, NetworkSettings):
        return {"vectors": vectors, "fold_in": mapping}

    from audience_reg.graph.methods.network_training import train  # torch and torch-geometric take seconds to import

    source = graphsage if method == "graphsage" else cluster_gcn
    steps = settings.epochs * source.steps_per_epoch(graph, settings)
    steps = min(steps, settings.max_steps or steps)
    tensors = train(method, source.batches(graph, vectors, settings, rng), steps, INPUT_DIM, dim, settings, seed)
    tensors |= {"inputs": vectors, "fold_in": mapping}
    tensors["hidden"] = layer(method, tensors, "first", graph, vectors)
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
    return vectors if method == "deepwalk" else normalise(vectors)


def _context(links: csr_array, vectors: np.ndarray) -> np.ndarray:
    return normalise(neighbour_mean(links, vectors))


def _fit_fold_in(graph: csr_array, vectors: np.ndarray, users: int, rng: np.random.Generator) -> np.ndarray:
    """The ridge regression of a user's vector on the direction of their neighbours' mean.

    A mean alone is smoother than a fitted vector, so a classifier trained on fitted users would misread it.
    """
    sample = np.sort(rng.choice(users, min(users, FOLD_IN_SAMPLE), replace=False))
    context = _context(graph[sample], vectors).astype(np.float64)
    gram = context.T @ context
    ridge = 1e-3 * len(sample) / len(gram) * np.eye(len(gram))
    # Shrinking towards the identity keeps the directions that the sample says nothing about.
    return np.linalg.solve(gram + ridge, context.T @ vectors[sample] + ridge).astype(np.float32)
