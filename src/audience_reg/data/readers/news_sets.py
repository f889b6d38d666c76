"""Public sets of news articles: FakeNewsNet in its three forms, ReCOVery and FANG."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import product
from typing import Any
from urllib.parse import urlsplit

from audience_reg.data.ingest.files import Files
from audience_reg.data.readers.public_sets import Rows, Tweet, by_folder
from audience_reg.errors import InputError
from audience_reg.parallel import progress

_ARTICLE = re.compile(r"(?:^|/)(?:(politifact|gossipcop)/)?(fake|real)/((politifact|gossipcop)?[^/]+)$", re.IGNORECASE)
_TWEETS = r"\.(?:json|jsonl|ndjson)(?:\.(?:gz|bz2|xz|zst))?"
_PART = rf"news[ _](content)\.json|(tweets|retweets)/[^/]+{_TWEETS}"

CONTENT_2017 = r"(?:Fake|Real)NewsContent/(([a-z]+)_(Fake|Real)_\d+)[-_]Webpage\.json"

INDEX = r"(politifact|gossipcop)_(fake|real)\.csv(\.(gz|bz2|xz))?"

_CSV = r"\.csv(?:\.(?:gz|bz2|xz|zst))?"
_MERGED = rf"(recovery-news-data){_CSV}"
_PER_PUBLISHER = rf"news-dataset[_-]([^/]+){_CSV}"
RECOVERY = f"{_MERGED}|{_PER_PUBLISHER}"
FANG = r"news_info\.tsv"
_LABELS = {"0": "fake", "1": "real", "": None}


def crawled_articles(files: Files) -> dict[str, re.Match[str]]:
    """The article folders, "SOURCE/LABEL/ID". The folder that was passed may be the source's or the label's."""
    matches = {folder: _ARTICLE.search(f"{files.root.name}/{folder}") for folder in files.folders()}
    return {folder: match for folder, match in matches.items() if match and (match[1] or match[4])}


def publisher(url: Any) -> str | None:
    """The site of an address, looking through the Wayback Machine's."""
    address = str(url or "").strip().lower()
    address = re.sub(r"^.*?web\.archive\.org/web/[^/]*/?", "", address)
    try:
        host = urlsplit(re.sub("^(https?:)?/*", "//", address)).hostname
    except ValueError:
        return None
    return host.removeprefix("www.") if host else None


def _published(value: Any) -> Any:
    """A page's date: seconds since 1970, or milliseconds as MongoDB exports them. The scraper makes up a few."""
    value, unit = (value.get("$date"), 1000) if isinstance(value, dict) else (value, 1)
    try:
        return value if isinstance(value, str) else (datetime(1970, 1, 1) + timedelta(seconds=value / unit)).isoformat()
    except (OverflowError, TypeError, ValueError):
        return None


def add_article(out: Rows, content: Any, id_: str, label: str | None, source: str) -> str | None:
    """Add what the `newspaper` library made of a page. Returns the article's id, or None if it was skipped."""
    if not isinstance(content, dict):
        out.skipped["article without a readable JSON file"] += 1
        return None
    if not out.has_text(content.get("text")):
        return None
    return out.article(
        id_,
        title=content.get("title"),
        text=content["text"],
        label=label,
        source=source,
        group=publisher(content.get("url") or content.get("source")),
        time=_published(content.get("publish_date")),
    )


def read_fakenewsnet(files: Files, out: Rows) -> None:
    parts = by_folder(files, _PART)
    for folder, place in progress("Reading articles", crawled_articles(files).items()):
        content = next(map(files.json, parts[folder]["content"]), None)
        article_id = add_article(out, content, place[3], place[2], (place[1] or place[4]).lower())
        for tweet in out.tweets(files, parts[folder]["retweets"] + parts[folder]["tweets"]):
            out.share(article_id, tweet)
    read_users(files, out)


def read_users(files: Files, out: Rows) -> None:
    """The crawler's four folders with a file for each user."""
    found = files.find(rf"user_(profiles|timeline_tweets|following|followers)/([^/]+){_TWEETS}")
    for match in progress("Reading users", found):
        kind = match[1].lower()
        user_id = match[2]
        if kind == "timeline_tweets":
            for tweet in out.tweets(files, [match.string], user_id):
                out.add("posts", user_id=user_id, text=tweet.text, id=tweet.id, time=tweet.time)
                out.user(user_id, tweet.description, tweet.id)
        elif not isinstance(content := files.json(match.string), dict):
            out.skipped["unreadable user file"] += 1
        elif kind == "profiles":
            out.user(user_id, content.get("profile_info", content).get("description"))
        elif kind == "following":
            out.follows(product([user_id], content.get("following") or content.get("followees") or []))
        else:
            out.follows(product(content.get("followers") or [], [user_id]))


def read_fakenewsnet_2017(files: Files, out: Rows) -> None:
    kept = {m[1]: add_article(out, files.json(m.string), m[1], m[3], m[2].lower()) for m in files.find(CONTENT_2017)}

    def named(names: list[str], firsts: dict[str, str], seconds: dict[str, str]) -> Iterator[tuple[str, str]]:
        """The pairs of line numbers in these files, as what stands on those lines."""
        for first, second in out.fields(files, names, 2):
            if first in firsts and second in seconds:
                yield firsts[first], seconds[second]
            else:
                out.skipped["line number that News.txt or User.txt lacks"] += 1

    for parts in by_folder(files, r"(News|User)\.txt|[a-z]*(NewsUser|UserUser)\.txt").values():
        # The users' names are hashes, the same in both halves, so a user of both is one user.
        news, users = (
            {str(number): line.strip() for number, line in files.lines(parts[kind]).items()}
            for kind in ("news", "user")
        )
        for user_id in users.values():
            out.user(user_id)
        for id_ in set(news.values()) - kept.keys():
            kept[id_] = add_article(out, None, id_, None, "")
        for id_, user_id in named(parts["newsuser"], news, users):
            out.share(kept[id_], Tweet(user_id))
        out.follows(named(parts["useruser"], users, users))


