"""Mastodon: statuses, contexts, searches and lists of accounts from the API, and the events of its stream."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from selectolax.lexbor import LexborHTMLParser

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.readers.activity import OTHER_EVENT, Activity, as_items, moment

PRIVATE = "post that is not public"
UNNAMED_LIST = "account in a list whose file name has no known status or account id"
UNCLEAR_DELETION = "deletion that names no known status"

_PUBLIC = ("public", "unlisted", None)  # None where a dump was trimmed. Forks have more kinds, all of them restricted
_APPROVED_QUOTES = ("accepted", "blocked_account", "blocked_domain", "muted_account", None)
_MONTH = r"(?:0[1-9]|1[0-2])"
_CLOCK = r"[T_ -]\d\d(?:[-_:.]\d\d){1,2}|T\d{4,6}"
_DATE = rf"(?:19|20)\d\d(?:([-_./]?){_MONTH}\1[0-3]\d(?:{_CLOCK})?|[-_./]{_MONTH})"
_DAY_FIRST = r"[0-3]\d[-_.][0-3]\d[-_.](?:19|20)\d\d"
_NO_ID = re.compile(rf"(?i)(?<!\d)(?:{_DATE}|{_DAY_FIRST}|(?:page|part|day|week)[-_ ]?\d+)(?!\d)")


def _is_account(value: Any) -> bool:
    match value:
        case {"acct": _, "url": _} | {"acct": _, "uri": _}:
            return "text" not in value
    return False


def _is_status(value: Any) -> bool:
    match value:
        case {"uri": _, "account": dict()}:
            return "content" in value or {"text", "visibility"} <= value.keys()
    return False


def _ids_in(file: str) -> list[str]:
    """What may be an id in a file's path, the likeliest first. Dates and page numbers are none."""
    path = _NO_ID.sub("/", file)
    found = re.findall(r"[^\W_]+", path) + re.findall(r"\d+", path)
    years = [word for word in found if re.fullmatch(r"20[12]\d|203[0-5]", word)]
    numbers = [word for word in found if word.isdigit() and word not in years]
    return sorted((word for word in found if not (numbers and word in years)), key=len, reverse=True)


@lru_cache(2**12)
def _plain(markup: str) -> tuple[str, list[str | None]]:
    """The text of some HTML, and its links other than mentions and hashtags."""
    tree = LexborHTMLParser(markup)
    for added in tree.css(".quote-inline"):  # "RE: address", for servers that cannot show quotes
        added.remove()
    for node in tree.css("br, p, li, blockquote, pre, h1, h2, h3, h4"):
        node.insert_after("\n")
    links = [anchor.attributes.get("href") for anchor in tree.css("a:not(.mention):not(.hashtag)")]
    return tree.text().strip(), links


class _Seen(NamedTuple):
    """A status or account, and where its local id was seen."""

    uri: str
    file: str
    owner: str | None


