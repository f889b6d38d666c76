"""What people did on a platform, in terms that all platforms share, and how that becomes articles and shares."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.tables import StagedTable, all_rows, arrow_batches, scalar
from audience_reg.data.ingest.urls import page_url
from audience_reg.data.schema import LABEL_COLUMNS

MALFORMED = "record that lacks a field or has one of the wrong type"
OTHER_EVENT = "event of another kind"
ERROR_REPLY = "error message from the server"
UNAVAILABLE = "post that the server withheld or no longer has"

_BATCH = 2**17
_TABLES = """
    CREATE TABLE dump_posts (
        key BIGINT, id TEXT, user_id TEXT, time DOUBLE, version DOUBLE, title TEXT, text TEXT, forum TEXT,
        thread BIGINT, quoted BIGINT
    );
    CREATE TABLE dump_links (post BIGINT, version DOUBLE, page TEXT, title TEXT, text TEXT);
    CREATE TABLE dump_reactions (key BIGINT, id TEXT, user_id TEXT, post BIGINT, time DOUBLE, is_repost BOOLEAN);
    CREATE TABLE dump_follows (key BIGINT, user_id TEXT, followee TEXT);
    CREATE TABLE dump_profiles (user_id TEXT, description TEXT, version DOUBLE);
    CREATE TABLE dump_accounts (user_id TEXT, active BOOLEAN, version DOUBLE, cause TEXT);
    CREATE TABLE dump_notices (key BIGINT, id TEXT, version DOUBLE, cause TEXT);
    CREATE TABLE dump_detached (key BIGINT, quoted BIGINT, version DOUBLE);
    CREATE TABLE dump_deletions (key BIGINT, version DOUBLE);
    CREATE TABLE dump_aliases (alias TEXT, id TEXT, alias_key BIGINT, key BIGINT)"""

REPEATED = "repeated copy of a post, repost, like or follow"
DELETED = "post, repost, like or follow that was deleted"
GONE = "post, repost, like or follow of a deleted or suspended account"
STRAY_DELETION = "deletion of something that the dump lacks"
NO_POST = "share of a post that the dump lacks"
OF_DELETED = "share of a deleted post"
OF_REPLY = "repost, like or quote of a reply"
DETACHED = "quote that the quoted author detached"
NO_USER = "share by a deleted, unnamed or automatic account"
NO_LINK = "post without a link to a page with a title or description"
OF_NO_LINK = "share of a post without such a link"
NOT_PASSED_ON = "like or reply, which does not pass the link on"

_RECORDS = ["dump_posts", "dump_reactions", "dump_follows"]
_NAMING_POSTS = [
    ("posts", "thread"),
    ("posts", "quoted"),
    ("reactions", "post"),
    ("deletions", "key"),
    ("notices", "key"),
]
_NAMING_USERS = [
    ("posts", "user_id"),
    ("reactions", "user_id"),
    ("follows", "user_id"),
    ("follows", "followee"),
    ("profiles", "user_id"),
    ("accounts", "user_id"),
]
# Who did anything. To be named in a notice alone is not enough.
DUMP_USERS = """SELECT user_id AS id FROM dump_posts UNION SELECT user_id FROM dump_reactions
    UNION SELECT user_id FROM dump_follows UNION SELECT followee FROM dump_follows
    UNION SELECT user_id FROM dump_profiles"""
_TIME = "make_timestamp(round(time * 1e6)::BIGINT)"


def in_seconds(number: Any, per_second: float = 1) -> float | None:
    """A time since 1970, or None for anything else: clients write what they like."""
    try:
        seconds = float(number) / per_second
    except (TypeError, ValueError, OverflowError):
        return None
    return seconds if 0 < seconds < 1e10 else None


def moment(value: Any) -> float | None:
    """Seconds since 1970, from ISO 8601 or from such a number."""
    try:
        time = datetime.fromisoformat(value)
        value = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    except (TypeError, ValueError):
        pass
    return in_seconds(value)


def is_labelled(record: dict[str, Any]) -> bool:
    """Whether someone has made a platform's record a row of a table of articles."""
    return not record.keys().isdisjoint(LABEL_COLUMNS)


def as_items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


