"""Public sets of threads about rumours: PHEME, RumourEval 2019, Twitter15 and Twitter16."""

import html
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from audience_reg.data.ingest.files import Archive, Files
from audience_reg.data.readers import reddit
from audience_reg.data.readers.activity import moment
from audience_reg.data.readers.public_sets import Rows, Tweet, by_folder
from audience_reg.errors import InputError
from audience_reg.parallel import progress

PHEME = r"[^/]+/source-tweets?/[^/]+\.json"
_PART = r"(source-tweet|reactions)s?/[^/]+\.json|(annotation|retweets|structure)\.json|(who-follows-whom)\.dat"
_CLASSES = {"rumours": "rumour", "non-rumours": "non-rumour"}

_KEY = r"(train|dev|final-eval)-key\.json"
_ZIP = r"rumoureval-2019-(training|test)-data\.zip"
_THREAD_PART = r"(source-tweet|replies)/[^/]+\.json"
_SPLITS = {"train": "train", "dev": "validation", "final-eval": "test"}
_AUTHOR = "reply or retweet by the thread's author"

_NODE = re.compile(r"""\[ *['"](\w+)['"], *['"](\w+)['"], *['"](-?\d+\.?\d*(?:e[-+]?\d+)?)['"] *\]""")


def _source_tweet(files: Files, parts: dict[str, list[str]], out: Rows) -> Tweet | None:
    source = next(out.tweets(files, parts["source-tweet"]), None)
    if source and source.text.strip():
        return source
    out.skipped["thread without a source tweet or text"] += 1
    return None


def _add_thread(out: Rows, id_: str, first: Tweet, replies: Iterable[Tweet], **article: Any) -> None:
    id_ = out.article(id_, text=first.text, time=first.time, author=first.user_id, **article)
    for tweet in replies:
        if tweet.id and tweet.id == first.id:
            out.skipped["source tweet repeated among its reactions"] += 1
        elif not tweet.user_id:
            out.skipped["comment that is unreadable, or by a deleted or automatic account"] += 1
        elif tweet.user_id == first.user_id:
            out.skipped[_AUTHOR] += 1
        else:
            out.share(id_, tweet)


def _veracity(annotation: dict[str, Any]) -> str | None:
    """As the authors' own conversion script has it: without `misinformation`, or with both flags, there is no label."""
    false, true = (str(annotation.get(key)).strip() == "1" for key in ("misinformation", "true"))
    if "misinformation" not in annotation or (false and true):
        return None
    return "false" if false else "true" if true else "unverified"


def read_pheme(files: Files, out: Rows) -> None:
    threads = by_folder(files, _PART)
    for folder in files.folders():
        if re.search(r"(^|/)(non-)?rumours/\d+$", folder):
            threads.setdefault(folder, defaultdict(list))  # an empty one is counted as skipped too
    notes = {folder: files.json(name) for folder, parts in threads.items() for name in parts["annotation"]}
    notes = {folder: note for folder, note in notes.items() if isinstance(note, dict)}
    by_veracity = out.draft.columns.theirs("articles", "label") == "label" and any(map(_veracity, notes.values()))

    for folder, parts in progress("Reading threads", threads.items()):
        above, parent, thread = f"{files.root.parent.name}/{files.root.name}/{folder}".split("/")[-3:]
        note = notes.get(folder, {})
        is_rumour = _CLASSES.get(parent) or note.get("is_rumour")
        if not (source := _source_tweet(files, parts, out)):
            continue
        if by_veracity and parent == "non-rumours":
            out.skipped["non-rumour, which has no veracity label"] += 1
            continue
        event = (above if parent in _CLASSES else parent).removesuffix("-all-rnr-threads")
        story = note.get("category")
        _add_thread(
            out,
            thread,
            source,
            out.tweets(files, parts["reactions"] + parts["retweets"]),
            label=_veracity(note) if by_veracity else is_rumour,
            source="pheme",
            group=event if parent in _CLASSES else story or event,
            event=event,
            story=story,
            is_rumour=is_rumour,
        )
        out.follows(out.fields(files, parts["who-follows-whom"], 2))


def is_rumoureval(files: Files) -> bool:
    kinds = {match[1].lower() for match in files.find(_THREAD_PART)}
    return bool(files.find(_ZIP)) or len(kinds) == 2 or bool(kinds and files.find(_KEY))


