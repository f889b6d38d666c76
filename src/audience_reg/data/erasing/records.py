"""What becomes of one row of a table, or of one record of a platform."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from functools import reduce
from itertools import chain, islice
from typing import Any, NamedTuple

from tqdm import tqdm

from audience_reg.data.erasing.names import MARK, Names, as_handle, as_id, words
from audience_reg.data.ingest.draft import NO_POST
from audience_reg.data.ingest.json_text import edit_json, spans_lines, without_gone
from audience_reg.data.ingest.tables import GONE, Pieces
from audience_reg.data.readers import platform_of
from audience_reg.data.schema import AUTHOR, ID_ENDINGS, plain

Record = dict[str, Any]

# The plain names of the fields that refer to a user.
_REFERENCE = re.compile(
    r"((in)?replyto|re(tweet|post)(ed)?|quoted?|mentioned|parent|link|original|source|target)?"
    r"(user(id|idstr|name)|author(id)?|accountid|screenname|handle)"
)
_LIST_OF_USERS = ("audienceids", "userids", "mentions")
_HANDLES = ("handle", "username", "screenname")
_PHRASE = re.compile(r"\w+(?: \w+){2,7}")  # every format spells such a run of words alike
_FIRST_AUTHOR = re.compile(r'"(?:did|author|author_id)":\s*"([^"]+)"')
_ACCOUNTS = ("author", "user", "account", "actor", "by")
# A record goes with what stands under these keys: it is by that, wraps it, or only points at it.
_LEADING = (*_ACCOUNTS, "payload", "data", "post", "commit", "subject", "reblog", "retweeted_status", "_mastopy_data")
_THREAD = ("replies", "parent", "reply")  # other people's posts, which stay
_POINTERS = ("root", "parent", "record")  # what makes a post on Bluesky a reply or a quote, which it still is
_NOT_FOUND = {"uri": f"at://{MARK}", "notFound": True}  # how Bluesky shows a gap in a thread


class Columns(NamedTuple):
    """The titles of a table's columns, by what the readers make of them."""

    table: str  # "articles", "shares" and so on
    titles: dict[str, str]  # for each of our columns
    users: list[str]  # a row is theirs if one of these names them
    shared: list[str]  # the article that a row is about
    fixed: list[str]  # the plain titles of ids, labels, times and splits, in which nothing is a mention
    prefix: str  # what stands before the ids in `shared`


def cell(row: Record, title: str | None) -> Any:
    """The value under a title, which in JSON may be a path such as "user.id", or be spelled otherwise in some rows."""
    if not title:
        return None
    if title in row:
        return row[title]
    value = reduce(_inside, title.split("."), row)
    return value if value is not None else next((row[key] for key in row if plain(key) == plain(title)), None)


def _inside(value: Any, key: str) -> Any:
    match value:
        case dict():
            return value.get(key)
        case list() if key.isdecimal() and int(key) < len(value):
            return value[int(key)]
    return None


def _authors_of(row: Record, columns: Columns) -> Record:
    # Labelling tools keep an article's fields one level down.
    holder, _, own_id = columns.titles.get("id", "").rpartition(".")
    fields = inner if isinstance(inner := cell(row, holder), dict) else row
    authors = {plain(key): value for key, value in fields.items() if key != own_id and AUTHOR.fullmatch(plain(key))}
    mapped = columns.titles.get("author", "")
    authors.setdefault(plain(mapped), cell(row, mapped))
    return {key: value for key, value in authors.items() if value or value == 0}


def _emptied(record: Record) -> Record:
    return {key: None if value is GONE else value for key, value in record.items()}


def _handles_in(account: Record) -> list[str]:
    keys = ("uri", "url") if "acct" in account else _HANDLES
    named = [value for key, value in account.items() if plain(key) in keys and isinstance(value, str)]
    return [as_handle(name) for name in named if name.strip("@ ") and name != "handle.invalid"]


