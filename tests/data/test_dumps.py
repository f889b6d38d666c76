"""Platform dumps, on invented records."""

import gzip
import json
import random
import shutil

import pytest
from platform_records import (
    FOLLOW,
    LIKE,
    POST,
    PROFILE,
    REPOST,
    START,
    account,
    account_event,
    actor,
    at,
    card,
    comment,
    commit,
    did,
    iso,
    lines,
    react,
    reply_to,
    status,
    submission,
    version_2,
    view,
    x_post,
)

from audience_reg.data import Corpus
from audience_reg.data.ingest import files, json_text
from audience_reg.data.readers import NOT_A_DUMP, activity, mastodon, x
from audience_reg.data.readers import activity as why
from audience_reg.errors import InputError

try:
    from compression import zstd
except ImportError:
    from backports import zstd

LATER = "later share of an article by the same user"


def rows(table, *names):
    return sorted(zip(*(table[name] for name in names), strict=True), key=str)


def shares(corpus):
    return rows(corpus.shares, "article_id", "user_id", "text")


def bios(corpus):
    return {user["id"]: user["description"] for user in corpus.users if user["description"]}


A, Q = at("ann", "a"), at("dan", "q")
WITH_MEDIA = {"record": {"record": {"uri": A}}, "media": card("https://kites.example/a", "Kites")}
EVENTS = [
    commit(0, "ann", POST, "a", text="Kites fly"),
    react(1, "bob", LIKE, "l1", A),
    react(2, "cat", REPOST, "r1", A),
    commit(3, "bob", POST, "b", text="Do they?", reply=reply_to(A)),
    commit(4, "eve", POST, "e", text="Yes", reply=reply_to(A, at("bob", "b"))),
    commit(5, "dan", POST, "q", text="Look", embed=WITH_MEDIA),
    react(6, "cat", LIKE, "l2", at("bob", "b")),
    react(7, "cat", LIKE, "l3", at("nobody", "x")),
    react(8, "fay", LIKE, "l4", Q),
    commit(9, "fay", LIKE, "l4"),
    commit(10, "gus", POST, "g", text="Regret"),
    react(11, "bob", REPOST, "r2", at("gus", "g")),
    commit(12, "gus", POST, "g"),
    commit(13, "bob", PROFILE, "self", description="old"),
    commit(14, "bob", PROFILE, "self", description="new"),
    commit(15, "cat", PROFILE, "self", description="withdrawn"),
    commit(16, "cat", PROFILE, "self"),
    commit(17, "bob", FOLLOW, "f1", subject=did("ann")),
    commit(18, "cat", FOLLOW, "f2", subject=did("ann")),
    commit(19, "cat", FOLLOW, "f2"),
    react(20, "hal", LIKE, "l5", A),
    account_event(21, "hal", False, "deleted"),
    account_event(22, "eve", False, "deactivated"),
    account_event(23, "eve", True),
    commit(24, "ann", "app.bsky.graph.block", "k", subject=did("hal")),
    commit(25, "ann", LIKE, "from-before-the-capture"),
]


def test_jetstream_gives_articles_shares_bios_and_follows_and_counts_the_rest(folder):
    corpus = Corpus.load(folder({"capture": lines(*EVENTS)}) / "capture")
    assert rows(corpus.articles, "id", "text", "source") == [(A, "Kites fly", "bluesky"), (Q, "Look", "bluesky")]
    assert [(share["user_id"], share["time"].timestamp() - START, share["text"]) for share in corpus.shares] == [
        (did("bob"), 1, "Do they?"),
        (did("cat"), 2, None),
        (did("eve"), 4, "Yes"),
        (did("dan"), 5, "Look"),
    ]
    assert bios(corpus) == {did("bob"): "new"}
    assert rows(corpus.follows, "follower", "followee") == [(did("bob"), did("ann"))]
    once = [LATER, why.OF_REPLY, why.NO_POST, why.OF_DELETED, why.GONE, why.STRAY_DELETION, activity.OTHER_EVENT]
    assert corpus.skipped == dict.fromkeys(once, 1) | {why.DELETED: 3}


