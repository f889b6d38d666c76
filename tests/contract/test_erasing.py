"""`erase` takes what is the users' own, leaves what is someone else's, and says what it could not decide or reach."""

import json

import pytest

from audience_reg import Corpus
from audience_reg.cli import main
from audience_reg.data import join_corpora
from audience_reg.study.erase import erase

BY_ID = "id,text,author\na1,by sam,sam\na2,by u1,u1\n"
BY_NAME = "id,text,author_name\na1,one,Sam\na2,two,Sam\na3,three,Z\n"
SHARES = "article_id,user_id\na1,u1\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AUDIENCE_REG_CACHE", str(tmp_path / "cache"))  # erasing empties it

    def write(**tables):
        root = tmp_path / "corpus"
        root.mkdir()
        for name, text in tables.items():
            (root / f"{name}.{'jsonl' if text.startswith('{') else 'csv'}").write_text(text)
        return root

    return write


def ids_in(folder):
    return Corpus.load(folder).articles["id"][:]


@pytest.mark.parametrize("users", ["u1,Sam\nsam,samuel\n", "u1,Sam\n"], ids=["a known user", "only an author"])
def test_a_handle_that_is_another_users_id_deletes_nothing(folder, users):
    root = folder(articles=BY_ID, shares=SHARES, users="id,username\n" + users)
    assert erase("u1", root).shared_names == ["sam"]
    assert (root / "articles.csv").read_text() == "id,text,author\na1,by sam,sam\n"


def test_an_id_that_is_another_users_name_deletes_nothing_of_theirs(folder):
    articles = "id,text,author_id,author_name\na1,one,u1,sam\na2,two,sam,Samuel\nhttps://x.com/Sam/status/3,three,u1,\n"
    root = folder(articles=articles, shares=SHARES)
    erase("sam", root)
    assert ids_in(root) == ["a1", "https://x.com/Sam/status/3"]


@pytest.mark.parametrize(
    ("users", "kept"), [(["u1"], ["a1", "a2", "a3"]), (["u1", "u2"], ["a3"])], ids=["one of them", "both"]
)
def test_a_name_that_several_users_have_deletes_nothing_and_is_reported(folder, users, kept):
    root = folder(articles=BY_NAME, shares="article_id,user_id,username\na3,u1,Sam\na3,u2,Sam\n")
    report = erase(users, root)
    assert ids_in(root) == kept
    assert ("these names too" in str(report) and "sam" in str(report)) == (len(users) == 1)
    assert ("a3,u2,Sam" in (root / "shares.csv").read_text()) == (len(users) == 1)


@pytest.mark.parametrize(
    ("articles", "columns"),
    [
        (BY_ID, []),
        (BY_ID.replace("author", "User ID"), []),
        (BY_ID.replace("author", "creator"), ["--columns", "author=creator"]),
        ("id,text,author,author_id\na1,one,Sam,sam\na2,two,Una,u1\n", []),
        ("\n".join(json.dumps({"id": f"a{n}", "text": "x", "user": {"id": f"u{n - 1}"}}) for n in (1, 2)), []),
    ],
    ids=["author", "user_id", "mapped", "name and id", "record"],
)
def test_their_articles_go_from_a_converted_corpus_as_from_the_original(folder, tmp_path, caplog, articles, columns):
    root = folder(articles=articles, shares=SHARES)
    main(["convert", str(root), "--output_dir", str(tmp_path / "converted"), *columns])
    assert "not reading" not in caplog.text
    main(["erase", str(tmp_path / "converted"), "--users", "u1"])
    main(["erase", str(root), "--users", "u1", *columns])
    assert ids_in(tmp_path / "converted") == ids_in(root) == ["a1"]


def test_their_posts_go_from_a_dump_that_was_converted_and_joined(folder, tmp_path):
    posts = [{"id": name, "author": name, "title": "x", "subreddit": "y", "created_utc": 1} for name in ("ann", "bob")]
    dump = Corpus.load(folder(posts="\n".join(map(json.dumps, posts))))
    join_corpora([dump, Corpus.from_tables({"id": ["z"], "text": ["z"]}, name="other")], "separate").save(
        tmp_path / "j"
    )
    erase("corpus:ann", tmp_path / "j")
    assert ids_in(tmp_path / "j") == ["corpus:t3_bob", "other:z"]


def test_authors_leave_the_fingerprint_that_stored_runs_hold():
    articles = {"id": ["a"], "text": ["one"]}
    corpora = [Corpus.from_tables(articles | more) for more in ({}, {"author": ["ann"]}, {"author": ["bob"]})]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert [corpus.articles[0].get("author") for corpus in corpora] == [None, "ann", "bob"]


def test_a_copy_of_their_article_is_listed_and_left(folder):
    root = folder(articles="id,text,author\n4,My second private post,ann\n5,Cheap pills,cy\n", shares=SHARES)
    copies = {
        "export.txt": "My second private post\n",
        "sheet - Copy.csv": "id,label,sample_round,sample_chance,sample_id\n4,,1,1.0,id:4\n",
    }
    for name, text in (copies | {"prices.csv": "item,price\nCheap pills,4\n"}).items():
        (root / name).write_text(text)
    assert {file.name: file.read_text() for file in erase("ann", root).left} == copies