class Editor:
    """Gives GONE for what is theirs, and anything else without their names. It learns their handles and articles.

    A name that someone else has too, as their id or their handle, is evidence of nothing.
    """

    def __init__(self, names: Names, posts: set[str], users_called: Callable[[str], list[str]], bar: tqdm) -> None:
        """`posts` are known to be theirs. `users_called` gives the corpus's user ids that spell a name, in any case."""
        self._bar = bar
        self.names = names
        self.articles = set(posts)
        self.phrases: set[str] = set()  # some words of each article that goes, by which a copy of it shows
        self.found: set[str] = set()
        self._posts = posts
        self._users_called = users_called
        self._also_by_others: set[str] = set()
        self._give_up(filter(self._is_another_id, names.handles))

    @property
    def knowledge(self) -> list[int]:
        """Changes with all that is learned. A file that was edited before then must be edited again."""
        return list(map(len, [self.names.shared, self.names.learned, self.articles, self._also_by_others]))

    def start_file(self) -> None:
        """Call this before each file, so that `removed` and `has_learned` are about that one."""
        self.removed = 0
        self.has_learned = False  # whether it showed a handle or an article to be theirs, even a known one
        wanted = [*self.names.handles, *self.names.shared, *self.articles]
        is_searchable = all(name.isascii() and words(name) for name in wanted)
        self._keys = {max(words(name), key=len) for name in wanted} if is_searchable else None

    def may_concern(self, text: str) -> bool:
        """A quick test of a row's source, which most rows fail."""
        self._bar.update()
        return self._keys is None or not self._keys.isdisjoint(words(text))

    def is_user(self, value: Any) -> bool:
        id_ = self.names.id_in(value)
        if id_ is not None:
            self.found.add(id_)
        return id_ is not None

    def row(self, columns: Columns, row: Record) -> Any:
        before = self.removed
        edited = self._members(row, columns.fixed)
        # A row that was read by a field of their record, such as "retweeted.id", is nothing without it.
        holders = [title.partition(".")[0] for title in (columns.titles.get("id", ""), *columns.shared) if "." in title]
        if self._row_goes(row, columns) or any(edited.get(holder) is GONE for holder in holders):
            self.removed = before + 1
            return GONE
        match edited:
            case {"audience_ids": list(users), "audience_texts": list(texts)}:
                pairs = zip(users, texts, strict=False)
                edited["audience_texts"] = [GONE if user is GONE else text for user, text in pairs]
        self.removed = before
        return _emptied(edited)

    def _row_goes(self, row: Record, columns: Columns) -> bool:
        users = [cell(row, title) for title in columns.users]
        by_them = any([self.is_user(user) for user in users])  # noqa: C419 (each one is noted as found)
        if len(users) == 1 and as_id(users[0]):
            (self._learn if by_them else self._give_up)(_handles_in(row))
        id_ = as_id(cell(row, columns.titles.get("id")))
        shared = [as_id(cell(row, title)).removeprefix(columns.prefix) for title in columns.shared]
        if columns.table != "articles":
            return by_them or any(map(self._is_their_article, shared))
        for post in shared:
            if post not in ("", id_) and (post.lower() not in NO_POST or post in self.articles):
                return by_them or self._is_their_article(post)
        authors = _authors_of(row, columns)
        if by_them or self._wrote(authors):
            self._learn(_handles_in(row))
            self.articles.update([id_] if id_ else [])
            self.phrases.add(max(_PHRASE.findall(str(cell(row, columns.titles["text"]))), key=len, default=""))
            self.has_learned = True
            return True
        if id_ in self.articles and (authors or any(users)):
            self._also_by_others.add(id_)
        return self._is_their_article(id_)

    def _wrote(self, authors: Record) -> bool:
        """Whether an article's authors, by the plain names of their fields, are one of the users."""
        ids = [as_id(value) for key, value in authors.items() if key.endswith(ID_ENDINGS)]
        if not any(map(self.is_user, ids)) and any(id_ in self._users_called(id_) for id_ in ids):
            self._give_up(as_handle(as_id(value)) for value in authors.values())
            return False
        named = authors.values()
        return any(map(self._is_author, named)) or (bool(named) and all(map(self.names.has, named)))

    def _is_their_article(self, id_: str) -> bool:
        return (id_ in self.articles and id_ not in self._also_by_others) or self.names.has_address(id_)

    def _is_author(self, value: Any) -> bool:
        """Whether an id, or the record of an account, is theirs."""
        if not isinstance(value, dict):
            return self.is_user(value)
        # Mastodon's `id` holds on one server only.
        ids = [value.get(key) for key in (("uri", "url") if "acct" in value else ("did", "id_str", "id"))]
        if any(map(self.is_user, ids)) or ("acct" in value and any(map(self.names.has_address, ids))):
            self._learn(_handles_in(value))
            return True
        if any(ids):
            self._give_up(_handles_in(value))
        return False

    def _is_another_id(self, handle: str) -> bool:
        return not all(map(self.names.id_in, self._users_called(handle)))

    def _learn(self, handles: list[str]) -> None:
        self.has_learned |= bool(handles)
        new = set(handles) - self.names.shared
        self.names.handles |= new
        self.names.learned |= new
        self._give_up(filter(self._is_another_id, new))

    def _give_up(self, handles: Iterable[str]) -> None:
        """Someone else has these. Forget any that seemed theirs alone, and the articles that were put down to it."""
        if lost := self.names.handles.intersection(handles):
            self.names.handles -= lost
            self.names.learned -= lost
            self.names.shared |= lost
            self.articles = set(self._posts)
            self.phrases.clear()

    def value(self, value: Any, key: str = "") -> Any:
        """Any JSON value. `key` is the plain name of the field that holds it."""
        match value:
            case dict():
                return self._record(value, key)
            case list():
                return [GONE if key in _LIST_OF_USERS and self.is_user(one) else self.value(one) for one in value]
            case str() if key in ("payload", *_LIST_OF_USERS) and value.startswith(("{", "[")):
                return self._json_in_a_string(value, key)
        refers = _REFERENCE.fullmatch(key) or (key == "replyto" and not as_id(value).isdigit())
        is_them = refers and self.names.has(value)
        if isinstance(value, str):
            return MARK if is_them else self.names.without_mentions(value)
        return None if is_them else value

    def _json_in_a_string(self, text: str, key: str) -> Any:
        try:
            return edit_json(text, lambda value: self.value(value, key)) or GONE
        except ValueError:
            return self.names.without_mentions(text)

    def _members(self, record: Record, fixed: Container[str] = ()) -> Record:
        return {
            key: value if (name := plain(key)) in fixed else self.value(value, name) for key, value in record.items()
        }

    def _record(self, record: Record, key: str) -> Any:
        before = self.removed
        edited = self._members(record)
        is_event = "collection" in record or cell(record, "record.collection") is not None
        leading = (*_LEADING, "record") if is_event else _LEADING
        if self._is_theirs(record, key) or any(edited.get(name) is GONE for name in leading):
            self.removed = before + 1
            if not any(isinstance(edited.get(name), dict | list) and edited[name] for name in _THREAD):
                return GONE
            if "post" in record:
                return _emptied(edited) | {"post": _NOT_FOUND}
            edited = {name: value if name in _THREAD else None for name, value in edited.items()}
        return _emptied(edited)

    def _is_theirs(self, record: Record, key: str) -> bool:
        is_post = "text" in record or "full_text" in record
        is_account = key in _ACCOUNTS or (not is_post and _handles_in(record))
        if is_account and self._is_author(record):
            return True
        # A bare "user" inside a record is whoever labelled it.
        authors = [record[name] for name in record if name != "user" and AUTHOR.fullmatch(plain(name))]
        if any(map(self.is_user, [*authors, record.get("subject")])):
            return True
        retweeted = re.match(r"RT @(\w+):", str(record.get("text"))) if "referenced_tweets" in record else None
        if retweeted and self.names.has(retweeted[1]):
            return True
        if key in _POINTERS:
            return False
        request = record.get("__twarc")  # its address tells whose followers or likes the record lists
        return self.names.has_address(request.get("url") if isinstance(request, dict) else record.get("uri"))

    def dump_pieces(self, lines: Iterator[str]) -> Pieces:
        start = list(islice(lines, 100))
        lines = chain(start, lines)
        is_document = spans_lines("".join(start).encode(errors="replace"))
        for text in ["".join(lines)] if is_document else lines:
            try:
                yield text, edit_json(text, self._edit_dump) if self.may_concern(text) else text
            except ValueError:  # no reader takes a line that was cut off, but its start may still say whose it is
                if is_document:
                    raise
                author = _FIRST_AUTHOR.search(text)
                yield text, "" if author and self.is_user(author[1]) else text

    def _edit_dump(self, value: Any) -> Any:
        """A platform's record or page. One that is left as an empty shell goes too, since it would be no dump."""
        if isinstance(value, list):
            return list(map(self._edit_dump, value))
        edited = self.value(value)
        is_shell = (
            edited is not GONE and edited != value and platform_of(value) and not platform_of(without_gone(edited))
        )
        return GONE if is_shell else edited