def test_every_way_to_save_the_events_gives_the_same_corpus(folder):
    text = lines(*EVENTS)
    window = {zstd.CompressionParameter.window_log: 31}
    long_window = zstd.ZstdCompressor(options=window)
    ways = {
        "version 2": lines(*map(version_2, EVENTS)),
        "version 2, in frames": lines(*(version_2(event, framed=True) for event in EVENTS)),
        "a list": json.dumps(EVENTS),
        "an indented list": json.dumps(EVENTS, indent=2),
        "a list, one a line": "[" + ",\n".join(map(json.dumps, EVENTS)) + "]",
        "indented objects": "\n".join(json.dumps(event, indent=1) for event in EVENTS),
        "numbers as text": lines(*(event | {"time_us": str(event["time_us"])} for event in EVENTS)),
        "no line ends": text.replace("\n", ""),
        "PowerShell": text.replace("\n", "\r\n\r\n").encode("utf-16"),
        "byte-order mark": text.encode("utf-8-sig"),
        "gzip": gzip.compress(text.encode()),
        "zstd": long_window.compress(text[:700].encode()) + long_window.flush() + zstd.compress(text[700:].encode()),
    }
    clean = Corpus.load(folder({"a.jsonl": text}))
    for way, content in ways.items():
        corpus = Corpus.load(folder({"a.json": content}))
        assert (corpus.fingerprint, corpus.skipped) == (clean.fingerprint, clean.skipped), way
    root = folder({"posts.jsonl": lines(*EVENTS[:9]), "follows.jsonl": lines(*EVENTS[9:])})
    assert Corpus.load(root).fingerprint == clean.fingerprint
    assert Corpus.load(shutil.make_archive(str(root), "zip", root)).fingerprint == clean.fingerprint


@pytest.mark.parametrize("seed", range(2))
def test_overlapping_captures_in_any_order_equal_a_replay_of_the_events(folder, seed):
    rng = random.Random(seed)
    events, live, posts = [], {}, [at("nobody", "x")]
    for second in range(400):
        user, key, target = f"u{rng.randrange(12)}", f"k{second}", rng.choice(posts)
        kind = rng.choice(["post", "reply", "quote", LIKE, LIKE, REPOST, "delete"])
        if kind == "delete" and live:
            user, collection, key = rng.choice(list(live))
            del live[user, collection, key]
            events.append(commit(second, user, collection, key))
        elif kind in (LIKE, REPOST):
            live[user, kind, key] = kind, target
            events.append(react(second, user, kind, key, target))
        else:
            live[user, POST, key] = kind, target if kind in ("reply", "quote") else None
            more = {"reply": {"reply": reply_to(target)}, "quote": {"embed": {"record": {"uri": target}}}}.get(kind, {})
            events.append(commit(second, user, POST, key, text=key, **more))
            posts += [at(user, key)] * (kind != "reply")
    articles = {at(user, key) for (user, where, key), (kind, _) in live.items() if where == POST and kind != "reply"}
    pairs = {(target, did(user)) for (user, _, _), (_, target) in live.items() if target in articles}

    copies = events + rng.sample(events, 150)
    rng.shuffle(copies)
    parts = {f"day{part}/{part}.jsonl": lines(*copies[part::3]) for part in range(3)}
    corpus = Corpus.load(folder(parts | {"day0/2.jsonl": lines(*map(version_2, events[:50]))}))
    assert set(corpus.articles["id"]) == articles
    assert rows(corpus.shares, "article_id", "user_id") == sorted(pairs, key=str)
    assert corpus.fingerprint == Corpus.load(folder({"all.jsonl": lines(*events)})).fingerprint


def test_a_post_written_again_after_its_deletion_stays_and_a_false_time_is_not_believed(folder):
    events = [commit(2, "ann", POST, "a", text="Second", createdAt="2999-01-01T00:00:00Z"), commit(1, "ann", POST, "a")]
    corpus = Corpus.load(folder({"a.jsonl": lines(*events, EVENTS[0])}))
    assert (corpus.articles[0]["text"], corpus.articles[0]["time"].timestamp()) == ("Second", START + 2)


