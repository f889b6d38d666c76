"""Tweets as Twitter's API gave them (versions 1.1 and 2), which several public sets hold."""

import html
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from audience_reg.data.ingest.draft import Draft
from audience_reg.data.ingest.files import Files

UNREADABLE = "tweet that is unreadable or names no user"


@dataclass(frozen=True, slots=True)
class Tweet:
    id: str
    user_id: str
    time: str | None
    text: str
    description: str | None

    @property
    def order(self) -> tuple[int, str]:
        return len(self.id), self.id  # ids rise with time


def id_of(record: dict[str, Any]) -> str:
    return str(record.get("id_str") or record.get("id") or "")


def parse(record: Any, authors: dict[str, Any], user_id: str | None) -> Tweet | None:
    """`authors` are the profiles that version 2 lists beside its tweets; `user_id` is the owner of a timeline."""
    if not isinstance(record, dict):
        return None
    user_id = record.get("author_id") or user_id
    user = record.get("user") or record.get("author") or authors.get(str(user_id), {"id": user_id})
    if not isinstance(user, dict) or not id_of(user):
        return None
    text = (record.get("extended_tweet") or record).get("full_text") or record.get("text") or ""
    return Tweet(id_of(record), id_of(user), record.get("created_at"), html.unescape(text), user.get("description"))


def read_tweets(files: Files, name: str, draft: Draft, user_id: str | None = None) -> Iterator[Tweet]:
    """The tweets in a file: one, a list, one a line, or wrapped as {"retweets": [...]} or {"data": [...]}."""
    whole = files.json(name)
    values = [whole] if whole is not None else [_json(line) for line in files.lines(name) if line.strip()]
    for value in values:
        authors = {}
        if isinstance(value, dict):
            authors = {id_of(user): user for user in (value.get("includes") or {}).get("users", [])}
            value = next((value[key] or [] for key in ("retweets", "recent_tweets", "data") if key in value), value)
        for record in value if isinstance(value, list) else [value]:
            if tweet := parse(record, authors, user_id):
                yield tweet
            else:
                draft.skipped[UNREADABLE] += 1
    if not values and not name.endswith("retweets.json"):
        draft.skipped[UNREADABLE] += 1


def _json(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


class Sharers:
    """Adds shares to a draft, and at the end their users, each with the latest description seen."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.users: dict[str, tuple[tuple[int, str], str | None]] = {}
        draft.twitter_ids = True

    def share(self, article_id: str, tweet: Tweet, is_retweet: bool = False) -> None:
        # A retweet's text is someone else's, often the article itself, so it is no comment.
        comment = None if is_retweet or tweet.text.startswith("RT @") else tweet.text
        self.draft.add(
            "shares", article_id=article_id, user_id=tweet.user_id, id=tweet.id, time=tweet.time, text=comment
        )
        self.describe(tweet.user_id, tweet.description, tweet.order)

    def describe(self, user_id: str, description: str | None, order: tuple[int, str]) -> None:
        known = self.users.setdefault(user_id, ((-1, ""), None))
        if isinstance(description, str) and description.strip() and order > known[0]:
            self.users[user_id] = order, html.unescape(description)

    def finish(self) -> None:
        for user_id, (_, description) in sorted(self.users.items()):
            self.draft.add("users", id=user_id, description=description)