class Activity:
    """The base of each platform's reader, which notes rows for the DuckDB tables `dump_posts` and so on, in any order.

    Times are seconds since 1970. Of several rows about one thing, that with the highest `version` holds.
    Rows name each other by a `key`, the 64-bit hash of an id: long ids would be most of the time and memory.
    """

    name: str

    def __init__(self, draft: CorpusBuilder) -> None:
        self.file = ""  # the one that is being read
        self.db = draft.db
        self.skipped = draft.skipped
        self.wants_links = draft.options.articles == "links"
        self._rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self.db.execute(_TABLES)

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

    def listed(self, kind: str, subject: str, user: str, time: float | None = None) -> None:
        """A user in one of an API's lists: of an account's followers or follows, or of a post's likes or reposts."""
        if kind == "followers":
            self.follow(None, user, subject)
        elif kind in ("following", "follows"):
            self.follow(None, subject, user)
        else:
            self.reaction(None, user, subject, time, not kind.startswith(("lik", "fav")))

    def profile(self, user: str, description: str | None, version: float | None) -> None:
        self._rows["profiles"].append((user, description, version or 0))

    def account(self, user: str, active: bool, version: float | None, cause: str = "") -> None:
        """Nothing is kept of an account that ends up inactive for some `cause`. Each cause is undone on its own."""
        self._rows["accounts"].append((user, active, version or 0, cause))

    def remove(self, id_: str, version: float | None, cause: str) -> None:
        """Delete the post with this id or, if there is none, make the account with this id inactive."""
        self._rows["notices"].append((hash(id_), id_, version or 0, cause))

    def detach(self, quote: str | None, quoted: str, version: float | None = None) -> None:
        """The author of `quoted` has taken it out of the post `quote`, which is then no share of it.

        With `version`, this is an entry in their list of such quotes, and only the latest list holds.
        """
        self._rows["detached"].append((hash(quote), hash(quoted), version))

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

    def finish(self) -> None:
        """Note what had to wait until every file was read."""

    def flush(self, at_least: int = 1) -> None:
        for table, rows in self._rows.items():
            if len(rows) >= at_least:
                self._insert(f"dump_{table}", rows)

    def _insert(self, table: str, rows: list[tuple[Any, ...]]) -> None:
        shape = pa.struct(arrow_batches(self.db, f"FROM {table} LIMIT 0").read_all().schema)
        array = _array(rows, shape)
        if array is None:
            array = _array([row for row in rows if _array([row], shape) is not None], shape)
            self.skipped[MALFORMED] += len(rows) - len(array)
        self.db.register("dump_batch", pa.Table.from_struct_array(array))
        self.db.execute(f"INSERT INTO {table} FROM dump_batch")
        self.db.unregister("dump_batch")
        rows.clear()


def _array(rows: list[tuple[Any, ...]], shape: pa.DataType) -> Any:
    try:
        return pa.array(rows, shape)
    except (pa.ArrowInvalid, pa.ArrowTypeError, UnicodeError):
        return None


def put_tables(draft: CorpusBuilder, platform: str) -> None:
    """Make the draft's tables from those that an `Activity` filled."""
    _use_lasting_ids(draft)
    _drop_copies(draft)
    draft.follow_chains(
        """UPDATE dump_posts reply SET thread = above.thread FROM dump_posts above
        WHERE reply.thread = above.key AND above.thread <> reply.thread"""
    )
    detaching = """UPDATE dump_posts p SET quoted = NULL FROM (
            SELECT DISTINCT key, quoted FROM dump_detached
            QUALIFY version ISNULL OR version = max(version) OVER (PARTITION BY quoted)
        ) d WHERE p.key = d.key AND p.quoted = d.quoted"""
    draft.skipped[DETACHED] += scalar(draft.db, detaching)
    _sort_out_notices(draft)
    _drop_deleted(draft)
    written = (_links_as_articles if draft.options.articles == "links" else _posts_as_articles)(draft)
    # Order by a hash: the corpus is then the same in whatever order the files came.
    articles = StagedTable(draft.db, platform, ["id", "text", "title", "source", "group", "time", "author"])
    draft.db.execute(
        f"""CREATE TABLE {articles.table} AS SELECT id AS c0, text AS c1, title AS c2, '{platform}' AS c3, forum AS c4,
        {_TIME} AS c5, user_id AS c6 FROM dump_articles ORDER BY md5_number(id)"""
    )
    draft.put("articles", articles)
    _put_shares(draft, written)
    _put_users(draft)


def _use_lasting_ids(draft: CorpusBuilder) -> None:
    renames = """CREATE TABLE dump_renames AS
        SELECT alias, alias_key, min(id) AS id, arg_min(key, id) AS key FROM dump_aliases GROUP BY ALL"""
    if not scalar(draft.db, renames):
        return
    for places, old, new in ((_NAMING_POSTS, "alias_key", "key"), (_NAMING_USERS, "alias", "id")):
        for table, column in places:
            draft.db.execute(
                f"UPDATE dump_{table} t SET {column} = r.{new} FROM dump_renames r WHERE t.{column} = r.{old}"
            )
    query = "SELECT alias, id FROM dump_renames WHERE key IN (SELECT key FROM dump_posts)"
    draft.aliases.update(all_rows(draft.db, query))


