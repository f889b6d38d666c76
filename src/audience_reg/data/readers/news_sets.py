"""Public sets of news articles: FakeNewsNet in its three forms, ReCOVery and FANG."""

import math
import re
from collections import Counter, defaultdict
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.data.readers.x import Sharers, read_tweets
from audience_reg.errors import InputError
from audience_reg.parallel import progress

_ARTICLE = re.compile(r"(?:^|/)(?:(politifact|gossipcop)/)?(fake|real)/((politifact|gossipcop)?[^/]+)$", re.IGNORECASE)
_TWEETS = r"\.(?:json|jsonl|ndjson)(?:\.(?:gz|bz2|xz|zst))?"
_PART = rf"(news[ _]content)\.json|(tweets|retweets)/[^/]+{_TWEETS}"

_CONTENT = r"(?:Fake|Real)NewsContent/(([a-z]+)_(Fake|Real)_\d+)[-_]Webpage\.json"

_INDEX = r"(politifact|gossipcop)_(fake|real)\.csv(\.(gz|bz2|xz))?"

_CSV = r"\.csv(?:\.(?:gz|bz2|xz|zst))?"
_MERGED = rf"(recovery-news-data){_CSV}"
_PER_PUBLISHER = rf"news-dataset[_-]([^/]+){_CSV}"
_LABELS = {"0": "fake", "1": "real", "": None}


def _articles(files: Files) -> dict[str, re.Match[str]]:
    """The article folders, "SOURCE/LABEL/ID". The folder that was passed may be the source's or the label's."""
    matches = {folder: _ARTICLE.search(f"{files.root.name}/{folder}") for folder in files.folders()}
    return {folder: match for folder, match in matches.items() if match and (match[1] or match[4])}


def is_fakenewsnet(files: Files) -> bool:
    return bool(_articles(files))


def publisher(url: Any) -> str | None:
    """The site of an address, looking through the Wayback Machine's."""
    address = str(url or "").strip().lower()
    if "web.archive.org/web/" in address:
        address = address.partition("web.archive.org/web/")[2].partition("/")[2]
    try:
        host = urlsplit("//" + address.removeprefix("https:").removeprefix("http:").lstrip("/")).hostname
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


def add_article(draft: CorpusBuilder, content: Any, id_: str, label: str | None, source: str) -> str | None:
    """Add what the `newspaper` library made of a page. Returns the article's id, or None if it was skipped."""
    if not isinstance(content, dict):
        draft.skipped["article without a readable JSON file"] += 1
        return None
    if not str(content.get("text") or "").strip():
        draft.skipped["article without text"] += 1
        return None
    id_ = draft.unused_id(id_)
    group = publisher(content.get("url") or content.get("source"))
    draft.add(
        "articles",
        id=id_,
        title=content.get("title"),
        text=content["text"],
        label=label,
        source=source,
        group=group,
        time=_published(content.get("publish_date")),
    )
    return id_


def read_fakenewsnet(files: Files, draft: CorpusBuilder) -> None:
    parts = defaultdict(list)
    for match in files.find(_PART):
        parts[match.string[: match.start()]].append(match)
    sharers = Sharers(draft)
    for folder, place in progress("Reading articles", _articles(files).items()):
        content = next((files.json(match.string) for match in parts[folder] if match[1]), None)
        article_id = add_article(draft, content, place[3], place[2], (place[1] or place[4]).lower())
        for match in (match for match in parts[folder] if match[2]):
            for tweet in read_tweets(files, match.string, draft):
                if article_id:
                    sharers.share(article_id, tweet, is_retweet=match[2].lower() == "retweets")
                else:
                    draft.skipped["share of a skipped article"] += 1
    read_users(files, draft, sharers)
    sharers.finish()


