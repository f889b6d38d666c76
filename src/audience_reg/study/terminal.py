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
    parts = [[_cell(audit["name"])], _table([(name, audit[key]) for key, name in COUNTS.items()])]
    if audit["labels"]:
        parts.append(_table([("Label", "Articles"), *audit["labels"].items()], MOST_ROWS))
    if audit.get("target"):
        parts.append(_table([("Target", ""), *audit["target"].items()]))
    if sources := audit["sources"]:
        names = list(next(iter(sources.values())))
        if 0 < len(names) <= 8:
            rows = [(source, *counts.values()) for source, counts in sources.items()]
            parts.append(_table([("Source", *names), *rows], MOST_ROWS))
    if audit["shares"]:
        sizes = audit["audience_sizes"]
        parts.append(_table([("", *sizes), ("Shares per article", *sizes.values())]))
    if audit["skipped"]:
        parts.append(_table([("Left out", ""), *audit["skipped"].items()]))
    findings = [f"- {_cell(finding['message'])}" for finding in audit["findings"]]
    parts.append(["Findings", *findings] if findings else ["No findings."])
    return "\n\n".join("\n".join(part) for part in parts)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.6g}"
    return f"{value:,}" if isinstance(value, int) else printable(value).replace("\n", r"\n").replace("\t", r"\t")


def _table(rows: Sequence[Sequence[Any]], most: int = 1000) -> list[str]:
    """Names on the left, figures on the right."""
    cells = [[_cell(value) for value in row] for row in rows[: most + 1]]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [
        "  ".join([name.ljust(first), *(one.rjust(width) for one, width in zip(rest, others, strict=True))]).rstrip()
        for name, *rest in cells
    ]
    return lines + [f"and {len(rows) - len(cells):,} more: --json lists them all"] * (len(rows) > len(cells))
