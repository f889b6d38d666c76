"""What becomes of one row of a table, or of one record of a platform."""

import re
from dataclasses import dataclass
from typing import Any

from audience_reg.data.erasing.names import MARK, Names, as_id, words
from audience_reg.data.ingest.draft import NO_POST
from audience_reg.data.ingest.json_text import GONE, edit_json
from audience_reg.data.schema import plain

Record = dict[str, Any]

# These match plain names. A field of the first kind says whose a record is, and one of the second refers to a user.
_AUTHOR = re.compile(r"(author|user|account|poster|owner)(id|idstr|name|did|handle|screenname)?|screenname|did")
_REFERENCE = re.compile(
    r"((in)?replyto|re(tweet|post)(ed)?|quoted?|mentioned|parent|link|original|source|target)?"
    r"(user(id|idstr|name)|author(id)?|accountid|screenname|handle)"
)
_LIST_OF_USERS = ("audienceids", "userids", "mentions")
_HANDLES = ("handle", "username", "screen_name", "screenName")
_ACCOUNTS = ("author", "user", "account", "actor", "by")
# A record goes with what stands under these keys: it wraps that, or only points at it.
_WRAPPED = ("payload", "data", "post", "commit", "subject", "reblog", "retweeted_status", "_mastopy_data")
_THREAD = ("replies", "parent", "reply")  # other people's posts, which stay
_POINTERS = ("root", "parent", "record")  # what makes a post on Bluesky a reply or a quote, which it still is
_NOT_FOUND = {"uri": f"at://{MARK}", "notFound": True}  # how Bluesky shows a gap in a thread


@dataclass
class Columns:
    """The titles of a table's columns, by what the readers make of them."""

    users: list[str]  # a row is theirs if one of these names them
    shared: list[str]  # the article that a row is about
    own_id: str | None  # in a table of articles
    fixed: list[str]  # ids, labels, times and splits, in which nothing is a mention
    holds_articles: bool
    prefix: str = ""  # what stands before the ids in `shared`


def cell(row: Record, title: str | None) -> Any:
    """The value under a title, which in JSON may be a path such as "user.id", or be spelled otherwise in some rows."""
    if not title or title in row:
        return row[title] if title else None
    value: Any = row
    for key in title.split("."):
        value = {str(place): item for place, item in enumerate(value)} if isinstance(value, list) else value
        value = value.get(key) if isinstance(value, dict) else None
    return value if value is not None else next((row[key] for key in row if plain(key) == plain(title)), None)


