"""Decide what each file of a folder is, clean those that we can, and refuse the rest by name."""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from audience_reg.data import readers
from audience_reg.data.erasing import formats
from audience_reg.data.erasing.rows import RowEditor
from audience_reg.data.erasing.search import names_them
from audience_reg.data.erasing.traces import Traces, as_id
from audience_reg.data.ingest.columns import expression
from audience_reg.data.ingest.draft import CorpusBuilder
from audience_reg.data.ingest.files import Files, OneFile
from audience_reg.data.ingest.layout import find_tables, is_table_file, stem, table_by_name
from audience_reg.data.ingest.table_files import as_utf8, head_of, is_json, kind_of, reading, unzip_one
from audience_reg.data.ingest.tables import StagedTable, new_table
from audience_reg.data.loading import Options, local_path, new_draft, opening
from audience_reg.data.readers import own
from audience_reg.data.schema import MANIFEST, USER_COLUMNS
from audience_reg.errors import InputError
from audience_reg.storage import clear_cache, open_bytes, whole, writing_to
from audience_reg.storage.writing import DiskError, sweep

_WORK = ".erasing"  # where `study.erase` keeps its files
_DUMP = "dump"
_OPAQUE = re.compile(r"(?i)(^|/)\.git/|\.(7z|rar|lz4|br|orc|avro|feather|rds|xlsb)$")


def erase_users(
    folder: str | os.PathLike[str],
    ids: Iterable[str | int],
    *,
    columns: Mapping[str, str] | None = None,
    skip: Iterable[str | os.PathLike[str]] = (),
    into: Path | None = None,
) -> dict[str, int]:
    """Remove these users from a folder of tables or dumps, and empty the cache. Returns the rows removed, by file.

    Their rows go, and the articles that are known to be theirs, with those articles' shares and labels. Where other
    rows mention them, "[erased]" takes the id's place. A file that names them and cannot be rewritten is refused,
    and then nothing is changed. Paths in `skip` are not looked at.

    With `into`, the files that change are written to that folder instead, and the cache is left alone.
    """
    traces = Traces(filter(None, map(as_id, [ids] if isinstance(ids, str | int) else ids)))
    if not traces.ids:
        raise InputError("There is no user to erase. Give their ids.")
    if not (root := local_path(folder)).is_dir():
        raise InputError(f"{folder} is not a folder. Put a table or dump in a folder of its own; unpack an archive.")
    with opening(), ExitStack() as swap:
        with new_draft(Options(dict(columns or {}))) as draft:
            eraser = _Eraser(root, traces, draft, [Path(path).resolve() for path in skip])
            try:
                changed = eraser.run()
            except DiskError:
                raise
            except InputError as error:
                raise InputError(f"{error} Nothing was erased.") from error
            for name, (new, _) in changed.items():
                target = into / name if into else swap.enter_context(whole(root / name))
                with writing_to(target.parent):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(new, target)
                    shutil.copymode(root / name, target)
        if not into:
            clear_cache()
    return {name: removed for name, (_, removed) in changed.items()}


