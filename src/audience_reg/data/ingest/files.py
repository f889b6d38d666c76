"""The files of a data set, seen alike in a folder and in an archive."""

import copy
import json
import lzma
import os
import posixpath
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import accumulate, filterfalse
from pathlib import Path
from typing import IO, Any, TypeAlias

import duckdb
import pyarrow as pa

from audience_reg.errors import InputError
from audience_reg.parallel import progress
from audience_reg.storage import ZstdError, open_bytes
from audience_reg.storage.formats import HIDDEN, only_file

MAX_UNPACKED = 2**36
MAX_RATIO = 200
ALWAYS_ALLOWED = 2**29
TOO_DEEP = "nested too deeply"
_NO_DATA = {
    rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml.*?>\s*|<!--.*?-->\s*)?<(!doctype html|html|head|body|script)\b": (
        ": this is a web page, not data. Download the file itself; you may have to sign in."
    ),
    rb"version https://git-lfs": " is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.",
    rb"\xd0\xcf\x11\xe0": " is an old or password-protected workbook. Save it as .xlsx or as CSV UTF-8.",
}
DAMAGED = (EOFError, OSError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, ZstdError)

# An archive member's name and size, and its content, its link's target, or None for a folder.
_Member: TypeAlias = tuple[str, int, IO[bytes] | str | None]


def check_unpacked(path: Path, size: int) -> None:
    limit = min(MAX_UNPACKED, max(ALWAYS_ALLOWED, MAX_RATIO * path.stat().st_size))
    if size > limit:
        raise InputError(
            f"{path} unpacks to more than {limit / 2**30:.1f} GiB, the limit for a file of its size. "
            "If you trust it, unpack it yourself and pass the folder."
        )


def is_workbook(path: Path) -> bool:
    with suppress(*DAMAGED), zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()
    return False


@contextmanager
def reading(name: object, *also: type[Exception]) -> Iterator[None]:
    """Say which file is damaged, whichever library finds it so."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except RecursionError as error:
        raise InputError(f"{name} has a value that is {TOO_DEEP}. Save it without that field.") from error
    except (*DAMAGED, pa.ArrowException, duckdb.InvalidInputException, *also) as error:
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise InputError(
            f"{name} could not be read; it may be cut off or damaged ({cause}). Download, copy or save it again."
        ) from error


def kind_of(path: Path, name: str) -> str:
    """One of "parquet", "workbook", "zip", "tar" and "text". Refuses what a site sends in place of a file."""
    with reading(name), open_bytes(path) as file:
        start = file.read(1024)
    for sign, problem in _NO_DATA.items():
        if re.match(sign, start):
            raise InputError(name + problem)
    if start.startswith(b"PAR1") or name.lower().endswith((".parquet", ".pq")):
        return "parquet"
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "workbook" if is_workbook(path) else "zip"
    return "tar" if start[257:262] == b"ustar" else "text"


def holds_several(path: Path) -> bool:
    """Whether this is an archive, other than a zip of one table in a format that no platform's dump has."""
    kind = kind_of(path, path.name)
    if kind != "zip":
        return kind == "tar"
    with reading(path), zipfile.ZipFile(path) as archive:
        member = only_file(archive)
    return not (member and member.filename.lower().endswith((".csv", ".tsv", ".parquet", ".xlsx")))


