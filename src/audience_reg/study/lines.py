"""What `predict` and `label` say of each article: flag those to review, and write JSON lines or a table for people."""

import csv
import json
import logging
import re
import sys
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from scipy import special

from audience_reg.data.decision import Line, Outputs
from audience_reg.data.labels import REGRESSION, SINGLE_LABEL
from audience_reg.errors import InputError
from audience_reg.storage import whole
from audience_reg.study.terminal import printable

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

CELL_LIMIT = 30_000  # characters; a spreadsheet spills what is over 32,767 into rows of its own
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not read a file as UTF-8
_BEFORE_FORMULA = re.compile(r'(^|[;|\t\n])(?=[\s"]*[=+\-@])')

Blocks = Iterable[tuple[list[Line], Outputs]]  # some lines, and what they were made of


def column_to_flag(
    model: object, names: list[str], task: str, label: str | None, precision: float | None, budget: float | None
) -> int | None:
    """Check the options that say what to flag, and find their label among a classifier's."""
    option, share = ("precision", precision) if budget is None else ("budget", budget)
    if share is not None:
        if None not in (precision, budget):
            raise InputError("Give --precision or --budget, not both: each of them sets the threshold.")
        if label is None:
            raise InputError(f"--{option} needs the label to look for. Add --flag LABEL.")
        require_share(option, share)
    if label is None:
        return None
    if task == REGRESSION and budget is None:
        raise InputError(f"{model} predicts a number, so only --budget can flag: it takes the highest.")
    return column_of(model, names, label)


def require_share(option: str, share: float) -> None:
    if not 0 < share <= 1:
        raise InputError(f"--{option} is {share:g}. Give a share above 0 and up to 1, such as 0.05 for 5%.")


def column_of(model: object, names: list[str], label: str) -> int:
    alike = [name for name in names if name.lower() == label.lower()]  # a corpus's labels are read in lower case
    if not alike:
        raise InputError(f'{model} has no label "{label}" to flag. Choose from {", ".join(names)}.')
    return names.index(label if label in alike else alike[0])


def with_flags(blocks: Blocks, column: int | None, budget: float | None, threshold: float | None) -> Iterator[Line]:
    """The blocks' lines, with `flagged` if there is a column: by a budget, a threshold, or else the decisions."""
    if column is not None and budget:
        yield from _within_budget(blocks, column, budget)
        return
    for lines, outputs in blocks:
        if column is not None:
            flags = outputs.chosen if threshold is None else outputs.scores >= threshold
            for line, is_flagged in zip(lines, flags[:, column].tolist(), strict=True):
                line["flagged"] = is_flagged
        yield from lines


def log_odds(outputs: Outputs, column: int) -> np.ndarray:
    """(n,): a label's, which keep their order where its scores round to 0 or 1."""
    logits = outputs.logits
    others = special.logsumexp(np.delete(logits, column, axis=1), axis=1) if outputs.task == SINGLE_LABEL else 0
    return logits[:, column] - others


def highest(odds: np.ndarray, budget: float) -> np.ndarray:
    """(n,) bool: this share of the articles, rounded down, with the highest odds."""
    return np.argsort(-odds, kind="stable").argsort() < int(budget * len(odds) + 1e-9)


def _within_budget(blocks: Blocks, column: int, budget: float) -> Iterator[Line]:
    """Flag that share of the lines, the highest scores first. They wait in a file until every score is known."""
    odds = array("d")
    with tempfile.TemporaryFile("w+", encoding="ascii") as waiting:
        for lines, outputs in blocks:
            odds.extend(log_odds(outputs, column))
            waiting.write(json.dumps(lines) + "\n")

        flags = highest(np.array(odds), budget)
        if odds and not flags.any():
            logger.warning("A budget of %g is less than one of %d articles, so none is flagged.", budget, len(odds))
        waiting.seek(0)
        for line, is_flagged in zip(chain.from_iterable(map(json.loads, waiting)), flags.tolist(), strict=True):
            yield line | {"flagged": is_flagged}


def is_table(output: Path | None) -> bool:
    return output is not None and output.suffix.lower() == ".csv"


def write_lines(lines: Iterable[Line], output: Path | None) -> None:
    """To standard output, or to a file that appears once it is whole. A table's lines must all have the same keys."""
    write = _write_table if is_table(output) else _write_json
    if output is None:
        write(lines, sys.stdout)
        return
    with whole(output) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        write(lines, file)


def _write_json(lines: Iterable[Line], file: IO[str]) -> None:
    file.writelines(json.dumps(line) + "\n" for line in lines)  # all ASCII


def _write_table(lines: Iterable[Line], file: IO[str]) -> None:
    file.write(BYTE_ORDER_MARK)
    table = csv.writer(file, lineterminator="\n")
    for number, line in enumerate(lines):
        scores = line.pop("scores")
        if not number:
            table.writerow(map(_cell, [*line, *(f"score_{name}" for name in scores)]))  # labels are users' text too
        table.writerow([*map(_cell, line.values()), *scores.values()])


def spreadsheet_csv(frame: "pd.DataFrame") -> str:
    """A table in which users' text stays text."""
    return frame.assign(**frame.select_dtypes(exclude="number").map(_cell)).to_csv(index=False, lineterminator="\n")


def _cell(value: Any) -> Any:
    """What starts like a formula gets an apostrophe, and control characters are written out.

    A spreadsheet that splits on another separator than the comma ignores the quotes around a cell. So a formula could
    also start after any such separator in a text, or on any of its lines.
    """
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return _BEFORE_FORMULA.sub(r"\1'", printable(value[:CELL_LIMIT])) if isinstance(value, str) else value
