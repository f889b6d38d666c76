"""Find the files that still seem to name the users. They are only read, so a guess does no harm here."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from audience_reg.data.erasing.names import words
from audience_reg.data.erasing.swap import WORK
from audience_reg.data.ingest.files import DAMAGED, check_unpacked
from audience_reg.errors import InputError
from audience_reg.storage import open_bytes

_OPAQUE = re.compile(r"(?i)\.(7z|rar|lz4|br|orc|avro|feather|rds|xlsb)$")
_NO_TEXT = re.compile(r"(?i)\.(safetensors|pt|bin|onnx|np[yz]|png|jpe?g|gif|webp|mp[34])$")


def all_files(root: Path) -> list[str]:
    """Hidden ones too. A hidden folder that we cannot search, or ".git", stands for its files."""
    names = []

    def cannot_list(error: OSError) -> None:
        name = Path(error.filename).relative_to(root).as_posix()
        if not re.search(r"(^|/)(\.[^/]|lost\+found)", name):
            raise InputError(f"{error.filename} cannot be read, and may hold the users. Allow that, or move it away.")
        names.append(name)

    for top, folders, files in os.walk(root, onerror=cannot_list):
        whole = [name for name in folders if name == ".git"]
        folders[:] = [name for name in folders if name not in (WORK, ".git")]
        names += [(Path(top) / name).relative_to(root).as_posix() for name in (*files, *whole)]
    return sorted(names)


class Search:
    """Looks for any of some names as a whole word, in any case."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name.lower(): set(words(name)) for name in names}

    def in_text(self, text: str) -> bool:
        text = text.lower()
        present = set(words(text))
        likely = (re.escape(name) for name, parts in self._names.items() if parts <= present)
        return any(re.search(rf"{name}(?<![a-z0-9_]{name})(?![a-z0-9_])", text) for name in likely)

    def may_be_in(self, path: Path) -> bool:
        """True also for a file that cannot be searched."""
        if not self._names or _NO_TEXT.search(path.name):
            return False
        if _OPAQUE.search(path.name) or not path.is_file():
            return True
        try:
            return any(map(self.in_text, _texts(path)))
        except (*DAMAGED, pa.ArrowException, InputError, RuntimeError):  # the last: a zip file with a password
            return True


def _texts(path: Path) -> Iterator[str]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                with archive.open(name) as file:
                    yield from _pieces(file, path)
        return
    with open_bytes(path) as file:
        if file.read(4) == b"PAR1":
            for batch in pq.ParquetFile(file).iter_batches():
                columns = (column for column in batch.columns if not pa.types.is_temporal(column.type))
                yield from ("\n".join(map(str, column.drop_null().to_pylist())) for column in columns)
        else:
            file.seek(0)
            yield from _pieces(file, path)


def _pieces(file: IO[bytes], path: Path) -> Iterator[str]:
    while piece := file.read(2**22) + file.readline(2**16):
        check_unpacked(path, file.tell())
        yield piece.replace(b"\0", b"").decode(errors="replace").replace("\\n", " ")  # UTF-16 and JSON, near enough
