"""Erase users from corpora, graph encoders, UNES classifiers and the cache."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from audience_reg.data.audiences import members
from audience_reg.data.erasing.folder import SHARED_NAMES, Findings, all_files, prepare_corpus
from audience_reg.data.erasing.swap import Swap, Swaps
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.table_files import bare_lines, from_file
from audience_reg.data.loading import new_draft
from audience_reg.errors import InputError
from audience_reg.graph import UNESClassifier, UserGraphEncoder
from audience_reg.storage.memo import forget
from audience_reg.study.terminal import printable

PathName: TypeAlias = str | os.PathLike[str]

ID_COLUMNS = ["user_id", "id"]
SAVED = (UNESClassifier, UserGraphEncoder)
OUT_OF_REACH = (
    "Copies elsewhere: backups, uploads, downloads from the Hub, and the files that a corpus was made from.",
    "Training checkpoints, and reports made with --show_user_text. Delete those.",
    "In a corpus: articles of theirs whose author is not named, and what others quote or say of them.",
    "What they added to other users' vectors, and to classifiers' weights and words. Train again to remove that.",
)


@dataclass(frozen=True)
class Erasure:
    """What `erase` did, or would do. It prints as a report.

    Attributes:
        removed: For each path, what went and how much of it.
        not_found: The ids that are nobody's in any of the paths.
        left: Files that were not written, or were cleaned, and may still name the users or hold their articles.
        cache_bytes: What the cache held.
        dry_run: Whether nothing was changed.
        out_of_reach: What else may still tell of the users.
        shared_names: Their handles that someone else has too, in lower case. Nothing was erased for bearing one.
    """

    removed: dict[Path, dict[str, int]]
    not_found: list[str]
    left: list[Path]
    cache_bytes: int
    dry_run: bool = False
    out_of_reach: tuple[str, ...] = OUT_OF_REACH
    shared_names: Sequence[str] = ()

    def __str__(self) -> str:
        verb = "would remove" if self.dry_run else "removed"
        lines = []
        for path, counts in self.removed.items():
            found = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if count)
            lines.append(f"{path}: {verb} {found}." if found else f"{path}: holds none of these users.")
        if not self.removed:
            lines.append("No corpus, encoder or classifier was named, so none was searched.")
        if self.not_found:
            lines.append(f"Not found: {', '.join(self.not_found)}. Give each id as the data spells it.")
        if self.shared_names:
            lines.append(f"{SHARED_NAMES}: {', '.join(self.shared_names)}. Check those articles and mentions yourself.")
        if self.left:
            lines.append("These may still name the users or hold their articles, and are left for you to check:")
            lines += [f"- {file}" for file in self.left]
        if self.dry_run:
            lines.append("The cache would be emptied. This was a dry run, and nothing was changed.")
        else:
            lines.append(f"The cache: emptied ({self.cache_bytes / 1e6:,.1f} MB).")
        lines += ["Out of reach:", *(f"- {line}" for line in self.out_of_reach)]
        return "\n".join(map(printable, lines))


def erase(
    user_ids: str | int | Iterable[str | int],
    paths: PathName | Iterable[PathName] = (),
    *,
    columns: Mapping[str, str] | None = None,
    skip: Iterable[PathName] = (),
    dry_run: bool = False,
) -> Erasure:
    """Remove users from corpora, graph encoders and UNES classifiers, and empty the cache.

    Nothing is replaced until every new file is written and checked. If it is killed, call it again.

    Args:
        user_ids: The users' ids, as the data spells them.
        paths: Corpus folders, single tables or dumps, and saved models. Models inside a folder go with it.
        columns: Your names for a corpus's columns, as in `Corpus.load`.
        skip: Files and folders that are not looked at, such as the list of these users.
        dry_run: Only report what would go.

    Returns:
        What went, the ids that were not found, and the files that may still name the users.

    Example:
        >>> print(erase(["ann", "bob"], ["corpus", "vectors"], dry_run=True))
    """
    given = members([user_ids] if isinstance(user_ids, str | int) else user_ids, "user_ids")
    ids = [user.strip() for user in given]
    if not ids:
        raise InputError("There is no user to erase. Give their ids, or a file that lists them.")
    findings = {}
    with Swaps(dry_run) as swaps:
        places = _places([paths] if isinstance(paths, str | os.PathLike) else paths)
        skip = list(skip)
        for path in places:
            kind = _saved_kind(path)
            inside = [place for place in places if path in place.parents]
            if kind:
                findings[path] = _prepare_model(kind, swaps.open(path), ids)
            else:
                findings[path] = _prepare_corpus(path, swaps.open(path), ids, columns, [*skip, *inside])
        if not dry_run:
            forget()
        freed = swaps.commit()
    found = {user for one in findings.values() for user in one.found}
    return Erasure(
        removed={path: one.removed for path, one in findings.items()},
        not_found=[user for user in ids if user not in found],
        left=list(dict.fromkeys(file for one in findings.values() for file in one.left)),
        cache_bytes=freed,
        dry_run=dry_run,
        shared_names=sorted({name for one in findings.values() for name in one.shared_names}),
    )


def _places(paths: Iterable[PathName]) -> list[Path]:
    """These paths, and every encoder and UNES classifier that is saved inside one."""
    configs = [kind.config_name for kind in SAVED]
    places = []
    for given in paths:
        path = Path(given).expanduser().resolve()
        if not str(given) or not path.exists():
            raise InputError(f"{given} is not a folder or file. Name a corpus, a graph encoder or a UNES classifier.")
        files = [path / name for name in all_files(path)] if path.is_dir() else []
        places += [_whole_model(one) for one in (path, *(file.parent for file in files if file.name in configs))]
    return list(dict.fromkeys(places))


def _whole_model(folder: Path) -> Path:
    """A UNES classifier names the users of its encoder too, so the two go together."""
    return folder.parent if folder.name == "encoder" and _saved_kind(folder.parent) is UNESClassifier else folder


def _saved_kind(folder: Path) -> type[UNESClassifier | UserGraphEncoder] | None:
    return next((kind for kind in SAVED if (folder / kind.config_name).is_file()), None)


def _prepare_model(kind: type[UNESClassifier | UserGraphEncoder], swap: Swap, ids: list[str]) -> Findings:
    swap.together = True
    swap.watch(all_files(swap.folder))
    model = kind.from_pretrained(swap.folder)
    found = set(ids).intersection(model.user_ids.to_pylist())
    removed = model.erase_users(ids)
    if any(removed.values()):
        model.save_pretrained(swap.new)
        for name in all_files(swap.new):
            if not name.endswith("README.md"):  # it names nobody, and its owner may have edited it
                swap.add(name)
    return Findings(removed, found, [], set())


def _prepare_corpus(
    path: Path, swap: Swap, ids: list[str], columns: Mapping[str, str] | None, skip: Iterable[PathName]
) -> Findings:
    if (path / "tfidf.json").is_file() or ((path / "config.json").is_file() and any(path.glob("*.safetensors"))):
        raise InputError(
            f"{path} is a text classifier, which erase cannot change. It has no list of users, but its vocabulary may "
            "hold names from the articles and, if release 0.4.1 or an earlier one made it, handles and phone numbers. "
            "Erase the users from the corpus, and train it again."
        )
    findings = prepare_corpus(path, swap, set(ids), columns, skip)
    removed = {f"rows of {name}": rows for name, rows in findings.removed.items() if rows}
    removed["mentions in other files"] = len(findings.removed) - len(removed)
    return findings._replace(removed=removed)


def read_user_ids(file: PathName) -> list[str]:
    """The ids in a file: a table's `user_id` or `id` column, or else one a line."""
    path = Path(file).expanduser()
    name = str(file)
    if not path.is_file():
        raise InputError(f"{file} is not a file. Name one with a user's id on each line.")
    with new_draft() as draft:
        lines = bare_lines(path, ID_COLUMNS, draft.scratch, header_within=30)
        if lines is not None:
            return _one_a_line(lines, name)
        raw = from_file(draft.db, path, name, ID_COLUMNS, draft.scratch)
        position = raw.position(*ID_COLUMNS)
        if position is None:
            raise InputError(f'{file} has no column "user_id". Give the users\' ids that heading.')
        ids = draft.db.sql(f"SELECT {expression(raw, position, 'user_id', is_user=True)} FROM {raw.table}").fetchall()
    return [user for (user,) in ids if user is not None]


def _one_a_line(lines: list[str], name: str) -> list[str]:
    ids = [line.strip().rstrip(",;").strip('" ') for line in lines]
    for number, user in enumerate(ids, 1):
        if re.search(r"[,;\t]", user):
            raise InputError(
                f'{name}, line {number} has several cells. Put one id on a line, or head a column "user_id".'
            )
    return members([re.sub(r"^(\d{1,15})\.0$", r"\1", user) for user in ids], name)  # pandas writes 7 as 7.0
