"""What tells of the users to be erased, and how it is taken out of a text or a JSON value."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from audience_reg.data.schema import plain

MARK = "[erased]"
_WORD = re.compile(r"[a-z0-9_]+")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt]|(.))")
# Such an id may be a count or a common word, so it is a mention only after "@" or "u/".
_EVERYDAY = re.compile(r"\d{1,6}|[^\W\d_]{1,4}")
_SHORTEST_QUOTE = 12

_WRITER = re.compile(r"(user|author|account|poster|owner)(id|idstr|name|did|handle)?|screenname|did")
_PERSON = re.compile(r".*((user|author|account|screen|audience)(id|idstr|name)?s?|replyto|mentions?|handle|by)")
_ACCOUNT_IDS = ("id", "id_str", "uri", "url")
_HANDLES = ("handle", "acct", "username", "screen_name")
# A record is a user's own if what stands under one of these keys is.
_OWNER = ("author", "user", "account", "actor", "by", "subject")
_WRAPPED = ("post", "payload", "data", "commit", "record", "reason", "reblog", "retweeted_status")
_TEXTS = ("text", "full_text", "body", "selftext", "title", "description")


def as_id(value: Any) -> str:
    """An id as a corpus holds it."""
    if isinstance(value, bytes):
        with suppress(UnicodeError):
            if value.decode().isprintable():
                return as_id(value.decode())
        return value.hex()
    text = "" if value is None else str(value).strip(" \t\r\n\u00a0")
    return text.partition(".")[0] if ".0" in text and re.fullmatch(r"-?\d+\.0+", text) else text


def unescaped(text: str) -> str:
    """JSON's source as the text that it spells, near enough to search."""
    return _ESCAPE.sub(lambda m: chr(int(m[1], 16)) if m[1] else m[2] or " ", text) if "\\" in text else text


@lru_cache(4096)
def _pattern(name: str, anywhere: bool) -> re.Pattern[str]:
    """The name as a whole: not "u1" in "u10", nor "ann" in "ann-marie"."""
    called = rf"(?:(?<=@)|(?<=\bu/)|(?<=/user/)|(?<=/users/)|(?<=/profile/))(?i:{re.escape(name)})"
    bare = rf"|(?<!\w)(?<!\w[.-]){re.escape(name)}" if anywhere else ""
    return re.compile(rf"(?:{called}{bare})(?!\w|[.-]\w)", re.ASCII)


