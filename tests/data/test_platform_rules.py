"""What each platform's own specification says must go or stay, and what its Python client saves."""

import re

import pytest
from platform_records import (
    POST,
    START,
    account,
    actor,
    at,
    comment,
    commit,
    did,
    iso,
    lines,
    status,
    submission,
    view,
    x_post,
)

from audience_reg.data import Corpus


def pairs(corpus):
    return sorted(zip(corpus.shares["article_id"], corpus.shares["user_id"], strict=True))


def job(id_, reason):
    return {"id": id_, "action": "delete", "created_at": iso(0), "redacted_at": iso(50), "reason": reason}


def event(kind, second=50, **named):
    return {"data": {kind: {key: {"id": id_} for key, id_ in named.items()} | {"event_at": iso(second)}}}


def user_error(named, parameter, detail):
    error = {"resource_type": "user", "resource_id": named, "parameter": parameter, "detail": f"{detail}: [{named}]."}
    return {"errors": [error | {"type": "https://api.twitter.com/2/problems/resource-not-found"}]}


X_PAGE = {
    "data": [
        x_post("10", "1", "Kites"),
        x_post("20", "2", "Tea"),
        x_post("11", "2", "RT @ann: Kites", retweeted="10"),
        x_post("12", "10", "RT @ann: Kites", retweeted="10"),
    ],
    "includes": {"users": [{"id": "2", "username": "Bob"}]},
}
ALL = (["10", "20"], ["10", "2"])
NO_BOB = (["10"], ["10"])
NO_TEA = (["10"], ["10", "2"])
X_NOTICES = {
    "a job names a user": ([job("2", "suspended")], NO_BOB),
    "a job names a post": ([job("20", "deleted")], NO_TEA),
    "a place is scrubbed": ([job("20", "scrub_geo"), job("2", "scrub_geo"), event("scrub_geo", user="2")], ALL),
    "suspended, by id": ([user_error("2", "author_id", "User has been suspended")], NO_BOB),
    "suspended, by name": ([user_error("bob", "usernames", "User has been suspended")], NO_BOB),
    "a name was changed": ([user_error("bob", "usernames", "Could not find user with usernames")], ALL),
    "protected": ([event("user_protect", user="2")], NO_BOB),
    "protected, in version 1.1": ([{"user_protect": {"id": 2, "timestamp_ms": f"{START}000"}}], NO_BOB),
    "a protected profile": ([{"data": [{"id": "2", "username": "Bob", "protected": True}], "includes": {}}], NO_BOB),
    "public again": ([event("user_unprotect", 60, user="2"), event("user_protect", user="2")], ALL),
    "public but suspended": ([event("user_suspend", user="2"), event("user_unprotect", 60, user="2")], NO_BOB),
    "dropped": ([event("drop", tweet="20")], NO_TEA),
    "dropped and back": ([event("undrop", 60, tweet="20"), event("drop", tweet="20")], ALL),
}


@pytest.mark.parametrize("case", X_NOTICES)
def test_xs_notices_are_honoured(folder, case):
    notices, expected = X_NOTICES[case]
    corpus = Corpus.load(folder({"compliance.jsonl": lines(*notices), "posts.jsonl": lines(X_PAGE)}))
    assert (sorted(corpus.articles["id"]), sorted(corpus.shares["user_id"])) == expected


def test_an_id_that_is_a_posts_and_a_users_is_taken_for_the_posts(folder):
    liked = x_post("21", "10", "RT @bob: Tea", retweeted="20")
    corpus = Corpus.load(folder({"a.jsonl": lines(X_PAGE, liked, job("10", "deleted"))}))
    assert (corpus.articles["id"][:], pairs(corpus)) == (["20"], [("20", "10")])


ANN = account("ann", "1")
BOB = account("bob", "2")
TOOT = status(0, ANN, "100", "Kites")


def test_only_mastodons_public_statuses_of_active_accounts_are_read(folder):
    kinds = ["unlisted", "private", "direct", "list", "mutuals_only", "local"]
    regret = status(0, ANN, "300", "Regret")
    deleted = {key: value for key, value in regret.items() if key != "content"} | {"text": "Regret"}
    dump = {
        "timeline.json": [
            TOOT,
            regret,
            *(status(1, ANN, f"20{i}", kind, visibility=kind) for i, kind in enumerate(kinds)),
        ],
        "bob.json": [status(2, BOB, "400", "By Bob"), status(3, BOB, "401", "", reblog=TOOT)],
        "later.json": {"accounts": [BOB | {"suspended": True}]},
        "deleted.json": deleted,
    }
    corpus = Corpus.load(folder(dump))
    assert (sorted(corpus.texts()), pairs(corpus)) == (["Kites", "unlisted"], [])


