"""Bluesky: Jetstream's events, in versions 1 and 2, and the answers of the API, also as atproto saves them."""

import json
import re
from itertools import chain
from typing import Any

from audience_reg.data.readers.activity import OTHER_EVENT, UNAVAILABLE, Activity, as_items, in_seconds, moment

_POST = "app.bsky.feed.post"
_REPOST = "app.bsky.feed.repost"
_LIKE = "app.bsky.feed.like"
_FOLLOW = "app.bsky.graph.follow"
_PROFILE = "app.bsky.actor.profile"
_GATE = "app.bsky.feed.postgate"  # has the key of the post that it guards, and lists the quotes detached from it
_RECORDS = {_POST, _REPOST, _LIKE, _FOLLOW}
_EVENTS = {"kind", "commit", "collection", "identity", "account", "sync"}
_LISTS = ("likes", "repostedBy", "follows", "followers", "feed", "posts", "thread", "profiles", "actors")
_OF_A_TABLE = {"id", "text", "user_id", "userId"}
_ONLY_IN_FULL_PROFILES = {"description", "indexedAt", "followersCount", "postsCount"}
_ONLY_UNREACHABLE = ("desynchronized", "throttled")  # the account's server has trouble; nobody removed anything

_FROM_MODEL = re.compile(r'"(py_type|indexed_at|created_at|reposted_by|not_found|display_name)":')


def _starts(value: Any, key: str, prefix: str) -> bool:
    return isinstance(value, dict) and str(value.get(key)).startswith(prefix)


def _is_view(value: Any) -> bool:
    """Whether this is a post, an item of a feed or thread, or a profile, as the API gives them."""
    match value:
        case {"uri": str(uri), "record": dict()} | {"uri": str(uri), "notFound": _} if uri.startswith("at://"):
            return True
        case {"did": str(did), "handle": _} if did.startswith("did:") and _OF_A_TABLE.isdisjoint(value):
            return True
        case {"post": dict(inner)} | {"value": inner}:
            return _is_view(inner)
    return False