def read_users(files: Files, draft: CorpusBuilder, sharers: Sharers) -> None:
    """The crawler's four folders with a file for each user."""
    found = files.find(rf"user_(profiles|timeline_tweets|following|followers)/([^/]+){_TWEETS}")
    for match in progress("Reading users", found):
        kind = match[1].lower()
        user_id = match[2]
        if kind == "timeline_tweets":
            for tweet in read_tweets(files, match.string, draft, user_id):
                draft.add("posts", user_id=user_id, text=tweet.text, id=tweet.id, time=tweet.time)
                sharers.describe(user_id, tweet.description, tweet.order)
        elif not isinstance(content := files.json(match.string), dict):
            draft.skipped["unreadable user file"] += 1
        elif kind == "profiles":
            # Below any tweet in rank: the paper takes the description from the user's most recent tweet.
            sharers.describe(user_id, content.get("profile_info", content).get("description"), (0, ""))
        elif kind == "following":
            for other in content.get("following") or content.get("followees") or []:
                draft.add("follows", follower=user_id, followee=other)
        else:
            for other in content.get("followers") or []:
                draft.add("follows", follower=other, followee=user_id)


def is_fakenewsnet_2017(files: Files) -> bool:
    return bool(files.find(_CONTENT))


def _numbered(files: Files, name: str) -> dict[str, str]:
    return {str(number): line.strip() for number, line in enumerate(files.lines(name), 1) if line.strip()}


def read_fakenewsnet_2017(files: Files, draft: CorpusBuilder) -> None:
    contents = files.find(_CONTENT)
    kept = {m[1]: add_article(draft, files.json(m.string), m[1], m[3], m[2].lower()) for m in contents}
    everyone = set()
    for match in files.find(r"News\.txt"):
        folder = match.string[: -len("News.txt")]
        beside = Files(files.root, [name for name in files.names if name.startswith(folder)])
        news = _numbered(files, match.string)
        # The names are hashes, the same in both halves, so a user of both is one user.
        users = {number: name for m in beside.find(r"User\.txt") for number, name in _numbered(files, m.string).items()}
        everyone |= set(users.values())
        for id_ in set(news.values()) - set(kept):
            kept[id_] = add_article(draft, None, id_, None, "")
        for table in beside.find(r"[a-z]*(News|User)User\.txt"):
            is_shares = table[1].lower() == "news"
            for first, second in draft.fields(files, table.string, 2):
                if first not in (news if is_shares else users) or second not in users:
                    draft.skipped["line number that News.txt or User.txt lacks"] += 1
                elif not is_shares:
                    draft.add("follows", follower=users[first], followee=users[second])
                elif kept[news[first]]:
                    draft.add("shares", article_id=kept[news[first]], user_id=users[second])
                else:
                    draft.skipped["share of a skipped article"] += 1
    for user_id in sorted(everyone):
        draft.add("users", id=user_id)


def is_fakenewsnet_index(files: Files) -> bool:
    return bool(files.find(_INDEX))


def read_fakenewsnet_index(files: Files, draft: CorpusBuilder) -> None:
    draft.twitter_ids = True
    seen = set()
    for match in files.find(_INDEX):
        source = match[1].lower()
        label = match[2].lower()
        for row in draft.open(files, match.string, ["id", "title"]).rows("id", "title"):
            if not row["title"].strip():
                draft.skipped["article without text"] += 1
            elif (row["id"], label) in seen:
                draft.skipped["repeated article"] += 1
            else:
                seen.add((row["id"], label))
                id_ = draft.unused_id(row["id"])
                group = publisher(row.get("newsurl"))
                draft.add("articles", id=id_, text=row["title"], label=label, source=source, group=group)
                draft.skipped["tweet id without its user"] += len(row.get("tweetids", "").split())


def is_recovery(files: Files) -> bool:
    return bool(files.find(f"{_MERGED}|{_PER_PUBLISHER}"))


def read_recovery(files: Files, draft: CorpusBuilder) -> None:
    merged = files.find(_MERGED)  # the repository has both kinds, with the same articles
    news_ids: Counter[str] = Counter()
    kept = set()
    for match in merged or files.find(_PER_PUBLISHER):
        needed = ["news_id", "body_text", "reliability"]
        for row in draft.open(files, match.string, needed).rows(*needed):
            news_id = row["newsid"].strip()
            reliability = row["reliability"].strip().removesuffix(".0")
            news_ids[news_id] += 1
            if reliability not in _LABELS:
                raise InputError(f'{match.string}, news_id {news_id}: reliability is "{reliability}". Use 0 or 1.')
            if not row["bodytext"].strip():
                draft.skipped["article without text"] += 1
                continue
            kept.add(news_id)
            draft.add(
                "articles",
                id=draft.unused_id(news_id if merged else f"{match[1]}-{news_id}"),
                title=row.get("title"),
                text=row["bodytext"],
                label=_LABELS[reliability],
                source="recovery",
                group=row.get("publisher") or (None if merged else match[1]),
                time=row.get("publishdate"),
            )
    # The tweet file counts articles as the merged file does. Publishers' files each count from 0 again,
    # and so does a file that someone made by stringing them together.
    _read_shares(files, draft, kept if merged and max(news_ids.values(), default=0) == 1 else set())


