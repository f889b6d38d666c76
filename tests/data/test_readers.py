"""Each public layout, on invented files and, where they are at hand, on the real ones."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from audience_reg.data import Corpus, audit, join_corpora, make_splits
from audience_reg.errors import InputError

BIG = 2**60 + 1


def tweet(id_, user, text="hm", description=None):
    time = f"Mon Jan 05 10:00:{id_ % 60:02d} +0000 2015"
    return {"id": id_, "created_at": time, "text": text, "user": {"id": user, "description": description}}


def page(text, **more):
    return {"title": "Title", "text": text, "url": "https://www.example.org/a", "publish_date": None} | more


def rows(table, *names):
    return sorted(zip(*(table[name] for name in names), strict=True))


@pytest.fixture
def load(folder):
    """Load the files as a folder and as an archive, which must agree."""

    def both(files, **options):
        root = folder(files)
        corpus = Corpus.load(root, **options)
        packed = Corpus.load(shutil.make_archive(str(root), "gztar", root.parent, root.name), **options)
        assert (packed.fingerprint, packed.skipped, packed.name) == (corpus.fingerprint, corpus.skipped, corpus.name)
        return corpus

    return both


PHEME = {
    "flood/rumours/10/source-tweet/10.json": tweet(10, 1, "Cats &amp; dogs \ud83d"),
    "flood/rumours/10/reactions/10.json": tweet(10, 1),
    "flood/rumours/10/reactions/11.json": tweet(11, 1, "my own reply"),
    "flood/rumours/10/reactions/100.json": tweet(100, BIG, "again", "new bio"),
    "flood/rumours/10/reactions/12.json": tweet(12, BIG, "really?", "old bio"),
    "flood/rumours/10/reactions/13.json": "",
    "flood/rumours/.DS_Store": b"\0",
    "fire/non-rumours/20/source-tweet/20.json": tweet(20, 2, "Quiet"),
    "fire/non-rumours/30/reactions/31.json": tweet(31, 3),
    "fire/non-rumours/40": None,
}


def test_pheme_rumours_and_non_rumours(load):
    corpus = load(PHEME)
    assert rows(corpus.articles, "id", "text", "label", "source", "group") == [
        ("10", "Cats & dogs ?", "rumour", "pheme", "flood"),
        ("20", "Quiet", "non-rumour", "pheme", "fire"),
    ]
    assert rows(corpus.shares, "article_id", "user_id", "id", "text") == [("10", str(BIG), "12", "really?")]
    assert rows(corpus.users, "id", "description") == [(str(BIG), "new bio")]
    assert corpus.skipped == {
        "later share of an article by the same user": 1,
        "reply or retweet by the thread's author": 1,
        "source tweet repeated among its reactions": 1,
        "thread without a source tweet or text": 2,
        "tweet that is unreadable or names no user": 1,
    }


def test_row_order_does_not_give_the_label_away(folder):
    files = {f"e/{'non-' * (i < 50)}rumours/{i}/source-tweet/{i}.json": tweet(i, 1, f"t{i}") for i in range(1, 100)}
    assert np.abs(np.diff(Corpus.load(folder(files)).labels())).sum() > 30


def test_pheme_scheme(load):
    notes = [{"misinformation": "1"}, {"misinformation": "0", "true": "1"}, {"misinformation": 0, "true": 0}]
    files = {"threads/en/flood/1/retweets.json": "\n".join(json.dumps(tweet(i, i, "RT @a: t")) for i in (8, 7))}
    files["threads/en/flood/1/who-follows-whom.dat"] = "7\t8\n7\t8\n8\t8\n"
    for i, note in enumerate(notes, 1):
        files[f"threads/en/flood/{i}/source-tweets/{i}.json"] = tweet(i, 1)
        files[f"threads/en/flood/{i}/annotation.json"] = note | {"is_rumour": "rumour", "category": f"story {i}"}
    corpus = load(files)
    assert rows(corpus.articles, "group", "label") == [
        ("story 1", "false"),
        ("story 2", "true"),
        ("story 3", "unverified"),
    ]
    assert (corpus.shares["user_id"][:], corpus.shares["text"][:]) == (["7", "8"], [None, None])
    assert rows(corpus.follows, "follower", "followee") == [("7", "8")]
    assert set(load(files, columns={"group": "event"}).articles["group"]) == {"flood"}


def test_pheme_nine_events(load):
    files = {}
    for i, kind, note in [(1, "rumours", {"misinformation": 0}), (2, "rumours", {"true": 1}), (3, "non-rumours", {})]:
        thread = f"all-rnr-annotated-threads/flood-all-rnr-threads/{kind}/{i}"
        files[f"{thread}/source-tweets/{i}.json"] = tweet(i, 1)
        files[f"{thread}/source-tweets/._{i}.json"] = b"\0\5"
        files[f"{thread}/annotation.json"] = note | {"is_rumour": "rumour" if note else "nonrumour", "category": "s"}
    corpus = load(files)
    assert rows(corpus.articles, "id", "label", "group") == [("1", "unverified", "flood"), ("2", None, "flood")]
    assert corpus.skipped == {"non-rumour, which has no veracity label": 1}
    detection = load(files, columns={"label": "is_rumour"})
    assert rows(detection.articles, "id", "label") == [("1", "rumour"), ("2", "rumour"), ("3", "non-rumour")]


def test_fang(load):
    corpus = load(
        {
            "news_graph/news_info.tsv": 'news_a\tfake\t"so he\nnews_b\treal\t\nnews_c\treal\tc\nnews_d\tfake\td\n',
            "news_graph/source_publication.tsv": "source_wire\tnews_a\n",
            "news_graph/report.tsv": "user_1\tnews_a\t100.0\nuser_2\tnews_a\t20.0\n",
            "news_graph/deny.tsv": "user_3\tnews_a\t50.0\nuser_1\tnews_a\t3.0\n",
            "news_graph/user_relationships.tsv": "user_1\tuser_2\n",
            "news_graph/train_test_90.json": {"train": ["news_a", "news_b"], "val": ["news_d"], "test": ["news_c"]},
            "news_graph/train_test_10.json": {"train": ["news_c", "news_d", "news_x"], "val": [], "test": ["news_a"]},
        }
    )
    assert rows(corpus.articles, "id", "text", "group")[:2] == [("news_a", '"so he', "wire"), ("news_b", "", None)]
    assert corpus.shares["user_id"][:] == ["user_1", "user_2", "user_3"]
    assert rows(corpus.follows, "follower", "followee") == [("user_1", "user_2"), ("user_2", "user_1")]
    for method, expected in [("auto", ["news_c"]), ("given:10", ["news_a"])]:
        assert corpus.articles[make_splits(corpus, method)[0].test]["id"] == expected
    assert corpus.skipped["id in a split that names no article"] == 1


CRAWL = {
    "politifact/fake/politifact1/news content.json": page("one", publish_date=86400.0),
    "politifact/fake/politifact1/tweets/5.json": tweet(5, BIG, "look", "older"),
    "politifact/fake/politifact1/retweets/5.json": {"retweets": [tweet(6, 7)]},
    "politifact/real/politifact1/news content.json": page("one", url="http://web.archive.org/web/2017/http://a.org/x"),
    "gossipcop/real/gossipcop-2/news content.json": page(" "),
    "gossipcop/real/gossipcop-3/tweets/9.json": tweet(9, 8),
    "gossipcop/real/gossipcop-4": None,
    "gossipcop/real/gossipcop-5/news content.json": '{"text": "cut o',
    "user_profiles/7.json": {"id": 7, "description": "profile"},
    f"user_timeline_tweets/{BIG}.json": [tweet(50, BIG, "new", "newer"), tweet(40, BIG, "old")],
    "user_following/7.json": {"user_id": 7, "following": [BIG]},
    "user_followers/7.json": {"user_id": 7, "followers": [9]},
    "politifact_fake.csv": "id,news_url,title,tweet_ids\n",
}


def test_fakenewsnet_crawl(load):
    corpus = load(CRAWL)
    assert rows(corpus.articles, "id", "label", "source", "group") == [
        ("politifact1", "fake", "politifact", "example.org"),
        ("politifact1~2", "real", "politifact", "a.org"),
    ]
    assert rows(corpus.articles, "id", "time")[0][1].isoformat() == "1970-01-02T00:00:00+00:00"
    assert rows(corpus.shares, "id", "user_id", "text") == [("5", str(BIG), "look"), ("6", "7", None)]
    assert rows(corpus.users, "id", "description") == [(str(BIG), "newer"), ("7", "profile")]
    assert corpus.posts["text"][:] == ["old", "new"]
    assert rows(corpus.follows, "follower", "followee") == [("7", str(BIG)), ("9", "7")]
    expected = {"article without a readable JSON file": 3, "article without text": 1, "share of a skipped article": 1}
    assert corpus.skipped == expected


def test_one_source_of_a_crawl_can_be_read_alone(folder):
    assert len(Corpus.load(folder(CRAWL) / "politifact").articles) == 2


def test_a_twitter_account_stays_one_user_in_a_join(folder, tmp_path):
    Corpus.load(folder(PHEME)).save(tmp_path / "saved")
    joined = join_corpora([Corpus.load(tmp_path / "saved"), Corpus.load(folder(CRAWL))])
    assert joined.shares["user_id"][:].count(str(BIG)) == 2
    assert joined.users["id"][:].count(str(BIG)) == 1


def test_sets_in_one_folder_are_not_read_in_part(folder):
    with pytest.raises(InputError, match=r"several data sets \(pheme and fakenewsnet\)"):
        Corpus.load(folder(PHEME | CRAWL))


def test_fakenewsnet_index(load):
    header = "id,news_url,title,tweet_ids\n"
    corpus = load(
        {"politifact_fake.csv": header + "p1,a.org/x,One,5\t6\n", "gossipcop_real.csv": header + "g1,,Two,\n"}
    )
    expected = [("Two", "real", "gossipcop", None), ("One", "fake", "politifact", "a.org")]
    assert rows(corpus.articles, "text", "label", "source", "group") == sorted(expected)
    assert corpus.skipped == {"tweet id without its user": 2}


def test_fakenewsnet_2017(load):
    corpus = load(
        {
            "BuzzFeed/News.txt": "BuzzFeed_Real_1\r\nBuzzFeed_Fake_1\r\nBuzzFeed_Fake_2\r\n",
            "BuzzFeed/User.txt": "aa\nbb\n",
            "BuzzFeed/BuzzFeedNewsUser.txt": "1\t2\t1\n2\t1\t3\n3\t1\t1\n0\t1\t1\n",
            "BuzzFeed/BuzzFeedUserUser.txt": "2\t1\n",
            "BuzzFeed/RealNewsContent/BuzzFeed_Real_1-Webpage.json": page("one", publish_date={"$date": 86400000}),
            "BuzzFeed/FakeNewsContent/BuzzFeed_Fake_1-Webpage.json": page("two"),
        }
    )
    assert rows(corpus.articles, "text", "label", "source") == [
        ("one", "real", "buzzfeed"),
        ("two", "fake", "buzzfeed"),
    ]
    assert rows(corpus.articles, "text", "time")[0][1].day == 2
    assert rows(corpus.shares, "article_id", "user_id") == [("BuzzFeed_Fake_1", "aa"), ("BuzzFeed_Real_1", "bb")]
    assert rows(corpus.follows, "follower", "followee") == [("bb", "aa")]
    assert sum(corpus.skipped.values()) == 3


NEWS = ",news_id,publisher,publish_date,title,body_text,reliability\n"
V2 = {"data": [{"id": "8", "author_id": "6", "text": "v2"}], "includes": {"users": [{"id": "6", "description": "d"}]}}
RECOVERY = {
    "reliable/news-dataset_wire.csv": NEWS + "0,0,Wire,2020-03-01,T,one,1\n1,1,Wire,,T,two,1\n",
    "unreliable/news-dataset-blog.csv": NEWS + "0,0,Blog,,T,three,0\n",
    "recovery-social-media-data.csv": f"news_id,tweet_id\n0,{BIG}\n1,8\n1,9\n",
    "hydrated.jsonl": f"{json.dumps(tweet(BIG, 5, 'so', 'bio'))}\n{json.dumps(V2)}",
}


def test_recovery_by_publisher_is_not_joined_to_the_tweets(load):
    corpus = load(RECOVERY)
    assert rows(corpus.articles, "id", "label", "source", "group") == [
        ("blog-0", "fake", "recovery", "Blog"),
        ("wire-0", "real", "recovery", "Wire"),
        ("wire-1", "real", "recovery", "Wire"),
    ]
    assert (len(corpus.shares), corpus.skipped) == (0, {"tweet id that cannot be joined to an article": 3})


def test_hydrated_tweets_are_read_whole_in_any_wrapping(load):
    long = {"id": "1", "author_id": "5", "text": "Cut…", "note_tweet": {"text": "Not cut"}}
    news = {"recovery-news-data.csv": NEWS + "0,0,Wire,,T,one,1\n"}
    news["recovery-social-media-data.csv"] = "news_id,tweet_id\n0,1\n0,2\n"
    retweet = {"id": "3", "text": "RT @a: Cut…", "referenced_tweets": [{"type": "retweeted", "id": "1"}]}
    old_retweet = tweet(4, 5, "RT @b: Old…") | {"retweeted_status": tweet(9, 9) | {"full_text": "Old and whole"}}
    corpus = load(
        news
        | {
            "tweets.jsonl.gz": gzip.compress(json.dumps({"data": [long]}).encode()),
            "search.json": {"statuses": [tweet(2, 6, "found")]},
            "user_timeline_tweets/5.json": {"data": [retweet, old_retweet], "includes": {"tweets": [long]}},
        }
    )
    assert rows(corpus.shares, "user_id", "text") == [("5", "Not cut"), ("6", "found")]
    assert sorted(corpus.posts["text"]) == ["RT @a: Not cut", "RT @b: Old and whole"]


def test_twitter15_and_16(load):
    def tree(*children):
        edges = [f"['1', '10', '0.0']->{list(child)}" for child in children]
        return "\n".join(["['ROOT', 'ROOT', '0.0']->['1', '10', '0.0']", *edges, "['1', '10', '0.0']->['9"])

    corpus = load(
        {
            "README.txt": "",
            "twitter15/label.txt": "non-rumor:10\r\nfalse:20\r\ntrue:30\r\n",
            "twitter15/source_tweets.txt": '10\t"Tea &amp; kites URL\n20\tNo tree\n40\tNo label\n',
            "twitter15/tree/10.txt": tree((str(BIG), "10", "12.5"), ("3", "11", "2.0"), ("1", "12", "3.0")),
            "twitter16/label.txt": "non-rumor:10\nunverified:50\n",
            "twitter16/source_tweets.txt": "10\tTea &amp; kites URL\n50\tNew\n",
        }
    )
    assert rows(corpus.articles, "id", "text", "label", "source") == [
        ("10", '"Tea & kites URL', "non-rumor", "twitter15"),
        ("20", "No tree", "false", "twitter15"),
        ("50", "New", "unverified", "twitter16"),
    ]
    assert corpus.shares["user_id"][:] == ["3", str(BIG)]
    assert (len(corpus.skipped), sum(corpus.skipped.values())) == (5, 5)


def test_rumoureval_unpacked_and_with_its_inner_archives(load, folder):
    def listing(**thing):
        return {"kind": "Listing", "data": {"children": [{"kind": "t3", "data": thing}]}}

    training = {
        "train-key.json": {"subtaskaenglish": {"11": "deny"}, "subtaskbenglish": {"10": "false"}},
        "dev-key.json": {"subtaskaenglish": {}, "subtaskbenglish": {"ab": "unverified"}},
        "twitter-english/flood/10/source-tweet/10.json": tweet(10, 1, "Sharks"),
        "twitter-english/flood/10/replies/11.json": tweet(11, 2, "No", "bio"),
        "twitter-english/flood/10/replies/12.json": tweet(12, 1, "Yes"),
        "twitter-english/flood/10/structure.json": {},
        "reddit-dev-data/ab/source-tweet/ab.json": listing(title="Is it so?", selftext="", author="ann", subreddit="r"),
        "reddit-dev-data/ab/replies/c.json": {"kind": "t1", "data": {"body": "So", "author": "2", "created_utc": 9e8}},
        "reddit-dev-data/ab/replies/d.json": {"kind": "more", "data": {"children": ["e"]}},
    }
    parts = {
        "rumoureval-2019-training-data": training,
        "rumoureval-2019-test-data": {"twitter-en-test-data/fire/20/source-tweet/20.json": tweet(20, 3, "Smoke")},
    }
    key = {"final-eval-key.json": {"subtaskbenglish": {"20": "true"}}}
    corpus = load(key | {f"{top}/{name}": value for top, part in parts.items() for name, value in part.items()})
    assert rows(corpus.articles, "id", "label", "split", "source", "group") == [
        ("10", "false", "train", "twitter", "flood"),
        ("20", "true", "test", "twitter", "fire"),
        ("ab", "unverified", "validation", "reddit", "r"),
    ]
    assert rows(corpus.shares, "article_id", "user_id", "text") == [("10", "2", "No"), ("ab", "u/2", "So")]
    roots = [folder(part, top) for top, part in parts.items()]
    zips = [Path(shutil.make_archive(str(root), "zip", root.parent, root.name)) for root in roots]
    published = load(key | {path.name: path.read_bytes() for path in zips})
    assert (published.fingerprint, published.skipped) == (corpus.fingerprint, corpus.skipped)


def test_merged_recovery_is_joined_unless_its_ids_start_again(load):
    merged = NEWS + "0,0,Wire,,T,one,1\n1,1,Blog,,T,three,0\n"
    corpus = load(RECOVERY | {"recovery-news-data.csv": merged})
    assert rows(corpus.shares, "article_id", "user_id", "text") == [("0", "5", "so"), ("1", "6", "v2")]
    assert rows(corpus.users, "id", "description") == [("5", "bio"), ("6", "d")]
    assert corpus.skipped == {"tweet id without its user": 1}
    assert not len(load(RECOVERY | {"recovery-news-data.csv": merged + "0,0,Third,,T,four,1\n"}).shares)


PUBLISHED = {
    "pheme-rnr.tar.xz": {
        "labels": {"non-rumour": 3830, "rumour": 1972},
        "groups": 5,
        "shares": 61707,
        "users": 47180,
        "users_with_description": 39506,
        "articles_without_audience": 357,
    },
    "pheme-scheme.tar.xz": {
        "labels": {"false": 68, "true": 159, "unverified": 103},
        "groups": 140,
        "follows": 94352,
        "users_in_follows": 44690,
    },
    "fang.tar.xz": {"labels": {"fake": 448, "real": 606}, "shares": 64937, "users": 54461, "follows": 0},
    "fakenewsnet-articles.tar.xz": {
        "sources": {"gossipcop": {"fake": 4783, "real": 11303}, "politifact": {"fake": 371, "real": 475}},
        "skipped": {"article without text": 402},
    },
    "fakenewsnet-crawl-sample.tar.xz": {"labels": {"real": 5}, "users_with_posts": 146},
    "politifact_fake.csv.gz": {"labels": {"fake": 432}, "shares": 0},
    "fakenewsnet-2017.tar.xz": {"articles": 420, "shares": 55019},
    "recovery.tar.xz": {"labels": {"fake": 667, "real": 1364}, "shares": 0},
    "twitter15": {"articles": 1490, "shares": 597706, "users": 480480},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_real_sets_give_their_known_counts(real_data, name):
    report = audit(Corpus.load(real_data / name))
    assert {key: report[key] for key in PUBLISHED[name]} == PUBLISHED[name]


def test_the_papers_three_sets_leak_under_a_plain_split_only(real_data):
    corpus = join_corpora([Corpus.load(real_data / f"{name}.tar.xz") for name in ("fakenewsnet-articles", "recovery")])
    texts = corpus.articles["text"][:]

    def leaked(together):
        [split] = make_splits(corpus, keep_duplicates_together=together)
        trained = {texts[row] for row in split.train}
        return np.mean([texts[row] in trained for row in split.test])

    assert leaked(True) == 0 and leaked(False) > 0.08