class Bluesky(Activity):
    name = "bluesky"

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        event = value["payload"] if isinstance(value.get("payload"), dict) else value
        if _starts(event, "$type", "network.bsky.jetstream"):
            return True
        if _starts(event, "did", "did:") and ("time_us" in event or "seq" in event):
            return not _EVENTS.isdisjoint(event)
        value = in_camel_case(value)
        named = _starts(value, "uri", "at://") or _starts(value.get("subject"), "did", "did:")
        lists = [as_items(value[key]) for key in value.keys() & _LISTS]
        return bool(named and lists) or value.get("feed") == [] or any(map(_is_view, chain([value], *lists)))

    def read(self, value: dict[str, Any]) -> None:
        if "time_us" in value:
            self._event(value, value.get("commit"), in_seconds(value["time_us"], 1e6))
        elif "payload" in value:
            self.read(value["payload"])
        elif "seq" in value:
            self._event(value, value if "collection" in value else None, moment(value.get("time")))
        else:
            self._answer(in_camel_case(value))

    def _event(self, event: dict[str, Any], commit: dict[str, Any] | None, seen: float | None) -> None:
        did = event["did"]
        if commit is None:
            if account := event.get("account"):
                self.account(did, account["active"] or account.get("status") in _ONLY_UNREACHABLE, seen)
            else:
                self.skipped[OTHER_EVENT] += 1
        elif (collection := commit["collection"]) in _RECORDS:
            uri = "/".join(("at:/", did, collection, commit["rkey"]))
            if commit["operation"] == "delete":
                self.delete(uri, seen)
            elif collection == _POST:
                self._post(uri, did, commit["record"], seen)
            elif collection == _FOLLOW:
                self.follow(uri, did, commit["record"]["subject"])
            else:
                record = commit["record"]
                self.reaction(uri, did, record["subject"]["uri"], _time(record, seen), collection == _REPOST)
        elif collection == _PROFILE:
            deleted = commit["operation"] == "delete"
            self.profile(did, None if deleted else commit["record"].get("description"), seen)
        elif collection == _GATE:
            post = "/".join(("at:/", did, _POST, commit["rkey"]))
            quotes = (commit.get("record") or {}).get("detachedEmbeddingUris") or ()
            for quote in [None, *map(str, quotes)]:  # an empty list replaces an earlier one too
                self.detach(quote, post, seen or 0)
        else:
            self.skipped[OTHER_EVENT] += 1

    def _post(self, uri: str, did: str, record: dict[str, Any], seen: float | None) -> None:
        reply = record.get("reply")
        embed = record.get("embed") or {}
        thread = (reply.get("root") or reply["parent"])["uri"] if reply else None
        quoted = _quoted(embed).get("uri")
        if quoted and f"/{_POST}/" not in quoted:  # a feed or a list can be embedded too
            quoted = None
        self.post(uri, did, _time(record, seen), seen, record.get("text"), thread=thread, quoted=quoted)
        if self.wants_links:
            card = (embed.get("media") or embed).get("external") or {}
            if not str(card.get("uri")).startswith(("https://media.tenor.com/", "https://static.klipy.com/")):  # a GIF
                self.link(uri, seen, card.get("uri"), card.get("title"), card.get("description"))
            for facet in record.get("facets") or ():
                for feature in facet["features"]:
                    self.link(uri, seen, feature.get("uri"))

    def _answer(self, value: dict[str, Any]) -> None:
        kind = next((key for key in _LISTS if key in value), "")
        if kind == "likes":
            self.each(
                value[kind], lambda like: self.listed(kind, value["uri"], self._actor(like["actor"]), _time(like))
            )
        elif kind in ("repostedBy", "follows", "followers"):  # the times here are those of the accounts
            subject = value["uri"] if kind == "repostedBy" else self._actor(value["subject"])
            self.each(value[kind], lambda actor: self.listed(kind, subject, self._actor(actor)))
        elif kind or _is_view(value):
            self._walk(as_items(value.get(kind, value)))
        else:
            self.skipped[OTHER_EVENT] += 1

    def _actor(self, actor: dict[str, Any]) -> str:
        # The short form of a profile never has a description. The full form lacks one if it was removed.
        if _ONLY_IN_FULL_PROFILES & actor.keys():
            self.profile(actor["did"], actor.get("description"), moment(actor.get("indexedAt")))
        return actor["did"]

    def _walk(self, nodes: list[Any]) -> None:
        """Read views, and the views inside them. The list grows as it is read, since threads can be very deep."""
        self.each(nodes, lambda node: nodes.extend(filter(None, self._node(node))))

    def _node(self, node: dict[str, Any]) -> list[Any]:
        """Read one view, and give those inside it."""
        match node:
            case {"post": post}:
                reason = node.get("reason") or {}
                reply = node.get("reply") or {}
                if "by" in reason:  # otherwise the post is only pinned
                    by = self._actor(reason["by"])
                    self.reaction(reason.get("uri"), by, post["uri"], moment(reason.get("indexedAt")), True)
                return [post, reply.get("root"), reply.get("parent"), node.get("parent"), *(node.get("replies") or ())]
            case {"notFound": True} | {"blocked": True} | {"detached": True}:
                self.skipped[UNAVAILABLE] += 1
                if node.get("notFound"):
                    self.delete(node["uri"])
            case {"handle": _}:
                self._actor(node)
            case {"author": author, "uri": uri}:
                record = node.get("record") or node["value"]  # the second, in a post that is quoted
                self._post(uri, self._actor(author), record, moment(node.get("indexedAt")))
                quoted = [_quoted(embed) for embed in (node.get("embed"), *(node.get("embeds") or ())) if embed]
                for view in quoted:
                    if view.get("detached"):
                        self.detach(uri, view["uri"])
                return [view for view in quoted if f"/{_POST}/" in view.get("uri", "")]
            case _:
                return [node["value"]]
        return []


def _quoted(embed: dict[str, Any]) -> dict[str, Any]:
    """What an embed quotes. Beside a picture or a link, it lies one level deeper."""
    record = embed.get("record") or {}
    return record if "uri" in record else record.get("record") or {}


def _time(record: dict[str, Any], seen: float | None = None) -> float | None:
    """The time that the record claims, unless the server saw it earlier: a client's clock can say anything."""
    claimed = moment(record.get("createdAt") or record.get("created_at"))
    return claimed if claimed and (not seen or claimed < seen) else seen


def in_camel_case(value: dict[str, Any]) -> dict[str, Any]:
    """atproto's models have "indexed_at" for Bluesky's "indexedAt", and null for every field that is absent."""
    text = json.dumps(value)
    return json.loads(text, object_hook=_respelled) if _FROM_MODEL.search(text) else value


def _respelled(record: dict[str, Any]) -> dict[str, Any]:
    return {_camel_case(key): value for key, value in record.items() if value is not None}


def _camel_case(key: str) -> str:
    return "$type" if key == "py_type" else re.sub(r"_(\w)", lambda match: match[1].upper(), key)
