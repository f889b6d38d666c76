"""Write files whole or not at all, and say so when the disk is at fault."""

import atexit
import errno
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from audience_reg.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NO_RIGHT = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_TORCH_CANNOT_WRITE = ("PytorchStreamWriter failed writing", "] . unexpected pos ")
_SCRATCH_LOCK = f".*.{'[0-9a-f]' * 32}.writing"


class DiskError(InputError):
    """The machine is at fault, and not the user's data."""


def _disk_fault(error: BaseException | None, folder: Path) -> str | None:
    """What is wrong with the disk, if that lies behind `error`."""
    while error is not None and not isinstance(error, DiskError):
        number = getattr(error, "errno", None)
        name = getattr(error, "filename", None)
        for code in _NO_ROOM:
            # DuckDB and Arrow pass on the system's words without its number.
            if number == code or (not isinstance(error, InputError) and os.strerror(code) in str(error)):
                return f"there is no room left ({os.strerror(code)}). Free some space"
        if any(words in str(error) for words in _TORCH_CANNOT_WRITE):
            return "there is no room left, or a limit on the size of files. Free some space"
        ours = isinstance(name, str | Path) and (Path(name).is_relative_to(folder) or folder.is_relative_to(name))
        if number in _NO_RIGHT and ours:
            return f"{os.strerror(number).lower()} ({name}). Make it a folder that you may write to"
        error = error.__cause__
    return None


@contextmanager
def writing_to(folder: Path, otherwise: str = "choose another place") -> Iterator[None]:
    """Report a full or read-only disk as that, even where a reader has blamed the file that it was copying."""
    try:
        yield
    except Exception as error:
        fault = _disk_fault(error, folder)
        if fault:
            raise DiskError(f"Could not write to {folder}: {fault}, or {otherwise}.") from error
        raise


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def stamp(path: str | Path) -> list[int]:
    """Changes whenever the file does. The first is when it last did, and it is empty if the file is gone."""
    try:
        stat = Path(path).stat()
    except OSError:
        return []
    return [stat.st_mtime_ns, stat.st_size, stat.st_ctime_ns, stat.st_ino]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(path: Path, busy: str = "") -> Iterator[None]:
    """Hold a lock file, and remove it afterwards. If another process holds it, refuse with the message `busy`."""
    try:
        with writing_to(path.parent):
            lock = FileLock(path, timeout=0).acquire()
    except Timeout:
        raise InputError(busy) from None
    try:
        with lock:
            yield
    finally:
        discard(path)


def discard(*paths: Path) -> None:
    """Remove what can be removed. Windows keeps a file that is still open, and a later sweep gets it."""
    for path in paths:
        with suppress(OSError):
            remove(path)


def is_locked(path: Path) -> bool:
    """Whether a running process holds this lock file. The system frees a lock when its process dies."""
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def sweep(folder: Path) -> None:
    """Remove what killed processes left half-written in `folder`."""
    for lock in folder.glob(_SCRATCH_LOCK):
        with suppress(OSError):
            if lock.with_suffix("").exists() and not is_locked(lock):
                discard(lock.with_suffix(""), lock)


def _can_write(folder: Path) -> bool:
    """Whether this folder can be written to, or be made."""
    existing = next((one for one in (folder, *folder.parents) if os.path.isdir(one)), folder)  # noqa: PTH112 (Path.is_dir raises)
    return os.access(existing, os.W_OK)


@cache
def writable_or_temporary(folder: Path) -> Path:
    """`folder`, unless it is read-only. Then a private one, which goes when this process ends."""
    if _can_write(folder):
        return folder
    temporary = Path(tempfile.mkdtemp(prefix="audience-reg-"))
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return temporary


def require_unused(path: str | os.PathLike[str]) -> None:
    """Refuse a path that is a file, or a folder with something in it."""
    path = Path(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not an empty folder. Choose another, or remove it first.")


@contextmanager
def claimed(path: str | os.PathLike[str]) -> Iterator[None]:
    """Keep other runs from writing to `path` meanwhile. Check that it is unused inside this, and not before."""
    path = Path(path).resolve()
    # The lock must not make the folder, or fill it. Where it cannot lie beside it, it guards this machine only.
    beside = path.parent if _can_write(path.parent) else Path(tempfile.gettempdir())
    lock = beside / f".{uuid.uuid5(uuid.NAMESPACE_URL, str(path)).hex}.claimed"
    with locked(lock, f"Another run is writing to {path}. Wait for it, or choose another folder."):
        yield


@contextmanager
def whole(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path. The file or folder made there becomes `path` only if the block ends without an error."""
    path = Path(path).resolve()
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        sweep(path.parent)
        with locked(Path(f"{scratch}.writing")):
            try:
                yield scratch
                if path.is_dir():
                    for entry in scratch.iterdir():  # the empty folder may be a mount point or a working directory
                        shutil.move(entry, path)
                else:
                    scratch.replace(path)
            finally:
                discard(scratch)


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    require_unused(path)
    with whole(path) as scratch:
        scratch.mkdir()
        yield scratch
        require_unused(path)  # another run may have finished meanwhile


def write_text(path: Path, text: str) -> None:
    with whole(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")