class Editor:
    """Gives GONE for what is theirs, and anything else without their names. It learns their handles and articles."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.articles: set[str] = set()
        self.found: set[str] = set()
        self.removed = 0
        self.lessons = 0  # how often a handle or an article was learned, even if it was known
        self._also_by_others: set[str] = set()
        self._keys: set[bytes] | None = None

    @property
    def knowledge(self) -> int:
        """Grows with all that is learned. A file that was edited before then must be edited again."""
        return len(self.names.handles) + len(self.articles) + len(self._also_by_others)

    def start_file(self) -> None:
        self.removed = 0
        self.lessons = 0
        wanted = [*self.names.handles, *self.articles]
        is_searchable = all(name.isascii() and words(name) for name in wanted)
        self._keys = {max(words(name), key=len) for name in wanted} if is_searchable else None

    def may_concern(self, text: str) -> bool:
        """A quick test of a row's source, which most rows fail."""
        return self._keys is None or not self._keys.isdisjoint(words(text))

    def is_user(self, value: Any) -> bool:
        id_ = self.names.id_in(value)
        if id_ is not None:
            self.found.add(id_)
        return id_ is not None

    def row(self, row: Record, columns: Columns) -> Any:
        before = self.removed
        edited = self._members(row, [plain(title) for title in columns.fixed])
        # A row that was read by a field of their record, such as "retweeted.id", is nothing without it.
        holders = [title.partition(".")[0] for title in (columns.own_id or "", *columns.shared) if "." in title]
        if self._row_goes(row, columns) or any(edited.get(holder) is GONE for holder in holders):
            self.removed = before + 1
            return GONE
        if isinstance(row.get("audience_texts"), list) and isinstance(row.get("audience_ids"), list):
            pairs = zip(edited["audience_ids"], edited["audience_texts"], strict=False)
            edited["audience_texts"] = [GONE if user is GONE else text for user, text in pairs]
        self.removed = before
        return {key: None if value is GONE else value for key, value in edited.items()}

    def _row_goes(self, row: Record, columns: Columns) -> bool:
        by_them = [title for title in columns.users if self.is_user(cell(row, title))]
        if by_them and len(columns.users) == 1:
            self._learn_handles(row)
        id_ = as_id(cell(row, columns.own_id))
        shared = [as_id(cell(row, title)).removeprefix(columns.prefix) for title in columns.shared]
        if not columns.holds_articles:
            return bool(by_them) or any(map(self._is_their_article, shared))
        for post in shared:
            if post not in ("", id_) and (post.lower() not in NO_POST or post in self.articles):
                return bool(by_them) or self._is_their_article(post)
        # Labelling tools keep an article's fields one level down.
        holder, _, own_id = (columns.own_id or "").rpartition(".")
        fields = cell(row, holder) if isinstance(cell(row, holder), dict) else row
        authors = [value for key, value in fields.items() if value and key != own_id and _AUTHOR.fullmatch(plain(key))]
        if by_them or any(map(self._is_author, authors)) or (authors and all(map(self.names.has, authors))):
            self._learn_handles(row)
            self.articles.update([id_] if id_ else [])
            self.lessons += 1
            return True
        if id_ in self.articles and (authors or any(cell(row, title) for title in columns.users)):
            self._also_by_others.add(id_)
        return self._is_their_article(id_)

    def _is_their_article(self, id_: str) -> bool:
        return (id_ in self.articles and id_ not in self._also_by_others) or self.names.has_address(id_)

    def _is_author(self, value: Any) -> bool:
        """Whether an id, or the record of an account, is theirs."""
        if not isinstance(value, dict):
            return self.is_user(value)
        if "acct" in value:  # Mastodon's `id` holds on one server only
            addresses = [value.get("uri"), value.get("url")]
            is_theirs = any(map(self.is_user, addresses)) or any(map(self.names.has_address, addresses))
        else:
            is_theirs = any(self.is_user(value.get(key)) for key in ("did", "id_str", "id"))
        if is_theirs:
            self._learn_handles(value)
        return is_theirs

    def _learn_handles(self, account: Record) -> None:
        for key in ("uri", "url") if "acct" in account else _HANDLES:
            if account.get(key):
                self.names.add_handle(account[key])
                self.lessons += 1

    def value(self, value: Any, key: str = "") -> Any:
        """Any JSON value. `key` is the plain name of the field that holds it."""
        if isinstance(value, dict):
            return self._record(value, key)
        if isinstance(value, list):
            return [GONE if key in _LIST_OF_USERS and self.is_user(one) else self.value(one) for one in value]
        if isinstance(value, str) and key in ("payload", *_LIST_OF_USERS) and value.startswith(("{", "[")):
            return self._json_in_a_string(value, key)
        refers = _REFERENCE.fullmatch(key) or (key == "replyto" and not as_id(value).isdigit())
        if refers and self.names.has(value):
            return MARK if isinstance(value, str) else None
        return self.names.without_mentions(value) if isinstance(value, str) else value

    def _json_in_a_string(self, text: str, key: str) -> Any:
        try:
            return edit_json(text, lambda value: self.value(value, key)) or GONE
        except ValueError:
            return self.names.without_mentions(text)

    def _members(self, record: Record, fixed: list[str]) -> Record:
        keys = zip(record, map(plain, record), strict=True)
        return {key: record[key] if name in fixed else self.value(record[key], name) for key, name in keys}

    def _record(self, record: Record, key: str) -> Any:
        before = self.removed
        edited = self._members(record, [])
        is_event = "collection" in record or cell(record, "record.collection") is not None
        leading = (*_ACCOUNTS, *_WRAPPED, "record") if is_event else (*_ACCOUNTS, *_WRAPPED)
        if self._is_theirs(record, key) or any(edited.get(name) is GONE for name in leading):
            self.removed = before + 1
            if not any(isinstance(edited.get(name), dict | list) and edited[name] for name in _THREAD):
                return GONE
            if "post" in record:
                return {name: None if value is GONE else value for name, value in edited.items()} | {"post": _NOT_FOUND}
            edited = {name: value if name in _THREAD else None for name, value in edited.items()}
        return {name: None if value is GONE else value for name, value in edited.items()}

    def _is_theirs(self, record: Record, key: str) -> bool:
        is_post = "text" in record or "full_text" in record
        is_account = key in _ACCOUNTS or (not is_post and any(name in record for name in (*_HANDLES, "acct")))
        if is_account and self._is_author(record):
            return True
        # A bare "user" inside a record is whoever labelled it.
        authors = [record[name] for name in record if name != "user" and _AUTHOR.fullmatch(plain(name))]
        if any(map(self.is_user, [*authors, record.get("subject")])):
            return True
        retweeted = re.match(r"RT @(\w+):", str(record.get("text"))) if "referenced_tweets" in record else None
        if retweeted and self.names.has(retweeted[1]):
            return True
        if key in _POINTERS:
            return False
        request = record.get("__twarc")  # its address tells whose followers or likes the record lists
        return self.names.has_address(request.get("url") if isinstance(request, dict) else record.get("uri"))
