"""What `predict` and `label` say of each article: flag those to review, and write JSON lines or a table for people."""

import csv
import json
import logging
import math
import os
import re
import sys
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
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

    from audience_reg.study.scoring.thresholds import Promises

logger = logging.getLogger(__name__)

CELL_LIMIT = 30_000  # characters; a spreadsheet spills what is over 32,767 into rows of its own
BYTE_ORDER_MARK = "\ufeff"  # without it, Excel does not read a file as UTF-8
_BEFORE_FORMULA = re.compile(r'(^|[;|\t\n])(?=[\s"]*[=+\-@])')

Blocks = Iterable[tuple[list[Line], np.ndarray]]  # some lines, and their (n, C) logits
Output = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Flagging:
    """The options that say what to flag. With a label alone, the classifier's own decision counts."""

    label: str | None = None
    precision: float | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        name, value = ("precision", self.precision) if self.budget is None else ("budget", self.budget)
        if value is None:
            return
        if None not in (self.precision, self.budget):
            raise InputError("Give --precision or --budget, not both: each of them sets the threshold.")
        if self.label is None:
            raise InputError(f"--{name} needs the label to look for. Add --flag LABEL.")
        if not 0 < value <= 1:
            raise InputError(f"--{name} is {value:g}. Give a share above 0 and up to 1, such as 0.05 for 5%.")

    def column(self, model: str | os.PathLike[str], names: list[str]) -> int | None:
        """Which of a classifier's labels to flag."""
        if self.label is None:
            return None
        # A corpus's labels are read in lower case.
        alike = [name for name in names if name.lower() == self.label.lower()]
        if not alike:
            raise InputError(f'{model} has no label "{self.label}" to flag. Choose from {", ".join(names)}.')
        return names.index(self.label if self.label in alike else alike[0])

    def flag(
        self,
        blocks: Blocks,
        model: str | os.PathLike[str],
        names: list[str],
        task: str,
        promises: "Promises | None" = None,
    ) -> Iterator[Line]:
        """The blocks' lines, with `flagged`. What cannot be done is refused before any block is taken."""
        if self.label is not None and task == REGRESSION and self.budget is None:
            raise InputError(f"{model} predicts a number, so only --budget can flag: it takes the highest.")
        column = self.column(model, names)
        plain = chain.from_iterable(lines for lines, _ in blocks)
        if column is None:
            return plain
        if self.budget is not None:
            return _within_budget(blocks, column, task, self.budget)
        if self.precision is None:
            return (line | {"flagged": names[column] in line.get("labels", [line["label"]])} for line in plain)
        threshold = threshold_for(model, names[column], self.precision, promises)
        return (
            line | {"flagged": score >= threshold}
            for lines, logits in blocks
            for line, score in zip(lines, Outputs(logits, task).scores[:, column].tolist(), strict=True)
        )


def threshold_for(
    model: str | os.PathLike[str], label: str, precision: float, promises: "Promises | None" = None
) -> float:
    """The lowest score from which this precision may be promised: by `promises`, or else by a saved classifier's."""
    from audience_reg.study.scoring.thresholds import PROMISE, read_promises  # slow to import

    promises = promises or read_promises(model)
    if promises is None:
        raise InputError(
            f"No precision can be promised for {model}: its labels were picked by hand or stand for only a part of the "
            "corpus, such as one period, or it comes from Python or from an earlier release. Use --budget, or "
            "run `audience-reg score MODEL DATA --save` on new labels from `audience-reg sample`."
        )
    for threshold, promised in promises[label]:
        if promised >= precision:
            logger.info(
                "Flagging %s from a score of %.3g, whose precision is %g%% or more with %g%% confidence.",
                *(label, threshold, 100 * precision, 100 * PROMISE),
            )
            return threshold
    most = math.floor(100 * max((promised for _, promised in promises[label]), default=0)) / 100
    raise InputError(
        f'No threshold can promise a precision of {precision:g} for "{label}": the labels vouch for {most:g} at most. '
        "Ask for less, use --budget, or start again with more labels from `audience-reg sample`."
    )


def log_odds(outputs: Outputs, column: int) -> np.ndarray:
    """(n,): a label's, which keep their order where its scores round to 0 or 1."""
    logits = outputs.logits
    others = special.logsumexp(np.delete(logits, column, axis=1), axis=1) if outputs.task == SINGLE_LABEL else 0
    return logits[:, column] - others


def _within_budget(blocks: Blocks, column: int, task: str, budget: float) -> Iterator[Line]:
    """Flag that share of the lines, the highest scores first. They wait in a file until every score is known."""
    odds = array("d")
    with tempfile.TemporaryFile("w+", encoding="ascii") as waiting:
        for lines, logits in blocks:
            odds.extend(log_odds(Outputs(logits, task), column))
            waiting.write(json.dumps(lines) + "\n")

        count = math.floor(budget * len(odds) + 1e-9)
        if odds and not count:
            logger.warning("A budget of %g is less than one of %d articles, so none is flagged.", budget, len(odds))
        ranks = np.argsort(-np.array(odds), kind="stable").argsort()
        waiting.seek(0)
        for line, rank in zip(chain.from_iterable(map(json.loads, waiting)), ranks, strict=True):
            yield line | {"flagged": int(rank) < count}


def is_table(output: Output) -> bool:
    return Path(output or "").suffix.lower() == ".csv"


def write_lines(lines: Iterable[Line], output: Output) -> None:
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