def _drop_copies(draft: CorpusBuilder) -> None:
    """Captures overlap, and a post comes again with every repost. Its latest and fullest version stays."""
    fullest = "version DESC, user_id NULLS FIRST, strlen(text) DESC, text, thread ISNULL, quoted ISNULL, time"
    for table, order in zip(_RECORDS, [fullest, "time", "followee"], strict=True):
        draft.drop_repeats(table, "key", order, REPEATED)


def _sort_out_notices(draft: CorpusBuilder) -> None:
    """A notice that does not say what its id names is about a post if the dump has one, and else about a user."""
    if not draft.count("dump_notices"):
        return
    draft.db.execute(
        f"""CREATE TABLE dump_of_users AS FROM dump_notices
            ANTI JOIN (SELECT key FROM dump_posts UNION SELECT key FROM dump_reactions) p USING (key)
            SEMI JOIN ({DUMP_USERS} UNION SELECT user_id FROM dump_accounts) u USING (id);
        INSERT INTO dump_accounts SELECT id, false, version, cause FROM dump_of_users;
        INSERT INTO dump_deletions SELECT key, 'infinity' FROM dump_notices ANTI JOIN dump_of_users USING (key)"""
    )


def _drop_deleted(draft: CorpusBuilder) -> None:
    deleted = "key IN (SELECT key FROM dump_deleted)"
    gone = "user_id IN (FROM dump_gone)"
    draft.db.execute(
        f"""CREATE TABLE dump_deleted AS SELECT key, max(version) AS version FROM dump_deletions GROUP BY 1;
        CREATE TABLE dump_gone AS SELECT DISTINCT user_id FROM dump_accounts WHERE user_id NOTNULL
            GROUP BY user_id, cause HAVING NOT first(active ORDER BY version DESC, active);
        CREATE TABLE dump_undone AS
            FROM dump_reactions WHERE {deleted} UNION ALL BY NAME FROM dump_follows WHERE {deleted}"""
    )
    stray = "dump_deleted ANTI JOIN dump_undone USING (key) ANTI JOIN dump_posts USING (key)"
    draft.skipped[STRAY_DELETION] += draft.count(stray)
    written_again = "SELECT key FROM dump_posts p JOIN dump_deleted d USING (key) WHERE p.version > d.version"
    draft.db.execute(f"DELETE FROM dump_deleted WHERE key IN ({written_again})")
    for table in _RECORDS:
        draft.drop(table, deleted, DELETED)
    # The API lists likes and follows without the id that their deletion names.
    for table, same in (("reactions", "user_id, post, is_repost"), ("follows", "user_id, followee")):
        listed = f"SELECT t.rowid FROM dump_{table} t SEMI JOIN dump_undone USING ({same}) WHERE t.key ISNULL"
        draft.drop(f"dump_{table}", f"rowid IN ({listed})", DELETED)
    draft.db.execute(f"INSERT INTO dump_deleted SELECT key, version FROM dump_posts WHERE {gone}")
    for table in _RECORDS:
        draft.drop(table, gone, GONE)
    draft.drop("dump_follows", "followee IN (FROM dump_gone)", GONE)
    draft.db.execute(f"DELETE FROM dump_profiles WHERE {gone}")


# Both ways to choose articles make `dump_articles` and `dump_targets`: for a post, each article that sharing it shares,
# or else the reason why there is none. They give the query for the posts, other than quotes, that are shares.
_WRITTEN = """SELECT {}, user_id, if(id SIMILAR TO '[0-9]+', id, NULL), time, concat_ws(chr(10), title, text), 0
    FROM dump_posts WHERE {}"""


def _posts_as_articles(draft: CorpusBuilder) -> str:
    draft.db.execute(
        f"""CREATE VIEW dump_articles AS FROM dump_posts WHERE thread ISNULL;
        CREATE TABLE dump_targets AS
            SELECT key AS post, id AS article_id, NULL::VARCHAR AS reason FROM dump_articles
            UNION ALL SELECT key, NULL, '{OF_REPLY}' FROM dump_posts WHERE thread NOTNULL"""
    )
    return _WRITTEN.format("thread", "thread NOTNULL")


