"""What one cell of a label column says: a name, several names, a number, or nothing."""

import json
import math
import re
import unicodedata
from contextlib import suppress

MISSING = {"-100", "na", "<na>", "n/a", "#n/a", "nan", "null", "\\n"} | {
    f"{start}{end}" for start in ("un", "not ", "not_") for end in ("labeled", "labelled")
}
# Each is a class in some corpora, and stands for "not looked at yet" in others.
DOUBTFUL = re.compile(r"none|unknown|unk|undefined|missing|nil|tbd|todo|pending|no[ _]label|#\S+[!?]|\?+|[-–—]+|\.")
_QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s'"][^,'"]*)""")


def name_of(text: object) -> str:
    """A label without case or padding, and "1" for "1.0"."""
    # Letter by letter, as DuckDB lowered the labels of stored corpora: no final sigma, and no dot on a Turkish i.
    lowered = "".join(letter.lower()[0] for letter in unicodedata.normalize("NFC", str(text)).strip(" \t\r\n\u00a0"))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", lowered)


def listed(text: str) -> list[str] | None:
    """The names in a list as JSON, Python or NumPy writes it. None if the text is no list."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return ["nan" if value is None else name_of(value) for value in json.loads(text)]
    if re.fullmatch(r"[-\d.\s]+", text[1:-1]):
        return [name_of(number.rstrip(".")) for number in text[1:-1].split()]
    return [name_of("".join(groups)) for groups in _QUOTED.findall(text[1:-1])]


def from_indicators(lists: list[list[str]]) -> list[list[str]]:
    """Rows such as [0, 1, 1], with a place for each label, as the places' numbers. Any other lists stay as they are."""
    known = [names for names in lists if not names or not set(names) <= {*MISSING, "-1"}]
    widths = set(map(len, known))
    if len(widths) != 1 or min(widths) < 2 or not all(set(names) <= {"0", "1", "true", "false"} for names in known):
        return lists
    digits = len(str(min(widths) - 1))
    return [
        ["nan"] if set(names) <= {*MISSING, "-1"} else [f"{i:0{digits}}" for i, x in enumerate(names) if x in _YES]
        for names in lists
    ]


_YES = ("1", "true")


def has_decimal_comma(text: str) -> bool:
    """True for "1,5". "1,500" could be two different numbers."""
    return bool(re.fullmatch(r"-?\d+,\d+", text)) and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)


def number_of(text: str, decimal_comma: bool = False) -> float | None:
    """The finite number that a cell spells, if any. `decimal_comma` says that its column writes numbers so."""
    if decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        return None
    if decimal_comma or has_decimal_comma(text):
        text = text.replace(",", ".")
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace("−", "-"))):
            return number
    return None


def bare(name: str) -> str:
    """A label without what a slip of the hand adds: a final stop, more spaces, wide letters, unseen characters.

    "y" and "n" are spelled out.
    """
    name = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x7f\u200b-\u200f\ufeff]", "", name) or name
    name = " ".join(unicodedata.normalize("NFKC", name).split()).rstrip(".,;。") or name
    return {"y": "yes", "n": "no"}.get(name, name)