class Files:
    """A folder. `names` are relative to it, and use forward slashes; hidden files are left out."""

    def __init__(self, root: Path, names: Iterable[str] | None = None, elsewhere: Mapping[str, Path] = {}) -> None:
        self.root = root
        self.elsewhere = elsewhere  # the files that do not lie where their names say
        self.listed_folders: list[str] = []  # an empty one shows only here
        self.names = sorted(self._walk()) if names is None else list(names)

    def _walk(self) -> Iterator[str]:
        seen = set()
        for folder, folders, names in os.walk(self.root, followlinks=True):
            stat = Path(folder).stat()
            identity = stat.st_dev, stat.st_ino or folder
            if identity in seen:  # a link back to a folder already listed
                folders.clear()
                continue
            seen.add(identity)
            folders[:] = sorted(filterfalse(HIDDEN.search, folders))
            prefix = folder[len(str(self.root)) + 1 :].replace(os.sep, "/")
            self.listed_folders.append(prefix)
            for name in filterfalse(HIDDEN.search, names):
                yield posixpath.join(prefix, name)

    def only(self, names: Iterable[str]) -> "Files":
        some = copy.copy(self)
        some.names = list(names)
        return some

    def without(self, names: Iterable[str]) -> "Files":
        return self.only(filterfalse(set(names).__contains__, self.names))

    def folders(self) -> list[str]:
        """Every folder, empty ones too."""
        holders = {*map(posixpath.dirname, self.names), *filterfalse(HIDDEN.search, self.listed_folders)}
        return sorted({folder for holder in holders for folder in accumulate(holder.split("/"), posixpath.join)})

    def read(self, name: str) -> bytes:
        return self.path(name).read_bytes()

    def path(self, name: str) -> Path:
        """A real file with this content."""
        return self.elsewhere.get(name) or self.root / name

    def find(self, pattern: str) -> list[re.Match[str]]:
        """The names that end in `pattern`, in any case and under any parent folders."""
        search = re.compile(f"(?:^|/)(?:{pattern})$", re.IGNORECASE).search
        return [match for name in self.names if (match := search(name))]

    def named(self, pattern: str) -> list[str]:
        return [match.string for match in self.find(pattern)]

    def json(self, name: str) -> Any:
        """The file's value, or None if it is not JSON: crawlers leave empty and half-written files."""
        try:
            return json.loads(self.read(name))
        except (ValueError, RecursionError):
            return None

    def lines(self, names: Iterable[str]) -> dict[int, str]:
        """The lines of some files that are not blank, by their number."""
        lines = (line.decode("utf-8-sig", "replace") for name in names for line in self.read(name).splitlines())
        return {number: line for number, line in enumerate(lines, 1) if line.strip()}


def one_file(path: Path, name: str | None = None) -> Files:
    """A single file, under its own name or that by which its owner knows it."""
    name = path.name if name is None else name
    return Files(path, [name], {name: path})


class Archive(Files):
    """A tar or zip file. Members are laid end to end in one scratch file, so their names never reach the disk."""

    def __init__(self, path: Path, scratch: Path) -> None:
        super().__init__(path, [])
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        self._spans: dict[str, tuple[int, int]] = {}
        size = 0
        links = {}
        members = _unzip(path) if kind_of(path, "") == "zip" else _untar(path)
        # zipfile raises a RuntimeError for passwords and unknown methods.
        with reading(path, RuntimeError), (self._scratch / "members").open("wb") as spool:
            for spelled, declared, content in progress("Unpacking", members, unit=" files"):
                name = self._inside(spelled)
                size += declared + 512
                check_unpacked(path, size)
                if content is None:
                    self.listed_folders.append(name)
                elif isinstance(content, str):
                    links[name] = self._inside(content)
                else:
                    start = spool.tell()
                    shutil.copyfileobj(content, spool)
                    self._spans[name] = start, spool.tell() - start
        self._spans |= {name: self._spans[target] for name, target in links.items() if target in self._spans}
        self._spool = pa.OSFile(spool.name)
        self.names = sorted(filterfalse(HIDDEN.search, self._spans))

    def _inside(self, name: str) -> str:
        clean = posixpath.normpath(name.replace("\\", "/"))
        if re.match(r"/|[A-Za-z]:/|\.\.(/|$)", clean):
            raise InputError(f'{self.root} holds the path "{name}", which leaves its folder. Get a clean copy.')
        return clean

    def read(self, name: str) -> bytes:
        start, size = self._spans[name]
        return self._spool.read_at(size, start)

    def path(self, name: str) -> Path:
        start, size = self._spans[name]
        path = self._scratch / str(start)
        with path.open("wb") as file:
            shutil.copyfileobj(self._spool.get_stream(start, size), file)
        return path


def _unzip(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))  # before any is written
        for member in archive.infolist():
            yield member.filename, member.file_size, None if member.is_dir() else archive.open(member)


def _untar(path: Path) -> Iterator[_Member]:
    with open_bytes(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            target = posixpath.join(member.name, "..", member.linkname) if member.issym() else member.linkname
            yield member.name, member.size, target or archive.extractfile(member)
        # tarfile takes a missing header for the end, so look for the closing blocks, then reach the checksum.
        if file.read(512) != bytes(512):
            raise EOFError("it has no end mark")
        while file.read(2**20):
            check_unpacked(path, file.tell())
