"""The one reader of JSON as people save it: values in a row, with NaN, spare commas or raw line breaks."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

TOO_DEEP = "nested too deeply"

_BETWEEN_VALUES = re.compile(r"[^\s,\ufeff]")
_BETWEEN_ITEMS = re.compile(r"[^\s,\[\]\ufeff\0]")
_STRING_OR_SPARE_COMMA = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|,(?=\s*[\]}])')
_DECODER = json.JSONDecoder(parse_constant=lambda _: None, strict=False)  # NaN is how Python writes an empty cell


class Found(NamedTuple):
    """The value in `text[start:end]`. If it is broken, `problem` says why, and `end` is where that showed."""

    start: int
    end: int
    value: Any
    problem: str = ""


def values_in(text: str, inside_lists: bool = False) -> Iterator[Found]:
    """Each value at the top of `text`. After a broken one, goes on at the next line that is as far indented.

    With `inside_lists`, a list gives its items one by one, so that one which is cut off still gives the others.
    """
    next_value = _BETWEEN_ITEMS if inside_lists else _BETWEEN_VALUES
    mended = False
    opening = next_value.search(text)
    while opening:
        found = _value_at(text, opening.start())
        if found.problem and not mended:
            text = _STRING_OR_SPARE_COMMA.sub(lambda match: match[1] or " ", text)  # every offset stays
            mended = True
            continue
        yield found
        is_damage = found.problem or (inside_lists and not isinstance(found.value, dict))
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