class Traces:
    """The users' ids, and what a first reading of the files adds: their handles, texts, posts and articles."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids = set(ids)
        self.texts: set[str] = set()
        self.posts: dict[str, str] = {}  # the text of each, by its id
        self.articles: set[str] = set()
        self.handles: set[str] = set()
        self.records = 0  # how many `clean` has taken out
        # Each name under its last word, which a quick search can find.
        self.keys: dict[str, dict[str, bool]] = {}
        self._odd: set[str] = set()
        for id_ in self.ids:
            self._add(id_, not _EVERYDAY.fullmatch(id_))
            self._add(quote(id_, safe=""), not _EVERYDAY.fullmatch(id_))

    def _add(self, name: str, anywhere: bool) -> None:
        key = (_WORD.findall(name.lower()) or [name.lower()])[-1]
        names = self.keys.setdefault(key, {})
        names[name] = names.get(name, False) or anywhere
        if not _WORD.fullmatch(key):
            self._odd.add(key)

    def keys_in(self, text: str) -> list[str]:
        """A quick search, which finds every mention and more."""
        text = text.lower()
        if len(self.keys) < 50:
            return [key for key in self.keys if key in text]
        return [*(self.keys.keys() & _WORD.findall(text)), *(key for key in self._odd if key in text)]

    def _patterns(self, text: str, shortest: int = 0) -> Iterator[re.Pattern[str]]:
        names = [item for key in self.keys_in(text) for item in self.keys[key].items() if len(item[0]) >= shortest]
        return (_pattern(*item) for item in sorted(names, key=lambda item: -len(item[0])))

    def mentioned(self, text: str, shortest: int = 0) -> bool:
        return any(pattern.search(text) for pattern in self._patterns(text, shortest))

    def scrub(self, text: str) -> str:
        """The text without their names and, if it names them, without what it quotes of them."""
        cleaned = text
        for pattern in self._patterns(text):
            cleaned = pattern.sub(MARK, cleaned)
        if cleaned.startswith(f"RT @{MARK}"):
            return f"RT @{MARK}"
        if cleaned != text:
            for quoted in sorted((quoted for quoted in self.texts if quoted in cleaned), key=len, reverse=True):
                cleaned = cleaned.replace(quoted, MARK)
        return cleaned

    def learn(self, record: Any) -> None:
        """Remember the texts and handles in a record of theirs."""
        if not isinstance(record, dict):
            return
        self.texts |= {text for key in _TEXTS if len(text := str(record.get(key) or "")) >= _SHORTEST_QUOTE}
        if self._is_account(record):
            for key in (*_HANDLES, "url", "uri"):
                name = record.get(key)
                if isinstance(name, str) and name and name != "handle.invalid" and (key != "url" or "acct" in record):
                    self.handles.add(name)
                    self._add(name, "." in name)
        for key in (*_OWNER, *_WRAPPED):
            if key == "record" or self.owns(record.get(key)):
                self.learn(record.get(key))

    def _is_account(self, record: dict[str, Any]) -> bool:
        if not any(key in record for key in _HANDLES):
            return False
        named = any(as_id(record.get(key)) in self.ids for key in (*_ACCOUNT_IDS, "did"))
        return named or ("acct" in record and str(record.get("url")) in self.handles)

    def wrote(self, row: dict[str, Any]) -> bool:
        """Whether a field such as "author_id", or a record such as "author", names one of them."""
        for key, value in row.items():
            if isinstance(value, dict) and key in _OWNER:
                if self.owns(value) or (key != "subject" and as_id(value.get("id_str") or value.get("id")) in self.ids):
                    return True
            elif isinstance(value, str | int | float | bytes) and as_id(value) in self.ids:  # noqa: SIM102
                if key == "subject" or _WRITER.fullmatch(plain(key)):
                    return True
        return False

    def owns(self, value: Any) -> bool:
        """Whether a platform's record is their account, or something that they did."""
        if not isinstance(value, dict):
            return False
        return self._is_account(value) or self.wrote(value) or any(self.owns(value.get(key)) for key in _WRAPPED)

    def _names(self, value: Any, key: str) -> bool:
        if isinstance(value, bool) or not isinstance(value, str | int | float | bytes):
            return False
        if (id_ := as_id(value)) in self.ids and not _EVERYDAY.fullmatch(id_):
            return True
        return (id_ in self.ids or id_ in self.handles) and bool(_PERSON.fullmatch(plain(key)))

    def clean(self, value: Any, key: str = "") -> Any:
        """A value without their records and names. None if it is theirs altogether."""
        if key == "payload" and isinstance(value, str) and value.startswith("{"):  # Mastodon's stream nests JSON
            with suppress(ValueError):
                cleaned = self.clean(inner := json.loads(value))
                return value if cleaned == inner else cleaned and json.dumps(cleaned)
        if self.owns(value):
            self.learn(value)
            self.records += 1
            return None
        if self._names(value, key):
            return None
        if isinstance(value, dict):
            return {self.scrub(k): self.clean(v, k) for k, v in value.items() if not self._names(k, "")}
        if isinstance(value, list):
            return list(self._clean_items(value, key))
        if isinstance(value, bytes):
            return self.scrub(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return self.scrub(value) if isinstance(value, str) else value

    def clean_record(self, value: Any) -> list[Any]:
        """What is left of a value at the top of a dump: itself, or nothing."""
        cleaned = self.clean(value)
        is_gone = cleaned is None or (isinstance(cleaned, dict) and cleaned.get("payload", "") is None)
        return [] if is_gone else [cleaned]

    def _clean_items(self, items: list[Any], key: str) -> Iterator[Any]:
        for item in items:
            if (cleaned := self.clean(item, key)) is not None or item is None:
                yield cleaned
            elif isinstance(item, dict):
                yield from self._clean_items(_replies(item), key)  # other people's, which move up a level


def _replies(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return next((found for key in ("replies", "data", "children") if (found := _replies(value.get(key)))), [])
    return value if isinstance(value, list) else []
