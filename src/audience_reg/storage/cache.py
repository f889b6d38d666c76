"""The cache: one folder for each kind of entry, kept within a size limit, and never pulled from under a process."""

import gc
import json
import os
import re
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from filelock import FileLock
from platformdirs import user_cache_path

from audience_reg.errors import InputError
from audience_reg.storage.writing import (
    discard,
    is_locked,
    remove,
    stamp,
    sweep,
    writable_or_temporary,
    write_text,
    writing_to,
)

DEFAULT_LIMIT_GB = 20
SOURCE = "source.json"
_DAY = 86_400
Kind: TypeAlias = Literal["corpora", "downloads", "metrics", "scratch", "users", "user-vectors"]
# AUDIENCE_REG_CACHE may name a folder that holds other things too. Only names such as we give are ever removed.
_ENTRY = re.compile(r"\.?((?:[\w-]*-)?[0-9a-f]{16,}|tmp\w{8})(\..*)?")


def _root() -> Path:
    folder = os.environ.get("AUDIENCE_REG_CACHE") or writable_or_temporary(user_cache_path("audience-reg"))
    return Path(folder).expanduser().resolve()


def writing_to_cache() -> AbstractContextManager[None]:
    return writing_to(_root(), "set AUDIENCE_REG_CACHE to another folder for the cache")


@contextmanager
def _alone(root: Path) -> Iterator[Path]:
    """Meanwhile, no other process takes a lease or removes an entry."""
    with writing_to_cache(), FileLock(root / "cache.lock"):
        yield root


def cache_folder(kind: Kind) -> Path:
    """One part of the cache. It holds users' data, so only its owner may open it. Name its entries by a hash."""
    folder = _root() / kind
    with writing_to_cache():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _name(path: Path) -> str:
    """What an entry shares with its lock, its journal and its half-written copy."""
    return f"{path.parent.name}.{path.name.lstrip('.').partition('.')[0]}"


def _release(lock: FileLock, process: int) -> None:
    if os.getpid() == process:  # a forked worker must not end its parent's lease
        lock.release(force=True)
        discard(Path(lock.lock_file))


class Lease:
    """Keeps an entry in the cache until `end`, or until this object or its process is gone."""

    def __init__(self, entry: Path) -> None:
        self.entry = entry
        name = f"{_name(entry)}.{uuid.uuid4().hex}.lock"
        with _alone(entry.parent.parent) as root:
            lock = FileLock(root / "leases" / name, thread_local=False)
            lock.acquire()
        self.end = weakref.finalize(self, _release, lock, os.getpid())
        _OURS[name] = self
        with suppress(OSError):
            os.utime(entry)  # the entries used longest ago go first

    def __enter__(self) -> Path:
        return self.entry

    def __exit__(self, *_: object) -> None:
        self.end()


_OURS: "weakref.WeakValueDictionary[str, Lease]" = weakref.WeakValueDictionary()


def hold(entry: Path, *owners: object) -> None:
    """Keep a file or folder of the cache for as long as any of `owners` lives."""
    lease = Lease(entry)
    for owner in owners:
        weakref.finalize(owner, id, lease)


def cache_entry(kind: Kind, name: str, owner: object) -> Path:
    """The path for a file that is kept while `owner` lives. Other entries make room, so the cache keeps its limit."""
    path = cache_folder(kind) / name
    hold(path, owner)
    prune_cache()
    return path


def note_source(entry: Path, origin: Path, files: Iterable[Path], state: str) -> None:
    """Say what a folder was made from. `state` is a hash of all that `origin` holds, so it shows new files too."""
    source = {"origin": str(origin), "state": state, "files": {str(path): stamp(path) for path in files}}
    if _source([entry]) != source:
        with writing_to_cache():
            write_text(entry / SOURCE, json.dumps(source))


def _source(paths: list[Path]) -> dict:
    for path in paths:
        with suppress(OSError, ValueError):
            return json.loads((path / SOURCE).read_bytes())
    return {}


def _entries(root: Path) -> dict[str, list[Path]]:
    entries = defaultdict(list)
    for kind in get_args(Kind):
        for path in (root / kind).glob("*"):
            if _ENTRY.fullmatch(path.name):
                entries[_name(path)].append(path)
    return entries


def _leases(root: Path) -> Iterator[tuple[str, bool]]:
    """The name of each entry in use, and whether it is this process that uses it."""
    for path in (root / "leases").glob("*.lock"):
        if (ours := path.name in _OURS) or is_locked(path):
            yield path.name.rsplit(".", 2)[0], ours
        else:
            path.unlink(missing_ok=True)


def _size(paths: Iterable["Path | os.DirEntry[str]"]) -> int:
    size = 0
    for path in paths:
        with suppress(OSError):  # its process may be removing it just now
            if not path.is_symlink():
                size += _size(list(os.scandir(os.fspath(path)))) if path.is_dir() else path.stat().st_size
    return size


def _limit() -> float:
    given = os.environ.get("AUDIENCE_REG_CACHE_GB") or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise InputError(f'AUDIENCE_REG_CACHE_GB is "{given}". Set it to a number of gigabytes, such as 50.')


def prune_cache(origin: Path | None = None, state: str = "") -> None:
    """Drop entries whose source has changed or gone, then the longest unused ones until the cache fits its limit.

    `origin` has just been found to be in `state`, so whatever was made from it in another state is out of date.
    """
    limit = _limit()
    with _alone(cache_folder("corpora").parent) as root:
        sweep(root / "downloads")
        held = {name for name, _ in _leases(root)}
        total = 0
        spare = []
        for name, paths in _entries(root).items():
            kind = name.partition(".")[0]
            source = _source(paths)
            idle = time.time() - max([*stamp(path), 0][0] for path in paths) / 1e9
            if source:
                stale = source["origin"] == str(origin) and source["state"] != state
                stale = stale or any(stamp(path) != then for path, then in source["files"].items())
            elif kind == "scratch":
                stale = True
            else:  # made from something in a process's memory, which nobody can check
                stale = kind != "downloads" and idle > (_DAY if kind == "corpora" else 30 * _DAY)
            if stale and name not in held:
                discard(*paths)
                continue
            total += (size := _size(paths))
            if name not in held:
                spare.append((idle, size, paths))
        for _, size, paths in sorted(spare, reverse=True):
            if total > limit:
                discard(*paths)
                total -= size


def clear_cache() -> int:
    """Remove everything from the cache, and return the bytes freed. Refuses while another process is using it."""
    root = _root()
    if not root.is_dir():
        return 0
    if os.name == "nt":
        gc.collect()  # closes the files of a corpus that nothing refers to any more
    with _alone(root):
        leases = list(_leases(root))
        for name in sorted(name for name, ours in leases if not ours):
            entry = root / name.replace(".", os.sep)
            raise InputError(
                f"Another running process is using {_source([entry]).get('origin', entry)} from the cache, "
                "so nothing was removed. Let it finish or stop it, then try again."
            )
        entries = _entries(root)
        size = sum(map(_size, entries.values()))
        for name, paths in entries.items():
            origin = _source(paths).get("origin", "a corpus")
            try:
                for path in paths:
                    remove(path)
            except PermissionError:
                if (name, True) not in leases:
                    raise
                raise InputError(
                    f"This program still has {origin} open, and Windows cannot remove a file of the cache that is in "
                    "use. Delete the Corpus and what was made from it, or run `audience-reg erase` after this program."
                ) from None
    return size