class _Eraser:
    def __init__(self, root: Path, traces: Traces, draft: CorpusBuilder, skip: list[Path]) -> None:
        self.root = root
        self.traces = traces
        self.draft = draft
        sweep(root)
        seen = Files(root)
        hidden = (Path(top) / name for top, _, names in os.walk(root) for name in names)
        names = {*seen.names, *(path.relative_to(root).as_posix() for path in hidden)}
        self.names = sorted(
            name
            for name in names
            if _WORK not in name.split("/")
            and (root / name).is_file()
            and not any((root / name).resolve().is_relative_to(path) for path in skip)
        )
        homes = own.homes(seen)
        layouts = [find_tables(seen.names, home) for home in dict.fromkeys(["", *homes])]
        self.tables = {name: table for one in layouts for table, parts in one.parts.items() for name in parts}
        self.unreadable = {name for one in layouts for table, name in one.unreadable if table != "labels"}
        self.tables |= {name: _DUMP for name in self.names if readers.is_dump(root / name, draft.columns.given)}
        self.stored = {name for name in self.tables if (root / name).with_name(MANIFEST).exists()}
        if not homes and _DUMP not in self.tables.values():
            raise InputError(
                f"{root} holds neither our tables nor a platform's dump, so we cannot rewrite it. "
                "Convert it, erase the users from the result, and delete the original."
            )

    def run(self) -> dict[str, tuple[Path, int]]:
        """The new file and the number of rows removed, for each file that changes."""
        # What they wrote shows which articles are theirs, and those show which shares and labels go.
        for table in ("users", "posts", "shares", _DUMP, "articles"):
            for name in (name for name in self.names if self.tables.get(name) == table):
                if found := self._clean(self.root / name, name, table):
                    found[0].unlink()
        changed = {}
        for name in self.names:
            if any(self.traces.mentioned(re.sub(marks, " ", name), 6) for marks in ("/", "[.]", "[.-]", "[._-]")):
                raise InputError(f"{name} has a user's id in its name. Rename or remove it.")
            if found := self._any_file(name):
                changed[name] = found
        return changed

    def _any_file(self, name: str) -> tuple[Path, int] | None:
        path = self.root / name
        base = name.rpartition("/")[2]
        if name in self.tables:
            return self._clean(path, name, self.tables[name], check=True)
        # Backups and exports that lie in the folder hold the users just as well.
        table = table_by_name(base)
        spelled = re.sub(r"(?i)(\.(bak|old|orig)|~)$", "", base)
        is_zip = spelled.lower().endswith(".zip")
        if is_table_file(spelled) and (table or not (is_zip or spelled.lower().endswith(".json"))):
            try:
                return self._clean(path, name, table, check=True, strict=False)
            except DiskError:
                raise
            except InputError:
                if table in USER_COLUMNS:
                    raise
        if _OPAQUE.search(name) or name in self.unreadable:
            shown = name.partition(".git/")[0] + ".git" if ".git/" in name else name
            raise InputError(f"{shown} may hold the users, and we cannot look inside it. Move it away or delete it.")
        with reading(name):
            if base != MANIFEST and names_them(path, self.traces):
                raise InputError(f"{name} names a user, and is no table that we can rewrite. Edit, move or delete it.")
        return None

    def _clean(
        self, path: Path, name: str, table: str | None, check: bool = False, strict: bool = True
    ) -> tuple[Path, int] | None:
        if not path.stat().st_size:
            return None
        new = self.draft.scratch / new_table()
        with reading(name):
            if table == _DUMP:
                removed = self._dump(path, new, name)
            elif kind_of(path, name) == "zip":
                member = unzip_one(path, name, copy := self.draft.scratch / new_table())
                if not (found := self._clean(copy, name.removesuffix(".zip"), table, check, strict)):
                    return None
                with zipfile.ZipFile(new, "w", zipfile.ZIP_DEFLATED) as archive:
                    archive.write(found[0], member)
                return new, found[1]
            else:
                removed = self._table(path, new, name, table, strict)
            if check:
                self._check(path if removed is None else new, name, table, strict, removed is not None)
        if removed is None:
            new.unlink(missing_ok=True)
        return None if removed is None else (new, removed)

    def _dump(self, path: Path, new: Path, name: str) -> int | None:
        before = self.traces.records
        with open_bytes(path) as file:
            encoding = json.detect_encoding(file.read(4))
        with formats.as_text(path, new, encoding) as (old, out):
            changed = formats.rewrite_json(old, out, name, self.traces.clean_record, self.traces.keys_in)
        return self.traces.records - before if changed else None

    def _open(self, path: Path, name: str, table: str | None, strict: bool) -> list[tuple[StagedTable, RowEditor]]:
        found = []
        for own_table, raw in own.open_part(OneFile(path, name), name, table or "shares", self.draft):
            kind = own_table if table else None
            positions = {}
            try:
                if kind:
                    positions = self.draft.columns.locate(
                        raw, kind, USER_COLUMNS.get(kind, ["text"] * (kind == "articles"))
                    )
            except InputError:
                # The name of a table's user column must be known. A file that only has a table's name may lack one.
                if strict and not re.fullmatch(rf"(?i){kind}[\W_]+\D+", stem(name.rpartition("/")[2])):
                    raise
                kind = None
            titles = {column: raw.header[position] for column, position in positions.items()}
            found.append((raw, RowEditor(self.traces, kind, titles, name in self.stored)))
        return found

    def _table(self, path: Path, new: Path, name: str, table: str | None, strict: bool) -> int | None:
        parts = self._open(path, name, table, strict)
        kind = kind_of(path, name)
        raw, edit = parts[0]
        if kind == "parquet":
            formats.rewrite_parquet(path, new, edit)
        elif kind == "workbook":
            sheets = {one.sheet: (one.header, one.dialect[0], editor) for one, editor in parts if one.dialect}
            formats.rewrite_workbook(path, new, name, sheets)
        else:
            encoding = as_utf8(path, name, copy := self.draft.scratch / new_table())
            with formats.as_text(path, new, encoding) as (old, out):
                if is_json(head_of(copy, name)):
                    rows = partial(
                        formats.edit_json_rows, wanted=self.draft.columns.wanted(table or "shares"), edit=edit
                    )
                    look = (lambda text: True) if edit.exact() else self.traces.keys_in
                    edit.changed |= formats.rewrite_json(old, out, name, rows, look)
                elif raw.dialect:
                    formats.rewrite_csv(old, out, raw.header, raw.dialect, edit)
                else:
                    formats.rewrite_edges(old, out, edit)
            copy.unlink()
        for one, _ in parts:
            self.draft.db.execute(f"DROP TABLE {one.table}")
        return sum(editor.removed for _, editor in parts) if any(editor.changed for _, editor in parts) else None

    def _check(self, path: Path, name: str, table: str | None, strict: bool, rewritten: bool) -> None:
        """Read the result as a corpus would. Whatever the rewriting missed is refused, and not passed off as clean."""
        refusal = InputError(
            f"{name} holds a user in a place that we cannot rewrite. Save it as plain CSV, or edit it."
        )
        if table == _DUMP or kind_of(path, name) == "workbook":
            if names_them(path, self.traces):
                raise refusal
            return
        parts = []
        with suppress(*[InputError] * rewritten):  # it may have no rows left
            parts = self._open(path, name, table, strict)
        for raw, edit in parts:
            for title in edit.users:
                ids = expression(raw, raw.header.index(title), "user_id", is_user=True)
                query = f"SELECT count(*) FROM {raw.table} WHERE {ids} IN (SELECT unnest(?))"
                if self.draft.db.execute(query, [[*self.traces.ids]]).fetchall()[0][0]:
                    raise refusal
            if any(map(self.traces.mentioned, raw.header)):
                raise refusal
            self.draft.db.execute(f"DROP TABLE {raw.table}")
