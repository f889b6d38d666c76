"""RumourEval 2019: threads from Twitter and Reddit, with their veracity and the official split in three keys."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp
from typing import Any

from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Archive, Files
from audience_reg.data.readers import reddit
from audience_reg.data.readers.activity import moment
from audience_reg.data.readers.tweets import Sharers, read_tweets
from audience_reg.errors import InputError

_KEY = r"(train|dev|final-eval)-key\.json"
_ZIP = r"rumoureval-2019-(training|test)-data\.zip"
_PART = r"(source-tweet|replies)/[^/]+\.json"
_SPLITS = {"train": "train", "dev": "validation", "final-eval": "test"}
_AUTHOR = "reply or retweet by the thread's author"
_NO_SOURCE = "thread without a source tweet or text"


def recognises(files: Files) -> bool:
    kinds = {match[1].lower() for match in files.find(_PART)}
    return bool(files.find(_ZIP)) or len(kinds) == 2 or bool(kinds and files.find(_KEY))


def read(files: Files, draft: CorpusBuilder) -> None:
    with ExitStack() as stack:
        # The published archive holds two more. Whoever has unpacked those may have kept them too.
        places = [files]
        for match in files.find(_ZIP):
            spool = stack.enter_context(TemporaryFile(dir=draft.scratch))
            places.append(Archive(files.path(match.string), spool, Path(mkdtemp(dir=draft.scratch))))
        answers = {id_: answer for place in places for id_, answer in _answers(place)}
        sharers = Sharers(draft)
        done = set()
        for place in places:
            threads: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
            for match in place.find(_PART):
                threads[match.string[: match.start()]][match[1].lower()].append(match.string)
            for folder, parts in threads.items():
                event, id_ = f"{place.root.name}/{folder}".split("/")[-2:]
                if id_ not in done:
                    done.add(id_)
                    article = {"id": id_, **answers.get(id_, {})}
                    first = next((place.json(name) for name in parts["source-tweet"]), None)
                    if submission := next(reddit.things(first), None):
                        _reddit(place, submission, parts["replies"], article, sharers)
                    else:
                        _twitter(place, parts, article | {"group": event}, sharers)
    draft.skipped["id in a key that names no thread"] += len(answers.keys() - done)
    sharers.finish()


def _answers(files: Files) -> Iterator[tuple[str, dict[str, Any]]]:
    for match in files.find(_KEY):
        key = files.json(match.string)
        if not isinstance(key, dict) or not isinstance(key.get("subtaskbenglish"), dict):
            raise InputError(f'{match.string} is not JSON with the labels under "subtaskbenglish". Download it again.')
        for id_, label in key["subtaskbenglish"].items():
            yield id_, {"label": label, "split": _SPLITS[match[1].lower()]}


def _twitter(files: Files, parts: dict[str, list[str]], article: dict[str, Any], sharers: Sharers) -> None:
    draft = sharers.draft
    source = next((tweet for name in parts["source-tweet"] for tweet in read_tweets(files, name, draft)), None)
    if source is None or not source.text.strip():
        draft.skipped[_NO_SOURCE] += 1
        return
    draft.add("articles", **article, text=source.text, source="twitter", time=source.time)
    for tweet in (tweet for name in parts["replies"] for tweet in read_tweets(files, name, draft)):
        if tweet.user_id == source.user_id:
            draft.skipped[_AUTHOR] += 1
        else:
            sharers.share(article["id"], tweet)


def _time(thing: dict[str, Any]) -> str | None:
    seconds = moment(thing.get("created_utc"))
    return datetime.fromtimestamp(seconds, UTC).isoformat() if seconds else None


def _reddit(
    files: Files, source: dict[str, Any], replies: list[str], article: dict[str, Any], sharers: Sharers
) -> None:
    draft = sharers.draft
    title = reddit.text_of(source, "title")
    text = reddit.text_of(source, "selftext")
    draft.add(
        "articles",
        **article,
        title=title,
        text=text,
        source="reddit",
        group=source.get("subreddit"),
        time=_time(source),
    )
    for name in replies:
        reply = next(reddit.things(files.json(name)), {})  # the comments under it have files of their own
        if not (author := reddit.author_of(reply)):
            draft.skipped["comment that is unreadable, or by a deleted or automatic account"] += 1
        elif author == reddit.author_of(source):
            draft.skipped[_AUTHOR] += 1
        else:
            user_id, text = f"u/{author}", reddit.text_of(reply, "body")  # a name can be all digits, like a Twitter id
            draft.add("shares", article_id=article["id"], user_id=user_id, time=_time(reply), text=text)
            sharers.describe(user_id, None, (0, ""))