def test_damage_is_counted_and_costs_no_other_event(folder):
    odd = [
        commit(1, "bob", POST, "number", text=7),
        commit(2, "bob", LIKE, "text", subject="not an object"),
        commit(3, "bob", POST, "half", text="Cut \ud83d"),
        {"weather": "fine"},
    ]
    latin = json.dumps(commit(4, "bob", POST, "latin", text="café"), ensure_ascii=False).encode("cp1252")
    content = (
        b'rest of a line"}}\n' + lines(EVENTS[0], *odd).encode() + latin + b"\n" + lines(*EVENTS[1:3]).encode()[:-40]
    )
    corpus = Corpus.load(folder({"a.jsonl": content, "b.jsonl": "", "c.json": {"error": "RateLimitExceeded"}}))
    assert sorted(corpus.articles["text"]) == ["Cut ?", "Kites fly"]
    assert shares(corpus) == [(A, did("bob"), None)]
    assert corpus.skipped == {
        json_text.NOT_JSON: 2,
        json_text.NOT_UTF8: 1,
        activity.MALFORMED: 2,
        activity.OTHER_EVENT: 1,
        activity.ERROR_REPLY: 1,
    }


def test_a_cut_off_list_or_compressed_file_is_read_up_to_the_cut(folder, caplog):
    assert len(Corpus.load(folder({"a.json": json.dumps(EVENTS[:4], indent=1)[:-30]})).shares) == 2
    assert len(Corpus.load(folder({"a.json": "HTTP/2 200\n\n" + json.dumps(EVENTS[:3], indent=1)})).shares) == 2
    cut = gzip.compress(lines(*EVENTS[:4]).encode(), compresslevel=0)[:-50]
    corpus = Corpus.load(folder({"a.jsonl.gz": cut}) / "a.jsonl.gz")
    assert (len(corpus.shares), corpus.skipped) == (2, {json_text.CUT_OFF: 1, json_text.NOT_JSON: 1})
    assert "a.jsonl.gz is cut off" in caplog.text


def test_the_limits_on_unpacking_and_on_a_line_are_stated(folder, monkeypatch):
    monkeypatch.setattr(files, "ALWAYS_ALLOWED", 2**16)
    with pytest.raises(InputError, match=r"a\.zst unpacks to more than"):
        Corpus.load(folder({"a.zst": zstd.compress(lines(EVENTS[0]).encode() + b" " * 2**21)}))
    monkeypatch.setattr(json_text, "MAX_DOCUMENT", 2**20)
    with pytest.raises(InputError, match=r"a\.jsonl has a line .* more than 1 MiB"):
        Corpus.load(folder({"a.jsonl": lines(EVENTS[0]) + "x" * 2**21}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("weather.json", {"rain": 3}, "weather.json is no bluesky dump"),
        ("notes.csv", "id,verdict\n1,true\n", "notes.csv is no bluesky dump"),
        ("page.jsonl", "<html>Too many requests</html>", "page.jsonl is no bluesky dump"),
        ("reddit.jsonl", submission(0, "ann", "a", "T"), r"two platforms: a.jsonl \(bluesky\) and reddit.jsonl"),
    ],
)
def test_a_file_of_another_kind_is_refused_by_name(folder, name, content, message):
    with pytest.raises(InputError, match=message):
        Corpus.load(folder({"a.jsonl": lines(EVENTS[0]), name: content}))


def test_notes_and_other_folders_beside_a_dump_are_counted(folder):
    corpus = Corpus.load(
        folder(
            {"a.jsonl": lines(EVENTS[0]), "README.md": "An event:\n" + lines(EVENTS[5]), "run/config.json": {"size": 3}}
        )
    )
    assert corpus.skipped == {NOT_A_DUMP: 2}


def test_a_table_that_resembles_a_dump_stays_a_table(folder):
    labelled = [x_post("1", "7", "RT @a: one", retweeted="9") | {"label": "fake"}]
    assert Corpus.load(folder({"mine.jsonl": lines(*labelled)}) / "mine.jsonl").articles["label"][:] == ["fake"]
    path = folder({"mine.jsonl": lines(submission(0, "ann", "a", "Title", "Body"))}) / "mine.jsonl"
    corpus = Corpus.load(path, columns={"text": "selftext", "label": "subreddit"})
    assert rows(corpus.articles, "id", "text", "label") == [("a", "Body", "kites")]
    mine = [{"id": "a", "text": "Mine", "did": did("ann"), "handle": "ann", "author_id": "1", "author": "Ann"}]
    assert Corpus.load(folder({"mine.jsonl": lines(*mine)}) / "mine.jsonl").texts() == ["Mine"]
    with pytest.raises(InputError, match="Leave out --articles links"):
        Corpus.load(folder({"articles.csv": "id,text\n1,one\n"}), articles="links")


