"""Which reader takes which files. A public set is known by its files' names, and a platform's dump by their content."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice, product
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeAlias

from audience_reg.data.ingest.draft import CorpusBuilder, Options
from audience_reg.data.ingest.files import Files
from audience_reg.data.ingest.json_text import CUT_OFF, json_objects, starts_like_json
from audience_reg.data.readers import news_sets, rumour_sets
from audience_reg.data.readers.activity import ERROR_REPLY, Activity, put_tables
from audience_reg.data.readers.bluesky import Bluesky
from audience_reg.data.readers.mastodon import Mastodon
from audience_reg.data.readers.public_sets import Rows
from audience_reg.data.readers.reddit import Reddit
from audience_reg.data.readers.x import X
from audience_reg.errors import InputError
from audience_reg.parallel import progress

logger = logging.getLogger(__name__)

Platform: TypeAlias = type[Bluesky | Mastodon | Reddit | X]
PLATFORMS: list[Platform] = [Bluesky, Mastodon, Reddit, X]
# How each set is recognised, and how it is read.
PUBLIC_SETS: dict[str, tuple[Callable[[Files], object], Callable[[Files, Rows], None]]] = {
    "pheme": (methodcaller("find", rumour_sets.PHEME), rumour_sets.read_pheme),
    "rumoureval": (rumour_sets.is_rumoureval, rumour_sets.read_rumoureval),
    "twitter15": (rumour_sets.twitter15_folders, rumour_sets.read_twitter15),
    "fang": (methodcaller("find", news_sets.FANG), news_sets.read_fang),
    "fakenewsnet": (news_sets.crawled_articles, news_sets.read_fakenewsnet),
    "fakenewsnet_2017": (methodcaller("find", news_sets.CONTENT_2017), news_sets.read_fakenewsnet_2017),
    "recovery": (methodcaller("find", news_sets.RECOVERY), news_sets.read_recovery),
    "fakenewsnet_index": (methodcaller("find", news_sets.INDEX), news_sets.read_fakenewsnet_index),
}
NOT_A_DUMP = "file that is no dump, such as a note or a script"

_ERROR = {"error", "errors", "error_description", "message", "title", "detail", "status", "type", "$type", "cursor"}
_NOTES = re.compile(
    r"(^|/)((readme|licen[cs]e|notes?|requirements|\w+sums?)(\.txt)?|thumbs\.db|desktop\.ini)$"
    r"|\.(md|rst|pdf|py|ipynb|sh|r|js|ts|toml|ya?ml|sha256|md5|torrent|png|jpe?g|cursor|pid|lock)$",
    re.IGNORECASE,
)
_LOGS = (".log", ".out")  # may be a capture, or only tell of one
_JSON = re.compile(r"\.(json|jsonl|ndjson)(\.(gz|bz2|xz|zstd?))?$|\.zst$", re.IGNORECASE)


def read_public_set(files: Files, draft: CorpusBuilder) -> bool:
    """Read the files if they are a public set, and say whether they were."""
    found = [name for name, (recognises, _) in PUBLIC_SETS.items() if recognises(files)]
    # A crawl often lies beside the index files that it was made from, and says more than they do.
    if "fakenewsnet" in found and "fakenewsnet_index" in found:
        found.remove("fakenewsnet_index")
    if found == ["pheme", "rumoureval"] and not files.find(r"reactions/[^/]+\.json"):
        found.pop(0)  # both keep a thread's first tweet in `source-tweet`
    if len(found) > 1:
        kinds = " and ".join(found)
        raise InputError(f"{files.root} holds several data sets ({kinds}). Pass each on its own; convert joins them.")
    for name in found:
        draft.refuse_links(files.root)
        draft.twitter_ids = name not in ("fang", "fakenewsnet_2017")
        rows = Rows(draft)
        PUBLIC_SETS[name][1](files, rows)
        rows.finish()
    return bool(found)


def _first_objects(path: Path, name: str) -> list[dict[str, Any]]:
    """The first object may be a page of megabytes, so a file that starts like JSON gets a longer look."""
    if _NOTES.search(name):  # it may show a record as an example
        return []
    most = 2**26 if starts_like_json(path, name) else 2**16
    with closing(json_objects(path, name, Counter(), most=most)) as objects:
        return list(islice(objects, 20))


def _is_error(value: dict[str, Any]) -> bool:
    """What a server answers when it has nothing to give: an error, or an empty page."""
    return all(key in _ERROR or content in (None, [], {}) for key, content in value.items())


def _platform(objects: list[dict[str, Any]]) -> Platform | None:
    if any("label" in value or "target" in value for value in objects):
        return None  # someone has made these records a table of articles
    return next(filter(None, map(platform_of, objects)), None)


def platform_of(record: Any) -> Platform | None:
    for platform in PLATFORMS:
        with suppress(TypeError, AttributeError, RecursionError):  # JSON of another kind can have any shape
            if platform.recognises(record):
                return platform
    return None


def is_dump(path: Path, options: Options) -> bool:
    """Whether a file holds a platform's records. To name one of their fields as the text is to read it as a table."""
    if not path.is_file() or {"text", "articles.text"} & {key.strip().lower() for key in options.columns or {}}:
        return False
    return _platform(_first_objects(path, path.name)) is not None


