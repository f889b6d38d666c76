"""FakeNewsNet as its crawler writes it: articles, tweets, retweets, profiles, timelines and follow lists."""

import re
from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.data.readers.tweets import Sharers, read_tweets
from audience_reg.parallel import progress

_ARTICLE = re.compile(r"(?:^|/)(?:(politifact|gossipcop)/)?(fake|real)/((politifact|gossipcop)?[^/]+)$", re.IGNORECASE)
_TWEETS = r"\.(?:json|jsonl|ndjson)(?:\.(?:gz|bz2|xz|zst))?"
_PART = rf"(news[ _]content)\.json|(tweets|retweets)/[^/]+{_TWEETS}"


def _articles(files: Files) -> dict[str, re.Match[str]]:
    """The article folders, "SOURCE/LABEL/ID". The folder that was passed may be the source's or the label's."""
    matches = {folder: _ARTICLE.search(f"{files.root.name}/{folder}") for folder in files.folders()}
    return {folder: match for folder, match in matches.items() if match and (match[1] or match[4])}


def recognises(files: Files) -> bool:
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


def read(files: Files, draft: CorpusBuilder) -> None:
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