def test_blueskys_feeds_threads_reposts_likes_and_follows(folder):
    post, reply = view(0, "ann", "a", "Kites fly"), view(3, "bob", "b", "Do they?", reply=reply_to(A))
    inner = view(-5, "old", "o", "Quoted only")
    inner["value"] = inner.pop("record")
    quote = view(5, "dan", "q", "Look", embed={"record": {"record": {"uri": inner["uri"]}}, "media": {}})
    quote["embed"] = {"record": {"record": inner}, "media": {}}
    feed = [
        {"post": post, "reason": {"$type": "app.bsky.feed.defs#reasonRepost", "by": actor("cat"), "indexedAt": iso(2)}},
        {"post": quote, "reason": {"$type": "app.bsky.feed.defs#reasonPin"}},
    ]
    lost = [
        {"uri": at("x", "1"), "notFound": True},
        {"uri": at("x", "2"), "blocked": True, "author": {"did": did("x")}},
    ]
    deep = {"post": view(4, "eve", "e", "Yes", reply=reply_to(A, reply["uri"]))}
    likes = [{"createdAt": iso(1), "actor": actor("fay", description="Flier")}, {"actor": actor("hal")}]
    answers = {
        "1.json": {"feed": feed, "cursor": "c"},
        "2.json": {"thread": {"post": reply, "parent": {"post": post}, "replies": [deep, *lost]}},
        "3.json": {"uri": A, "likes": likes},
        "4.json": {"uri": A, "repostedBy": [actor("latest"), actor("earlier")]},
        "5.json": {"subject": actor("ann"), "followers": [actor("bob")]},
        "6.json": {"subject": actor("ann"), "follows": [actor("cat")]},
        "7.jsonl": lines(react(8, "hal", LIKE, "l", A), commit(9, "hal", LIKE, "l")),
    }
    corpus = Corpus.load(folder(answers))
    assert sorted(corpus.articles["text"]) == ["Kites fly", "Look", "Quoted only"]
    audience = [(share["user_id"], share["time"] is None) for share in corpus.shares if share["article_id"] == A]
    assert audience == [(did(user), len(user) > 3) for user in ("fay", "cat", "bob", "eve", "earlier", "latest")]
    assert (inner["uri"], did("dan"), "Look") in shares(corpus)
    assert bios(corpus) == {did("fay"): "Flier"}
    assert rows(corpus.follows, "follower", "followee") == [(did("ann"), did("cat")), (did("bob"), did("ann"))]
    assert corpus.skipped[activity.UNAVAILABLE] == 2


ANN, BOB, CAT = account("ann", "1"), account("bob", "2", note="<p>Tea &amp; <b>kites</b></p>"), account("cat", "3")
TOOT = status(0, ANN, "100", "<p>Kites &lt;3<br>fly</p><p>high</p>", spoiler_text="Weather")


def test_mastodons_boosts_contexts_lists_and_stream(folder):
    reply, gone = status(2, BOB, "101", "<p>Do they?</p>", TOOT), status(5, CAT, "104", "Regret")
    quote = status(4, account("dan", "4"), "103", '<p class="quote-inline">RE: it</p><p>Look</p>')
    quote["quote"] = {"state": "accepted", "quoted_status_id": "100"}
    edited = quote | {"content": "Look up", "edited_at": iso(9)}
    old_bob = {key: value for key, value in BOB.items() if key != "uri"}
    dump = {
        "context.json": {"ancestors": [], "descendants": [status(3, CAT, "102", "Yes", reply), reply]},
        "timeline.json": [status(1, account("eve", "5"), "105", "", reblog=TOOT), quote, gone],
        "inbox.json": [status(6, BOB, "106", "Secret", visibility="direct")],
        "100/reblogged_by.json": [account("fay", "6", "two.example"), old_bob],
        "favourited_by.json": [account("hal", "7")],
        "1-followers.json": [CAT],
        "stream.jsonl": lines(
            {"event": "delete", "payload": "104"}, {"event": "update", "payload": json.dumps(edited)}
        ),
    }
    corpus = Corpus.load(folder(dump))
    assert rows(corpus.articles, "id", "title", "text") == [
        (TOOT["uri"], "Weather", "Kites <3\nfly\nhigh"),
        (quote["uri"], None, "Look up"),
    ]
    assert {(user.rpartition("/")[2], text) for _, user, text in shares(corpus)} == {
        ("bob", "Do they?"),
        ("cat", "Yes"),
        ("dan", "Look up"),
        ("eve", None),
        ("fay", None),
    }
    assert bios(corpus) == {BOB["uri"]: "Tea & kites"}
    assert rows(corpus.follows, "follower", "followee") == [(CAT["uri"], ANN["uri"])]
    assert corpus.skipped == dict.fromkeys(
        [mastodon.PRIVATE, mastodon.UNNAMED_LIST, why.DELETED, why.REPEATED, LATER], 1
    )


