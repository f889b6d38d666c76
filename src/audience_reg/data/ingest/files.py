"""The files of a data set, seen alike in a folder and in an archive."""

import copy
import json
import lzma
import os
import posixpath
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from audience_reg.errors import InputError
from audience_reg.parallel import progress
from audience_reg.storage import ZstdError, open_bytes

MAX_UNPACKED = 2**36
MAX_RATIO = 200
ALWAYS_ALLOWED = 2**29
DAMAGED = (EOFError, OSError, tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, ZstdError)


def check_unpacked(path: Path, size: int) -> None:
    limit = min(MAX_UNPACKED, max(ALWAYS_ALLOWED, MAX_RATIO * path.stat().st_size))
    if size > limit:
        raise InputError(
            f"{path} unpacks to more than {limit / 2**30:.1f} GiB, the limit for a file of its size. "
            "If you trust it, unpack it yourself and pass the folder."
        )


def is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except DAMAGED:
        return False


def refuse_page(start: bytes, name: str) -> None:
    """Refuse what a site sends in place of a file."""
    if re.match(
        rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml.*?>\s*|<!--.*?-->\s*)?<(!doctype html|html|head|body|script)\b", start
    ):
        raise InputError(f"{name}: this is a web page, not data. Download the file itself; you may have to sign in.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")


def is_archive(path: Path) -> bool:
    try:
        with open_bytes(path) as file:
            start = file.read(262)
    except DAMAGED as error:
        raise _damaged(path, error) from error
    return (start.startswith((b"PK\x03\x04", b"PK\x05\x06")) and not is_workbook(path)) or start[257:] == b"ustar"


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} could not be read; it may be cut off or damaged ({error}). Download or copy it again.")


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class Files:
    """A folder. `names` are sorted, relative to it, and use forward slashes; hidden files are left out."""

    def __init__(self, root: Path, names: list[str] | None = None) -> None:
        self.root = root
        self.empty_folders: list[str] = []
        self.names = sorted(self._walk() if names is None else names)

    def _walk(self) -> Iterator[str]:
        seen = set()
        for folder, folders, names in os.walk(self.root, followlinks=True):
            stat = Path(folder).stat()
            if stat.st_ino and (stat.st_dev, stat.st_ino) in seen:  # a link back to a folder already listed
                folders.clear()
                continue
            seen.add((stat.st_dev, stat.st_ino))
            folders[:] = sorted(name for name in folders if not _hidden(name))
            prefix = folder[len(str(self.root)) + 1 :].replace(os.sep, "/")
            names = [name for name in names if not _hidden(name)]
            if prefix and not names and not folders:
                self.empty_folders.append(prefix)
            yield from (f"{prefix}/{name}" if prefix else name for name in names)

    def without(self, names: Iterable[str]) -> "Files":
        rest = copy.copy(self)
        left_out = set(names)
        rest.names = [name for name in self.names if name not in left_out]
        return rest

    def folders(self) -> list[str]:
        """Every folder, empty ones too."""
        found = {name.rpartition("/")[0] for name in self.names} | set(self.empty_folders)
        return sorted(
            {"/".join(parts[:n]) for parts in (f.split("/") for f in found) for n in range(1, len(parts) + 1)}
        )

    def read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def path(self, name: str) -> Path:
        """A real file with this content."""
        return self.root / name

    def find(self, pattern: str) -> list[re.Match[str]]:
        """The names that end in `pattern`, in any case and under any parent folders."""
        search = re.compile(f"(?:^|/)(?:{pattern})$", re.IGNORECASE).search
        return [match for name in self.names if (match := search(name))]

    def json(self, name: str) -> Any:
        """The file's value, or None if it is not JSON: crawlers leave empty and half-written files."""
        try:
            return json.loads(self.read(name))
        except (ValueError, RecursionError):
            return None

    def lines(self, name: str) -> list[str]:
        return [line.decode("utf-8-sig", "replace") for line in self.read(name).splitlines()]


class OneFile(Files):
    """A single file, under the name by which its owner knows it."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, [name])

    def read(self, name: str) -> bytes:
        return self.root.read_bytes()

    def path(self, name: str) -> Path:
        return self.root


class Archive(Files):
    """A tar or zip file. Members are laid end to end in one scratch file, so their names never reach the disk."""

    def __init__(self, path: Path, spool: IO[bytes], scratch: Path) -> None:
        self.root = path
        self._spool = spool
        self._scratch = scratch
        self._spans: dict[str, tuple[int, int]] = {}
        self._size = 0
        self.empty_folders = []  # or not empty: all that the archive lists
        try:
            with open_bytes(path) as file:
                self._unzip() if file.read(2) == b"PK" else self._untar()
        except (*DAMAGED, RuntimeError) as error:  # zipfile raises RuntimeError for passwords and unknown methods
            raise _damaged(path, error) from error
        self.names = sorted(name for name in self._spans if not any(map(_hidden, name.split("/"))))
        self.empty_folders = [name for name in self.empty_folders if not any(map(_hidden, name.split("/")))]

    def _inside(self, name: str) -> str:
        clean = posixpath.normpath(name.replace("\\", "/"))
        if re.match(r"/|[A-Za-z]:/|\.\.(/|$)", clean):
            raise InputError(f'{self.root} holds the path "{name}", which leaves its folder. Get a clean copy.')
        return clean

    def _count(self, size: int) -> None:
        self._size += size + 512
        check_unpacked(self.root, self._size)

    def _keep(self, name: str, content: Any) -> None:
        start = self._spool.tell()
        shutil.copyfileobj(content, self._spool)
        self._spans[name] = start, self._spool.tell() - start

    def _unzip(self) -> None:
        with zipfile.ZipFile(self.root) as archive:
            self._count(sum(member.file_size + 512 for member in archive.infolist()))
            for member in archive.infolist():
                name = self._inside(member.filename)
                if member.is_dir():
                    self.empty_folders.append(name)
                else:
                    with archive.open(member) as content:
                        self._keep(name, content)

    def _untar(self) -> None:
        links = {}
        with open_bytes(self.root) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in progress("Unpacking", archive, unit=" files"):
                name = self._inside(member.name)
                self._count(member.size)
                if member.isfile():
                    self._keep(name, archive.extractfile(member))
                elif member.isdir():
                    self.empty_folders.append(name)
                elif member.islnk() or member.issym():
                    folder = posixpath.dirname(name) if member.issym() else ""
                    links[name] = self._inside(posixpath.join(folder, member.linkname))
            # tarfile takes a missing header for the end, so look for the closing blocks, then reach the checksum.
            rest = file.read(512)
            if rest != bytes(512):
                raise EOFError("it has no end mark")
            while rest := file.read(2**20):
                self._count(len(rest))
        self._spans |= {name: self._spans[target] for name, target in links.items() if target in self._spans}

    def read(self, name: str) -> bytes:
        start, size = self._spans[name]
        self._spool.seek(start)
        return self._spool.read(size)

    def path(self, name: str) -> Path:
        start, size = self._spans[name]
        path = self._scratch / f"member-{start}"
        self._spool.seek(start)
        with path.open("wb") as file:
            for done in range(0, size, 2**24):
                file.write(self._spool.read(min(2**24, size - done)))
        return path
