from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from audience_reg.data import Audiences, Corpus, apply_control, parse_audiences, recompose_audiences, select_audiences
from audience_reg.errors import InputError

ARTICLES = {"id": ["a", "b", "c"], "text": ["one", "two", "three"]}


def table(names, rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def texts(audiences):
    lookup = {user["id"]: user["text"] for user in audiences.users()}
    return [[lookup[id_] for id_ in ids] for ids in audiences.to_arrow().to_pylist()]


@pytest.mark.parametrize("selection", ["earliest", "latest"])
def test_audiences_equal_a_plain_loop(invented, selection):
    rows = [17, 3, 599]
    audiences = select_audiences(invented, rows, size=4, selection=selection)
    shares = sorted(invented.shares.to_list(), key=lambda share: share["time"], reverse=selection == "latest")
    expected = [[share["user_id"] for share in shares if share["article_id"] == f"a{row}"][:4] for row in rows]
    assert audiences.to_arrow().to_pylist() == expected
    assert [set(audiences.user_ids.take(row.indices).to_pylist()) for row in audiences.matrix()] == list(
        map(set, expected)
    )


def test_shares_are_ordered_by_time_then_by_id_as_a_number():
    by_id = [("a", "late", 10, "2020-01-01"), ("a", "early", 9, None), ("a", "late", 11, None)]
    by_time = [("b", "late", 1, "2020-01-02"), ("b", "early", 2, "2020-01-01")]
    by_row = [("c", "first", None, None), ("c", "another", None, None)]
    corpus = Corpus.from_tables(ARTICLES, table("article_id user_id id time", by_time + by_row + by_id))
    expected = [["early", "late"], ["early", "late"], ["first", "another"]]
    assert select_audiences(corpus, range(3), size=None).to_arrow().to_pylist() == expected


def test_users_without_the_text_take_no_place():
    corpus = Corpus.from_tables(
        ARTICLES,
        table(
            "article_id user_id text", [("a", 0, " "), ("a", 1, ""), ("a", 2, "wow"), ("a", 3, "no"), ("b", 2, "eh")]
        ),
        users={"id": [0, 1, 3], "description": [" ", "bio 1", "bio 3"]},
        posts={"user_id": [2, 3, 2], "text": ["old", "post", "new"], "id": [9, 1, 10]},
    )
    expected = {
        "description": [["bio 1", "bio 3"], [], []],
        "posts": [["new\nold", "post"], ["new\nold"], []],
        "description+posts": [["bio 1", "new\nold"], ["new\nold"], []],
        "comment": [["wow", "no"], ["eh"], []],
    }
    assert {text: texts(select_audiences(corpus, range(3), text=text, size=2)) for text in expected} == expected
    assert texts(select_audiences(corpus, [0], text="description+posts"))[0][-1] == "bio 3\npost"


def test_two_hundred_posts_are_taken_from_either_end():
    posts = {"user_id": ["u"] * 250, "text": range(250), "id": range(250)}
    corpus = Corpus.from_tables(ARTICLES, {"article_id": ["a"], "user_id": ["u"]}, posts=posts)
    for choice, expected in [("newest", range(249, 49, -1)), ("oldest", range(200))]:
        audiences = select_audiences(corpus, [0], text="posts", post_selection=choice)
        assert texts(audiences) == [["\n".join(map(str, expected))]]


def test_a_timeline_does_not_bring_in_the_share_of_a_held_out_article():
    shares = table("article_id user_id id", [("a", "u", 1), ("b", "u", 2)])
    corpus = Corpus.from_tables(ARTICLES, shares, posts=table("user_id id text", [("u", 1, "one"), ("u", 2, "two")]))
    assert texts(select_audiences(corpus, [0], text="posts")) == [["one"]]


@pytest.mark.parametrize("text", [None, "description", "posts", "description+posts", "comment"])
def test_no_shares_or_no_rows_give_empty_audiences(invented, text):
    audiences = apply_control(select_audiences(Corpus.from_tables(ARTICLES), [0, 2], text=text), "recomposed", 0)
    assert (audiences.to_arrow().to_pylist(), len(audiences.users()), audiences.matrix().shape) == ([[], []], 0, (2, 0))
    assert len(select_audiences(invented, [], text=text)) == 0


def test_unknown_options_are_refused(invented):
    with pytest.raises(InputError, match="Choose from earliest, latest"):
        select_audiences(invented, [0], selection="first")


def test_shuffling_moves_every_audience_whole_and_alike_in_every_view(invented):
    rows = np.arange(100)
    plain, described = (select_audiences(invented, rows, text=text) for text in (None, "description"))
    before, after = (a.to_arrow().to_pylist() for a in (plain, apply_control(plain, "shuffled", 1)))
    assert sorted(before) == sorted(after)
    assert all(old != new for old, new in zip(before, after, strict=True))
    assert apply_control(described, "shuffled", 1).to_arrow().to_pylist() == after
    assert apply_control(plain, "shuffled", 2).to_arrow().to_pylist() != after


@given(st.lists(st.sets(st.integers(0, 5)), max_size=12), st.integers(0, 99))
def test_recomposing_keeps_sizes_and_places_and_seats_nobody_twice(groups, seed):
    indices = np.array([user for group in groups for user in group], np.int64)
    audiences = Audiences(np.cumsum([0, *map(len, groups)]), indices, pa.array(list("abcdef")))
    dealt = recompose_audiences(audiences, np.random.default_rng(seed))
    assert [len(set(ids)) for ids in dealt.to_arrow().to_pylist()] == list(map(len, groups))
    assert Counter(dealt.indices) == Counter(indices)


def test_recomposing_breaks_up_communities(invented):
    def agreement(control):
        """How one-sided an audience is, by the labels of what its users really shared."""
        audiences = select_audiences(invented, range(600))
        leaning = np.sign(audiences.matrix().T @ (invented.labels() - 0.5))
        matrix = apply_control(audiences, control, 0).matrix()
        return np.abs(matrix @ leaning / np.diff(matrix.indptr)).mean()

    assert agreement("shuffled") > 0.8 > 0.35 > agreement("recomposed")


def test_empty_cells_are_nobody_and_a_number_is_its_digits():
    found = parse_audiences([["a", np.nan, None, "", pd.NA], None, np.nan, np.array([7, 7]), ("7", "a")])
    assert found.to_arrow().to_pylist() == [["a"], [], [], ["7"], ["7", "a"]]


@pytest.mark.parametrize("audience", [["a", 1.02e18], ["1.02e18"], ["1,02E+18"], "ann", [["a"]]])
def test_damaged_audiences_are_refused(audience):
    with pytest.raises(InputError, match=r"audiences\[1\]"):
        parse_audiences([["a"], audience])


@given(st.lists(st.none() | st.lists(st.sampled_from(["a", "b", "007", "", " ", None])), max_size=6), st.integers(0, 3))
def test_an_arrow_column_is_read_as_the_same_lists_are(lists, cut):
    column = pa.array(lists, pa.list_(pa.string()))
    found, expected = parse_audiences(pa.chunked_array([column[:cut], column[cut:]])), parse_audiences(lists)
    assert (found.user_ids, found.to_arrow().to_pylist()) == (expected.user_ids, expected.to_arrow().to_pylist())
