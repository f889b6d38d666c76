"""Erasing a user from each platform's records leaves the corpus that the others make."""

import json

import pytest

from audience_reg.data import Corpus, erase_users


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def erased(folder, files, user):
    """The corpus afterwards, and all that its files hold."""
    root = folder(files)
    erase_users(root, [user])
    return Corpus.load(root), " ".join(path.read_text() for path in root.iterdir())


def test_x(folder, cache):
    def post(id_, author, text, **more):
        return {"id": id_, "author_id": author, "text": text, "edit_history_tweet_ids": [id_], **more}

    users = [{"id": "7", "username": "Zqann", "description": "secret"}, {"id": "8", "username": "bob"}]
    page = [
        post("1", "7", "secret"),
        post("7", "8", "7 ways, @zqann", public_metrics={"like_count": 7}),
        post("3", "8", "RT @Zqann: secret", referenced_tweets=[{"type": "retweeted", "id": "1"}]),
        post("4", "9", "no", in_reply_to_user_id="7", conversation_id="1"),
        post("5", "9", "RT @bob: 7 ways", referenced_tweets=[{"type": "retweeted", "id": "7"}]),
    ]
    followers = {"data": users[1:], "__twarc": {"url": "https://api.twitter.com/2/users/7/followers"}}
    files = {
        "a.jsonl": lines({"data": page, "includes": {}}, followers),
        "b.jsonl": lines({"data": [post("6", "8", "hi")], "includes": {"users": users}}),
        "labels.csv": "id,label\n1,secret\n7,real\n",
    }
    corpus, content = erased(folder, files, 7)
    assert (sorted(corpus.texts()), corpus.shares["user_id"][:]) == (["7 ways, @[erased]", "hi"], ["9"])
    assert not len(corpus.follows)
    assert '"like_count": 7' in content
    assert "secret" not in content and "zqann" not in content.lower()


def test_reddit_keeps_the_replies_to_their_comment(folder, cache):
    def listing(*things):
        return {"kind": "Listing", "data": {"children": [{"kind": "t1", "data": thing} for thing in things]}}

    def comment(id_, author, body, replies=""):
        return {"id": id_, "author": author, "body": body, "link_id": "t3_p", "created_utc": 1, "replies": replies}

    post = {"id": "p", "author": "bob", "title": "the economy", "subreddit": "economy", "created_utc": 1}
    theirs = comment("a", "economy", "secret", listing(comment("b", "cy", "u/economy is wrong")))
    files = {
        "thread.json": json.dumps([listing(post), listing(theirs)], indent=1),
        "history.json": json.dumps(listing(comment("c", "economy", "secret"))),
    }
    corpus, content = erased(folder, files, "economy")
    assert (corpus.articles["title"][:], corpus.articles["group"][:]) == (["the economy"], ["economy"])
    assert (corpus.shares["user_id"][:], corpus.shares["text"][:]) == (["cy"], ["u/[erased] is wrong"])
    assert "secret" not in content


def test_bluesky_keeps_the_thread_around_their_reply(folder, cache):
    def view(name, text, **record):
        author = {"did": f"did:plc:{name}", "handle": f"{name}.bsky.example"}
        return {"uri": f"at://did:plc:{name}/app.bsky.feed.post/1", "author": author, "record": {"text": text} | record}

    root = view("bob", "his")
    theirs = view("zqann", "secret", reply={"root": {"uri": root["uri"]}})
    reply = {"root": {"uri": root["uri"]}, "parent": {"uri": theirs["uri"]}}
    below = view("cy", "no, @zqann.bsky.example", reply=reply)
    files = {
        "thread.json": {"thread": {"post": theirs, "parent": {"post": root}, "replies": [{"post": below}]}},
        "feed.json": {"feed": [{"post": view("di", "hers"), "reason": {"by": theirs["author"]}}, {"post": theirs}]},
    }
    corpus, content = erased(folder, files, "did:plc:zqann")
    assert (sorted(corpus.texts()), corpus.shares["text"][:]) == (["hers", "his"], ["no, @[erased]"])
    assert "secret" not in content and "zqann" not in content


@pytest.mark.parametrize("user", ["https://one.example/users/zqann", "https://one.example/@zqann"])
def test_mastodon_tells_accounts_of_one_name_apart(folder, cache, user):
    def status(server, name, id_, content, **more):
        uri = f"https://{server}/users/{name}"
        account = {"id": name + server[0], "acct": name, "uri": uri, "url": f"https://{server}/@{name}"}
        return {"id": id_, "uri": f"{uri}/statuses/{id_}", "content": content, "account": account, **more}

    theirs = status("one.example", "zqann", "1", "secret")
    mention = '<a href="https://one.example/@zqann" class="u-url mention">@<span>zqann</span></a>'
    statuses = [
        theirs,
        status("one.example", "bob", "2", "", reblog=theirs),
        status("two.example", "zqann", "3", f"<p>hi {mention}</p>", mentions=[theirs["account"]]),
    ]
    events = [{"event": "update", "payload": json.dumps(one)} for one in statuses]
    corpus, content = erased(folder, {"stream.jsonl": lines(*events)}, user)
    assert corpus.articles["id"][:] == ["https://two.example/users/zqann/statuses/3"]
    assert corpus.texts() == ["hi @[erased]"]
    assert "one.example" not in content
