"""Change JSON in its source text, so that all else keeps its layout, its escapes and its digits."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from audience_reg.data.ingest.json_text import values_in

GONE: Any = object()  # in an edited value, stands where an item or a member is to be taken out

_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_TOKEN = re.compile(rf"{_STRING}|[\[\]{{}},]")
_KEY = re.compile(rf"({_STRING})\s*:\s*")
_CHARACTER = re.compile(r"(?is)\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.")
_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}

Span = tuple[int, int]


def edit_json(text: str, edit: Callable[[Any], Any]) -> str:
    """Pass each value at the top of `text` through `edit`. Gives "" if all go; a broken one is a ValueError."""
    spans = []
    pieces = []
    for found in values_in(text):
        if found.problem:
            raise ValueError(found.problem)
        spans.append((found.start, found.end))
        pieces.append(_splice(text[found.start : found.end], found.value, edit(found.value)))
    return "" if pieces and not any(pieces) else _join(text, spans, pieces)


def without_gone(value: Any) -> Any:
    if isinstance(value, list):
        return [without_gone(item) for item in value if item is not GONE]
    if isinstance(value, dict):
        return {key: without_gone(member) for key, member in value.items() if member is not GONE}
    return value


def _splice(source: str, old: Any, new: Any) -> str:
    """The source of `new`, which is as much like `source`, that of `old`, as it can be."""
    if new is GONE:
        return ""
    if new == old:
        return source
    if isinstance(old, str) and isinstance(new, str):
        spelled = {json.loads(f'"{raw}"', strict=False): raw for raw in set(_CHARACTER.findall(source[1:-1]))}
        return '"' + "".join(spelled.get(character) or json.dumps(character)[1:-1] for character in new) + '"'
    spans = list(_members(source))
    members = [source[start:end] for start, end in spans]
    if isinstance(old, list) and isinstance(new, list):
        return _join(source, spans, [_splice(*item) for item in zip(members, old, new, strict=True)])
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        if len(members) != len(old):
            raise ValueError("a record has the same key twice")
        return _join(source, spans, [_member(*item, old, new) for item in zip(members, old, strict=True)])
    return json.dumps(without_gone(new))


def _member(source: str, key: str, old: dict[str, Any], new: dict[str, Any]) -> str:
    _, _, value = _KEY.split(source, maxsplit=1)
    return "" if new[key] is GONE else source.removesuffix(value) + _splice(value, old[key], new[key])


def _members(source: str) -> Iterator[Span]:
    """Where the items of a list lie, or the members of an object."""
    depth = 0
    start = 1
    for token in _TOKEN.finditer(source):
        depth += _DEPTH.get(token[0], 0)
        if (token[0], depth) in ((",", 1), ("]", 0), ("}", 0)):
            member = source[start : token.start()]
            if member.strip():
                yield token.start() - len(member.lstrip()), start + len(member.rstrip())
            start = token.end()


def _join(source: str, spans: list[Span], pieces: list[str]) -> str:
    """`source` with a piece in each span. An empty piece takes one separator with it."""
    if not spans:
        return source
    separators = [source[end:start] for (_, end), (start, _) in pairwise(spans)]
    kept = [part for pair in zip(pieces, [*separators, ""], strict=True) if pair[0] for part in pair]
    return source[: spans[0][0]] + "".join(kept[:-1]) + source[spans[-1][1] :]