def _read_shares(files: Files, draft: CorpusBuilder, joinable: set[str]) -> None:
    articles = defaultdict(list)
    sharers = Sharers(draft)
    for match in files.find(f"recovery-social-media-data{_CSV}"):
        for row in draft.open(files, match.string, ["news_id", "tweet_id"]).rows("news_id", "tweet_id"):
            news_id = row["newsid"].strip()
            tweet_id = row["tweetid"].strip()
            if not re.fullmatch(r"\d*", tweet_id):
                raise InputError(f'{match.string}: tweet_id "{tweet_id}" has lost digits. Use the file as published.')
            if news_id in joinable:
                articles[tweet_id].append(news_id)
            else:
                draft.skipped["tweet id that cannot be joined to an article"] += 1
    for match in files.find(r"[^/]+\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zst))?") if articles else []:
        if not re.search(r"(^|/)user_\w+/", match.string):
            for tweet in read_tweets(files, match.string, draft):
                for news_id in articles.pop(tweet.id, []):
                    sharers.share(news_id, tweet)
    draft.skipped["tweet id without its user"] += sum(map(len, articles.values()))
    read_users(files, draft, sharers)
    sharers.finish()


def is_fang(files: Files) -> bool:
    return bool(files.find(r"news_info\.tsv"))


def _splits(files: Files, known: set[str], draft: CorpusBuilder) -> dict[str, dict[str, str]]:
    splits: dict[str, dict[str, str]] = {}
    for match in files.find(r"train_test_(\d+)\.json"):
        parts = files.json(match.string)
        if not isinstance(parts, dict) or not all(isinstance(ids, list) for ids in parts.values()):
            raise InputError(f"{match.string} is not JSON with lists of train, val and test ids. Download it again.")
        parts = {"validation" if part == "val" else part: ids for part, ids in parts.items()}
        splits[f"split_{match[1]}"] = {id_: part for part, ids in parts.items() for id_ in ids}
    draft.skipped["id in a split that names no article"] += len(set().union(*splits.values()) - known)
    return splits


def _delay(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.inf


def read_fang(files: Files, draft: CorpusBuilder) -> None:
    def rows(pattern: str, count: int) -> list[list[str]]:
        return [row for match in files.find(rf"({pattern})\.tsv") for row in draft.fields(files, match.string, count)]

    lines = [line for match in files.find(r"news_info\.tsv") for line in files.lines(match.string) if line.strip()]
    news = [[*line.split("\t", 2), "", ""][:3] for line in lines]  # an empty title may have lost its tab
    publishers = {id_: publisher.removeprefix("source_") for publisher, id_ in rows("source_publication", 2)}
    splits = _splits(files, {row[0] for row in news}, draft)
    for id_, label, title in news:
        parts = {column: split.get(id_) for column, split in splits.items()}
        parts["split"] = parts.get("split_90")  # the one that the UNES paper reports
        group = publishers.get(id_)
        draft.add("articles", id=draft.unused_id(id_), text=title, label=label, source="fang", group=group, **parts)

    # Times are seconds since publication, of which no date is given; they live on as the order of the rows.
    shares = sorted(rows("report|deny|support_neutral|support_negative", 3), key=lambda row: (_delay(row[2]), row[0]))
    for user_id, article_id, _ in shares:
        draft.add("shares", article_id=article_id, user_id=user_id)
    for user_id in sorted({row[0] for row in shares}):
        draft.add("users", id=user_id)
    # FANG's own code takes each line as a link in both directions.
    pairs = [(one, other) for one, other in rows("user_relationships", 2)]
    for follower, followee in dict.fromkeys(pairs + [(other, one) for one, other in pairs]):
        draft.add("follows", follower=follower, followee=followee)
