"""JSON as people save it, with NaN, spare commas or damage: read it, or change it and keep every other byte."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from audience_reg.data.ingest.files import TOO_DEEP, check_unpacked, reading
from audience_reg.data.ingest.tables import GONE
from audience_reg.errors import InputError
from audience_reg.storage import open_bytes

# Where the next value starts: at the top, among the members of a list or an object, and in lists that are passed over.
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")
_NEXT_MEMBER = re.compile(r"[^\s,:]")
NEXT_RECORD = re.compile(r"[^\s,\[\]\ufeff\0]")
_STRING_OR_SPARE_COMMA = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|,(?=\s*[\]}])')
_DECODER = json.JSONDecoder(parse_constant=lambda _: None, strict=False)  # NaN is how Python writes an empty cell

MAX_DOCUMENT = 2**29
NOT_JSON = "line that is cut off or is not JSON"
NOT_UTF8 = "record that is not UTF-8"
CUT_OFF = "end of a compressed file that is cut off"
_CHUNK = 2**18
_UNDECODED = "\udcff"  # stands in for bytes that are not UTF-8
codecs.register_error("audience_reg.mark", lambda error: (_UNDECODED, error.end))


_CHARACTER = re.compile(r"(?is)\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.")


class Found(NamedTuple):
    """The value in `text[start:end]`. If it is broken, `problem` says why, and `end` is where that showed."""

    start: int
    end: int
    value: Any
    problem: str = ""


def values_in(text: str, next_value: re.Pattern[str] = _NEXT_VALUE) -> Iterator[Found]:
    """Each value at the top of `text`. After a broken one, goes on at the next line that is as far indented.

    With `NEXT_RECORD`, a list gives its items one by one, so that one which is cut off still gives the others.
    """
    mended = False
    opening = next_value.search(text)
    while opening:
        found = _value_at(text, opening.start())
        if found.problem and not mended:
            text = _STRING_OR_SPARE_COMMA.sub(lambda match: match[1] or " ", text)  # every offset stays
            mended = True
            continue
        yield found
        is_damage = found.problem or (next_value is NEXT_RECORD and not isinstance(found.value, dict))
        opening = next_value.search(text, _after_damage(text, found.start) if is_damage else found.end)


def _value_at(text: str, start: int) -> Found:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        return Found(start, start, None, TOO_DEEP)
    except json.JSONDecodeError as error:
        is_comment = text.startswith(("#", "//", "/*"), error.pos)
        return Found(start, error.pos, None, "it has a comment" if is_comment else error.msg)
    except ValueError:
        return Found(start, start, None, "a number has thousands of digits")
    return Found(start, end, value)


def _after_damage(text: str, start: int) -> int:
    before = text[text.rfind("\n", 0, start) + 1 : start]
    indent = before if before.isspace() else ""
    following = re.compile(rf"\n{indent}[\[{{]").search(text, start)
    return following.start() if following else len(text)


def json_objects(
    path: Path, name: str, skipped: Counter[str], progress: Callable[[int], Any] = int, most: int | None = None
) -> Generator[dict[str, Any], None, None]:
    """Each object at the top of the file, or in a list there. `most` reads only about so many bytes, for a look."""
    blocks = _blocks(_chunks(path, name, skipped, progress, most), name)
    first = next((block for block in blocks if block.strip()), b"")
    if spans_lines(first):
        text = bytearray(first)
        for block in blocks:
            text += block
            _check_size(text, name)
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


def spans_lines(start: bytes) -> bool:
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
    with reading(name), open_bytes(path) as file:
        try:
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


def _blocks(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """The same bytes, cut at line ends only."""
    pending = bytearray()
    for chunk in chunks:
        end = (chunk.rfind(b"\n") + 1) or (chunk.rfind(b"\r") + 1)
        if end:
            yield bytes(pending) + chunk[:end]
            pending.clear()
        pending += chunk[end:]
        _check_size(pending, name)
    yield bytes(pending)


def _check_size(text: bytearray, name: str) -> None:
    if len(text) > MAX_DOCUMENT:
        raise InputError(
            f"{name} has a line or an indented document of more than {MAX_DOCUMENT // 2**20} MiB, the limit. "
            "Write one JSON object a line."
        )


def _objects_in(content: bytes | bytearray, skipped: Counter[str]) -> Iterator[dict[str, Any]]:
    """Objects that follow each other or stand in lists."""
    text = content.decode(errors="audience_reg.mark")
    for found in values_in(text, NEXT_RECORD):
        source = text[found.start : found.end]
        if not isinstance(found.value, dict):
            skipped[NOT_JSON] += 1
        elif _UNDECODED in source:
            skipped[NOT_UTF8] += 1
        elif re.search(r"\\u[dD][89a-fA-F]", source):  # perhaps half an emoji, left where a text was cut short
            yield json.loads(json.dumps(found.value, ensure_ascii=False).encode(errors="replace"))
        else:
            yield found.value


def edit_json(text: str, edit: Callable[[Any], Any]) -> str:
    """Pass each value at the top of `text` through `edit`. Gives "" if all go; a broken one is a ValueError."""
    values = list(values_in(text))
    edited = [found.problem or edit(found.value) for found in values]
    if all(value is GONE for value in edited):
        return "" if values else text
    return _join(text, values, values, edited)


def without_gone(value: Any) -> Any:
    if isinstance(value, list):
        return [without_gone(item) for item in value if item is not GONE]
    if isinstance(value, dict):
        return {key: without_gone(member) for key, member in value.items() if member is not GONE}
    return value


def _splice(source: str, old: Any, new: Any) -> str:
    """The source of `new`, which is as much like `source`, that of `old`, as it can be."""
    if new == old:
        return source
    inner = source[1:-1]
    match old, new:
        case str(), str():
            spelled = {json.loads(f'"{raw}"', strict=False): raw for raw in set(_CHARACTER.findall(inner))}
            return '"' + "".join(spelled.get(character) or json.dumps(character)[1:-1] for character in new) + '"'
        case list(), list():
            items = list(values_in(inner))
            return f"[{_join(inner, items, items, new)}]"
        case dict(), dict() if old.keys() == new.keys():
            members = list(values_in(inner, _NEXT_MEMBER))
            if len(members) != 2 * len(old):
                raise ValueError("a record has the same key twice")
            return f"{{{_join(inner, members[::2], members[1::2], map(new.get, old))}}}"
    return json.dumps(without_gone(new))


def _join(text: str, keys: list[Found], values: list[Found], edited: Iterable[Any]) -> str:
    """`text` with its `values` edited. One that goes takes its key and one separator with it."""
    kept = []
    following = [*(key.start for key in keys[1:]), None]
    for key, (start, end, old, problem), new, next_key in zip(keys, values, edited, following, strict=True):
        if problem:
            raise ValueError(problem)
        if new is not GONE:
            kept += [text[key.start : start] + _splice(text[start:end], old, new), text[end:next_key]]
    return text[: keys[0].start] + "".join(kept[:-1]) + text[end:]