class Mastodon(Activity):
    """Replies, deletions and lists name things by an `id` that holds on one server only, so they wait for `finish`."""

    name = "mastodon"

    @staticmethod
    def recognises(value: dict[str, Any]) -> bool:
        match value:
            case {"_mastopy_data": _} | {"ancestors": list(), "descendants": _}:
                return True
            case {"event": event, "payload": str() | dict()}:
                return "stream" in value or event in ("update", "status.update", "delete")
        found = [value, *as_items(value.get("statuses")), *as_items(value.get("accounts"))]
        return any(_is_status(item) or _is_account(item) for item in found)

    def __init__(self, draft: CorpusBuilder) -> None:
        super().__init__(draft)
        self._servers: dict[str, set[str]] = defaultdict(set)  # the server that a file came from, where it shows
        self._statuses: dict[str, set[_Seen]] = defaultdict(set)
        self._accounts: dict[str, set[_Seen]] = defaultdict(set)
        self._listed: dict[str, list[str]] = defaultdict(list)
        self._waiting: list[Callable[[], None]] = []

    def read(self, value: dict[str, Any]) -> None:
        match value:
            case {"_mastopy_data": records}:  # as Mastodon.py's `to_json` saves a record, or a list of them
                self.each(as_items(records), self.read)
            case _ if _is_status(value):
                self._status(value)
            case _ if _is_account(value):
                self._listed[self.file].append(self._account(value))
            case {"descendants": below}:
                # A context leaves out the status that was asked about, but its first ancestor began the thread.
                above = value.get("ancestors")
                self.each(above, self._status)
                self.each(below, partial(self._status, first=above[0]["uri"] if above else None))
            case {"statuses": _} | {"accounts": _}:
                self.each(value.get("statuses"), self._status)
                self.each(value.get("accounts"), self._account)
            case {"event": "delete"}:
                self._waiting.append(partial(self._delete, str(value["payload"]), self.file))
            case {"event": "update" | "status.update"}:
                self._status(_unwrapped(value["payload"]))
            case _:
                self.skipped[OTHER_EVENT] += 1

    def _account(self, account: dict[str, Any]) -> str:
        user = account.get("uri") or account["url"]
        url = account.get("url")
        self._accounts[str(account.get("id"))].add(_Seen(user, self.file, None))
        if url and url != user:  # servers before version 4.2 give only the url
            self.alias(url, user)
        if "@" not in account.get("acct", "@"):
            self._servers[self.file].add(user.split("/")[2])
        if account.get("suspended"):
            self.account(user, False, None)
        if account.get("note") is not None:
            self.profile(user, _plain(account["note"] or "")[0], moment(account.get("last_status_at")))
        return user

    def _status(self, status: dict[str, Any], first: str | None = None) -> str:
        uri = status["uri"]
        if status.get("visibility") not in _PUBLIC:
            self.skipped[PRIVATE] += 1
            return uri
        # In answer to a deletion, the server gives the status with its source `text` in place of its `content`.
        if status.get("content") is None and status.get("text") is not None:
            self.delete(uri)
            return uri
        user = self._account(status["account"])
        time = moment(status.get("created_at"))
        self._statuses[str(status.get("id"))].add(_Seen(uri, self.file, str(status["account"].get("id"))))
        if status.get("reblog"):
            self.reaction(uri, user, self._status(status["reblog"]), time, True)
            return uri
        text, links = _plain(status["content"] or "")
        version = moment(status.get("edited_at"))
        if status.get("url") and status["url"] != uri:
            self.alias(status["url"], uri)
        if self.wants_links:
            card = status.get("card") or {}
            self.link(uri, version, card.get("url"), card.get("title"), card.get("description"))
            for address in links:
                self.link(uri, version, address)
        post = partial(self.post, uri, user, time, version, text, title=status.get("spoiler_text") or None)
        quote = status.get("quote") or {}
        if quote.get("state") not in _APPROVED_QUOTES:  # the author has not agreed to be quoted
            quote = {}
        shown = quote if _is_status(quote) else quote.get("quoted_status")  # forks put the status here itself
        quoted = self._status(shown) if shown else None
        parent = status.get("in_reply_to_id")
        quoted_id = None if shown else quote.get("quoted_status_id")
        if not parent and not quoted_id:
            post(quoted=quoted)
            return uri
        file = self.file
        owner = status.get("in_reply_to_account_id")

        def later() -> None:
            thread = parent and (first or self._find(self._statuses, parent, file, owner) or "unknown")
            named = quoted_id and (self._find(self._statuses, quoted_id, file) or "unknown")
            post(thread=thread, quoted=quoted or named)

        self._waiting.append(later)
        return uri

    def _find(self, known: dict[str, set[_Seen]], local_id: Any, file: str, owner: Any = None) -> str | None:
        """What a local id in `file` names, if only one thing can be meant. `owner` is its account's local id."""

        def same_server(seen: _Seen) -> bool:
            here = self._servers[file]
            there = self._servers[seen.file]
            if here and there:
                return bool(here & there)
            return seen.file == file or not owner or seen.owner == str(owner)

        fits = list(filter(same_server, known.get(str(local_id), ())))
        for narrowed in (fits, [s for s in fits if s.owner == str(owner)], [s for s in fits if s.file == file]):
            if len(uris := {seen.uri for seen in narrowed}) == 1:
                return uris.pop()
        return None

    def _delete(self, local_id: str, file: str) -> None:
        if uri := self._find(self._statuses, local_id, file):
            self.delete(uri)
        else:
            self.skipped[UNCLEAR_DELETION] += 1

    def finish(self) -> None:
        self.each(self._waiting, lambda step: step())
        for file, users in self._listed.items():
            self._list(file, users)

    def _list(self, file: str, users: list[str]) -> None:
        """A list of accounts does not say what it lists. Its file's name must, as in "1234/reblogged_by.json"."""
        kind = ["reblog", *re.findall("followers|following|reblog|boost|favou?rite", file.lower())][-1]
        known = self._accounts if kind in ("followers", "following") else self._statuses
        subject = next(filter(None, (self._find(known, local_id, file) for local_id in _ids_in(file))), None)
        if subject is None:
            self.skipped[UNNAMED_LIST] += len(users)
            return
        for user in users:
            self.listed(kind, subject, user)


def _unwrapped(payload: Any) -> Any:
    """The stream sends a status as JSON inside a string."""
    try:
        return json.loads(payload) if isinstance(payload, str) else payload
    except ValueError:
        return None