def test_mastodons_local_ids_hold_on_one_server_only(folder):
    zoe, yan = (account(name, id_, "two.example", "two.example") for name, id_ in (("zoe", "1"), ("yan", "2")))
    other, only_here = status(0, zoe, "100", "Another server's 100"), status(0, ANN, "200", "Only on the first")
    afar = TOOT | {"id": "555", "account": account("ann", "9", asked="two.example")}
    replies = [status(1, yan, "101", "To Zoe", other), status(2, yan, "102", "To Ann", afar)]
    stray = status(3, zoe, "103", "To another 200", only_here)
    dump = {"one.json": [TOOT, only_here], "two.json": [other, afar], "two-later.json": [*replies, stray]}
    corpus = Corpus.load(folder(dump))
    assert len(corpus.articles) == 3
    assert shares(corpus) == [(TOOT["uri"], yan["uri"], "To Ann"), (other["uri"], yan["uri"], "To Zoe")]


def test_reddits_submissions_and_comments(folder):
    later = {"_meta": {"was_deleted_later": True, "removal_type": "deleted"}}
    posts = [
        submission(0, "ann", "a", "Tea &amp; kites", "They fly"),
        submission(1, "bob", "b", "Taken down", "[removed]"),
        submission(2, "cat", "c", "Seen elsewhere", crosspost_parent="t3_a"),
    ]
    comments = [
        comment(5, "dan", "1", "a", "&gt; fly?", parent_id="t1_9"),
        comment(4, "eve", "2", "a", "[removed]"),
        comment(6, "[deleted]", "3", "a", "[deleted]"),
        comment(7, "AutoModerator", "4", "a", "Read the rules"),
        comment(8, "fay", "5", "a", "Regret", **later),
        comment(9, "gus", "6", "elsewhere", "Hm"),
        comment(9, "hal", "7", "b", "Regret too", retrieved_on=START + 10),
        comment(9, "[deleted]", "7", "b", "[deleted]", retrieved_on=START + 99),
    ]
    packed = {name: zstd.compress(lines(*part).encode()) for name, part in (("RS.zst", posts), ("RC.zst", comments))}
    corpus = Corpus.load(folder(packed))
    assert rows(corpus.articles, "id", "title", "text", "group") == [
        ("t3_a", "Tea & kites", "They fly", "kites"),
        ("t3_b", "Taken down", "", "kites"),
        ("t3_c", "Seen elsewhere", "", "kites"),
    ]
    assert list(zip(corpus.shares["user_id"], corpus.shares["text"], strict=True)) == [
        ("cat", "Seen elsewhere"),
        ("eve", None),
        ("dan", "> fly?"),
    ]
    assert corpus.skipped == {why.NO_USER: 4, why.NO_POST: 1, why.REPEATED: 1}
    from_api = Corpus.load(folder({"posts.json": {"data": posts}, "comments.json": {"data": comments}}))
    assert from_api.fingerprint == corpus.fingerprint


LONG = x_post("10", "1", "Kites &amp; tea…", more={"note_tweet": {"text": "Kites &amp; tea, at length"}})
X_POSTS = [
    x_post("11", "2", "RT @ann: Kites…", retweeted="10"),
    x_post("13", "3", "Yes", conversation="10", replied_to="12"),
    x_post("14", "4", "Look", quoted="10"),
]
X_USERS = {id_: {"id": id_, "username": f"u{id_}", "description": f"Bio {id_}"} for id_ in "1234"}


def test_twarcs_three_layouts_give_the_same_corpus(folder):
    includes = {"tweets": [LONG], "users": list(X_USERS.values())}

    def flat(post):
        named = [one | flat(LONG) if one["id"] == "10" else one for one in post.get("referenced_tweets", [])]
        return post | {"author": X_USERS[post["author_id"]], "referenced_tweets": named}

    layouts = [
        lines({"data": X_POSTS, "includes": includes, "errors": [{"resource_type": "user"}]}, {"meta": {}}),
        lines(*map(flat, X_POSTS)),
        lines(*({"data": post, "includes": includes} for post in X_POSTS)) + "Rate limit exceeded\n",
    ]
    for layout in layouts:
        corpus = Corpus.load(folder({"a.jsonl": layout}))
        assert rows(corpus.articles, "id", "text") == [("10", "Kites & tea, at length"), ("14", "Look")]
        assert shares(corpus) == [("10", "2", None), ("10", "3", "Yes"), ("10", "4", "Look")]
        assert bios(corpus) == {id_: f"Bio {id_}" for id_ in "1234"}


