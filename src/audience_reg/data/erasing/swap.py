"""Replace files of a folder, one erasure at a time, so that a kill at any moment loses nothing.

New files are written beside the folder's own, and each takes its place by one rename. No old copy is kept or ever put
back. After a kill, a corpus is just erased again from what it then holds. A model's files only make sense together, so
a plan lets the next run finish their swap, unless any of them has changed since.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from audience_reg.data.loading import opening
from audience_reg.errors import InputError
from audience_reg.storage import clear_cache, writing_to
from audience_reg.storage.writing import file_digest, locked, remove, stamp

WORK = ".erasing"  # inside the folder, so that it is on the same disk
_PLAN = "plan.json"


class Swap:
    """The files of `folder` that were read, and their successors, which lie under the same names in `new`."""

    def __init__(self, folder: Path, new: Path) -> None:
        self.folder = folder
        self.new = new
        self.names: list[str] = []  # those that are replaced, in order
        self.together = False  # whether they only make sense together
        self.has_begun = False
        self.stamps: dict[str, list[int]] = {}  # of the files that were read

    def watch(self, names: Iterable[str]) -> None:
        """Call this before the files are read."""
        self.stamps = {name: stamp(self.folder / name) for name in names}

    def watch_only(self, names: Iterable[str]) -> None:
        self.stamps = {name: self.stamps[name] for name in names}

    def add(self, name: str) -> None:
        """Have a file replaced by its successor."""
        present = self.folder / name
        if present.resolve() != present:
            raise InputError(
                f"{present} is a link to {present.resolve()}, where the users would stay. Name the folder that "
                "holds the file itself."
            )
        self.names.append(name)

    def path(self, name: str) -> Path:
        """A file as it will be."""
        return new if (new := self.new / name).is_file() else self.folder / name

    def prepare(self) -> None:
        """Give each successor its file's owner and permissions, and see that nobody else is writing."""
        for name in self.names:
            present = self.folder / name
            new = self.new / name
            with new.open("r+b") as file:
                os.fsync(file.fileno())
            shutil.copystat(present, new)
            new.touch()
            if not os.access(present.parent, os.W_OK):
                raise InputError(f"{present.parent} is read-only. Make it a folder that you may write to.")
            try:
                if psutil.POSIX:
                    os.chown(new, present.stat().st_uid, present.stat().st_gid)
            except PermissionError as error:
                raise InputError(f"{present} would get another owner. Run erase as the one that it has.") from error
        _require_no_writer({str(self.folder / name) for name in self.names})

    def require_unchanged(self, names: Iterable[str]) -> None:
        for name in names:
            if stamp(self.folder / name) != self.stamps[name]:
                raise InputError(f"{self.folder / name} changed meanwhile. Stop what writes to it, and erase again.")

    def commit(self) -> None:
        if self.together:
            plan = {name: [_digest(self.folder / name), _digest(self.new / name)] for name in self.names}
            (self.new.parent / _PLAN).write_text(json.dumps(plan), encoding="utf-8")
        for name in self.names:
            self.require_unchanged([name])
            (self.new / name).replace(self.folder / name)
            self.has_begun = True


class Swaps(ExitStack):
    """One erasure's swaps, whose folders stay locked until it ends. A dry run writes nothing to them."""

    def __init__(self, dry_run: bool) -> None:
        super().__init__()
        self._dry_run = dry_run
        self._swaps: dict[Path, Swap] = {}
        self.enter_context(self._saying_how_things_stand())

    def open(self, path: Path) -> Swap:
        """The swap for a folder, or for the folder of a file."""
        folder = path if path.is_dir() else path.parent
        if folder in self._swaps:
            raise InputError(f"Two of the paths lie in {folder}. Name that folder, or one path at a time.")
        if not self._dry_run:
            new = self.enter_context(_locked(folder))
        elif (folder / WORK / _PLAN).exists():
            raise InputError(f"An erasure of {folder} is unfinished. Run it again, without --dry_run.")
        else:
            new = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._swaps[folder] = Swap(folder, new)
        return self._swaps[folder]

    def commit(self) -> int:
        """Empty the cache, and put every new file in its place. Gives the bytes that the cache held."""
        if self._dry_run:
            return 0
        swaps = self._swaps.values()
        for swap in swaps:
            swap.prepare()
        freed = clear_cache()
        for swap in swaps:
            swap.require_unchanged(swap.stamps)
        for swap in swaps:
            swap.commit()
        return freed

    @contextmanager
    def _saying_how_things_stand(self) -> Iterator[None]:
        try:
            with opening():
                yield
        except InputError as error:
            has_begun = any(swap.has_begun for swap in self._swaps.values())
            state = "Only some files were cleaned, so erase again." if has_begun else "Nothing was erased."
            raise type(error)(f"{error} {state}") from error


@contextmanager
def _locked(folder: Path) -> Iterator[Path]:
    """Yield the place for new files, after dealing with what a killed erasure left."""
    work = folder / WORK
    if work.is_symlink() or work.is_file():
        raise InputError(f"{work} is in the way of the folder that erase works in. Remove it.")
    with writing_to(folder, "erase from a copy"):
        work.mkdir(mode=0o700, exist_ok=True)
        try:
            with locked(work / "lock", f"Another erasure is at work in {folder}. Let it finish, then try again."):
                _tidy(folder)
                try:
                    yield work / "new"
                finally:
                    _tidy(folder)
        finally:
            with suppress(OSError):
                work.rmdir()


def _tidy(folder: Path) -> None:
    """Finish a model's swap that has begun, if its files are as it left them. Then remove the work."""
    work = folder / WORK
    plan = {}
    with suppress(FileNotFoundError, ValueError):  # a plan that was cut off had not begun
        plan = json.loads((work / _PLAN).read_bytes())
    waiting = [name for name in plan if (work / "new" / name).exists()]
    is_as_left = all(_digest(folder / name) == (old if name in waiting else new) for name, (old, new) in plan.items())
    if is_as_left and len(waiting) < len(plan):
        for name in waiting:
            (work / "new" / name).replace(folder / name)
    remove(work / _PLAN)
    for entry in set(work.iterdir()) - {work / "lock"}:
        remove(entry)


def _digest(path: Path) -> str | None:
    return file_digest(path) if path.is_file() else None


def _require_no_writer(paths: set[str]) -> None:
    """A collector that keeps its file open would go on writing to the old one. Windows refuses the rename itself."""
    for process in psutil.process_iter() if psutil.POSIX and paths else ():
        with suppress(psutil.Error):  # it has ended, or is someone else's
            for file in process.open_files():
                if file.path in paths and getattr(file, "mode", "w") != "r":
                    raise InputError(
                        f"Process {process.pid} has {file.path} open, and rows that it adds would be lost. "
                        "Stop it, and erase again."
                    )
