"""What people did on a platform, in terms that all platforms share. Readers note it here in any order."""

import math
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.urls import page_url

MALFORMED = "record that lacks a field or has one of the wrong type"
OTHER_EVENT = "event of another kind"
ERROR_REPLY = "error message from the server"
UNAVAILABLE = "post that the server withheld or no longer has"

_BATCH = 2**17
_TABLES = {
    "posts": ["key", "id", "user_id", "time", "version", "title", "text", "forum", "thread", "quoted"],
    "links": ["post", "version", "page", "title", "text"],
    "reactions": ["key", "id", "user_id", "post", "time", "is_repost"],
    "follows": ["key", "user_id", "followee"],
    "profiles": ["user_id", "description", "version"],
    "accounts": ["user_id", "active", "version", "cause"],
    "notices": ["key", "id", "version", "cause"],
    "detached": ["key", "quoted"],
    "deletions": ["key", "version"],
    "aliases": ["alias", "id", "alias_key", "key"],
}
_TYPES = {
    **dict.fromkeys(["key", "alias_key", "post", "thread", "quoted"], pa.int64()),
    **dict.fromkeys(["time", "version"], pa.float64()),
    **dict.fromkeys(["is_repost", "active"], pa.bool_()),
}


def moment(value: Any) -> float | None:
    """Seconds since 1970, from ISO 8601 or from such a number. None for anything else: clients write what they like."""
    try:
        time = datetime.fromisoformat(value)
        seconds = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    except (TypeError, ValueError):
        try:
            seconds = float(value)
        except (TypeError, ValueError, OverflowError):
            return None
    return seconds if 0 < seconds < 1e10 else None


class Activity:
    """Rows on their way into the DuckDB tables `dump_posts`, `dump_reactions` and so on.

    Times are seconds since 1970. Of several rows about one thing, that with the highest `version` holds.
    Rows name each other by a `key`, the 64-bit hash of an id: long ids would be most of the time and memory.
    """

    def __init__(self, draft: CorpusBuilder) -> None:
        self.db = draft.db
        self.skipped = draft.skipped
        self.wants_links = draft.articles == "links"
        self._rows: dict[str, list[tuple[Any, ...]]] = {table: [] for table in _TABLES}
        for table in _TABLES:
            self._insert(table, f"CREATE TABLE dump_{table} AS")

    def post(
        self,
        id_: str,
        user: str | None,
        time: float | None,
        version: float | None,
        text: str | None,
        *,
        thread: str | None = None,
        quoted: str | None = None,
        title: str | None = None,
        forum: str | None = None,
    ) -> None:
        """`thread` makes it a reply: the first post of its thread, or any other post above it."""
        if not id_:
            raise KeyError("id")
        above = hash(thread) if thread else None
        other = hash(quoted) if quoted else None
        self._rows["posts"].append((hash(id_), id_, user, time, version or 0, title, text, forum, above, other))

    def link(self, post: str, version: float | None, address: Any, title: Any = None, text: Any = None) -> None:
        """A link in that version of a post, with the title and description of its card if it has one."""
        if isinstance(address, str) and (page := page_url(address)):
            self._rows["links"].append((hash(post), version or 0, page, title, text))

    def reaction(self, id_: str | None, user: str | None, post: str, time: float | None, is_repost: bool) -> None:
        """A repost or a like. Those without a time are taken to be noted latest first, as every API lists them."""
        number = id_ if id_ and id_.isdigit() else None  # a share keeps its id only if that tells its order
        self._rows["reactions"].append((hash(id_) if id_ else None, number, user, hash(post), time, is_repost))

    def follow(self, id_: str | None, user: str, followee: str) -> None:
        self._rows["follows"].append((hash(id_) if id_ else None, user, followee))

    def profile(self, user: str, description: str | None, version: float | None) -> None:
        self._rows["profiles"].append((user, description, version or 0))

    def account(self, user: str, active: bool, version: float | None, cause: str = "") -> None:
        """Nothing is kept of an account that ends up inactive for some `cause`. Each cause is undone on its own."""
        self._rows["accounts"].append((user, active, version or 0, cause))

    def remove(self, id_: str, version: float | None, cause: str) -> None:
        """Delete the post with this id or, if there is none, make the account with this id inactive."""
        self._rows["notices"].append((hash(id_), id_, version or 0, cause))

    def detach(self, quote: str, quoted: str) -> None:
        """The author of `quoted` has taken it out of the post `quote`, which is then no share of it."""
        self._rows["detached"].append((hash(quote), hash(quoted)))

    def delete(self, id_: str, version: float | None = None) -> None:
        """Remove a post, reaction or follow. With `version`, a post that was written again later stays."""
        self._rows["deletions"].append((hash(id_), version or math.inf))

    def alias(self, alias: str, id_: str) -> None:
        """Another id under which a post or a user may be named."""
        self._rows["aliases"].append((alias, id_, hash(alias), hash(id_)))

    def each(self, records: Iterable[Any] | None, read: Callable[[Any], object]) -> None:
        """Read every record. One that is not shaped as the platform says is counted, and costs no other."""
        for number, record in enumerate(records or ()):
            try:
                read(record)
            except (LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                self.skipped[MALFORMED] += 1
            if not number & 255:
                self.flush(_BATCH)

    def flush(self, at_least: int = 1) -> None:
        for table, rows in self._rows.items():
            if len(rows) >= at_least:
                self._insert(table, f"INSERT INTO dump_{table}")

    def _insert(self, table: str, statement: str) -> None:
        rows = self._rows[table]
        shape = pa.struct([(name, _TYPES.get(name, pa.string())) for name in _TABLES[table]])
        array = _array(rows, shape)
        if array is None:
            array = _array([row for row in rows if _array([row], shape) is not None], shape)
            self.skipped[MALFORMED] += len(rows) - len(array)
        self.db.register("dump_batch", pa.Table.from_batches([pa.RecordBatch.from_struct_array(array)]))
        self.db.execute(f"{statement} FROM dump_batch")
        self.db.unregister("dump_batch")
        rows.clear()


def _array(rows: list[tuple[Any, ...]], shape: pa.DataType) -> Any:
    try:
        return pa.array(rows, shape)
    except (pa.ArrowInvalid, pa.ArrowTypeError, UnicodeError):
        return None
