"""Tables for a spreadsheet, in which users' text stays text."""

import re

import pandas as pd

from audience_reg.study.terminal import printable

_BEFORE_FORMULA = re.compile(r'(^|[;|\t\n])(?=[\s"]*[=+\-@])')


def spreadsheet_csv(frame: pd.DataFrame) -> str:
    """What starts like a formula gets an apostrophe, and control characters are written out.

    A spreadsheet that splits on another separator than the comma ignores the quotes around a cell. So a formula could
    also start after any such separator in a text, or on any of its lines.
    """
    cells = frame.select_dtypes(exclude="number").astype(str)
    safe = {name: cells[name].map(lambda text: _BEFORE_FORMULA.sub(r"\1'", printable(text))) for name in cells}
    return frame.assign(**safe).to_csv(index=False, lineterminator="\n")
