"""Text for a terminal. Labels and names come from users' files, and must not be able to steer it."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Control characters but for tab and newline, those that turn the direction of writing, and halves of a pair.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MOST_ROWS = 30
MOST_COLUMNS = 8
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
def quiet_package(level: int = logging.ERROR) -> Iterator[None]:
    """Without the messages below this level: by default, without the account that every run gives of itself."""
    package = logging.getLogger("audience_reg")
    earlier = package.level
    package.setLevel(level)
    try:
        yield
    finally:
        package.setLevel(earlier)


def audit_text(audit: dict[str, Any]) -> str:
    """What `inspect` prints."""
    import pandas as pd  # `--help` goes without

    tables = [
        {"In all": {name: audit[key] for key, name in COUNTS.items()}},
        {"Articles": audit["labels"]},
        {"Target": audit.get("target") or {}},
        {"Shares per article": audit["audience_sizes"] if audit["shares"] else {}},
        {"Left out": audit["skipped"]},
    ]
    frames = [*map(pd.DataFrame, tables), pd.DataFrame(audit["sources"]).T]
    shown = [
        frame.map("{:,.10g}".format).to_string(max_rows=MOST_ROWS, max_cols=MOST_COLUMNS)
        for frame in frames
        if frame.size
    ]
    findings = "".join(f"\n- {' '.join(finding['message'].split())}" for finding in audit["findings"])
    return "\n\n".join([audit["name"], *shown, f"Findings{findings}" if findings else "No findings."])
