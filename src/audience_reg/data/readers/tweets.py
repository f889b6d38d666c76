"""Tweets as Twitter's API gave them (versions 1.1 and 2), which several public sets hold."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.data.ingest.json_objects import json_objects

UNREADABLE = "tweet that is unreadable or names no user"
_WRAPPERS = ("retweets", "recent_tweets", "statuses", "data")


@dataclass(frozen=True, slots=True)
class Tweet:
    id: str
    user_id: str
    time: str | None
    text: str
    description: str | None
    is_retweet: bool

    @property
    def order(self) -> tuple[int, str]:
        return len(self.id), self.id  # ids rise with time


def id_of(record: dict[str, Any]) -> str:
    return str(record.get("id_str") or record.get("id") or "")


def full_text(record: dict[str, Any]) -> str:
    """A long tweet's `text` is cut short, and the whole is in another field."""
    whole = (record.get("note_tweet") or {}).get("text") or (record.get("extended_tweet") or record).get("full_text")
    return html.unescape(whole or record.get("text") or "")


def iso_time(time: Any) -> Any:
    """Version 1.1 spells a time as "Mon Jan 05 10:00:00 +0000 2015"."""
    try:
        return parsedate_to_datetime(time).isoformat() if time[:1].isalpha() else time
    except (TypeError, ValueError):
        return time


def _with_whole_original(record: dict[str, Any], included: dict[str, Any]) -> str:
    """The text. A retweet's is "RT @name: " and only the start of the original, which may come with it."""
    named: Any = next((one for one in record.get("referenced_tweets") or () if one.get("type") == "retweeted"), {})
    original = full_text(record.get("retweeted_status") or included.get(id_of(named)) or named)
    text = full_text(record)
    start = re.match(r"RT @\w+: ", text)
    return (start[0] if start else "") + original if original else text


def _is_retweet(record: dict[str, Any]) -> bool:
    kinds = [one.get("type") for one in record.get("referenced_tweets") or ()]
    return bool(record.get("retweeted_status")) or "retweeted" in kinds


def parse(record: Any, included: dict[str, dict[str, Any]], user_id: str | None) -> Tweet | None:
    """`included` has the users and tweets that version 2 lists beside a page; `user_id` is the owner of a timeline."""
    if not isinstance(record, dict):
        return None
    user_id = record.get("author_id") or user_id
    user = record.get("user") or record.get("author") or included["users"].get(str(user_id), {"id": user_id})
    if not isinstance(user, dict) or not id_of(user):
        return None
    text = _with_whole_original(record, included["tweets"])
    is_retweet = _is_retweet(record) or text.startswith("RT @")
    return Tweet(id_of(record), id_of(user), record.get("created_at"), text, user.get("description"), is_retweet)


def read_tweets(files: Files, name: str, draft: CorpusBuilder, user_id: str | None = None) -> Iterator[Tweet]:
    """The tweets in a file: one, a list, one a line, or under "retweets", "statuses" or "data"."""
    damage: Counter[str] = Counter()
    whole = files.json(name) if name.lower().endswith(".json") else None  # the quick way, for a file a tweet
    found = False
    for value in json_objects(files.path(name), name, damage) if whole is None else [whole]:
        found = True
        includes = (value.get("includes") if isinstance(value, dict) else None) or {}
        if isinstance(value, dict):
            value = next((value[key] or [] for key in _WRAPPERS if key in value), value)
        included = {kind: {id_of(one): one for one in includes.get(kind) or ()} for kind in ("users", "tweets")}
        for record in value if isinstance(value, list) else [value]:
            if tweet := parse(record, included, user_id):
                yield tweet
            else:
                draft.skipped[UNREADABLE] += 1
    draft.skipped[UNREADABLE] += damage.total() or int(not found and not name.endswith("retweets.json"))


class Sharers:
    """Adds shares to a draft, and at the end their users, each with the latest description seen."""

    def __init__(self, draft: CorpusBuilder) -> None:
        self.draft = draft
        self.users: dict[str, tuple[tuple[int, str], str | None]] = {}
        draft.twitter_ids = True

    def share(self, article_id: str, tweet: Tweet, is_retweet: bool = False) -> None:
        # A retweet's text is someone else's, often the article itself, so it is no comment.
        comment = None if is_retweet or tweet.is_retweet else tweet.text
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
