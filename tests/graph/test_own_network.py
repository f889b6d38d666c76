import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from torch_geometric.nn import GAT, GraphSAGE

from audience_reg import FollowGraph, InputError, UserGraphEncoder
from audience_reg.graph.methods import network_training

USERS = np.arange(300)


@pytest.fixture(scope="module")
def communities():
    rng = np.random.default_rng(0)
    follower = np.repeat(USERS, 8)
    inside = follower % 3 + 3 * rng.integers(100, size=len(follower))
    return FollowGraph.from_edges(
        follower, np.where(rng.random(len(follower)) < 0.9, inside, rng.permutation(follower))
    )


@pytest.mark.parametrize("whole_edges", [10**6, 0])
@pytest.mark.parametrize("kind", [lambda: GAT(16, 16, 2, 12), lambda: GraphSAGE(-1, 16, 2, 12)], ids=["GAT", "lazy"])
def test_a_network_is_trained_and_its_vectors_are_saved_without_it(
    communities, kind, whole_edges, tmp_path, monkeypatch
):
    monkeypatch.setattr(network_training, "MOST_WHOLE_EDGES", whole_edges)
    torch.manual_seed(0)
    encoder = UserGraphEncoder(method=kind(), epochs=20).fit(communities)
    vectors = encoder.encode(USERS)
    assert vectors.shape == (300, 12) and cross_val_score(LogisticRegression(), vectors, USERS % 3).mean() > 0.95
    torch.manual_seed(0)
    untrained = UserGraphEncoder(method=kind(), max_steps=1, learning_rate=1e-9).fit(communities).encode(USERS)
    followers, followees = (np.array(communities.user_ids, int)[end] for end in communities.edges.nonzero())

    def chance_of_picking_a_neighbour(table):
        return softmax(10 * table @ table.T - 100 * np.eye(len(table)), axis=1)[followers, followees].mean()

    assert chance_of_picking_a_neighbour(vectors) > 1.1 * chance_of_picking_a_neighbour(untrained)

    encoder.save_pretrained(tmp_path / "encoder")
    loaded = UserGraphEncoder.from_pretrained(tmp_path / "encoder")
    np.testing.assert_array_equal(loaded.encode(USERS), vectors)
    [newcomer] = loaded.encode(["new"], FollowGraph.from_edges(["new"] * 4, ["0", "3", "6", "9"]))
    assert LogisticRegression().fit(vectors, USERS % 3).predict([newcomer]) == [0]
    with pytest.raises(InputError, match="holds no network's code"):
        loaded.fit(communities)


def test_a_network_embeds_who_shared_what_too():
    graph = FollowGraph.from_shares(np.repeat(USERS, 2), np.repeat(USERS % 3, 2) + 3 * (np.arange(600) % 7))
    vectors = UserGraphEncoder(method=GraphSAGE(8, 8, 2), epochs=10).fit(graph).encode(USERS)
    assert cross_val_score(LogisticRegression(), vectors, USERS % 3).mean() > 0.95
