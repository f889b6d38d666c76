"""Look for the users in a file that we do not rewrite, or have just rewritten."""

import json
import zipfile
from pathlib import Path
from typing import IO

from audience_reg.data.erasing.traces import Traces, unescaped
from audience_reg.data.ingest.files import check_unpacked
from audience_reg.storage import open_bytes

_CHUNK = 2**22
_OVERLAP = 2**10
_SHORTEST_IN_BINARY = 8  # a shorter id would turn up in a model's weights by chance


def names_them(path: Path, traces: Traces) -> bool:
    """Whether a file mentions any of the users. Looks inside compressed files and archives."""
    with open_bytes(path) as file:
        if not zipfile.is_zipfile(path):
            return _in_stream(file, path, traces)
    with zipfile.ZipFile(path) as archive:
        check_unpacked(path, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as file:
                if traces.mentioned(member.filename) or _in_stream(file, path, traces):
                    return True
    return False


def _in_stream(file: IO[bytes], path: Path, traces: Traces) -> bool:
    chunk = file.read(_CHUNK)
    before = ""
    size = 0
    is_binary = (
        b"\0" in chunk[:4096] and not chunk.startswith((b"\xff\xfe", b"\xfe\xff")) and chunk[257:262] != b"ustar"
    )
    encoding = "utf-8" if is_binary else json.detect_encoding(chunk) if chunk[:1] in b"\xff\xfe" else "utf-8"
    while chunk:
        check_unpacked(path, size := size + len(chunk))
        text = before + chunk.decode(encoding, "replace")
        chunk = file.read(_CHUNK)
        # Until the end, a chunk's last word may go on in the next.
        if traces.mentioned(unescaped(text) + "_" * bool(chunk), _SHORTEST_IN_BINARY * is_binary):
            return True
        before = "_" + text[-_OVERLAP:]
    return False
