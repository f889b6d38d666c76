"""The fast paths against closed forms, dense algebra and torch-geometric's own layers."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.stats import chisquare

from audience_reg import parallel
from audience_reg.graph import FollowGraph, sparse
from audience_reg.graph.methods import deepwalk, networks, prone
from audience_reg.graph.methods.network_training import Network
from audience_reg.graph.methods.networks import layer
from audience_reg.graph.settings import DeepWalkSettings, ProNESettings
from audience_reg.graph.sparse import random_walks


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def symmetric(graph):
    return graph.edges + graph.edges.T.tocsr()


def edge_index(graph):
    return torch.tensor(np.stack(graph.nonzero()[::-1])).long()


def test_walks_follow_the_true_transition_probabilities_over_two_steps(rng):
    graph = FollowGraph.from_edges([0, 0, 0, 1, 1, 2, 3, 3, 3, 4, 4], [1, 2, 3, 0, 4, 3, 0, 1, 4, 2, 1]).edges
    step = graph.toarray() / graph.toarray().sum(axis=1, keepdims=True)
    walks = random_walks(graph, np.arange(5).repeat(8000), 3, rng)
    observed = np.zeros((5, 5, 5))
    np.add.at(observed, tuple(walks.T), 1)
    expected = 8000 * step[:, :, None] * step[None]
    assert not observed[expected == 0].any()
    assert chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 0.01


def test_a_directed_walk_ends_at_a_user_who_follows_nobody(rng):
    walks = random_walks(FollowGraph.from_edges([0, 1], [1, 2]).edges, np.arange(3), 4, rng)
    assert walks.tolist() == [[0, 1, 2, -1], [1, 2, -1, -1], [2, -1, -1, -1]]


def test_the_fast_sigmoid_is_the_logistic_function():
    points = np.linspace(-30, 30, 601, dtype=np.float32)
    assert np.allclose([deepwalk.sigmoid(point) for point in points], expit(points), atol=2e-3)


@pytest.mark.parametrize("dim", [64, 192])
def test_skip_gram_follows_the_gradient_of_word2vecs_loss(rng, dim):
    start = (rng.normal(size=(2, 4, dim)) * (2 / dim) ** 0.5).astype(np.float32)
    vectors, contexts = torch.tensor(start, requires_grad=True).unbind()
    log_sigmoid = torch.nn.functional.logsigmoid
    objective = sum(
        log_sigmoid(vectors[a] @ contexts[b]) + 5 * log_sigmoid(-vectors[a] @ contexts[3])
        for a, b in [(0, 1), (1, 0), (1, 2), (2, 1)]
    )
    expected = torch.stack(torch.autograd.grad(objective, [vectors, contexts])).numpy()
    moved, walk, noise = start.copy(), np.array([[0, 1, 2, -1]], np.int32), np.array([3], np.uint32)
    deepwalk.skip_gram(walk, *moved.reshape(2, 4, -1, deepwalk.WIDTH), noise, 1, 4, np.float32(1e-3), np.uint64(0))
    assert np.allclose((moved - start) / 1e-3, expected, atol=0.05)


def test_threads_change_no_sum_and_deepwalk_still_learns(symmetric, rng, monkeypatch):
    tall = symmetric[rng.integers(240, size=10_000)]
    x, row, column = (rng.normal(size=size).astype(np.float32) for size in [(240, 5), 10_000, 240])
    monkeypatch.setattr(parallel, "thread_count", lambda: 1)
    alone = sparse.neighbour_sum(tall, x, row, column)
    assert np.allclose(alone, (tall.toarray() * (row[:, None] + column)) @ x, atol=1e-4)
    for module in (parallel, deepwalk):
        monkeypatch.setattr(module, "thread_count", lambda: 3)
    monkeypatch.setattr(deepwalk, "STEPS_WORTH_THREADS", 0)
    assert np.array_equal(sparse.neighbour_sum(tall, x, row, column), alone)
    vectors = deepwalk.deepwalk(symmetric, 16, DeepWalkSettings(), rng)
    similar = vectors @ vectors.T
    assert similar[symmetric.toarray()].mean() > similar.mean() + similar.std() / 2


def test_prone_matches_dense_svd_and_an_exact_filter(symmetric, rng):
    links = symmetric.toarray()
    step = links / links.sum(axis=1, keepdims=True)
    noise = step.sum(axis=0) ** 0.75
    left, values, _ = np.linalg.svd(np.log(np.where(links, step / (noise / noise.sum()), 1)))
    x = prone.factorise(symmetric, 3, 8, rng)
    assert np.allclose(x @ x.T, left[:, :3] * values[:3] @ left[:, :3].T, atol=1e-3)

    looped = links + np.eye(240)
    frequencies, basis = np.linalg.eig(np.eye(240) - looped / looped.sum(axis=1, keepdims=True))
    gaussian = (basis * np.exp(-0.5 * ((frequencies - 0.2) ** 2 / 2 - 1)) @ np.linalg.inv(basis)).real
    assert np.allclose(prone.band_pass(symmetric, x, ProNESettings()), looped @ (x - gaussian @ x), atol=0.01)


@pytest.mark.parametrize("method", ["graphsage", "cluster_gcn"])
def test_training_and_inference_match_the_torch_geometric_layers(method, rng):
    # Every node has four neighbours, so that GraphSAGE's sample can be all of them.
    nodes = np.arange(30).repeat(4)
    graph = sparse.from_pairs(nodes, (nodes + np.tile([-7, -1, 1, 7], 30)) % 30, (30, 30))
    inputs, targets = rng.normal(size=(30, 6)).astype(np.float32), np.array([3, 9, 3, 20])
    network = Network(method, 6, 5, 4)
    for conv in network.children():
        torch.nn.init.normal_(network.linears(conv)[0].bias)

    def reference(graph):
        hidden = network.first(torch.tensor(inputs), edge_index(graph)).tanh()
        return torch.nn.functional.normalize(network.second(hidden, edge_index(graph)))

    if method == "graphsage":
        batch = networks.graphsage_batch(
            inputs, sparse.neighbour_mean(graph, inputs), targets, graph.indices.reshape(30, 4)[targets]
        )
    else:
        batch = networks.cluster_gcn_batch(graph, inputs, targets)
    outputs = network.on_batch(batch), reference(graph)[targets]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), list(network.parameters())) for out in outputs))

    uneven = sparse.from_pairs(*np.nonzero(np.tril(rng.random((30, 30)) < 0.3, -1)), (30, 30))
    tensors = {**network.tensors(), "inputs": inputs}
    tensors["hidden"] = layer(method, tensors, "first", uneven, inputs)
    assert np.allclose(
        layer(method, tensors, "second", uneven, tensors["hidden"]), reference(uneven).detach().numpy(), atol=1e-5
    )


def test_clusters_hold_every_node_once_and_cut_few_edges(symmetric, rng):
    clusters = networks.partition(symmetric, 80, rng)
    assert sorted(np.concatenate(clusters)) == list(range(240))
    assert max(map(len, clusters)) < 160
    inside = sum(sparse.induced(symmetric, np.sort(cluster)).nnz for cluster in clusters)
    by_chance = sum((len(cluster) / 240) ** 2 for cluster in clusters)
    assert inside / symmetric.nnz > by_chance + 0.3