def read_fakenewsnet_index(files: Files, out: Rows) -> None:
    for match in files.find(INDEX):
        source, label = map(str.lower, match.group(1, 2))
        for row in out.table(files, match.string, "id", "title"):
            if out.has_text(row["title"]) and out.is_new(row["id"], label):
                group = publisher(row.get("newsurl"))
                out.article(row["id"], text=row["title"], label=label, source=source, group=group)
                out.skipped["tweet id without its user"] += len(row.get("tweetids", "").split())


def read_recovery(files: Files, out: Rows) -> None:
    merged = files.find(_MERGED)  # the repository has both kinds, with the same articles
    news_ids: Counter[str] = Counter()
    kept = set()
    for match in merged or files.find(_PER_PUBLISHER):
        for row in out.table(files, match.string, "news_id", "body_text", "reliability"):
            news_id = row["newsid"].strip()
            reliability = row["reliability"].strip().removesuffix(".0")
            news_ids[news_id] += 1
            if reliability not in _LABELS:
                raise InputError(f'{match.string}, news_id {news_id}: reliability is "{reliability}". Use 0 or 1.')
            if not out.has_text(row["bodytext"]):
                continue
            kept.add(news_id)
            out.article(
                news_id if merged else f"{match[1]}-{news_id}",
                title=row.get("title"),
                text=row["bodytext"],
                label=_LABELS[reliability],
                source="recovery",
                group=row.get("publisher") or (None if merged else match[1]),
                time=row.get("publishdate"),
            )
    # The tweet file counts articles as the merged file does. Publishers' files each count from 0 again,
    # and so does a file that someone made by stringing them together.
    _read_shares(files, out, kept if merged and max(news_ids.values(), default=0) == 1 else set())


def _read_shares(files: Files, out: Rows, joinable: set[str]) -> None:
    articles = defaultdict(list)
    for name in files.named(f"recovery-social-media-data{_CSV}"):
        for row in out.table(files, name, "news_id", "tweet_id"):
            news_id = row["newsid"].strip()
            tweet_id = row["tweetid"].strip()
            if not re.fullmatch(r"\d*", tweet_id):
                raise InputError(f'{name}: tweet_id "{tweet_id}" has lost digits. Use the file as published.')
            if news_id in joinable:
                articles[tweet_id].append(news_id)
            else:
                out.skipped["tweet id that cannot be joined to an article"] += 1
    names = files.named(f"[^/]+{_TWEETS}") if articles else []
    for tweet in out.tweets(files, [name for name in names if not re.search(r"(^|/)user_\w+/", name)]):
        for news_id in articles.pop(tweet.id, []):
            out.share(news_id, tweet)
    out.skipped["tweet id without its user"] += sum(map(len, articles.values()))
    read_users(files, out)


def _splits(files: Files, known: set[str], out: Rows) -> dict[str, dict[str, str]]:
    splits: dict[str, dict[str, str]] = {}
    for match in files.find(r"train_test_(\d+)\.json"):
        parts = files.json(match.string)
        if not isinstance(parts, dict) or not all(isinstance(ids, list) for ids in parts.values()):
            raise InputError(f"{match.string} is not JSON with lists of train, val and test ids. Download it again.")
        splits[f"split_{match[1]}"] = {
            id_: "validation" if part == "val" else part for part, ids in parts.items() for id_ in ids
        }
    out.skipped["id in a split that names no article"] += len(set().union(*splits.values()) - known)
    return splits


def _delay(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.inf


def read_fang(files: Files, out: Rows) -> None:
    def rows(pattern: str, count: int) -> list[tuple[str, ...]]:
        return list(out.fields(files, files.named(rf"({pattern})\.tsv"), count))

    lines = files.lines(files.named(FANG)).values()
    news = [[*line.split("\t", 2), "", ""][:3] for line in lines]  # an empty title may have lost its tab
    publishers = {id_: publisher.removeprefix("source_") for publisher, id_ in rows("source_publication", 2)}
    splits = _splits(files, {row[0] for row in news}, out)
    for id_, label, title in news:
        parts = {column: split.get(id_) for column, split in splits.items()}
        parts["split"] = parts.get("split_90")  # the one that the UNES paper reports
        group = publishers.get(id_)
        out.article(id_, text=title, label=label, source="fang", group=group, **parts)

    # Times are seconds since publication, of which no date is given; they live on as the order of the rows.
    shares = sorted(rows("report|deny|support_neutral|support_negative", 3), key=lambda row: (_delay(row[2]), row[0]))
    for user_id, article_id, _ in shares:
        out.share(article_id, Tweet(user_id))
    # FANG's own code takes each line as a link in both directions.
    pairs = rows("user_relationships", 2)
    out.follows(dict.fromkeys(pairs + [pair[::-1] for pair in pairs]))
