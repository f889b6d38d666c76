"""Tables for a spreadsheet, in which users' text stays text."""

import pandas as pd

from audience_reg.study.terminal import printable


def spreadsheet_csv(frame: pd.DataFrame) -> str:
    """A cell that starts like a formula gets an apostrophe, and control characters are written out."""
    cells = frame.select_dtypes(exclude="number").astype(str)
    safe = {name: cells[name].map(printable).replace(r"^(\s*[=+\-@])", r"'\1", regex=True) for name in cells}
    return frame.assign(**safe).to_csv(index=False, lineterminator="\n")
