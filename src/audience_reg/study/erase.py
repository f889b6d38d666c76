"""Erase users from corpus folders, graph encoders, UNES classifiers and the cache, whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from audience_reg.data import erase_users
from audience_reg.data.audiences import members
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.table_files import as_utf8, from_file, kind_of, reading
from audience_reg.data.loading import Options, new_draft
from audience_reg.data.schema import plain
from audience_reg.errors import InputError
from audience_reg.graph import UNESClassifier, UserGraphEncoder
from audience_reg.storage import cache_folder, clear_cache, writing_to
from audience_reg.storage.memo import forget

WORK = ".erasing"  # inside each folder, so that it is on the same disk and as private
ID_COLUMNS = ["user_id", "id"]
SEPARATORS = r"[,;\t]"
SAVED = (UNESClassifier, UserGraphEncoder)
OUT_OF_REACH = (
    "Copies elsewhere: backups, uploads, downloads from the Hub, and the files that a corpus was made from.",
    "Training checkpoints, and reports made with --show_user_text. Delete those.",
    "In a corpus: articles of theirs whose author is not named, and mentions of them by a name other than their id.",
    "What their shares added to other users' vectors and to classifiers' weights. Train again to remove that.",
)


@dataclass(frozen=True)
class Erasure:
    """What went from each folder, the bytes that went from the cache, and what may still tell of the users."""

    removed: dict[Path, dict[str, int]]
    cache_bytes: int
    out_of_reach: tuple[str, ...] = OUT_OF_REACH

    def __str__(self) -> str:
        lines = []
        for folder, counts in self.removed.items():
            found = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if count)
            lines.append(f"{folder}: removed {found}." if found else f"{folder}: holds none of these users.")
        lines += [f"The cache: emptied ({self.cache_bytes / 1e6:,.1f} MB).", "Out of reach:"]
        lines += [f"- {line}" for line in self.out_of_reach]
        return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def erase(
    user_ids: Any, paths: Any = (), *, columns: Mapping[str, str] | None = None, skip: Iterable[Any] = ()
) -> Erasure:
    """Remove these users from each corpus folder, graph encoder and UNES classifier in `paths`, and empty the cache.

    Nothing is replaced until every new file is written. After a kill, call it again: it first undoes what is left.
    `columns` names a corpus's columns, as in `Corpus.load`. Files of a corpus that are in `skip`, such as
    the list of these users, are left alone.
    """
    given = members([user_ids] if isinstance(user_ids, str | int) else user_ids, "user_ids")
    if not (ids := [user.strip() for user in given]):
        raise InputError("There is no user to erase. Give their ids, or a file that lists them.")
    folders = _folders([paths] if isinstance(paths, str | os.PathLike) else paths)
    skip = [*skip, *filter(_saved_kind, folders)]
    with FileLock(cache_folder("scratch").parent / "erase.lock"), ExitStack() as on_exit:
        removed = {}
        for folder in folders:
            with writing_to(folder):
                _undo(folder)
                on_exit.callback(_undo, folder)
                removed[folder] = _prepare(folder, ids, columns, skip)
        freed = clear_cache()
        for folder in folders:
            with writing_to(folder):
                _move_all(folder / WORK / "new", folder)
        for folder in folders:
            (folder / WORK / "old").rename(folder / WORK / "gone")  # now there is nothing to undo
    forget()
    return Erasure(removed, freed)


def _folders(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """These folders, and every encoder and UNES classifier that is saved inside one."""
    folders = []
    for path in paths:
        folder = Path(path).expanduser()
        if not str(path) or not folder.is_dir():
            raise InputError(f"{path} is not a folder. Name a corpus folder, a graph encoder or a UNES classifier.")
        configs = sorted(config for kind in SAVED for config in folder.rglob(kind.config_name))
        inside = [config.parent for config in configs if WORK not in config.relative_to(folder).parts]
        folders += [_whole_model(one.resolve()) for one in (folder, *inside)]
    return list(dict.fromkeys(folders))


def _whole_model(folder: Path) -> Path:
    """A UNES classifier names the users of its encoder too, so the two go together."""
    return folder.parent if folder.name == "encoder" and _saved_kind(folder.parent) is UNESClassifier else folder


def _saved_kind(folder: Path) -> type[UNESClassifier | UserGraphEncoder] | None:
    return next((kind for kind in SAVED if (folder / kind.config_name).is_file()), None)


def _prepare(folder: Path, ids: list[str], columns: Mapping[str, str] | None, skip: list[Any]) -> dict[str, int]:
    """Write the files that change to WORK/new, and keep the present ones in WORK/old."""
    new = folder / WORK / "new"
    kept = folder / WORK / "kept"
    (folder / WORK).mkdir(mode=0o700)
    new.mkdir()
    kept.mkdir()
    if kind := _saved_kind(folder):
        model = kind.from_pretrained(folder)
        if any((removed := model.erase_users(ids)).values()):
            model.save_pretrained(new)
        for card in list(new.rglob("README.md")):  # it names nobody, and its owner may have edited it
            card.unlink()
    else:
        try:
            removed = erase_users(folder, ids, into=new, columns=columns, skip=skip)
        except InputError as error:
            if any(folder.glob("*.safetensors")):
                raise InputError(f"{folder} is a text classifier, which holds no users. Leave it out.") from error
            raise
        removed = {f"rows of {name}": rows for name, rows in removed.items() if rows}
        removed["mentions in other files"] = len(_files(new)) - len(removed)
    for name in _files(new):
        if (present := folder / name).resolve() != present:
            raise InputError(
                f"{present} is a link to {present.resolve()}, where the users would stay. Nothing was erased. "
                "Name the folder that holds the file itself."
            )
        shutil.copymode(present, new / name)
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            (kept / name).hardlink_to(present)
        except OSError:  # some file systems have no links
            shutil.copy2(present, kept / name)
    kept.rename(folder / WORK / "old")
    return removed


def _files(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _move_all(source: Path, folder: Path) -> None:
    for name in _files(source):
        (source / name).replace(folder / name)


def _undo(folder: Path) -> None:
    """Put back the files of an unfinished erasure, and remove its work."""
    if (folder / WORK).is_symlink() or (folder / WORK).is_file():
        raise InputError(f"{folder / WORK} is in the way of the folder that erase works in. Remove it.")
    if (folder / WORK).exists():
        _move_all(folder / WORK / "old", folder)
        shutil.rmtree(folder / WORK)


def read_user_ids(file: str | os.PathLike[str]) -> list[str]:
    """The ids in a file: a table's `user_id` or `id` column, or else one a line."""
    path = Path(file).expanduser()
    name = str(file)
    if not path.is_file():
        raise InputError(f"{file} is not a file. Name one with a user's id on each line.")
    with new_draft(Options()) as draft, reading(name):
        if kind_of(path, name) == "text":
            as_utf8(path, name, copy := draft.scratch / "lines")
            lines = [line.strip() for line in copy.read_text(encoding="utf-8").split("\n")]
            headings = {plain(cell) for line in lines[:30] for cell in re.split(SEPARATORS + "|:", line)}
            if headings.isdisjoint(map(plain, ID_COLUMNS)):
                return _one_a_line(lines, name)
        raw = from_file(draft.db, path, name, ID_COLUMNS, draft.scratch)
        header = [plain(title) for title in raw.header]
        if not (found := [header.index(plain(title)) for title in ID_COLUMNS if plain(title) in header]):
            raise InputError(f'{file} has no column "user_id". Give the users\' ids that heading.')
        ids = draft.db.sql(f"SELECT {expression(raw, found[0], 'user_id', is_user=True)} FROM {raw.table}").fetchall()
    return [user for (user,) in ids if user is not None]


def _one_a_line(lines: list[str], name: str) -> list[str]:
    ids = [line.rstrip(",;").strip('" ') for line in lines]
    for number, user in enumerate(ids, 1):
        if re.search(SEPARATORS, user):
            raise InputError(
                f'{name}, line {number} has several cells. Put one id on a line, or head a column "user_id".'
            )
    return members([re.sub(r"^(\d{1,15})\.0$", r"\1", user) for user in ids], name)  # pandas writes 7 as 7.0