def _links_as_articles(draft: CorpusBuilder) -> str:
    # Of a page's cards, the one most often shown: on some platforms a poster can write their own.
    draft.db.execute(
        """CREATE TABLE dump_linked AS SELECT DISTINCT post, page, nullif(trim(l.title), '') AS title,
                nullif(trim(l.text), '') AS text, p.time
            FROM dump_links l JOIN dump_posts p ON p.key = l.post AND p.version = l.version;
        CREATE TABLE dump_articles AS SELECT page AS id, title, text, regexp_extract(page, '//([^/?#]+)', 1) AS forum,
                min(min(time)) OVER (PARTITION BY page) AS time, NULL::VARCHAR AS user_id
            FROM dump_linked GROUP BY page, title, text
            QUALIFY coalesce(title, text) NOTNULL AND 1 = row_number() OVER (PARTITION BY page
                ORDER BY coalesce(title, text) ISNULL, count(*) DESC, text ISNULL, min(dump_linked.time), title, text);
        CREATE TABLE dump_targets AS SELECT DISTINCT post, page AS article_id, NULL::VARCHAR AS reason
            FROM dump_linked WHERE page IN (SELECT id FROM dump_articles)"""
    )
    linking = "key IN (SELECT post FROM dump_targets WHERE reason ISNULL)"
    others = f"dump_posts WHERE NOT {linking}"
    draft.drop("dump_reactions", "NOT is_repost", NOT_PASSED_ON)
    draft.skipped[NOT_PASSED_ON] += draft.count(f"{others} AND quoted ISNULL AND thread NOTNULL")
    draft.skipped[NO_LINK] += draft.count(f"{others} AND quoted ISNULL AND thread ISNULL")
    draft.db.execute(f"INSERT INTO dump_targets SELECT key, NULL, '{OF_NO_LINK}' FROM {others}")
    return _WRITTEN.format("key", linking)


def _put_shares(draft: CorpusBuilder, written: str) -> None:
    # `dump_acts` says who did something with which post.
    draft.db.execute(
        f"""INSERT INTO dump_targets SELECT key, NULL, '{OF_DELETED}' FROM dump_deleted;
        CREATE VIEW dump_acts AS
            SELECT post, user_id, id, time, NULL::VARCHAR AS text, rowid AS place FROM dump_reactions
            UNION ALL {_WRITTEN.format("quoted", "quoted NOTNULL")} UNION ALL {written}"""
    )
    counts = f"""SELECT CASE WHEN t.post ISNULL THEN '{NO_POST}' WHEN reason NOTNULL THEN reason
            WHEN user_id ISNULL THEN '{NO_USER}' END AS why, count(*)
        FROM dump_acts a LEFT JOIN dump_targets t ON a.post = t.post WHERE why NOTNULL GROUP BY 1"""
    draft.skipped.update(dict(all_rows(draft.db, counts)))
    # A user counts once, by their earliest share. One who liked a post and then replied to it still wrote something.
    draft.db.execute(
        """CREATE VIEW dump_shares AS
            FROM dump_acts JOIN dump_targets USING (post) WHERE reason ISNULL AND user_id NOTNULL;
        CREATE TABLE dump_comments AS SELECT article_id, user_id, arg_min(text, (coalesce(time, 1e10), text)) AS comment
            FROM dump_shares WHERE trim(text) <> '' GROUP BY ALL"""
    )
    order = "if(time ISNULL, -place, (hash(user_id) >> 2)::BIGINT)"
    draft.queries["shares"] = f"""SELECT {order} AS n, article_id, user_id, id, {_TIME} AS time, comment AS text
        FROM dump_shares LEFT JOIN dump_comments USING (article_id, user_id)"""


def _put_users(draft: CorpusBuilder) -> None:
    draft.db.execute(
        """CREATE TABLE dump_bios AS SELECT user_id, description FROM (FROM dump_profiles WHERE user_id NOTNULL
            QUALIFY row_number() OVER (PARTITION BY user_id ORDER BY version DESC, description) = 1)
            WHERE regexp_matches(description, '\\S');
        CREATE TABLE dump_users AS SELECT user_id FROM dump_shares UNION SELECT user_id FROM dump_bios"""
    )
    draft.queries["users"] = """SELECT row_number() OVER (ORDER BY user_id) AS n, user_id AS id, description
        FROM dump_users LEFT JOIN dump_bios USING (user_id)"""
    draft.queries["follows"] = (
        "SELECT row_number() OVER (ORDER BY user_id, followee) AS n, user_id AS follower, followee FROM dump_follows"
    )
