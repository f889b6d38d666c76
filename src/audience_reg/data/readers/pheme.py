"""PHEME's three releases: rumours and non-rumours, the rumour scheme, and nine events with veracity labels."""

import re
from collections import defaultdict
from typing import Any

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files
from audience_reg.data.readers.tweets import Sharers, read_tweets
from audience_reg.parallel import progress

_PART = r"(source-tweets?|reactions)/[^/]+\.json|(annotation|retweets|structure)\.json|(who-follows-whom)\.dat"
_CLASSES = {"rumours": "rumour", "non-rumours": "non-rumour"}


def recognises(files: Files) -> bool:
    return any("/source-tweet" in name and name.endswith(".json") for name in files.names)


def _veracity(annotation: dict[str, Any]) -> str | None:
    """As the authors' own conversion script has it: without `misinformation`, or with both flags, there is no label."""
    false, true = (str(annotation.get(key)).strip() == "1" for key in ("misinformation", "true"))
    if "misinformation" not in annotation or (false and true):
        return None
    return "false" if false else "true" if true else "unverified"


def read(files: Files, draft: CorpusBuilder) -> None:
    threads: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for match in files.find(_PART):
        part = (match[1] or match[2] or match[3]).lower().replace("tweets", "tweet")
        threads[match.string[: match.start()]][part].append(match.string)
    for folder in files.folders():
        if re.search(r"(^|/)(non-)?rumours/\d+$", folder):
            threads.setdefault(folder, defaultdict(list))  # an empty one is counted as skipped too
    notes = {folder: files.json(name) for folder, parts in threads.items() for name in parts["annotation"]}
    notes = {folder: note for folder, note in notes.items() if isinstance(note, dict)}
    by_veracity = draft.columns.theirs("articles", "label") == "label" and any(map(_veracity, notes.values()))
    sharers = Sharers(draft)

    for folder, parts in progress("Reading threads", threads.items()):
        above, parent, thread = f"{files.root.parent.name}/{files.root.name}/{folder}".split("/")[-3:]
        note = notes.get(folder, {})
        is_rumour = _CLASSES.get(parent) or note.get("is_rumour")
        source = next((tweet for name in parts["source-tweet"] for tweet in read_tweets(files, name, draft)), None)
        if source is None or not source.text.strip():
            draft.skipped["thread without a source tweet or text"] += 1
            continue
        if by_veracity and parent == "non-rumours":
            draft.skipped["non-rumour, which has no veracity label"] += 1
            continue
        article_id = draft.unused_id(thread)
        event = (above if parent in _CLASSES else parent).removesuffix("-all-rnr-threads")
        story = note.get("category")
        draft.add(
            "articles",
            id=article_id,
            text=source.text,
            label=_veracity(note) if by_veracity else is_rumour,
            source="pheme",
            group=event if parent in _CLASSES else story or event,
            time=source.time,
            event=event,
            story=story,
            is_rumour=is_rumour,
        )
        for name in parts["reactions"] + parts["retweet"]:
            for tweet in read_tweets(files, name, draft):
                if tweet.id == source.id:
                    draft.skipped["source tweet repeated among its reactions"] += 1
                elif tweet.user_id == source.user_id:
                    draft.skipped["reply or retweet by the thread's author"] += 1
                else:
                    sharers.share(article_id, tweet, is_retweet=name in parts["retweet"])
        for name in parts["who-follows-whom"]:
            for follower, followee in draft.fields(files, name, 2):
                draft.add("follows", follower=follower, followee=followee)
    sharers.finish()