@pytest.mark.parametrize(
    "path",
    [
        "2026-03-01/100/reblogged_by.json",
        "2026/03/01/100-reblogged_by.json",
        "20260301/100/reblogged_by-page-2026.json",
        "2026/100/reblogged_by.json",
        "01.03.2026/100_reblogged_by.json",
        "2026-03-01/reblogged_by.json",
    ],
)
def test_a_date_in_a_path_is_no_status_id(folder, path):
    decoys = [status(0, ANN, id_, "Decoy") for id_ in ("2026", "20260301", "01")]
    corpus = Corpus.load(folder({"timeline.json": [TOOT, *decoys], path: [BOB]}))
    assert pairs(corpus) == ([(TOOT["uri"], BOB["uri"])] if "100" in path else [])


def test_mastodon_pys_json_is_read_as_the_apis(folder):
    def wrapped(data):
        return {"_mastopy_version": "2.0.1", "_mastopy_type": "Status", "_mastopy_data": data}

    boost = status(1, BOB, "101", "", reblog=TOOT, text=None)
    api = Corpus.load(folder({"a.json": [TOOT, boost]}))
    assert len(api.shares) == 1
    for saved in (lines(wrapped(TOOT), wrapped(boost)), wrapped([TOOT, boost])):
        assert Corpus.load(folder({"a.json": saved})).fingerprint == api.fingerprint


def test_reddits_deletions_win_without_a_time_and_moderators_notices_are_no_shares(folder):
    records = [
        submission(0, "ann", "a", "Title", "[removed]"),
        submission(0, "ann", "a", "Title", "Regret", retrieved_on=START + 5),
        comment(1, "bob", "1", "a", "Regret too", retrieved_on=START + 5),
        comment(1, "[deleted]", "1", "a", "[deleted]"),
        comment(2, "kites-ModTeam", "2", "a", "Removed: spam"),
        comment(3, "cat", "3", "a", "Removed: spam", distinguished="moderator", stickied=True),
        comment(4, "dan", "4", "a", "Hm"),
    ]
    corpus = Corpus.load(folder({"a.jsonl": lines(*records)}))
    assert (corpus.texts(), pairs(corpus)) == (["Title"], [("t3_a", "dan")])


A = at("ann", "a")


def test_a_bluesky_bio_goes_when_a_later_full_profile_lacks_it(folder):
    dump = {
        "1.json": {"profiles": [actor(user, description="Old", indexedAt=iso(1)) for user in ("ann", "bob")]},
        "2.json": {"profiles": [actor("bob", indexedAt=iso(2))]},
        "3.json": {"posts": [view(3, "ann", "a", "Kites")]},
    }
    users = Corpus.load(folder(dump)).users
    assert [(user["id"], user["description"]) for user in users] == [(did("ann"), "Old")]


def test_a_detached_quote_is_no_share(folder):
    def gate(second, user, *quoters):
        uris = [at(quoter, "q") for quoter in quoters]
        return commit(second, user, "app.bsky.feed.postgate", "a", post=A, detachedEmbeddingUris=uris)

    embed = {"record": {"uri": A}}
    quotes = [commit(1, user, POST, "q", text="Look", embed=embed) for user in ("bob", "cat", "dan", "eve")]
    shown = view(1, "dan", "q", "Look", embed=embed) | {"embed": {"record": {"uri": A, "detached": True}}}
    gates = [gate(3, "ann", "bob"), gate(2, "ann", "bob", "cat"), gate(4, "stranger", "eve")]
    capture = lines(commit(0, "ann", POST, "a", text="Kites"), *quotes, *gates)
    corpus = Corpus.load(folder({"capture.jsonl": capture, "posts.json": {"posts": [shown]}}))
    assert (len(corpus.articles), pairs(corpus)) == (5, [(A, did("cat")), (A, did("eve"))])


def test_atprotos_model_dump_is_read_as_the_api(folder):
    def dumped(value):
        if isinstance(value, list):
            return [dumped(item) for item in value]
        if not isinstance(value, dict):
            return value
        names = {key: re.sub("[A-Z]", r"_\g<0>", key).lower().replace("$", "py_") for key in value}
        return {"embed": None, "cursor": None} | {names[key]: dumped(item) for key, item in value.items()}

    lost = {"uri": at("ann", "gone"), "notFound": True}
    answers = {
        "feed.json": {
            "feed": [{"post": view(0, "ann", "a", "K"), "reason": {"by": actor("bob"), "indexedAt": iso(5)}}]
        },
        "posts.json": {"posts": [view(1, "ann", "gone", "Regret")]},
        "thread.json": {"thread": lost},
        "reposts.json": {"uri": A, "repostedBy": [actor("cat")]},
    }
    api = Corpus.load(folder(answers))
    assert (api.texts(), len(api.shares)) == (["K"], 2)
    assert (
        Corpus.load(folder({name: dumped(answer) for name, answer in answers.items()})).fingerprint == api.fingerprint
    )
