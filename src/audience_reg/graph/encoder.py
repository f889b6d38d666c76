"""Users' vectors from their place in a graph."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import block_array, csr_array

from audience_reg.data.values import places
from audience_reg.errors import InputError, require_choice
from audience_reg.graph.files import Json, Saved
from audience_reg.graph.follow_graph import NO_IDS, RELATIONS, TEXT, FollowGraph, as_text
from audience_reg.graph.methods.deepwalk import deepwalk
from audience_reg.graph.methods.networks import Tensors, cluster_gcn_batches, graphsage_batches, layer
from audience_reg.graph.methods.prone import prone
from audience_reg.graph.settings import (
    OWN_NETWORK,
    NetworkSettings,
    ProNESettings,
    make_settings,
    require_count,
)
from audience_reg.graph.sparse import degrees, induced, neighbour_mean, selection
from audience_reg.linalg import unit_rows
from audience_reg.parallel import blocks
from audience_reg.storage.memo import memoize

if TYPE_CHECKING:
    from torch import nn

NODE_TABLES = ("vectors", "inputs", "hidden")
INPUT_DIM = 64
FOLD_IN_SAMPLE = 50_000


class UserGraphEncoder(Saved):
    """Gives each user a vector from the graph alone, with no labels (Eq. 3 of the UNES paper).

    Args:
        method: "prone", "deepwalk", "graphsage" or "cluster_gcn". Or your own torch-geometric network, which is
            called as `network(x, edge_index)` on ProNE vectors and trained in place, with the settings of "graphsage".
        relation: "followers", "friends" or "co-share". "auto" is followers for follows and co-share for shares.
        dim: The vectors' width. Default: 64, or 100 for the two networks. Your own network sets it.
        seed: The same seed and graph give the same vectors.
        preset: "paper" for the UNES paper's sizes and epochs.
        **settings: The method's own settings, such as `epochs` or `walks`.

    Example:
        >>> graph = FollowGraph.from_edges(["ann", "bob"], ["bob", "eve"])
        >>> UserGraphEncoder().fit(graph).encode(["ann", "eve"]).shape
        (2, 64)
    """

    config_name = "graph_config.json"
    keys_name = "graph_ids.json"
    tensors_name = "graph.safetensors"
    summary = "Vectors for social media users, from their place in a graph of follows or shares."

    def __init__(
        self,
        method: "str | nn.Module" = "prone",
        relation: str = "auto",
        dim: int | None = None,
        seed: int = 42,
        *,
        preset: str | None = None,
        **settings: Any,
    ) -> None:
        self._network: Any = None
        if hasattr(method, "parameters"):
            if dim is not None:
                raise InputError("The network's last layer decides the vectors' width. Leave out dim.")
            self._network = method
            method = OWN_NETWORK
        self.method = str(method)
        self.settings: Any = make_settings(self.method, preset, settings)
        require_choice("relation", relation, ("auto", *RELATIONS))
        usual_dim = 100 if isinstance(self.settings, NetworkSettings) else 64
        self.dim = require_count("dim", usual_dim if dim is None else dim)
        self.seed = require_count("seed", seed, 0)
        self.relation = self._asked_relation = relation
        self._keep(NO_IDS, NO_IDS, {})

    def _keep(self, user_ids: pa.Array, article_ids: pa.Array, tensors: Tensors) -> None:
        # "users" has a row per user. The other tables have one per node that a new user can link to: for follows
        # those are the users again, so "users" is left out; for co-share they are the articles.
        self.user_ids = user_ids
        self.article_ids = article_ids
        self.tensors = tensors
        self._index: pd.Index | None = None

    def fit(self, graph: FollowGraph) -> Self:
        """Embed every user who has an edge in the relation."""
        if not isinstance(graph, FollowGraph):
            raise InputError(f"fit takes a FollowGraph, not a {type(graph).__name__}. Use FollowGraph.from_edges.")
        relation = self._asked_relation
        if relation == "auto":
            relation = "followers" if graph.article_ids is None else "co-share"
        edges = require_edges(graph, relation)
        if relation == "co-share":
            self._fit_shares(graph)
        else:
            both_ways = _both_ways(edges, relation)
            linked = np.flatnonzero(degrees(both_ways))
            both_ways = induced(both_ways, linked)
            walked = induced(edges, linked) if getattr(self.settings, "directed", False) else both_ways
            tensors = self._fit_nodes(both_ways, walked, len(linked))
            self._keep(graph.user_ids.take(linked), NO_IDS, tensors)
        self.relation = relation
        return self

    def _fit_nodes(self, graph: csr_array, walked: csr_array, users: int) -> Tensors:
        if self.method != OWN_NETWORK:
            return fit_nodes(self.method, graph, walked, users, self.dim, self.settings, self.seed)
        if self._network is None:
            raise InputError("A saved encoder holds no network's code. To fit again, pass the network as `method`.")
        from audience_reg.graph.methods.network_training import fit_own_network  # torch takes seconds to import

        rng = np.random.default_rng(self.seed)
        vectors = fit_own_network(self._network, graph, self.settings, rng)
        self.dim = vectors.shape[1]
        return with_fold_in(vectors, graph, users, rng)  # so new users' vectors need none of the network's code

    def _fit_shares(self, graph: FollowGraph) -> None:
        # Most users shared one article. They link nothing and look alike, so one per article stands for them all.
        shares = graph.edges
        count = degrees(shares)
        once = np.flatnonzero(count == 1)
        stand_ins = once[np.unique(shares.indices[shares.indptr[once]], return_index=True)[1]]
        core = shares[np.union1d(np.flatnonzero(count > 1), stand_ins)]
        users = core.shape[0]
        nodes = block_array([[None, core], [core.T, None]], format="csr")
        tensors = self._fit_nodes(nodes, nodes, users)
        tensors = {name: array[users:].copy() if name in NODE_TABLES else array for name, array in tensors.items()}
        # A user's vector is then one function of their articles, whether they are fitted, new or out of fold.
        tensors["users"] = np.concatenate([embed(self.method, tensors, shares[part]) for part in blocks(len(count))])
        self._keep(graph.user_ids, graph.article_ids, tensors)

    def encode(self, user_ids: Any, graph: FollowGraph | None = None) -> np.ndarray:
        """(n, dim) float32 vectors. A user with no edges gets -1 everywhere, as in the paper.

        With `graph`, users whom the fit did not see are embedded from their edges there to fitted users (for
        co-share, to fitted articles). The encoder does not change, and fitted users keep their vectors.
        """
        ids = as_text(user_ids, "user_ids")
        rows = self.rows(ids)
        table = self.tensors.get("users", self.tensors["vectors"])
        vectors = table[rows] if len(table) else np.empty((len(rows), self.dim), np.float32)  # all may be erased
        new = np.flatnonzero(rows < 0)
        vectors[new] = -1
        if graph is not None and len(new):
            vectors[new] = self.encode_links(self.links(ids.take(new), graph))
        return vectors

    def rows(self, user_ids: Any) -> np.ndarray:
        """Each user's place in `user_ids`, or -1 for one who was not fitted."""
        self._require_fit()
        if self._index is None:  # built once, since a trainer asks for every batch
            self._index = pd.Index(self.user_ids.to_numpy(zero_copy_only=False), dtype=object)
        wanted = as_text(user_ids, "user_ids").to_numpy(zero_copy_only=False)
        return self._index.get_indexer(pd.Index(wanted, dtype=object))

    def links(self, user_ids: pa.Array, graph: FollowGraph) -> csr_array:
        """The edges in `graph` from these users to fitted nodes, as a matrix of the one by the other."""
        edges = _both_ways(graph.adjacency(self.relation), self.relation)
        if self.relation == "co-share":
            nodes = places(graph.article_ids, self.article_ids)
        else:
            nodes = places(graph.user_ids, self.user_ids)
        own = selection(places(user_ids, graph.user_ids), graph.num_users) @ edges
        return (own @ selection(nodes, len(self.tensors["vectors"]))).sorted_indices()

    def encode_links(self, links: csr_array) -> np.ndarray:
        """A vector for each row of `links`; -1 for an empty row."""
        vectors = np.full((links.shape[0], self.dim), -1, np.float32)
        linked = np.flatnonzero(degrees(links))
        vectors[linked] = embed(self.method, self.tensors, links[linked])
        return vectors

    def to_module(self, graph: FollowGraph) -> tuple[Any, Any]:
        """A fitted network as a module of torch-geometric layers, and the `Data` that it reads.

        For the graph that was fitted, `module(data.x, data.edge_index)` is `encode(data.user_ids)`. With co-share,
        the articles are the last nodes of `data`, and the module keeps their first layer's output fixed.
        """
        import torch

        from audience_reg.graph.methods.network_training import restore

        self._require_fit()
        if "hidden" not in self.tensors:
            raise InputError(f"{self.method} is not a network. Only graphsage and cluster_gcn have layers.")
        links = self.links(self.user_ids, graph)
        shares = self.relation == "co-share"
        data = FollowGraph(self.user_ids, links, self.article_ids if shares else None).to_data()
        inputs = self.tensors["inputs"]
        if shares:
            data.edge_index = data.edge_index.flip(0)  # messages go from articles to their sharers
            inputs = np.vstack([fold_in(self.method, self.tensors, links), inputs])
        data.x = torch.tensor(inputs)
        return restore(self.method, self.tensors, shares), data

    def erase_users(self, user_ids: Any) -> dict[str, int]:
        """Forget these users' ids and vectors, and count what went. Everyone else's vector stays as it is."""
        from audience_reg.data.erasing.names import addressed_to  # training loads nothing of the eraser

        self._require_fit()
        ids = as_text(user_ids, "user_ids")
        users = places(self.user_ids, ids) < 0
        articles = ~addressed_to(self.article_ids, ids)
        nodes = articles if self.relation == "co-share" else users
        stay = dict.fromkeys(NODE_TABLES, nodes) | {"users": users}
        tensors = {name: array[stay[name]] if name in stay else array for name, array in self.tensors.items()}
        self._keep(self.user_ids.filter(users), self.article_ids.filter(articles), tensors)
        return {"users' ids and vectors": int((~users).sum()), "articles whose ids name them": int((~articles).sum())}

    def _write(self, folder: Path) -> None:
        self._require_fit()
        config = {name: getattr(self, name) for name in ("method", "relation", "dim", "seed")}
        config["settings"] = asdict(self.settings)
        ids = {"users": self.user_ids.to_pylist(), "articles": self.article_ids.to_pylist()}
        self._write_files(folder, config, ids)

    @classmethod
    def _read(cls, folder: Path, config: Json, keys: Json, tensors: Tensors) -> Self:
        encoder = cls(config["method"], config["relation"], config["dim"], config["seed"], **config["settings"])
        if tensors.get("users", tensors["vectors"]).shape != (len(keys["users"]), encoder.dim):
            raise ValueError("the ids and the vectors come from different encoders")
        encoder._keep(pa.array(keys["users"], TEXT), pa.array(keys["articles"], TEXT), tensors)
        return encoder


def require_edges(graph: FollowGraph, relation: str) -> csr_array:
    """The relation's matrix, which must not be empty."""
    edges = graph.adjacency(relation)
    if not graph.num_edges:
        raise InputError("The graph is empty: pruning left no edges. Check that the sharers' ids are the graph's.")
    if not edges.nnz:
        raise InputError(
            f"None of the {graph.num_edges:,} follows is mutual, so the friends graph is empty. "
            "Use the relation followers, which also suits friendships that are listed in one direction only."
        )
    return edges


def _both_ways(edges: csr_array, relation: str) -> csr_array:
    return edges + edges.T if relation == "followers" else edges


@memoize
def fit_nodes(
    method: str, graph: csr_array, walked: csr_array, users: int, dim: int, settings: Any, seed: int
) -> Tensors:
    """Fit a symmetric graph in which every node has an edge and the first `users` nodes are users.

    Returns "vectors", one row per node, and whatever `embed` needs. DeepWalk follows the edges of `walked`.
    Fits are remembered by their input, so the runs of a comparison share them. Nobody may change the result.
    """
    rng = np.random.default_rng(seed)
    if method == "deepwalk":
        return with_fold_in(deepwalk(walked, dim, settings, rng), graph, users, rng)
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
