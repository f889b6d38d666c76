"""What the readers of public sets share: a place for their rows, and tweets as Twitter's API gave them."""

import hashlib
import html
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from typing import Any, NamedTuple

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.data.ingest.json_text import json_objects
from audience_reg.data.ingest.table_files import from_file
from audience_reg.data.readers.x import full_text, id_of
from audience_reg.data.schema import plain
from audience_reg.errors import InputError

UNREADABLE = "tweet that is unreadable or names no user"
_WRAPPERS = ("retweets", "recent_tweets", "statuses", "data")
_OF_RETWEETS = re.compile(r"(?i)/retweets(\.json|/[^/]+)$")
_BATCH = 2**16


class Tweet(NamedTuple):
    """Also a post elsewhere, or a share of which only the user is known."""

    user_id: str
    id: str = ""
    time: str | None = None
    text: str = ""
    description: str | None = None
    is_retweet: bool = False


class Rows:
    """The rows of a public set, on their way into a draft."""

    def __init__(self, draft: CorpusBuilder) -> None:
        self.draft = draft
        self.skipped = draft.skipped
        self._rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._ids: Counter[str] = Counter()
        self._labelled: set[tuple[str, str]] = set()
        self._users: dict[str, tuple[tuple[int, str], str | None]] = {}

    def add(self, table: str, **row: Any) -> None:
        self._rows[table].append(row)
        if len(self._rows[table]) >= _BATCH:
            self.draft.put_data(table, self._rows.pop(table))

    def article(self, id_: str, **row: Any) -> str:
        """Gives the article's id, which is "ID~2" where a set lists an id twice."""
        self._ids[id_] += 1
        if self._ids[id_] > 1:
            id_ += f"~{self._ids[id_]}"
        self._rows["articles"].append(row | {"id": id_})  # never in batches, since `finish` sorts them
        return id_

    def has_text(self, text: Any) -> bool:
        """Whether an article is worth adding. If not, it is counted."""
        is_blank = not str(text or "").strip()
        self.skipped["article without text"] += is_blank
        return not is_blank

    def is_new(self, id_: str, label: str) -> bool:
        """Whether no article with this id and label has come before. If one has, this is counted."""
        is_repeated = (id_, label) in self._labelled
        self._labelled.add((id_, label))
        self.skipped["repeated article"] += is_repeated
        return not is_repeated

    def share(self, article_id: str | None, tweet: Tweet) -> None:
        if not article_id:
            self.skipped["share of a skipped article"] += 1
            return
        # A retweet's text is someone else's, often the article itself, so it is no comment.
        comment = None if tweet.is_retweet else tweet.text
        self.add("shares", article_id=article_id, user_id=tweet.user_id, id=tweet.id, time=tweet.time, text=comment)
        self.user(tweet.user_id, tweet.description, tweet.id)

    def follows(self, pairs: Iterable[Iterable[Any]]) -> None:
        for follower, followee in pairs:
            self.add("follows", follower=follower, followee=followee)

    def user(self, user_id: str, description: Any = None, tweet_id: str = "") -> None:
        """The description in their latest tweet holds, as in the paper, and a profile's only without one."""
        order = len(tweet_id), tweet_id  # ids rise with time
        known, _ = self._users.setdefault(user_id, ((-1, ""), None))
        if isinstance(description, str) and description.strip() and order > known:
            self._users[user_id] = order, html.unescape(description)

    def finish(self) -> None:
        for user_id, (_, description) in sorted(self._users.items()):
            self.add("users", id=user_id, description=description)
        # Public sets come sorted by label, in folders or in ids. No model should find that in the row order.
        self._rows["articles"].sort(key=lambda row: hashlib.sha256(row["id"].encode(errors="replace")).digest())
        for table, rows in self._rows.items():
            if rows:
                self.draft.put_data(table, rows)

    def table(self, files: Files, name: str, *required: str) -> Iterator[dict[str, str]]:
        """Each row of a table file that is not blank, keyed by plain column names."""
        raw = from_file(self.draft.db, files.path(name), name, list(required), self.draft.scratch)
        for column in filterfalse(raw.has, required):
            raise InputError(f'{raw.name} has no column "{column}". Use the file as it is published.')
        keys = list(map(plain, raw.header))
        return (
            dict(zip(keys, row, strict=True)) for row in raw.select("coalesce(COLUMNS(*)::VARCHAR, '')", raw.filled)
        )

    def fields(self, files: Files, names: Iterable[str], count: int) -> Iterator[tuple[str, ...]]:
        """The first `count` fields of each line of files without header or quotes. Shorter lines are counted."""
        for name in names:
            for line in files.lines([name]).values():
                fields = tuple(map(str.strip, line.split("\t" if "\t" in line else None)))
                if len(fields) >= count:
                    yield fields[:count]
                else:
                    self.skipped[f"incomplete line in {posixpath.basename(name)}"] += 1

    def tweets(self, files: Files, names: Iterable[str], owner: str | None = None) -> Iterator[Tweet]:
        """The tweets in some files: one, a list, one a line, or under "retweets", "statuses" or "data"."""
        for name in names:
            damage: Counter[str] = Counter()
            whole = files.json(name) if name.lower().endswith(".json") else None  # the quick way, for a file a tweet
            is_empty = not name.endswith("retweets.json")
            for value in json_objects(files.path(name), name, damage) if whole is None else [whole]:
                is_empty = False
                yield from self._tweets_in(value, owner, bool(_OF_RETWEETS.search(name)))
            self.skipped[UNREADABLE] += damage.total() or is_empty

    def _tweets_in(self, value: Any, owner: str | None, are_retweets: bool) -> Iterator[Tweet]:
        """`owner` is the user whose timeline this is."""
        page = value if isinstance(value, dict) else {}
        includes = page.get("includes") or {}  # what version 2 lists beside a page
        users, tweets = ({id_of(one): one for one in includes.get(kind) or ()} for kind in ("users", "tweets"))
        records = next((page[key] or [] for key in _WRAPPERS if key in page), value)
        for record in records if isinstance(records, list) else [records]:
            user = None
            if isinstance(record, dict):
                user_id = record.get("author_id") or owner
                user = record.get("user") or record.get("author") or users.get(str(user_id), {"id": user_id})
            if not isinstance(user, dict) or not id_of(user):
                self.skipped[UNREADABLE] += 1
                continue
            references = record.get("referenced_tweets") or ()
            named: Any = next((one for one in references if one.get("type") == "retweeted"), {})
            original = record.get("retweeted_status") or tweets.get(id_of(named)) or named
            text = full_text(record)
            if whole := full_text(original):  # a retweet's own text is "RT @name: " and only the start of that
                text = "".join(re.findall(r"^RT @\w+: ", text)) + whole
            is_retweet = are_retweets or bool(original) or text.startswith("RT @")
            yield Tweet(id_of(user), id_of(record), record.get("created_at"), text, user.get("description"), is_retweet)


def by_folder(files: Files, pattern: str) -> dict[str, dict[str, list[str]]]:
    """The names that end in `pattern`, by the folder before that, and by what its one matching group says."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for match in files.find(pattern):
        found[match.string[: match.start()]]["".join(match.groups("")).lower()].append(match.string)
    return found
