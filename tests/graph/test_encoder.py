import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from audience_reg.errors import InputError
from audience_reg.graph import METHODS, FollowGraph, UserGraphEncoder

USERS = np.arange(240)
TINY = {
    "one edge": ([0], [1]),
    "star": ([0, 0, 0, 0], [1, 2, 3, 4]),
    "triangle": ([0, 1, 2], [1, 2, 0]),
    "pairs": ([0, 2, 4], [1, 3, 5]),
}


@pytest.mark.parametrize("method", METHODS)
def test_vectors_show_the_community_of_fitted_and_of_new_users(method, edges, graph, tmp_path):
    new = USERS % 8 == 0
    old_edges = ~(new[edges[0]] | new[edges[1]])
    encoder = UserGraphEncoder(method).fit(FollowGraph.from_edges(edges[0][old_edges], edges[1][old_edges]))
    assert (encoder.encode(USERS[new]) == -1).all()
    vectors = encoder.encode(USERS, graph)
    assert vectors.shape == (240, 64 if method in ("prone", "deepwalk") else 100)
    assert np.array_equal(vectors[~new], encoder.encode(USERS[~new].astype(str)))
    odd = USERS % 2 == 1
    classifier = LogisticRegression().fit(vectors[odd], USERS[odd] // 80)
    for rows in (new, ~new & ~odd):
        assert classifier.score(vectors[rows], USERS[rows] // 80) > 0.9

    encoder.save_pretrained(tmp_path)
    assert np.array_equal(UserGraphEncoder.from_pretrained(tmp_path).encode(USERS, graph), vectors)


@pytest.mark.parametrize("method", METHODS)
def test_co_share_users_are_a_function_of_their_articles(method):
    rng = np.random.default_rng(0)
    users = rng.integers(200, size=600)
    articles = users // 100 * 20 + rng.integers(20, size=600)
    encoder = UserGraphEncoder(method).fit(FollowGraph.from_shares(users, articles))
    twins = FollowGraph.from_shares([*(users + 1000), 5000], [*articles, 999])
    vectors = encoder.encode(users)
    assert np.allclose(encoder.encode(users + 1000, twins), vectors, atol=1e-5)
    assert (encoder.encode([5000], twins) == -1).all()
    low = users % 100 < 50
    assert LogisticRegression().fit(vectors[low], users[low] // 100).score(vectors[~low], users[~low] // 100) > 0.9


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", TINY)
@pytest.mark.parametrize("build", [FollowGraph.from_edges, FollowGraph.from_shares])
def test_tiny_graphs_give_finite_vectors_with_a_direction(method, shape, build):
    graph = build(*TINY[shape])
    vectors = UserGraphEncoder(method).fit(graph).encode(graph.user_ids)
    assert vectors.dtype == np.float32
    assert np.isfinite(vectors).all() and vectors.any(axis=1).all() and (vectors != -1).any(axis=1).all()


@pytest.mark.parametrize("method", METHODS)
def test_two_small_cliques_are_told_apart_by_cosine(method):
    pairs = [(a, b) for a in range(10) for b in range(a) if a // 5 == b // 5] + [(0, 9)]
    vectors = UserGraphEncoder(method).fit(FollowGraph.from_edges(*zip(*pairs, strict=True))).encode(range(10))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosine = vectors @ vectors.T
    assert cosine[1:5, 1:5].min() > cosine[1:5, 5:9].max() + 0.2


def test_users_without_an_edge_in_the_relation_get_minus_ones():
    graph = FollowGraph.from_edges(["a", "b", "c", "d"], ["b", "a", "a", "d"])
    for relation, absent in [("followers", [0, 0, 0, 1, 1]), ("friends", [0, 0, 1, 1, 1])]:
        encoder = UserGraphEncoder(relation=relation, dim=3).fit(graph)
        assert (encoder.encode(list("abcde"), graph) == -1).all(axis=1).tolist() == absent
        assert encoder.encode([]).shape == (0, 3)


def test_the_same_seed_gives_the_same_vectors_in_another_process_for_any_edge_order(edges, graph, tmp_path):
    np.save(tmp_path / "edges.npy", np.array(edges)[:, ::-1].astype(str))
    script = (
        "import numpy as np; from audience_reg.graph import *; g = FollowGraph.from_edges(*np.load('edges.npy'));"
        "np.savez('out.npz', **{m: UserGraphEncoder(m, seed=3).fit(g).encode(range(240)) for m in METHODS})"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    state = torch.get_rng_state()
    for method, expected in np.load(tmp_path / "out.npz").items():
        assert np.array_equal(UserGraphEncoder(method, seed=3).fit(graph).encode(USERS), expected)
        assert not np.allclose(UserGraphEncoder(method, seed=4).fit(graph).encode(USERS), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_cluster_gcn_trains_on_many_small_batches(graph):
    vectors = UserGraphEncoder("cluster_gcn", cluster_size=20, clusters_per_batch=3, epochs=5).fit(graph).encode(USERS)
    assert LogisticRegression().fit(vectors[::2], USERS[::2] // 80).score(vectors[1::2], USERS[1::2] // 80) > 0.9


def test_the_paper_preset_has_the_papers_sizes(graph):
    for method, epochs in [("graphsage", 30), ("cluster_gcn", 1000)]:
        settings = UserGraphEncoder(method, preset="paper").settings
        assert (settings.hidden, settings.epochs, settings.max_steps) == (16, epochs, None)
        encoder = UserGraphEncoder(method, preset="paper", epochs=1).fit(graph)
        assert encoder.tensors["second.own"].shape == (100, 16)


def test_direction_matters_to_deepwalk_only_when_asked(edges, graph):
    reverse = FollowGraph.from_edges(*edges[::-1])
    for directed in (False, True):
        encoder = UserGraphEncoder("deepwalk", walks=1, directed=directed)
        assert np.array_equal(encoder.fit(graph).encode(USERS), encoder.fit(reverse).encode(USERS)) != directed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "node2vec"}, "Choose from prone"),
        ({"relation": "likes"}, "no relation"),
        ({"dim": 0}, "dim must"),
        ({"seed": -1}, "seed must"),
        ({"epochs": 3}, "no prone setting"),
        ({"method": "deepwalk", "learning_rate": -1}, "positive"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        UserGraphEncoder(**options)


def test_an_unfitted_encoder_says_so_and_writes_nothing(tmp_path):
    with pytest.raises(InputError, match="Call fit"):
        UserGraphEncoder().encode(["a"])
    with pytest.raises(InputError, match="Call fit"):
        UserGraphEncoder().save_pretrained(tmp_path / "encoder")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["graphsage", "cluster_gcn"])
@pytest.mark.parametrize("relation", ["followers", "friends", "co-share"])
def test_torch_geometrics_layers_give_the_fitted_vectors(method, relation):
    build = FollowGraph.from_shares if relation == "co-share" else FollowGraph.from_edges
    graph = build(*np.random.default_rng(0).integers(40, size=(2, 400)))
    encoder = UserGraphEncoder(method, relation, max_steps=5).fit(graph)
    module, data = encoder.to_module(graph)
    np.testing.assert_allclose(module(data.x, data.edge_index).detach(), encoder.encode(data.user_ids), atol=1e-5)


@pytest.mark.parametrize("build", [FollowGraph.from_edges, FollowGraph.from_shares])
def test_a_graph_survives_the_way_through_torch_geometrics_data(build):
    graph = build(["ann", "bob", "ann"], ["bob", "eve", "eve"])
    data = graph.to_data()
    names = data.user_ids + data.get("article_ids", [])
    assert data.validate()
    assert {(names[a], names[b]) for a, b in data.edge_index.T} == {("ann", "bob"), ("bob", "eve"), ("ann", "eve")}
    back = FollowGraph.from_data(data)
    assert (back.user_ids, back.article_ids) == (graph.user_ids, graph.article_ids)
    assert not (back.edges != graph.edges).nnz