def test_xs_edits_deletions_and_lists_of_users(folder):
    first = x_post("20", "1", "Tpyo", more={"edit_history_tweet_ids": ["20"]})
    second = x_post("21", "1", "Typo", more={"edit_history_tweet_ids": ["20", "21"]})

    def asked(path, user):
        return {"data": [X_USERS[user]], "__twarc": {"url": f"https://api.twitter.com/2/{path}?max_results=100"}}

    pages = [
        {"data": [second, first, LONG, x_post("22", "2", "RT @a: T", retweeted="21"), x_post("23", "2", "RT @a: ?")]},
        {"data": {"delete": {"tweet": {"id": "10", "author_id": "1"}}}},
        asked("tweets/20/liking_users", "3"),
        asked("users/1/followers", "4"),
        asked("users/1/following", "2") | {"data": [{"id": "5", "username": "five"}]},
        {"data": {"user_suspend": {"user": {"id": "5"}, "event_at": iso(99)}}},
    ]
    corpus = Corpus.load(folder({"a.jsonl": lines(*pages), "labels.csv": "id,label\n21,fake\n"}))
    assert rows(corpus.articles, "id", "text", "label") == [("20", "Typo", "fake")]
    assert shares(corpus) == [("20", "2", None), ("20", "3", None)]
    assert rows(corpus.follows, "follower", "followee") == [("4", "1")]
    assert corpus.skipped == {why.REPEATED: 1, why.DELETED: 1, why.GONE: 1, x.NO_ORIGINAL: 1}


def test_xs_first_api_whose_replies_name_only_their_parent(folder):
    def old(id_, user, text, **more):
        when = f"Mon Jan 05 10:00:{id_} +0000 2015"
        return {"id_str": id_, "created_at": when, "text": text, "user": {"id_str": user}} | more

    original = old("10", "1", "Cut…", extended_tweet={"full_text": "Whole"})
    chain = [old(str(id_), str(id_), "Hm", in_reply_to_status_id_str=str(id_ - 1)) for id_ in range(11, 18)]
    circle = [old(a, "9", "Round", in_reply_to_status_id_str=b) for a, b in (("30", "31"), ("31", "32"), ("32", "30"))]
    statuses = [old("20", "2", "RT @a: Cut…", retweeted_status=original), *chain, *circle]
    corpus = Corpus.load(folder({"a.json": {"statuses": statuses}}))
    assert (corpus.texts(), corpus.articles[0]["time"].second) == (["Whole"], 10)
    assert corpus.shares["user_id"][:] == [*map(str, range(11, 18)), "2"]


PAGE = "https://kites.example/a?id=1"


def test_links_as_articles_with_a_sheet_that_spells_them_another_way(folder):
    def facet(url):
        return [{"features": [{"$type": "app.bsky.richtext.facet#link", "uri": url}]}]

    events = [
        commit(
            0, "ann", POST, "a", text="Read", embed=card("https://www.kites.example/a/?id=1&utm_source=x", "K", "Up")
        ),
        commit(1, "bob", POST, "b", text="", embed=card("http://kites.example/a?fbclid=9&id=1#top", "K", "Up")),
        commit(2, "cat", POST, "c", text="Ha", embed=card(PAGE, "A title of my own")),
        commit(3, "dan", POST, "d", text="Bare", facets=facet(PAGE), reply=reply_to(at("x", "x"))),
        react(4, "eve", REPOST, "r", A),
        commit(5, "fay", POST, "f", text="Quote", embed={"record": {"uri": A}}),
        react(6, "gus", LIKE, "l", A),
        commit(7, "hal", POST, "h", text="Reply", reply=reply_to(A)),
        commit(8, "ivy", POST, "i", text="No card", facets=facet("https://kites.example/bare")),
        commit(9, "jon", POST, "j", text="Other", embed=card("https://kites.example/a?id=2", "Other")),
        commit(10, "kim", POST, "k", text="Regret", embed=card("https://kites.example/a?id=3", "Gone")),
        commit(11, "kim", POST, "k"),
    ]
    sheet = "url,label\nWWW.Kites.example/a?utm_medium=mail&id=1,reliable\n"
    corpus = Corpus.load(folder({"a.jsonl": lines(*events), "labels.csv": sheet}), articles="links")
    assert rows(corpus.articles, "id", "title", "text", "group", "label") == [
        (PAGE, "K", "Up", "kites.example", "reliable"),
        ("https://kites.example/a?id=2", "Other", "", "kites.example", None),
    ]
    audience = [(user.removeprefix("did:plc:"), text) for page, user, text in shares(corpus) if page == PAGE]
    assert audience == [("ann", "Read"), ("bob", None), ("cat", "Ha"), ("dan", "Bare"), ("eve", None), ("fay", "Quote")]
    assert corpus.skipped == {why.NOT_PASSED_ON: 2, why.NO_LINK: 1, why.DELETED: 1}


