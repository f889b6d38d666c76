from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from audience_reg.errors import InputError
from audience_reg.graph import FollowGraph, UserGraphEncoder

PAIRS = st.lists(st.tuples(st.integers(-2, 11), st.integers(-2, 11)), max_size=90).map(lambda pairs: [(0, 1), *pairs])


def pairs_of(graph, relation="followers"):
    rows, columns = graph.user_ids.to_pylist(), (graph.article_ids or graph.user_ids).to_pylist()
    found = graph.adjacency(relation).tocoo()
    return sorted((rows[i], columns[j]) for i, j in zip(found.row, found.col, strict=True))


@given(PAIRS, st.sampled_from([int, str]))
def test_relations_match_plain_sets(pairs, kind):
    graph = FollowGraph.from_edges([kind(a) for a, _ in pairs], [kind(b) for _, b in pairs])
    follows = {(str(a), str(b)) for a, b in pairs if a != b}
    assert pairs_of(graph) == sorted(follows)
    assert pairs_of(graph, "friends") == sorted((a, b) for a, b in follows if (b, a) in follows)


@given(PAIRS, st.sets(st.integers(0, 11)))
def test_pruning_drops_users_with_under_two_edges_unless_they_shared(pairs, sharers):
    follows = {(a, b) for a, b in pairs if a != b}
    count = Counter(user for pair in follows for user in pair)
    kept = [(str(a), str(b)) for a, b in follows if all(count[user] > 1 or user in sharers for user in (a, b))]
    assert pairs_of(FollowGraph.from_edges(*zip(*pairs, strict=True)).prune(keep=sharers)) == sorted(kept)


@given(PAIRS)
def test_co_share_has_one_edge_per_share_and_keeps_users_apart_from_articles(pairs):
    graph = FollowGraph.from_shares(*zip(*pairs, strict=True))
    assert pairs_of(graph, "co-share") == sorted({(str(a), str(b)) for a, b in pairs})


def test_edges_beyond_one_block_match_numpy():
    followers, followees = np.random.default_rng(0).integers(1500, size=(2, 2**21 + 5))
    expected = np.zeros((1500, 1500), bool)
    expected[followers, followees] = followers != followees
    graph = FollowGraph.from_edges(followers, followees)
    order = graph.user_ids.cast(pa.int64()).to_numpy()
    assert np.array_equal(graph.edges.toarray(), expected[order][:, order])


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        np.array,
        pd.Series,
        pd.Categorical,
        pd.Index,
        lambda ids: np.array(ids, np.uint64),
        lambda ids: np.array(ids).astype(str),
        lambda ids: pd.Series(ids).astype(str).astype("category"),
        lambda ids: pd.Series(ids, dtype="Int64"),
        lambda ids: pa.chunked_array([ids[:1], ids[1:]]),
        lambda ids: [str(ids[0]), *ids[1:]],
    ],
)
def test_every_container_keeps_long_ids_exact(convert):
    a, b = 2**62, 2**62 + 1
    expected = [(str(a), str(b)), (str(b), "7")]
    assert pairs_of(FollowGraph.from_edges(convert([a, b]), convert([b, 7]))) == expected
    assert pairs_of(FollowGraph.from_edges(convert([a, b]), [b, 7])) == expected


def test_ids_that_look_like_something_else_stay_text():
    graph = FollowGraph.from_edges(["007", "NA", 2**70], ["7", "null", "é"])
    assert pairs_of(graph) == [("007", "7"), (str(2**70), "é"), ("NA", "null")]


@pytest.mark.parametrize(
    ("followers", "followees", "message"),
    [
        ([], [], "graph is empty"),
        ([1, 2], [1, 2], "follows themselves"),
        ([1, 2], [1], "2 and 1 ids"),
        (["a", None], ["b", "c"], r"followers\[1\] is empty"),
        (["a", "b"], ["", "c"], r"followees\[0\] is empty"),
        (pd.Series([1, None]), [2, 3], r"followers\[1\] is empty"),
        ([1.02e18], [1], "lose digits"),
        (["a", 1.5], [1, 2], r"followers\[1\] is 1.5"),
        ("ab", "cd", "sequence of ids"),
        (np.ones((2, 2), int), [1, 2], "flat"),
    ],
)
def test_bad_edges_are_named(followers, followees, message):
    with pytest.raises(InputError, match=message):
        FollowGraph.from_edges(followers, followees)


def test_a_relation_that_the_graph_lacks_is_named():
    follows, shares = FollowGraph.from_edges([1, 2], [2, 3]), FollowGraph.from_shares([1], [1])
    for relation, graph, message in [
        ("friends", follows, "None of the 2 follows is mutual"),
        ("co-share", follows, "from_shares"),
        ("followers", shares, "relation co-share"),
        ("followers", follows.prune(), "pruning left no edges"),
    ]:
        with pytest.raises(InputError, match=message):
            UserGraphEncoder(relation=relation).fit(graph)
