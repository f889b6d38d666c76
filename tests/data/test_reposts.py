"""Posts and their reposts in one table."""

import random

import pytest
from platform_records import lines

from audience_reg.data import Corpus, read_articles
from audience_reg.errors import InputError

TABLE = """post_id,user_id,repost_id,reply_id,message,sent
1,ann,,,Kites fly,1750000000
2,bob,1,,Kites fly,1750000003
3,cat,1.0,NA,RT @ann: Kit,1750000002
4,dan,0,,Tea is hot,1750000004
5,bob,,4,Is it?,1750000005
6,eve,NA,5,Yes,1750000006
7,fay,99,,Lost,1750000007
"""
COLUMNS = {"id": "post_id", "text": "message", "time": "sent", "shares.article_id": "repost_id"}


def shares(corpus):
    return [(share["article_id"], share["user_id"], share["text"]) for share in corpus.shares]


def test_a_row_that_names_another_post_is_a_share_of_it(folder):
    path = folder({"export.csv": TABLE}) / "export.csv"
    corpus = Corpus.load(path, COLUMNS)
    assert corpus.articles["id"][:] == ["1", "4", "5", "6"]
    assert shares(corpus) == [("1", "cat", None), ("1", "bob", None)]
    assert corpus.skipped == {"share that names no known article": 1}
    with_replies = Corpus.load(path, COLUMNS | {"shares.article_id": "repost_id,reply_id"})
    assert with_replies.articles["id"][:] == ["1", "4"]
    assert shares(with_replies)[2:] == [("4", "bob", "Is it?"), ("4", "eve", "Yes")]
    for_shares = {"articles.id": "post_id", "text": "message", "shares.article_id": "repost_id", "shares.time": "sent"}
    assert Corpus.load(path, for_shares).shares[:] == corpus.shares[:]
    assert len(read_articles(path, COLUMNS)) == 7


def test_a_message_names_what_is_not_mapped_yet(folder, caplog):
    path = folder({"export.csv": TABLE}) / "export.csv"
    Corpus.load(path, {"id": "post_id", "text": "message"})
    assert "--columns shares.article_id=repost_id" in caplog.text
    with pytest.raises(InputError, match=r"--columns articles\.id=NAME"):
        Corpus.load(path, {"text": "message", "shares.article_id": "repost_id"})
    with pytest.raises(InputError, match=r"--columns shares\.user_id=NAME"):
        Corpus.load(folder({"articles.csv": TABLE.replace("user_id", "who")}), COLUMNS)


def test_the_mapping_reaches_into_records(folder, caplog):
    original = {"id": 2**62 + 1, "user": {"id": 7}, "body": {"full_text": "Kites fly"}, "retweeted": None}
    retweet = {"id": 2**62 + 2, "user": {"id": 8}, "body": {"full_text": "RT @a: K"}, "retweeted": original}
    path = folder({"scraped.jsonl": lines(original, retweet)}) / "scraped.jsonl"
    with pytest.raises(InputError, match=r'fields such as "body\.full_text"'):
        Corpus.load(path)
    Corpus.load(path, {"text": "body.full_text"})
    assert "shares.article_id=retweeted.id" in caplog.text
    corpus = Corpus.load(path, {"text": "body.full_text", "user_id": "user.id", "shares.article_id": "retweeted.id"})
    assert (corpus.texts(), shares(corpus)) == (["Kites fly"], [(str(2**62 + 1), "8", None)])


def test_a_mapping_that_a_table_of_shares_has_is_meant_for_that(folder):
    root = folder({"articles.csv": "id,text,post\na,one,x\n", "shares.csv": "post,user_id\na,ann\n"})
    assert shares(Corpus.load(root, {"shares.article_id": "post"})) == [("a", "ann", None)]


def test_a_text_in_pieces_is_refused_with_the_way_out(folder):
    export = {
        "name": "Channel",
        "id": 1,
        "messages": [{"id": 1, "text": "one"}, {"id": 2, "text": ["t", {"text": "wo"}]}],
    }
    with pytest.raises(InputError, match=r"row 2: .*Join its pieces into one text"):
        Corpus.load(folder({"result.json": export}) / "result.json")


@pytest.mark.parametrize("seed", range(3))
def test_random_chains_in_several_files_equal_a_plain_loop(folder, seed):
    rng = random.Random(seed)
    first_post = {}
    rows = []
    for number in range(1, 200):
        parent = rng.randrange(1, number) if number > 1 and rng.random() < 0.8 else None
        first_post[number] = first_post[parent] if parent else number
        rows.append({"id": number, "user_id": f"u{rng.randrange(20)}", "text": f"t{number}", "parent": parent})
    rng.shuffle(rows)
    root = folder({"articles-1.jsonl": lines(*rows[:90]), "articles-2.jsonl": lines(*rows[90:])})
    corpus = Corpus.load(root, {"shares.article_id": "parent"})
    assert sorted(map(int, corpus.articles["id"])) == sorted(set(first_post.values()))
    expected = {(str(first_post[row["id"]]), row["user_id"]) for row in rows if row["parent"]}
    assert sorted(share[:2] for share in shares(corpus)) == sorted(expected)


def test_two_columns_of_written_dates_both_keep_their_times():
    table = {
        "id": ["1", "2"],
        "text": ["Kites fly", "Do they?"],
        "user_id": ["ann", "bob"],
        "reply_id": [None, "1"],
        "time": ["5 March 2024", "6 March 2024"],
        "sent": [None, "9 March 2024"],
    }
    corpus = Corpus.load(table, {"shares.article_id": "reply_id", "shares.time": "sent"})
    assert (corpus.articles[0]["time"].day, corpus.shares[0]["time"].day) == (5, 9)
