"""The JSON objects in a file of any size, saved one a line, in lists, or indented. Damage is counted and passed."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import orjson

from audience_reg.data.ingest.files import DAMAGED, check_unpacked
from audience_reg.data.ingest.json_text import values_in
from audience_reg.errors import InputError
from audience_reg.storage import open_bytes

MAX_DOCUMENT = 2**29
NOT_JSON = "line that is cut off or is not JSON"
NOT_UTF8 = "record that is not UTF-8"
CUT_OFF = "end of a compressed file that is cut off"
_CHUNK = 2**18
_UNDECODED = "\udcff"  # stands in for bytes that are not UTF-8
codecs.register_error("audience_reg.mark", lambda error: (_UNDECODED, error.end))


def json_objects(
    path: Path, name: str, skipped: Counter[str], progress: Callable[[int], Any] = int, most: int | None = None
) -> Generator[dict[str, Any], None, None]:
    """Each object at the top of the file, or in a list there. `most` reads only about so many bytes, for a look."""
    blocks = _blocks(_chunks(path, name, skipped, progress, most), name)
    first = next((block for block in blocks if block.strip()), b"")
    if _spans_lines(first):
        text = bytearray()
        for block in chain([first], blocks):
            text += block
            _check_size(len(text), name)
        yield from _objects_in(text, skipped)
        return
    for block in chain([first], blocks):
        for line in block.split(b"\n"):
            try:
                value = None if line[:1] == b"[" else orjson.loads(line)  # a list may be huge
            except ValueError:
                value = None
            if type(value) is dict:
                yield value
            elif line:
                yield from _objects_in(line, skipped)


def starts_like_json(path: Path, name: str) -> bool:
    """Whether the file opens an object or a list, or is blank."""
    return b"".join(_chunks(path, name, Counter(), int, most=1)).lstrip()[:1] in b"{["


def _spans_lines(start: bytes) -> bool:
    """Whether the first line of JSON opens a value that later lines go on with, unlike one that was merely cut off."""
    opening = re.search(rb"(?m)^[ \t]*([\[{])", start)
    first, _, rest = start[opening.start(1) if opening else 0 :].partition(b"\n")
    first = first.rstrip()
    if first.startswith(b"["):
        return first.endswith((b"[", b"{", b",", b"}"))
    return first.startswith(b"{") and not first.endswith(b"}") and not rest.lstrip(b"\r\n").startswith(b"{")


def _chunks(
    path: Path, name: str, skipped: Counter[str], progress: Callable[[int], Any], most: int | None
) -> Iterator[bytes]:
    """The file unpacked, in UTF-8."""
    size = 0
    packed = path.stat().st_size
    decoder = None
    try:
        with open_bytes(path) as file:
            # `read` would lose what it has unpacked when it meets the cut.
            while (most is None or size < most) and (chunk := file.read1(_CHUNK)):  # type: ignore[attr-defined]
                if not size and (encoding := json.detect_encoding(chunk)) != "utf-8":
                    decoder = codecs.getincrementaldecoder(encoding)("audience_reg.mark")
                size += len(chunk)
                if size > packed:  # a file that is not compressed may have any size
                    check_unpacked(path, size)
                progress(len(chunk))
                yield decoder.decode(chunk).encode(errors="surrogateescape") if decoder else chunk
    except EOFError:
        skipped[CUT_OFF] += 1
    except DAMAGED as error:
        if isinstance(error, PermissionError | FileNotFoundError):
            raise
        raise InputError(f"{name} is damaged ({error}). Download or copy it again.") from error


def _blocks(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """The same bytes, cut at line ends only."""
    pending = bytearray()
    for chunk in chunks:
        end = (chunk.rfind(b"\n") + 1) or (chunk.rfind(b"\r") + 1)
        if end:
            yield bytes(pending) + chunk[:end]
            pending.clear()
        pending += chunk[end:]
        _check_size(len(pending), name)
    yield bytes(pending)


def _check_size(size: int, name: str) -> None:
    if size > MAX_DOCUMENT:
        raise InputError(
            f"{name} has a line or an indented document of more than {MAX_DOCUMENT // 2**20} MiB, the limit. "
            "Write one JSON object a line."
        )


def _objects_in(content: bytes | bytearray, skipped: Counter[str]) -> Iterator[dict[str, Any]]:
    """Objects that follow each other or stand in lists."""
    text = content.decode(errors="audience_reg.mark")
    for found in values_in(text, inside_lists=True):
        source = text[found.start : found.end]
        if not isinstance(found.value, dict):
            skipped[NOT_JSON] += 1
        elif _UNDECODED in source:
            skipped[NOT_UTF8] += 1
        elif re.search(r"\\u[dD][89a-fA-F]", source):  # perhaps half an emoji, left where a text was cut short
            yield json.loads(json.dumps(found.value, ensure_ascii=False).encode(errors="replace"))
        else:
            yield found.value