def dumps_in(files: Files, options: Options) -> Iterator[str]:
    return (name for name in files.names if is_dump(files.path(name), options))


def read_dumps(files: Files, draft: CorpusBuilder) -> bool:
    """Read the files if any is a dump, and say whether one was."""
    found: dict[str, Platform] = {}
    empty = []
    foreign = []
    for name in files.names:
        path = files.path(name)
        objects = _first_objects(path, name)
        if platform := _platform(objects):
            found[name] = platform
        elif _JSON.search(name) and all(map(_is_error, objects)) and starts_like_json(path, name):
            empty.append(name)  # a capture that had only begun, or a request that failed
        else:
            foreign.append(name)
    if not found:
        return False
    platform = _one_platform(files, found, foreign, draft)
    reader = platform(draft)
    with progress("Reading", unit="B", unit_scale=True) as bar:
        for name in found:
            reader.file = name
            cut_off = draft.skipped[CUT_OFF]
            reader.each(json_objects(files.path(name), name, draft.skipped, bar.update), reader.read)
            if draft.skipped[CUT_OFF] > cut_off:
                draft.notes.append(
                    f"{name} is cut off, and was read up to the cut. If it is a download, fetch it again."
                )
    for name in empty:
        draft.skipped[ERROR_REPLY] += sum(1 for _ in json_objects(files.path(name), name, draft.skipped))
    reader.finish()
    reader.flush()
    put_tables(draft, platform.name)
    draft.twitter_ids = platform is X
    return True


def _one_platform(files: Files, found: dict[str, Platform], foreign: list[str], draft: CorpusBuilder) -> Platform:
    """Refuse what lies among the dumps and may be data of another kind. Folders without a dump are left alone."""
    first, platform = next(iter(found.items()))
    for name, other in found.items():
        if other is not platform:
            raise InputError(
                f"{files.root} holds dumps of two platforms: {first} ({platform.name}) and {name} ({other.name}). "
                "Give each platform a folder of its own; convert joins them."
            )
    folders = {"", *map(posixpath.dirname, found)}
    for name in foreign:
        if posixpath.dirname(name) in folders and not _NOTES.search(name) and not name.endswith(_LOGS):
            raise InputError(
                f"{name} is no {platform.name} dump, unlike {first} in {files.root}. Move it out of the folder or, "
                "if it holds the labels, name it labels.csv."
            )
    if foreign:
        logger.info("%s: not reading %s", files.root, ", ".join(foreign[:10]))
        draft.skipped[NOT_A_DUMP] += len(foreign)
    return platform
