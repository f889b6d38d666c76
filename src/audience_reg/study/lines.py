"""Write what `predict` and `label` say of each article: as JSON lines, or as a table for reviewers."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from audience_reg.storage import whole

if TYPE_CHECKING:
    from audience_reg.data.decision import Line

ROWS_AT_A_TIME = 4096
CELL_LIMIT = 30_000  # characters; a spreadsheet spills what is over 32,767 into rows of its own

Output = str | os.PathLike[str] | None


def is_table(output: Output) -> bool:
    return Path(output or "").suffix.lower() == ".csv"


def write_lines(lines: Iterable["Line"], output: Output) -> None:
    """To standard output, or to a file that appears once it is whole. A table's lines must all have the same keys."""
    texts = _table(iter(lines)) if is_table(output) else (json.dumps(line) + "\n" for line in lines)  # all ASCII
    if output is None:
        sys.stdout.writelines(texts)
        return
    with whole(output) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(texts)


def _table(lines: Iterator["Line"]) -> Iterator[str]:
    yield "\ufeff"  # which tells a spreadsheet that this is UTF-8
    header = None
    while rows := [_row(line) for line in islice(lines, ROWS_AT_A_TIME)]:
        if header is None:
            header = list(rows[0])
            yield _csv([header])  # as a row, since the labels in it are users' text too
        yield _csv([[row.get(name) for name in header] for row in rows])


def _row(line: "Line") -> dict[str, Any]:
    cells = {name: _cell(value) for name, value in line.items() if name != "scores"}
    return cells | {f"score_{name}": score for name, score in line["scores"].items()}


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return value[:CELL_LIMIT] if isinstance(value, str) else value


def _csv(rows: list[list[Any]]) -> str:
    import pandas as pd

    from audience_reg.study.spreadsheets import spreadsheet_csv

    frame = pd.DataFrame(rows).rename(columns=str)
    frame = frame.fillna(dict.fromkeys(frame.select_dtypes(exclude="number"), ""))
    return spreadsheet_csv(frame).partition("\n")[2]