def read_rumoureval(files: Files, out: Rows) -> None:
    # The published archive holds two more. Whoever has unpacked those may have kept them too.
    places = [files, *(Archive(files.path(name), out.draft.scratch) for name in files.named(_ZIP))]
    answers = dict(chain.from_iterable(map(_answers, places)))
    done = set()
    for place in places:
        for folder, parts in by_folder(place, _THREAD_PART).items():
            event, id_ = f"{place.root.name}/{folder}".split("/")[-2:]
            if id_ in done:
                continue
            done.add(id_)
            answer = answers.get(id_, {})
            if submission := next(reddit.things(list(map(place.json, parts["source-tweet"]))), None):
                # The comments under a reply have files of their own.
                comments = (
                    _from_reddit(next(reddit.things(place.json(name)), {}), "body") for name in parts["replies"]
                )
                article = {"title": reddit.text_of(submission, "title"), "group": submission.get("subreddit")}
                _add_thread(
                    out, id_, _from_reddit(submission, "selftext"), comments, source="reddit", **article, **answer
                )
            elif first := _source_tweet(place, parts, out):
                _add_thread(
                    out, id_, first, out.tweets(place, parts["replies"]), source="twitter", group=event, **answer
                )
    out.skipped["id in a key that names no thread"] += len(answers.keys() - done)


def _answers(files: Files) -> Iterator[tuple[str, dict[str, Any]]]:
    for found in files.find(_KEY):
        match files.json(found.string):
            case {"subtaskbenglish": dict(labels)}:
                for id_, label in labels.items():
                    yield id_, {"label": label, "split": _SPLITS[found[1].lower()]}
            case _:
                raise InputError(
                    f'{found.string} is not JSON with the labels under "subtaskbenglish". Download it again.'
                )


def _from_reddit(thing: dict[str, Any], text_key: str) -> Tweet:
    name = reddit.author_of(thing)
    seconds = moment(thing.get("created_utc"))
    return Tweet(
        f"u/{name}" if name else "",  # a name can be all digits, like a Twitter id
        time=datetime.fromtimestamp(seconds, UTC).isoformat() if seconds else None,
        text=reddit.text_of(thing, text_key) or "",
    )


def twitter15_folders(files: Files) -> dict[str, dict[str, list[str]]]:
    """Those with `label.txt`, and beside it the texts or the trees."""
    folders = by_folder(files, r"(label|source_tweets)\.txt|(tree)/\d+\.txt")
    return {folder: parts for folder, parts in folders.items() if "label" in parts and len(parts) > 1}


def read_twitter15(files: Files, out: Rows) -> None:
    trees = by_folder(files, r"tree/(\d+)\.txt")
    labelled = set()
    for folder, parts in twitter15_folders(files).items():
        if not parts["source_tweets"]:
            missing = posixpath.join(folder, "source_tweets.txt")
            raise InputError(f"{files.root}: {missing} is missing. It has the texts; add it.")
        texts = dict(line.partition("\t")[::2] for line in files.lines(parts["source_tweets"]).values())
        source = posixpath.basename(folder) or files.root.name.partition(".")[0]
        for line in progress("Reading trees", files.lines(parts["label"]).values()):
            label, _, id_ = map(str.strip, line.rpartition(":"))
            if not label or not id_:
                out.skipped["incomplete line in label.txt"] += 1
            elif out.has_text(texts.get(id_)) and out.is_new(id_, label):  # the two sets overlap
                labelled.add(id_)
                tree = files.lines(trees[folder][id_]).values()
                _add_tree(tree, out, id_, text=html.unescape(texts[id_]), label=label, source=source)
        out.skipped["source tweet without a label"] += len(texts.keys() - labelled)


def _add_tree(lines: Collection[str], out: Rows, id_: str, **article: Any) -> None:
    """Each line is "parent->child", and each of those ['user', 'tweet', 'minutes since the source tweet']."""
    edges = [edge for edge in map(_NODE.findall, lines) if len(edge) == 2]
    out.skipped["incomplete line in a tree"] += len(lines) - len(edges)
    authors = {child[0] for parent, child in edges if parent[0] == "ROOT"}
    id_ = out.article(id_, author=min(authors, default=None), **article)
    # No date is given, and a retweet bears its original's id, so the delays live on as the order of the rows.
    for user_id, _, _ in sorted((child for parent, child in edges if parent[0] != "ROOT"), key=lambda n: float(n[2])):
        if user_id in authors:
            out.skipped[_AUTHOR] += 1
        else:
            out.add("shares", article_id=id_, user_id=user_id)
