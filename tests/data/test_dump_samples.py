"""Real samples of each platform, against plain loops that share no code with the readers."""

import json
import re
import shutil

import pytest

from audience_reg.data import Corpus
from audience_reg.errors import InputError

try:
    from compression import zstd
except ImportError:
    from backports import zstd


@pytest.fixture
def samples(real_data):
    return real_data / "platforms"


def records(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".json":
        return [json.loads(text)]
    return [json.loads(line) for line in text.split("\n") if line.endswith("}")]


def objects(value):
    """Every JSON object at any depth."""
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects(inner)


def check(corpus, articles, shares):
    assert articles and sorted(corpus.articles["id"]) == sorted(articles)
    found = zip(corpus.shares["article_id"], corpus.shares["user_id"], strict=True)
    assert sorted(found) == sorted({pair for pair in shares if pair[0] in articles})


def bluesky_post(uri, user, record, articles, shares):
    if "reply" in record:
        shares.append((record["reply"]["root"]["uri"], user))
    else:
        articles.add(uri)
    shares += [(one["uri"], user) for one in objects(record.get("embed")) if ".feed.post/" in one.get("uri", "")]


def test_jetstream(samples):
    for path in samples.glob("bluesky/jetstream*"):
        articles, shares, follows, pages = set(), [], set(), set()
        for event in records(path):
            change = event.get("commit", {})
            user, kind, record = event["did"], change.get("collection"), change.get("record")
            if record and kind == "app.bsky.feed.post":
                bluesky_post(f"at://{user}/{kind}/{change['rkey']}", user, record, articles, shares)
                pages |= {one["uri"] for one in objects(record) if one.get("title") and "tenor" not in one["uri"]}
            elif record and kind in ("app.bsky.feed.like", "app.bsky.feed.repost"):
                shares.append((record["subject"]["uri"], user))
            elif record and kind == "app.bsky.graph.follow":
                follows.add((user, record["subject"]))
        if not articles:
            with pytest.raises(InputError, match=rf"no articles.* a post that the dump lacks \({len(shares)}\)"):
                Corpus.load(path)
            continue
        corpus = Corpus.load(path)
        check(corpus, articles, shares)
        assert set(zip(corpus.follows["follower"], corpus.follows["followee"], strict=True)) == follows
        assert corpus.skipped["share of a post that the dump lacks"] == sum(uri not in articles for uri, _ in shares)
        assert len(Corpus.load(path, articles="links").articles) == len(pages)


def test_blueskys_api(samples, tmp_path):
    articles, shares, described = set(), [], set()
    for path in samples.glob("bluesky/get*.json"):
        shutil.copy(path, tmp_path)
        for one in objects(records(path)):
            if "author" in one and ("record" in one or "value" in one):
                bluesky_post(one["uri"], one["author"]["did"], one.get("record") or one["value"], articles, shares)
            if "by" in one.get("reason", {}):
                shares.append((one["post"]["uri"], one["reason"]["by"]["did"]))
            shares += [(one["uri"], like["actor"]["did"]) for like in one.get("likes", [])]
            shares += [(one["uri"], user["did"]) for user in one.get("repostedBy", [])]
            if "handle" in one and one.get("description"):
                described.add(one["did"])
    corpus = Corpus.load(tmp_path)
    check(corpus, articles, shares)
    assert {user["id"] for user in corpus.users if user["description"]} == described


def test_mastodon(samples, tmp_path):
    """The samples lack the status that the context and the boosts belong to, so one is made for them."""
    [boost], [boosters], [context] = (
        records(samples / f"mastodon/{name}.json") for name in ("boost", "reblogged_by", "context")
    )
    first = context["descendants"][0]
    author = first["account"] | {"id": first["in_reply_to_account_id"]}
    root = {"id": first["in_reply_to_id"], "uri": "https://one.example/1", "content": "Root", "account": author}
    (tmp_path / "root.json").write_text(json.dumps(root))
    for path in samples.glob("mastodon/*.json"):
        shutil.copy(path, tmp_path / path.name.replace("reblogged_by", f"{root['id']}-reblogged_by"))
    statuses = {one["id"]: one for path in tmp_path.iterdir() for one in objects(records(path)) if "content" in one}
    articles = {one["uri"] for one in statuses.values() if not one.get("reblog") and not one.get("in_reply_to_id")}
    shares = [(boost["reblog"]["uri"], boost["account"]["uri"]), *((root["uri"], one["uri"]) for one in boosters)]
    for reply in (one for one in statuses.values() if one.get("in_reply_to_id")):
        top = reply
        while top.get("in_reply_to_id") in statuses:
            top = statuses[top["in_reply_to_id"]]
        shares.append((top["uri"], reply["account"]["uri"]))
    corpus = Corpus.load(tmp_path)
    check(corpus, articles, shares)
    assert len(corpus.shares) > len(boosters)
    texts = [*corpus.texts(), *corpus.shares["text"], *corpus.users["description"]]
    assert not [text for text in texts if re.search(r"</?(p|a|span|br)\b|&amp;|&#39;", text or "")]


def test_reddit(samples):
    posts, comments = (records(samples / f"reddit/{name}.ndjson") for name in ("submissions", "comments"))
    window = {zstd.DecompressionParameter.window_log_max: 31}
    old = zstd.decompress((samples / "reddit/RC_2005-12.zst").read_bytes(), options=window)
    comments += map(json.loads, old.splitlines())
    articles = {f"t3_{post['id']}" for post in posts}
    people = [one for one in comments if one["author"] not in ("[deleted]", "AutoModerator")]
    corpus = Corpus.load(samples / "reddit")
    check(corpus, articles, [(one["link_id"], one["author"]) for one in people])
    assert corpus.skipped["share of a post that the dump lacks"] == sum(c["link_id"] not in articles for c in comments)


@pytest.mark.parametrize("name", ["noflat", "flat", "streaming_output_with_error", "edited"])
def test_x(samples, name):
    path = samples / f"x/{name}.jsonl"
    articles, shares = set(), []
    for post in (one for one in objects(records(path)) if "text" in one and "author_id" in one):
        named = {one["type"]: one["id"] for one in post.get("referenced_tweets", [])}
        if "retweeted" in named:
            shares.append((named["retweeted"], post["author_id"]))
            continue
        if "replied_to" in named:
            shares.append((post["conversation_id"], post["author_id"]))
        else:
            articles.add(post.get("edit_history_tweet_ids", [post["id"]])[0])
        if "quoted" in named:
            shares.append((named["quoted"], post["author_id"]))
    corpus = Corpus.load(path)
    check(corpus, articles, shares)
    assert not [text for text in corpus.texts() if text.startswith("RT @")]
    if name == "flat":
        assert corpus.fingerprint == Corpus.load(samples / "x/noflat.jsonl").fingerprint
