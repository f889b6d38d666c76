"""How users are named: by their ids, by handles, and in the addresses that the platforms give them."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import regex

from audience_reg.masking import LETTER

MARK = "[erased]"
COUNTED = re.compile(r"\d{1,6}")  # such an id may as well be a count, or someone else's in another corpus

_HANDLE = rf"[.\-{LETTER}]*{LETTER}"
_DID = r"did:(?:plc|web):[\w.-]*\w"
_ON_MASTODON = rf"https?://(?P<server>[\w.:-]+)/(?:@|(?:ap/)?users/)(?P<name>{_HANDLE})"
_SITE = r"(?:https?://)?(?:(?:www|mobile|old|new|api)\.)?"
_ADDRESS = "|".join(
    [
        rf"(?:at://|{_SITE}bsky\.app/profile/)(?P<name>{_DID}|{_HANDLE})",
        rf"{_SITE}(?:twitter|x)\.com/(?:i/user/|2/users/|(?!(?:i|2|home|search|hashtag|intent)\b))(?P<name>{LETTER}+)",
        rf"{_SITE}reddit\.com/u(?:ser)?/(?P<name>[\-{LETTER}]+)",
        _ON_MASTODON,
    ]
)
# This is matched only so that nothing inside it is.
_OTHER_LINK = rf"(?:https?://|[\-{LETTER}]+(?:\.[\-{LETTER}]+)+/)[#-+\-./:;=?@~{LETTER}]*"
_CALL = rf"@(?P<name>{_HANDLE}(?:@{_HANDLE})?|\w+)|u/(?P<name>[\-{LETTER}]+)|(?P<name>{_DID})"
_FLAGS = regex.VERSION1 | regex.IGNORECASE
_MENTION = regex.compile(rf"(?<!{LETTER})(?:(?<![/@-]|\w\.)(?:{_ADDRESS}|{_OTHER_LINK})|{_CALL})", _FLAGS)
_MAY_MENTION = re.compile(r"(?<!\S)\S*[/@:]\S*")  # `_MENTION` is slow, and matches only inside such a word
_IS_ADDRESS = regex.compile(_ADDRESS, _FLAGS).match
_IS_MASTODON_ACCOUNT = regex.compile(_ON_MASTODON, _FLAGS).fullmatch
_ANCHOR = re.compile(r'<a [^<>]*href="([^"]*)"[^<>]*>@<span>[^<]*</span></a>')  # a mention in Mastodon's HTML
_WORD_BYTES = bytes(byte if chr(byte).isalnum() and byte < 128 else 32 for byte in range(256)).lower()


def as_id(value: Any) -> str:
    """A cell's value as a corpus holds it, or "" if it can be no id."""
    match value:
        case None | bool() | list() | dict():
            return ""
        case bytes():
            text = value.decode(errors="replace")
            value = text if text.isprintable() and "\ufffd" not in text else value.hex()
    text = str(value).strip(" \t\r\n\u00a0")
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", text) else text


def words(text: str) -> list[bytes]:
    """The runs of ASCII letters and digits, in lower case. They allow a quick first search."""
    return text.encode(errors="replace").translate(_WORD_BYTES).split()


def as_handle(name: str) -> str:
    """One spelling for each handle. On Mastodon it is NAME@SERVER, whichever of the account's addresses is given."""
    address = _IS_MASTODON_ACCOUNT(name)
    return (_named_in(address) if address else name.removeprefix("@")).lower()


def _named_in(match: regex.Match[str]) -> str:
    return f"{match['name']}@{match['server']}" if match["server"] else match["name"] or ""


class Names:
    """Some users' ids, and the handles that stand for them alone.

    `joined` has the "NAME" of each "NAME:" that a join may have put before ids.
    """

    def __init__(self, ids: Iterable[str], joined: Iterable[str] = ()) -> None:
        self.ids = set(ids)
        self.handles = set(map(as_handle, self.ids))
        self.learned: set[str] = set()  # the handles that their own records gave
        self.shared: set[str] = set()  # those that someone else has too, which are no longer among the others
        self._on_mastodon = {handle: id_ for id_ in self.ids if "@" in (handle := as_handle(id_))}
        self._prefixes = re.compile("(?:{})*".format("|".join(re.escape(f"{name}:") for name in joined)))

    def id_in(self, value: Any) -> str | None:
        """Which of the ids this value is, if any."""
        id_ = as_id(value)
        if id_ in self.ids:
            return id_
        if id_.startswith("http") and (theirs := self._on_mastodon.get(as_handle(id_))):
            return theirs
        id_ = self._prefixes.sub("", id_, count=1)
        return id_ if id_ in self.ids and not COUNTED.fullmatch(id_) else None

    def has(self, value: Any) -> bool:
        """Whether this is one of their ids, or a handle that their records gave."""
        return self.id_in(value) is not None or as_handle(as_id(value)) in self.learned

    def has_address(self, value: Any) -> bool:
        """Whether this is the address of their profile, or of something that they posted."""
        address = _IS_ADDRESS(self._prefixes.sub("", as_id(value), count=1))
        return address is not None and self._is_named(address)

    def without_mentions(self, text: str) -> str:
        text = _ANCHOR.sub(lambda anchor: f"@{MARK}" if self.has_address(anchor[1]) else anchor[0], text)
        return _MAY_MENTION.sub(lambda word: _MENTION.sub(self._without_name, word[0]), text)

    def _is_named(self, match: regex.Match[str]) -> bool:
        return _named_in(match).lower() in self.handles or _named_in(match) in self.ids

    def _without_name(self, match: regex.Match[str]) -> str:
        # The name ends every pattern.
        return match.string[match.start() : match.start("name")] + MARK if self._is_named(match) else match[0]


def addressed_to(article_ids: pa.Array, user_ids: pa.Array) -> np.ndarray:
    """Which articles have an address under one of these users, as posts on Bluesky and Mastodon have."""
    names = Names(user_ids.to_pylist())
    joined = re.compile(r"^[^/]*:(?=(?:at|https?)://)")
    return np.array([names.has_address(joined.sub("", article)) for article in article_ids.to_pylist()], bool)
