import numpy as np
import pytest

from audience_reg.graph import FollowGraph


@pytest.fixture(scope="session")
def edges():
    """240 users in communities of 80, `user // 80`; one edge in ten goes anywhere."""
    rng = np.random.default_rng(0)
    followers = rng.integers(240, size=3000)
    near = followers // 80 * 80 + rng.integers(80, size=3000)
    return followers, np.where(rng.random(3000) < 0.9, near, rng.integers(240, size=3000))


@pytest.fixture(scope="session")
def graph(edges):
    return FollowGraph.from_edges(*edges)
