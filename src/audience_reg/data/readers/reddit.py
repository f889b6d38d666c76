"""Reddit: submissions and comments as Pushshift and Arctic Shift archive them, and as Reddit's own API lists them."""

import re
from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import unescape

from audience_reg.data.readers.activity import OTHER_EVENT, Activity, is_labelled, moment

_NO_AUDIENCE = {"[deleted]", "[removed]", "AutoModerator"}
_AFTER_ALL_TIMES = 1e10
_NO_TEXT = re.compile(
    r"\s*\[ ?(deleted|removed)( by [\w ]+)? ?\]\s*|\[ Removed by [^\]]*\].*", re.IGNORECASE | re.DOTALL
)
_OWN_SITE = re.compile(r"https?://([^/]+\.)?(reddit\.com|redd\.it|redditmedia\.com)(/|$)", re.IGNORECASE)


def things(value: Any) -> Iterator[dict[str, Any]]:
    """The submissions and comments in a value: itself, or those under "data", "children" and "replies"."""
    waiting = [value]
    for item in waiting:
        match item:
            case list():
                waiting += item
            case {"title": _} | {"body": _}:
                yield item
                waiting.append(item.get("replies"))
            case dict():
                waiting += map(item.get, ("data", "children"))


def text_of(thing: dict[str, Any], key: str) -> str | None:
    text = thing.get(key)
    return unescape(text) if text and not _NO_TEXT.fullmatch(text) else None


def author_of(thing: dict[str, Any]) -> str | None:
    """The name, which never changes. The older archives have no other id."""
    author = thing.get("author")
    return None if author in _NO_AUDIENCE or str(author).lower().endswith("-modteam") else author


def _version(thing: dict[str, Any]) -> float | None:
    """When this copy was fetched. If it does not say, what it shows as deleted makes it later than other copies."""
    meta = thing.get("_meta") or {}
    if meta.get("was_deleted_later"):
        return moment(meta.get("retrieved_2nd_on")) or _AFTER_ALL_TIMES + 2
    retrieved = moment(thing.get("retrieved_on") or thing.get("retrieved_utc"))
    gone = sum(bool(_NO_TEXT.fullmatch(str(thing.get(key)))) for key in ("author", "body", "selftext", "title"))
    return retrieved or (_AFTER_ALL_TIMES + gone if gone else None)


def _full_name(id_: str, kind: str) -> str:
    return kind + id_.removeprefix(kind)


class Reddit(Activity):
    name = "reddit"

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        thing = next(things(value), {})
        if not {"id", "author", "created_utc"} <= thing.keys() or is_labelled(thing):
            return False
        return "link_id" in thing or ("title" in thing and bool({"subreddit", "selftext", "permalink"} & thing.keys()))

    def read(self, value: dict[str, Any]) -> None:
        if "link_id" in value and not value.get("replies"):
            self._thing(value)
        elif found := list(things(value)):
            self.each(found, self._thing)
        else:
            self.skipped[OTHER_EVENT] += 1

    def _thing(self, thing: dict[str, Any]) -> None:
        is_comment = "link_id" in thing
        user = author_of(thing)
        text = text_of(thing, "body" if is_comment else "selftext")
        time = moment(thing.get("created_utc"))
        version = _version(thing)
        # Arctic Shift looks a second time, and marks what has gone. Keep only what Reddit then still showed.
        meta = thing.get("_meta") or {}
        if meta.get("was_deleted_later"):
            text = None
            user = None if meta.get("removal_type") in (None, "deleted", "author") else user
        if is_comment:
            if thing.get("distinguished") and thing.get("stickied"):  # a moderator's notice, which may tell the label
                user = None
            thread = _full_name(thing["link_id"], "t3_")
            self.post(f"{thread}/{_full_name(thing['id'], 't1_')}", user, time, version, text, thread=thread)
            return
        id_ = _full_name(thing["id"], "t3_")
        title = text_of(thing, "title")
        quoted = thing.get("crosspost_parent")
        forum = thing.get("subreddit")
        self.post(id_, user, time, version, text, title=title, forum=forum, quoted=quoted)
        self.each(thing.get("crosspost_parent_list"), self._thing)
        address = thing.get("url_overridden_by_dest") or thing.get("url")
        if self.wants_links and address and not _OWN_SITE.match(address):
            # Reddit makes a card for videos only. Otherwise the submission's title stands for the page's.
            card = (thing.get("media") or {}).get("oembed") or {}
            self.link(id_, version, unescape(address), text_of(card, "title") or title, text_of(card, "description"))
