"""X: posts from version 2 of the API, as twarc2 saves them (pages, flattened or a stream), and from version 1.1."""

import html
import math
import re
from email.utils import parsedate_to_datetime
from typing import Any

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.readers.activity import (
    OTHER_EVENT,
    UNAVAILABLE,
    Activity,
    as_items,
    in_seconds,
    is_labelled,
    moment,
)

NO_ORIGINAL = "retweet that does not name its original"

_MARKS = {"referenced_tweets", "edit_history_tweet_ids", "note_tweet", "retweeted_status", "in_reply_to_status_id_str"}
# What each event of the compliance streams makes of an account: whether it is active again, and as to which cause.
_ACCOUNT_EVENTS = {
    "user_delete": (False, "deleted"),
    "user_undelete": (True, "deleted"),
    "user_suspend": (False, "suspended"),
    "user_unsuspend": (True, "suspended"),
    "user_protect": (False, "protected"),
    "user_unprotect": (True, "protected"),
}
_OTHER_EVENTS = {"scrub_geo", "withheld", "status_withheld", "user_withheld", "tweet_edit", "user_profile_modification"}
_EVENTS = {"delete", "drop", "undrop", *_ACCOUNT_EVENTS, *_OTHER_EVENTS}
_SUBJECTS = {"tweet", "status", "user", "id", "user_id"}
_JOB = "job"
_OWN_SITE = re.compile(r"https?://([^/]+\.)?(twitter\.com|x\.com|t\.co)(/|$)", re.IGNORECASE)
_ASKED = re.compile(r"/(?:tweets|users)/(\d+)/(retweeted_by|liking_users|liked_tweets|followers|following)\b")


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


def _has_text(record: dict[str, Any]) -> bool:
    return "text" in record or "full_text" in record


def _is_post(value: Any) -> bool:
    """A table of one's own may have `id` and `text` too, so more is needed. With labels, it is such a table."""
    match value:
        case {"id_str": _, "created_at": _, "user": dict()}:  # version 1.1
            pass
        case {"author_id": _, "author": dict()} | {"author_id": _, "conversation_id": _, "created_at": _}:
            pass
        case _ if not (isinstance(value, dict) and _MARKS & value.keys()):
            return False
    return bool(id_of(value)) and _has_text(value) and not is_labelled(value)


def _notice_in(value: Any) -> str | None:
    """The kind of a compliance event, from the stream of either version, or `_JOB` for a line from a batch job."""
    match value:
        case {"action": "delete", "reason": _} if id_of(value):
            return _JOB
        case dict() if not id_of(value):
            for kind, event in value.items():
                if kind in _EVENTS and isinstance(event, dict) and _SUBJECTS & event.keys():
                    return kind
    return None


