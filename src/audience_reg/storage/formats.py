"""Compressed files, and the versions of our own formats."""

import bz2
import gzip
import lzma
import re
import sys
import zipfile
from functools import partial
from pathlib import Path
from typing import IO, Any

from audience_reg.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HIDDEN = re.compile(r"(^|/)(\.(?!/)|__MACOSX)")
ZstdError = zstd.ZstdError
ZSTD_WINDOW_BITS = 31  # 2 GiB: Pushshift's dumps need it, and it is the most that zstd can write


def _open_zstd(path: Path, mode: Any) -> Any:
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_BITS}
    return zstd.open(path, mode, options=options if mode == "rb" else None)


_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": partial(gzip.open, compresslevel=6),
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # the skippable frame with which pzstd starts
}


def opener(path: Path) -> Any:
    """`open`, or its like for the compression that the file's first bytes name."""
    with path.open("rb") as file:
        start = file.read(5)
    return next((found for magic, found in _OPENERS.items() if start.startswith(magic)), open)


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, through gzip, bzip2, xz or zstd if its first bytes say so."""
    return opener(path)(path, "rb")


def only_file(archive: zipfile.ZipFile) -> zipfile.ZipInfo | None:
    """The file in a zip of one file, or None if it has more or fewer. What macOS and editors hide there is none."""
    files = [member for member in archive.infolist() if not member.is_dir() and not HIDDEN.search(member.filename)]
    return files[0] if len(files) == 1 else None


def check_version(stored: object, found: object, newest: int) -> None:
    """Refuse what a later release stored. Every earlier version of a format opens."""
    if found not in range(1, newest + 1):
        raise InputError(
            f"{stored} has format version {found!r}, and this release reads up to {newest}. Upgrade audience-reg."
        )
