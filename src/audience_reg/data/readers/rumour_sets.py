"""Public sets of threads about rumours: PHEME, RumourEval 2019, Twitter15 and Twitter16."""

import html
import posixpath
import re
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
from audience_reg.data.readers.x import Sharers, read_tweets
from audience_reg.errors import InputError
from audience_reg.parallel import progress

_PART = r"(source-tweets?|reactions)/[^/]+\.json|(annotation|retweets|structure)\.json|(who-follows-whom)\.dat"
_CLASSES = {"rumours": "rumour", "non-rumours": "non-rumour"}

_KEY = r"(train|dev|final-eval)-key\.json"
_ZIP = r"rumoureval-2019-(training|test)-data\.zip"
_THREAD_PART = r"(source-tweet|replies)/[^/]+\.json"
_SPLITS = {"train": "train", "dev": "validation", "final-eval": "test"}
_AUTHOR = "reply or retweet by the thread's author"
_NO_SOURCE = "thread without a source tweet or text"

_NODE = re.compile(r"""\[ *['"](\w+)['"], *['"](\w+)['"], *['"](-?\d+\.?\d*(?:e[-+]?\d+)?)['"] *\]""")


def is_pheme(files: Files) -> bool:
    return any("/source-tweet" in name and name.endswith(".json") for name in files.names)


def _veracity(annotation: dict[str, Any]) -> str | None:
    """As the authors' own conversion script has it: without `misinformation`, or with both flags, there is no label."""
    false, true = (str(annotation.get(key)).strip() == "1" for key in ("misinformation", "true"))
    if "misinformation" not in annotation or (false and true):
        return None
    return "false" if false else "true" if true else "unverified"


def read_pheme(files: Files, draft: CorpusBuilder) -> None:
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


def is_rumoureval(files: Files) -> bool:
    kinds = {match[1].lower() for match in files.find(_THREAD_PART)}
    return bool(files.find(_ZIP)) or len(kinds) == 2 or bool(kinds and files.find(_KEY))


def read_rumoureval(files: Files, draft: CorpusBuilder) -> None:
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
            for match in place.find(_THREAD_PART):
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


def _folders(files: Files) -> list[str]:
    """Those with `label.txt`, and beside it the texts or the trees. Each is empty or ends in a slash."""
    marked = {match.string[: match.start(1)] for match in files.find(r"(source_tweets\.txt|tree/\d+\.txt)")}
    return [folder for match in files.find(r"(label\.txt)") if (folder := match.string[: match.start(1)]) in marked]


def is_twitter15(files: Files) -> bool:
    return bool(_folders(files))


def read_twitter15(files: Files, draft: CorpusBuilder) -> None:
    draft.twitter_ids = True
    labelled: dict[tuple[str, str], str] = {}
    for folder in _folders(files):
        names = {name[len(folder) :].lower(): name for name in files.names if name.startswith(folder)}
        if "source_tweets.txt" not in names:
            raise InputError(f"{files.root}: {folder}source_tweets.txt is missing. It has the texts; add it.")
        texts = dict(line.partition("\t")[::2] for line in files.lines(names["source_tweets.txt"]) if line.strip())
        source = posixpath.basename(folder.rstrip("/")) or files.root.name.partition(".")[0]
        lines = [line for line in files.lines(names["label.txt"]) if line.strip()]
        for line in progress("Reading trees", lines):
            label, _, id_ = (part.strip() for part in line.rpartition(":"))
            if not label or not id_:
                draft.skipped["incomplete line in label.txt"] += 1
            elif (id_, label) in labelled:  # the two sets overlap
                draft.skipped["repeated article"] += 1
            elif not texts.get(id_, "").strip():
                draft.skipped["article without text"] += 1
            else:
                article_id = labelled[id_, label] = draft.unused_id(id_)
                draft.add("articles", id=article_id, text=html.unescape(texts[id_]), label=label, source=source)
                if tree := names.get(f"tree/{id_}.txt"):
                    _read_tree(files.lines(tree), article_id, draft)
        draft.skipped["source tweet without a label"] += len(texts.keys() - {id_ for id_, _ in labelled})


def _read_tree(lines: list[str], article_id: str, draft: CorpusBuilder) -> None:
    """Each line is "parent->child", and each of those ['user', 'tweet', 'minutes since the source tweet']."""
    edges = [_NODE.findall(line) for line in lines if line.strip()]
    draft.skipped["incomplete line in a tree"] += sum(len(edge) != 2 for edge in edges)
    edges = [edge for edge in edges if len(edge) == 2]
    authors = {child[0] for parent, child in edges if parent[0] == "ROOT"}
    # No date is given, and a retweet bears its original's id, so the delays live on as the order of the rows.
    for user_id, _, _ in sorted((child for parent, child in edges if parent[0] != "ROOT"), key=lambda n: float(n[2])):
        if user_id in authors:
            draft.skipped["reply or retweet by the thread's author"] += 1
        else:
            draft.add("shares", article_id=article_id, user_id=user_id)
