"""Text for a terminal. Labels and names come from users' files, and must not be able to steer it."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# Control characters but for tab and newline, those that turn the direction of writing, and halves of a pair.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MOST_ROWS = 30
COUNTS = {
    "articles": "Articles",
    "unlabelled": "  without a label",
    "articles_without_audience": "  without a share",
    "groups": "Groups",
    "shares": "Shares",
    "shares_with_comment": "  with a comment",
    "users": "Users who shared",
    "users_with_description": "  with a description",
    "users_with_posts": "  with posts",
    "posts": "Users' posts",
    "follows": "Follows",
    "users_in_follows": "  users in them",
}


def printable(text: object) -> str:
    """With every character that a terminal would obey written out, as in Python."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], str(text))


@contextmanager
def quiet_package() -> Iterator[None]:
    """Without the account that every run gives of itself."""
    package = logging.getLogger("audience_reg")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)


@contextmanager
def each_warning_once(logger: logging.Logger) -> Iterator[None]:
    said: list[str] = []

    def is_new(record: logging.LogRecord) -> bool:
        said.append(record.getMessage())
        return said.count(said[-1]) == 1

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def audit_text(audit: dict[str, Any]) -> str:
    """What `inspect` prints."""
    sources = audit["sources"]
    names = next(iter(sources.values()), ())
    sizes = audit["audience_sizes"]
    tables: list[list[tuple[Any, ...]]] = [
        [(name, audit[key]) for key, name in COUNTS.items()],
        [("Label", "Articles"), *audit["labels"].items()],
        [("Target", ""), *(audit.get("target") or {}).items()],
        [("Source", *names), *((name, *counts.values()) for name, counts in sources.items() if 0 < len(names) <= 8)],
        [("", *sizes), ("Shares per article", *sizes.values())] if audit["shares"] else [],
        [("Left out", ""), *audit["skipped"].items()],
    ]
    findings = "".join(f"\n- {_cell(finding['message'])}" for finding in audit["findings"])
    shown = [_table(rows) for rows in tables if len(rows) > 1]
    return "\n\n".join([_cell(audit["name"]), *shown, f"Findings{findings}" if findings else "No findings."])


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.6g}"
    return f"{value:,}" if isinstance(value, int) else printable(value).replace("\n", r"\n").replace("\t", r"\t")


def _table(rows: Sequence[Sequence[Any]]) -> str:
    """Names on the left, figures on the right."""
    cells = [list(map(_cell, row)) for row in rows[: MOST_ROWS + 1]]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, rest, others)]).rstrip() for name, *rest in cells]
    if hidden := len(rows) - len(cells):
        lines.append(f"and {hidden:,} more: --json lists them all")
    return "\n".join(lines)
