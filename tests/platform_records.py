"""Invented records in the shapes that Bluesky, Mastodon, Reddit and X give them."""

import json
from datetime import UTC, datetime

START = 1_750_000_000
POST, LIKE, REPOST = "app.bsky.feed.post", "app.bsky.feed.like", "app.bsky.feed.repost"
FOLLOW, PROFILE = "app.bsky.graph.follow", "app.bsky.actor.profile"


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def iso(second):
    return datetime.fromtimestamp(START + second, UTC).isoformat().replace("+00:00", "Z")


def did(user):
    return f"did:plc:{user}"


def at(user, key, collection=POST):
    return f"at://{did(user)}/{collection}/{key}"


def commit(second, user, collection, key, **record):
    """A Jetstream event of version 1; without a record, a deletion."""
    change = {"rev": "r", "operation": "create" if record else "delete", "collection": collection, "rkey": key}
    if record:
        change["record"] = {"$type": collection, "createdAt": iso(second)} | record
    return {"did": did(user), "time_us": (START + second) * 10**6, "kind": "commit", "commit": change}


def react(second, user, collection, key, uri):
    return commit(second, user, collection, key, subject={"uri": uri, "cid": "c"})


def reply_to(root, parent=None):
    return {"root": {"uri": root}, "parent": {"uri": parent or root}}


def card(url, title="", description=""):
    return {"$type": "app.bsky.embed.external", "external": {"uri": url, "title": title, "description": description}}


def account_event(second, user, active, status=None):
    state = {"did": did(user), "active": active} | ({"status": status} if status else {})
    return {"did": did(user), "time_us": (START + second) * 10**6, "kind": "account", "account": state}


def version_2(event, framed=False):
    kind = event["kind"]
    flat = {"$type": f"network.bsky.jetstream.subscribeEvents#{kind}", "seq": 1, "did": event["did"]}
    flat["time"] = iso(event["time_us"] // 10**6 - START)
    flat |= event["commit"] if kind == "commit" else {kind: event[kind]}
    return {"$type": "message", "payload": flat} if framed else flat


def actor(user, **more):
    return {"did": did(user), "handle": f"{user}.example", "createdAt": iso(-9999)} | more


def view(second, user, key, text, **record):
    record = {"$type": POST, "text": text, "createdAt": iso(second)} | record
    return {"uri": at(user, key), "author": actor(user), "record": record, "indexedAt": iso(second)}


def account(name, id_, home="one.example", asked="one.example", note=""):
    acct = name if home == asked else f"{name}@{home}"
    return {
        "id": id_,
        "acct": acct,
        "uri": f"https://{home}/users/{name}",
        "url": f"https://{home}/@{name}",
        "note": note,
    }


def status(second, by, id_, content, parent=None, **more):
    return {
        "id": id_,
        "uri": f"{by['uri']}/statuses/{id_}",
        "url": f"{by['url']}/{id_}",
        "created_at": iso(second),
        "account": by,
        "content": content,
        "visibility": "public",
        "in_reply_to_id": parent and parent["id"],
        "in_reply_to_account_id": parent and parent["account"]["id"],
    } | more


def submission(second, author, id_, title, selftext="", **more):
    own = {"url": f"https://www.reddit.com/r/kites/comments/{id_}/", "subreddit": "kites"}
    return (
        {"id": id_, "author": author, "created_utc": START + second, "title": title, "selftext": selftext} | own | more
    )


def comment(second, author, id_, on, body, **more):
    return {"id": id_, "author": author, "created_utc": str(START + second), "link_id": f"t3_{on}", "body": body} | more


def x_post(id_, author, text, conversation=None, more=None, **references):
    named = [{"type": kind, "id": other} for kind, other in references.items()]
    post = {"id": id_, "author_id": author, "text": text, "created_at": iso(int(id_))}
    return (
        post | {"conversation_id": conversation or id_} | ({"referenced_tweets": named} if named else {}) | (more or {})
    )


def capture(posts=120):
    """Posts that link to pages of two kinds, each reposted by people of its own kind. Yields Jetstream events."""
    for number in range(posts):
        kind, word = [("reliable", "council budget report"), ("unreliable", "miracle cure secret")][number % 2]
        url = f"https://www.{kind}.example/story/{number}?utm_source=bluesky"
        embed = card(url, f"{word} number{number}", f"More on the {word}, part{number}.")
        yield commit(number, f"author{number}", POST, f"p{number}", text=f"{word} post{number}", embed=embed)
        for reader in range(3):
            user = f"{kind}{(number // 2 + reader) % 9}"
            yield react(number + 1, user, REPOST, f"r{number}", at(f"author{number}", f"p{number}"))
