"""ReCOVery: articles on COVID-19 labelled by publisher, in one file or one a publisher, and their tweets' ids."""

import re
from collections import Counter, defaultdict

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.data.readers.fakenewsnet import read_users
from audience_reg.data.readers.tweets import Sharers, read_tweets
from audience_reg.errors import InputError

_CSV = r"\.csv(?:\.(?:gz|bz2|xz|zst))?"
_MERGED = rf"(recovery-news-data){_CSV}"
_PER_PUBLISHER = rf"news-dataset[_-]([^/]+){_CSV}"
_LABELS = {"0": "fake", "1": "real", "": None}


def recognises(files: Files) -> bool:
    return bool(files.find(f"{_MERGED}|{_PER_PUBLISHER}"))


def read(files: Files, draft: CorpusBuilder) -> None:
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