class X(Activity):
    name = "x"

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        match value:
            case {"data": _, "includes": _} | {"data": _, "matching_rules": _} | {"meta": {"result_count": _}}:
                return True
            case {"__twarc": _} if not is_labelled(value):
                return True
        if any(isinstance(error, dict) and "resource_type" in error for error in as_items(value.get("errors"))):
            return True
        items = [value, *as_items(value.get("data"))[:1], *as_items(value.get("statuses"))[:1]]
        return any(_is_post(item) or _notice_in(item) for item in items)

    def __init__(self, draft: CorpusBuilder) -> None:
        super().__init__(draft)
        # Of the page that is being read: the list that was asked for, when, and the profiles that came with it.
        self._asked: re.Match[str] | None = None
        self._seen: float | None = None
        self._authors: dict[str, dict[str, Any]] = {}
        # Settled at the end, since a notice may come before what it names.
        self._ids_by_name: dict[str, str] = {}
        self._suspended_names: list[tuple[str, float | None]] = []
        self._drops: dict[str, tuple[float, bool]] = {}  # a post's latest event, and whether that hides it

    def finish(self) -> None:
        for name, seen in self._suspended_names:
            if name in self._ids_by_name:
                self.account(self._ids_by_name[name], False, seen, "suspended")
        for post, (_, is_dropped) in self._drops.items():
            if is_dropped:
                self.delete(post)

    def read(self, value: dict[str, Any]) -> None:
        request = value.get("__twarc") or {}
        self._asked = _ASKED.search(request.get("url") or "")
        self._seen = moment(request.get("retrieved_at"))
        includes = value.get("includes") or {}
        self._authors = {id_of(user): user for user in includes.get("users") or ()}
        self.each(value.get("errors"), self._error)
        self.each([user for user in self._authors.values() if user.get("protected")], self._user)
        self.each(includes.get("tweets"), self._post)
        if {"data", "statuses", "meta", "errors"} & value.keys() and not id_of(value):
            self.each(as_items(value.get("data") or value.get("statuses")), self._item)
        else:
            self._item(value)

    def _error(self, error: dict[str, Any]) -> None:
        is_missing = error.get("type", "").endswith("/resource-not-found")
        is_suspended = "been suspended" in error.get("detail", "")
        match error:
            case {"resource_type": "tweet"}:
                self.skipped[UNAVAILABLE] += 1
                if is_missing:
                    self.delete(error.get("resource_id") or error["value"])
            case {"resource_type": "user"} if is_missing or is_suspended:
                named = str(error.get("resource_id") or error["value"])
                if named.isdigit() and "username" not in error.get("parameter", ""):
                    self.account(named, False, self._seen, "suspended" if is_suspended else "deleted")
                elif is_suspended:  # a name that is only not found may have been changed
                    self._suspended_names.append((named.lower(), self._seen))

    def _notice(self, kind: str, item: dict[str, Any]) -> None:
        if kind in _OTHER_EVENTS or item.get("reason") in _OTHER_EVENTS:  # such as a place, which we do not read
            self.skipped[OTHER_EVENT] += 1
            return
        if kind == _JOB:  # it does not say whether its id is a post's or a user's
            cause = item["reason"] if item["reason"] in ("suspended", "protected") else "deleted"
            self.remove(id_of(item), moment(item.get("redacted_at")) or math.inf, cause)
            return
        event = item[kind]
        time = in_seconds(event.get("timestamp_ms"), 1e3) or moment(event.get("event_at") or event.get("timestamp_ms"))
        if kind in _ACCOUNT_EVENTS:
            active, cause = _ACCOUNT_EVENTS[kind]
            self.account(id_of(event.get("user") or event), active, time or (0 if active else math.inf), cause)
            return
        post = id_of(event.get("tweet") or event["status"])
        if kind == "delete":
            self.delete(post)
        else:
            state = time or 0, kind == "drop"
            self._drops[post] = max(state, self._drops.get(post, state))

    def _item(self, item: dict[str, Any]) -> None:
        subject, kind = self._asked.groups() if self._asked else ("", None)
        if _has_text(item):
            self._post(item)
            if kind == "liked_tweets":
                self.listed(kind, id_of(item), subject)
        elif notice := _notice_in(item):
            self._notice(notice, item)
        elif "username" in item:
            user = self._user(item)
            if kind:
                self.listed(kind, subject, user)
        else:
            self.skipped[OTHER_EVENT] += 1

    def _user(self, user: dict[str, Any], time: float | None = None) -> str:
        id_ = id_of(user)
        if "description" in user:
            self.profile(id_, html.unescape(user["description"] or ""), self._seen or time)
        protected = user.get("protected")
        if protected is True or (protected is False and self._seen):
            self.account(id_, not protected, self._seen or time, "protected")
        if name := user.get("username") or user.get("screen_name"):
            self._ids_by_name[name.lower()] = id_
        return id_

    def _post(self, post: dict[str, Any]) -> None:
        id_ = id_of(post)
        time = moment(iso_time(post.get("created_at")))
        author_id = str(post.get("author_id") or "")
        author = post.get("author") or post.get("user") or self._authors.get(author_id) or {}
        user = self._user(author, time) or author_id or None
        named = self._references(post)
        if "retweeted" in named:  # its own text is only the start of the original's
            self.reaction(id_, user, named["retweeted"], time, True)
            return
        text = full_text(post)
        if text.startswith("RT @") and "user" not in post and not named:
            self.skipped[NO_ORIGINAL] += 1
            return
        # Each edit has an id of its own. The first lasts, and the last has the text.
        edits = [str(edit) for edit in post.get("edit_history_tweet_ids") or [id_]]
        version = edits.index(id_) if id_ in edits else len(edits)
        if re.search(r"\d\.\d|\de\+\d", f"{edits[0]} {user}"):
            raise TypeError("an id has lost digits, as it does when it is saved as a decimal number")
        for edit in {*edits, id_} - {edits[0]}:
            self.alias(edit, edits[0])
        first = str(post.get("conversation_id") or id_)
        is_reply = "replied_to" in named or post.get("in_reply_to_user_id")
        thread = first if is_reply and first not in edits else named.get("replied_to")
        self.post(edits[0], user, time, version, text, thread=thread, quoted=named.get("quoted"))
        for part in (post, post.get("note_tweet"), post.get("extended_tweet")) if self.wants_links else ():
            for link in ((part or {}).get("entities") or {}).get("urls") or ():
                card = link.get("unwound") or link
                address = link.get("unwound_url") or (link.get("unwound") or {}).get("url") or link.get("expanded_url")
                if address and not _OWN_SITE.match(address):
                    self.link(edits[0], version, address, card.get("title"), card.get("description"))

    def _references(self, post: dict[str, Any]) -> dict[str, str]:
        """The ids that a post retweets, quotes and replies to. Posts that come inside it are read too."""
        inside = [*(post.get("referenced_tweets") or ()), post.get("retweeted_status"), post.get("quoted_status")]
        self.each([one for one in inside if one and _has_text(one)], self._post)
        named = {
            "retweeted": id_of(post.get("retweeted_status") or {}),
            "quoted": post.get("quoted_status_id_str") or id_of(post.get("quoted_status") or {}),
            "replied_to": post.get("in_reply_to_status_id_str") or post.get("in_reply_to_status_id"),
        } | {one["type"]: one["id"] for one in post.get("referenced_tweets") or ()}
        return {kind: str(id_) for kind, id_ in named.items() if id_}