def test_links_as_articles_on_the_other_platforms(folder):
    url = "https://www.kites.example/a?id=1&utm_campaign=spring"
    toot = TOOT | {"card": {"url": url, "title": "K", "description": "Up"}}
    entity = {"expanded_url": "https://short.example/1", "unwound_url": url, "title": "K", "description": "Up"}
    own = {"expanded_url": "https://twitter.com/a/status/1", "title": "A post"}
    by_platform = {
        "mastodon": [status(1, BOB, "101", "", reblog=toot), status(2, CAT, "102", f'<a href="{PAGE}">it</a>')],
        "x": [LONG | {"entities": {"urls": [entity, own]}}, *X_POSTS],
        "reddit": [
            submission(0, "ann", "a", "K", url=url.replace("&", "&amp;")),
            submission(1, "bob", "b", "Another title", url=PAGE),
            submission(2, "cat", "c", "Again", url="/r/kites/comments/a/", crosspost_parent="t3_a"),
            submission(3, "dan", "d", "No link", "Only text"),
        ],
    }
    for platform, records in by_platform.items():
        corpus = Corpus.load(folder({"a.jsonl": lines(*records)}), articles="links")
        assert (rows(corpus.articles, "id", "title", "source"), len(corpus.shares)) == ([(PAGE, "K", platform)], 3)


def test_records_with_any_field_missing_or_of_another_type_never_crash_a_reader(folder):
    def spoiled(value):
        """Every copy of a value that has one part left out or replaced."""
        yield from (None, 7, 1e300, "", "odd", [None], {"odd": []})
        for key in value if isinstance(value, dict) else ():
            yield {other: part for other, part in value.items() if other != key}
            yield from (value | {key: part} for part in spoiled(value[key]))
        for item in value if isinstance(value, list) else ():
            yield from ([part] for part in spoiled(item))

    page = {"url": PAGE, "title": "K"}
    answers = [{"feed": [{"post": view(0, "b", "b", "B"), "reason": {"by": actor("c")}}]}, {"uri": A, "likes": [{}]}]
    toot = status(1, BOB, "101", "Hm", TOOT, card=page, quote={"quoted_status_id": "100"})
    tweet = LONG | {"entities": {"urls": [page | {"expanded_url": PAGE}]}, "edit_history_tweet_ids": ["9", "10"]}
    for records in (
        [EVENTS[5], *EVENTS[:4], EVENTS[14], EVENTS[17], EVENTS[21], version_2(EVENTS[9]), *answers],
        [
            TOOT | {"card": page},
            toot,
            {"ancestors": [TOOT], "descendants": [toot]},
            {"event": "delete", "payload": "1"},
        ],
        [submission(0, "ann", "a", "K", url=PAGE, _meta={"was_deleted_later": True}), comment(1, "b", "1", "a", "Hm")],
        [{"data": [tweet, *X_POSTS], "includes": {"users": [X_USERS["1"]]}, "errors": [{"resource_type": "tweet"}]}],
    ):
        sound = json.loads(json.dumps(records[0]).replace('"q"', '"sound"').replace("100", "200").replace('"a"', '"z"'))
        root = folder({"a.jsonl": lines(sound, *(copy for record in records for copy in spoiled(record)))})
        for articles in ("posts", "links"):
            assert Corpus.load(root, articles=articles).skipped[activity.MALFORMED]
